import shutil

import jax
import pytest

from jaxpt import UserError, load_config
from jaxpt.devices.machine import Machine
from jaxpt.job import train as starting
from jaxpt.job.plan import plan
from jaxpt.runs.folder import locked
from jaxpt.runs.metrics import RunLog
from tests import toy


def planned(config, *overrides):
    machine = Machine(Machine.at_hand().chip, 1, devices=jax.devices()[:1])
    return plan(load_config(config, overrides), machine)


def start(plan):
    return starting.start(plan, RunLog(plan.run, host=0))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_planning_writes_nothing_to_the_run_folder(config, finished, tmp_path):
    before = contents(finished)
    assert planned(finished, "train.steps=20").origin.step == 12
    assert planned(config).origin.step == 0
    assert contents(finished) == before and not (tmp_path / "run").exists()


def test_a_refused_run_leaves_no_folder(config, finished, tmp_path):
    with pytest.raises(UserError, match="nowhere"):
        toy.train(config, "data.sources=nowhere")
    shutil.rmtree(finished / "checkpoints/4/ocdbt.process_0")
    with pytest.raises(UserError, match="4 is damaged"):
        toy.train(config, f"branch_from={finished}/checkpoints/4", f"run_dir={tmp_path}/run/a/b")
    assert not (tmp_path / "run").exists()


def test_of_two_plans_for_one_folder_only_the_first_starts(config, tmp_path):
    first, second = planned(config, "train.steps=2"), planned(config, "seed=1")
    with locked(first.run), pytest.raises(UserError, match="in use by another jaxpt process"):
        start(second)

    start(first)
    before = contents(tmp_path / "run")
    with pytest.raises(UserError, match="while this one was getting ready"):
        start(second)
    assert contents(tmp_path / "run") == before


def test_a_thawed_weights_first_update_is_the_size_of_the_rate(config, tmp_path):
    keys = ["schedule={decay: constant, warmup_steps: 0}", "optimizer.weight_decay=0"]
    toy.train(config, *keys, "train.steps=4", "optimizer.groups={final_norm.*: {lr_scale: 0}}")
    keys += [f"run_dir={tmp_path}/thawed", f"branch_from={tmp_path}/run/checkpoints/4"]
    toy.train(config, *keys, "train.steps=5")
    moved = toy.arrays(tmp_path / "thawed", 5)["params/final_norm.scale"] - 1
    assert abs(moved) == pytest.approx(1e-2, rel=1e-2)
