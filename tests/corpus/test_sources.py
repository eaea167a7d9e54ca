import gzip
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece

from jaxpt.config.data import ReadOptions, SourceConfig
from jaxpt.corpus import files, index
from jaxpt.corpus.documents import sample
from jaxpt.corpus.index import index_corpus
from jaxpt.corpus.listing import list_files
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.data.sequences import SequenceAddress, read_sequences
from jaxpt.errors import TransientError, UserError
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer, train_tokenizer
from tests.commands import invoke
from tests.corpus.stores import (
    END,
    byte_ids,
    contents,
    everything,
    jsonl,
    prose,
    write_byte_tokenizer,
)


@pytest.fixture
def stored(here, bytewise, cache):
    """Write a file, and open it as a source."""

    def open_file(name, content, tokenizer=bytewise, **options):
        locate(name).write_bytes(content)
        return open_source(SourceConfig(path=name, **options), tokenizer, cache)

    return open_file


def random_text(draw):
    awkward = ["\r\n", "\r", "\n", " ", "\t", "\0", "\ufeff", "\u2581", "\u2028", "</s>", "<s>"]
    planes = [(0x20, 0x7F), (0, 0xD800), (0xE000, 0x110000)]
    return "".join(
        draw.choice(awkward) if draw.random() < 0.3 else chr(draw.randrange(*draw.choice(planes)))
        for _ in range(draw.randint(1, 40))
    )


@pytest.mark.parametrize("kind", ["trained", "bytewise"])
@pytest.mark.parametrize("seed", range(3))
def test_any_unicode_documents_survive_prepare_read_and_decode(kind, seed, stored, bytewise):
    draw = random.Random(seed)
    texts = [random_text(draw) for _ in range(500)]
    tokenizer = train_tokenizer(prose(50, 20), 400) if kind == "trained" else bytewise
    lines = [json.dumps({"text": text}, ensure_ascii=draw.random() < 0.5) for text in texts]

    store = stored("a.jsonl", "\n".join(lines).encode(), tokenizer)

    documents = np.split(store.read(0, store.tokens), store.starts(1, store.tokens))
    assert [tokenizer.decode(ids[store.framed : -1]) for ids in documents] == texts
    assert {ids[-1] for ids in documents} == {tokenizer.end}
    assert store.framed == ({ids[0] for ids in documents} == {tokenizer.begin})


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "line", "blank_line"])
def test_any_range_has_its_tokens_starts_and_origins_across_shards(kind, stored, cache):
    texts = prose(800, 700)
    name, split, step = (f"a.{kind}", "file", 1) if "line" not in kind else ("a.txt", kind, 2)
    content = jsonl(texts) if step == 1 else "\r\n\r\n".join(texts).encode()
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), name, row_group_size=100)
        content = locate(name).read_bytes()
    store = stored(name, gzip.compress(content, 1) if "gz" in kind else content, split=split)

    ids = byte_ids(texts)
    starts = np.append(0, np.flatnonzero(ids == END)[:-1] + 1)
    edges = np.cumsum([path.stat().st_size // 2 for path in sorted(cache.rglob("*.bin"))])
    assert len(edges) > 1
    points = [0, 1, *edges, *(edges - 1), *starts[1:3], *range(2047, len(ids), 700_001)]
    for low in points:
        for high in {min(low + length, len(ids)) for length in (0, 1, 2, 9000)}:
            assert store.read(low, high).tolist() == ids[low:high].tolist()
            assert store.starts(low, high).tolist() == [at for at in starts if low <= at < high]
            numbers = np.unique(starts.searchsorted(range(low, high), side="right") - 1)
            assert store.locations(low, high) == [(name, step * n + 1) for n in numbers]
    assert np.array_equal(store.read(0, store.tokens), ids)


@pytest.mark.parametrize("joint", [" ", "\r\n", ""], ids=["words", "lines", "unbroken"])
def test_a_long_text_file_is_one_document_over_many_shards(joint, stored, cache):
    text = joint.join(["玫瑰é"] * 400_000)

    store = stored("a.txt", text.encode())

    assert len(list(cache.rglob("*.bin"))) > 1
    assert np.array_equal(store.read(0, store.tokens), byte_ids([text.replace("\r", "")]))
    assert store.starts(0, store.tokens).tolist() == [0]
    assert store.locations(0, store.tokens) == [("a.txt", 1)]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_cutting_a_long_document_leaves_no_mark_in_its_ids(name, stored):
    text = "\n".join(prose(3500, 100))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(100, 50)),
        model_prefix="llama",
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    content = text.encode() if name == "a.txt" else jsonl([text])

    store = stored(name, content, load_tokenizer("llama.model"))

    whole = sentencepiece.SentencePieceProcessor("llama.model").encode(text)
    assert np.array_equal(store.read(0, store.tokens), [1, *whole, 2])


def test_text_that_spells_the_end_token_stays_text(stored, messages):
    assert everything(stored("a.txt", b"a<|endoftext|>b")) == [*b"a<|endoftext|>b", END]
    assert "spells <|endoftext|> 1 times" in messages.text


def test_an_end_token_that_text_also_gives_is_refused(stored, bytewise):
    with pytest.raises(UserError, match="'e' also stands for text"):
        stored("a.txt", b"hello", load_tokenizer(bytewise.name, "e"))


def test_one_token_may_both_begin_and_end_documents(stored, here):
    settings = {"add_bos_token": True, "bos_token": "<|endoftext|>"}
    tokenizer = load_tokenizer(write_byte_tokenizer(here / "both", settings=settings))

    store = stored("a.jsonl", jsonl(["a", "bc"]), tokenizer)

    assert everything(store) == [END, 97, END, END, 98, 99, END]
    assert store.starts(0, 7).tolist() == [0, 3]
    assert store.starts(1, 3).tolist() == []


@pytest.mark.parametrize("end", [65_535, 65_536])
def test_ids_are_stored_in_a_type_that_holds_them(end, stored, here):
    tokenizer = load_tokenizer(write_byte_tokenizer(here / "wide", unused=end - END))

    assert everything(stored("a.txt", b"a", tokenizer)) == [97, end]


def test_the_fingerprint_follows_the_tokens_and_nothing_else(stored):
    texts = prose(500, 500)
    plain = stored("a.jsonl", jsonl(texts))

    assert stored("b.jsonl.gz", gzip.compress(jsonl(texts), 1)).fingerprint == plain.fingerprint
    texts[400], texts[401] = texts[401], texts[400]
    assert stored("a.jsonl", jsonl(texts)).fingerprint != plain.fingerprint


def test_a_cache_outlives_neither_its_corpus_nor_its_tokenizer(stored, here):
    assert everything(stored("a.txt", b"a\nb")) == [97, 10, 98, END]
    assert everything(stored("a.txt", b"a\nc")) == [97, 10, 99, END]
    assert everything(stored("a.txt", b"a\nc", split="line")) == [97, END, 99, END]

    for seed in (1, 2):
        train_tokenizer(prose(50, 20, seed), 400).save(locate("own"))
        text = prose(1, 50, seed=1)[0]
        expected = sentencepiece.SentencePieceProcessor("own/tokenizer.model").encode(text)
        assert everything(stored("a.txt", text.encode(), load_tokenizer("own"))) == [
            1,
            *expected,
            2,
        ]


def test_a_moved_corpus_keeps_its_cache_and_gives_its_new_names(stored, messages):
    stored("old.txt", b"text")

    assert stored("new.txt", b"text").locations(0, 1) == [("new.txt", 1)]
    assert messages.text.count("Tokenizing") == 1


def test_a_cache_made_with_bad_lines_allowed_does_not_excuse_them(stored, messages):
    stored("old.jsonl", jsonl(["a"]) + b"oops", max_bad=1)

    assert "rejected.jsonl: 1." in messages.text
    with pytest.raises(UserError, match=r"new.jsonl:2: invalid JSON"):
        stored("new.jsonl", jsonl(["a"]) + b"oops")


@pytest.mark.parametrize("pattern", ["*.bin", "*.idx", "*.sum", "*.src", "manifest.json"])
@pytest.mark.parametrize("fault", ["cut", "emptied", "deleted"])
def test_damaged_tokens_in_the_cache_are_made_again(pattern, fault, stored, cache, messages):
    stored("a.txt", b"text")
    [path], sound = cache.rglob(pattern), contents(cache)
    path.write_bytes(path.read_bytes()[: -2 if fault == "cut" else 0])
    if fault == "deleted":
        path.unlink()

    assert everything(stored("a.txt", b"text")) == [*b"text", END]
    assert contents(cache) == sound
    assert f"{path}: is" in messages.text and "tokenized again" in messages.text


def test_a_cache_that_is_deleted_under_a_run_is_made_again_by_the_next(stored, cache):
    store = stored("a.txt", b"text")
    shutil.rmtree(cache)

    with pytest.raises(TransientError, match=r"is gone.*run the command again"):
        everything(store)
    assert everything(stored("a.txt", b"text")) == [*b"text", END]


def test_some_unknown_text_is_a_warning_and_much_is_refused_at_every_start(stored, here, messages):
    (here / "bert").mkdir()
    (here / "bert" / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\n")
    tokenizer = load_tokenizer("bert")

    stored("known.txt", b"the cat " * 100 + b"dog", tokenizer)
    assert "unknown" not in messages.text
    stored("some.txt", b"the cat " * 11 + b"dog", tokenizer)
    assert "some.txt: 4% of its tokens are [UNK]" in messages.text
    for _ in range(2):
        with pytest.raises(UserError, match=r"thai.txt: 40% of its tokens are \[UNK\]"):
            stored("thai.txt", "the แมว the สุนัข cat ปลา cat นก".encode(), tokenizer)
    with pytest.raises(UserError, match="40% of its tokens"):
        invoke("prepare", "thai.txt", "--tokenizer", "bert", "--out", "tokens")


def test_lines_that_spell_the_end_token_divide_a_text_of_any_size(stored, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 64)
    stories = [f"{text}\n" for text in prose(200, 8)]
    store = stored("a.txt", "<|endoftext|>\n".join(stories).replace("\n", "\r\n").encode())

    assert everything(store) == byte_ids(stories).tolist()
    assert [line for _, line in store.locations(0, store.tokens)] == list(range(1, 400, 2))


def test_a_flipped_bit_is_noticed_when_it_is_read(stored, cache):
    store = stored("a.txt", b"text" * 5000)
    for pattern, offset in [("*.bin", 30_000), ("*.src", 16)]:
        [path] = cache.rglob(pattern)
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    assert store.read(0, 4).tolist() == list(b"text")
    for read in (store.read, store.starts, store.locations):
        with pytest.raises(UserError, match=r"is damaged.*checksum.*run the command again"):
            read(14_990, 15_010)
    again = stored("a.txt", b"text" * 5000)
    assert everything(again) == [*b"text" * 5000, END]
    assert again.locations(14_990, 15_010) == [("a.txt", 1)]


def test_text_and_cache_may_both_be_in_a_bucket(bytewise, tmp_path):
    texts, bucket = prose(400, 500), f"memory://{tmp_path.name}"
    locate(f"{bucket}/text/a.jsonl").write_bytes(jsonl(texts))

    store = open_source(SourceConfig(path=f"{bucket}/text"), bytewise, locate(f"{bucket}/cache"))

    assert np.array_equal(store.read(0, store.tokens), byte_ids(texts))
    assert store.locations(store.tokens - 1, store.tokens) == [(f"{bucket}/text/a.jsonl", 400)]


def test_threads_share_a_store_with_more_shards_than_may_be_open(here, bytewise, cache):
    for number in range(300):
        np.array([number % 256, END], "<u2").tofile(f"{number:03}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        store = open_source(SourceConfig(path="*.bin", format="nanogpt"), bytewise, cache)
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda n: store.read(2 * n, 2 * n + 1)[0], range(300)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert found == [number % 256 for number in range(300)]


def test_a_script_with_no_main_guard_runs_once_with_worker_processes(here, bytewise, cache):
    texts = prose(800, 500)
    (here / "a.jsonl").write_bytes(jsonl(texts))
    (here / "script.py").write_text(f"""
from jaxpt.config.data import SourceConfig
from jaxpt.corpus import prepare, sources
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
print("started")
prepare._WORTH_PROCESSES = 0
tokenizer, cache = load_tokenizer({bytewise.name!r}), locate({str(cache)!r})
print(sources.open_source(SourceConfig(path="a.jsonl"), tokenizer, cache).tokens)
""")

    printed = subprocess.check_output([sys.executable, "script.py"], text=True)

    assert printed.split() == ["started", str(len(byte_ids(texts)))]


def test_a_trained_tokenizer_is_cached_by_its_text_and_size(here, cache, messages):
    def fingerprint(name, seed, size):
        (here / name).write_bytes(jsonl(prose(50, 20, seed)))
        return tokenizer_for([SourceConfig(path=name)], size, cache).fingerprint

    first = fingerprint("a.jsonl", 1, 400)

    assert fingerprint("b.jsonl", 1, 400) == first
    assert messages.text.count("Training a tokenizer") == 1
    assert len({first, fingerprint("a.jsonl", 2, 400), fingerprint("a.jsonl", 1, 401)}) == 3


def test_the_sample_is_bounded_and_even_within_files_and_between_sources(here):
    (here / "long.txt").write_text("".join(f"{letter * 7} " * 250_000 for letter in "abc"))
    (here / "short.jsonl").write_bytes(jsonl(["z" * 1000] * 1500))
    corpora = [
        index_corpus(list_files([name]), ReadOptions()) for name in ("long.txt", "short.jsonl")
    ]

    text = "".join(sample(corpora, vocab_size=2000))

    assert 1_990_000 < len(text) <= 2_000_000
    assert text.count("z") == 1_000_000
    assert [text.count(letter) for letter in "abc"] == pytest.approx([875_000 / 3] * 3, rel=0.05)


def test_the_sample_does_not_depend_on_the_line_endings(here):
    text = "\n".join(prose(30_000, 10))
    (here / "unix.txt").write_bytes(text.encode())
    (here / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

    unix, windows = (
        index_corpus(list_files([f"{n}.txt"]), ReadOptions()) for n in ("unix", "windows")
    )

    assert sample([unix], 2000) == sample([windows], 2000)


def test_text_is_hashed_again_only_once_it_has_changed_even_if_its_date_is_set_back(
    here, bytewise, cache, monkeypatch
):
    def ids():
        return everything(open_source(SourceConfig(path="a.txt"), bytewise, cache))[:3]

    monkeypatch.setattr(index, "_SETTLED_SECONDS", 0.02)
    hashings = mock.Mock(wraps=index._index_files)
    monkeypatch.setattr(index, "_index_files", hashings)
    for count, text in enumerate([b"abc", b"xyz"], start=1):
        (here / "a.txt").write_bytes(text)
        os.utime("a.txt", (0, 0))
        time.sleep(0.05)
        assert list(ids()) == list(ids()) == list(text)
        assert hashings.call_count == count

    (memo,) = (cache / "surveys").iterdir()
    memo.write_bytes(memo.read_bytes().replace(b'"text"', b'"jsonl"'))
    assert list(ids()) == list(b"xyz")


def test_rows_in_a_bucket_take_one_request_each_and_one_for_each_shards_checksums(
    here, bytewise, monkeypatch
):
    (here / "a.txt").write_text("\n".join(prose(400, 500)))
    source, bucket = SourceConfig(path="a.txt", split="line"), locate(f"memory://{here.name}")
    local, remote = (open_source(source, bytewise, cache) for cache in (locate("cache"), bucket))
    requests = mock.Mock(wraps=bucket.fs.cat_file)
    monkeypatch.setattr(bucket.fs, "cat_file", requests)
    for first in (0, 9000):
        expected, found = (
            read_sequences(
                [
                    SequenceAddress(store, [(at, at + 4097)], 0)
                    for at in range(first, 160_000, 20_000)
                ]
            )
            for store in (local, remote)
        )
        np.testing.assert_equal(found, expected)
    assert Counter(call.args[0][-4:] for call in requests.mock_calls) == {".bin": 16, ".sum": 1}
