"""The batch script's decisions, with stand-ins for Slurm's commands and for the trainer."""

import re
import signal

import psutil
import pytest

from tests.commands import ROOT
from tests.launch.cloud import wait_for

SRUN = """
while [[ $1 == --* ]]; do shift; done
printf '%s\\n' "$@" >"$CLOUD/arguments"
echo $$ >"$CLOUD/task"
exec "$@"
"""
ARGUMENTS = ["tiny", "run_dir=runs/my run", 'eval.prompts=["it\'s $HOME *"]']


def submit(cloud, endings, seconds_left=0, **variables):
    cloud.install("srun", SRUN)
    cloud.install("scontrol", 'echo "$@" >&2')
    cloud.install("scancel", '[ "$*" = "--signal=TERM 77" ] && kill "$(<"$CLOUD/task")"')
    cloud.install("squeue", f"echo $(($(date +%s) + {seconds_left}))")
    # It spares each test the loading of a config. The tests with the real Slurm do load one.
    (cloud.folder / "bin/python3").unlink()
    cloud.install("python3", 'echo "${4#run_dir=}"')
    job = {"SLURM_JOB_ID": "77", "RUN_DIR": "runs/my run", "ENDINGS": endings}
    policy = {"JAXPT_RESTARTS": "2", "JAXPT_RESTART_SECONDS": "0.01"}
    script = ["bash", ROOT / "launch/slurm.sbatch", *ARGUMENTS]
    return cloud.spawn(script, **policy | job | variables)


@pytest.mark.parametrize(
    ("endings", "status", "requeued"),
    [
        ("0", 0, False),
        ("1", 1, False),
        ("75 2", 2, False),
        ("143", 143, True),
        ("135 139 0", 0, False),
        ("137 75 137", 137, False),
        ("75 75 +134 75 +75 75 0", 0, False),
        ("+75 75 75", 75, False),
    ],
)
def test_all_but_1_and_2_are_retried_while_checkpoints_come(cloud, endings, status, requeued):
    output = cloud.finish(submit(cloud, endings), status)

    assert len(cloud.starts()[0]) == len(endings.split())
    assert ("requeue 77\n" in output) == requeued
    assert (cloud.folder / "arguments").read_text().splitlines() == ["jaxpt", "train", *ARGUMENTS]


def test_the_delay_doubles_to_a_limit_and_a_checkpoint_resets_it(cloud):
    job = submit(cloud, "75 " * 7 + "+75 0", JAXPT_RESTARTS="7", JAXPT_RESTART_SECONDS="0.001")

    delays = re.findall(r"again in (\S+) s", cloud.finish(job))

    assert [float(delay) * 1000 for delay in delays] == [1, 2, 4, 8, 16, 32, 32, 1]


@pytest.mark.parametrize("on_sigterm", ["143", "134", "nothing"])
def test_after_the_warning_the_job_is_requeued_however_the_save_goes(cloud, on_sigterm):
    job = submit(cloud, "never", ON_SIGTERM=on_sigterm)
    cloud.see(job, "attempt 1")

    job.send_signal(signal.SIGUSR1)

    assert "requeue 77\n" in cloud.finish(job, 143)
    assert len(cloud.starts()[0]) == 1
    if on_sigterm == "nothing":
        psutil.Process(int((cloud.folder / "task").read_text())).kill()
    else:
        wait_for(lambda: "host 0 saved" in job.output.read_text())


def test_the_warning_cuts_a_back_off_short(cloud):
    job = submit(cloud, "75", seconds_left=3600, JAXPT_RESTART_SECONDS="1000")
    cloud.see(job, "Trying again")
    wait_for(lambda: "sleep" in [child.name() for child in psutil.Process(job.pid).children()])

    job.send_signal(signal.SIGUSR1)

    assert "requeue 77\n" in cloud.finish(job, 143)


@pytest.mark.parametrize(
    ("ending", "requeues", "status"), [("143", "1", 143), ("+143", "50", 143), ("143", "2", 1)]
)
def test_a_job_that_never_saves_is_not_requeued_for_ever(cloud, ending, requeues, status):
    (cloud.folder / "checkpoints").write_text("of an earlier turn\n")

    output = cloud.finish(submit(cloud, ending, SLURM_RESTART_COUNT=requeues), status)

    assert ("requeue 77\n" in output) == (status == 143)


def test_a_bucket_that_does_not_answer_is_no_reason_not_to_requeue(cloud):
    job = submit(cloud, "143", SLURM_RESTART_COUNT="50", STATUS_FAILS="75")

    assert "requeue 77\n" in cloud.finish(job, 143)


def test_a_mistyped_setting_is_refused_before_training(cloud):
    assert "JAXPT_RESTARTS is 'many'" in cloud.finish(submit(cloud, "0", JAXPT_RESTARTS="many"), 2)
    assert cloud.starts() == []


def test_the_script_has_the_restart_policy_of_the_other_launchers():
    _, policy = (ROOT / "launch/restarts.sh").read_text().split("\n\n", 1)

    assert policy in (ROOT / "launch/slurm.sbatch").read_text()
