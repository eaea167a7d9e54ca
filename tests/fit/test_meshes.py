"""What `auto` makes of the axes for experts and for rows, and what is refused."""

import jax
import pytest

from jaxpt import UserError, load_config
from jaxpt.devices.chips import CPU
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.fit.layouts import layouts
from jaxpt.job.bench import ROUNDS, keys_of, open_bench
from jaxpt.job.summary import describe
from tests.job.test_check import sized


@pytest.mark.parametrize("target", ["h100-64", "v6e-256"])
def test_the_recipes_for_a_cluster_fit(target):
    sparse, long = (sized(name, target)[0] for name in ("qwen3-30b-a3b", "llama-8b-128k"))

    assert sparse["fits"] and (sparse["mesh"]["expert"], sparse["mesh"]["context"]) == (8, 1)
    assert long["fits"] and long["mesh"]["expert"] == 1 < long["mesh"]["context"] <= 8
    assert ", expert 8" in describe(sparse) and "\nexperts   " in describe(sparse)


@pytest.mark.release
@pytest.mark.parametrize(("target", "expert"), [("h100-2048", 32), ("v5p-2048", 8)])
def test_deepseek_v3_fits_in_a_scan_with_its_experts_spread_further_if_need_be(target, expert):
    found, _ = sized("deepseek-v3", target)
    assert (found["fits"], found["unroll"], found["mesh"]["expert"]) == (True, False, expert)


def test_a_row_is_spread_only_if_it_must_be():
    shorter, _ = sized("llama-8b", "h100-64", "data.seq_len=32768", "data.mask_documents=false")
    assert shorter["mesh"]["context"] == 1
    found, _ = sized("llama-8b", "h100-64", "data.seq_len=131072")
    assert found["fits"] and found["mesh"]["context"] > 1
    _, (problem,) = sized("llama-8b", "h100-64", "data.seq_len=131072", "mesh.context=1")
    assert "it fits with mesh.context=auto" in str(problem)


@pytest.mark.parametrize(
    ("key", "mesh"),
    [
        ("mesh.tensor=2", MeshShape(fsdp=2, expert=4, tensor=2)),
        ("mesh.fsdp=16", MeshShape(fsdp=16)),
        ("mesh.data=4", MeshShape(data=4, expert=4)),
        ("model.experts.count=6", MeshShape(fsdp=8, expert=2)),
    ],
)
def test_experts_take_what_is_left_of_a_host(key, mesh):
    assert sized("tiny-moe", "h100-16", key)[0]["mesh"] == mesh._asdict()


def test_the_axes_with_the_most_traffic_join_the_nearest_devices():
    grid = make_mesh(MeshShape(fsdp=2, expert=2, context=2), jax.devices())
    strides = {name: grid.devices.take(-1, n).flat[0].id for n, name in enumerate(grid.axis_names)}
    assert strides == {"data": 0, "pipeline": 0, "fsdp": 4, "expert": 2, "context": 1, "tensor": 0}


@pytest.mark.parametrize(
    ("recipe", "target", "keys", "expected"),
    [
        ("tiny-hybrid", "h100-8", "mesh.context=4", r"model.delta.key_heads 2\).*one of 1, 2\."),
        ("tiny-hybrid", "h100-8", "mesh.tensor=4", r"model.delta.key_heads 2\).*one of 1, 2\."),
        ("deepseek-v3", "h100-1024", "mesh.fsdp=1024", "7168 and a latent of 512 and a latent of"),
        ("tiny", "h100-8", "mesh.context=8", r"8 must divide the heads \(4\).*one of 1, 2, 4\."),
        ("tiny", "h100-8", "mesh.context=4 mesh.tensor=2", r"4 over mesh.tensor 2.*of 1, 2\."),
        ("tiny", "h100-8", "mesh.context=4 data.seq_len=130", r"seq_len \(130\).*one of 1, 2\."),
        ("tiny-moe", "h100-6", "mesh.expert=3", r"experts \(16\).*one of 1, 2, 4, 8, 16\."),
        ("tiny", "h100-8", "mesh.expert=2", "mesh.expert: this model has no experts"),
        ("tiny", "h100-8", "compute.experts=loop", "compute.experts: this model has no experts"),
        ("tiny", "a100-1", "compute.matmul=fp8", "the a100 has no fp8"),
        ("tiny", "v6e-4", "compute.matmul=fp8", "the v6e has no fp8"),
        ("llama-8b-128k", "a100-64", "compute.attention=cudnn mesh.context=8", "a dense mask"),
    ],
)
def test_what_cannot_be_is_refused_with_what_can(recipe, target, keys, expected):
    with pytest.raises(UserError, match=expected):
        sized(recipe, target, *keys.split())


def test_tuning_tries_spreading_experts_and_rows_and_each_grouped_product():
    machine = Machine(CPU._replace(memory=2**32), 8, devices=jax.devices())
    with open_bench(load_config("tiny-moe"), machine, None, 10, seconds=1) as bench:
        own = layouts(bench.work, machine)[0]
        changes = [keys for each in ROUNDS for keys in each(own)]
        tried = [fit.layout for fit in bench._fits(keys_of(own), changes)]

    assert {layout.mesh.expert for layout in tried} == {1, 2, 4, 8}
    assert {layout.mesh.context for layout in tried} == {1, 2}
    assert {layout.compute.grouped.name for layout in tried} == {"loop", "batched"}
