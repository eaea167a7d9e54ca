import json
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import jaxpt
from jaxpt.runs.folder import RunDir
from tests import commands, toy
from tests.evaluate.items import items, log_probabilities, metrics, write

TEXTS = ["arma virum que", "cano", "ab oris"]


@pytest.fixture
def valid(tmp_path):
    (tmp_path / "valid.txt").write_text("\n".join(TEXTS))
    return [f"eval.sets.latin={tmp_path}/valid.txt", "eval.sets.latin.split=line"]


def expected_score(model):
    """Every token of each document is predicted, and so is its end."""
    tokenizer = model.tokenizer
    documents = [[*tokenizer.encode(text), tokenizer.end] for text in TEXTS]
    losses = [-log_probabilities(model, [tokenizer.begin], ids)[0] for ids in documents]
    bits = sum(each[:-1].sum() for each in losses) / np.log(2)
    score = {"loss": np.concatenate(losses).mean(), "bits_per_byte": bits / len("".join(TEXTS))}
    return {"latin": pytest.approx(score, rel=1e-4)}


def test_a_set_is_scored_whole_and_changes_nothing_in_the_run(config, valid, _finished, messages):
    last = toy.train(config, *valid)
    assert last["eval_sets"] == expected_score(jaxpt.load(_finished))
    lines = toy.metrics(config.with_name("run"))
    assert [line["step"] for line in lines if line.pop("eval_sets", None)] == [6, 12]
    assert all(line["scored_on"].pop("eval_sets.latin") for line in (lines[5], lines[11]))
    assert lines == toy.metrics(_finished)
    assert f"step 12  latin: loss {last['eval_sets']['latin']['loss']:.4f}" in messages.text


def test_a_set_does_not_move_with_the_mixture_the_seed_or_the_holdout(
    config, valid, _finished, tmp_path
):
    other = toy.write_corpus(tmp_path / "other.jsonl", toy.documents(seed=5))
    settings = [f"init_from={_finished}", f"data.sources.other={other}", "seed=3", "eval.holdout=0"]
    toy.train(config, *valid, *settings, "eval.at_start=true")
    first = next(line for _, line in RunDir.open(tmp_path / "run").metrics_as_written())
    assert first.pop("scored_on") == {"eval_sets.latin": mock.ANY}
    assert first == {"step": 0, "eval_sets": expected_score(jaxpt.load(_finished))}


def test_a_set_that_a_source_reads_is_refused_unless_that_source_has_no_weight(config, tmp_path):
    copy = shutil.copy(tmp_path / "corpus.jsonl", tmp_path / "copy.jsonl")
    for path in (tmp_path / "corpus.jsonl", copy):
        with pytest.raises(jaxpt.UserError, match=r"eval\.sets\.a: .* data\.sources\.main reads"):
            toy.train(config, f"eval.sets.a={path}")
    other = toy.write_corpus(tmp_path / "other.jsonl", toy.documents(seed=5))
    unused = ["data.sources.main.weight=0", f"data.sources.other={other}", f"eval.sets.a={copy}"]
    assert json.loads(commands.invoke("check", config, *unused, "--json"))["fits"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.sets=absent.txt", "eval.sets.main: absent.txt: no such file"),
        ("eval.sets.a=bad.jsonl", 'eval.sets.a: bad.jsonl:1: there is no "text"'),
        ("eval.sets=[a.txt]", "give each set a name"),
        ("eval.sets.a={path: a.txt, weight: 2}", "eval.sets.a.weight: unknown key"),
    ],
)
def test_a_wrong_set_stops_the_run_before_it_starts(config, monkeypatch, setting, message):
    monkeypatch.chdir(config.parent)
    config.with_name("bad.jsonl").write_text('{"body": "arma"}\n')
    with pytest.raises(jaxpt.UserError, match=message):
        toy.train(config, setting)


@pytest.mark.release
def test_two_hosts_score_sets_and_tasks_that_only_the_first_can_read(config, valid, tmp_path):
    write(tmp_path / "quiz.jsonl", items(40))
    (tmp_path / "elsewhere").mkdir()
    command = commands.command("train", config, *valid, "eval.tasks=[quiz.jsonl]", "mesh.tensor=2")
    folders, environments = [tmp_path, tmp_path / "elsewhere"], commands.cluster_environments(2, 2)
    hosts = [
        subprocess.Popen(command, cwd=cwd, env=env)
        for cwd, env in zip(folders, environments, strict=True)
    ]
    try:
        assert [host.wait(timeout=400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    model, last = jaxpt.load(tmp_path / "run"), toy.metrics(tmp_path / "run")[-1]
    assert last["eval_sets"] == expected_score(model)
    assert last["eval_tasks"] == {"quiz": pytest.approx(metrics(model, items(40)))}
