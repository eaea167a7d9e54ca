"""What `auto` and `check` make of several nodes. tests/gpu_compile compares with the compiler."""

import functools

import pytest

from jaxpt import UserError
from jaxpt.devices.mesh import MeshShape
from jaxpt.job.summary import at_mfu, describe
from tests.job.test_check import sized

checked = functools.cache(lambda *arguments: sized(*arguments)[0])


def test_auto_shards_inside_a_node_and_sums_the_gradients_across_once():
    found = checked("llama-8b", "h100-16", "optimizer.name=adamw")
    larger = checked("llama-8b", "h100-16", "optimizer.name=adamw", "train.batch_size=2048")

    assert found["fits"] and found["mesh"] == MeshShape(data=2, fsdp=8)._asdict()
    # Each node sends half of its float32 gradients, and then its half of their sum.
    assert found["bytes_between_nodes"] == pytest.approx(2 * 4 * found["parameters"], rel=1e-3)
    assert larger["bytes_between_nodes"] == found["bytes_between_nodes"]


@pytest.mark.parametrize(("gbps", "stages"), [(100, 4), (100_000, 1)])
def test_auto_takes_stages_if_a_node_cannot_hold_the_state_and_the_links_are_slow(gbps, stages):
    keys = ("model.layers=160", "data.seq_len=2048", f"mesh.link_gbps={gbps}")
    found = checked("llama-8b", "a100_40gb-32", *keys)

    assert (
        found["fits"] and found["mesh"] == MeshShape(fsdp=32 // stages, pipeline=stages)._asdict()
    )


def test_the_time_has_the_bubble_and_the_links_in_it():
    keys = ("mesh.pipeline=2", "compute.interleave=2", "train.batch_size=16", "train.steps=100000")
    found = at_mfu(checked("llama-8b", "h100-16", *keys, "mesh.link_gbps=8"), 0.5)
    working = found["flops"] / (16 * 989e12 * 0.5)
    on_links = 100_000 * found["bytes_between_nodes"] / 2 / 1e9

    assert (found["passes"], found["bubble"]) == (2, 1 / 5)  # Four ticks of work, and one idle.
    assert found["seconds"] == pytest.approx(working * 5 / 4 + on_links)
    assert "a bubble of 20%\nnetwork   " in describe(found)
    assert "network" not in describe(checked("tiny", "h100-8"))


@pytest.mark.parametrize(
    ("recipe", "keys", "expected"),
    [
        ("tiny", "mesh.pipeline=8", r"8 must divide the layers \(4\).*one of 1, 2, 4\."),
        ("tiny", "mesh.pipeline=3 model.layers=6", r"and the width \(128\). Use one of 1, 2\."),
        ("tiny-hybrid", "mesh.pipeline=4", r"in runs that are all alike.*Use 1\."),
        ("tiny", "mesh.pipeline=4 train.batch_size=4", "a micro-batch for each stage.*such as 8"),
        ("tiny", "mesh.pipeline=4 train.micro_batch_size=4", r"each of 4 stages.*one of 1, 2\."),
        ("tiny", "mesh.pipeline=2 compute.unroll=true", "compute.unroll: the stages"),
        ("tiny", "mesh.pipeline=2 compute.interleave=4", r"compute.interleave: 4 .*of 1, 2\."),
        ("tiny", "mesh.pipeline=2 compute.interleave=2 log.norms=true", r"log.norms.*Use 1\."),
        ("tiny", "compute.interleave=2", "It needs mesh.pipeline"),
    ],
)
def test_stages_that_cannot_be_are_refused_with_what_can(recipe, keys, expected):
    with pytest.raises(UserError, match=expected):
        sized(recipe, "h100-8", *keys.split())
