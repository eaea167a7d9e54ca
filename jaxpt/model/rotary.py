"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpt.config.model import LayerSpec
from jaxpt.model.geometry import rotary_gain, rotary_rates, rotary_scales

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
