import json
import random
from pathlib import Path

import pytest

from jaxpt import load_config
from tests.config.runs import refusal, start


def written(text):
    Path("my.yaml").write_text(f"extends: tiny\n{text}\n")
    return "my.yaml"


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "0x1F", "1_000", "2026-12-26", "true"])
def test_a_name_that_yaml_would_convert_stays_as_typed(name):
    Path(name).write_text("extends: tiny\nseed: 5")
    Path("my.yaml").write_text(
        f"extends: {name}\nrun_dir: {name}\neval.prompts: [{name}]\n"
        f"tokenizer: {{path: {name}, end_token: {name}}}\n"
        f"data: {{cache_dir: {name}, sources: {{a: {name}, b: {{path: x, text_key: {name}}}}}}}"
    )
    config = load_config("my.yaml", [f"data.sources.c={{path: {name}}}"])
    tokenizer, (a, b, c) = config.tokenizer, config.data.sources.values()

    assert config.seed == 5
    assert {config.run_dir, tokenizer.path, tokenizer.end_token, *config.eval.prompts} == {name}
    assert {config.data.cache_dir, a.path, b.text_key, c.path} == {name}


@pytest.mark.parametrize("name", ["007", "1.10", "1e3", "2024", "2026-12-26", "true"])
def test_a_sources_name_stays_as_typed_wherever_it_is_a_key(name):
    stages = f"[{{start_step: 5, weights: {{{name}: 2}}}}]"
    path = written(f"data: {{sources: {{{name}: a, 7: b}}, stages: {stages}}}")
    config = load_config(path, [f"eval.sets={{{name}: c}}"])

    assert list(config.data.sources) == [name, "7"]
    assert (config.data.stages[0].weights, list(config.eval.sets)) == ({name: 2}, [name])


def test_one_override_need_not_be_in_a_list():
    assert load_config("tiny", "seed=12").seed == 12


def test_a_lone_tilde_is_explained():
    assert "a lone ~ is YAML's null" in refusal(written("run_dir: ~"))


@pytest.mark.parametrize(
    ("word", "project"),
    [("false", None), ("no", None), ("Off", None), ("true", "jaxpt"), ("notes", "notes")],
)
def test_wandb_can_be_switched(word, project):
    assert load_config("tiny", [f"log.wandb={word}"]).log.wandb == project
    assert load_config(written(f"log: {{wandb: {word}}}")).log.wandb == project


def test_one_source_needs_no_name():
    config = load_config(written("data: {sources: {path: a, split: line, weight: 0.5}}"))
    [(name, source)] = config.data.sources.items()
    assert (name, source.path, source.split, source.weight) == ("main", "a", "line", 0.5)


def test_a_source_that_is_named_like_a_key_is_written_as_a_block():
    config = load_config(written("data: {sources: {path: {path: a}, format: {path: b}, c: c}}"))
    paths = {name: source.path for name, source in config.data.sources.items()}
    assert paths == {"path": "a", "format": "b", "c": "c"}


def test_changing_a_source_leaves_its_alias_alone():
    name = written("data: {sources: {a: &same {path: x}, b: *same}}")
    sources = load_config(name, ["data.sources.a.weight=3"]).data.sources
    assert (sources["a"].weight, sources["b"].weight) == (3, 1)


def test_a_suggested_dotted_key_works_as_a_line_of_the_file():
    assert "Did you mean train.steps?" in refusal(written("steps: 50"))
    config = load_config(
        written("train.steps: 50\ndata.sources.main.split: line\ndata: {sources: a}")
    )
    assert (config.train.steps, config.train.batch_size) == (50, 16)
    assert config.data.sources["main"].split == "line"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train.steps: 5\ntrain: {steps: 6}", "my.yaml:3: train.steps: also set at my.yaml:2"),
        ("train.steps: 0", "my.yaml:2: train.steps: should be greater than 0"),
        ("optimizer: {schedule.min_lr: 0}", "only a key at the top level, unindented, may be"),
        ("data: {path: a}", "Did you mean sources?"),
        ("data.sources.split: line", "Write data.sources.NAME.split."),
        ("eval: {valid: valid.txt}", "unknown key. The keys here: every, "),
        ("data.stages.1.start_step: 4", "the next one is data.stages.0."),
    ],
)
def test_a_key_in_the_wrong_place_is_explained(text, expected):
    assert expected in refusal(written(text))


@pytest.mark.parametrize("key", ["eval.steps", "eval.batch_size", "model.name", "model.path"])
def test_no_key_is_suggested_that_would_change_something_else(key):
    assert "." not in refusal("tiny", f"{key}=5").partition("Did you mean")[2]


def test_an_item_of_a_list_is_set_as_the_messages_spell_it():
    stage = "data.stages=[{start_step: 1, weights: {main: 1}}]"
    assert "data.stages.0.start_step: should be greater than 1" in refusal("tiny", stage)

    added = ["data.stages.1.start_step=9", "data.stages[1].weights.main=2"]
    config = load_config("tiny", [stage, "data.stages.0.start_step=4", *added])
    assert config.data.weights_by_stage() == {1: {"main": 1}, 4: {"main": 1}, 9: {"main": 2}}
    kinds = load_config("tiny", ["optimizer.weight_decay_on.1=vectors"]).optimizer.weight_decay_on
    assert kinds == ("matrices", "vectors")


def multiplying(item):
    return ["&a0 [x, x]", *(f"&a{n} {item(f'*a{n - 1} ')}" for n in range(1, 12))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"? [{', '.join(multiplying(lambda a: f'[{a}, {a}, {a}, {a}]'))}]\n: 1", "must be a name"),
        (f"a: [{', '.join(multiplying(lambda a: '{' + f'k: {a},' * 9 + '}'))}]", "not a config"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 10_000}]\nb: 1", "not a config"),
    ],
    ids=["as a key", "under repeated keys", "of a long text"],
)
def test_no_alias_escapes_the_limits(text, expected):
    assert expected in refusal(written(text))


@pytest.mark.parametrize("seed", range(12))
def test_awkward_names_survive_every_way_in_and_a_trip_through_config_yaml(seed):
    rng = random.Random(seed)
    pieces = ["[", "]", "[1]", "{", "}", " ", "*", "?", "%", "%s", "%20", "#", " #", ":", ": "]
    pieces += ["é", "e\u0301", "語", ",", "&", "!", "=", "-", "\\", "a", "1"]

    folder, parent, own, run, origin, text, cache = (
        "".join([*rng.choices(pieces, k=rng.randint(1, 5)), f"n{n}", rng.choice(pieces)])
        for n in range(7)
    )
    Path(folder).mkdir()
    Path(folder, parent).write_text("extends: tiny\nseed: 7")
    Path(own).write_text(f"extends: {json.dumps(f'{folder}/{parent}')}")
    start("tiny", f"run_dir={origin}", "model.width=64")
    paths = {"run_dir": run, "init_from": origin, "data.cache_dir": cache}
    paths["data.sources.main.path"] = text

    begun = start(own, *(f"{key}={path}" for key, path in paths.items()))
    assert (begun.seed, begun.model.width, begun.tokenizer.path) == (7, 64, origin)
    assert (begun.run_dir, begun.init_from, begun.data.cache_dir) == (run, origin, cache)
    assert begun.data.sources["main"].path == text
    Path("again.yaml").write_text(f"extends: {json.dumps(run)}")
    assert load_config(run) == load_config("again.yaml") == begun
    if not text.startswith(("{", "[")):  # Those may be a block of sources, or a list.
        assert load_config("tiny", [f"data.sources={text}"]).data.sources["main"].path == text
