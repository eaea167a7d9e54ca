import shutil
from pathlib import Path

import pytest

from jaxpt import UserError, load_config
from jaxpt.config.load import validated
from jaxpt.runs.folder import RunDir
from tests import write_stored
from tests.commands import ROOT
from tests.config.runs import refusal, resolved, start

SCALING = "model.rope_scaling={factor: 2, original_max_positions: 16, high_freq_factor: 2}"


def test_sizes_follow_a_new_width_from_a_run_folder_and_through_extends():
    start("tiny", "run_dir=a")
    Path("wide.yaml").write_text("extends: a\nrun_dir: b\nmodel: {width: 256, heads: 8}")
    overrides = ["run_dir=b", "model.width=256", "model.heads=8"]

    for model in (load_config("a", overrides).model, load_config("wide.yaml").model):
        assert (model.kv_heads, model.head_size, model.mlp_width) == (8, 32, 704)
        assert model.init_std == 1 / 16


def test_a_size_that_was_chosen_stays():
    start("tiny", "run_dir=a", "model.mlp_width=100")
    model = load_config("a", ["run_dir=b", "model.width=256", "model.head_size=32"]).model
    assert (model.mlp_width, model.head_size) == (100, 32)


@pytest.mark.parametrize("was", ["llama", "qwen3", "gpt2", "bert"])
@pytest.mark.parametrize("now", ["llama", "gpt2", "bert"])
def test_a_new_family_gives_what_the_recipe_would_have_given(was, now):
    start("tiny", "run_dir=a", f"model.family={was}")
    overrides = ["run_dir=b", f"model.family={now}"]
    assert load_config("a", overrides) == load_config("tiny", overrides)


def test_a_released_folder_gives_a_real_gpt2():
    stored = ROOT / "tests/stored/format-1-qwen3-muon/run"
    model = load_config(stored, ["run_dir=b", "model.family=gpt2"]).model
    assert (model.positions, model.norm, model.gated) == ("learned", "layer", False)
    assert (model.qk_norm, model.rope_theta, model.init_std) == (False, None, 0.02)


def test_a_size_that_was_chosen_stays_even_if_it_is_the_default():
    start("tiny", "run_dir=a", "model.head_size=32")
    assert load_config("a", ["run_dir=b", "model.width=256"]).model.head_size == 32


def test_the_same_command_continues_a_run_whose_sizes_followed():
    start("tiny", "run_dir=a")
    begun = start("a", "run_dir=b", "model.width=256")
    assert resolved("a", "run_dir=b", "model.width=256").config == begun


@pytest.mark.parametrize(
    ("release", "name"),
    [(1, "llama-init-from"), (1, "llama-branch"), (1, "bert-adamw"), (2, "experts-batch-stage")],
)
def test_the_command_that_started_a_released_run_resumes_it_and_branches_from_it(release, name):
    shutil.copytree(ROOT / f"tests/stored/format-{release}-{name}/run", "run")
    Path("start.yaml").write_text(write_stored.CONFIG)
    command, stored = ["start.yaml", *write_stored.RUNS[name][-1]], RunDir.open("run").config()

    assert resolved(*command).config == stored
    branch = resolved(*command, "run_dir=branch", "branch_from=run/checkpoints/4")
    assert (branch.config.model, branch.step) == (stored.model, 4)


def test_an_edit_of_a_runs_config_counts_whether_or_not_the_key_was_given():
    start("tiny", "run_dir=a")
    path = Path("a/config.yaml")
    path.write_text(path.read_text().replace("max_in_a_row: 10", "max_in_a_row: 7"))
    assert load_config("a").spikes.max_in_a_row == 7


@pytest.mark.parametrize("change", [None, lambda keys: None], ids=["today's", "released"])
def test_a_key_that_was_given_and_is_now_left_out_is_a_change(change):
    start("tiny", "model.dropout=0.1", change=change)
    assert "model.dropout: was 0.1, is now 0.0" in refusal("tiny")


@pytest.mark.parametrize(
    "keys",
    [
        ["model.experts={count: 4, active: 2}"],
        ["init_from=a", "train.steps=20"],
        ["branch_from=gs://bucket/a/checkpoints/4", "model.rope_scaling.factor=2"],
    ],
)
def test_loading_a_config_opens_neither_its_run_dir_nor_its_parent(keys, monkeypatch):
    start("tiny", "run_dir=a")
    monkeypatch.setattr("jaxpt.config.load.locate", lambda name: pytest.fail(f"{name} was opened"))
    config = validated(load_config("tiny", ["run_dir=gs://bucket/run", *keys]))
    assert config.run_dir == "gs://bucket/run"


@pytest.mark.parametrize(("parent", "expected"), [([SCALING], (8, 16, 2)), ([], (8, 128, 4))])
def test_a_rope_factor_keeps_the_origins_other_keys_and_its_context(parent, expected):
    start("tiny", "run_dir=a", *parent)
    longer = ["model.max_positions=1024", "model.rope_scaling.factor=8"]
    scaling = load_config("tiny", ["init_from=a", *longer]).model.rope_scaling
    assert (scaling.factor, scaling.original_max_positions, scaling.high_freq_factor) == expected


def test_the_long_context_recipe_works_as_its_first_line_says():
    start("llama-8b", "run_dir=a")
    command = ("llama-8b-128k", "init_from=a", "run_dir=b")
    model = start(*command).model
    assert (model.max_positions, model.rope_scaling.factor, model.layers) == (131_072, 8, 32)
    assert load_config(command[0], command[1:]).model == model  # On a resume.

    short = load_config("llama-8b-128k", ["init_from=a", "data.seq_len=8192"]).model
    assert (short.max_positions, short.rope_scaling) == (8192, None)


def test_an_end_token_joins_the_origins_tokenizer():
    start("tiny", "run_dir=a")
    tokenizer = load_config("tiny", ["init_from=a", "tokenizer.end_token=[SEP]"]).tokenizer
    assert (tokenizer.path, tokenizer.end_token) == ("a", "[SEP]")


def test_a_started_run_and_its_branches_need_no_origin():
    start("tiny", "run_dir=gone", "model.width=64", "model.dropout=0.1")
    Path("my.yaml").write_text("extends: tiny\nrun_dir: a\ninit_from: ./gone\nmodel: {dropout: 0}")
    begun = start("my.yaml", change=lambda keys: keys["model"].pop("qk_norm"))
    shutil.rmtree("gone")

    assert (begun.model.width, begun.model.dropout) == (64, 0)
    for name in ("a", "my.yaml"):
        assert load_config(name) == begun
        branch = load_config(name, ["run_dir=b", "branch_from=a/checkpoints/4"])
        assert (branch.model, branch.tokenizer) == (begun.model, begun.tokenizer)
    assert "my.yaml:3: init_from: " in refusal("my.yaml", "run_dir=b")


def test_a_run_with_no_checkpoint_yet_asks_its_origin_again():
    start("tiny", "run_dir=a")
    start("tiny", "run_dir=b", "init_from=a", "model.dropout=0.5")
    Path("b/checkpoints/4").rmdir()
    assert load_config("tiny", ["run_dir=b", "init_from=a"]).model.dropout == 0


def test_a_started_run_keeps_its_model_when_its_origin_has_become_another():
    start("tiny", "run_dir=a", "model.width=64")
    begun = start("tiny", "run_dir=b", "init_from=a")
    shutil.rmtree("a")
    start("tiny", "run_dir=a")
    assert resolved("tiny", "run_dir=b", "init_from=a").config == begun


def test_two_origins_are_refused_and_either_fix_works():
    start("tiny", "run_dir=a")
    start("tiny", "run_dir=other", "model.width=64")
    both = ["run_dir=b", "branch_from=a/checkpoints/4", "init_from=other"]

    assert "init_from: was None, is now other.\n    A run has one origin" in refusal("tiny", *both)
    assert load_config("tiny", [*both, "branch_from=null"]).model.width == 64
    assert load_config("tiny", both[:2]).model.width == 128


def test_the_origin_in_a_run_folder_gives_way_to_the_one_that_is_asked_for():
    start("tiny", "run_dir=a")
    start("a", "run_dir=branch", "branch_from=a/checkpoints/4")
    start("tiny", "run_dir=tuned", "init_from=a")

    assert load_config("branch", ["run_dir=b", "init_from=branch"]).branch_from is None
    assert load_config("tuned", ["run_dir=b", "branch_from=a/checkpoints/4"]).init_from is None


def changed(config, section, **update):
    return config.model_copy(update={section: getattr(config, section).model_copy(update=update)})


@pytest.mark.parametrize(
    ("section", "update", "expected"),
    [
        ("optimizer", {"name": "lion"}, "optimizer.name: 'lion' is not a choice"),
        ("train", {"stpes": 3}, "train.stpes: unknown key. Did you mean steps?"),
        ("model", {"heads": 3}, "a width of 128 does not split into 3 heads"),
    ],
)
def test_a_copy_with_a_mistake_is_refused(section, update, expected):
    with pytest.raises(UserError) as raised:
        validated(changed(load_config("tiny"), section, **update))
    assert expected in str(raised.value)


@pytest.mark.parametrize("name", ["tiny", "a"])
def test_a_copy_is_derived_again(name):
    start("tiny", "run_dir=a", "model.family=gpt2")
    config = load_config(name, ["model.family=gpt2"])
    copy = changed(config, "model", width=256, family="llama").model_copy(
        update={"run_dir": Path("b")}
    )
    assert validated(config) == config
    assert validated(copy) == load_config("tiny", ["run_dir=b", "model.width=256"])


@pytest.mark.parametrize("name", ["a", "my.yaml"])
def test_the_command_that_started_a_branch_continues_it_without_the_parent(name, messages):
    start("tiny", "run_dir=a", "model.width=64")
    Path("my.yaml").write_text("extends: a\nschedule: {decay_steps: 10}")
    overrides = ["run_dir=b", "branch_from=a/checkpoints/4", "optimizer.lr=1e-4"]
    begun = start(name, *overrides)
    shutil.rmtree("a")

    assert load_config(name, overrides) == begun
    assert "b/config.yaml stands in" in messages.text
    assert "a is not a recipe" in refusal(name, "run_dir=c")


def test_a_context_that_was_left_to_the_data_stays_so():
    start("tiny", "run_dir=a")
    begun = start("tiny", "run_dir=b", "init_from=a", "model.max_positions=null")
    assert load_config("b") == begun and begun.model.max_positions is None
