import functools
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from jaxpt.config import plugins
from jaxpt.config.training import OptimizerConfig
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.model.layers import Compute
from jaxpt.training.muon import orthogonalise
from jaxpt.training.optimizer import Optimizer
from tests import commands
from tests.model.networks import large_weights, network


def stepped(optimizer, params, state, grads, lr, count=0):
    updates, state = optimizer.update(grads, state, params, lr=lr, count=count)
    return optax.apply_updates(params, updates), state


def updated(config, net, gradients, lr, earlier_updates=0):
    optimizer, params = Optimizer(config, net.weights), large_weights(net)
    state, update = optimizer.init(params), jax.jit(functools.partial(stepped, optimizer))
    for count, grads in enumerate(gradients, earlier_updates):
        params, state = update(params, state, grads, lr, count)
    return params


@pytest.mark.parametrize(
    ("family", "rule"),
    [("llama", "adamw"), ("qwen3_moe", "muon"), ("gpt2", "adamw"), ("bert", "adamw")],
)
def test_weight_decay_spares_norms_and_biases(family, rule):
    net = network(family=family)
    before = large_weights(net)
    config = OptimizerConfig(name=rule, weight_decay=0.1)
    after = updated(config, net, [optax.tree.scale(0, before)], lr=0.1)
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


def newton_schulz(matrix):
    u, values, v = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ v


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 2), (1, 1, 1, 3, 2)])
def test_muon_takes_each_expert_as_a_matrix_of_its_own(mesh):
    net, name = network(experts={"count": 3, "active": 2}), "blocks.experts.routed.down.weight"
    optimizer = Optimizer(OptimizerConfig(name="muon", clip=None), {name: net.weights[name]})
    grad = np.random.default_rng(1).normal(size=(2, 3, 48, 32)).astype("f")
    grad[1, 0] *= 100

    def update(params, grads):
        return stepped(optimizer, params, optimizer.init(params), grads, lr=1)[0]

    mesh = make_mesh(MeshShape(*mesh), jax.devices()[: np.prod(mesh)])
    jitted = Compute().jit(mesh, update, in_shardings=net.shardings(mesh)[name])
    after = jitted({name: 0 * grad}, {name: grad})[name]
    expected = [[-0.2 * 48**0.5 * newton_schulz(expert) for expert in layer] for layer in grad]
    np.testing.assert_allclose(after, expected, atol=1e-4)


@pytest.mark.peers
def test_muon_moves_a_matrix_as_torchs_muon_does(tmp_path):
    net, rng, name = network(), np.random.default_rng(1), "blocks.mlp.down.weight"
    before = large_weights(net)
    gradients = [
        {n: rng.normal(size=p.shape).astype("f") for n, p in before.items()} for _ in "abc"
    ]
    # PyTorch does not correct its momentum's bias, which is gone late in a run.
    after = updated(OptimizerConfig(name="muon", clip=None), net, gradients, 0.01, 1000)

    np.savez(tmp_path / "in", weight=before[name][1], grads=[each[name][1] for each in gradients])
    commands.peer_python(Path(__file__).with_name("torch_muon.py"), tmp_path)
    ours, theirs = after[name][1] - before[name][1], np.load(tmp_path / "out.npy") - before[name][1]

    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)  # Theirs is in bfloat16.


def test_any_optax_rule_has_its_state_saved_by_name(monkeypatch):
    rule = optax.chain(optax.scale_by_lion(), optax.trace(0.5))
    monkeypatch.setattr(plugins, "_registered", {("optimizer", "lion"): lambda: rule})
    config = OptimizerConfig(name="lion", weight_decay=0)
    net = network(layers=1)
    before = large_weights(net)

    after = updated(config, net, [before, before], lr=0.01)

    assert Optimizer(config, net.weights).init(before).keys() == {"0_count", "0_mean", "1_trace"}
    for name, weight in before.items():
        np.testing.assert_allclose(after[name], weight - 0.01 * 2.5 * np.sign(weight), atol=1e-6)


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
@pytest.mark.parametrize("decay", [0, 1, 2])
def test_a_long_matrix_is_orthogonalised_as_its_singular_values_say(shape, decay):
    """Newton-Schulz applies a polynomial to each singular value, however small some of them are."""
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    values = 1 / np.arange(1, 33) ** decay
    wanted = values / np.linalg.norm(values)
    for _ in range(5):
        wanted = 3.4445 * wanted - 4.7750 * wanted**3 + 2.0315 * wanted**5

    found = jax.jit(orthogonalise)(np.float32(left * values @ right))

    np.testing.assert_allclose(found, left * wanted @ right, atol=1e-3)


def test_a_thawed_weights_first_update_is_as_large_as_the_rate_and_no_larger():
    net, name = network(), "blocks.mlp.up.weight"
    config = OptimizerConfig(beta2=0.999, weight_decay=0, clip=None)
    optimizer = Optimizer(config, {name: net.weights[name]}, missed_updates={name: 2000})
    zeros = {name: np.zeros(net.weights[name].shape, np.float32)}

    params, _ = stepped(optimizer, zeros, optimizer.init(zeros), {name: zeros[name] + 3}, 0.1, 2000)

    np.testing.assert_allclose(params[name], -0.1, rtol=1e-4)
