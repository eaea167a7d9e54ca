"""The attention mixer, with its rotary positions and its key/value cache."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxpt.config.model import LayerSpec, ModelConfig, RopeScaling
from jaxpt.devices.mesh import constrain
from jaxpt.kernels.attention import KEPT_FOR_BACKWARD, AttentionCall, plain_attention
from jaxpt.model.layers import (
    Context,
    Linear,
    Norm,
    Saved,
    filled,
    project,
    recomputed,
    scaled,
    shape_preserving,
)


class Attention(nnx.Module):
    """Grouped-query self-attention."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs):
        self.config = config
        self.query = Linear("D->HK", config, rngs)
        self.key = Linear("D->GK", config, rngs)
        self.value = Linear("D->GK", config, rngs)
        self.output = Linear("HK->D", config, rngs)
        if config.qk_norm:
            together = config.qk_norm == "all_heads"
            self.query_norm = Norm("HK" if together else "K", config)
            self.key_norm = Norm("GK" if together else "K", config)
        self.gate = Linear("D->HK", config, rngs) if config.output_gate else None
        self.sinks = filled("H", [config.heads], 0) if config.sinks else None

    def __call__(self, x_BTD: Array, context: Context) -> Array:
        compute = context.compute
        q_BTHK, k_BTGK, v_BTGK = self._project(x_BTD, compute.fuses, compute.fp8)
        if self.config.qk_norm:
            q_BTHK = self.query_norm(q_BTHK)
            k_BTGK = self.key_norm(k_BTGK)
        if context.rotation:
            q_BTHK = rotate(q_BTHK, context.rotation, compute.fuses)
            k_BTGK = rotate(k_BTGK, context.rotation, compute.fuses)
        y_BTHK = self._attend(q_BTHK, k_BTGK, v_BTGK, context)
        if self.gate:
            y_BTHK = _gated(y_BTHK, self.gate(x_BTD, compute.fp8))
        return checkpoint_name(self.output(y_BTHK, compute.fp8), KEPT_FOR_BACKWARD)

    def _project(self, x_BTD: Array, fused: bool, in_fp8: bool) -> list[Array]:
        """Queries, keys and values. One fused product is laid out by group, to shard by G."""
        parts = (self.query, self.key, self.value)
        if not fused or any(part.lora for part in parts):
            return [part(x_BTD, in_fp8) for part in parts]
        sequences, length, width = x_BTD.shape
        groups, size = self.config.kv_heads, self.config.head_size
        weight = jnp.concatenate([p.weight[...].reshape(width, groups, -1, size) for p in parts], 2)
        qkv = project(x_BTD, weight.reshape(width, -1), in_fp8)
        qkv = constrain(qkv.reshape(sequences, length, *weight.shape[1:]), "BTG")
        heads = self.config.heads // groups
        split = zip(parts, jnp.split(qkv, [heads, heads + 1], axis=3), strict=True)
        return [part.add_bias(y.reshape(sequences, length, -1, size)) for part, y in split]

    def _attend(self, q: Array, k: Array, v: Array, context: Context) -> Array:
        sinks_H = None if self.sinks is None else self.sinks[...]
        call = replace(self.kernel_call(context.layer), segments=context.segments, sinks=sinks_H)
        if context.cache is None:
            q, k, v = (checkpoint_name(each, KEPT_FOR_BACKWARD) for each in (q, k, v))
            attend: Any = context.compute.kernel
        else:
            k, v, visible_BTS = with_cache(k, v, call, context)
            attend = functools.partial(plain_attention, visible_BTS=visible_BTS)
        if not self.config.attention:
            return attend(q, k, v, call)
        # A plug-in is promised the usual scale, so any other goes into the queries.
        q = scaled(q, call.scale * q.shape[-1] ** 0.5 if call.scale else 1)
        attend = functools.partial(attend, call=replace(call, scale=None))
        return shape_preserving("attention", self.config.attention)(q, k, v, attend)

    def kernel_call(self, layer: LayerSpec) -> AttentionCall:
        """What the kernel is asked to compute in a layer, with a shape in place of the sinks."""
        sinks: Any = jax.ShapeDtypeStruct((self.config.heads,), np.float32)
        return replace(call_in(layer, self.config), sinks=sinks if self.config.sinks else None)

    def flops(self, seq_len: int, window: int | None) -> float:
        config = self.config
        scores = 12 * config.heads * config.head_size * keys_seen(config, seq_len, window)
        return projection_flops(self) + scores

    def saved_activations(self, remat: str) -> Saved:
        """The input (or, under remat, the output), and the kernel's q, k, v and result."""
        if remat == "full":
            return Saved()
        config = self.config
        arrays = 3 if config.qk_norm and remat == "none" else 2  # With each norm's input.
        gating = 2 if self.gate and remat == "none" else 0
        return Saved(
            whole=config.width,
            split=(arrays + gating) * config.heads * config.head_size,
            keys=arrays * config.kv_heads * config.head_size,
        )

    def empty_cache(self, length: int, dtype: str) -> "Cache":
        zeros = jnp.zeros((1, length, self.config.kv_heads, self.config.head_size), dtype)
        return Cache(zeros, zeros, jnp.full((1, length), -1, jnp.int32))


@recomputed
def _gated(y_BTHK: Array, gate_BTHK: Array) -> Array:
    return y_BTHK * jax.nn.sigmoid(gate_BTHK)


def call_in(layer: LayerSpec, config: ModelConfig) -> AttentionCall:
    """A layer's reach and its scale. A window counts the query's own token."""
    reach = layer.window - 1 if layer.window else None
    scale = config.query_scalar**-0.5 if config.query_scalar else None
    if (scaling := layer.rope_scaling) and scaling.mscale_all_dim:
        scale = (scale or config.head_size**-0.5) * _yarn_gain(scaling, scaling.mscale_all_dim) ** 2
    return AttentionCall(left=reach, right=0 if config.causal else reach, scale=scale)


def projection_flops(mixer: nnx.Module) -> float:
    return sum(each.flops for each in vars(mixer).values() if isinstance(each, Linear))


def keys_seen(config: ModelConfig, seq_len: int, window: int | None) -> float:
    """By a query, on average. With no window, a causal one sees half of its sequence."""
    reach = min(seq_len, window or seq_len)
    return reach * (1 - reach / seq_len / 2) * (1 if config.causal else 2)


def with_cache(k: Array, v: Array, call: AttentionCall, context: Context) -> tuple[Array, ...]:
    """The keys and values so far, and which of them each query sees. The cache moves on."""
    cache = context.cache.update(k, v, context.indices_T, slides=call.left is not None)
    context.cache = cache.latest(context.cache.length)
    indices_S = cache.indices[0]
    visible_TS = call.in_reach(context.indices_T, indices_S) & (indices_S >= 0)
    return cache.keys, cache.values, visible_TS[None]


class Cache(NamedTuple):
    """A layer's keys and values so far: [1, S, G, K]. With a window, only the latest S."""

    keys: Array
    values: Array
    indices: Array
    """[1, S]: each one's index in the text, or -1 where there is none yet."""

    @property
    def length(self) -> int:
        return self.keys.shape[1]

    def update(self, keys: Array, values: Array, indices_T: Array, *, slides: bool) -> "Cache":
        """With these too. One that slides grows by them, and any other has room for them."""

        def joined(old: Array, new: Array) -> Array:
            if slides:
                return jnp.concatenate([old, new], axis=1)
            return jax.lax.dynamic_update_slice_in_dim(old, new, indices_T[0], axis=1)

        return jax.tree.map(joined, self, Cache(keys, values, indices_T[None]))

    def latest(self, count: int) -> "Cache":
        return jax.tree.map(lambda array: array[:, -count:], self)


def rotate(x_BTHK: Array, rotation: tuple[Array, Array], fused: bool) -> Array:
    """Turn each pair of dimensions (i, i + K/2) by its angle. Angles for fewer turn the first."""
    cos, sin = rotation
    if (size := 2 * cos.shape[-1]) < x_BTHK.shape[-1]:
        turned = rotate(x_BTHK[..., :size], rotation, fused)
        return jnp.concatenate([turned, x_BTHK[..., size:]], -1)
    if not fused:
        a, b = jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x_BTHK.dtype)
    # The halves are swapped by a flip, which fuses with its neighbours as a concatenation does not.
    halves = x_BTHK.astype(jnp.float32).reshape(*x_BTHK.shape[:-1], 2, -1)
    signed_sin = sin[..., None, :] * np.array([[-1], [1]], np.float32)
    turned = halves * cos[..., None, :] + jnp.flip(halves, -2) * signed_sin
    return turned.reshape(x_BTHK.shape).astype(x_BTHK.dtype)


def rotation_at(indices_T: Array, layer: LayerSpec, head_size: int) -> tuple[Array, Array] | None:
    """Cosines and sines, always in float32: bfloat16 cannot tell position 256 from 257.

    Scores depend only on distances, so indices in the sequence serve, wherever documents start.
    """
    if not (theta := layer.rope_theta):
        return None
    rates = rotary_rates(theta, head_size) * rotary_scales(theta, head_size, layer.rope_scaling)
    angles = indices_T[:, None, None].astype(jnp.float32) * rates.astype(np.float32)
    gain = rotary_gain(layer.rope_scaling)
    # Without the barrier, the compiler works these out again inside every layer.
    return jax.lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))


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
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    ramp = np.clip((np.arange(len(rates)) - first) / ((last - first) or 1), 0, 1)
    return 1 + ramp * (1 / scaling.factor - 1)


def rotary_gain(scaling: RopeScaling | None) -> float:
    """What `scaling` multiplies queries and keys by."""
    if not scaling or scaling.type != "yarn":
        return 1
    if scaling.attention_factor:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return _yarn_gain(scaling, scaling.mscale) / _yarn_gain(scaling, scaling.mscale_all_dim)
    return _yarn_gain(scaling, 1)


def _yarn_gain(scaling: RopeScaling, weight: float) -> float:
    return 1 + weight * math.log(max(scaling.factor, 1)) / 10
