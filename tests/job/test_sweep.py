import json
import re
import shutil
import statistics
from unittest import mock

import pytest

from jaxpt import UserError
from jaxpt.config.layers import folder_name, grid
from jaxpt.fit import layouts
from jaxpt.training.step import TrainStep
from tests import commands, toy

OVER = ["--over", "optimizer.lr=1e-3,1e4,1e-2", "--over", "seed=0,1"]


def sweep(*arguments):
    with toy.on_devices(1):
        return commands.invoke("sweep", *arguments)


def test_a_grid_splits_at_outer_commas_and_gives_each_run_a_safe_folder_of_its_own():
    points = grid(["a=[1, 2],{b: 1, c: 2}", "d='x,y',../z, it's"])
    assert points[:3] == [("a=[1, 2]", f"d={each}") for each in ("'x,y'", "../z", "it's")]
    names = {folder_name(point) for point in points}
    assert len(names) == 6 and all(re.fullmatch(r"a=[\w.,=+-]+", name) for name in names)
    assert folder_name(["seed=0", "optimizer.lr=1e-3"]) == "optimizer.lr=1e-3,seed=0"


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("optimizer.rl=1,2", r"optimizer\.rl: unknown key"),
        ("model.heads=4,5", "does not split into 5 heads"),
        ("data.seq_len=32,99999", r"With data\.seq_len=99999: .*one sequence needs"),
        ("seed=0,,1", "write KEY=A,B"),
        ("seed=0,0", "each of its values once"),
    ],
)
def test_a_mistake_in_any_run_stops_the_sweep_before_the_first(config, tmp_path, axis, message):
    with pytest.raises(UserError, match=message):
        sweep(config, "--over", axis)
    assert not (tmp_path / "run").exists()


def test_a_sweep_compiles_once_outlives_divergence_continues_and_ranks(config, finished, tmp_path):
    keys, run = [config, "spikes.max_in_a_row=2"], tmp_path / "run"
    layouts._shared.cache_clear()
    with mock.patch.object(
        TrainStep, "traced", autospec=True, side_effect=TrainStep.traced
    ) as seen:
        runs = json.loads(sweep(*keys, *OVER, "--json"))["runs"]
    assert seen.call_count == 1
    assert [each["state"] for each in runs] == ["finished"] * 2 + ["failed"] * 2 + ["finished"] * 2
    assert runs[4]["overrides"] == ["optimizer.lr=1e-2", "seed=0"]

    shutil.rmtree(run / "optimizer.lr=1e-2,seed=0/checkpoints/12")
    _, best, second, last, note = sweep(*keys, *OVER).splitlines()
    toy.assert_identical(run / "optimizer.lr=1e-2,seed=0", finished)
    assert (run / "optimizer.lr=1e4,seed=0/log.txt").read_text().count("start at step") == 1
    losses = [each["eval_loss"] for each in runs[4:]]
    spread = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
    assert best.startswith("1e-2 ") and spread in best and best.endswith("2 finished")
    assert second.startswith("1e-3 ") and last.startswith("1e4 ") and last.endswith("2 failed")

    assert note.startswith("Ranked by bits per byte. The first row leads by")

    commands.invoke("report", *run.iterdir(), "--axis", "flops", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert spread in page and "By FLOPs" in page


def test_finished_runs_are_scored_again_on_a_new_set_before_they_are_ranked(config, tmp_path):
    def runs(text, over):
        keys = ["train.steps=2", f"eval.sets={tmp_path}/set.txt", "--over", over, "--json"]
        (tmp_path / "set.txt").write_text(text)
        return json.loads(sweep(config, *keys))["runs"]

    (before,) = runs("zzz xxx", "watchdog.step_minutes=20")
    again, fresh = runs("arma virum", "watchdog.step_minutes=20,30")
    assert before["eval_sets"] != again["eval_sets"] == fresh["eval_sets"]
    assert before["scored_on"] != again["scored_on"] == fresh["scored_on"]
    toy.assert_identical(*sorted((tmp_path / "run").iterdir()))


def test_a_sweep_over_corpora_is_ranked_only_by_a_common_set(config, tmp_path):
    junk = toy.write_corpus(tmp_path / "junk.jsonl", ["la " * 50] * 40)
    (tmp_path / "set.txt").write_text(" ".join(toy.WORDS))
    over = ["train.steps=4", "--over", f"data.sources={junk},{tmp_path}/corpus.jsonl"]
    toy.train(config, "train.steps=1", f"run_dir={tmp_path}/first")
    over.insert(0, f"tokenizer.path={tmp_path}/first")
    _, first, second, *notes = sweep(config, *over).splitlines()
    assert "(a)" in first and "(b)" in second and "ranked only within a letter" in notes[-1]
    assert "do not all compare" in commands.invoke("status", tmp_path / "run")

    _, first, _, *notes = sweep(config, f"eval.sets={tmp_path}/set.txt", *over).splitlines()
    assert "corpus.jsonl" in first and "Ranked by sets' bits per byte" in notes[-1]
