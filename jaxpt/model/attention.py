"""Self-attention, its rotary positions and its key/value cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.kernels.choice import Kernel
from jaxpt.kernels.xla import attend_where
from jaxpt.model.geometry import Sizes, rotary_rates, rotary_scales
from jaxpt.model.layers import Linear, Norm, recomputed

Rotation = tuple[Array, Array]


class Cache(NamedTuple):
    """The keys and values of the tokens so far, by position: [B, positions, G, K] for a layer."""

    keys: Array
    values: Array


class Places(NamedTuple):
    """Where each token stands, in the forms that attention needs."""

    positions_BT: Array
    segments_BT: Array
    rotation: Rotation | None


def rotation_at(positions_BT: Array, config: ModelConfig) -> Rotation | None:
    """Cosines and sines, always in float32: bfloat16 cannot tell position 256 from 257."""
    if config.rope_theta is None:
        return None
    rates = rotary_rates(config) * rotary_scales(config)
    angles = positions_BT[:, :, None, None].astype(jnp.float32) * rates.astype(np.float32)
    # Without the barrier, the compiler works these out again inside every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


@recomputed
def rotate(x_BTHK: Array, rotation: Rotation) -> Array:
    """Turn each pair of dimensions (i, i + K/2) by its angle."""
    cos, sin = rotation
    a, b = jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHK.dtype)


class Attention(nnx.Module):
    """Grouped-query self-attention that never crosses a document boundary."""

    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.query = Linear("D->HK", sizes, config, rngs)
        self.key = Linear("D->GK", sizes, config, rngs)
        self.value = Linear("D->GK", sizes, config, rngs)
        self.output = Linear("HK->D", sizes, config, rngs)
        if config.qk_norm:
            self.query_norm = Norm("K", sizes, config)
            self.key_norm = Norm("K", sizes, config)

    def __call__(
        self, x_BTD: Array, places: Places, kernel: Kernel, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        q_BTHK, k_BTGK, v_BTGK = self.query(x_BTD), self.key(x_BTD), self.value(x_BTD)
        if self.config.qk_norm:
            q_BTHK, k_BTGK = self.query_norm(q_BTHK), self.key_norm(k_BTGK)
        if places.rotation:
            q_BTHK, k_BTGK = rotate(q_BTHK, places.rotation), rotate(k_BTGK, places.rotation)
        if cache is None:
            y_BTHK = kernel(q_BTHK, k_BTGK, v_BTGK, places.segments_BT, causal=self.config.causal)
        else:
            start = (0, places.positions_BT[0, 0], 0, 0)
            cache = Cache(
                jax.lax.dynamic_update_slice(cache.keys, k_BTGK, start),
                jax.lax.dynamic_update_slice(cache.values, v_BTGK, start),
            )
            visible_BTS = jnp.arange(cache.keys.shape[1]) <= places.positions_BT[:, :, None]
            y_BTHK = attend_where(q_BTHK, *cache, visible_BTS)
        return self.output(y_BTHK), cache
