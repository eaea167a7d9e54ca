"""Attention by its definition, holding every score: for sampling, and to check the kernels by."""

import jax
import jax.numpy as jnp
from jax import Array


def attend(q_BTHK: Array, k_BSGK: Array, v_BSGK: Array, visible_BTS: Array) -> Array:
    rows, length, _, size = q_BTHK.shape
    q_BTGRK = q_BTHK.reshape(rows, length, k_BSGK.shape[2], -1, size)  # R heads share a key.
    scores = jnp.einsum("BTGRK,BSGK->BGRTS", q_BTGRK, k_BSGK, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible_BTS[:, None, None], scores * size**-0.5, -1e30))
    return jnp.einsum("BGRTS,BSGK->BTGRK", weights.astype(v_BSGK.dtype), v_BSGK).reshape(
        q_BTHK.shape
    )
