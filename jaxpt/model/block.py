"""One layer: attention and a feed-forward, each with its norms and residual connection."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array

from jaxpt.config.model import LayerSpec, ModelConfig
from jaxpt.devices.mesh import as_rows, as_tokens
from jaxpt.model.attention import Attention, Cache, Context
from jaxpt.model.compute import Compute
from jaxpt.model.experts import Experts
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import Norm
from jaxpt.model.mlp import Mlp


class Block(nnx.Module):
    """It has each kind of feed-forward that the pattern has. A layer's spec says which it uses."""

    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config

        def norm(unless: str) -> Norm | None:
            return None if config.branch_norm == unless else Norm("D", sizes, config)

        self.attention_norm, self.attention_output_norm = norm("after"), norm("before")
        self.mlp_norm, self.mlp_output_norm = norm("after"), norm("before")
        self.attention = Attention(sizes, config, rngs)
        if not all(spec.experts for spec in config.layer_specs):
            self.mlp = Mlp("F", sizes, config, rngs)
        if config.experts:
            self.experts = Experts(sizes, config, rngs)

    def __call__(
        self,
        x: Array,
        context: Context,
        compute: Compute,
        drop: Callable[[Array, int], Array],
        cache: Cache | None,
    ) -> tuple[Array, Cache | None, dict[str, Array]]:
        """Each metric is a scalar, or has one for each row. Its mean over the layers is logged."""

        def residual(x: Array, site: int, norm: Any, output_norm: Any, branch: Any) -> Any:
            y, extra = branch(norm(x) if norm and not self.config.post_norm else x)
            x = _add(x, drop(output_norm(y) if output_norm else y, site))
            return norm(x) if self.config.post_norm else x, extra

        def attend(x: Array) -> Any:
            return self.attention(x, context, compute, cache)

        def feed_forward(x: Array) -> Any:
            if context.spec.experts:
                return self.experts(x, context.is_real_BT, compute)
            return self.mlp(x, compute.fp8)

        x, new_cache = residual(x, 1, self.attention_norm, self.attention_output_norm, attend)
        x, metrics = residual(x, 2, self.mlp_norm, self.mlp_output_norm, feed_forward)
        return x, new_cache, metrics

    def flops(self, seq_len: int, spec: LayerSpec) -> float:
        feed_forward = self.experts if spec.experts else self.mlp
        return self.attention.flops(seq_len, spec.window) + feed_forward.flops()

    def saved_activations(self, remat: str, spec: LayerSpec) -> list[str]:
        norms = 4 if self.config.branch_norm == "both" else 2
        return [
            *"E" * (norms if remat == "none" else 1),  # Each norm's input, or else the block's.
            *self.attention.saved_activations(remat),
            *(self.experts if spec.experts else self.mlp).saved_activations(remat),
        ]


def _add(x: Array, y: Array) -> Array:
    # On a list of tokens, like the product that gave y, which can then add x as it writes.
    return as_rows(as_tokens(x) + as_tokens(y), len(x))
