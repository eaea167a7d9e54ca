"""Gated DeltaNet against its recurrence. tests/convert compares it with transformers."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.model.gated_delta import Tokens, delta_rule
from jaxpt.model.layers import Compute
from tests.model.networks import VOCAB, large_weights, network, packed

LENGTH = 150  # Two chunks and a part.


def token_by_token(tokens, segments, state):
    def one_token(state, token):
        (q, k, v, log_decay, strength), goes_on = token
        q, k = q.repeat(2, 0), k.repeat(2, 0)
        state *= goes_on * jnp.exp(log_decay)[:, None, None]
        error = v - jnp.einsum("hk,hkv->hv", k, state)
        state += jnp.einsum("h,hk,hv->hkv", strength, k, error)
        return state, jnp.einsum("hk,hkv->hv", q, state)

    def one_sequence(tokens, segments, state):
        goes_on = jnp.diff(segments, prepend=segments[0]) == 0
        return jax.lax.scan(one_token, state, (tokens, goes_on))[::-1]

    return jax.vmap(one_sequence)(tokens, segments, state)


def test_the_chunks_give_the_recurrence_and_its_gradients_even_if_one_token_is_repeated():
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 2, LENGTH, 2, 8))
    k[0] = k[0, 0]  # With strengths near 1, a power series would have terms of 1e17.
    tokens = Tokens(
        q,
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        v=rng.normal(size=(2, LENGTH, 4, 6)),
        log_decay=-rng.uniform(size=(2, LENGTH, 4)) * [1e-4, 1e-2, 1, 20],
        strength=rng.uniform(0.9, 1, (2, LENGTH, 4)),
    )
    # Documents start within a chunk, at its first token, and at its last.
    segments = np.stack(
        [np.zeros(LENGTH, int), np.searchsorted([20, 64, 127], range(LENGTH), "right")]
    )
    state, dy = rng.normal(size=(2, 4, 8, 6)), rng.normal(size=tokens.v.shape)

    def with_gradients(rule):
        def both(tokens, state):
            results, pull_back = jax.vjp(lambda t, s: rule(t, segments, s), tokens, state)
            return results, pull_back((jnp.asarray(dy, state.dtype), state))

        return jax.device_get(jax.tree.leaves(jax.jit(both)(tokens, state)))

    with jax.enable_x64():
        exact = with_gradients(token_by_token)
    assert exact[0].dtype == np.float64
    for found, right in zip(with_gradients(delta_rule), exact, strict=True):
        np.testing.assert_allclose(found, right, rtol=0, atol=2e-5 * abs(right).max())


def test_with_slow_decay_each_packed_document_has_the_logits_that_it_has_alone():
    net = network(mixer="gated_delta", layers=1, kv_heads=4, max_positions=LENGTH)
    weights = large_weights(net)
    weights["blocks.gated_delta.log_rate"] -= 8
    rng = np.random.default_rng(0)
    documents = [rng.integers(VOCAB, size=n) for n in (70, 2, 56, 22)]
    rows = [[*documents, [0]], [[*np.concatenate(documents), 0]], *([x, [0]] for x in documents)]
    batch = packed(rows, LENGTH)

    logits = jax.jit(
        lambda w: net.bind(w, Compute())(batch.inputs, batch.positions, batch.segments)
    )
    together, as_one, *alone = logits(weights)

    expected = np.concatenate([each[: len(x)] for each, x in zip(alone, documents, strict=True)])
    np.testing.assert_allclose(together, expected, rtol=0, atol=1e-5)
    assert abs(as_one - expected)[-1].max() > 0.1  # So a leak would show, even 21 tokens on.
