"""The feed-forward sub-layer."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import Linear, recomputed

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Mlp(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.activation = config.activation
        self.gate = Linear("D->F", sizes, config, rngs) if config.gated else None
        self.up = Linear("D->F", sizes, config, rngs)
        self.down = Linear("F->D", sizes, config, rngs)

    def __call__(self, x_BTD: Array) -> tuple[Array, dict[str, Array]]:
        """The output, and any scalar metrics to log."""
        activate = ACTIVATIONS[self.activation]

        @recomputed
        def hidden(up: Array, gate: Array | None) -> Array:
            return activate(up) if gate is None else activate(gate) * up

        return self.down(hidden(self.up(x_BTD), self.gate(x_BTD) if self.gate else None)), {}

    def flops(self) -> int:
        return sum(each.flops for each in (self.gate, self.up, self.down) if each)

    def saved_activations(self, remat: str) -> list[str]:
        return ["E", *"F" * (3 if self.gate else 2)] if remat == "none" else []
