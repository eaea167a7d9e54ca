from pathlib import Path

import pytest

from jaxpt import load_config
from jaxpt.config.layers import recipes
from jaxpt.config.load import validated
from tests.config.runs import refusal, start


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
    assert begun.schedule.warmup(200) == 20 and load_config(keys[0], keys[1:]) == begun

    keys.append("run_dir=older")
    start(*keys, change=lambda keys: keys["schedule"].update(warmup_steps=700))
    assert load_config(keys[0], keys[1:]).schedule.warmup(200) == 700


@pytest.mark.parametrize(("key", "value"), [("window", 8), ("rope_theta", 500)])
def test_a_key_that_every_layer_replaces_is_refused(key, value):
    load_config("tiny", [f"model.{key}={value}", f"model.pattern=[{{{key}: 4}}, {{}}]"])
    load_config("tiny", [f"model.pattern=[{{{key}: 4}}]"])
    message = refusal("tiny", f"model.{key}={value}", f"model.pattern=[{{{key}: 4}}]")
    assert f"model.{key}: no layer would use it" in message


@pytest.mark.parametrize(("layers", "balance"), [(4, 0.2), (48, 0.48)])
def test_the_default_balance_keeps_up_with_depth_and_a_started_run_keeps_its_own(layers, balance):
    keys = ["tiny", "model.experts={count: 4, active: 2}", f"model.layers={layers}"]
    begun = start(*keys, change=lambda keys: keys["model"]["experts"].update(balance=0.01))
    assert begun.model.experts.balance == balance
    for more in ([], ["run_dir=b", "branch_from=runs/tiny/checkpoints/4"]):
        assert load_config(keys[0], [*keys[1:], *more]).model.experts.balance == 0.01


def test_a_recipe_that_is_only_tried_out_loads_with_one_warning(messages):
    validated(load_config("gpt2-124m", ["train.steps=7"]))
    assert len(messages.records) == 1
    assert "(700) is above train.steps (7), so the rate rises only to 6e-06" in messages.text

    messages.clear()
    load_config("gpt2-124m", ["train.steps=7", "schedule.warmup_steps=auto"])
    for name in recipes():
        load_config(name)
    assert not messages.text


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("schedule.decay_steps=350", "the decay takes 324 steps"),
        ("data.stages=[{start_step: 361, weights: {main: 1}}]", "data.stages names step 361"),
        ("train.skip_steps=[5, 500]", "train.skip_steps names step 500"),
        ("log.profile_steps=[400, 401]", "log.profile_steps names step 400"),
    ],
)
def test_what_the_run_is_too_short_for_is_named(override, expected, messages):
    load_config("tiny", [override])
    assert expected in messages.text


def test_a_decay_within_the_warm_up_is_refused_unless_the_run_has_begun(messages):
    assert "Use a step after 36" in refusal("tiny", "schedule.decay_end=20")
    assert load_config("tiny", ["schedule.decay_end=37"]).schedule.decay_end == 37

    start("tiny", change=lambda keys: keys["schedule"].update(decay_end=20))
    assert load_config("runs/tiny") == load_config("tiny", ["schedule.decay_end=20"])
    assert load_config("runs/tiny", ["train.steps=400"]).schedule.decay_end == 20
    assert "within the 40 steps of warm-up" in messages.text
