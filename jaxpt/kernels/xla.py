"""Attention as plain array operations: the kernel for CPUs, and for what no fused one takes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend(q: Array, k: Array, v: Array, segments_BT: Array | None, *, causal: bool) -> Array:
    length = q.shape[1]
    visible_TS = jnp.tri(length, dtype=bool) if causal else jnp.ones((length, length), bool)
    if segments_BT is None:
        return attend_where(q, k, v, visible_TS[None])
    return attend_where(q, k, v, visible_TS & same_segment(segments_BT))


def same_segment(segments_BT: Array) -> Array:
    return segments_BT[:, :, None] == segments_BT[:, None, :]


def attend_where(q_BTHK: Array, k_BSGK: Array, v_BSGK: Array, visible_BTS: Array) -> Array:
    """Each query attends to the keys that are visible to it."""
    rows, length, heads, size = q_BTHK.shape
    q_BHTK, k_BGSK, v_BGSK = (x.swapaxes(1, 2) for x in (q_BTHK * size**-0.5, k_BSGK, v_BSGK))
    # The heads that share their keys are laid end to end, as Q queries.
    groups = k_BGSK.shape[1]
    visible_BQS = jnp.tile(visible_BTS, (1, heads // groups, 1))
    y_BGQK = _mix(q_BHTK.reshape(rows, groups, -1, size), k_BGSK, v_BGSK, visible_BQS)
    return y_BGQK.reshape(rows, heads, length, size).swapaxes(1, 2)


@jax.custom_vjp
def _mix(q: Array, k: Array, v: Array, visible_BQS: Array) -> Array:
    """Its own gradient keeps one array of scores, and never transposes it."""
    return _forward(q, k, v, visible_BQS)[0]


def _forward(q: Array, k: Array, v: Array, visible_BQS: Array) -> tuple[Array, tuple[Array, ...]]:
    scores = jnp.where(visible_BQS[:, None], _product("BGQK,BGSK->BGQS", q, k), -1e30)
    odds = jnp.exp(scores - scores.max(-1, keepdims=True)).astype(v.dtype)
    scale = 1 / odds.sum(-1, keepdims=True, dtype=jnp.float32)
    y = _product("BGQS,BGSK->BGQK", odds, v) * scale
    return y.astype(v.dtype), (q, k, v, odds, scale, y)


def _backward(kept: tuple[Array, ...], dy: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, odds, scale, y = kept
    dy = (dy * scale).astype(v.dtype)
    d_odds = _product("BGQK,BGSK->BGQS", dy, v) - (dy * y).sum(-1, keepdims=True)
    d_scores = (odds * d_odds).astype(v.dtype)
    dq = jnp.einsum("BGQS,BGSK->BGQK", d_scores, k)
    dk = jnp.einsum("BGQK,BGQS->BGKS", q, d_scores).mT
    return dq, dk, jnp.einsum("BGQK,BGQS->BGKS", dy, odds).mT, None


_mix.defvjp(_forward, _backward)
