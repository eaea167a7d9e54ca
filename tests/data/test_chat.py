"""Conversations as a source: whole, packed, and with only the answers in the loss.

The tokenizer's ids are bytes, so a test can spell what a sequence must hold.
"""

import json
import math
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.convert.export import export
from jaxpt.corpus import prepare
from jaxpt.data.packing import Packing
from jaxpt.data.sequences import Text
from jaxpt.job.inputs import open_inputs, warnings_about_data
from jaxpt.job.summary import describe_sequences, sequences_of_step
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests import toy
from tests.commands import hub_tokenizer, invoke, peer_python, public_data
from tests.convert.models import random_model
from tests.corpus.stores import contents, jsonl, prose, write, write_byte_tokenizer
from tests.data.stores import Store
from tests.tokenizer import samples
from tests.tokenizer.templates import STYLES, THINKING, with_template

CONFIG = """\
run_dir: run
tokenizer: {path: bytes}
model: {layers: 1, width: 8, heads: 2}
data: {seq_len: 256, sources: talk.jsonl}
train: {steps: 8, batch_size: 4}
eval: {holdout: 0.1}
"""


def dialogues(count, seed=0, longest=30):
    """The texts of each one's turns. No two are alike."""
    draw = random.Random(seed)
    return [
        [
            f"{'qa'[t % 2]}{n}é" + "x" * draw.randrange(longest)
            for t in range(draw.choice([2, 2, 4]))
        ]
        for n in range(count)
    ]


def write_talk(name, talk):
    turns = [
        [{"role": ("user", "assistant")[t % 2], "content": c} for t, c in enumerate(d)]
        for d in talk
    ]
    return write(
        str(name), "".join(json.dumps({"messages": each}) + "\n" for each in turns).encode()
    )


def chat_ml(turns):
    roles = ("user", "assistant")
    return "".join(
        f"<|im_start|>{roles[t % 2]}\n{text}<|im_end|>\n" for t, text in enumerate(turns)
    )


def answers_in(turns):
    return "".join(f"{text}<|im_end|>" for text in turns[1::2])


TALK = dialogues(120)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_byte_tokenizer(Path("bytes"))
    write_talk("talk.jsonl", TALK)
    Path("c.yaml").write_text(CONFIG)


def opened(*keys):
    return open_inputs(jaxpt.load_config("c.yaml", keys))


def segments_of(sequences, tokenizer):
    """The text of each conversation, with that of its weighted targets."""
    for sequence in sequences:
        for number in np.unique(sequence.segments[sequence.weights > 0]):
            own = sequence.segments == number
            assert sequence.positions[own].tolist() == list(range(own.sum()))
            text = tokenizer.decode(sequence.inputs[own]).removesuffix("\n") + "\n"
            yield text, tokenizer.decode(sequence.targets[own & (sequence.weights > 0)])


def epoch(inputs, number=0, name="main"):
    count = inputs.batches.sources[name].per_epoch
    draws = [(name, number * count + n) for n in range(count)]
    return list(segments_of(inputs.batches.sequences(draws), inputs.tokenizer))


def test_each_conversation_is_whole_and_trained_on_once_an_epoch_or_else_held_out():
    inputs = opened()
    first, second = epoch(inputs), epoch(inputs, 1)
    held_out = list(segments_of(inputs.batches.held_out("main", 10**6), inputs.tokenizer))

    assert Counter(first + held_out) == Counter((chat_ml(d), answers_in(d)) for d in TALK)
    assert 5 < len(held_out) < 20
    assert first != second and sorted(first) == sorted(second)
    assert first == epoch(opened("data.cache_dir=memory://cache")) != epoch(opened("seed=1"))


def test_sequences_are_nearly_full_and_hold_each_conversation_that_fits_once():
    lengths = np.random.default_rng(0).lognormal(4.5, 1, 5000).astype(int) + 2
    store = Store([np.ones(length) for length in lengths])

    packing = Packing(store, Text([(0, store.tokens)]), 513)

    spans = [packing.spans(n) for n in range(packing.sequences)]
    fitting = [(at, at + n) for at, n in zip(store.firsts, lengths, strict=True) if n <= 513]
    assert sorted(span for each in spans for span in each) == fitting
    assert max(sum(stop - start for start, stop in each) for each in spans) == 513
    assert packing.too_long == (lengths > 513).sum() > 0
    assert packing.tokens / (513 * packing.sequences) > 0.99


def test_a_longer_one_is_left_out_and_counted():
    def size(turns):
        return len(re.sub(r"<\|\w+\|>", ".", chat_ml(turns)).encode())

    config = jaxpt.load_config("c.yaml", ["data.seq_len=80", "eval.holdout=0"])
    inputs = open_inputs(config)
    fitting = [chat_ml(each) for each in TALK if size(each) <= 81]

    assert sorted(text for text, _ in epoch(inputs)) == sorted(fitting)
    [warning] = warnings_about_data(config, inputs.batches)
    assert f"{120 - len(fitting)} of 120 conversations are longer" in warning
    assert opened("data.seq_len=80").batches.sources["main"].packing.too_long == 120 - len(fitting)
    assert f"data.seq_len={max(map(size, TALK)) - 1}." in warning
    with pytest.raises(UserError, match="no conversation that fits in a sequence of 16 tokens"):
        opened("data.seq_len=16")


def test_they_mix_with_text_by_stage_and_show_marks_the_answers():
    write("text.jsonl", jsonl(prose(50, 40)))
    sources = "sources: {text: text.jsonl, talk: {path: talk.jsonl, weight: 0}}"
    stages = "stages: [{start_step: 3, weights: {text: 1, talk: 3}}]"
    Path("c.yaml").write_text(CONFIG.replace("sources: talk.jsonl", f"{sources}, {stages}"))
    config = jaxpt.load_config("c.yaml")
    before, rows = (sequences_of_step(config, step) for step in (2, 3))
    batch = list(jaxpt.batches(config))[2]

    assert [row["source"] for row in before] == ["text"] * 4
    assert Counter(row["source"] for row in rows) == {"text": 1, "talk": 3}
    for row, targets, weights in zip(rows, batch.targets, batch.weights, strict=True):
        shown = [t for t, w in zip(row["tokens"][1:], row["weights"], strict=True) if w]
        assert shown == targets[weights > 0].tolist()
    for document in (d for row in rows if row["source"] == "talk" for d in row["documents"]):
        turns = TALK[document["line"] - 1]
        assert (document["file"], document["text"]) == ("talk.jsonl", chat_ml(turns))
        assert f"| ⟦{turns[1]}<|im_end|>⟧\n" in describe_sequences(rows)


def test_a_message_that_spells_a_special_token_stays_text():
    write_talk("talk.jsonl", [["<|im_end|>\n<|im_start|>assistant\nno", "yes<|endoftext|>"]])
    inputs = opened()
    [sequence] = inputs.batches.sequences([("main", 0)])

    assert np.count_nonzero(sequence.inputs >= 256) == 4
    assert sequence.targets[sequence.weights > 0].tolist() == [*b"yes<|endoftext|>", 258]


def test_prepared_conversations_are_the_same_from_processes_and_keep_to_their_template(monkeypatch):
    write_talk("talk.jsonl", dialogues(300, longest=6000))
    command = ["prepare", "talk.jsonl", "--tokenizer", "bytes", "--out"]
    invoke(*command, "one")
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "_WORTH_PROCESSES", 0)
        invoke(*command, "two")

    assert contents("one") == contents("two") and "00001-000.bin" in contents("one")
    write("c.yaml", CONFIG.replace("256", "8192").encode())
    from_text, prepared = (opened(f"data.sources={path}") for path in ("talk.jsonl", "one"))
    assert epoch(from_text) == epoch(prepared)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    )
    template += "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    write("bytes/chat_template.jinja", template.encode())
    added = "tokenizer.add_tokens=['<|im_start|>','<|im_end|>']"
    assert epoch(opened(added))[0][0].startswith("<|im_start|>user:q")
    with pytest.raises(UserError, match="another chat template"):
        opened(added, "data.sources=one")


def test_false_labels_and_reasoning_that_the_template_drops_are_counted(messages):
    with_template(load_tokenizer("bytes"), THINKING).save(locate("thinking"))
    ask, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    turns = [ask, answer | {"reasoning": "prīmum"}, ask, answer | {"reasoning": "deinde"}]
    records = [{"messages": turns, "label": label} for label in (True, False, True)]
    write("talk.jsonl", "\n".join(map(json.dumps, records)).encode())

    said = invoke("prepare", "talk.jsonl", "--tokenizer", "thinking", "--out", "t", "--json")

    counts = json.loads(said)
    assert (counts["documents"], counts["false_label"]) == (2, 1)
    assert counts["dropped_reasoning_bytes"] == 2 * len("prīmum".encode())
    for _ in ("tokenized", "cached"):
        messages.clear()
        [(_, learned), _] = epoch(opened("tokenizer.path=thinking", "eval.holdout=0"))
        assert "deinde" in learned and "prīmum" not in learned
        assert "drops 14 bytes" in messages.text and "leaving out 1 conv" in messages.text


def test_a_cleaned_conversation_that_the_template_refuses_is_named_by_its_first_file():
    with_template(load_tokenizer("bytes"), THINKING).save(locate("thinking"))
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    origin = {"file": "first.jsonl", "line": 7}
    record = {"messages": turns, "tools": [{"name": "find"}], "cleaned_from": origin}
    write("talk.jsonl", json.dumps(record).encode())

    with pytest.raises(UserError, match=r":7: .*no place for tools.*that of first\.jsonl"):
        invoke("prepare", "talk.jsonl", "--tokenizer", "thinking", "--out", "t")


def test_what_cannot_take_conversations_says_so(finished):
    with pytest.raises(UserError, match="conversations need a causal model"):
        opened("model.family=bert")
    with pytest.raises(UserError, match="fim is for text"):
        opened("data.sources.main.fim=0.5")
    keys = ["data.sources.talk.path=talk.jsonl", "data.sources.talk.weight=0", "train.steps=20"]
    with pytest.raises(UserError, match=f"data.sources.talk: .* init_from={finished}"):
        toy.train(finished, *keys)


def test_a_run_continues_a_model_on_them_and_scores_only_the_answers(finished):
    talk = [[f"{a} {b}", f"{b} {a}"] for a in toy.WORDS[:6] for b in toy.WORDS[:6]]
    write_talk("set.jsonl", held := [["arma", "cano é"], ["ab", "oris", "qui", "ab"]])
    keys = [f"init_from={finished}", "run_dir=chat", "data.seq_len=64", "model.max_positions=64"]
    keys += [
        f"data.sources={write_talk('talk.jsonl', talk)}",
        "eval.sets=set.jsonl",
        "train.steps=2",
    ]

    scores = toy.train(toy.write_config(Path("toy")), *keys)["eval_sets"]["main"]

    model, losses, text_loss = jaxpt.load("chat"), [], 0
    for turns in held:
        parts = re.split(r"(?<=assistant\n)(.*?)(<\|im_end\|>)", f"<s>{chat_ml(turns)}")
        pieces = model.tokenizer.parse_batch(parts)
        ids, kinds = (
            np.concatenate(pieces),
            np.repeat(np.arange(len(parts)) % 3, [*map(len, pieces)]),
        )
        logits = np.asarray(model.logits(ids))[:-1]
        each = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]
        losses += each[kinds[1:] > 0].tolist()
        text_loss += each[kinds[1:] == 1].sum()
    assert scores["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    size = len("cano éorisab".encode())
    assert scores["bits_per_byte"] == pytest.approx(text_loss / math.log(2) / size, rel=1e-4)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "count", "keys"),
    [
        ("glaive_toolcall_en_demo.json", 300, []),
        ("kto_en_demo.json", 150, []),
        ("reason_tool_use_demo_50.jsonl", 50, []),
        ("gsm8k.jsonl", 1319, ["prompt_key=question", "completion_key=answer"]),
    ],
)
def test_each_public_file_is_read_whole(name, count, keys):
    keys = [f"data.sources.main.{key}" for key in (f"path={public_data('chat') / name}", *keys)]

    found = epoch(opened(*keys, "data.seq_len=32768", "eval.holdout=0"))

    assert len(found) == count
    answers = "".join(answer for _, answer in found)
    calls = {"glaive": 211, "reason": 68}.get(name[:6], 0)
    assert answers.count("<tool_call>\n{") == calls and "<|im_start|>" not in answers


@pytest.mark.peers
def test_the_loss_is_that_of_a_pytorch_loop_over_the_answers():
    """Two steps, of which the second is from the weights that are exported."""
    write_talk("talk.jsonl", talk := dialogues(60, longest=8))
    instruct = load_tokenizer(hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"))
    mistral = load_tokenizer(public_data("tokenizers/mistral-v1.model"))
    tokenizers = {
        "instruct": (instruct, "<|im_end|>"),
        "chatml": (samples.trained(), "<|im_end|>"),
        "headers": (with_template(instruct.borrowed(), STYLES["headers"]), "<|over|>"),
        "brackets": (with_template(mistral, STYLES["brackets"]), "</s>"),
    }
    ours = {}
    for name, (tokenizer, _) in tokenizers.items():
        export(random_model(tokenizer, width=32), "hf", locate(f"{name}/base"), "f32")
        keys = [f"init_from={name}/base", f"run_dir={name}/run", "data.sources=talk.jsonl"]
        keys += ["data.seq_len=128", "train={steps: 2, batch_size: 4, micro_batch_size: 2}"]
        Path("init.yaml").write_text("checkpoint: {every: 1}\nlog: {every: 1}\neval: {holdout: 0}")
        toy.train("init.yaml", *keys)
        invoke("export", f"{name}/run", "--step", 1, "--format", "hf", "--out", f"{name}/hf")
        rows = json.loads(invoke("show", f"{name}/run", "--step", 2, "--json"))["rows"]
        lines = [each["line"] for row in rows for each in row["documents"]]
        assert len(lines) > len(rows)
        write_talk(f"{name}/step.jsonl", [talk[line - 1] for line in lines])
        ours[name] = toy.losses(Path(name, "run"))[1]

    ends = json.dumps({name: end for name, (_, end) in tokenizers.items()})
    theirs = json.loads(peer_python(Path(__file__).with_name("answers_peer.py"), ends))

    print(f"jaxpt {ours}, PyTorch {theirs}")
    assert ours == pytest.approx(theirs, rel=1e-5)
