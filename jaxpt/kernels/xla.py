"""Flash attention in plain array operations: for CPUs, and for what no fused kernel takes.

A sequence is cut into N blocks. Only one pair's scores exist at a time, and a pair in which no
query sees a key is passed over. In a block, the heads that share keys lie end to end as Q queries.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxpt.kernels.attention import KEPT_FOR_BACKWARD, AttentionCall, Kernel, unmet
from jaxpt.kernels.matmul import transposed_matmul

_BLOCK = 256
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def why_unsupported(kernel: Kernel, call: AttentionCall) -> str | None:
    return unmet({"compute.fused_backward left as auto": kernel.fused_backward is None})


def workspace(kernel: Kernel, sequences: int, heads: int) -> int:
    scores = 3 * min(kernel.seq_len, kernel.block or _BLOCK) ** 2
    return 4 * sequences * heads * (scores + 4 * kernel.seq_len * kernel.head_size)


def attend(q: Array, k: Array, v: Array, call: AttentionCall, kernel: Kernel) -> Array:
    sequences, length, heads, _ = q.shape
    groups = k.shape[2]
    block = min(length, kernel.block or _BLOCK)

    def in_blocks(x: Array, padding: int = 0) -> Array:
        edges = [(0, 0), (0, -length % block), (0, 0), (0, 0)][: x.ndim]
        x = jnp.pad(x, edges, constant_values=padding)
        return x.reshape(sequences, -1, block, *x.shape[2:]).swapaxes(0, 1)

    def by_group(x: Array) -> Array:
        x_NBHTK = in_blocks(x).swapaxes(2, 3)
        return x_NBHTK.reshape(len(x_NBHTK), sequences, groups, -1, x.shape[-1])

    segments_BT = (
        jnp.zeros((sequences, length), jnp.int32) if call.segments is None else call.segments
    )
    sinks_GQ1 = None if call.sinks is None else call.sinks.repeat(block).reshape(groups, -1, 1)
    blocked = replace(call, segments=in_blocks(segments_BT, padding=length), sinks=sinks_GQ1)
    y_NBGQK = _flash(by_group(q * call.scale_for(q)), by_group(k), by_group(v), blocked)
    y_BNTHK = y_NBGQK.reshape(-1, sequences, heads, block, v.shape[-1]).transpose(1, 0, 3, 2, 4)
    return y_BNTHK.reshape(sequences, -1, heads, v.shape[-1])[:, :length]


@jax.custom_vjp
def _flash(q: Array, k: Array, v: Array, call: AttentionCall) -> Array:
    return _forward(q, k, v, call)[0]


def _forward(q: Array, k: Array, v: Array, call: AttentionCall) -> tuple[Array, Any]:
    def add_pair(i: Any, j: Any, running: tuple[Array, ...]) -> tuple[Array, ...]:
        top, total, y = (each[i] for each in running)
        scores = _scores(q, k, call, i, j)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        odds, rescale = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = total * rescale + odds.sum(-1, keepdims=True)
        y = y * rescale + _product("BGQS,BGSK->BGQK", odds.astype(v.dtype), v[j])
        return tuple(
            old.at[i].set(new) for old, new in zip(running, (new_top, total, y), strict=True)
        )

    zeros = jnp.zeros((*q.shape[:-1], 1))
    top, total = (zeros - 1e30, zeros) if call.sinks is None else (zeros + call.sinks, zeros + 1)
    y = jnp.zeros((*q.shape[:-1], v.shape[-1]))
    top, total, y = _for_each_pair(call, add_pair, (top, total, y))
    kept = (q, k, v, (y / total).astype(v.dtype), top + jnp.log(total))
    q, k, v, y, normaliser = (checkpoint_name(each, KEPT_FOR_BACKWARD) for each in kept)
    return y, (q, k, v, y, normaliser, call)


def _backward(kept: Any, dy: Array) -> tuple[Array, Array, Array, AttentionCall]:
    q, k, v, y, normaliser, call = kept
    mean = (dy.astype(jnp.float32) * y).sum(-1, keepdims=True)

    def add_pair(i: Any, j: Any, running: tuple[Array, ...]) -> tuple[Array, ...]:
        dq, dk, dv = running
        weights = jnp.exp(_scores(q, k, call, i, j) - normaliser[i])
        d_scores = (weights * (_product("BGQK,BGSK->BGQS", dy[i], v[j]) - mean[i])).astype(v.dtype)
        return (
            dq.at[i].add(_product("BGQS,BGSK->BGQK", d_scores, k[j])),
            dk.at[j].add(transposed_matmul(d_scores, q[i])),
            dv.at[j].add(transposed_matmul(weights.astype(v.dtype), dy[i])),
        )

    dq, dk, dv = _for_each_pair(call, add_pair, tuple(jnp.zeros(x.shape) for x in (q, k, v)))
    d_call = replace(call, segments=None)
    if call.sinks is not None:
        d_call = replace(d_call, sinks=-(jnp.exp(call.sinks - normaliser) * mean).sum((0, 1)))
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), d_call


_flash.defvjp(_forward, _backward)


def _scores(q: Array, k: Array, call: Any, i: Any, j: Any) -> Array:
    """Of block i's queries for block j's keys."""
    block = k.shape[-2]
    visible_BTS = call.segments[i][:, :, None] == call.segments[j][:, None, :]
    visible_BTS &= call.in_reach(i * block + jnp.arange(block), j * block + jnp.arange(block))
    visible_BQS = jnp.tile(visible_BTS, (1, q.shape[-2] // block, 1))
    return jnp.where(visible_BQS[:, None], _product("BGQK,BGSK->BGQS", q[i], k[j]), -1e30)


def _for_each_pair(call: Any, add_pair: Callable[..., Any], running: Any) -> Any:
    blocks, _, block = call.segments.shape
    if blocks == 1:
        return add_pair(0, 0, running)
    firsts = block * jnp.arange(blocks)
    lasts = firsts + block - 1
    # Two blocks are in reach of each other if their nearest ends are.
    needed_NN = call.in_reach(firsts, lasts) | call.in_reach(lasts, firsts)
    needed_NN |= jnp.eye(blocks, dtype=bool)
    overlap_NNB = call.segments[:, None, :, 0] <= call.segments[None, :, :, -1]
    needed_NN &= (overlap_NNB & overlap_NNB.swapaxes(0, 1)).any(-1)
    i, j = jnp.nonzero(needed_NN, size=blocks**2)
    return jax.lax.fori_loop(0, needed_NN.sum(), lambda n, r: add_pair(i[n], j[n], r), running)
