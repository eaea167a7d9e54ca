"""Real corpora, real tokenizers, and the tools whose formats we read and write."""

import gzip
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from jaxpt.config.data import ReadOptions, SourceConfig
from jaxpt.corpus.documents import read_texts
from jaxpt.corpus.sources import open_source
from jaxpt.errors import UserError
from jaxpt.tokenizer import load_tokenizer
from tests.commands import hub_tokenizer, jaxpt, peer_python, public_data
from tests.corpus import stores
from tests.corpus.stores import jsonl

pytestmark = pytest.mark.peers

GPT2, XLMR = "openai-community/gpt2", "FacebookAI/xlm-roberta-base"
READ_WITH_MEGATRON = """
import json, sys
from megatron.core.datasets.indexed_dataset import IndexedDataset
datasets = [IndexedDataset(prefix) for prefix in sys.argv[1:]]
print(json.dumps([[[ids.tolist() for ids in d[:]], d.document_indices.tolist()] for d in datasets]))
"""


@pytest.fixture(scope="module")
def xlmr_folder():
    return hub_tokenizer(XLMR)


@pytest.fixture(scope="module")
def tokenizers(xlmr_folder):
    return {GPT2: load_tokenizer(GPT2), XLMR: load_tokenizer(xlmr_folder)}


@pytest.fixture
def opened(tokenizers, xlmr_folder, here, cache):
    (here / XLMR).parent.mkdir()
    (here / XLMR).symlink_to(xlmr_folder)  # datatrove's files name their tokenizer.
    return lambda path, tokenizer=tokenizers[GPT2], **options: open_source(
        SourceConfig(path=str(path), **options), tokenizer, cache
    )


def documents_of(store):
    parts = np.split(store.read(0, store.tokens), store.starts(1, store.tokens))
    return [ids.tolist() for ids in parts]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", jsonl(["", "Hello", ""]), [15496]),
        ("a.jsonl", b"\xef\xbb\xbf" + jsonl(["Hello"]), [15496]),
        ("a.txt", b"\xef\xbb\xbfHello", [15496]),
        ("a.txt", b"a\r\nb", [64, 198, 65]),
        ("a.txt", b"a<|endoftext|>b", [64, 27, 91, 437, 1659, 5239, 91, 29, 65]),
    ],
)
def test_gpt2_gives_its_known_ids(name, content, expected, here, opened):
    (here / name).write_bytes(content)

    assert documents_of(opened(name)) == [[*expected, 50256]]


def test_a_llama_style_document_has_one_begin_and_one_end_token(here, opened):
    (here / "a.txt").write_text("Hello world")
    mistral = load_tokenizer(public_data("tokenizers/mistral-v1.model"))

    assert documents_of(opened("a.txt", mistral)) == [[1, 22557, 1526, 2]]


@pytest.mark.parametrize(
    ("name", "tokens"), [("shakespeare/input.txt", 338_025), ("wikitext2/test.txt", 295_877)]
)
def test_a_text_of_several_blocks_has_its_known_count_and_decodes(name, tokens, opened, tokenizers):
    [ids] = documents_of(opened(public_data(name)))

    assert len(ids) == tokens + 1
    assert tokenizers[GPT2].decode(ids[:-1]) == public_data(name).read_text(encoding="utf-8")


def test_real_corpora_give_the_documents_that_their_own_readers_do():
    def read(name, **options):
        return stores.read(str(public_data(name)), **options)

    def texts(content):
        return [text for line in content.splitlines() if (text := json.loads(line)["text"])]

    dolma, wiki = "jsonl/dolma_000.json.gz", public_data("jsonl/wikiextractor_en/AA/wiki_02")
    files = sorted(public_data("parquet").iterdir())
    train, validation = (pq.read_table(path)["text"].to_pylist() for path in files)
    assert read(dolma) == texts(gzip.decompress(public_data(dolma).read_bytes()))
    assert read("jsonl/wiki_02.recompressed.jsonl.zst") == texts(wiki.read_bytes())
    assert read("parquet") == read("parquet/*.parquet") == train
    scored = read_texts([str(public_data("parquet"))], ReadOptions())
    assert [text for _, text in scored] == validation
    assert len(read("jsonl/wikiextractor_en")) == 105
    assert len(read("latin")) == 319
    assert not read("multilingual/xquad_ru.txt", split="blank_line")[0].startswith("\ufeff")
    with pytest.raises(UserError, match='zst:1: there is no "text"'):
        read("jsonl/dolma_formats_test.jsonl.zst")


def test_megatron_reads_our_shards_which_equal_its_own(here, opened, tokenizers):
    for out, name in [("gpt2", GPT2), ("xlmr", XLMR)]:
        jaxpt("prepare", public_data("megatron/source.jsonl"), "--tokenizer", name, "--out", out)
    (here / "read.py").write_text(READ_WITH_MEGATRON)

    printed = peer_python("read.py", "gpt2/00000-000", "xlmr/00000-000")

    narrow, wide = json.loads(printed.splitlines()[-1])
    assert narrow == [documents_of(opened("gpt2")), list(range(44))]
    assert wide == [documents_of(opened("xlmr", tokenizers[XLMR])), list(range(44))]
    for suffix in ("bin", "idx"):
        theirs = public_data(f"megatron/gpt2_text_document.{suffix}").read_bytes()
        assert (here / f"gpt2/00000-000.{suffix}").read_bytes() == theirs


@pytest.mark.parametrize(
    ("path", "name", "tokens"),
    [
        ("megatron/gpt2_text_document", GPT2, 41_020),
        ("datatrove/gpt2", GPT2, 41_020),
        ("megatron/xlmr_int32_text_document.bin", XLMR, 45_353),
        ("datatrove/xlmr_uint32", XLMR, 45_353),
    ],
)
def test_their_tokens_are_the_documents_that_we_make(path, name, tokens, opened, tokenizers):
    theirs = opened(public_data(path), tokenizers[name])
    ours = opened(public_data("megatron/source.jsonl"), tokenizers[name])

    assert theirs.tokens == tokens
    assert documents_of(theirs) == [ids[ours.framed :] for ids in documents_of(ours)]


def test_an_old_megatron_corpus_opens_with_its_own_vocabulary_only(opened):
    folder = public_data("megatron/legacy")

    store = opened(folder, load_tokenizer(folder))

    assert store.tokens == 1_361_845
    assert [ids[-1] for ids in documents_of(store)] == [4999] * 1000
    with pytest.raises(UserError, match="end with id 4999"):
        opened(folder)


@pytest.mark.parametrize(
    ("path", "name", "cause"),
    [
        ("datatrove/gpt2", XLMR, "was made with openai-community/gpt2"),
        ("datatrove/xlmr_uint32", GPT2, "was made with FacebookAI/xlm-roberta-base"),
        ("megatron/gpt2_text_document", XLMR, "end with id 50256"),
        ("megatron/xlmr_int32_text_document", GPT2, "the tokenizer has 50257 tokens"),
    ],
)
def test_their_tokens_are_refused_with_the_wrong_tokenizer(path, name, cause, opened, tokenizers):
    with pytest.raises(UserError, match=cause):
        opened(public_data(path), tokenizers[name])
