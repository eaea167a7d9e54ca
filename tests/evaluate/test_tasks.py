import gzip
import json
import re
import sys

import pytest

import jaxpt
from jaxpt.evaluate.tasks import open_tasks
from tests import commands, toy
from tests.evaluate.items import items, metrics, write

GOOD = json.dumps(items()[0])


@pytest.fixture
def quiz(tmp_path):
    return write(tmp_path / "quiz.jsonl", items())


@pytest.fixture(autouse=True)
def _without_lm_eval(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxpt.evaluate.harness", None)


@pytest.mark.end_to_end
def test_eval_scores_a_file_of_choices_by_the_definition(_finished, tmp_path):
    model = jaxpt.load(_finished)
    for seed in range(20):  # Until the items tell the two accuracies apart.
        expected = metrics(model, lines := items(seed=seed))
        if are_apart := 0 < expected["acc"] != expected["acc_norm"] > 0:
            break
    assert are_apart
    asking = ("eval", _finished, "--task", write(tmp_path / "quiz.jsonl", lines))
    found = json.loads(commands.invoke(*asking, "--json"))
    assert found == {"step": 12, "tasks": {"quiz": pytest.approx(expected)}}

    first = metrics(model, lines[:5])
    assert commands.invoke(*asking, "--limit", 5) == (
        "quiz: acc {acc:.4f} ± {acc_stderr:.4f}, "
        "acc_norm {acc_norm:.4f} ± {acc_norm_stderr:.4f} (5 items)\n".format(**first)
    )


def test_a_run_scores_its_tasks_at_each_evaluation_and_trains_as_it_would(
    config, quiz, _finished, messages
):
    toy.train(config, f"eval.tasks=[{quiz}]", "eval.task_limit=9", "eval.at_start=true")
    run = config.with_name("run")
    lines = {line["step"]: line for line in toy.metrics(run)}
    assert [step for step, line in lines.items() if "eval_tasks" in line] == [0, 6, 12]
    expected = metrics(jaxpt.load(run), items()[:9])
    assert lines[12]["eval_tasks"] == {"quiz": pytest.approx(expected)}
    assert "step 12  quiz: acc {acc:.4f} ± {acc_stderr:.4f}".format(**expected) in messages.text
    assert [lines[step]["loss"] for step in range(1, 13)] == toy.losses(_finished)
    assert not any({"eval_tasks", "eval_sets"} & line.keys() for line in toy.metrics(_finished))


def test_a_wrong_task_file_stops_train_and_check_before_step_1(config, quiz):
    quiz.write_text(f"{GOOD}\n\n" + json.dumps(items()[0] | {"gold": 2}))
    message = rf'eval.tasks: {quiz}:3: "gold" is 2. .* from 0 to 1'
    settings = (f"eval.tasks=[{quiz}]", "eval.task_limit=1")
    with pytest.raises(jaxpt.UserError, match=message):
        toy.train(config, *settings)
    with pytest.raises(jaxpt.UserError, match=message):
        commands.invoke("check", config, *settings)
    assert not (config.with_name("run") / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"query": "a", ', "invalid JSON at column"),
        (b"[1, 2]", "this is not a JSON object"),
        (b'{"question": "a"}', """there is no "query" among ['question']"""),
        (b'{"query": null, "choices": ["a", "b"], "gold": 0}', '"query" is None'),
        (b'{"query": "a", "choices": "ab", "gold": 0}', '"choices" is'),
        (b'{"query": "a", "choices": ["a"], "gold": 0}', '"choices" is'),
        (b'{"query": "a", "choices": ["a", ""], "gold": 0}', '"choices" is'),
        (b'{"query": "a", "choices": ["a", 2], "gold": 0}', '"choices" is'),
        (b'{"query": "a", "choices": ["a", "b"], "gold": -1}', '"gold" is -1'),
        (b'{"query": "a", "choices": ["a", "b"], "gold": true}', '"gold" is True'),
        (b'{"query": "a", "choices": ["a", "b"], "gold": "B"}', "\"gold\" is 'B'"),
        (b'{"query": "caf\xe9", "choices": ["a", "b"], "gold": 0}', "byte 0xe9 is not UTF-8"),
        (b"[" * 100_000, "invalid JSON"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_named(quiz, line, message):
    quiz.write_bytes(GOOD.encode() + b"\r\n" + line)
    with pytest.raises(jaxpt.UserError, match=re.escape(f"{quiz}:2: {message}")):
        open_tasks([str(quiz)], None)


def test_a_file_as_users_save_it_asks_the_same(quiz, tmp_path):
    saved = tmp_path / "quiz.JSONL.gz"
    saved.write_bytes(
        gzip.compress(b"\xef\xbb\xbf" + quiz.read_bytes().replace(b"\n", b" \r\n\r\n"))
    )
    (clean,), (other,) = (open_tasks([str(path)], None) for path in (quiz, saved))
    assert (other.names, other.requests) == (["quiz"], clean.requests)
    with pytest.raises(jaxpt.UserError, match="both give a task named quiz"):
        open_tasks([str(quiz), str(saved)], None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to score"),
        (["text.txt", "--limit", 3], "--limit counts a benchmark's items"),
        (["--task", "quiz.jsonl", "--text-key", "query"], "--text-key says how text is read"),
        (["--task", "absent.jsonl"], "absent.jsonl: no such file"),
        (["--task", "empty.jsonl"], "empty.jsonl: has no items"),
        (["--task", "hellaswag"], "needs lm-eval .* eval extra"),
        (["--task", "quiz.jsonl", "--seq-len", 2], "--seq-len 2"),
    ],
)
def test_eval_refuses_what_it_cannot_do(_finished, quiz, monkeypatch, arguments, message):
    monkeypatch.chdir(quiz.parent)
    quiz.with_name("empty.jsonl").write_text("\n")
    with pytest.raises(jaxpt.UserError, match=message):
        commands.invoke("eval", _finished, *arguments)


def test_a_masked_model_has_no_benchmarks(config, quiz):
    with pytest.raises(jaxpt.UserError, match=r"eval\.tasks: .* masked model"):
        toy.train(config, "model.family=bert", f"eval.tasks=[{quiz}]")


def test_opening_a_run_opens_none_of_the_tasks_that_it_names(finished, quiz, tmp_path):
    stored = finished / "config.yaml"
    stored.write_text(stored.read_text().replace("tasks: []", "tasks: [theirs.yaml]"))
    assert jaxpt.load_config(finished).eval.tasks == ("theirs.yaml",)
    found = json.loads(commands.invoke("eval", finished, "--task", quiz, "--json"))
    assert list(found["tasks"]) == ["quiz"]
    assert commands.invoke("show", finished, "--step", 1)


@pytest.mark.parametrize("gold", [0, 1], ids=["all right", "all wrong"])
def test_a_few_items_that_all_agree_still_have_an_error(_finished, quiz, gold):
    write(quiz, [{"query": "arma", "choices": ["que", "ZZ#Q@"], "gold": gold}] * 4)
    said = commands.invoke("eval", _finished, "--task", quiz)
    assert f"acc {1 - gold}.0000 ± 0.1531" in said  # Of 2 in 8: the root of 0.25 × 0.75 / 8.
