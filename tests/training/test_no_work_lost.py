"""Nothing optional stands between a step and its save, and nothing of the user's is removed."""

import errno
import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.corpus import shards
from jaxpt.data.pipeline import Batches
from jaxpt.errors import Interrupted, RunError, TransientError
from jaxpt.runs.checkpoints import Checkpoints, Saver
from jaxpt.runs.folder import RunDir
from jaxpt.runs.metrics import MetricsFile, replace_line
from jaxpt.training.progress import SkipReason
from jaxpt.training.step import TrainStep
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


def test_a_signal_during_the_last_save_waits_for_it(config, tmp_path, monkeypatch):
    close, fatal = Saver.close, []

    def signalled(saver):
        os.kill(os.getpid(), signal.SIGTERM)
        close(saver)

    monkeypatch.setattr(Saver, "close", signalled)
    earlier = signal.signal(signal.SIGTERM, lambda *_: fatal.append(True))
    try:
        train(config, "train.steps=2")
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert not fatal and steps_in(tmp_path / "run") == [2]


def test_tokens_that_go_under_a_run_cost_no_step(config, tmp_path):
    def delete(step, metrics, model):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        shards._checked.cache_clear()  # So small a corpus is all in memory.

    keys = [f"data.cache_dir={tmp_path}/cache", "checkpoint.every=999", "train.steps=999"]
    keys += ["eval.holdout=0"]
    with pytest.raises(TransientError, match="is gone"):
        train(config, *keys, callbacks=[delete])
    assert steps_in(tmp_path / "run") == [len(metrics(tmp_path / "run"))]
    reached = len(metrics(tmp_path / "run"))
    assert train(config, *keys, f"train.steps={reached + 1}")["step"] == reached + 1


def test_a_callbacks_error_costs_no_step_and_its_line_is_written_on_resuming(
    config, finished, tmp_path
):
    with pytest.raises(ZeroDivisionError):
        train(config, callbacks=[lambda step, *_: 1 / (step - 7)])
    assert (steps_in(tmp_path / "run")[-1], len(metrics(tmp_path / "run"))) == (7, 6)
    train(config)
    assert_identical(tmp_path / "run", finished)


def test_a_moved_run_goes_on_in_its_own_folder_and_leaves_its_successor_alone(
    config, finished, tmp_path
):
    run, moved = tmp_path / "run", tmp_path / "moved"

    def contents(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in files}

    def move(step, metrics, model):
        if step == 2:
            run.rename(moved)
            shutil.copytree(finished, run)

    train(config, "checkpoint.keep=1", callbacks=[move])
    assert contents(run) == contents(finished) and steps_in(moved) == [12]
    assert_identical(moved, finished)
    assert (moved / "log.txt").read_text().endswith("Finished.\n")


def test_a_run_whose_folder_is_deleted_stops_and_does_not_bring_it_back(config, tmp_path):
    with pytest.raises(RunError, match="run was deleted"):
        train(config, callbacks=[lambda *_: shutil.rmtree(tmp_path / "run")])
    assert not (tmp_path / "run").exists()


def test_a_callback_may_change_the_working_folder(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    train(
        config, "run_dir=run", "train.steps=2", callbacks=[lambda *_: os.chdir(tmp_path / "other")]
    )
    assert steps_in(tmp_path / "run") == [2] and not list((tmp_path / "other").iterdir())


@pytest.mark.parametrize("log_every", [1, 10])
def test_a_run_that_stops_at_a_streak_of_skipped_steps_saves_the_weights_that_they_left(
    config, finished, tmp_path, monkeypatch, log_every
):
    def spiking(self, state, batch, controls, *rest, step=TrainStep.__call__):
        """From step 7 on, every step is passed over as a spike is."""
        if controls.step < 7:
            return step(self, state, batch, controls, *rest)
        state, found = step(self, state, batch, controls._replace(skip=np.True_), *rest)
        streak = {"skip_reason": SkipReason.SPIKE, "skipped_in_a_row": controls.step - 6}
        return state, found | {key: np.int32(value) for key, value in streak.items()}

    run = tmp_path / "run"
    keys = ["spikes.max_in_a_row=3", "checkpoint.every=99", "eval.every=99"]
    monkeypatch.setattr(TrainStep, "__call__", spiking)
    with pytest.raises(RunError, match="3 steps in a row were skipped, up to step 9"):
        train(config, *keys, f"log.every={log_every}")
    [saved] = steps_in(run)
    assert saved == metrics(run)[-1]["step"] == max(9, log_every)

    monkeypatch.undo()
    branch = [f"run_dir={tmp_path}/six", f"branch_from={finished}/checkpoints/4"]
    train(finished, *branch, "checkpoint.keep_every=6")
    ours, theirs = jaxpt.load(run), jaxpt.load(tmp_path / "six", step=6)
    np.testing.assert_array_equal(ours.logits("arma"), theirs.logits("arma"))


def test_a_run_whose_last_metrics_were_not_stored_has_not_finished(config, finished, tmp_path):
    outage = mock.patch.object(MetricsFile, "_sync", side_effect=TransientError("an outage"))
    with outage, pytest.raises(TransientError, match="an outage"):
        train(config)
    assert {4, 8, 12} <= {*steps_in(tmp_path / "run")}, "no checkpoint waited for an upload"
    train(config)
    assert_identical(tmp_path / "run", finished)


def test_a_run_that_ended_at_guessing_does_not_finish_by_being_run_again(config):
    scores = [{"eval_loss": loss, "eval_bits_per_byte": loss} for loss in (3, 5.7)]
    for _ in range(2):  # With no rate, its training loss is that of guessing too.
        with (
            mock.patch("jaxpt.job.wiring.held_out_loss", side_effect=scores),
            pytest.raises(RunError, match="no better than guessing, though step 6"),
        ):
            train(config, "optimizer.lr=1e-9")


def test_a_start_prunes_what_earlier_ones_saved_as_they_were_stopped(finished):
    stopped = ["checkpoint.every=100", "checkpoint.keep=1", "checkpoint.keep_best=false"]

    def after_two_steps(step, metrics, model):
        if step == 14:
            raise KeyError

    with pytest.raises(KeyError):
        toy.train(finished, "train.steps=20", *stopped, callbacks=[after_two_steps])
    assert toy.steps_in(finished) == [12, 14]


@pytest.mark.parametrize(
    ("was_killed", "loss", "kept"),
    [(True, 1, [12]), (False, 1, [4, 8, 12]), (True, 99, [4, 8, 12])],
)
def test_a_run_that_was_killed_after_its_last_save_is_pruned_if_sound(
    finished, was_killed, loss, kept
):
    run = RunDir.open(finished)
    replace_line(run, jaxpt.metrics(finished)[-1] | {"loss": loss})
    if was_killed:
        run.log_file.write_text(run.log_file.read_text().splitlines(keepends=True)[0])
    toy.train(finished, "checkpoint.keep=1", "checkpoint.keep_best=false")
    assert toy.steps_in(finished) == kept


def test_an_edit_of_a_runs_config_cannot_rewrite_its_past(finished):
    path = finished / "config.yaml"
    path.write_text(path.read_text().replace("seed: 0", "seed: 99"))
    with pytest.raises(UserError, match="seed: was 0, is now 99"):
        toy.train(finished, "train.steps=13")
