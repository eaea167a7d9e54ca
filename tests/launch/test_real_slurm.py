"""The batch script and the trainer under a real Slurm. Its GPUs are made up, so CPUs train."""

import json
import math
import re
import sys
import time

import pytest

from tests.commands import jaxpt
from tests.launch.bucket import write_run
from tests.launch.slurm import Slurm

SMALL = ["--gpus-per-node=2", "--cpus-per-task=1"]
OWN_GPUS = """
import os, jax
from jaxpt.devices import hosts
hosts.join()
visible, chosen = os.environ["CUDA_VISIBLE_DEVICES"], jax.config.values["jax_cuda_visible_devices"]
for index, gpu in enumerate(visible.split(",")):
    if chosen == "all" or str(index) in chosen.split(","):
        print("GPU", os.environ["SLURM_NODEID"], gpu)
"""


@pytest.fixture
def slurm(tmp_path_factory):
    slurm = Slurm(tmp_path_factory.mktemp("slurm"))  # A socket's path must be short.
    yield slurm
    slurm.close()


@pytest.mark.peers
@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        (2, ["--ntasks-per-node=1", "--gpus-per-node=2"]),
        (1, ["--ntasks-per-node=2", "--gpus-per-node=2"]),
        (1, ["--ntasks-per-node=2", "--gpus-per-task=1"]),
    ],
)
def test_every_gpu_goes_to_exactly_one_task(slurm, nodes, options):
    output = slurm.run("srun", f"--nodes={nodes}", *options, sys.executable, "-c", OWN_GPUS)

    taken = sorted(re.findall(r"GPU (\d) (\d)", output))
    assert taken == [(str(node), gpu) for node in range(nodes) for gpu in "01"]


@pytest.mark.peers
def test_a_config_error_fails_the_job_at_once(slurm):
    job = slurm.submit("tiny", "model.layrs=3", options=[*SMALL, "--ntasks-per-node=1"])

    ended = slurm.wait_until(job)

    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", "2:0", "0")
    assert "unknown key" in slurm.output(job) and "Trying again" not in slurm.output(job)


def local_run(folder, name):
    config, text = write_run(folder)
    sources = f"data.sources={{sums: {{path: {text}, split: line}}}}"
    return [config, f"run_dir={folder / name}", sources, "train.steps=150", "checkpoint.every=50"]


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.release
@pytest.mark.parametrize("tasks_per_node", [1, 2])
def test_the_trainer_is_requeued_at_the_time_limit_and_finishes(slurm, tmp_path, tasks_per_node):
    options, submitted = [*SMALL, f"--ntasks-per-node={tasks_per_node}"], time.monotonic()
    job = slurm.submit(*local_run(tmp_path, "run"), options=options)
    slurm.see(job, "step 5/")

    # The trainers are paused until the limit is near, which holds for a machine of any speed.
    slurm.run("scancel", "--signal=STOP", job)
    minutes = math.ceil((time.monotonic() - submitted + 90) / 60)
    slurm.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    slurm.see(job, "The time limit is near")
    slurm.run("scancel", "--signal=CONT", job)
    assert slurm.wait_until(job, "PENDING")["JobState"] == "PENDING", slurm.output(job)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    ended, output = slurm.wait_until(job), slurm.output(job)

    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), output
    [saved] = set(re.findall(r"Stopped by SIGTERM after saving step (\d+)", output))
    assert f"Continuing from step {saved}" in output
    jaxpt("train", *local_run(tmp_path, "alone"))
    found, expected = losses(tmp_path / "run"), losses(tmp_path / "alone")
    assert len(found) == 150
    assert found[:80] == pytest.approx(expected[:80], rel=1e-3)  # Then rounding sets them apart.


@pytest.mark.release
def test_a_killed_trainer_is_restarted_and_a_cancelled_job_stays_so(slurm, tmp_path):
    arguments = [*local_run(tmp_path, "run"), "train.steps=1000000", "checkpoint.every=20"]
    policy = {"JAXPT_RESTARTS": "1", "JAXPT_RESTART_SECONDS": "0", "JAXPT_HEARTBEAT_SECONDS": "30"}
    job = slurm.submit(*arguments, options=[*SMALL, "--ntasks-per-node=1"], **policy)

    for kills in (1, 2):  # The second is survived only because a checkpoint came in between.
        goal = slurm.output(job).count("\nstep ") + 100
        slurm.see(job, "\nstep ", goal)
        slurm.trainers()[-1].kill()
        slurm.see(job, "Continuing from step", kills)
    slurm.run("scancel", job)
    ended = slurm.wait_until(job)

    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0"), slurm.output(job)


@pytest.mark.release
def test_a_job_whose_save_never_ends_is_requeued_and_does_not_time_out(slurm, cloud):
    trainer = {"CLOUD": str(cloud.folder), "ENDINGS": "never", "ON_SIGTERM": "nothing"}
    path = f"{cloud.folder / 'bin'}:{slurm.env['PATH']}"
    options = [*SMALL, "--nodes=1", "--ntasks-per-node=1", "--time=1"]
    job = slurm.submit("tiny", options=options, PATH=path, **trainer)
    slurm.see(job, "attempt 1")

    assert slurm.wait_until(job, "PENDING")["JobState"] == "PENDING", slurm.output(job)
