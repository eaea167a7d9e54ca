"""A mixture of experts, in place of a layer's one feed-forward."""

from pydantic import ValidationInfo, field_validator

from jaxpt.config.section import Count, NonNegative, Section, Whole


class ExpertsConfig(Section):
    """A mixture of experts. A router sends each token to a few of them, and none is dropped."""

    count: Count
    """Experts in a layer."""
    active: Count
    """Experts that each token goes to: the k of top-k."""
    mlp_width: Count | None = None
    """Feed-forward width of one expert. Default: `model.mlp_width`."""
    renormalize: bool = True
    """Scale the chosen experts' probabilities so that they sum to 1."""
    shared_width: Whole = 0
    """Feed-forward width of a shared expert, which every token goes to as well. 0 is none."""
    shared_gate: bool = False
    """Multiply the shared expert's output by a learned sigmoid of the token."""
    balance: NonNegative = 0.2
    """Weight of the load-balancing loss, which is a mean over sequences and layers and is 1 at even
    loads. Past 20 layers, the default is 0.01 for each."""
    z_loss: NonNegative = 0.0
    """Weight of the router z-loss: the squared log-normaliser of its logits. 1e-3 is usual."""

    @field_validator("active")
    @classmethod
    def _are_among_the_experts(cls, active: int, info: ValidationInfo) -> int:
        if active > (count := info.data.get("count", active)):
            raise ValueError(f"{active} is more than the {count} experts. Use at most {count}.")
        return active

    @field_validator("renormalize")
    @classmethod
    def _leaves_the_router_a_gradient(cls, renormalize: bool, info: ValidationInfo) -> bool:
        if renormalize and info.data.get("active") == 1:
            raise ValueError(
                "one active expert would always get a weight of 1, so the router could not learn. "
                "Set this to false, or raise active."
            )
        return renormalize

    @field_validator("shared_gate")
    @classmethod
    def _has_an_expert_to_gate(cls, gate: bool, info: ValidationInfo) -> bool:
        if gate and info.data.get("shared_width") == 0:
            raise ValueError("there is no shared expert. Set shared_width, or remove this key.")
        return gate
