import functools

import jax
import numpy as np
import optax
import pytest

from jaxpt.config.training import OptimizerConfig, ScheduleConfig
from jaxpt.model.compute import Compute
from jaxpt.optim.optimizer import Optimizer
from jaxpt.optim.schedule import learning_rate
from jaxpt.training.spikes import SkipReason, check_step, no_progress
from jaxpt.training.step import Controls
from tests.model.networks import large_weights, network, random_batch, train_step


def trained(step, count=4):
    state, seen = step.start(seed=0), []
    for n in range(1, count + 1):
        state, metrics = step(state, random_batch(n), Controls(np.int32(n), lr=np.float32(1e-2)))
        seen.append([metrics.loss, metrics.grad_norm])
    return np.array(seen), state


@functools.cache
def on_one_device():
    return trained(train_step(network(dropout=0.1), optimizer={"name": "muon"}))[0]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "layout",
    [
        {"mesh": (1, 8, 1)},
        {"mesh": (2, 2, 2), "passes": 2},
        {"passes": 4, "compute": Compute(remat=True, unroll=True, logits_at_once=1000)},
    ],
    ids=["fsdp", "every axis", "accumulated, recomputed and unrolled"],
)
def test_the_layout_does_not_change_what_is_learned(layout, capfd):
    step = train_step(network(dropout=0.1), optimizer={"name": "muon"}, **layout)
    found, state = trained(step)

    np.testing.assert_allclose(found, on_one_device(), rtol=1e-4)
    assert "rematerialization" not in capfd.readouterr().err
    _, fsdp, tensor = layout.get("mesh", (1, 1, 1))
    for arrays in (state.params, state.optimizer["mean"]):
        up = arrays["blocks.mlp.up.weight"].addressable_shards[0].data
        assert up.shape == (2, 32 // fsdp, 48 // tensor)


def test_bfloat16_follows_float32_and_keeps_float32_weights():
    step = train_step(network(dropout=0.1), compute=Compute("bfloat16"), optimizer={"name": "muon"})
    found, state = trained(step)

    np.testing.assert_allclose(found, on_one_device(), rtol=2e-2)
    assert not np.array_equal(found, on_one_device())
    assert {array.dtype.name for array in state.params.values()} == {"float32"}


def test_a_step_that_is_skipped_changes_nothing_and_dropout_changes_each_step():
    step = train_step(network(dropout=0.1), optimizer={"name": "muon"})
    state, batch = step.start(seed=0), random_batch(0)
    before = jax.tree.map(np.array, (state.params, state.optimizer))
    poisoned = batch._replace(weights=batch.weights * np.float32(np.nan))

    state, broken = step(state, poisoned, Controls(lr=np.float32(1)))
    state, first = step(state, batch, Controls(lr=np.float32(1), skip=np.True_))
    state, second = step(state, batch, Controls(np.int32(2), lr=np.float32(1), skip=np.True_))

    assert (broken.verdict, first.verdict) == (SkipReason.NOT_FINITE, SkipReason.LISTED)
    assert (state.progress["updates"], second.skipped_in_a_row) == (0, 1)
    assert first.loss != second.loss
    np.testing.assert_equal(jax.device_get((state.params, state.optimizer)), before)

    nothing_scored = batch._replace(weights=0 * batch.weights)
    state, empty = step(state, nothing_scored, Controls(lr=np.float32(1e-2)))
    assert empty.loss == 0 and all(np.isfinite(array).all() for array in state.params.values())


def updated(config, net, gradients, lr):
    optimizer, params = Optimizer(config, net.weights), large_weights(net)
    slots = {
        slot: {name: 0 * params[name] for name in names}
        for slot, names in optimizer.slot_names().items()
    }
    update = jax.jit(optimizer.update)
    for count, grads in enumerate(gradients):
        params, slots = update(params, slots, grads, optax.tree.norm(grads), count, lr)
    return params


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "bert"])
def test_weight_decay_spares_norms_and_biases(family):
    net = network(family=family)
    before = large_weights(net)
    after = updated(OptimizerConfig(weight_decay=0.1), net, [optax.tree.scale(0, before)], lr=0.1)
    for name in before:
        factor = 1 if name.endswith((".scale", ".bias")) else 0.99
        np.testing.assert_allclose(after[name], factor * before[name], rtol=1e-6, err_msg=name)


def test_muon_moves_each_layers_matrix_as_optax_moves_it_alone_and_the_rest_as_adamw():
    net, rng = network(), np.random.default_rng(1)
    before = large_weights(net)
    gradients = [{n: rng.normal(size=p.shape).astype("f") for n, p in before.items()} for _ in "ab"]
    after = updated(OptimizerConfig(name="muon", clip=None), net, gradients, lr=0.01)

    muon = optax.contrib.muon(0.01, consistent_rms=0.2, weight_decay=0.1)
    for name, optimizer, part in [
        ("blocks.attention.key.weight", muon, lambda array: array[1].reshape(32, 16)),
        ("blocks.attention.output.weight", muon, lambda array: array[0].reshape(32, 32)),
        ("embed.weight", optax.adamw(0.01, b2=0.95, weight_decay=0.1), lambda array: array),
    ]:
        weight = part(before[name])
        state = optimizer.init(weight)
        for grads in gradients:
            change, state = jax.jit(optimizer.update)(part(grads[name]), state, weight)
            weight = weight + change
        np.testing.assert_allclose(part(after[name]), weight, atol=1e-6, err_msg=name)


def test_a_spike_is_skipped_but_a_new_mixture_may_raise_the_loss():
    progress, rng = no_progress(), np.random.default_rng(0)
    verdict_of = jax.jit(functools.partial(check_step, listed=np.False_))
    usual = {"threshold": 6.0, "new_mix": False}
    for loss, norm in rng.normal([3, 1], [0.05, 0.1], (80, 2)):
        verdict, progress = verdict_of(progress, loss, norm, **usual)
        assert verdict == SkipReason.NONE

    assert verdict_of(progress, 4.0, 1.0, **usual)[0] == SkipReason.SPIKE
    assert verdict_of(progress, 3.0, 5.0, **usual)[0] == SkipReason.SPIKE
    assert verdict_of(progress, 1.0, 0.1, **usual)[0] == SkipReason.NONE
    assert verdict_of(progress, 4.0, 1.0, threshold=6.0, new_mix=True)[0] == SkipReason.NONE
    assert verdict_of(progress, 4.0, 1.0, threshold=np.inf, new_mix=False)[0] == SkipReason.NONE


def test_cosine_warms_up_from_the_first_step_and_falls_all_the_way_to_its_floor():
    schedule = ScheduleConfig(warmup_steps=10, min_lr=1e-4)
    rates = {step: learning_rate(step, 1e-3, schedule, 100) for step in range(1, 101)}

    expected = [1e-4, 1e-3, 5.5e-4, 1.06837e-4, 1e-4]
    assert [rates[step] for step in (1, 10, 55, 95, 100)] == pytest.approx(expected, rel=1e-5)
    assert all(rates[step] > rates[step + 1] for step in range(10, 100))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"decay": "constant"}, [1, 1, 1, 1]),
        ({"decay": "linear", "decay_steps": 20}, [1, 1, 0.75, 0]),
        ({"decay": "1-sqrt", "decay_steps": 20}, [1, 1, 0.5, 0]),
        ({"decay": "linear", "decay_end": 90, "min_lr": 0.2}, [0.6, 0.3, 0.25, 0.2]),
    ],
)
def test_the_other_schedules(keys, expected):
    rates = [learning_rate(step, 1, ScheduleConfig(**keys), 100) for step in (50, 80, 85, 100)]
    assert rates == pytest.approx(expected)
