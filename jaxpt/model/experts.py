"""A mixture of experts that drops no token."""

import functools
from typing import Any

import jax
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.devices.mesh import constrain, partition, token_shards
from jaxpt.model.compute import Compute
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import filled
from jaxpt.model.mlp import Mlp
from jaxpt.model.routed import AXES, FeedForward, Tokens, Weights, mix
from jaxpt.model.router import Router, choose, statistics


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
