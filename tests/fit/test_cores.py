"""A CPU's cores as data-parallel devices."""

import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest

from jaxpt import load_config
from jaxpt.devices.chips import CPU
from jaxpt.devices.machine import Machine, usable_cores
from jaxpt.fit.layouts import layouts, over_cores
from jaxpt.job import wiring
from jaxpt.job.plan import plan
from tests import commands, toy
from tests.gpu_compile.hlo import Program

TAUGHT = f"distill.teacher={commands.ROOT}/tests/stored/format-1-qwen3-muon/run"


def mesh_on_eight_cores(recipe, *overrides):
    machine = Machine(CPU._replace(memory=2**35), 1, devices=jax.devices()[:1])
    machine = dataclasses.replace(machine, cores=jax.devices())
    found = plan(load_config(recipe, overrides), machine, here=False, with_data=False)
    (mesh,) = {fit.layout.mesh for fit in found.fits.values()}
    return mesh.data, mesh.fsdp


@pytest.mark.parametrize(
    ("override", "mesh"),
    [
        ("seed=0", (8, 1)),
        ("train.batch_size=8", (4, 1)),  # Or a core would have too few tokens.
        ("train.batch_size=21", (7, 1)),
        ("train.batch_size=13", (1, 1)),
        ("train.micro_batch_size=8", (2, 1)),
        ("data.stages=[{start_step: 9, batch_size: 20}]", (2, 1)),
        ("mesh.data=1", (1, 1)),
        ("mesh={data: 1, fsdp: 2}", (1, 2)),
        ("model.width=512", (1, 1)),
        ("compute.unroll=false", (1, 1)),
    ],
)
def test_a_small_model_takes_as_many_cores_as_its_batches_allow(override, mesh):
    assert mesh_on_eight_cores("tiny", override) == mesh


@pytest.fixture
def plain():
    """A user's environment, which asks for no number of devices."""
    if usable_cores() < 2:
        pytest.skip("it needs two cores")
    return {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}


def test_by_default_the_cores_are_the_devices(config, plain):
    said = commands.jaxpt("check", config, "train.batch_size=16", "--no-data", env=plain).stdout
    assert "2 × cpu core: data 2" in said


@pytest.mark.end_to_end
@pytest.mark.release
def test_a_run_on_the_cores_learns_as_on_one_and_resumes_with_the_same_bits(
    config, plain, tmp_path
):
    keys = ["train.batch_size=16", "train.steps=8", "optimizer.name=muon"]
    run, again, alone = (tmp_path / name for name in ("run", "again", "alone"))

    said = commands.jaxpt("train", config, *keys, env=plain).stderr
    shutil.rmtree(shutil.copytree(run, again) / "checkpoints" / "8")
    commands.jaxpt("train", config, *keys, f"run_dir={again}", env=plain)
    toy.train(config, *keys, f"run_dir={alone}")

    assert "2 × cpu core: data 2" in said
    assert json.loads((again / "run.json").read_text())["starts"][-1]["step"] == 4
    toy.assert_identical(run, again)
    np.testing.assert_allclose(toy.losses(run), toy.losses(alone), atol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        ("train.micro_batch_size=4",),
        ("mesh.pipeline=2", TAUGHT),
        pytest.param(("model.experts={count: 4, active: 2}",), marks=pytest.mark.release),
        pytest.param(("mesh={data: 1, fsdp: 2}", TAUGHT), marks=pytest.mark.release),
    ],
    ids=lambda keys: keys[0],
)
def test_no_collective_can_start_beside_a_loop_that_has_others(keys):
    """That hangs only now and then, so the compiled program is what is tested."""
    small = ["model={layers: 2, width: 32, heads: 2, kv_heads: 2, dropout: 0.1}", "data.seq_len=64"]
    config = load_config("tiny", [*small, *keys])
    work = wiring.workload(config, 256, teacher=config.whole_model if config.distill else None)
    roomy, (first, second, *_) = CPU._replace(memory=2**35), jax.devices()
    machine = Machine(roomy, 2, devices=[first, second])
    if not keys[0].startswith("mesh"):
        work, machine = over_cores(work, Machine(roomy, 1, devices=[first], cores=[first, second]))

    program = Program(work.step(layouts(work, machine)[0], machine).compiled(None).as_text())
    assert program.of_kind("all-reduce") and not list(program.races())
