"""The function that is learned: one transformer, and the families that are presets of it."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator, model_validator

from jaxpt.config.section import DERIVED, Count, Positive, Section, Share, Whole, divisors
from jaxpt.families import FAMILIES


class RopeScaling(Section):
    """Llama 3's stretching of the slow rotary frequencies, for a longer context."""

    factor: Positive
    """How much the slowest frequencies are slowed."""
    original_max_positions: Count = 8192
    """The context length before stretching."""
    low_freq_factor: Positive = 1.0
    """Frequencies with fewer turns than this in the original context are slowed in full."""
    high_freq_factor: Positive = 4.0
    """Frequencies with more turns than this are left alone."""

    @field_validator("high_freq_factor")
    @classmethod
    def _is_above_the_low_one(cls, high: float, info: ValidationInfo) -> float:
        if high <= (low := info.data.get("low_freq_factor", 0)):
            raise ValueError(f"{high} must be above low_freq_factor ({low}).")
        return high


def _head_size(model: dict[str, Any]) -> int:
    if model["width"] % model["heads"]:
        raise ValueError(
            f"a width of {model['width']} does not split into {model['heads']} heads. "
            f"Set heads to one of {divisors(model['width'])}, or set head_size."
        )
    return model["width"] // model["heads"]


def _mlp_width(model: dict[str, Any]) -> int:
    # A gated block has three matrices, so 8/3 gives it the parameters of an ungated one at 4.
    return -(-model["width"] * 8 // (3 * 64)) * 64 if model["gated"] else 4 * model["width"]


_DEFAULTS = {
    "kv_heads": lambda model: model["heads"],
    "head_size": _head_size,
    "mlp_width": _mlp_width,
    "init_std": lambda model: model["width"] ** -0.5,
}


class ModelConfig(Section):
    """The transformer. Its vocabulary size comes from the tokenizer."""

    family: Literal[*FAMILIES] = "llama"  # type: ignore[valid-type]
    """A preset for the keys below, and the architecture that an export has."""
    layers: Count
    """Transformer blocks."""
    width: Count
    """Width of the residual stream."""
    heads: Count
    """Query heads per layer."""
    causal: bool = True
    """Whether a token attends only to earlier ones."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    norm_eps: Positive = 1e-5
    """Added to the variance in every norm."""
    post_norm: bool = False
    """Normalise the embeddings and each residual sum, rather than each branch's input."""
    qk_norm: bool = False
    """Normalise each head's queries and keys."""
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    """The feed-forward nonlinearity."""
    gated: bool = True
    """Multiply the activation by a second projection, as in SwiGLU."""
    bias: bool = False
    """Give the projections a bias."""
    positions: Literal["rope", "learned"] = "rope"
    """Rotary angles, or a learned table."""
    max_positions: Count | None = None
    """The longest context, and the rows of a learned table. Default: `data.seq_len`."""
    token_types: Whole = 0
    """Rows of a sentence-type table. Pretraining uses the first; the rest are for fine-tuning."""
    head_transform: bool = False
    """A projection, activation and norm before the output matrix, and a bias after it."""
    tie_embeddings: bool = True
    """Use the embedding table as the output matrix."""
    dropout: Share = 0.0
    """Dropout on the embeddings and on each residual branch. Attention weights get none."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's frequency scaling."""
    kv_heads: Count = DERIVED
    """Key/value heads; fewer than `heads` gives grouped-query attention. Default: `heads`."""
    head_size: Count = DERIVED
    """Width of one head. Default: `width / heads`."""
    mlp_width: Count = DERIVED
    """Feed-forward width. Default: 4 × `width`, or 8/3 × rounded up to 64 if gated."""
    rope_theta: Positive | None = None
    """Base of the rotary frequencies. Default: 10000."""
    init_std: Positive = DERIVED
    """Standard deviation of the initial weights. Unless `post_norm`, those that write to the
    residual stream get it divided by sqrt(2 × `layers`). Default: 1 / sqrt(`width`)."""

    @model_validator(mode="before")
    @classmethod
    def _start_from_the_preset(cls, keys: Any) -> Any:
        family = isinstance(keys, dict) and FAMILIES.get(str(keys.get("family")).lower())
        return family.preset | keys if family else keys

    @field_validator("kv_heads")
    @classmethod
    def _share_query_heads_evenly(cls, kv_heads: int, info: ValidationInfo) -> int:
        if (heads := info.data.get("heads", kv_heads)) % kv_heads:
            raise ValueError(
                f"{heads} query heads cannot share {kv_heads} key/value heads evenly. "
                f"Use one of {divisors(heads)}."
            )
        return kv_heads

    @field_validator("head_size")
    @classmethod
    def _rotates_in_pairs(cls, size: int, info: ValidationInfo) -> int:
        if size % 2 and info.data.get("positions") == "rope":
            raise ValueError(
                f"rotary positions need an even head size, not {size}. "
                "Change width or heads, or set head_size."
            )
        return size

    @field_validator(*_DEFAULTS, mode="wrap")  # After the two above, so that it wraps them.
    @classmethod
    def _follow_from_the_sizes(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        if value is None and {"width", "heads", "gated"} <= info.data.keys():
            value = _DEFAULTS[str(info.field_name)](info.data)
        # Still None, it follows from a key that is wrong, and only that key is reported.
        return None if value is None else validate(value)

    @field_validator("rope_theta", "rope_scaling")
    @classmethod
    def _need_rotary_positions(cls, value: Any, info: ValidationInfo) -> Any:
        if info.data.get("positions") != "learned":
            return 10_000.0 if value is None and info.field_name == "rope_theta" else value
        if value is not None:
            raise ValueError("this model has learned positions. Remove the key, or set it to null.")
        return None
