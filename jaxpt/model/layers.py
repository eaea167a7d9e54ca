"""Projections, norms, tables and dropout."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.devices.mesh import constrain
from jaxpt.model.geometry import Sizes

# For elementwise work: redo it in the backward pass rather than keep its float32 intermediates.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def shape_of(axes: str, sizes: Sizes) -> list[int]:
    return [sizes[letter] for letter in axes.replace("->", "")]


def normal(axes: str, sizes: Sizes, std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs(), shape_of(axes, sizes)), axes=axes)


def filled(axes: str, sizes: Sizes, value: float) -> nnx.Param:
    return nnx.Param(jnp.full(shape_of(axes, sizes), value, jnp.float32), axes=axes)


class Linear(nnx.Module):
    """A projection named by its axes: "D->HK" maps the model width to heads."""

    def __init__(self, axes: str, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.inputs, self.outputs = axes.split("->")
        # The 2 × layers branches that add to the residual stream share one branch's variance.
        is_residual = self.outputs == "D" and not config.post_norm
        std = config.init_std / math.sqrt(2 * config.layers if is_residual else 1)
        self.weight = normal(axes, sizes, std, rngs)
        self.bias = filled(self.outputs, sizes, 0) if config.bias else None

    def __call__(self, x: Array) -> Array:
        # As one matrix by another: with more axes, a CPU copies to transpose for the gradient.
        weight, split = self.weight[...].astype(x.dtype), len(self.inputs)
        fan_in = math.prod(weight.shape[:split])
        y = x.reshape(-1, fan_in) @ weight.reshape(fan_in, -1)
        y = y.reshape(*x.shape[:2], *weight.shape[split:])
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return constrain(y, f"BT{self.outputs}")


class Norm(nnx.Module):
    """RMSNorm or LayerNorm over the last axis, computed in float32."""

    def __init__(self, axis: str, sizes: Sizes, config: ModelConfig):
        self.eps = config.norm_eps
        self.scale = filled(axis, sizes, 1)
        self.bias = filled(axis, sizes, 0) if config.norm == "layer" else None

    @recomputed
    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps) * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Table(nnx.Module):
    """A vector for each id."""

    def __init__(self, axis: str, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.axis = axis
        self.weight = normal(f"{axis}D", sizes, config.init_std, rngs)

    def __call__(self, ids_BT: Array) -> Array:
        # Whole rows are gathered first, or the compiler would copy the batch to every device.
        return constrain(constrain(self.weight[...], self.axis)[ids_BT], "BTD")


def dropout(x_BTD: Array, rate: float, keys_B: Array | None, site: int | Array) -> Array:
    """Each row has its own key, so its mask does not depend on the mesh or on accumulation."""
    if keys_B is None or rate == 0:
        return x_BTD

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x_BTD.shape[1:])

    return jnp.where(jax.vmap(kept)(keys_B), x_BTD / (1 - rate), 0)
