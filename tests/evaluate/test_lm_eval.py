"""lm-eval's tasks with no PyTorch, and scores against its Hugging Face backend's on an export."""

import importlib.util
import json
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxpt
from jaxpt.convert.export import export
from jaxpt.evaluate.tasks import Request, encode, likelihoods, open_tasks
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests import commands, toy
from tests.commands import PEERS, hub_tokenizer, peer_python, public_data, require
from tests.convert.models import random_model
from tests.evaluate.items import items, metrics, write

pytestmark = pytest.mark.peers

PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is ", "Paris"),
    ("The capital of France is ", " Paris"),
    ("Question: why?\n", " Because, naïvely, 2 + 2 = 4."),
    ("It was unbeliev", "able weather"),
    ("He walked acro", "ss the road"),
    ("Answer:", "B"),
    ("", "Once upon a time"),
]
ACROSS = {("He walked acro", "ss the road"): ("He walked", " across the road")}
UNBELIEVABLE = {("It was unbeliev", "able weather"): ("It was", " unbelievable weather")}
SPANNED = {"mistral": ACROSS, "gpt2": ACROSS | UNBELIEVABLE}
"""Where a token spans the join, lm-eval leaves it out. So it is asked with the join before it."""
CUT = ("One more word, and then another. " * 30, "The end")
LIMIT = 12

QUIZ = """\
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {file}, train: {file}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{{{query}}}}"
doc_to_choice: choices
doc_to_target: gold
metric_list: [{{metric: acc}}, {{metric: acc_norm}}]
"""


@pytest.fixture(scope="module", autouse=True)
def _lm_eval(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(require(PEERS / "lm-eval"))])
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        patch.setenv("DISABLE_MULTIPROC", "1")
        assert not importlib.util.find_spec("torch")
        yield


@pytest.fixture
def quiz(tmp_path):
    file = write(tmp_path / "items.jsonl", items())
    (tmp_path / "quiz.yaml").write_text(QUIZ.format(name="its_own_name", file=file))
    return tmp_path / "quiz.yaml"


def write_tasks(folder):
    """One of each type, a group, and few-shot examples."""

    def reading(name):
        files = dict.fromkeys(("test", "train"), str(public_data(f"eval/{name}.jsonl")))
        return {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files},
            "test_split": "test",
        }

    choices = {"output_type": "multiple_choice", "doc_to_text": "query", "doc_to_target": "gold"}
    choices |= {"doc_to_choice": "choices"}
    tasks = {
        "arc_easy": reading("arc_easy") | choices,
        "piqa": reading("piqa") | choices,
        "shots": reading("arc_easy") | choices | {"num_fewshot": 2, "fewshot_split": "train"},
        "last_word": reading("lambada_test")
        | {
            "output_type": "loglikelihood",
            "doc_to_text": "{{text.rsplit(' ', 1)[0]}}",
            "doc_to_target": " {{text.rsplit(' ', 1)[1]}}",
        },
        "rolling": reading("lambada_test")
        | {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{text * 3}}",
        },
    }
    tasks["shots"]["metric_list"] = [{"metric": "acc"}, {"metric": "brier_score"}]
    for name, keys in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **keys}))
    return [str(folder / f"{name}.yaml") for name in tasks]


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    """For each tokenizer, the job that lm-eval was given, with its answers."""
    folder = tmp_path_factory.mktemp("lm-eval")
    tokenizers = {
        "mistral": public_data("tokenizers/mistral-v1.model"),
        "gpt2": hub_tokenizer("openai-community/gpt2"),
    }
    jobs = {}
    for name, path in tokenizers.items():
        model = random_model(load_tokenizer(str(path)), width=32, layers=1)
        export(model, "hf", locate(folder / name), "f32")
        jobs[name] = {"model": str(folder / name), "requests": PAIRS, "tasks": [], "limit": LIMIT}
    # Where it cuts a context, lm-eval drops the begin token. GPT-2 has none.
    jobs["gpt2"] |= {"requests": [*PAIRS, CUT], "tasks": write_tasks(folder)}
    theirs = [
        job | {"requests": [SPANNED[name].get(pair, pair) for pair in job["requests"]]}
        for name, job in jobs.items()
    ]
    (file := folder / "jobs.json").write_text(json.dumps(theirs))
    peer_python(Path(__file__).with_name("lm_eval_peer.py"), file)
    answers = json.loads(file.read_text())
    return {name: (jobs[name], each) for name, each in zip(jobs, answers, strict=True)}


@pytest.mark.parametrize("tokenizer", ["mistral", "gpt2"])
def test_a_context_may_end_in_a_space_or_in_mid_word(asked, tokenizer):
    job, theirs = asked[tokenizer]
    model = jaxpt.load(job["model"])
    encoded = encode([Request(*pair) for pair in job["requests"]], model.tokenizer, 128)
    ours = likelihoods(model, encoded, (8, 128))
    np.testing.assert_allclose(np.array(ours), np.array(theirs["likelihoods"]), atol=1e-3)


def test_each_type_of_task_gets_the_metrics_that_lm_eval_gives_it(asked):
    job, theirs = asked["gpt2"]
    asking = ("eval", job["model"], "--limit", LIMIT, "--json")
    ours = json.loads(commands.invoke(*asking, *(f"--task={each}" for each in job["tasks"])))
    files = (f"--task={public_data(f'eval/{name}.jsonl')}" for name in ("arc_easy", "piqa"))
    plain = json.loads(commands.invoke(*asking, *files))

    assert ours["tasks"].keys() == theirs["tasks"].keys()
    for name, found in [*ours["tasks"].items(), *plain["tasks"].items()]:
        expected = {
            key.removesuffix(",none"): None if value == "N/A" else value
            for key, value in theirs["tasks"][name].items()
            if key.endswith(",none")
        }
        assert len(expected) >= 4
        if expected.get("acc_stderr") == 0:  # All wrong: two more of each kind make 2 in 16.
            expected["acc_stderr"] = (2 / 16 * 14 / 16 / 16) ** 0.5
        assert found == {"items": LIMIT} | {
            key: value and pytest.approx(value, rel=1e-3) for key, value in expected.items()
        }


def test_a_run_scores_a_yaml_task_at_every_evaluation_and_leaves_the_seeds_alone(
    config, quiz, capfd
):
    state = random.getstate()
    open_tasks([str(quiz)], None)
    assert random.getstate() == state and capfd.readouterr() == ("", "")

    toy.train(config, f"eval.tasks=[{quiz}]", "eval.every=4", "eval.task_limit=10")
    run = config.with_name("run")
    for step in (4, 12):
        expected = metrics(jaxpt.load(run, step=step), items()[:10])
        assert toy.metrics(run)[step - 1]["eval_tasks"] == {"quiz": pytest.approx(expected)}


@pytest.mark.release  # lm-eval indexes all of its own tasks.
def test_a_group_has_its_members_scores_and_their_mean(_finished, quiz):
    other = write(quiz.with_name("other.jsonl"), items(6, seed=1))
    quiz.with_name("other.yaml").write_text(QUIZ.format(name="other", file=other))
    group = quiz.with_name("suite.yaml")
    group.write_text(
        "group: both\ntask: [its_own_name, other]\naggregate_metric_list: [{metric: acc}]\n"
    )
    found = json.loads(commands.invoke("eval", _finished, "--task", group, "--json"))["tasks"]
    model = jaxpt.load(_finished)
    assert found["other"] == pytest.approx(metrics(model, items(6, seed=1)))
    assert found["suite"]["acc"] == pytest.approx(metrics(model, items() + items(6, 1))["acc"])
    assert found["suite"]["acc_stderr"] > 0


@pytest.mark.release
def test_a_named_task_is_worded_by_lm_eval_and_a_misspelt_one_is_corrected():
    import datasets

    question = {"question": "Why?", "answerKey": "B"}
    question["choices"] = {"label": ["A", "B"], "text": ["No", "Yes"]}
    splits = dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_list([question]))
    with mock.patch.object(datasets, "load_dataset", return_value=datasets.DatasetDict(splits)):
        (task,) = open_tasks(["arc_easy"], None)
    assert task.names == ["arc_easy"]
    assert task.requests == [("Question: Why?\nAnswer:", f" {each}") for each in ("No", "Yes")]
    with pytest.raises(jaxpt.UserError, match=r"Did you mean hellaswag\?"):
        open_tasks(["HelaSwag"], None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("test_split: test", "test_split: test: 2", r"quiz.yaml: .*mapping values .* line 4"),
        ("test_split: test", "test_split: tset", r"quiz.yaml: .*tset"),
        ("test_split: test", "test_splat: test", r"quiz.yaml: .*test_splat"),
        ("{{query}}", "{{question}}", r"quiz.yaml: .*'question' is undefined"),
        ("items.jsonl", "absent.jsonl", r"quiz.yaml: .*absent.jsonl"),
        ("multiple_choice", "generate_until", r"quiz.yaml: .* output_type generate_until"),
        ('"{{query}}"', "!function mine.text", r"mine.py:2: .*KeyError: 'body'"),
        ("target: gold", 'target: "{{gold + 1}}"', r"quiz.yaml: doc_to_target .*'gold': 1"),
        ("task: its", "name: its", r"quiz.yaml: .* needs the key `task`"),
    ],
)
def test_a_wrong_yaml_task_is_refused_with_its_file_and_the_cause(quiz, old, new, message):
    write(quiz.with_name("items.jsonl"), items(4))
    quiz.with_name("mine.py").write_text("def text(item):\n    return item['body']\n")
    quiz.write_text(quiz.read_text().replace(old, new))
    with pytest.raises(jaxpt.UserError, match=message):
        open_tasks([str(quiz)], None)


@pytest.mark.release
def test_smollm2_scores_within_one_item_of_lm_eval():
    files = [public_data(f"eval/{name}.jsonl") for name in ("arc_easy", "piqa", "hellaswag_small")]
    script, python = commands.ROOT / "benchmarks/tasks.py", require(PEERS / "torch/bin/python")
    command = [sys.executable, script, *files, "--lm-eval", python]
    done = subprocess.run(command, capture_output=True, text=True, env=commands.environment())
    assert done.returncode == 0, done.stdout + done.stderr
