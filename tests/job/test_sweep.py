import json
import re
import shutil
import statistics
import subprocess
import sys
from unittest import mock

import pytest

from jaxpt import UserError, load_config
from jaxpt.fit import layouts
from jaxpt.job.sweep import Sweep, folder_name, grid
from jaxpt.model.network import Network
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


def test_what_holds_for_every_run_is_said_once_before_the_first(config, messages):
    stopped = mock.patch("jaxpt.job.train.train", side_effect=UserError("run 1"))
    with stopped, pytest.raises(UserError, match="run 1"):
        sweep(config, "model.activation=relu", "--over", "seed=0,1,2")
    assert messages.text.count("cannot be exported as gguf") == 1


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


def configs_of(recipe, *overrides, **flags):
    return Sweep(overrides, **flags).configs(lambda keys: load_config(recipe, keys))


@pytest.mark.parametrize(
    "keys",
    [
        [],
        ["model.kv_heads=2", "model.head_size=64"],
        *(
            pytest.param(keys, marks=pytest.mark.release)
            for keys in (
                ["model.experts={count: 8, active: 2, mlp_width: 128, dense_layers: 1}"],
                ["model.family=qwen3_5"],
                ["model.mixer=latent_attention", "model.family=llama"],
            )
        ),
    ],
)
def test_a_ladder_has_about_the_sizes_and_budgets_that_were_asked_for(keys):
    configs = configs_of("speedrun", *keys, sizes=[2e6, 1e8], tokens_per_parameter=[10, 30])
    asked = [(size, ratio) for size in (2e6, 1e8) for ratio in (10, 30)]
    for config, (size, ratio) in zip(configs.values(), asked, strict=True):
        flops = Network(config.whole_model, 1024).flops_per_token(128, 128)
        assert flops / 6 == pytest.approx(size, rel=0.35)
        assert config.train.tokens == pytest.approx(ratio * size, rel=0.35)
    alone = configs_of("speedrun", *keys, sizes=[1e8], tokens_per_parameter=[30])
    assert alone.items() <= configs.items()


def test_sampled_mixtures_start_from_the_configs_own_and_more_of_them_keep_the_first():
    sources = "data.sources={a: {path: a, weight: 2}, b: b, c: c, off: {path: d, weight: 0}}"
    few, many = (list(configs_of("tiny", sources, mixtures=n).values()) for n in (6, 40))
    weights = [[source.weight for source in each.data.sources.values()] for each in many]

    assert many[:6] == few and len({each.run_dir for each in many}) == 40
    assert weights[0] == [0.5, 0.25, 0.25, 0]
    assert [each.index(max(each)) for each in weights[1:4]] == [0, 1, 2]
    assert all(abs(sum(each) - 1) < 0.002 and min(each[:3]) > 0.02 > each[3] for each in weights)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Say what to vary"),
        ("--sizes 1M,big", "give numbers above 0"),
        ("--sizes 1M,1.01M", "both come to"),
        ("--sizes 10", "the nearest model has"),
        ("--sizes 1M train.steps=5", "train.steps: --sizes sets this"),
        ("--sizes 1M --over model.width=32,64", "model.width: --sizes sets this"),
        ("--sizes 1M schedule.warmup_steps=50", "Give a share of the run"),
        ("--tokens-per-parameter 5 --over seed=0", "applies to --sizes"),
        ("--mixtures 8", "two or more sources"),
    ],
)
def test_a_ladder_or_mixtures_that_cannot_be_made_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        sweep("speedrun", *flags.split())


SHORT_OF_MAPPINGS = """
import mmap, sys
from pathlib import Path
import jaxpt

def train(width):
    keys = [f"model.width={width}", f"run_dir={sys.argv[1]}-{width}", "train.steps=1"]
    jaxpt.train(jaxpt.load_config(sys.argv[1], keys))

train(16)
most = min(65_530, int(Path("/proc/sys/vm/max_map_count").read_text()))
taken = [mmap.mmap(-1, 1) for _ in range(most - len(open("/proc/self/maps").readlines()) - 1200)]
for width in (24, 32, 40, 48):
    train(width)
"""


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_one_process_trains_more_models_than_it_can_keep_the_programs_of(config):
    done = subprocess.run([sys.executable, "-c", SHORT_OF_MAPPINGS, config], capture_output=True)
    assert done.returncode == 0, done.stderr[-1000:]
