"""Nothing optional stands between a step and its save, and nothing of the user's is removed."""

import errno
import os
import shutil
import signal
from unittest import mock

import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.data.batches import Batches
from jaxpt.errors import Interrupted, RunError
from jaxpt.runs.checkpoints import Checkpoints
from tests import toy
from tests.toy import assert_identical, losses, metrics, steps_in, train


def test_a_hangup_with_nobody_left_to_print_to_saves(config, tmp_path):
    run, process = tmp_path / "run", toy.start("train", config, "train.steps=1000000")
    try:
        toy.wait_until(toy.has_logged(run, 2), process)
        process.stdout.close(), process.stderr.close()
        toy.wait_until(toy.has_logged(run, len(metrics(run)) + 3), process)
        process.send_signal(signal.SIGHUP)
        assert process.wait(timeout=120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert steps_in(run)[-1] >= metrics(run)[-1]["step"] >= 5


@pytest.fixture
def signalling(monkeypatch):
    """Sends this process a signal when an evaluation reads its first row. Lists the rows read."""
    read, held_out = [], Batches.held_out

    def arrange(number):
        def rows(*arguments):
            for row in list(held_out(*arguments)) * 10:
                if not read:
                    os.kill(os.getpid(), number)
                read.append(row)
                yield row

        monkeypatch.setattr(Batches, "held_out", rows)
        return read

    return arrange


def test_a_signal_cuts_an_evaluation_short_and_the_resume_finishes_it(
    config, finished, tmp_path, signalling, monkeypatch
):
    read = signalling(signal.SIGTERM)
    with pytest.raises(Interrupted, match="after saving step 6"):
        train(config)
    assert (steps_in(tmp_path / "run"), len(read)) == ([4, 6], 8), "one batch was scored"

    monkeypatch.undo()
    train(config)
    assert_identical(tmp_path / "run", finished)


def test_under_nohup_a_hangup_changes_nothing(config, signalling):
    read, earlier = signalling(signal.SIGHUP), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(config, "train.steps=7")["step"] == 7 and read
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_an_evaluation_that_fails_costs_no_step(config, finished, tmp_path, messages):
    with mock.patch.object(Batches, "held_out", side_effect=UserError("a.bin: is damaged")):
        last = train(config)
    assert losses(tmp_path / "run") == losses(finished) and steps_in(tmp_path / "run")[-1] == 12
    assert last["evaluation_failed"] == "a.bin: is damaged"
    assert "an evaluation of step 6 failed" in messages.text


def test_a_read_error_never_sets_a_checkpoint_aside(finished):
    read, faults = Checkpoints._read, []

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        return read(*arguments)

    with mock.patch.object(Checkpoints, "_read", faulty):
        faults[:] = [OSError(errno.EIO, "Input/output error")] * 2
        with pytest.raises(RunError, match=r"12 could not be read.*run the same command again"):
            train(finished)
        faults[:] = [Exception("of a kind never seen before")]
        assert train(finished)["step"] == 12
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["12", "4", "8"]


def test_a_run_whose_checkpoints_are_gone_says_so_and_keeps_its_history(finished, messages):
    before = {name: (finished / name).read_text() for name in ("metrics.jsonl", "config.yaml")}
    shutil.rmtree(finished / "checkpoints")
    train(finished, "train.steps=1")

    [kept] = finished.glob("checkpoints/restarted-*")
    assert {name: (kept / name).read_text() for name in before} == before
    assert (
        "had reached step 12, but has no checkpoint" in messages.text and str(kept) in messages.text
    )


def test_a_checkpoint_copied_under_another_number_is_not_taken_for_that_step(finished):
    copy = shutil.copytree(finished / "checkpoints/4", finished / "checkpoints/14")
    with pytest.raises(UserError, match="has no step 14"):
        jaxpt.load(finished, step=14)
    train(finished, "train.steps=13")
    with pytest.raises(UserError, match=r"14 holds step 4.*such as copy-of-4"):
        train(finished, "train.steps=14")

    copy.rename(copy.with_name("copy-of-4"))
    train(finished, "train.steps=14")
    assert [line["step"] for line in metrics(finished)] == list(range(1, 15))
    assert copy.with_name("copy-of-4").exists()


def test_a_users_own_lines_in_the_metrics_stay(finished):
    own = ['{"note": "é"}', "[1]", "# lr lowered", '{"step": 99, "mmlu": NaN}', '{"step": "end"}']
    own += ['{"step": 11, "mmlu": 0.3}', "with no newline"]
    path = finished / "metrics.jsonl"
    path.write_text(path.read_text() + "\r\n".join(own))
    assert "note" not in train(finished)

    shutil.rmtree(finished / "checkpoints/12")
    train(finished)
    lines = path.read_text().splitlines()
    assert lines[8:-4] == own and len(lines) == 12 + len(own)
