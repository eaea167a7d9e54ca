"""Self-attention and its key/value cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxpt.config.model import LayerSpec, ModelConfig
from jaxpt.devices.mesh import constrain
from jaxpt.kernels.attention import RESIDUALS, AttentionCall, plain_attention
from jaxpt.model.layers import (
    Compute,
    Linear,
    Norm,
    Sizes,
    project,
    rotary_gain,
    rotary_rates,
    rotary_scales,
    scaled,
    shape_preserving,
)

# MERGED model.rotary
# Rotary position embeddings.

Rotation = tuple[Array, Array]


def rotation_at(places_T: Array, spec: LayerSpec, head_size: int) -> Rotation | None:
    """Cosines and sines, always in float32: bfloat16 cannot tell position 256 from 257.

    Scores depend only on distances, so places in the row serve, wherever its documents start.
    """
    if not (theta := spec.rope_theta):
        return None
    rates = rotary_rates(theta, head_size) * rotary_scales(theta, head_size, spec.rope_scaling)
    angles = places_T[:, None, None].astype(jnp.float32) * rates.astype(np.float32)
    gain = rotary_gain(spec.rope_scaling)
    # Without the barrier, the compiler works these out again inside every layer.
    return jax.lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))


def rotate(x_BTHK: Array, rotation: Rotation, fused: bool) -> Array:
    """Turn each pair of dimensions (i, i + K/2) by its angle."""
    if not fused:
        (cos, sin), (a, b) = rotation, jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x_BTHK.dtype)
    # The halves are swapped by a flip, which fuses with its neighbours as a concatenation does not.
    cos, sin = (each[..., None, :] for each in rotation)
    halves = x_BTHK.astype(jnp.float32).reshape(*x_BTHK.shape[:-1], 2, -1)
    turned = halves * cos + jnp.flip(halves, -2) * (sin * np.array([[-1], [1]], np.float32))
    return turned.reshape(x_BTHK.shape).astype(x_BTHK.dtype)


# MERGED model.attention


Attend = Callable[[Array, Array, Array], Array]


class Cache(NamedTuple):
    """A layer's keys and values so far: [B, S, G, K]. With a window, only the latest S."""

    keys: Array
    values: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """Where each token stands and what it may see, for one kind of layer."""

    spec: LayerSpec = field(metadata={"static": True})
    places_T: Array
    rotation: Rotation | None
    call: AttentionCall
    is_real_BT: Array
    """False for padding."""


class Attention(nnx.Module):
    """Grouped-query self-attention."""

    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.query = Linear("D->HK", sizes, config, rngs)
        self.key = Linear("D->GK", sizes, config, rngs)
        self.value = Linear("D->GK", sizes, config, rngs)
        self.output = Linear("HK->D", sizes, config, rngs)
        if config.qk_norm:
            together = config.qk_norm == "all_heads"
            self.query_norm = Norm("HK" if together else "K", sizes, config)
            self.key_norm = Norm("GK" if together else "K", sizes, config)

    def __call__(
        self, x_BTD: Array, context: Context, compute: Compute, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        # An accelerator fuses a reshaping into the work beside it. A CPU makes a copy.
        fused = compute.kernel.chip.platform != "cpu"
        q_BTHK, k_BTGK, v_BTGK = self._project(x_BTD, fused, compute.fp8)
        if self.config.qk_norm:
            q_BTHK, k_BTGK = self.query_norm(q_BTHK), self.key_norm(k_BTGK)
        if scalar := self.config.query_scalar:  # The kernels divide by the head size's root.
            q_BTHK = scaled(q_BTHK, (self.config.head_size / scalar) ** 0.5)
        if context.rotation:
            q_BTHK, k_BTGK = (rotate(each, context.rotation, fused) for each in (q_BTHK, k_BTGK))
        if cache is None:
            q, k, v = (checkpoint_name(each, RESIDUALS) for each in (q_BTHK, k_BTGK, v_BTGK))
            attend: Attend = functools.partial(compute.kernel, call=context.call)
        else:
            q, ((k, v), attend, cache) = q_BTHK, _with_cache(Cache(k_BTGK, v_BTGK), cache, context)
        variant = self.config.attention
        y_BTHK = (
            shape_preserving("attention", variant)(q, k, v, attend) if variant else attend(q, k, v)
        )
        return checkpoint_name(self.output(y_BTHK, compute.fp8), RESIDUALS), cache

    def _project(self, x_BTD: Array, fused: bool, in_fp8: bool) -> list[Array]:
        """Queries, keys and values. One fused product is laid out by group, to shard by G."""
        parts, (rows, length, width) = (self.query, self.key, self.value), x_BTD.shape
        if not fused:
            return [part(x_BTD, in_fp8) for part in parts]
        groups, size = self.config.kv_heads, self.config.head_size
        weight = jnp.concatenate([p.weight[...].reshape(width, groups, -1, size) for p in parts], 2)
        qkv = project(x_BTD, weight.reshape(width, -1), in_fp8)
        qkv = constrain(qkv.reshape(rows, length, *weight.shape[1:]), "BTG")
        heads = self.config.heads // groups
        split = zip(parts, jnp.split(qkv, [heads, heads + 1], axis=3), strict=True)
        return [part.add_bias(y.reshape(rows, length, -1, size)) for part, y in split]

    def flops(self, seq_len: int, window: int | None) -> float:
        """For a token, forward and backward. A causal token sees half of its row, on average."""
        config, reach = self.config, min(seq_len, window or seq_len)
        keys = reach * (1 - reach / seq_len / 2) if config.causal else seq_len
        projections = sum(each.flops for each in (self.query, self.key, self.value, self.output))
        return projections + 12 * config.heads * config.head_size * keys

    def saved_activations(self, remat: str) -> list[str]:
        """The axes of each array that the backward pass finds kept for a token."""
        kernels = ["HK", "GK", "GK", "HK"]
        before_norm = ["HK", "GK"] if self.config.qk_norm else []
        return {"none": ["E", *before_norm, *kernels], "selective": [*kernels, "E"]}.get(remat, [])


def _with_cache(new: Cache, cache: Cache, context: Context) -> tuple[Cache, Attend, Cache]:
    """The keys and values to attend to, the way to do so, and the next cache."""
    start, room = context.places_T[0], cache.keys.shape[1]
    if context.spec.window:  # The cache slides: it holds the places just before `start`.
        seen = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), cache, new)
        places_S = start - room + jnp.arange(seen.keys.shape[1])
    else:
        seen = jax.tree.map(
            lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, start, 1), cache, new
        )
        places_S = jnp.arange(room)
    visible_TS = context.call.in_reach(context.places_T, places_S) & (places_S >= 0)
    kept = jax.tree.map(lambda each: each[:, -room:], seen)
    return seen, lambda q, k, v: plain_attention(q, k, v, context.call, visible_TS[None]), kept


def attention_call(config: ModelConfig, spec: LayerSpec) -> AttentionCall:
    if not config.causal:
        return AttentionCall(right=None)
    return AttentionCall(left=spec.window and spec.window - 1)
