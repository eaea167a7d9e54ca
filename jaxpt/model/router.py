"""Which experts a token goes to, and the losses that keep their loads even. All in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ExpertsConfig
from jaxpt.devices.mesh import as_rows, as_tokens, constrain
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import normal, recomputed

LOADS = "expert_loads"


class Router(nnx.Module):
    def __init__(self, sizes: Sizes, std: float, rngs: nnx.Rngs):
        self.weight = normal("D->R", sizes, std, rngs)
        self.flops = 6 * sizes["D"] * sizes["R"]

    @recomputed
    def __call__(self, x_BTD: Array) -> Array:
        """A logit for each expert. In bfloat16, close ones would tie."""
        x = as_tokens(x_BTD).astype(jnp.float32)
        logits = jnp.matmul(x, self.weight[...], precision="highest")
        return constrain(as_rows(logits, len(x_BTD)), "BTR")


def choose(logits_TN: Array, config: ExpertsConfig) -> tuple[Array, Array]:
    """Each token's C active experts, and the weight of each."""
    _, chosen_TC = jax.lax.top_k(jax.lax.stop_gradient(logits_TN), config.active)
    # A masked sum and not a gather, whose gradient would be a scatter.
    is_chosen_TCN = chosen_TC[..., None] == jnp.arange(config.count)
    logits_TC = jnp.where(is_chosen_TCN, logits_TN[:, None], 0).sum(-1)
    among = logits_TC if config.renormalize else logits_TN
    return chosen_TC, jnp.exp(logits_TC - jax.nn.logsumexp(among, -1, keepdims=True))


def statistics(logits_BTN: Array, chosen_BTC: Array, is_real_BT: Array) -> dict[str, Array]:
    """Each row's losses, and how many tokens each expert got. Padding counts in none of them.

    A loss is a row's own, so that it does not depend on how rows fall into micro-batches.
    """
    count, active = logits_BTN.shape[-1], chosen_BTC.shape[-1]
    share_BT = is_real_BT / jnp.maximum(is_real_BT.sum(1, keepdims=True), 1)
    goes_BTN = (chosen_BTC[..., None] == jnp.arange(count)).any(2) & is_real_BT[..., None]
    load_BN = (share_BT[..., None] * goes_BTN).sum(1) / active
    probability_BN = (share_BT[..., None] * jax.nn.softmax(logits_BTN)).sum(1)
    return {
        "balance_loss": count * (load_BN * probability_BN).sum(-1),
        "router_z_loss": (share_BT * jax.nn.logsumexp(logits_BTN, -1) ** 2).sum(1),
        LOADS: goes_BTN.sum((0, 1), dtype=jnp.float32),
    }


def penalty(metrics: dict[str, Array], config: ExpertsConfig) -> Array:
    """What the routers add to the objective."""
    return config.balance * metrics["balance_loss"] + config.z_loss * metrics["router_z_loss"]


def extreme_loads(loads_LN: Array) -> dict[str, Array]:
    """Of the busiest and the idlest expert in any layer. 1 is an even share."""
    shares_LN = loads_LN * loads_LN.shape[1] / jnp.maximum(loads_LN.sum(1, keepdims=True), 1)
    return {"expert_load_max": shares_LN.max(), "expert_load_min": shares_LN.min()}
