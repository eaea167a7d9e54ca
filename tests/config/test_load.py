import json
import subprocess
import sys

import pytest

from jaxpt import UserError, load_config
from jaxpt.config.layers import recipes
from jaxpt.config.yaml_file import to_yaml
from tests.commands import jaxpt


def load_text(tmp_path, text, *overrides):
    path = tmp_path / "run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


def mistakes(tmp_path, text, *overrides):
    with pytest.raises(UserError) as raised:
        load_text(tmp_path, text, *overrides)
    return str(raised.value).replace(f"{tmp_path}/", "").splitlines()


def test_all_mistakes_come_at_once_with_file_line_key_and_fix(tmp_path):
    text = """\
extends: tiny
model:
  width: 96
  heads: 12
  kv_heads: 5
  vocab_size: 5000
optimizer:
  learning_rte: 0.1
steps: 3
"""
    assert sorted(mistakes(tmp_path, text, "log.every=0")) == [
        "command line: log.every: should be greater than 0, not 0.",
        "run.yaml:5: model.kv_heads: 12 query heads cannot share 5 key/value heads evenly. "
        "Use one of 1, 2, 3, 4, 6, 12.",
        "run.yaml:6: model.vocab_size: remove this key; the size comes from the tokenizer.",
        "run.yaml:8: optimizer.learning_rte: unknown key. Did you mean lr?",
        "run.yaml:9: steps: unknown key. Did you mean train.steps?",
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.steps=1.5", "train.steps: expected a whole number, not 1.5"),
        ("train.steps=true", "train.steps: should be a valid integer"),
        ("optimizer.lr=nan", "optimizer.lr: should be a finite number"),
        ("model.heads=3", "a width of 128 does not split into 3 heads"),
        ("model.family=lama", "Did you mean llama?"),
        ("model.hidden_size=8", "Did you mean width?"),
        ("data.objective=masked", "data.objective: this model's attention cannot look right"),
        ("data.mask_rate=0.2", "the causal objective masks nothing"),
        ("data.stages=[{start_step: 5, weights: {x: 1}}]", "names x. The sources: main"),
        ("data.sources.main.weight=0", "every weight is 0"),
        ("train.micro_batch_size=5", "one of 1, 2, 4, 8, 16"),
        ("schedule.decay_steps=9999", "schedule.decay_steps: the decay ends at step"),
        ("model.max_positions=64", "data.seq_len: 128 is more than model.max_positions (64)"),
        ("eval.prompts=hello", "expected a list, as in ['hello']"),
        ("seed", "write KEY=VALUE"),
    ],
)
def test_a_mistake_on_the_command_line_is_explained(override, expected):
    with pytest.raises(UserError) as raised:
        load_config("tiny", [override])
    assert expected in str(raised.value)


def test_keys_that_would_be_ignored_are_refused():
    with pytest.raises(UserError, match=r"(?s)rope_theta.*learned positions.*min_lr.*no decay"):
        ignored = ["model.rope_theta=5", "schedule.decay=constant", "schedule.min_lr=1e-5"]
        load_config("tiny", ["model.family=gpt2", *ignored])


def test_exponents_are_numbers_in_a_file_and_on_the_command_line(tmp_path):
    text = "extends: tiny\noptimizer: {lr: 3e-4, eps: 1E-8, clip: 1.0e5}\ntrain: {steps: 1e4}"
    overrides = [
        "optimizer.lr=3e-4",
        "optimizer.eps=1E-8",
        "optimizer.clip=1.0e5",
        "train.steps=1e4",
    ]
    for config in (load_text(tmp_path, text), load_config("tiny", overrides)):
        optimizer = config.optimizer
        assert (optimizer.lr, optimizer.eps, optimizer.clip) == (0.0003, 1e-08, 100000.0)
        assert config.train.steps == 10_000


@pytest.mark.parametrize("path", ["*.txt", "007", "1e3", "a b#c: d", "no"])
def test_a_path_on_the_command_line_stays_as_typed(path):
    assert load_config("tiny", [f"data.sources={path}"]).data.sources["main"].path == path


def test_sources_and_tokenizer_replace_the_recipes_while_other_keys_merge(tmp_path):
    text = "extends: tiny\ntokenizer: {path: t.model}\ndata: {sources: {a: x, b: {path: y}}}"
    config = load_text(tmp_path, text, "data.sources.a.weight=3", "model.layers=1")

    assert {name: (s.path, s.weight) for name, s in config.data.sources.items()} == {
        "a": ("x", 3),
        "b": ("y", 1),
    }
    assert (config.tokenizer.path, config.tokenizer.vocab_size) == ("t.model", None)
    assert (config.data.seq_len, config.model.layers, config.model.width) == (128, 1, 128)
    assert load_text(tmp_path, text, "tokenizer.vocab_size=500").tokenizer.path is None


def test_a_file_as_windows_saves_it_loads_like_a_clean_one(tmp_path):
    clean = load_text(tmp_path, "extends: tiny\noptimizer:\n  name: adamw\n")
    saved = "\ufeff\r\nextends: Tiny\r\n\r\nlog:\r\noptimizer:\r\n  name: AdamW"
    assert load_text(tmp_path, saved) == clean


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("extends: tiny\n".encode("utf-16"), "run.yaml:1: this is not UTF-8"),
        ("model:\n\tlayers: 2", "run.yaml:2: invalid YAML"),
        ("seed: 1\nseed: 2", "run.yaml:2: invalid YAML: found duplicate key"),
        ("extends:\xa0tiny\nseed: 1", "no-break spaces"),
        ("seed: 1", "run.yaml: run_dir: missing"),
        ("", "run.yaml:1: a config is a set of keys"),
        ("extends: tny", "run.yaml:1: extends: tny is not a recipe"),
        ("a: " + "[" * 5000, "so it is not a config"),
        ("a: &a [*a]", "so it is not a config"),
        ("seed: !!python/object/apply:os.getcwd []", "run.yaml:1: invalid YAML"),
        ("model:\n  model_config: {}\nparallelism:\n  dp: 1", "jaxpt convert run.yaml"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_config_is_refused_with_the_cause(tmp_path, text, expected):
    assert expected in mistakes(tmp_path, text)[0]


def test_a_folder_of_text_in_place_of_a_config_is_sent_to_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "My PDFs").mkdir()
    with pytest.raises(UserError, match="jaxpt plan 'My PDFs' --hours 1"):
        load_config("My PDFs")


def test_aliases_that_multiply_are_refused_before_they_expand(tmp_path):
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 12))]
    assert "20,000 values" in mistakes(tmp_path, "\n".join(lines))[0]


def test_a_file_cannot_extend_itself(tmp_path):
    assert "extending itself" in mistakes(tmp_path, f"extends: {tmp_path}/run.yaml")[0]


@pytest.mark.parametrize("name", recipes())
def test_a_config_with_its_defaults_filled_in_loads_as_the_same_config(tmp_path, name):
    config = load_config(name, ['eval.prompts=["a: b", "1e3", "no", " \\n"]'])
    assert load_text(tmp_path, to_yaml(config.model_dump(mode="json"))) == config


def test_a_config_error_exits_with_2_before_jax_is_imported():
    script = (
        "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules));"
        "from jaxpt.cli import main; main()"
    )
    arguments = [sys.executable, "-c", script, "train", "tiny", "sed=1"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert result.stderr == "command line: sed: unknown key. Did you mean seed?\n"


def test_the_schema_describes_every_key():
    schema = json.loads(jaxpt("schema").stdout)
    assert "extends" in schema["properties"]
    for section in (schema, *schema["$defs"].values()):
        for name, key in section["properties"].items():
            assert "description" in key or "$ref" in key, name


def test_recipes_lists_each_on_a_line():
    names = [line.split()[0] for line in jaxpt("recipes").stdout.splitlines()]
    expected = """bert-base deepseek-v3 gpt2-124m llama-1b llama-8b llama-8b-128k modernbert-base
        qwen3-30b-a3b shakespeare smollm-135m smollm3-3b speedrun speedrun-32k tiny tiny-hybrid
        tiny-moe"""
    assert names == expected.split()
