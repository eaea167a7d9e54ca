"""The feed-forward sub-layer."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import Linear, recomputed
from jaxpt.model.plugins import shape_preserving

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


def activate(activation: str, up: Array, gate: Array | None) -> Array:
    function = ACTIVATIONS.get(activation) or shape_preserving("activation", activation)
    return function(up) if gate is None else function(gate) * up


class Mlp(nnx.Module):
    def __init__(self, axis: str, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.axis, self.activation = axis, config.activation
        self.gate = Linear(f"D->{axis}", sizes, config, rngs) if config.gated else None
        self.up = Linear(f"D->{axis}", sizes, config, rngs)
        self.down = Linear(f"{axis}->D", sizes, config, rngs)

    def __call__(self, x_BTD: Array, in_fp8: bool) -> tuple[Array, dict[str, Array]]:
        """The output, and any metrics to log."""
        hidden = recomputed(functools.partial(activate, self.activation))
        up, gate = self.up(x_BTD, in_fp8), self.gate(x_BTD, in_fp8) if self.gate else None
        return self.down(hidden(up, gate), in_fp8), {}

    def flops(self) -> int:
        return sum(each.flops for each in (self.gate, self.up, self.down) if each)

    def saved_activations(self, remat: str) -> list[str]:
        return ["E", *self.axis * (3 if self.gate else 2)] if remat == "none" else []
