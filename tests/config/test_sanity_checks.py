from pathlib import Path

import pytest

from jaxpt import load_config
from jaxpt.config.errors import cut_short
from jaxpt.config.layers import recipes
from tests.config.runs import refusal, resolved, start


@pytest.mark.parametrize(
    ("setting", "variable"),
    [
        ("run_dir: $HOME/r", "$HOME"),
        ("run_dir: lr-${optimizer.lr}", "${optimizer.lr}"),
        ("init_from: $SCRATCH/a", "$SCRATCH"),
        ("branch_from: $(pwd)/a/checkpoints/4", "$(pwd)"),
        ("tokenizer: $DATA/t.model", "$DATA"),
        ("data: {sources: $DATA/*.txt}", "$DATA"),
        ("data: {cache_dir: $TMPDIR}", "$TMPDIR"),
    ],
)
def test_a_variable_in_a_path_is_refused(setting, variable):
    Path("my.yaml").write_text(f"extends: tiny\n{setting}")
    message = refusal("my.yaml")
    assert message.startswith("my.yaml:2: ") and f"does not expand {variable}." in message


def test_a_folder_that_really_has_a_dollar_in_its_name_is_used():
    Path("$HOME").mkdir()
    Path("my.yaml").write_text("extends: tiny\nrun_dir: $HOME/r\ndata: {cache_dir: 5$}")
    begun = start("my.yaml")
    assert load_config("my.yaml") == load_config("$HOME/r") == begun
    assert begun.run_dir == "$HOME/r"


def test_a_shortened_recipe_leaves_its_warm_up_unless_it_has_begun_with_the_long_one():
    keys = ["gpt2-124m", "train.steps=200"]
    begun = start(*keys)
    assert begun.schedule.warmup(200) == 20 and resolved(*keys).config == begun
    for _ in range(2):  # The second start finds the longer run.
        assert start(*keys, "train.steps=1000").schedule.warmup(1000) == 100
    start("gpt2-124m", "run_dir=auto", "train.steps=1000", "schedule.warmup_steps=auto")
    assert "was auto, is now 700" in refusal("gpt2-124m", "run_dir=auto", "train.steps=200")

    keys.append("run_dir=older")
    start(*keys, change=lambda keys: keys["schedule"].update(warmup_steps=700))
    assert resolved(*keys).config.schedule.warmup(200) == 700


@pytest.mark.parametrize(("key", "value"), [("window", 8), ("rope_theta", 500)])
def test_a_key_that_every_layer_replaces_is_refused(key, value):
    resolved("tiny", f"model.{key}={value}", f"model.pattern=[{{{key}: 4}}, {{}}]")
    resolved("tiny", f"model.pattern=[{{{key}: 4}}]")
    message = refusal("tiny", f"model.{key}={value}", f"model.pattern=[{{{key}: 4}}]")
    assert f"model.{key}: no layer would use it" in message


@pytest.mark.parametrize(("layers", "balance"), [(4, 0.2), (48, 0.48)])
def test_the_default_balance_keeps_up_with_depth_and_a_started_run_keeps_its_own(layers, balance):
    keys = ["tiny", "model.experts={count: 4, active: 2}", f"model.layers={layers}"]
    begun = start(*keys, change=lambda keys: keys["model"]["experts"].update(balance=0.01))
    assert begun.model.experts.balance == balance
    branch = [*keys, "run_dir=b", "branch_from=runs/tiny/checkpoints/4"]
    for command in (keys, ["runs/tiny"], keys, branch, branch):  # Each start rewrites the record.
        assert start(*command).model.experts.balance == 0.01
    assert "balance: was 0.01, is now 0.3" in refusal(*keys, "model.experts.balance=0.3")


def warnings_of(*command):
    return "\n".join(cut_short(resolved(*command).config))


def test_a_recipe_that_is_only_tried_out_keeps_its_warm_up_with_a_warning():
    warning = warnings_of("gpt2-124m", "train.steps=7")
    assert "(700) is above train.steps (7), so the rate rises only to 6e-06" in warning
    assert not warnings_of("gpt2-124m", "train.steps=7", "schedule.warmup_steps=auto")
    assert not any(warnings_of(name) for name in recipes() if load_config(name).train.steps)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("schedule.decay_steps=350", "the decay takes 324 steps"),
        ("data.stages=[{start_step: 361, weights: {main: 1}}]", "data.stages names step 361"),
        ("train.skip_steps=[5, 500]", "train.skip_steps names step 500"),
        ("log.profile_steps=[400, 401]", "log.profile_steps names step 400"),
    ],
)
def test_what_the_run_is_too_short_for_is_named(override, expected):
    assert expected in warnings_of("tiny", override)


def test_a_decay_within_the_warm_up_is_refused_unless_the_run_has_begun():
    assert "Use a step after 36" in refusal("tiny", "schedule.decay_end=20")
    assert resolved("tiny", "schedule.decay_end=37").config.schedule.decay_end == 37

    start("tiny", change=lambda keys: keys["schedule"].update(decay_end=20))
    assert resolved("runs/tiny").config == resolved("tiny", "schedule.decay_end=20").config
