"""A mixture of experts that drops no token.

Each device copies its T tokens once for each of their C experts, and sorts those M rows by expert.
The feed-forward is then made of grouped products, and the rows go back to their tokens.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.devices.mesh import constrain, gathered, partition, scattered_sum, shards
from jaxpt.kernels import grouped
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import filled, recomputed
from jaxpt.model.mlp import Mlp, activate
from jaxpt.model.router import Router, choose, statistics

_AXES = {"gate": "NDU", "up": "NDU", "down": "NUD"}


class Experts(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        assert config.experts
        self.config, self.activation = config.experts, config.activation
        self.router = Router(sizes, config.init_std, rngs)
        keys = jax.random.split(rngs(), self.config.count)
        self.routed = jax.vmap(lambda key: Mlp("U", sizes, config, nnx.Rngs(key)))(keys)
        self.shared = Mlp("W", sizes, config, rngs) if self.config.shared_width else None
        self.shared_gate = filled("D", sizes, 0) if self.config.shared_gate else None

    def __call__(self, x_BTD: Array, is_real_BT: Array) -> tuple[Array, dict[str, Array]]:
        logits_BTN = self.router(x_BTD)
        parts = {name: getattr(self.routed, name) for name in _AXES}
        weights = {name: part.weight[...] for name, part in parts.items() if part}
        y_BTD, chosen_BTC = self._on_each_device(x_BTD, logits_BTN, weights)
        if self.shared:
            y_BTD += self._shared(x_BTD)
        return y_BTD, statistics(logits_BTN, chosen_BTC, is_real_BT)

    def _on_each_device(self, x_BTD: Array, logits_BTN: Array, weights: Any) -> tuple[Array, Array]:
        """The compiler cannot split a sort. Devices that split U each give a part of the sum."""
        mix: Any = self._mix
        if jax.sharding.get_abstract_mesh().size > 1:
            rows = "B" if len(x_BTD) % shards("B") == 0 else ""  # One text is not split.
            specs = {name: partition(_AXES[name]) for name in weights}
            mix = jax.shard_map(
                mix,
                in_specs=(partition(rows), partition(rows), specs),
                out_specs=(partition(f"U{rows}"), partition(rows)),
                check_vma=False,
            )
        y_UBTD, chosen_BTC = mix(x_BTD, logits_BTN, weights)
        return constrain(y_UBTD.sum(0), "BTD"), chosen_BTC

    def _mix(self, x_BTD: Array, logits_BTN: Array, weights: Any) -> tuple[Array, Array]:
        chosen_TC, gates_TC = choose(logits_BTN.reshape(-1, self.config.count), self.config)
        order = _sorted_by_expert(chosen_TC, self.config.count)

        def product(x_MI: Array, name: str) -> Array:
            return _product(_AXES[name], x_MI, weights[name], order.sizes_N)

        @recomputed
        def hidden(up: Array, gate: Array | None, weight_M1: Array) -> Array:
            # Weighted here, so that the backward pass need not keep each expert's output.
            return (activate(self.activation, up, gate) * weight_M1).astype(up.dtype)

        x_MD = _to_rows(x_BTD.reshape(-1, x_BTD.shape[-1]), order.token_M, order.row_TC)
        weight_M1 = _to_rows(gates_TC.reshape(-1, 1), order.choice_M, order.row_TC.reshape(-1, 1))
        gate_MU = product(x_MD, "gate") if "gate" in weights else None
        y_MD = product(hidden(product(x_MD, "up"), gate_MU, weight_M1), "down")
        y_TD = _to_tokens(y_MD, order.token_M, order.row_TC)
        return y_TD.reshape(1, *x_BTD.shape), chosen_TC.reshape(*x_BTD.shape[:2], -1)

    def _shared(self, x_BTD: Array) -> Array:
        assert self.shared
        y_BTD, _ = self.shared(x_BTD)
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
        return ["E", *"RRRR", *self.config.active * self.routed.saved_activations(remat), *shared]


class Order(NamedTuple):
    choice_M: Array
    """Which of the T × C choices each row is."""
    token_M: Array
    row_TC: Array
    sizes_N: Array


def _sorted_by_expert(chosen_TC: Array, count: int) -> Order:
    choice_M = jnp.argsort(chosen_TC.ravel())
    sizes_N = (chosen_TC.reshape(-1, 1) == jnp.arange(count)).sum(0)
    row_TC = jnp.argsort(choice_M).reshape(chosen_TC.shape)
    return Order(choice_M, choice_M // chosen_TC.shape[1], row_TC, sizes_N)


# Each of these two is the other's gradient. JAX's own would be a scatter, which is slow.
@jax.custom_vjp
def _to_rows(x_TD: Array, token_M: Array, row_TC: Array) -> Array:
    return x_TD[token_M]


@jax.custom_vjp
def _to_tokens(y_MD: Array, token_M: Array, row_TC: Array) -> Array:
    return y_MD[row_TC].sum(1)


_to_rows.defvjp(
    lambda x, *order: (_to_rows(x, *order), order),
    lambda order, dy: (_to_tokens(dy, *order), None, None),
)
_to_tokens.defvjp(
    lambda y, *order: (_to_tokens(y, *order), order),
    lambda order, dx: (_to_rows(dx, *order), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(axes: str, x_MI: Array, shard: Array, sizes_N: Array) -> Array:
    """The weight is gathered in x's type, and its gradient is summed in float32."""
    return grouped.matmul(x_MI, gathered(shard.astype(x_MI.dtype), axes, "D"), sizes_N)


def _product_backward(axes: str, kept: tuple[Array, Array, Array], dy_MO: Array) -> Any:
    x_MI, shard, sizes_N = kept
    dx_MI = grouped.matmul(dy_MO, gathered(shard, axes, "D"), sizes_N, transposed=True)
    return dx_MI, scattered_sum(grouped.weight_gradient(x_MI, dy_MO, sizes_N), axes, "D"), None


_product.defvjp(
    lambda axes, x, w, sizes: (_product(axes, x, w, sizes), (x, w.astype(x.dtype), sizes)),
    _product_backward,
)
