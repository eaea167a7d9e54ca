"""One layer: attention and a feed-forward, each with its norm and residual connection."""

from collections.abc import Callable
from typing import NamedTuple

from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.kernels.kernel import Kernel
from jaxpt.model.attention import Attention, Cache, Context
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import Norm
from jaxpt.model.mlp import Mlp


class LayerSpec(NamedTuple):
    """What may differ from one layer to the next."""

    window: int | None = None
    rotary: bool = True


def layer_pattern(config: ModelConfig) -> tuple[LayerSpec, ...]:
    """The specs that repeat through the depth. Their number must divide `config.layers`."""
    return (LayerSpec(rotary=config.positions == "rope"),)


class Extras(NamedTuple):
    """What a block gives beside its output."""

    cache: Cache | None
    metrics: dict[str, Array]
    """Scalars. The mean of each over the layers is logged under its name."""


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.attention_norm = Norm("D", sizes, config)
        self.attention = Attention(sizes, config, rngs)
        self.mlp_norm = Norm("D", sizes, config)
        self.mlp = Mlp(sizes, config, rngs)

    def __call__(
        self,
        x: Array,
        context: Context,
        kernel: Kernel,
        drop: Callable[[Array, int], Array],
        cache: Cache | None,
    ) -> tuple[Array, Extras]:
        post_norm = self.config.post_norm
        y, cache = self.attention(
            x if post_norm else self.attention_norm(x), context, kernel, cache
        )
        x = self.attention_norm(_add(x, drop(y, 1))) if post_norm else _add(x, drop(y, 1))
        y, metrics = self.mlp(x if post_norm else self.mlp_norm(x))
        x = self.mlp_norm(_add(x, drop(y, 2))) if post_norm else _add(x, drop(y, 2))
        return x, Extras(cache, metrics)

    def flops(self, seq_len: int, spec: LayerSpec) -> float:
        return self.attention.flops(seq_len, spec.window) + self.mlp.flops()

    def saved_activations(self, remat: str) -> list[str]:
        inputs = ["E", "E"] if remat == "none" else ["E"]  # Each norm's, or else the block's.
        return [
            *inputs,
            *self.attention.saved_activations(remat),
            *self.mlp.saved_activations(remat),
        ]


def _add(x: Array, y: Array) -> Array:
    # On a list of tokens, like the product that gave y, which can then add x as it writes.
    return (x.reshape(-1, x.shape[-1]) + y.reshape(-1, y.shape[-1])).reshape(x.shape)
