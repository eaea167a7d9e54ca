"""Held-out text is a fair sample, and is never trained on.

Every word of these texts is a token, and is chosen at random. So four in a row name their place,
and the tests know text by those, not by jaxpt's hashes.
"""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sentencepiece

import jaxpt
from jaxpt import UserError
from jaxpt.corpus import files, index, prepare
from jaxpt.corpus.shards import edges_in
from jaxpt.corpus.store import TokenStore
from jaxpt.data.sequences import read_sequences
from jaxpt.job.inputs import open_inputs
from jaxpt.job.wiring import open_evaluations
from jaxpt.runs.folder import RunDir
from jaxpt.system.files import locate
from tests import toy
from tests.commands import invoke
from tests.corpus.stores import write_byte_tokenizer

WORDS, SPECIAL = 2000, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CONFIG = """\
run_dir: run
tokenizer: {path: words}
model: {layers: 1, width: 8, heads: 2}
data: {seq_len: 256, sources: text}
train: {steps: 4, batch_size: 8}
eval: {holdout: 0.1}
"""


@pytest.fixture(autouse=True)
def _words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words").mkdir()
    Path("words/vocab.txt").write_text("\n".join([*SPECIAL, *(f"w{n}" for n in range(WORDS))]))
    Path("c.yaml").write_text(CONFIG)


def text(rng, words):
    return " ".join(f"w{n}" for n in rng.integers(WORDS, size=words))


def write_texts(folder, texts, prefix=""):
    Path(folder).mkdir(exist_ok=True)
    for number, each in enumerate(texts):
        Path(folder, f"{prefix}{number:04}.txt").write_text(each)


def opened(*keys, earlier=None, step=0):
    config = jaxpt.load_config("c.yaml", keys)
    return config, open_inputs(config, earlier and RunDir.open(earlier), step)


def recorded(*keys, **options):
    """As a run's start records them. No weights are needed to go on in the data."""
    config, inputs = opened(*keys, **options)
    (run := RunDir(locate(config.run_dir))).path.mkdir()
    run.write(config.model_dump(mode="json"), {**inputs.record(), "starts": []})
    run.save_tokenizer(inputs.tokenizer)
    return inputs


def phrases(rows):
    """Each four words in a row that the model is asked to follow."""
    found = set()
    for row in rows:
        grams = np.lib.stride_tricks.sliding_window_view(row.targets * (row.weights > 0), 4)
        found.update((grams[grams.min(1) >= len(SPECIAL)] @ 4096 ** np.arange(4)).tolist())
    return found


def trained(inputs):
    sources = inputs.batches.sources
    draws = [(name, n) for name, rows in sources.items() for n in range(2 * rows.per_epoch)]
    return phrases(inputs.batches.sequences(draws))


def scored(inputs, *names):
    names = names or inputs.batches.sources
    return phrases(row for name in names for row in inputs.batches.held_out(name, 10**6))


def words_in(inputs, part, name="main"):
    """Of a source's "training" or "held_out" text, whatever the tokenizer."""
    source = inputs.batches.sources[name]
    text = getattr(source.division, part)
    parts = (inputs.tokenizer.decode(source.store.read(*at)) for at in text.spans(0, text.tokens))
    return re.findall(r"w\d+", " ".join(parts).lower())


@pytest.mark.parametrize("seed", range(4))
def test_no_held_out_text_is_trained_on(seed):
    rng = np.random.default_rng(seed)
    texts = [text(rng, words) for words in rng.choice([10, 60, 300, 3000], 40)]

    def some(count):
        return [texts[n] for n in rng.choice(len(texts), count)]

    write_texts("text", texts[:20])
    write_texts("text", texts[:8], "copy of ")
    toy.write_corpus(Path("other.jsonl"), some(15) + [text(rng, 100) for _ in range(30)])
    jaxpt.prepare(some(30), tokenizer="words", out="tokens")
    toy.write_corpus(Path("late.jsonl"), texts + [text(rng, 100) for _ in range(30)])
    # The cap gives each source another share.
    keys = ["data.sources={a: text, b: other.jsonl, c: tokens}", "eval.max_tokens=1500"]
    first = recorded(*keys)
    assert all(scored(first, name) for name in "abc")
    assert not scored(first) & trained(first)

    bytewise = f"tokenizer.path={write_byte_tokenizer(Path('bytes'))}"
    rival = opened(bytewise, "data.sources={a: text, b: other.jsonl}", keys[1])[1]
    for name in "ab":
        assert words_in(rival, "held_out", name) == words_in(first, "held_out", name)

    keys += ["data.sources.d={path: late.jsonl, weight: 0}", "eval.max_tokens=9000"]
    keys += ["data.stages=[{start_step: 3, weights: {d: 1}}]"]
    branch = recorded(*keys, "run_dir=branch", earlier="run", step=2)
    assert (scored(branch, *"abc"), bool(scored(branch, "d"))) == (scored(first), True)
    assert not scored(branch) & (trained(branch) | trained(first))
    resumed = opened(*keys, "run_dir=branch", "eval.max_tokens=1", earlier="branch", step=3)[1]
    assert resumed.record() == branch.record()

    write_texts("text", [text(rng, 200) for _ in range(20)], "added ")
    keys = ["data.sources={a: text, renamed: tokens}", f"eval.holdout={rng.choice([0.02, 0.4])}"]
    follower = opened(*keys, "run_dir=follower", "init_from=run")[1]
    assert scored(follower, "a") and scored(follower, "renamed") == scored(first, "c")
    assert not (scored(follower) | scored(first)) & trained(follower)
    assert not scored(follower) & trained(first)


@pytest.mark.parametrize("max_tokens", [1500, 10**6])
def test_every_tokenizer_holds_out_and_scores_the_same_text(max_tokens):
    rng = np.random.default_rng(0)
    # Only some tokenizers keep capitals and runs of white space.
    texts = [text(rng, words) for words in rng.choice([10, 300, 9000], 20)]
    texts = [each.replace(" w1", "\n\n W1").replace(" w2", "   w2") for each in texts]
    texts.append("w1 w2  " * 3000)  # It has no edge of its own choosing.
    write_texts("text", texts)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text(rng, 20) for _ in range(200)),
        model_prefix="lossy",
        vocab_size=60,
        normalization_rule_name="nmt_nfkc_cf",
        minloglevel=2,
    )
    tokenizers = ["words", write_byte_tokenizer(Path("bytes")), "lossy.model"]
    choices = [f"tokenizer.path={path}" for path in tokenizers] + ["tokenizer={vocab_size: 300}"]
    runs = [opened(choice, f"eval.max_tokens={max_tokens}") for choice in choices]

    first = runs[0][1]
    assert len(words_in(first, "held_out")) > 300
    for _, inputs in runs:
        source = inputs.batches.sources["main"]
        assert words_in(inputs, "held_out") == words_in(first, "held_out")
        assert words_in(inputs, "training") == words_in(first, "training")
        targets = sum(each.weights.sum() for each in inputs.batches.held_out("main", max_tokens))
        assert targets >= source.held_out - len(
            source.division.held_out.spans(0, source.held_out)
        ) - len(texts)
        # Cutting the text has not changed its ids.
        ids, tokenizer = source.store.read(0, source.store.tokens), inputs.tokenizer
        whole = [id_ for each in texts for id_ in tokenizer.encode(each)]
        assert ids[~np.isin(ids, [tokenizer.begin, tokenizer.end])].tolist() == whole
    assert len({str(open_evaluations(*run)[0].scored_on(1)) for run in runs}) == 1


def test_a_run_that_adds_tokens_to_its_parents_keeps_out_what_that_held_out():
    rng = np.random.default_rng(0)
    texts = [text(rng, words).replace(" w7 ", " <a> ") for words in rng.choice([900, 6000], 20)]
    write_texts("text", texts)
    parent = recorded()
    keys = ["tokenizer.add_tokens=[<a>]", "data.sources.main={path: text, special_tokens: parse}"]
    follower = opened(*keys, "run_dir=follower", "init_from=run", "eval.holdout=0.01")[1]

    assert (
        parent.record()["sources"]["main"]["tokens"]
        != follower.record()["sources"]["main"]["tokens"]
    )
    assert words_in(follower, "held_out") == words_in(parent, "held_out") != []
    assert words_in(follower, "training") == words_in(parent, "training")


def test_other_text_with_the_same_tokens_does_not_move_what_a_run_holds_out():
    write_texts("text", [book := text(np.random.default_rng(0), 20_000)])
    recorded()
    write_texts("text", [book.upper()])
    with pytest.raises(UserError, match="Give the text as it was"):
        opened(earlier="run", step=2)


@pytest.mark.parametrize("tokenizer", ["words", "bytes"])
def test_a_book_has_the_same_stretches_wherever_it_stands_and_however_shards_divide_it(
    tokenizer, monkeypatch
):
    write_byte_tokenizer(Path("bytes"))
    Path("c.yaml").write_text(CONFIG.replace("path: words", f"path: {tokenizer}"))
    rng = np.random.default_rng(0)
    book = text(rng, 40_000)
    write_texts("text", [book])
    whole = opened()[1].batches.sources["main"].store
    for module, name in [(files, "BLOCK_BYTES"), (prepare, "_BATCH_CHARACTERS")]:
        monkeypatch.setattr(module, name, 1 << 12)
    corpus = index._index_files
    monkeypatch.setattr(
        "jaxpt.corpus.index._index_files",
        lambda *given: index.Corpus(**vars(corpus(*given)) | {"piece_bytes": 1 << 12}),
    )
    write_texts("divided", [book])
    write_texts("prefaced", [f"{text(rng, 77)} {book}"])
    inputs = opened("data.sources={a: divided, b: prefaced}")[1]
    divided, prefaced = (rows.store for rows in inputs.batches.sources.values())
    found = [store.stretches.below(1 << 52) for store in (whole, divided, prefaced)]

    assert len(divided._shards) > 20 and found[0].tolist() == found[1].tolist()
    lengths = found[0]["stop"] - found[0]["start"]
    assert lengths.sum() == whole.tokens and found[0]["bytes"].max() < 14_000
    assert len(np.setdiff1d(found[0]["hash"], found[2]["hash"])) <= 2


def test_where_stretches_end_never_changes():
    """Stored runs name their held-out text by them. These values may not be updated."""
    content = " ".join(f"w{n * n % 9973}" for n in range(50_000)).encode()
    edges = edges_in(content, np.array([0, len(content)]))
    assert (len(edges), edges[1:4].tolist(), edges.sum()) == (87, [3071, 4280, 6352], 12914167)


def test_held_out_text_comes_from_all_over_and_is_little_more_than_is_scored(monkeypatch):
    rng = np.random.default_rng(0)
    jaxpt.prepare((text(rng, 8) for _ in range(4000)), tokenizer="words", out="tokens")
    monkeypatch.setattr("jaxpt.corpus.sources.check_unknown", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(TokenStore, "read", None)  # Opening reads no token.
        inputs = opened("data.sources=tokens", "eval.max_tokens=2000")[1]
    rows = inputs.batches.sources["main"]

    starts = [start for start, _ in rows.division.held_out.spans(0, rows.held_out)]
    assert 7900 < len(" ".join(words_in(inputs, "held_out"))) - rows.held_out // 10 <= 8000
    assert np.histogram(starts, 4, (0, 40_000))[0].min() > 25


def test_a_host_reads_only_its_own_held_out_sequences_and_only_once():
    write_texts("text", [text(np.random.default_rng(0), 20_000)])
    batches = opened()[1].batches
    with mock.patch("jaxpt.data.held_out.read_sequences", wraps=read_sequences) as read:
        for _ in range(2):
            found = [
                each is not None for each in batches.held_out("main", 10**6, lambda n: n % 3 == 0)
            ]
            assert found[:6] == [1, 0, 0] * 2
    assert [len(call.args[0]) for call in read.mock_calls] == [sum(found), 0]


def test_a_lower_max_tokens_scores_less_of_what_a_run_holds_out():
    write_texts("text", [text(np.random.default_rng(0), 20_000)])
    # 1,000 bytes are under 200 of these words.
    assert len(list(opened()[1].batches.held_out("main", max_tokens=250))) == 1


def test_other_tools_tokens_give_even_windows_and_may_not_overlap_in_part():
    Path("ids").mkdir()
    for name, ids in zip(
        "ab", np.random.default_rng(0).integers(5, 2005, (2, 20_000)), strict=True
    ):
        np.append(ids[1:], 3).astype("<u2").tofile(f"ids/{name}.bin")
    source = "{path: ids, format: nanogpt}"
    inputs = opened(f"data.sources={{all: {source}, again: {source}}}")[1]

    held_out = inputs.batches.sources["all"].division.held_out
    assert held_out.spans(0, 4000) == [(at, at + 1000) for at in range(4500, 40_000, 10_000)]
    assert not scored(inputs) & trained(inputs)
    with pytest.raises(UserError, match="the sources all and a overlap"):
        opened(f"data.sources={{all: {source}, a: {{path: ids/a.bin, format: nanogpt}}}}")


def test_a_damaged_list_of_stretches_is_noticed():
    jaxpt.prepare([f"w{n}" for n in range(999)], tokenizer="words", out="tokens")
    content = bytearray((path := Path("tokens/00000-000.hsh")).read_bytes())
    content[8] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"00000-000.hsh: is damaged"):
        opened("data.sources=tokens")


@pytest.mark.parametrize("words", [5, 2000])
def test_a_set_that_prepared_tokens_were_made_from_is_refused_whatever_its_size(words, monkeypatch):
    rng = np.random.default_rng(0)
    write_texts("text", [text(rng, 2000), text(rng, words)])
    shutil.copy("text/0001.txt", "copy.txt")
    with monkeypatch.context() as patch:  # Here the file is divided, and in the set it is not.
        patch.setattr(files, "BLOCK_BYTES", 1 << 10)
        ranges = index._spans_of
        patch.setattr(index, "_spans_of", lambda options, _, *rest: ranges(options, 1024, *rest))
        invoke("prepare", "text", "--tokenizer", "words", "--out", "tokens")
    shutil.rmtree("text")
    with pytest.raises(UserError, match=r"would be trained on.*reads text/0001.txt"):
        open_evaluations(*opened("data.sources=tokens", "eval.sets=copy.txt"))


def test_a_set_whose_documents_a_source_has_in_another_file_is_refused():
    rng = np.random.default_rng(0)
    texts = [f"w{n} w{n + 1} w9" for n in rng.permutation(range(1000, 1999))[:200]]
    write_texts("text", texts[:150])
    toy.write_corpus(Path("half.jsonl"), texts[100:])
    toy.write_corpus(Path("few.jsonl"), texts[148:])
    open_evaluations(*opened("eval.sets=few.jsonl"))
    with pytest.raises(UserError, match="50% of its text would be trained on"):
        open_evaluations(*opened("eval.sets=half.jsonl"))
    recorded("eval.sets=few.jsonl")
    with pytest.raises(UserError, match="50% of its text would be trained on"):
        open_evaluations(*opened("eval.sets=half.jsonl", earlier="run", step=2))


def test_a_run_scores_none_of_a_source_that_its_parent_has_trained_on_all_of():
    rng = np.random.default_rng(0)
    write_texts("text", [text(rng, 20_000)])
    write_texts("unread", [text(rng, 20_000)])
    sources = "data.sources={main: text, unread: {path: unread, weight: 0}}"
    parent = recorded(sources, "eval.holdout=0").batches.sources["main"]
    follower = opened(sources, "run_dir=follower", "init_from=run/checkpoints/3")[1]

    assert not scored(follower, "main") and scored(follower, "unread")
    assert follower.batches.sources["main"].spans(0) == parent.spans(3 * 8)


def test_one_dataset_serves_as_a_source_and_as_a_set_by_its_splits():
    rng = np.random.default_rng(0)
    Path("text").mkdir()
    for split in ("train", "validation"):
        toy.write_corpus(Path(f"text/{split}.jsonl"), [text(rng, 50) for _ in range(20)])
    config, inputs = opened("eval.sets=text")
    open_evaluations(config, inputs)  # It would refuse a set that is trained on.
    store = inputs.batches.sources["main"].store
    assert {file for file, _ in store.locations(0, store.tokens)} == {"text/train.jsonl"}


def test_a_run_from_anothers_weights_goes_on_in_the_text_unless_it_has_another_seed():
    write_texts("text", [text(np.random.default_rng(0), 20_000)])
    parent = recorded().batches.sources["main"]
    keys = ["run_dir=follower", "init_from=run/checkpoints/3", "data.sources={renamed: text}"]

    def first_rows(*more):
        rows = opened(*keys, *more)[1].batches.sources["renamed"]
        return [rows.spans(n) for n in range(8)]

    assert first_rows() == [parent.spans(3 * 8 + n) for n in range(8)] != first_rows("seed=1")
    recorded(*keys)
    shutil.rmtree("run")
    again = open_inputs(jaxpt.load_config("follower"), RunDir.open("follower"), step=1)
    assert again.batches.sources["renamed"].spans(0) == parent.spans(3 * 8)
    assert json.loads(Path("follower/run.json").read_text())["format_version"] == 3


def test_tokens_that_list_no_digests_are_known_by_the_names_of_files_that_are_read():
    rng = np.random.default_rng(0)
    for out in ("a", "b"):  # Two texts of one name, as commit f0942b4 prepared them.
        write_texts("text", [text(rng, 2000)])
        invoke("prepare", "text", "--tokenizer", "words", "--out", out)
        manifest = json.loads((path := Path(out, "manifest.json")).read_text())
        del manifest["file_digests"], manifest["seams"]
        path.write_text(json.dumps(manifest))

    inputs = opened("data.sources={a: a, b: b}")[1]
    assert scored(inputs) and not scored(inputs) & trained(inputs)
    write_texts("text", [text(rng, 20)], "more ")
    with pytest.raises(UserError, match=r"would be trained on.*reads text/0000.txt"):
        open_evaluations(*opened("data.sources=b", "eval.sets=text"))
