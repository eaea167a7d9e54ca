"""Every mesh computes what one device does."""

import functools
import itertools
import math
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

from jaxpt.devices.chips import CHIPS
from jaxpt.devices.mesh import MeshShape, placed
from jaxpt.kernels.attention import Kernel
from jaxpt.kernels.grouped_matmul import Grouped
from jaxpt.model.layers import Compute
from jaxpt.model.loss import log_probabilities
from jaxpt.training.progress import Controls
from tests import commands
from tests.model.networks import large_weights, network, random_batch, train_step

ROWS = 16
EXPERTS = {"count": 8, "active": 2, "mlp_width": 16, "balance": 0.1}
# Documents and the window cross the shards of a row, and the late shards have few targets.
MODELS = {
    "experts": network(layers=1, heads=8, kv_heads=8, window=5, dropout=0.1, experts=EXPERTS),
    "grouped keys": network(layers=1, heads=8, window=5, experts=EXPERTS | {"shared_width": 8}),
    "one expert": network(
        layers=1, tie_embeddings=False, experts=EXPERTS | {"active": 1, "renormalize": False}
    ),
    "hybrid": network(
        heads=8,
        kv_heads=8,
        pattern=[{"mixer": "gated_delta", "experts": None}, {"mixer": "latent_attention"}],
        delta={"key_heads": 8, "value_heads": 16},
        latent={"query_rank": 16, "value_size": 2},
        experts=EXPERTS | {"router": "sigmoid", "groups": 4, "active_groups": 2, "scale": 2},
        bias=True,
        activation="clamped_swiglu",
    ),
    "sinks": network(layers=1, heads=8, sinks=True, output_gate=True, rope_share=0.5),
    "modernbert": network(family="modernbert", kv_heads=4, window=3),
    "bert": network(family="bert", kv_heads=4),
    "deep": network(layers=4, heads=8, kv_heads=8, window=5, dropout=0.1, experts=EXPERTS),
    "deep hybrid": network(
        layers=4,
        kv_heads=4,
        tie_embeddings=True,
        pattern=[{"mixer": "gated_delta", "experts": None}, {"mixer": "latent_attention"}],
        delta={"key_heads": 2, "value_heads": 4},
        latent={"query_rank": 16, "value_size": 2},
        experts=EXPERTS | {"router": "sigmoid"},
    ),
}
AS_ON_A_GPU = Compute(kernel=Kernel(chip=CHIPS["H100"]), grouped=Grouped("batched"), remat="full")
EIGHT_DEVICES = [
    MeshShape(*sizes)
    for sizes in itertools.product([1, 2, 4, 8], repeat=5)
    if math.prod(sizes) == 8
]
INTERLEAVED = {"compute": Compute(interleave=2)}
WITH_STAGES = [
    (MeshShape(pipeline=2, data=4), INTERLEAVED | {"reduces_once": True, "micro_batches": 2}),
    (MeshShape(pipeline=2, fsdp=4), {"compute": Compute(remat="selective", stage_batch_size=2)}),
    (MeshShape(pipeline=2, tensor=4), INTERLEAVED),
    (MeshShape(pipeline=2, expert=4), {"compute": replace(AS_ON_A_GPU, interleave=2)}),
    (MeshShape(pipeline=2, context=4), {"micro_batches": 2}),
    (MeshShape(pipeline=4, fsdp=2), {}),
    (MeshShape(data=2, fsdp=2, expert=2), {"reduces_once": True, "micro_batches": 2}),
]


def weights_of(model):
    weights = large_weights(MODELS[model])
    if model == "one expert":  # One large entry in every token, which the router reads.
        weights["embed.weight"][:, 0], weights["blocks.mlp_norm.scale"][:, 0] = 30, 1
        weights["blocks.experts.router.weight"][:, 0] = np.eye(8)[5]
    return weights


@functools.cache
def outcome(model, mesh=(1, 1, 1), **layout):
    """A step's metrics and gradients, and each token's loss."""
    net, batch = MODELS[model], random_batch(0, ROWS)
    if model == "bert":
        batch = batch._replace(weights=batch.weights * (np.arange(16) % 6 == 0))
    scored = 3 if model == "bert" else 16
    step = train_step(net, mesh, optimizer={"clip": None}, rows=ROWS, max_targets=scored, **layout)
    params, in_order = (
        net.place(weights_of(model).get, step.mesh),
        replace(step.compute, interleave=1),
    )

    def token_losses(params, batch):
        indices = np.tile(np.arange(16), (ROWS, 1))
        every = batch._replace(weights=np.ones((ROWS, 16)))
        return -log_probabilities(net.bind(params, in_order), every, indices)[0]

    placements = (net.shardings(step.mesh), placed(step.mesh, "BT"))
    batch = jax.device_put(batch, placements[1])
    losses = step.compute.jit(step.mesh, token_losses, in_shardings=placements)(params, batch)
    losses = whole(losses)
    state, metrics = step(step.start(0, params), batch, Controls())
    state = step.in_layer_order(state)
    untrained = {name: state.params[name] for name in net.weights if not net.weights[name].kind}
    return jax.tree.map(whole, metrics | state.optimizer["mean"] | untrained) | {
        "token losses": losses
    }


def whole(array):
    jax.block_until_ready(array)  # Or two programs' collectives might run into each other.
    return np.array(array if array.is_fully_addressable else process_allgather(array, tiled=True))


def assert_as_on_one_device(model, mesh, capfd, **layout):
    assert_close(outcome(model, mesh, **layout), model)
    assert "rematerialization" not in capfd.readouterr().err


def assert_close(found, model):
    rounding = 1e-4 if model == "deep hybrid" else 2e-5  # Two recurrences, with large weights.
    for name, expected in outcome(model).items():
        margin = rounding * abs(expected).max() + 1e-8
        np.testing.assert_allclose(found[name], expected, atol=margin, rtol=0, err_msg=name)


@pytest.mark.end_to_end
def test_experts_and_rows_spread_at_once_give_one_devices_losses_and_gradients(capfd):
    mesh = MeshShape(expert=2, context=4)  # More devices than key/value heads.
    assert_as_on_one_device("grouped keys", mesh, capfd, compute=AS_ON_A_GPU, micro_batches=2)


@pytest.mark.release
@pytest.mark.end_to_end
def test_a_hybrid_and_its_routers_bias_are_the_same_on_eight_devices_in_four_micro_batches(capfd):
    name = "blocks.experts.router.balance"
    mesh, layout = MeshShape(tensor=2, expert=2, context=2), {"micro_batches": 4}
    assert_as_on_one_device("hybrid", mesh, capfd, **layout)

    moved = outcome("hybrid", mesh, **layout)[name]
    np.testing.assert_array_equal(moved, outcome("hybrid")[name])
    assert abs(moved - weights_of("hybrid")[name]).min() > 0.00099


@pytest.mark.release
@pytest.mark.end_to_end
def test_interleaved_stages_give_one_devices_losses_and_gradients(capfd):
    mesh, layout = MeshShape(data=2, fsdp=2, pipeline=2), INTERLEAVED | {"reduces_once": True}
    assert_as_on_one_device("deep", mesh, capfd, **layout)


@pytest.mark.release
@pytest.mark.parametrize(
    ("model", "mesh", "layout"),
    [
        ("deep", MeshShape(pipeline=4), {}),
        *(("deep", *each) for each in WITH_STAGES),
        ("deep hybrid", MeshShape(pipeline=2, tensor=2, expert=2), {"micro_batches": 2}),
        ("bert", MeshShape(pipeline=2, fsdp=2, context=2), {}),
    ],
)
def test_so_do_stages_alone_and_with_each_other_axis(model, mesh, layout, capfd):
    assert_as_on_one_device(model, mesh, capfd, **layout)


@pytest.mark.release
def test_no_token_is_dropped_when_all_go_to_one_expert_on_one_device(capfd):
    assert outcome("one expert")["expert_load_max"] == 8
    assert_as_on_one_device("one expert", MeshShape(fsdp=2, expert=4), capfd)


@pytest.mark.release
@pytest.mark.parametrize("mesh", EIGHT_DEVICES, ids=lambda mesh: "".join(map(str, mesh)))
def test_each_mix_of_axes_gives_one_devices_losses_and_gradients(mesh, capfd):
    assert_as_on_one_device("experts", mesh, capfd)


ACROSS_HOSTS = {"experts": [(mesh, {}) for mesh in EIGHT_DEVICES], "deep": WITH_STAGES}


@pytest.mark.release
@pytest.mark.parametrize("model", ACROSS_HOSTS)
def test_so_does_each_across_two_hosts(model, tmp_path):
    script = [sys.executable, "-m", "tests.model.meshes_host", model, tmp_path]
    environments = commands.cluster_environments(2, devices=4)
    hosts = [subprocess.Popen(script, env=env, cwd=commands.ROOT) for env in environments]
    assert [host.wait() for host in hosts] == [0, 0]
    for number in range(len(ACROSS_HOSTS[model])):
        assert_close(np.load(tmp_path / f"{number}.npz"), model)


@pytest.mark.release
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        ("bert", MeshShape(data=2, fsdp=2, context=2)),
        ("one expert", MeshShape(expert=8)),
        ("hybrid", MeshShape(data=2, fsdp=4)),
        ("hybrid", MeshShape(tensor=8)),
        ("hybrid", MeshShape(context=8)),
        ("hybrid", MeshShape(fsdp=2, expert=4)),
        ("sinks", MeshShape(fsdp=2, tensor=2, context=2)),
        ("modernbert", MeshShape(fsdp=2, tensor=2, context=2)),
        ("one expert", MeshShape(tensor=2, expert=2, context=2)),
    ],
)
def test_so_do_masked_targets_a_crowded_expert_and_each_mixer(model, mesh, capfd):
    assert_as_on_one_device(model, mesh, capfd)


def test_each_device_holds_only_its_own_experts_and_a_share_of_the_other_weights():
    step = train_step(MODELS["experts"], MeshShape(expert=4, context=2))
    shards = {n: x.sharding.shard_shape(x.shape) for n, x in step.state_like.params.items()}

    assert shards["blocks.experts.routed.up.weight"] == (1, 2, 16, 16)
    assert shards["blocks.attention.query.weight"] == (1, 4, 8, 4)
