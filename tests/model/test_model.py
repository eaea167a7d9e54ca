import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxpt.config.model import ModelConfig
from jaxpt.devices.chips import CHIPS
from jaxpt.kernels.attention import Kernel
from jaxpt.model import layers
from jaxpt.model.attention import rotation_at
from jaxpt.model.layers import Compute, dropout
from jaxpt.model.loss import chunk_size, cross_entropy, online_logsumexp
from jaxpt.training.step import Controls
from tests.model.networks import VOCAB, large_weights, network, packed, random_batch, train_step


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "bert"])
def test_a_packed_document_has_the_same_states_as_it_has_alone(family):
    net = network(family=family)
    before, document, after = [3, 1, 4], [1, 5, 9, 2, 6], [5, 3, 5]
    batch = packed([[document, [0]], [before, document, after]])

    def states(params):
        return net.bind(params)(batch.inputs, batch.positions, batch.segments, Compute())[0]

    alone, among_others = jax.jit(states)(large_weights(net))
    np.testing.assert_allclose(among_others[3:8], alone[:5], atol=1e-5)


def test_an_accelerators_fused_projection_and_rotation_give_a_cpus_states():
    net, batch = network(family="qwen3", bias=True), random_batch(0, rows=2)

    def states(params):
        model, inputs = net.bind(params), (batch.inputs, batch.positions, batch.segments)
        return [
            model(*inputs, Compute(kernel=k))[0] for k in (Kernel(), Kernel(chip=CHIPS["H100"]))
        ]

    np.testing.assert_allclose(*jax.jit(states)(large_weights(net)), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_cache_gives_the_logits_of_the_whole_text(family):
    net, ids = network(family=family), np.arange(5, 14)
    forward = jax.jit(functools.partial(net.logits, compute=Compute()))
    logits = functools.partial(forward, large_weights(net))

    cache, parts = net.empty_cache(16, "float32"), []
    for start in (0, 3, 6):
        part, cache = logits(ids[start : start + 3], start, cache)
        parts.append(part)

    whole, _ = logits(ids, 0, None)
    assert whole.shape == (9, VOCAB)
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=2e-5)


def test_rotary_angles_tell_late_positions_apart():
    config = ModelConfig(layers=1, width=8, heads=1)
    cosines, _ = rotation_at(jnp.array([256, 257]), config.layer_specs[0], 8)
    np.testing.assert_allclose(cosines[:, 0, 0], [-0.0398, 0.8193], atol=1e-4)


@pytest.mark.parametrize(("logits_at_once", "biased"), [(10**6, True), (200, True), (200, False)])
def test_the_chunked_loss_matches_the_plain_one_in_value_and_gradient(logits_at_once, biased):
    rng = np.random.default_rng(0)
    floats = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 7, 8), (50, 8), (50,)]]
    floats[2] = floats[2] if biased else None
    targets, weights = rng.integers(50, size=(3, 7)), rng.integers(2, size=(3, 7)).astype("f")

    def plain(x, table, bias):
        logits = x @ table.T + (bias if biased else 0)
        nats = (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()
        return 3 * (nats + 0.1 * (jax.nn.logsumexp(logits, -1) ** 2 * weights).sum()), 3 * nats

    def chunked(x, table, bias):
        return 3 * cross_entropy(x, table[None], bias, targets, weights, 0.1, logits_at_once)

    expected, nats = jax.jit(jax.grad(plain, (0, 1, 2), has_aux=True))(*floats)
    value, found = jax.jit(jax.value_and_grad(chunked, (0, 1, 2)))(*floats)
    np.testing.assert_allclose(value, nats, rtol=1e-6)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)


def test_rows_that_pad_the_vocabulary_get_no_probability():
    net, batch = network(), random_batch(0)
    params = {name: np.zeros(weight.shape, "f") for name, weight in net.weights.items()}
    nats = jax.jit(lambda: net.loss(params, batch, Compute(), scored=16)[0])()

    assert net.weights["embed.weight"].shape == (128, 32)
    np.testing.assert_allclose(nats / batch.weights.sum(), np.log(VOCAB), rtol=1e-6)


def test_the_head_on_only_the_scored_positions_gives_the_same_loss():
    net, batch = network(family="bert"), random_batch(0)
    batch = batch._replace(weights=batch.weights * (np.arange(16) % 4 == 2))
    few, every = (
        jax.jit(functools.partial(net.loss, compute=Compute(), scored=n))(
            large_weights(net), batch
        )[0]
        for n in (4, 16)
    )
    np.testing.assert_allclose(few, every, rtol=1e-6)


def test_dropout_differs_by_row_and_site_and_keeps_the_mean():
    ones, keys = jnp.ones((2, 50, 40)), jax.random.split(jax.random.key(0))
    masks = np.concatenate([dropout(ones, 0.5, keys, site) for site in (0, 1)])

    assert len({mask.tobytes() for mask in masks}) == 4
    assert set(masks.ravel()) == {0, 2} and masks.mean() == pytest.approx(1, abs=0.05)


def test_the_gpus_one_pass_logsumexp_is_exact_at_any_scale():
    logits = np.random.default_rng(0).normal(size=(1, 3, 500)) * np.array([[1], [100], [1e6]])
    logits[..., :7] = -1e30
    expected = np.logaddexp.reduce(logits, axis=-1)
    np.testing.assert_allclose(online_logsumexp(jnp.float32(logits)), expected, rtol=1e-6)


def test_a_chunk_of_the_loss_is_a_multiple_of_128_tokens():
    assert [chunk_size(n, 49_152, 2**29) for n in (32_768, 19_712, 100)] == [8192, 6656, 100]


@pytest.mark.parametrize("unroll", [False, True])
def test_each_layer_of_a_pattern_gets_its_own_window(unroll):
    net = network(layers=4, window=3, pattern=[{"window": 2}, {"rope_theta": None}])
    rows = np.tile(np.arange(16), (2, 1))
    rows[1, 4] = 50

    def states(params):
        return net.bind(params)(rows, 0 * rows, 0 * rows, Compute(unroll=unroll))[0]

    before, after = jax.jit(states)(large_weights(net))
    # The change spreads by one, two, one and two places.
    assert np.flatnonzero(abs(after - before).max(-1)).tolist() == list(range(4, 11))


def test_a_sub_layers_metrics_come_out_as_their_mean_over_the_layers(monkeypatch):
    usual = layers.Mlp.__call__

    def with_a_metric(self, *arguments):
        return usual(self, *arguments)[0], {"corner": self.up.weight[0, 0]}

    monkeypatch.setattr(layers.Mlp, "__call__", with_a_metric)
    step = train_step(network(), passes=2, compute=Compute(unroll=True))
    state = step.start(seed=0)
    expected = float(state.params["blocks.mlp.up.weight"][:, 0, 0].mean())

    assert step(state, random_batch(0), Controls())[1]["corner"] == pytest.approx(expected)
