"""A run that is refused or warned says what to do, and doing that works."""

import math
import re
import shlex
import shutil

import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.config.resume import rewrites
from jaxpt.errors import RunError
from jaxpt.job.origin import last_step_before, origin_of
from jaxpt.job.wiring import scheduled_rate
from jaxpt.system.files import locate
from jaxpt.tokenizer import train_tokenizer
from tests import commands, toy
from tests.config.runs import advice
from tests.job.test_plan import planned
from tests.toy import assert_identical, metrics, steps_in, train


def refusal(*command):
    with pytest.raises(UserError) as raised:
        planned(*command)
    return str(raised.value)


def rates_of_branch(run, step, *overrides):
    """From the step that it leaves its parent at to its own last."""
    keys = [f"run_dir={run}-b", f"branch_from={run}/checkpoints/{step}", *overrides]
    config = jaxpt.load_config(run, keys)
    point, later = (
        origin_of(config, last_step_before(config)).branch_point,
        range(step + 1, config.train.steps + 1),
    )
    return [metrics(run)[step - 1]["lr"], *(scheduled_rate(config, n, point) for n in later)]


def test_a_cool_down_decays_from_where_its_parent_was_and_keeps_its_rates(finished, tmp_path):
    run, keys = tmp_path / "cooled", ["train.steps=16", "schedule.decay_steps=8"]
    train(finished, f"run_dir={run}", f"branch_from={finished}/checkpoints/8", *keys)
    at_8 = 1e-2 * (1 + math.cos(math.pi * 6 / 10)) / 2
    expected = [at_8 * (1 + math.cos(math.pi * n / 8)) / 2 for n in range(9)]
    assert [line["lr"] for line in metrics(run)[7:]] == pytest.approx(expected)

    assert rates_of_branch(run, 12) == pytest.approx(expected[4:])
    assert rates_of_branch(run, 12, "optimizer.lr=1e-3")[1] == pytest.approx(expected[5] / 10)
    resumed = shutil.copytree(run, tmp_path / "resumed")
    for gone in (finished, resumed / "checkpoints/16"):
        shutil.rmtree(gone)
    train(resumed)
    assert_identical(resumed, run)


@pytest.mark.parametrize(
    ("step", "keys", "peak", "length"),
    [
        (8, ["optimizer.lr=0.1"], 0.1, 10),
        (8, ["schedule.warmup_steps=12"], None, 4),
        (12, ["train.steps=112"], 1e-2, 10),
    ],
    ids=["a higher peak", "a later warm-up", "nothing left to decay from"],
)
def test_a_branchs_rate_rises_by_a_warm_up(finished, step, keys, peak, length):
    rates = rates_of_branch(finished, step, "schedule.decay=constant", "train.steps=108", *keys)
    if peak:
        rise = (peak - rates[0]) / length
        assert rates[: length + 1] == pytest.approx(
            [rates[0] + n * rise for n in range(length + 1)]
        )
    assert rates[:length] == sorted(rates[:length]) and rates[1] < 0.6 * rates[length]
    assert rates[length:] == pytest.approx([peak or 1e-2] * len(rates[length:]))


def test_a_branch_needs_a_folder_of_its_own_and_a_started_run_keeps_its_origin(finished, tmp_path):
    asked = [f"branch_from={finished}/checkpoints/4", "train.steps=5"]
    assert "branch_from: was None, is now " in refusal(finished, *asked)
    branch = tmp_path / "branch"
    train(finished, *asked, f"run_dir={branch}")

    for other in ("nowhere", f"{finished}/checkpoints/8"):
        assert "branch_from: was" in refusal(branch, f"branch_from={other}")
    train(branch, "branch_from=null")
    assert jaxpt.load_config(branch).branch_from == f"{finished}/checkpoints/4"
    moved = finished.rename(tmp_path / "moved")
    assert planned(branch, f"branch_from={moved}/checkpoints/4").origin.step == 5


@pytest.mark.parametrize("from_step", commands.in_ci([0, 4], 4))
def test_a_finite_but_hopeless_loss_stops_the_run_and_its_advice_leads_on(
    config, finished, tmp_path, from_step
):
    keys = ["optimizer.lr=300", "train.steps=40", "checkpoint.every=1", "checkpoint.keep=1"]
    if from_step:
        keys += [f"branch_from={finished}/checkpoints/{from_step}", "schedule.warmup_steps=6"]
    with pytest.raises(RunError, match="10 steps in a row did no better than") as raised:
        train(config, *keys)
    assert steps_in(tmp_path / "run")[0] == from_step + 1

    command = shlex.split(re.search(r"jaxpt train (.*)", str(raised.value))[1])
    assert train(*command, "checkpoint.every=99")["loss"] < math.log(300) - 1


def test_a_run_that_diverges_late_is_taken_up_from_its_last_good_step_checkpoint(finished):
    toy.force_rate(finished, 300)
    with pytest.raises(RunError, match="To go on from step 12 ") as raised:
        train(finished, "train.steps=40", "checkpoint.keep=1")
    command = shlex.split(re.search(r"jaxpt train (.*)", str(raised.value))[1])
    assert train(*command, "checkpoint.every=99")["loss"] < metrics(finished)[11]["loss"]


def test_a_started_run_never_looks_for_its_tokenizer_again(config, finished, tmp_path):
    train(config, f"tokenizer.path={finished}", "train.steps=1")
    train_tokenizer(toy.documents(seed=1), 300).save(locate(finished / "tokenizer"))
    assert planned(tmp_path / "run").origin.step == 1


def test_a_config_made_in_python_is_checked(config, tmp_path):
    loaded = jaxpt.load_config(config)
    lion = loaded.optimizer.model_copy(update={"name": "lion"})
    with pytest.raises(UserError, match=r"optimizer\.name"):
        jaxpt.train(loaded.model_copy(update={"optimizer": lion}))
    assert not (tmp_path / "run").exists()


def test_the_advice_of_a_warning_ends_it(config, messages):
    toy.write_corpus(config.with_name("corpus.jsonl"), [text[:20] for text in toy.documents(200)])
    planned(config, change := "eval.holdout=0.001")
    assert "held-out loss says little" in messages.text
    [fix] = advice(messages.text)
    messages.clear()
    planned(config, change, *fix)
    assert not [record for record in messages.records if record.levelname == "WARNING"]


def test_very_many_epochs_are_a_warning(config, messages):
    epochs = planned(config, "train.steps=100000").summary["sources"]["main"]["epochs"]
    assert f"data.sources.main is read {epochs:,.0f} times over" in messages.text


def test_epochs_of_unequal_sources_need_weights_and_the_advised_ones_read_each_once(config):
    other = toy.write_corpus(config.with_name("other.jsonl"), toy.documents(160, seed=1))
    keys = [f"data.sources.other={other}", "train.epochs=1"]
    by_size, equal = advice(refusal(config, *keys))

    sources = planned(config, *keys, *by_size).summary["sources"].values()
    assert [each["epochs"] for each in sources] == pytest.approx([1, 1], abs=0.02)
    sources = planned(config, *keys, *equal).summary["sources"].values()
    assert len({each["tokens_read"] for each in sources}) == 1


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_an_epoch_is_the_text_once_and_counts_no_source_that_the_run_never_reaches(config, family):
    other = toy.write_corpus(config.with_name("other.jsonl"), toy.documents(seed=1))
    keys = [f"data.sources.other={{path: {other}, weight: 0}}", f"model.family={family}"]
    stage = "data.stages=[{start_step: 5000, weights: {other: 1}}]"
    found = planned(config, *keys, "model.kv_heads=4", stage, "train.epochs=3").summary
    one_step = found["sources"]["main"]["epochs"] / found["steps"]
    assert 3 - one_step < found["sources"]["main"]["epochs"] <= 3


def test_a_run_that_is_extended_warms_up_again_and_its_branches_know_its_past(finished, tmp_path):
    train(finished, "train.steps=32", "log.every=5", "checkpoint.keep=9")
    rates = {line["step"]: line.get("lr") for line in metrics(finished)}
    longer = [1e-2 * (1 + math.cos(math.pi * (step - 2) / 30)) / 2 for step in range(33)]
    stored = last_step_before(config := jaxpt.load_config(finished))
    for step in (12, 16):  # As a later start has them, from either checkpoint.
        point = origin_of(config, stored._replace(step=step)).branch_point
        found = [scheduled_rate(config, n, point) for n in (13, 14, 15)]
        assert found == pytest.approx([longer[13] / 2, longer[14], rates[15]])

    (finished / "metrics.jsonl").write_text("")
    keys = [f"run_dir={tmp_path}/b", f"branch_from={finished}/checkpoints/8"]
    config = jaxpt.load_config(finished, keys)
    point = origin_of(config, last_step_before(config)).branch_point
    assert scheduled_rate(config, 9, point) == pytest.approx(rates[8] * longer[9] / longer[8])


def test_groups_in_another_order_are_a_change(config):
    groups = ['"*": {lr_scale: 1}', '"blocks.*": {lr_scale: 0}']
    old, new = (
        jaxpt.load_config(config, [f"optimizer.groups={{{', '.join(order)}}}"])
        for order in (groups, groups[::-1])
    )
    [change] = rewrites(old, new, 4, branching=False)
    assert change.startswith("optimizer.groups: was {'*'")


def test_a_new_source_is_refused_as_a_change_also_when_the_budget_is_in_epochs(config, finished):
    other = toy.write_corpus(config.with_name("other.jsonl"), toy.documents(seed=1))
    message = refusal(finished, f"data.sources.other={other}", "train.epochs=9")
    assert "data.sources (weights): was {'main': 1.0}" in message


def test_patience_is_refused_if_no_source_has_text_to_hold_out(config):
    train(config, "eval.holdout=0", "train.steps=1")
    keys = [f"init_from={config.with_name('run')}", f"run_dir={config.with_name('next')}"]
    assert "no source has unseen text" in refusal(config, *keys, "train.patience=1")


def test_a_run_that_is_moved_names_its_new_folder_at_the_end(config, tmp_path, monkeypatch):
    def move(step, *_):
        if step == 1:
            (tmp_path / "run").rename(tmp_path / "moved")

    monkeypatch.setattr("jaxpt.api.train", lambda config: jaxpt.train(config, [move]))
    with toy.on_devices(1):
        said = commands.invoke("train", config, "train.steps=2", "eval.holdout=0")
    assert said.endswith(f" sample {tmp_path}/moved\n")
