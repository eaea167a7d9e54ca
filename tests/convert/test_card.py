"""The model card, as a Markdown parser and the Hub's client read it."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import safetensors.numpy
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from jaxpt.convert.export import export
from jaxpt.convert.hf_weights import read_model
from jaxpt.convert.stored import open_model
from jaxpt.runs.folder import RunDir
from jaxpt.system.files import locate
from tests import commands, toy
from tests.convert import folders
from tests.convert.models import random_model
from tests.report.test_report import Page


class Card(Page):
    def __init__(self, model, out):
        export(model, "hf", locate(out), "f32")
        self.source = (out / "README.md").read_text()
        card = ModelCard(self.source)
        self.metadata, self.markdown = card.data.to_dict(), card.text
        super().__init__(MarkdownIt().enable(["table", "strikethrough"]).render(card.text))

    def value(self, heading):
        return self.after(heading, 1)[0]


def rewrite(run, config=None, last_line=None, **record):
    """As if it had been trained with these keys, and had logged this at its end."""
    stored = json.loads((run / "run.json").read_text())
    stored |= record | {"config": stored["config"] | (config or {})}
    (run / "run.json").write_text(json.dumps(stored))
    *lines, last = (run / "metrics.jsonl").read_text().splitlines()
    lines.append(json.dumps(json.loads(last) | (last_line or {})))
    (run / "metrics.jsonl").write_text("\n".join(lines) + "\n")


def test_a_runs_card_has_its_shape_data_compute_scores_curve_and_samples(finished, tmp_path):
    tasks = {"quiz": {"acc": 0.5, "acc_stderr": 0.25, "items": 4}}
    tasks["sums"] = {"match,strict": 0.75, "match_stderr,strict": 0.125, "items": 8}
    samples = [{"prompt": "arma", "text": "arma virum " * 8}]
    rewrite(finished, last_line={"eval_tasks": tasks, "samples": samples})
    card, last = (
        Card(open_model(str(finished)), out := tmp_path / "latin"),
        toy.metrics(finished)[-1],
    )

    stored = safetensors.numpy.load_file(out / "model.safetensors").values()
    assert card.value("Parameters") == f"{sum(array.size for array in stored):,}"
    assert card.value("Architecture") == "LlamaForCausalLM"
    assert card.value("Tokens") == f"{12 * 8 * 32:,}"
    assert card.after("main", 3)[::2] == ["own files", "3.07k (100%)"]
    assert card.value("Compute") == f"{last['flops']:.3g} FLOPs"
    assert card.value("Scores").startswith("At step 12. ")
    scores = [f"{last[key]:.4f}" for key in ("eval_loss", "eval_bits_per_byte")]
    assert card.after("Held-out text", 2) == scores
    assert card.after("quiz", 3) == ["acc", "0.5000 ± 0.2500", "4"]
    assert card.after("sums", 3) == ["match,strict", "0.7500 ± 0.1250", "8"]
    assert card.value("From “arma”:") == " ".join(["arma virum"] * 7) + "\narma virum"
    assert 'pipeline("text-generation", model="latin")' in card.value("How to load it")
    assert card.metadata["pipeline_tag"] == "text-generation"
    (image,) = (keys["src"] for tag, keys in card.elements if tag == "img")
    assert "Held-out loss" in "".join(ElementTree.parse(out / image).getroot().itertext())


def test_no_score_is_passed_off_as_that_of_other_weights(finished, tmp_path):
    def card(**which):
        return Card(open_model(str(finished), **which), tmp_path / "out")

    earlier, sixth = card(step=8), toy.metrics(finished)[5]
    assert (earlier.value("Steps"), earlier.value("Tokens")) == ("8 of 12", "2,048")
    assert earlier.value("Scores").startswith("At step 6, and so not of these weights.")
    assert earlier.value("Held-out text") == f"{sixth['eval_loss']:.4f}"
    mean = card(average=2)
    assert "not of these weights" in mean.value("Scores") and "at steps 8, 12." in mean.source

    (finished / "metrics.jsonl").unlink()
    assert "had not been evaluated" in card().value("Scores")
    assert not (tmp_path / "out/loss.svg").exists()


def test_a_card_names_only_what_is_on_the_hub_and_keeps_text_as_text(finished, tmp_path):
    odd = "<b>a|b</b> `c` *d* _e_ [f](g) ![h](i) ~~j~~ &amp; \\| $k$\n\n# l"
    paths = {
        "main": "/home/SECRET/text",
        odd: "SECRET/text",
        "web": "https://REDACTED@SECRET.org/a.txt",
        "bucket": "gs://SECRET/text",
        "hub": "hf://datasets/lab/books@v2/train",
    }
    config = {"data": {"seq_len": 32, "sources": {n: {"path": p} for n, p in paths.items()}}}
    config |= {"init_from": "SECRET/model", "plugins": ["/home/SECRET/mine.py"]}
    config |= {"lora": {"rank": 4}, "distill": {"teacher": "SECRET/teacher"}}
    leaks = f"/home/SECRET/a ~/SECRET C:\\SECRET https://me:SECRET@host/a hf_{'SECRET' * 6}"
    text = "```\n<script>x</script>\n````\n---\n\x1b[2J and/or https://host/a/b "
    sample = {"prompt": f"{odd} /home/SECRET/b", "text": text + leaks}
    rewrite(finished, config, {"samples": [sample]})
    model = replace(random_model(), run=RunDir.open(finished), step=12)
    card = Card(model, tmp_path / "out")

    assert "SECRET" not in card.source and tmp_path.name not in card.source
    assert card.metadata["datasets"] == ["lab/books"] and "base_model" not in card.metadata
    assert "LoRA, of rank 4" in card.source and "distilled from a teacher" in card.source
    assert "weight of 0.5 the KL divergence" in card.value("Loss function")
    on_one_line = " ".join(odd.split())
    assert card.value(on_one_line) == "own files" and "$" not in card.markdown
    assert card.value(f"From “{on_one_line} ...”:").startswith(text.replace("\x1b", "\\x1b"))
    links = [keys.get("href") or keys["src"] for tag, keys in card.elements if tag in ("a", "img")]
    assert links == ["https://huggingface.co/datasets/lab/books", "loss.svg"]

    config = {"init_from": "lab/base@v2", "distill": {"teacher": "lab/large"}}
    rewrite(finished, config, commits=dict.fromkeys(["lab/base@v2", "lab/large"], "1" * 40))
    card = Card(model, tmp_path / "out")
    assert card.metadata["base_model"] == "lab/base" and "lab/large" in card.texts


def chat_run(folder):
    turns = [[{"role": role, "content": "arma"} for role in ("user", "assistant")]] * 20
    (folder / "talk.jsonl").write_text("".join(json.dumps({"messages": t}) + "\n" for t in turns))
    keys = [f"data.sources={folder}/talk.jsonl", "tokenizer.vocab_size=270", "data.seq_len=64"]
    toy.train(toy.write_config(folder), *keys, "train.steps=2", "eval.holdout=0", "model.layers=1")
    return open_model(str(folder / "run"))


@pytest.mark.peers
def test_a_run_on_conversations_is_a_chat_model_and_each_way_of_loading_works_as_written(
    tmp_path, monkeypatch
):
    cards = of_each_kind(tmp_path) | {"chat": Card(chat_run(tmp_path), tmp_path / "talks")}
    assert cards["chat"].value("talks").startswith("A chat model")
    assert "only the assistant's turns" in cards["chat"].source

    sources = (card.source for card in cards.values())
    code = [re.search(r"```python\n(.*?)```", each, re.DOTALL)[1] for each in sources]
    (tmp_path / "load.py").write_text("".join(f"{each}print('<ran>')\n" for each in code))
    monkeypatch.chdir(tmp_path)
    continued, filled, answer, _ = commands.peer_python("load.py").split("<ran>\n")
    assert continued.startswith("Once upon a time") and filled.endswith("day.\n")
    assert answer.strip() and "Hello!" not in answer


def test_the_hub_model_is_named_however_many_runs_lie_between(finished, config, tmp_path):
    rewrite(finished, {"init_from": "lab/base@v2"}, commits={"lab/base@v2": "1" * 40})
    toy.train(config, f"init_from={finished}", "train.steps=4")
    branch = [f"branch_from={tmp_path}/run/checkpoints/4", f"run_dir={tmp_path}/branch"]
    toy.train(tmp_path / "run", *branch, "train.steps=5")
    for run in ("run", "branch"):
        card = Card(open_model(str(tmp_path / run)), tmp_path / "out")
        assert card.metadata["base_model"] == "lab/base" and "It descends from" in card.source


def of_each_kind(folder):
    models = {
        "decoder": random_model(),
        "encoder": random_model(family="bert"),
        "chat": read_model(str(folders.chat(folder / "source"))),
    }
    return {kind: Card(model, folder / kind) for kind, model in models.items()}


def test_a_model_that_is_no_run_has_a_card_for_its_kind(tmp_path, monkeypatch):
    cards = of_each_kind(tmp_path)
    assert [card.value(kind).split(" with")[0] for kind, card in cards.items()] == [
        "A causal language model",
        "A masked language model",
        "A causal language model",
    ]
    assert cards["encoder"].metadata["pipeline_tag"] == "fill-mask"
    assert [kind for kind in cards if "has a chat template" in cards[kind].source] == ["chat"]
    assert "Scores" not in cards["chat"].texts and "source" not in cards["chat"].source

    monkeypatch.setattr("jaxpt.tokenizer.huggingface._commits", {"lab/base": "1" * 40})
    card = Card(replace(random_model(), name="lab/base"), tmp_path / "out")
    assert card.metadata["base_model"] == "lab/base"


def test_a_card_that_the_user_has_edited_stays_and_the_new_one_goes_beside_it(tmp_path, messages):
    fresh = Card(random_model(), tmp_path).source
    (tmp_path / "README.md").write_text(mine := fresh + "Licence: mine.\n")
    for _ in range(2):
        assert Card(random_model(), tmp_path).source == mine
        assert (tmp_path / "README.jaxpt.md").read_text() == fresh
    assert "is yours, so it stays" in messages.text and not list(tmp_path.glob("*.bak*"))

    (tmp_path / "README.md").unlink()
    assert Card(random_model(), tmp_path).source == fresh
    assert not (tmp_path / "README.jaxpt.md").exists()


@pytest.mark.parametrize("as_saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_licence_that_the_user_has_added_goes_into_each_new_card(tmp_path, as_saved):
    fresh = Card(random_model(), tmp_path).source
    edited = fresh.replace("library_name", "license: mit\nlibrary_name")
    (tmp_path / "README.md").write_text(as_saved(edited))
    for _ in range(2):
        card = Card(random_model(family="bert"), tmp_path)
        assert (card.metadata["license"], card.metadata["pipeline_tag"]) == ("mit", "fill-mask")
        assert card.value("Architecture") == "BertForMaskedLM"
