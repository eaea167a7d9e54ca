"""Projections, norms, tables and dropout."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jaxpt.config import plugins
from jaxpt.config.model import LayerSpec, ModelConfig, RopeScaling
from jaxpt.devices.mesh import as_sequences, as_tokens, constrain, token_shards
from jaxpt.kernels.attention import RESIDUALS, Kernel
from jaxpt.kernels.grouped_matmul import Grouped
from jaxpt.kernels.matmul import fp8_matmul, matmul

# MERGED model.compute
# How the model's function is computed. No choice here changes it, beyond rounding.


def _is_attention(primitive: Any, *_: Any, **parameters: Any) -> bool:
    # cuDNN's kernel takes no checkpoint name, so it is known by its own.
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
    return is_cudnn or (primitive.name == "name" and parameters["name"] == RESIDUALS)


# What a block keeps for the backward pass beside its input, from the fastest to the leanest.
REMAT_POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "selective": _is_attention,
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclass(frozen=True)
class Compute:
    dtype: str = "float32"
    kernel: Kernel = field(default_factory=Kernel)
    remat: str = "none"
    unroll: bool = False
    """Compile each layer apart: slower to compile than a loop, but faster to run."""
    one_hot_embedding: bool = False
    logits_at_once: int = 2**23
    """The most logits that a device holds at a time in the loss."""
    compiler_options: tuple[tuple[str, bool | int | float | str], ...] = ()
    fp8: bool = False
    """For the blocks' projections. The experts' products have their own say."""
    grouped: Grouped = field(default_factory=Grouped)

    def checkpointed(self, block: Callable[..., Any], in_a_loop: bool) -> Any:
        """`block`, recomputing in the backward pass what the remat policy does not keep."""
        policy = REMAT_POLICIES[self.remat]
        # Outside a loop, the compiler would see that it has done this work, and keep the results.
        return jax.checkpoint(block, policy=policy, prevent_cse=not in_a_loop) if policy else block

    def jit(self, mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit` with these settings, and with `mesh` as the current one while tracing."""
        # Left to themselves, accelerators would round the factors of a float32 product.
        precision = "highest" if self.dtype == "float32" else "default"

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            with (
                jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
                jax.default_matmul_precision(precision),
            ):
                return function(*arguments)

        return jax.jit(traced, compiler_options=dict(self.compiler_options), **options)


# MERGED model.geometry
# What follows from a model's config, for the network and for the formats that store it.

Sizes = dict[str, int]


def axis_sizes(config: ModelConfig, vocabulary_rows: int) -> Sizes:
    """The length of each axis of the weights, by the letters of devices/mesh.py."""
    experts = config.experts
    return {
        "D": config.width,
        "E": config.width,
        "F": config.mlp_width,
        "U": config.expert_width,
        "W": experts.shared_width if experts else 0,
        "N": experts.count if experts else 0,
        "R": experts.count if experts else 0,
        "H": config.heads,
        "G": config.kv_heads,
        "K": config.head_size,
        "V": vocabulary_rows,
        "P": config.max_positions or 0,
        "Y": config.token_types,
        "L": config.layers,
    }


def cache_name(spec: LayerSpec) -> str:
    """Layers with the same window keep their keys and values in one stack."""
    return f"cache_{spec.window or 'all'}"


def has_part(spec: LayerSpec, name: str) -> bool:
    """Whether a layer has the weight or the cache with this dotted name."""
    parts = name.split(".")
    if any(part.startswith("cache_") for part in parts):
        return cache_name(spec) in parts
    return ("mlp" if spec.experts else "experts") not in parts


def layers_with(config: ModelConfig, name: str) -> list[int]:
    """The layers that a stack has an entry for."""
    return [n for n, spec in enumerate(config.all_layer_specs) if has_part(spec, name)]


def rotary_rates(theta: float, head_size: int) -> np.ndarray:
    """The angle by which one position turns each pair of dimensions, before any scaling."""
    return theta ** (-np.arange(0, head_size, 2) / head_size)


def rotary_scales(theta: float, head_size: int, scaling: RopeScaling | None) -> np.ndarray:
    """What `scaling` multiplies each of those rates by."""
    rates = rotary_rates(theta, head_size)
    if not scaling or scaling.type == "linear":
        return np.full_like(rates, 1 / scaling.factor if scaling else 1)
    fastest = (scaling.original_max_positions or 0) / (2 * np.pi)  # Its turns in that context.
    if scaling.low_freq_factor:  # The ramp is linear in a pair's turns.
        bounds = np.array([scaling.low_freq_factor, scaling.high_freq_factor])
        return np.interp(fastest * rates, bounds, [1 / scaling.factor, 1])
    # YaRN's ramp is linear in a pair's index, between those that make beta turns.
    betas = np.array([scaling.beta_fast, scaling.beta_slow])
    first, last = head_size / 2 * np.log(fastest / betas) / max(math.log(theta), 1e-9)
    first, last = max(math.floor(first), 0), min(math.ceil(last), head_size - 1)
    ramp = np.clip((np.arange(len(rates)) - first) / ((last - first) or 1), 0, 1)
    return 1 + ramp * (1 / scaling.factor - 1)


def rotary_gain(scaling: RopeScaling | None) -> float:
    """What `scaling` multiplies queries and keys by."""
    if not scaling or scaling.type != "yarn":
        return 1
    return scaling.attention_factor or 1 + math.log(max(scaling.factor, 1)) / 10


# MERGED model.plugins
# Users' own functions inside the model.


def shape_preserving(kind: str, name: str) -> Callable[..., Array]:
    """A plug-in whose result takes the place of its first argument."""

    def call(x: Array, *others: Any) -> Array:
        y = plugins.find(kind, name)(x, *others)
        if (shape := getattr(y, "shape", None)) != x.shape:
            raise plugins.mistake(kind, name, f"must return the shape {x.shape}, not {shape}.")
        return y.astype(x.dtype)

    return call


# MERGED model.layers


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


def project(x_BTI: Array, weight_IO: Array, in_fp8: bool) -> Array:
    # As one matrix by another: with more axes, a CPU copies to transpose for the gradient.
    x = as_tokens(x_BTI).reshape(-1, len(weight_IO))
    return as_sequences((fp8_matmul if in_fp8 else matmul)(x, weight_IO), len(x_BTI))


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
        return as_sequences(self._normalise(as_tokens(x)), len(x))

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
        return constrain(as_sequences(x.reshape(ids_BT.size, -1), len(ids_BT)), "BTD")


def dropout(x_BTD: Array, rate: float, keys_B: Array | None, site: int | Array) -> Array:
    """Each row has its own key, so its mask does not depend on the mesh or on accumulation."""
    if keys_B is None or rate == 0:
        return x_BTD

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x_BTD.shape[1:])

    return jnp.where(jax.vmap(kept)(keys_B), x_BTD / (1 - rate), 0)


# MERGED model.mlp
# The feed-forward sub-layer.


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
