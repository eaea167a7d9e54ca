"""Windows, rotary scaling and the families' small options. tests/convert has the outside checks."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxpt.families import FAMILIES
from jaxpt.model.attention import rotation_at
from jaxpt.model.layers import Compute, scaled
from jaxpt.model.loss import IMPOSSIBLE, cross_entropy
from tests.commands import ROOT
from tests.model.networks import large_weights, network, packed


def test_documents_longer_and_shorter_than_the_window_have_the_states_that_they_have_alone():
    net, short, long = network(window=4), [3, 1, 4], [1, 5, 9, 2, 6, 5, 3, 5, 8, 9]
    batch = packed([[short, long, [0]], [short, [0]], [long, [0]], [[7, *long[1:]], [0]]])

    def states(params):
        return net.bind(params)(batch.inputs, batch.positions, batch.segments, Compute())[0]

    both, first, second, changed = jax.jit(states)(large_weights(net))
    np.testing.assert_allclose(both[:13], [*first[:3], *second[:10]], atol=1e-5)
    # Two layers carry the first token 3 + 3 places on.
    assert np.flatnonzero(abs(changed - second)[:10].max(-1)).tolist() == list(range(7))


def test_the_cache_holds_only_a_window_and_gives_a_full_passs_logits_after_any_prompt():
    net, ids = network(layers=4, pattern=[{"window": 4}, {}]), np.arange(5, 19)
    forward = jax.jit(functools.partial(net.logits, compute=Compute()))
    logits = functools.partial(forward, large_weights(net))
    whole, cache = logits(ids, 0, None)[0], net.empty_cache(16, "float32")

    assert sorted(each.keys.shape[:3] for each in cache.values()) == [(2, 1, 4), (2, 1, 16)]
    for prompt in (1, 12):  # Token by token past the window, and three windows at once.
        parts = []
        for start, end in [(0, prompt), *((n, n + 1) for n in range(prompt, 14))]:
            part, cache = logits(ids[start:end], start, cache)
            parts.append(part)
        np.testing.assert_allclose(np.concatenate(parts), whole, atol=5e-5)


@pytest.mark.parametrize(
    ("scaling", "slowed", "gain"),
    [
        ({"type": "linear"}, [4, 4, 4, 4], 1),
        # In 1,000 places the pairs turn 159, 16, 1.6 and 0.16 times: the ramp is over all four.
        ({"type": "yarn", "original_max_positions": 1000}, [1, 4 / 3, 2, 4], 1.13863),
        ({"type": "yarn", "original_max_positions": 1000, "attention_factor": 2}, [1, 4 / 3], 2),
    ],
)
def test_scaling_slows_each_pair_and_yarn_lengthens_it(scaling, slowed, gain):
    config = network(rope_scaling=scaling | {"factor": 4}).config
    cos, sin = (each[0, 0] for each in rotation_at(jnp.array([1]), config.layer_specs[0], 8))

    rates = np.array([1, 0.1, 0.01, 0.001]) / np.arctan2(sin, cos)
    np.testing.assert_allclose(rates[: len(slowed)], slowed, rtol=1e-5)
    np.testing.assert_allclose(np.hypot(cos, sin), gain, rtol=1e-5)


def test_capped_logits_have_the_plain_loss_and_gradient_and_padding_stays_impossible():
    rng = np.random.default_rng(0)
    x, table = (rng.normal(size=shape).astype("f") for shape in [(2, 7, 8), (12, 8)])
    targets, bias = rng.integers(10, size=(2, 7)), np.float32([0] * 10 + [IMPOSSIBLE] * 2)

    def plain(x, table):
        logits = 2 * jnp.tanh(x @ table[:10].T / 2)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum()

    def chunked(x, table):
        return cross_entropy(x, table[None], bias, targets, np.ones((2, 7), "f"), 0, 100, 2.0)

    both = (jax.jit(jax.value_and_grad(loss, (0, 1)))(x, table) for loss in (chunked, plain))
    for ours, theirs in zip(*map(jax.tree.leaves, both), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_the_embedding_scale_is_not_itself_rounded_to_bfloat16():
    x = jnp.asarray(np.random.default_rng(0).uniform(1, 2, 4096), jnp.bfloat16)
    ratios = np.float64(scaled(x, 3072**0.5)) / np.float64(x)
    assert ratios.mean() == pytest.approx(55.4256, abs=0.02)  # The nearest bfloat16 is 55.5.


@pytest.mark.parametrize(
    ("bias", "biased"),
    [("qkv", "key query value"), ("attention", "key output query value"), (False, "")],
)
def test_a_bias_goes_only_where_it_is_asked_for(bias, biased):
    names = [name.split(".")[-2] for name in network(bias=bias).weights if name.endswith("bias")]
    assert sorted(names) == biased.split()


def test_no_familys_name_occurs_in_the_model_the_kernels_or_the_training_code():
    names = "|".join({re.sub(r"(\d|_moe)+$", "", name) for name in FAMILIES})
    for folder in ("model", "kernels", "training"):
        for file in (ROOT / "jaxpt" / folder).glob("*.py"):
            assert not re.findall(rf"\b({names})", file.read_text(), re.IGNORECASE), file
