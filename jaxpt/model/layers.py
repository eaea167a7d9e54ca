"""Projections, norms, tables and dropout."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.devices.mesh import as_rows, as_tokens, constrain, token_shards
from jaxpt.kernels import fp8
from jaxpt.kernels.products import transposed_matmul
from jaxpt.model.compute import Compute
from jaxpt.model.geometry import Sizes

# For elementwise work: redo it in the backward pass rather than keep its float32 intermediates.
recomputed = jax.checkpoint

_BIASED: dict[Any, tuple[str, ...]] = {
    "qkv": ("D->HK", "D->GK"),
    "attention": ("D->HK", "D->GK", "HK->D"),
}


def shape_of(axes: str, sizes: Sizes) -> list[int]:
    return [sizes[letter] for letter in axes.replace("->", "")]


def normal(axes: str, sizes: Sizes, std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs(), shape_of(axes, sizes)), axes=axes)


def filled(axes: str, sizes: Sizes, value: float) -> nnx.Param:
    return nnx.Param(jnp.full(shape_of(axes, sizes), value, jnp.float32), axes=axes)


@jax.custom_vjp
def matmul(x: Array, weight: Array) -> Array:
    """In x's type. The weight's gradient is float32, and so is its sum over the devices."""
    return x @ weight.astype(x.dtype)


def _matmul_backward(factors: tuple[Array, Array], dy: Array) -> Any:
    x, weight = factors  # Under FSDP the transpose is gathered anew, so no layer stays gathered.
    return dy @ weight.T, transposed_matmul(x, dy)


matmul.defvjp(lambda x, w: (matmul(x, w), (x, w.astype(x.dtype))), _matmul_backward)


def project(x_BTI: Array, weight_IO: Array, in_fp8: bool) -> Array:
    # As one matrix by another: with more axes, a CPU copies to transpose for the gradient.
    x = as_tokens(x_BTI).reshape(-1, len(weight_IO))
    return as_rows((fp8.matmul if in_fp8 else matmul)(x, weight_IO), len(x_BTI))


class Linear(nnx.Module):
    """A projection named by its axes: "D->HK" maps the model width to heads."""

    def __init__(self, axes: str, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.inputs, self.outputs = axes.split("->")
        # The 2 × layers branches that add to the residual stream share one branch's variance.
        is_residual = self.outputs == "D" and not config.post_norm
        std = config.init_std / math.sqrt(2 * config.layers if is_residual else 1)
        self.weight = normal(axes, sizes, 0 if is_residual and config.init == "mup" else std, rngs)
        is_biased = config.bias is True or axes in _BIASED.get(config.bias, ())
        self.bias = filled(self.outputs, sizes, 0) if is_biased else None
        self.flops = 6 * math.prod(shape_of(axes, sizes))  # For a token, forward and backward.

    def __call__(self, x: Array, in_fp8: bool = False) -> Array:
        weight, split = self.weight[...], len(self.inputs)
        y = project(x, weight.reshape(math.prod(weight.shape[:split]), -1), in_fp8)
        return self.add_bias(y.reshape(*x.shape[:2], *weight.shape[split:]))

    def add_bias(self, y: Array) -> Array:
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return constrain(y, f"BT{self.outputs}")


class Norm(nnx.Module):
    """RMSNorm or LayerNorm over the last axes, computed in float32."""

    def __init__(self, axes: str, sizes: Sizes, config: ModelConfig):
        self.eps, self.offset = config.norm_eps, int(config.norm == "rms_plus_one")
        self.scale = filled(axes, sizes, 1 - self.offset)
        self.bias = filled(axes, sizes, 0) if config.norm == "layer" else None

    def __call__(self, x: Array) -> Array:
        # On a list of tokens, as the products around it are, so that it compiles to one kernel.
        return as_rows(self._normalise(as_tokens(x)), len(x))

    @recomputed
    def _normalise(self, x: Array) -> Array:
        y, scale = x.astype(jnp.float32), self.scale[...] + self.offset
        axes = tuple(range(-scale.ndim, 0))
        if self.bias is not None:
            y -= y.mean(axes, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(axes, keepdims=True) + self.eps) * scale
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def scaled(x: Array, factor: float) -> Array:
    """In float32, because bfloat16 would round the factor itself, by up to 0.4%."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def per_device(table: Array, rows: int, length: int) -> Array:
    """A table [V, D] as [Z, V, D], with a copy for each device that has some of a batch's tokens.

    Each device then sums its own gradient. A table that has its copies is left as it is.
    """
    copies = token_shards(rows, length)
    return constrain(jnp.broadcast_to(table, (copies, *table.shape[-2:])), "ZV")


class Embedding(nnx.Module):
    """A vector for each id."""

    def __init__(self, axis: str, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        std = 1 if config.init == "mup" else config.init_std
        self.weight = normal(f"{axis}D", sizes, std, rngs)

    def __call__(self, ids_BT: Array, compute: Compute) -> Array:
        def look_up(table_VD: Array, ids: Array) -> Array:
            if compute.one_hot_embedding:  # Its gradient is a product too, not a scatter.
                return matmul(jax.nn.one_hot(ids, len(table_VD), dtype=compute.dtype), table_VD)
            return table_VD[ids].astype(compute.dtype)

        table_ZVD = per_device(self.weight[...], *ids_BT.shape)
        x = jax.vmap(look_up)(table_ZVD, as_tokens(ids_BT).reshape(len(table_ZVD), -1))
        return constrain(as_rows(x.reshape(ids_BT.size, -1), len(ids_BT)), "BTD")


def dropout(x_BTD: Array, rate: float, keys_B: Array | None, site: int | Array) -> Array:
    """Each row has its own key, so its mask does not depend on the mesh or on accumulation."""
    if keys_B is None or rate == 0:
        return x_BTD

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x_BTD.shape[1:])

    return jnp.where(jax.vmap(kept)(keys_B), x_BTD / (1 - rate), 0)
