"""`jaxpt fit` and what takes its laws, on the folders of sweeps whose losses follow a known law."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxpt import UserError, load_config
from jaxpt.job.sweep import Sweep
from jaxpt.runs.folder import COMMIT_FILE, RunDir
from jaxpt.system.files import locate
from tests import commands
from tests.report.test_report import Page
from tests.sizing.test_laws import best_mixture, best_size, chinchilla, on_three_texts

SOURCES = "data.sources={a: a.txt, b: b.txt, c: c.txt}"
SIZES, RATIOS = (1e7, 3e7, 1e8), (5, 15, 45)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(config, scores, tokenizer="ours"):
    """Leave what training would. `scores` takes the config, its parameters and its tokens."""
    steps, batch = config.train.steps, config.train.batch_size * config.data.seq_len
    steps = steps or -(-config.train.tokens // batch)
    parameters, tokens = 12 * config.model.layers * config.model.width**2, steps * batch
    run, keys = RunDir(locate(config.run_dir)), config.model_dump(mode="json")
    keys["train"] |= {"steps": steps, "tokens": None}
    (run.checkpoints / str(steps)).mkdir(parents=True)
    (run.checkpoints / str(steps) / COMMIT_FILE).touch()
    sources = {name: {"fingerprint": name, "tokens": 10**10} for name in config.data.sources}
    run.write(keys, {"given": config.given, "tokenizer": tokenizer, "sources": sources})
    line = {"step": steps, "loss": 1, "tokens": tokens, "flops": 6.0 * parameters * tokens}
    run.metrics_file.write_text(json.dumps(line | scores(config, parameters, tokens)) + "\n")


def swept(scores, *overrides, tokenizer="ours", **flags):
    configs = Sweep(["run_dir=runs", *overrides], **flags).configs(
        lambda keys: load_config("speedrun", keys)
    )
    for config in configs.values():
        finish(config, scores, tokenizer)
    return [Path(config.run_dir) for config in configs.values()]


def held_out(loss, basis="one text", bytes_per_token=3):
    bits = loss / np.log(2) / bytes_per_token
    return {"eval_loss": loss, "eval_bits_per_byte": bits, "scored_on": {"eval_loss": basis}}


def by_size(config, parameters, tokens):
    return held_out(chinchilla(parameters, tokens))


def a_ladder(scores=by_size, *overrides, **flags):
    return swept(scores, *overrides, **{"sizes": SIZES, "tokens_per_parameter": RATIOS} | flags)


def by_mixture(key):
    def scores(config, *_):
        weights = np.array([source.weight for source in config.data.sources.values()])
        losses = zip("abc", on_three_texts(weights / weights.sum()), strict=True)
        texts = {name: {"loss": loss, "bits_per_byte": loss / 2} for name, loss in losses}
        bases = {f"eval_sets.{name}": name for name in texts} | {"eval_loss": str(weights)}
        return held_out(3.0) | {key: texts, "scored_on": bases}

    return scores


def fit(*arguments):
    return json.loads(commands.invoke("fit", *arguments, "--json"))


def test_a_ladder_predicts_the_loss_and_the_best_size_and_says_how_far_off_that_is():
    *_, largest = a_ladder()
    last = json.loads((largest / "metrics.jsonl").read_text())

    found = fit("runs", "--at", "1e21")
    assert (found["best_parameters"], found["predicted_loss"]) == pytest.approx(
        best_size(1e21), rel=1e-3
    )
    assert found["interval"][0] < found["predicted_loss"] < found["interval"][1]
    assert found["extrapolation"]["flops"] == pytest.approx(1e21 / last["flops"])
    assert found["extrapolation"]["tokens"] == pytest.approx(found["tokens"] / last["tokens"])
    assert "would read a source 9 times" in " ".join(found["notes"])
    given = fit("runs", "--at", "6e19", "--parameters", "50M")
    assert given["predicted_loss"] == pytest.approx(chinchilla(5e7, 2e11), rel=1e-4)
    assert given["extrapolation"]["parameters"] == 1
    assert fit("runs")["flops"] == pytest.approx(10 * last["flops"], rel=0.05)

    code = "import sys; from jaxpt.cli import app; app(standalone_mode=False); print(*sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", code, "fit", "runs"], text=True)
    assert re.search(r" (9\.\d+|10|10\.\d)× FLOPs", said)
    assert "scipy" in said.split() and {"jax", "matplotlib"}.isdisjoint(said.split())


def test_variants_are_fitted_apart_and_the_winner_depends_on_the_budget(tmp_path):
    def scores(config, parameters, tokens):
        is_new = not config.model.gated  # Better when it is small, and worse in the end.
        return held_out(chinchilla(parameters * (1 + is_new), tokens) + 0.1 * is_new)

    a_ladder(scores, over=["model.gated=true,false"])
    small, large = fit("runs", "--at", "1e17"), fit("runs", "--at", "1e23")
    assert (small["name"], large["name"]) == ("model.gated=false", "model.gated=true")
    assert [len(each["runs"]) for each in large["variants"]] == [9, 9]
    assert large["predicted_loss"] == pytest.approx(best_size(1e23)[1], rel=1e-3)
    assert re.match(r"model.gated=true leads by 0\.0\d+ ± .* the lead holds", large["notes"][0])


def test_a_rate_that_follows_the_size_is_no_variant_but_one_that_is_swept_is():
    for size, rate in zip(SIZES, (0.03, 0.02, 0.01), strict=True):
        a_ladder(by_size, f"optimizer.lr={rate}", f"log.every={size:.0f}", sizes=[size])
    found = fit("runs")
    assert found["name"] == "" and "size or budget: optimizer.lr." in " ".join(found["notes"])

    a_ladder(by_size, "run_dir=runs/more", sizes=SIZES[:1], over=["optimizer.lr=0.5"])
    with pytest.raises(UserError, match=r"With optimizer.lr=0.03; optimizer.lr=0.5: .* 3 sizes"):
        fit("runs")


def test_a_run_counts_once_and_only_if_it_has_finished():
    first, second, *_ = a_ladder()
    next(first.glob("checkpoints/*/*")).unlink()
    found = fit("runs", second)
    assert len(found["runs"]) == 8 and found["notes"][-1].endswith(f"last step: {first.name}.")
    with pytest.raises(UserError, match="Let them finish first"):
        fit(first)
    with pytest.raises(UserError, match=r"one size, budget and mixture.* --sizes"):
        fit(second)


def test_runs_on_other_text_are_refused_and_other_tokenizers_compare_in_bits():
    def in_longer_tokens(config, parameters, tokens):
        return held_out(1.5 * chinchilla(parameters, tokens), bytes_per_token=5)

    a_ladder(by_size, "run_dir=small")
    a_ladder(in_longer_tokens, "run_dir=large", "tokenizer.vocab_size=4096", tokenizer="theirs")
    found = fit("small", "large", "--at", "1e20")
    assert found["score"] == "held-out bits per byte" and found["name"].endswith("=4096")
    assert found["predicted_loss"] == pytest.approx(best_size(1e20)[1] * 0.3 / np.log(2), rel=1e-3)

    finish(load_config("speedrun", ["run_dir=odd"]), lambda *_: held_out(3.0, "another text"))
    with pytest.raises(UserError, match=r"odd was not scored on the same text .* eval\.sets"):
        fit("small", "odd")
    finish(load_config("speedrun", ["run_dir=blind"]), lambda *_: {})
    with pytest.raises(UserError, match="blind has no held-out loss"):
        fit("small", "blind")


@pytest.mark.parametrize("flags", ["--at 0", "--at nan", "--at 1,2", "--parameters=-5", "--at x"])
def test_a_budget_that_is_no_amount_is_refused(flags):
    with pytest.raises(UserError, match=r"^--(at|parameters) .*: give"):
        fit("runs", *flags.split())


@pytest.mark.parametrize(
    "key", ["eval_sets", pytest.param("eval_sources", marks=pytest.mark.release)]
)
def test_mixtures_give_the_best_weights_and_the_trade_off(key):
    swept(by_mixture(key), SOURCES, mixtures=9)

    found, best = fit("runs"), best_mixture()
    assert list(found["best_weights"].values()) == pytest.approx(best, abs=0.01)
    assert found["predicted_loss"] == pytest.approx(on_three_texts(best).mean(), rel=1e-4)
    gain = on_three_texts(np.full(3, 1 / 3)).mean() - found["predicted_loss"]
    assert found["gain_over_equal"] == pytest.approx(gain, abs=1e-4)
    assert found["trade_off"]["best tried"]["extrapolation"] == 0 < found["extrapolation"]

    for_one = fit("runs", "--set", "a")
    assert for_one["best_weights"] == pytest.approx(
        found["trade_off"]["best for a"]["weights"], abs=1e-3
    )
    assert for_one["best_weights"]["a"] > 0.75 and "edge of those tried" in str(for_one["notes"])

    assert for_one["best_weights_interval"]["a"][1] == 1

    *_, command = commands.invoke("fit", "runs").splitlines()
    proposed = load_config("speedrun", [SOURCES, *shlex.split(command.partition("CONFIG")[2])])
    assert proposed.data.sources["a"].weight == pytest.approx(best[0], abs=0.01)
    with pytest.raises(UserError, match=r"--set d: .* They share: a, b, c"):
        fit("runs", "--set", "d")
    with pytest.raises(UserError, match="these are mixtures at one"):
        fit("runs", "--at", "1e20")


def report(monkeypatch, *runs):
    monkeypatch.setattr("jaxpt.report.chart", lambda *_, **__: "<svg></svg>")
    monkeypatch.setattr("jaxpt.report._differences", lambda _: {})
    commands.invoke("report", *runs, "--out", "report.html")
    return Path("report.html").read_text()


def test_the_report_draws_each_variants_band_and_shows_no_local_path(tmp_path, monkeypatch):
    runs = a_ladder(by_size, over=[f"data.sources={tmp_path}/<b>.txt,{tmp_path}/c.txt"])

    html = report(monkeypatch, tmp_path / "runs")
    assert html.count('id="FillBetweenPolyCollection') + html.count('id="PolyCollection') == 4
    assert {"1e17", "1e19"} <= set(Page(html).after("Final held-out loss by FLOPs", 12))
    assert f"{fit('runs')['predicted_loss']:.3f} (" in html
    assert "&lt;b&gt;.txt" in html and "<b>" not in html and str(tmp_path) not in html

    html = report(monkeypatch, *runs[:4])
    assert "Final held-out loss by FLOPs" in html and "needs models of 3 sizes" in html


@pytest.mark.release
def test_a_plan_sizes_its_model_by_a_ladders_law_and_keeps_its_vocabulary():
    def plan(out, *flags):
        declared = ["gs://bucket/web", "--corpus-tokens=100T", "--target=h100-8", "--hours=1"]
        return json.loads(commands.invoke("plan", *declared, *flags, f"--out={out}", "--json"))

    a_ladder()
    Path("law.json").write_text(json.dumps(fit("runs")), encoding="utf-8-sig")
    found = plan("a.yaml", "--law=runs")

    flops = 0.4 * 8 * 989e12 * 3600
    assert flops / 6 / found["total_tokens"] == pytest.approx(best_size(flops)[0], rel=0.3)
    assert found["total_tokens"] > 1.3 * plan("published.yaml")["total_tokens"]
    assert found["config"]["tokenizer"] == {"vocab_size": 1024}
    assert "by the law of runs. Extrapolated" in " ".join(Path("a.yaml").read_text().split("\n# "))
    assert plan("b.yaml", "--law=law.json")["config"]["model"] == found["config"]["model"]
    Path("law.json").write_text('{"kind": "mixtures"}')
    with pytest.raises(UserError, match="has no law of sizes"):
        plan("c.yaml", "--law=law.json")


def test_a_ladder_whose_flops_do_not_give_its_sizes_is_refused():
    a_ladder(by_size, "train.sampled_softmax.size=128")
    with pytest.raises(UserError, match=r"Under train\.sampled_softmax, FLOPs do not give"):
        fit("runs")
