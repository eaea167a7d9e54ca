"""A stored run that misread a source goes on with the right text, and keeps out what it held out.

No word of these texts occurs twice, so each one names its place.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.config.data import Timeline
from jaxpt.corpus.sources import open_source
from jaxpt.job.inputs import open_inputs, warnings_about_data, with_steps
from jaxpt.job.source_records import token_cache
from jaxpt.runs.folder import RunDir
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests.corpus.layouts import POINTER, arrow_stream
from tests.corpus.stores import byte_ids, everything, jsonl, rules_of, write, write_byte_tokenizer
from tests.corpus.typeset import pdf

CONFIG = """\
run_dir: run
tokenizer: {path: bytes}
model: {layers: 1, width: 8, heads: 2}
data: {seq_len: 32, sources: "text/*"}
train: {steps: 8, batch_size: 8}
eval: {holdout: 0.1}
"""


def texts(letter, count=60):
    return [" ".join(f"{letter}{n:03}{word}" for word in range(9)) for n in range(count)]


A, B = texts("a"), texts("b", 3)
TABLE = "".join(f"{n}\t{text}\n" for n, text in enumerate([f'"{A[0]}', *A[1:-1], f'{A[-1]}"']))
# The format that misread them, and the files. Only the words that start with `a` are to be read.
LAYOUTS = {
    "a test split by a glob": (2, {"text/train.jsonl": jsonl(A), "text/test.jsonl": jsonl(B)}),
    "a split in the end": (2, {"text/train.jsonl": jsonl(A), "text/val.jsonl": jsonl(B)}),
    "stale shards": (
        2,
        {
            "text/data-00000-of-00001.arrow": arrow_stream(A),
            "text/data-00000-of-00002.arrow": arrow_stream(B),
            "text/state.json": b'{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}',
            "text/dataset_info.json": b"{}",
        },
    ),
    "merged rows": (2, {"text/a.tsv": f"id\ttext\n{TABLE}".encode()}),
    "spelt separators": (2, {"text/a.txt": "\n<|endoftext|>\n".join(A).encode()}),
    "joined streams": (2, {"text/a.arrow": arrow_stream(A[:30]) + arrow_stream(A[30:])}),
    "a skipped book": (
        2,
        {"text/a.txt": " ".join(A[:30]).encode(), "text/z. Z": " ".join(A[30:]).encode()},
    ),
    "a table as text": (1, {"text/a.csv": "\n".join(["text,id", *(f"{a},1" for a in A)]).encode()}),
}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_byte_tokenizer(Path("bytes"))


def stored(version, files):
    """Leaves a run as that format recorded it. Returns the words that it read, and held out."""
    for name, content in files.items():
        write(name, content)
    is_glob = "text/train.jsonl" in files or version == 1
    Path("c.yaml").write_text(CONFIG if is_glob else CONFIG.replace("text/*", "text"))
    config, tokenizer = jaxpt.load_config("c.yaml"), load_tokenizer("bytes")
    source = config.data.sources["main"]
    store = open_source(source, tokenizer, token_cache(config), rules_of(version))
    (run := RunDir(locate("run"))).path.mkdir()
    run.save_tokenizer(tokenizer)
    shutil.copy("c.yaml", "run/config.yaml")
    sources = {"main": {"fingerprint": store.fingerprint, "tokens": store.tokens}}
    record = {"format_version": version, "tokenizer": tokenizer.fingerprint, "sources": sources}
    Path("run/run.json").write_text(json.dumps(record))
    ids = store.read(0, store.tokens)
    return words(ids), words(ids[-(store.tokens // 10) :])


def words(ids):
    return set(re.findall(r"[ab]\d{4}", "".join(map(chr, ids))))


def words_in(inputs, part):
    source = inputs.batches.sources["main"]
    text = getattr(source.division, part)
    return words(id_ for span in text.spans(0, text.tokens) for id_ in source.store.read(*span))


def opened(step, *keys, **options):
    return open_inputs(jaxpt.load_config("c.yaml", keys), RunDir.open("run"), step, **options)


def record(inputs):
    Path("run/run.json").write_text(json.dumps({"format_version": 3, **inputs.record()}))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_goes_on_with_the_right_text_says_so_once_and_keeps_out_its_end(layout, messages):
    read, end = stored(*LAYOUTS[layout])
    meant, first = set(" ".join(A).split()), opened(4)
    trained, scored = words_in(first, "training"), words_in(first, "held_out")

    assert trained <= meant - end and len(meant - end - trained) < 9
    assert scored <= end & meant and len(end & meant - scored) < 9
    assert "an earlier release misread it" in messages.text

    record(first)
    again = opened(6)
    assert json.dumps(again.record()) == json.dumps(first.record())
    assert words_in(again, "training") == trained
    assert messages.text.count("an earlier release misread it") == 1

    past, later = opened(4, trained_to=6), opened(5, trained_to=6)
    store = past.batches.sources["main"].store
    assert (words(store.read(0, store.tokens)), words_in(past, "held_out")) == (read, end)
    assert words_in(later, "training") == trained


def test_a_run_from_its_weights_keeps_out_its_end_too(monkeypatch):
    _, end = stored(*LAYOUTS["a test split by a glob"])
    monkeypatch.setattr("jaxpt.job.inputs._require_same_model", lambda *_: None)
    follower = open_inputs(jaxpt.load_config("c.yaml", ["run_dir=other", "init_from=run"]))
    assert words_in(follower, "held_out") == end and not end & words_in(follower, "training")


def test_a_run_that_held_out_only_a_test_split_is_told_to_give_a_set():
    stored(2, {"text/train.jsonl": jsonl(A), "text/val.jsonl": jsonl(texts("b"))})
    [warning] = warnings_about_data(jaxpt.load_config("c.yaml"), opened(4).batches)
    assert "give eval.sets" in warning


def test_a_changed_text_is_not_taken_for_a_misread_one():
    stored(*LAYOUTS["a test split by a glob"])
    write("text/train.jsonl", jsonl(A[1:]))
    with pytest.raises(UserError, match="would rewrite its past"):
        opened(4)


def test_a_source_with_no_right_reading_stays_as_it_was(messages):
    _, end = stored(1, {"text/a.txt": POINTER, "text/b.jsonl": jsonl(A)})
    assert words_in(opened(4), "held_out") == end
    assert "a new one would refuse" in messages.text and "Git LFS pointer" in messages.text


def test_a_copy_that_was_skipped_does_not_bring_the_held_out_end_into_training():
    content = " ".join(A).encode()
    _, end = stored(2, {"text/a.txt": content, "text/a.txt.1": content})
    inputs = opened(4)

    assert end and words_in(inputs, "held_out") == end
    assert not end & words_in(inputs, "training")


def test_nor_does_a_source_that_is_added_later():
    _, end = stored(2, {"text/a.jsonl": jsonl(A)})
    write("more.jsonl", jsonl(A + texts("b")))
    sources = "sources: {main: {path: text}, more: {path: more.jsonl, weight: 0}}"
    stages = "stages: [{start_step: 5, weights: {main: 1, more: 1}}]"
    Path("c.yaml").write_text(CONFIG.replace('sources: "text/*"', f"{sources}, {stages}"))
    more = opened(4).batches.sources["more"]
    text = more.division.training
    trained = words(id_ for span in text.spans(0, text.tokens) for id_ in more.store.read(*span))

    assert end and len(trained) > 800 and not end & trained


def test_a_run_of_one_epoch_is_not_shortened_by_the_text_that_it_loses():
    stored(2, {"text/train.jsonl": jsonl(A), "text/test.jsonl": jsonl(texts("b", 40))})
    config = jaxpt.load_config("c.yaml", ["train.epochs=0.5"])
    timeline = Timeline.of(config.data, 8)

    assert with_steps(config, timeline, lambda: opened(4)).train.steps == 8  # Half of `train` is 5.


@pytest.mark.parametrize(
    ("file", "content"),
    [("0", texts("b")), ("b", B), ("b", texts("b")), ("a", A[:10] + A[40:])],
    ids=["a file in front", "a short one behind", "a long one behind", "documents removed"],
)
def test_a_run_that_follows_one_holds_out_nothing_that_it_read_of_a_changed_source(
    file, content, monkeypatch
):
    read, end = stored(2, {"text/a.jsonl": jsonl(A)})
    write(f"text/{file}.jsonl", jsonl(content))
    monkeypatch.setattr("jaxpt.job.inputs._require_same_model", lambda *_: None)
    follower = open_inputs(jaxpt.load_config("c.yaml", ["run_dir=other", "init_from=run"]))

    held_out = words_in(follower, "held_out")
    assert len(held_out) > 20 and not held_out & (read - end)


@pytest.mark.parametrize("path", ["text", "text/[ab].*"])
def test_a_stored_run_goes_on_skipping_books_and_reading_markup(path, monkeypatch, messages):
    page = f"<p>{' '.join(B)}</p>".encode()
    monkeypatch.setitem(globals(), "CONFIG", CONFIG.replace("text/*", path))
    files = {"text/a.txt": " ".join(A).encode(), "text/b.html": page, "text/c.pdf": pdf([B])}
    stored(2, files)
    meant = [files["text/a.txt"].decode(), *[page.decode()] * (path != "text")]

    for step in (4, 6):
        record(inputs := opened(step))
        assert everything(inputs.batches.sources["main"].store) == byte_ids(meant).tolist()
    assert "misread" not in messages.text
    new = open_inputs(jaxpt.load_config("c.yaml", ["run_dir=other"])).batches.sources["main"].store
    assert words(everything(new)) > set(" ".join(A).split()) and ord("<") not in everything(new)
