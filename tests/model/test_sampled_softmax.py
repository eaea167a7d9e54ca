"""The sampled softmax: its draws, its loss by the definition, and a run that takes it."""

import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpt
from jaxpt.config.training import LoraConfig
from jaxpt.devices.mesh import MeshShape
from jaxpt.errors import UserError
from jaxpt.model.layers import Compute
from jaxpt.model.sampled_softmax import draw
from jaxpt.training.progress import Controls
from tests import commands, toy
from tests.model.networks import VOCAB, large_weights, network, random_batch, train_step

SIZE = 32
SAMPLED = "train.sampled_softmax={size: 128, until: 50%}"


def test_a_sample_stands_for_each_id_once_on_average_and_never_lacks_a_common_one():
    batch, count = random_batch(0), 4000
    batch = batch._replace(targets=np.where(batch.targets % 2, 7, batch.targets))
    keys = jax.random.split(jax.random.key(0), count)
    samples = jax.jit(jax.vmap(lambda key: draw(key, batch, VOCAB, SIZE, True)))(keys)
    ids, log_chances = np.array(samples.ids_S)[:, :-1], np.array(samples.log_chances_S)[:, :-1]

    stood_for = np.bincount(ids.ravel(), np.exp(-log_chances).ravel()) / count
    np.testing.assert_allclose(stood_for, np.ones(VOCAB), atol=0.15)
    assert stood_for.mean() == pytest.approx(1, abs=0.01) and stood_for[7] == 1
    assert all(len(set(each)) == SIZE - 1 for each in ids)


def test_the_loss_and_its_gradients_are_those_of_all_logits_with_most_masked_out():
    net = network(layers=1, head_transform=True, logit_cap=5)
    batch, weights = random_batch(0), large_weights(net)
    sample = jax.jit(lambda: draw(jax.random.key(0), batch, VOCAB, SIZE, True))()
    stands_for = np.zeros(VOCAB, np.float32)
    stands_for[np.array(sample.ids_S)[:-1]] = np.exp(-np.array(sample.log_chances_S)[:-1])
    is_target = np.eye(VOCAB, dtype=bool)[batch.targets]
    assert 0 < (stands_for[batch.targets[batch.weights > 0]] > 0).mean() < 1

    def by_definition(weights):
        logits = net.bind(weights, Compute())(batch.inputs, batch.positions, batch.segments)
        log_z = jnp.log((jnp.where(is_target, 1, stands_for) * jnp.exp(logits)).sum(-1))
        losses = log_z - (is_target * logits).sum(-1) + 0.1 * log_z**2
        return jnp.average(losses, weights=batch.weights)

    def in_chunks(weights):
        model = net.bind(weights, Compute(logits_at_once=1024))
        model.sample, model.z_loss = sample, 0.1
        return jaxpt.cross_entropy(model, batch)[0]

    found, right = (jax.jit(jax.value_and_grad(f))(weights) for f in (in_chunks, by_definition))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5), found, right)


def gradients(net, is_sampled=True, size=SIZE, **layout):
    """With the loss, from the first step's mean."""
    step = train_step(net, optimizer={"clip": None}, rows=16, softmax_sample=size, **layout)
    weights = large_weights(net)
    described = net.weights | step.frozen
    state = step.start(
        0, {name: w.place(weights[name], step.mesh) for name, w in described.items()}
    )
    state, metrics = step(
        state, random_batch(0, 16), Controls(samples_softmax=np.bool_(is_sampled))
    )
    return jax.device_get(state.optimizer["mean"] | {"loss": metrics["loss"]})


def assert_close(found, right, rounding=5e-5):
    for name, array in right.items():
        np.testing.assert_allclose(found[name], array, atol=rounding * abs(array).max(), rtol=0)


@pytest.mark.release
@pytest.mark.end_to_end
def test_no_mesh_or_micro_batch_changes_the_sample(capfd):
    net = network(heads=8, kv_heads=8, experts={"count": 2, "active": 2, "mlp_width": 16})
    right = gradients(net)
    for layout in (
        {"mesh": MeshShape(fsdp=2, tensor=2, context=2), "micro_batches": 2},
        {"mesh": MeshShape(data=2, expert=2, pipeline=2), "reduces_once": True},
    ):
        assert_close(gradients(net, **layout), right)
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.release
@pytest.mark.end_to_end
def test_float16_follows_float32():
    net = network(layers=1)
    assert_close(gradients(net, compute=Compute("float16")), gradients(net), rounding=0.03)


@pytest.mark.release
@pytest.mark.end_to_end
def test_it_serves_lora_and_a_users_loss_and_its_exact_steps_are_the_usual_ones():
    jaxpt.register("loss", "mine")(lambda model, batch: jaxpt.cross_entropy(model, batch))
    net = replace(network(layers=1), lora=LoraConfig(rank=2), new_tokens=(98, 99))
    sampled, exact = gradients(net), gradients(net, size=None)

    assert_close(gradients(replace(net, loss="mine")), sampled)
    assert_close(gradients(net, is_sampled=False), exact)
    assert sampled["loss"] != exact["loss"] and sampled["embed.lora.rows"].any()


@pytest.mark.parametrize(
    ("keys", "name"), [({"softmax_sample": SIZE}, "sampled_softmax"), ({"z_loss": 0.1}, "z_loss")]
)
def test_a_users_loss_that_would_ignore_a_key_is_refused(keys, name):
    jaxpt.register("loss", "mine")(lambda model, batch: (model(batch.inputs).sum(), {}))
    with pytest.raises(UserError, match=f"cross_entropy with its own, for train.{name}"):
        train_step(replace(network(layers=1), loss="mine"), **keys).traced()


@pytest.mark.end_to_end
def test_a_run_marks_its_estimates_counts_its_flops_and_resumes_with_the_same_bits(tmp_path):
    config, run = toy.write_config(tmp_path), tmp_path / "run"
    toy.train(config, SAMPLED, "model.layers=1")
    resumed = shutil.copytree(run, tmp_path / "resumed")
    for step in toy.steps_in(run)[1:]:
        shutil.rmtree(resumed / "checkpoints" / str(step))
    assert toy.steps_in(resumed)[0] <= 4
    toy.train(resumed)

    toy.assert_identical(run, resumed)
    lines = toy.metrics(run)
    assert [line["loss_is_estimate"] for line in lines] == 6 * [True] + 6 * [False]
    flops = np.diff([line["flops"] for line in lines])
    assert flops[-1] - flops[0] == 8 * 32 * 6 * 32 * (300 - 128)


@pytest.mark.release
@pytest.mark.end_to_end
def test_bench_times_a_step_that_samples_and_says_so(tmp_path):
    keys = [toy.write_config(tmp_path), SAMPLED, "model.layers=1", "train.tokens=9k"]
    assert "tokens/s, while the softmax is sampled" in commands.invoke(
        "bench", *keys, "--seconds=1"
    )


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("train.sampled_softmax.size=384", "size: 384 is not below the vocabulary's 300 tokens"),
        ("train.sampled_softmax.size=100", "size: should be a multiple of 128"),
        ("distill.teacher=other", "distill.teacher: .* Set train.sampled_softmax=null"),
    ],
)
def test_what_cannot_be_sampled_is_refused(tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        toy.train(toy.write_config(tmp_path), SAMPLED, key)


def test_under_lora_the_sample_is_held_against_the_real_vocabulary(config):
    with toy.on_devices(1):
        assert "a vocabulary of 300" in commands.invoke("check", config, SAMPLED, "lora.rank=2")
