"""Weighted cross-entropy, a chunk of tokens at a time, so that no device holds all logits.

Inside, B has one entry for each device, as the mesh's Z does, and T runs over all of that device's
tokens.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import as_sequences, as_tokens, constrain, shards
from jaxpt.kernels.matmul import transposed_matmul

IMPOSSIBLE = -1e30  # The bias, and so the logit, of a row that only pads the vocabulary.


def logits_of(x_BTD: Array, table_BVD: Array, bias_V: Array | None, cap: float | None) -> Array:
    logits_BTV = jnp.einsum("BTD,BVD->BTV", x_BTD, table_BVD.astype(x_BTD.dtype))
    logits_BTV = constrain(logits_BTV, "ZTV").astype(jnp.float32)
    logits_BTV = logits_BTV if bias_V is None else logits_BTV + bias_V
    if not cap:
        return logits_BTV
    return jnp.where(logits_BTV <= IMPOSSIBLE, IMPOSSIBLE, cap * jnp.tanh(logits_BTV / cap))


def chunk_size(tokens: int, vocabulary: int, logits_at_once: int) -> int:
    """Even chunks, in multiples of 128 tokens, which the compiler need not pad."""
    most = 1 << max(1, logits_at_once // vocabulary).bit_length() - 1
    multiple = min(128, most, tokens)
    return -(-tokens // -(-tokens // most) // multiple) * multiple


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def cross_entropy(
    x_BTD: Array,
    table_BVD: Array,
    bias_V: Array | None,
    targets_BT: Array,
    weights_BT: Array,
    z_loss: float,
    logits_at_once: int,
    cap: float | None = None,
) -> Array:
    """The weighted sum of the targets' losses, in nats.

    Its gradient is that of the sum plus `z_loss` times each weighted squared log-normaliser.
    """
    # The compiler drops the gradients when only the value is asked for.
    arrays = (x_BTD, table_BVD, bias_V, targets_BT, weights_BT)
    return _forward(*arrays, z_loss, logits_at_once, cap)[0]


def _forward(
    x_BTD: Array,
    table_BVD: Array,
    bias_V: Array | None,
    targets_BT: Array,
    weights_BT: Array,
    z_loss: float,
    logits_at_once: int,
    cap: float | None,
) -> tuple[Array, tuple[Array, Array, Array | None]]:
    """The sum, and its gradients too: they are formed while each chunk's logits are at hand."""
    devices, vocabulary, width = table_BVD.shape
    tokens = targets_BT.size // devices
    size = chunk_size(tokens, vocabulary // shards("V"), logits_at_once)
    table_BVD = table_BVD.astype(x_BTD.dtype)

    def in_chunks(array: Array) -> Array:
        array = as_tokens(array).reshape(devices, tokens, *array.shape[2:])
        array = jnp.pad(array, [(0, 0), (0, -tokens % size), (0, 0)][: array.ndim])
        return constrain(array.reshape(devices, -1, size, *array.shape[2:]).swapaxes(0, 1), "AZ")

    def add_chunk(sums: Any, chunk: tuple[Array, ...]) -> tuple[Any, Array]:
        *terms, dx = _chunk(table_BVD, bias_V, z_loss, cap, *chunk)
        return [total + term for total, term in zip(sums, terms, strict=True)], dx

    zeros = [constrain(jnp.zeros(table_BVD.shape[:n]), "ZVE"[:n]) for n in (1, 3, 2)]
    chunks = tuple(map(in_chunks, (x_BTD, targets_BT, weights_BT)))
    (loss_B, d_table, d_bias_BV), dx = jax.lax.scan(add_chunk, zeros, chunks)
    dx = dx.swapaxes(0, 1).reshape(devices, -1, width)[:, :tokens]
    dx = as_sequences(dx.reshape(-1, width), len(x_BTD))
    return loss_B.sum(), (dx, d_table, None if bias_V is None else d_bias_BV.sum(0))


def _chunk(
    table_BVD: Array,
    bias_V: Array | None,
    z_loss: float,
    cap: float | None,
    x_BTD: Array,
    targets_BT: Array,
    weights_BT: Array,
) -> tuple[Array, Array, Array, Array]:
    """The chunk's loss, and its gradients for the table, the bias and x."""
    logits_BTV = logits_of(x_BTD, table_BVD, bias_V, cap)
    normaliser_BT = jax.lax.platform_dependent(
        logits_BTV, cuda=online_logsumexp, default=functools.partial(jax.nn.logsumexp, axis=-1)
    )
    losses_BT = normaliser_BT - jnp.take_along_axis(logits_BTV, targets_BT[..., None], -1)[..., 0]

    is_target_BTV = targets_BT[..., None] == jnp.arange(logits_BTV.shape[-1])
    pull_BT = 1 + 2 * z_loss * normaliser_BT
    d_logits_BTV = jnp.exp(logits_BTV - normaliser_BT[..., None]) * pull_BT[..., None]
    d_logits_BTV = (d_logits_BTV - is_target_BTV) * weights_BT[..., None]
    if cap:
        d_logits_BTV *= 1 - (jnp.maximum(logits_BTV, -cap) / cap) ** 2
    d_logits_BTV = d_logits_BTV.astype(x_BTD.dtype)
    d_table = transposed_matmul(d_logits_BTV, x_BTD)
    return (
        (losses_BT * weights_BT).sum(-1),
        constrain(d_table, "ZVD"),
        d_logits_BTV.sum(1, dtype=jnp.float32),
        jnp.einsum("BTV,BVD->BTD", d_logits_BTV, table_BVD),
    )


def log_probabilities(
    x_BTD: Array,
    table_BVD: Array,
    bias_V: Array | None,
    targets_BT: Array,
    logits_at_once: int,
    cap: float | None,
) -> tuple[Array, Array]:
    """Of each target, and whether it is the likeliest token.

    A row's targets come first and -1 fills the rest, for which next to no logits are computed.
    """
    (rows, length, width), (devices, vocabulary, _) = x_BTD.shape, table_BVD.shape
    tokens = chunk_size(targets_BT.size // devices, vocabulary // shards("V"), logits_at_once)
    size = min(length, max(1, tokens * devices // rows // shards("T")) * shards("T"))
    table_BVD = table_BVD.astype(x_BTD.dtype)
    x_BTD, targets_BT = constrain(x_BTD, "B"), constrain(targets_BT, "B")  # Each chunk is split.

    def add_chunk(number: Array, results: Any) -> Any:
        at = jnp.minimum(number * size, length - size)
        x, targets = (jax.lax.dynamic_slice_in_dim(a, at, size, 1) for a in (x_BTD, targets_BT))
        x, targets = as_tokens(x), as_tokens(targets)
        logits_BTV = logits_of(x.reshape(devices, -1, width), table_BVD, bias_V, cap)
        own_BT = jnp.take_along_axis(logits_BTV, targets.reshape(devices, -1, 1), -1)[..., 0]
        chunk = own_BT - jax.nn.logsumexp(logits_BTV, -1), own_BT == logits_BTV.max(-1)
        return tuple(
            jax.lax.dynamic_update_slice_in_dim(all_BT, as_sequences(new.ravel(), rows), at, 1)
            for all_BT, new in zip(results, chunk, strict=True)
        )

    chunks = -(-(targets_BT >= 0).sum(1).max() // size)
    nothing = jnp.zeros((rows, length)), jnp.zeros((rows, length), bool)
    return jax.lax.fori_loop(0, chunks, add_chunk, nothing)


def online_logsumexp(logits_BTV: Array) -> Array:
    """In one pass over the logits, with a running maximum. Only a GPU does that quickly."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (top_a, sum_a), (top_b, sum_b) = a, b
        ratio = jnp.exp(-jnp.abs(top_a - top_b))
        total = jnp.where(top_a > top_b, sum_a + sum_b * ratio, sum_a * ratio + sum_b)
        return jnp.maximum(top_a, top_b), total

    # Each device reduces its own part of the vocabulary, and the few results are merged as usual.
    parts = logits_BTV.reshape(*logits_BTV.shape[:2], shards("V"), -1)
    nothing = (jnp.finfo(jnp.float32).min, jnp.float32(0))
    top, total = jax.lax.reduce((parts, jnp.ones_like(parts)), nothing, merge, (3,))
    return jax.nn.logsumexp(top + jnp.log(total), axis=-1)


def _backward(z_loss: float, logits_at_once: int, cap: Any, gradients: Any, scale: Array) -> Any:
    scaled = jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients)
    return *scaled, None, None


cross_entropy.defvjp(_forward, _backward)
