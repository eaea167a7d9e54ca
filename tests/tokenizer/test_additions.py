"""New special tokens, and sources that spell them."""

import numpy as np
import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.config.data import SourceConfig
from jaxpt.corpus.sources import open_source
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from jaxpt.tokenizer.tokenizer import with_tokens
from tests import toy
from tests.commands import invoke
from tests.tokenizer import samples

NEW = ["<think>", "</think>"]


@pytest.fixture(params=["sentencepiece", "byte pairs"])
def base(request, tmp_path):
    if request.param == "sentencepiece":
        return samples.trained()
    samples.write_byte_pairs(tmp_path / "base")
    return load_tokenizer(tmp_path / "base")


def stored(tokenizer, texts, folder, **options):
    source = SourceConfig(path=str(toy.write_corpus(folder / "a.jsonl", texts)), **options)
    store = open_source(source, tokenizer, locate(folder / "cache"))
    documents = np.split(store.read(0, store.tokens), store.starts(1, store.tokens))
    assert len(store.locations(0, store.tokens)) == len(documents)
    return [each.tolist() for each in documents]


def test_added_tokens_take_the_next_ids_and_stay_text_unless_parsed(base, tmp_path):
    with_tokens(base, NEW).save(locate(tmp_path / "saved"))
    grown, text = load_tokenizer(tmp_path / "saved"), "the<think>he</think>"
    size, begin = base.vocab_size, [] if base.begin is None else [base.begin]

    assert grown.decode([size, size + 1]) == "".join(NEW) and grown.vocab_size == size + 2
    assert with_tokens(grown, NEW).fingerprint == grown.fingerprint != base.fingerprint
    assert stored(grown, [text], tmp_path) == [[*begin, *base.encode(text), base.end]]
    parsed = [*begin, *base.encode("the"), size, *base.encode("he"), size + 1, base.end]
    assert stored(grown, [text], tmp_path, special_tokens="parse") == [parsed]
    with pytest.raises(UserError, match=r"'e' is token \d+ of .* already"):
        with_tokens(base, ["e"])


def test_a_parsed_end_token_ends_a_document_and_no_frame_is_doubled(base, tmp_path, messages):
    ids = [] if base.begin is None else [base.begin]
    begin, end = base.decode(ids), base.decode([base.end])
    found = stored(base, [f"{begin}a{end}", f"b{end}{begin}c"], tmp_path, special_tokens="parse")
    assert found == [[*ids, *base.encode(letter), base.end] for letter in "abc"]
    assert "1 times. Each ends a document" in messages.text


def test_tokens_prepared_before_the_addition_still_serve(base, tmp_path):
    counts = jaxpt.prepare(["the he"], tokenizer=base, out=tmp_path / "tokens")
    source, cache = SourceConfig(path=str(tmp_path / "tokens")), locate(tmp_path / "cache")
    assert open_source(source, with_tokens(base, NEW), cache).tokens == counts["tokens"]


def test_a_models_table_grows_and_its_export_knows_the_tokens(config, finished, tmp_path):
    invoke("export", finished, "--format", "hf", "--out", tmp_path / "before")
    keys = [f"init_from={tmp_path}/before", f"tokenizer.add_tokens={NEW}", "train.steps=1"]
    toy.train(config, *keys, "train.skip_steps=[1]")
    old, new = jaxpt.load(finished), jaxpt.load(tmp_path / "run")
    size = old.tokenizer.vocab_size
    before, after = old.logits("arma virum"), new.logits("arma virum")

    np.testing.assert_allclose(after[:, :size], before, atol=1e-5)
    np.testing.assert_allclose(
        after[:, size:], before.mean(1, keepdims=True).repeat(2, 1), atol=1e-5
    )
    assert new.generate("<think>", tokens=0, special_tokens="parse") == "<think>"
    invoke("export", tmp_path / "run", "--format", "hf", "--out", tmp_path / "after")
    assert load_tokenizer(tmp_path / "after").parse_batch(NEW) == [[size], [size + 1]]
