"""Weighted cross-entropy, a chunk of tokens at a time, so that no device holds all logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import constrain, shards


def logits_of(x_BTD: Array, table_VD: Array, bias_V: Array | None) -> Array:
    logits_BTV = jnp.einsum("BTD,VD->BTV", x_BTD, table_VD.astype(x_BTD.dtype))
    logits_BTV = constrain(logits_BTV, "BTV").astype(jnp.float32)
    return logits_BTV if bias_V is None else logits_BTV + bias_V


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def cross_entropy(
    x_BTD: Array,
    table_VD: Array,
    bias_V: Array | None,
    targets_BT: Array,
    weights_BT: Array,
    z_loss: float,
    logits_at_once: int,
) -> Array:
    """The weighted sum of the targets' losses, in nats.

    Its gradient is that of the sum plus `z_loss` times each weighted squared log-normaliser.
    """
    # The compiler drops the gradients when only the value is asked for.
    return _forward(x_BTD, table_VD, bias_V, targets_BT, weights_BT, z_loss, logits_at_once)[0]


def _forward(
    x_BTD: Array,
    table_VD: Array,
    bias_V: Array | None,
    targets_BT: Array,
    weights_BT: Array,
    z_loss: float,
    logits_at_once: int,
) -> tuple[Array, tuple[Array, Array, Array | None]]:
    """The sum, and its gradients too: they are formed while each chunk's logits are at hand."""
    # Here B has one entry per device. Each sums its own gradient, and they meet once at the end.
    devices = shards("B")
    tokens = targets_BT.size // devices
    chunks = min(tokens, -(-tokens * len(table_VD) // shards("V") // logits_at_once))
    table_VD = constrain(table_VD.astype(x_BTD.dtype), "V")

    def in_chunks(array: Array) -> Array:
        array = array.reshape(devices, tokens, *array.shape[2:])
        array = jnp.pad(array, [(0, 0), (0, -tokens % chunks), (0, 0)][: array.ndim])
        return constrain(array.reshape(devices, chunks, -1, *array.shape[2:]).swapaxes(0, 1), "AB")

    def add_chunk(sums: Any, chunk: tuple[Array, ...]) -> tuple[Any, Array]:
        *terms, dx = _chunk(table_VD, bias_V, z_loss, *chunk)
        return [total + term for total, term in zip(sums, terms, strict=True)], dx

    zeros = [
        constrain(jnp.zeros((devices, *shape)), axes)
        for shape, axes in [((), "B"), (table_VD.shape, "BVD"), (table_VD.shape[:1], "BV")]
    ]
    sums, dx = jax.lax.scan(
        add_chunk, zeros, tuple(map(in_chunks, (x_BTD, targets_BT, weights_BT)))
    )
    nats, d_table, d_bias = (total.sum(0) for total in sums)
    dx = dx.swapaxes(0, 1).reshape(devices, -1, x_BTD.shape[-1])[:, :tokens].reshape(x_BTD.shape)
    return nats, (dx, constrain(d_table, "VD"), None if bias_V is None else d_bias)


def _chunk(
    table_VD: Array,
    bias_V: Array | None,
    z_loss: float,
    x_BTD: Array,
    targets_BT: Array,
    weights_BT: Array,
) -> tuple[Array, Array, Array, Array]:
    logits_BTV = logits_of(x_BTD, table_VD, bias_V)
    is_target_BTV = targets_BT[..., None] == jnp.arange(len(table_VD))
    normaliser_BT = jax.nn.logsumexp(logits_BTV, axis=-1)
    losses_BT = normaliser_BT - jnp.take_along_axis(logits_BTV, targets_BT[..., None], -1)[..., 0]

    pull_BT = 1 + 2 * z_loss * normaliser_BT
    d_logits_BTV = jnp.exp(logits_BTV - normaliser_BT[..., None]) * pull_BT[..., None]
    d_logits_BTV = ((d_logits_BTV - is_target_BTV) * weights_BT[..., None]).astype(x_BTD.dtype)
    d_table = jnp.einsum("BTV,BTD->BVD", d_logits_BTV, x_BTD, preferred_element_type=jnp.float32)
    return (
        (losses_BT * weights_BT).sum(-1),
        constrain(d_table, "BVD"),
        d_logits_BTV.sum(1, dtype=jnp.float32),
        jnp.einsum("BTV,VD->BTD", d_logits_BTV, table_VD),
    )


def _backward(z_loss: float, logits_at_once: int, gradients: Any, scale: Array) -> Any:
    scaled = jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients)
    return *scaled, None, None


cross_entropy.defvjp(_forward, _backward)
