"""Attention one document at a time, through JAX's own implementation and with no mask of ours."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.kernels.attention import AttentionCall


def packed_inputs(lengths, heads=4, kv_heads=2, size=32, dtype=jnp.float32):
    segments = np.stack([np.repeat(np.arange(len(row)), row) for row in lengths]).astype(np.int32)
    rng = np.random.default_rng(0)
    shapes = [(*segments.shape, n, size) for n in (heads, kv_heads, kv_heads, heads)]
    return *(jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes), segments


def by_document(q, k, v, segments, causal, window):
    reach = {"is_causal": causal, "local_window_size": window and (window - 1, 0)}

    def row(n):
        cuts = np.flatnonzero(np.diff(segments[n])) + 1
        pieces = zip(*(jnp.split(x[n].astype(jnp.float32), cuts) for x in (q, k, v)), strict=True)
        return jnp.concatenate([jax.nn.dot_product_attention(*p, **reach) for p in pieces])

    with jax.default_matmul_precision("highest"):
        return jnp.stack([row(n) for n in range(len(q))])


def value_and_gradients(attend, q, k, v, cotangent):
    value, pull_back = jax.vjp(attend, q, k, v)
    return value, *pull_back(cotangent.astype(value.dtype))


def worst_error(found, inputs, causal, window=None):
    """Over the output and the three gradients, relative to each one's largest value."""
    *arrays, segments = inputs

    def reference(*arrays):
        return value_and_gradients(
            lambda *qkv: by_document(*qkv, segments, causal, window), *arrays
        )

    pairs = zip(found, jax.jit(reference)(*arrays), strict=True)
    pairs = [(np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in pairs]
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)


def attention_call(causal, window=None, segments=None):
    """A window counts the query's own token."""
    return AttentionCall(window and window - 1, 0 if causal else None, segments=segments)
