"""A mixture of experts that drops no token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ExpertsConfig, ModelConfig
from jaxpt.devices.mesh import as_sequences, as_tokens, constrain, partition, token_shards
from jaxpt.model.layers import Compute, Mlp, Sizes, filled, normal, recomputed
from jaxpt.model.moe_dispatch import AXES, FeedForward, Tokens, Weights, mix

# MERGED model.router
# Which experts a token goes to, and the losses that keep their loads even. All in float32.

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
        return constrain(as_sequences(logits, len(x_BTD)), "BTR")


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


# MERGED model.experts


class Experts(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        assert config.experts
        self.config, self.activation = config.experts, config.activation
        self.router = Router(sizes, config.init_std, rngs)
        keys = jax.random.split(rngs(), self.config.count)
        self.routed = jax.vmap(lambda key: Mlp("U", sizes, config, nnx.Rngs(key)))(keys)
        self.shared = Mlp("W", sizes, config, rngs) if self.config.shared_width else None
        self.shared_gate = filled("D", sizes, 0) if self.config.shared_gate else None

    def __call__(
        self, x_BTD: Array, is_real_BT: Array, compute: Compute
    ) -> tuple[Array, dict[str, Array]]:
        logits_BTN = self.router(x_BTD)
        y_BTD, chosen_BTC = self._on_each_device(x_BTD, logits_BTN, compute)
        if self.shared:
            y_BTD += self._shared(x_BTD, compute)
        return y_BTD, statistics(logits_BTN, chosen_BTC, is_real_BT)

    def _on_each_device(self, x_BTD: Array, logits_BTN: Array, compute: Compute) -> Any:
        """The compiler cannot split a sort. Devices that split U each give a part of the sum."""
        parts = {name: getattr(self.routed, name) for name in AXES}
        weights = {name: part.weight[...] for name, part in parts.items() if part}
        mixed: Any = functools.partial(self._mix, FeedForward(self.activation, compute.grouped))
        if jax.sharding.get_abstract_mesh().size > 1:
            tokens = "BT" if token_shards(*x_BTD.shape[:2]) > 1 else ""  # One text is not split.
            specs = {name: partition(AXES[name]) for name in weights}
            mixed = jax.shard_map(
                mixed,
                in_specs=(partition(tokens), partition(tokens), specs),
                out_specs=(partition(f"U{tokens}"), partition(tokens)),
                check_vma=False,
            )
        y_UBTD, chosen_BTC = mixed(x_BTD, logits_BTN, weights)
        return constrain(y_UBTD.sum(0), "BTD"), chosen_BTC

    def _mix(self, layer: FeedForward, x_BTD: Array, logits_BTN: Array, weights: Weights) -> Any:
        chosen_TC, gates_TC = choose(logits_BTN.reshape(-1, self.config.count), self.config)
        y_TD = mix(layer, weights, Tokens(x_BTD.reshape(-1, x_BTD.shape[-1]), chosen_TC, gates_TC))
        return y_TD.reshape(1, *x_BTD.shape), chosen_TC.reshape(*x_BTD.shape[:2], -1)

    def _shared(self, x_BTD: Array, compute: Compute) -> Array:
        assert self.shared
        y_BTD, _ = self.shared(x_BTD, compute.fp8)
        if self.shared_gate is None:
            return y_BTD
        gate_BT1 = jax.nn.sigmoid((x_BTD * self.shared_gate[...]).sum(-1, keepdims=True))
        return y_BTD * gate_BT1.astype(y_BTD.dtype)

    def flops(self) -> int:
        shared = self.shared.flops() if self.shared else 0
        return self.router.flops + self.config.active * self.routed.flops() + shared

    def saved_activations(self, remat: str) -> list[str]:
        if remat != "none":
            return []
        shared = self.shared.saved_activations(remat) if self.shared else []
        projected = "UU" if self.routed.gate else "U"
        return ["E", *"RRRR", *self.config.active * projected, *shared]
