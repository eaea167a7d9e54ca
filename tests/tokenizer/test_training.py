import pickle

import pytest
import sentencepiece

from jaxpt.errors import UserError
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer, train_tokenizer
from tests.tokenizer.samples import PROSE, awkward_texts, trained


def test_any_text_comes_back_exactly_and_spells_no_special_token():
    tokenizer = trained()
    texts = ["rosā 玫瑰\t", *awkward_texts(2000, extra=["▁", "▅", "</s>", "<s>", "<mask>"])]

    for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
        assert tokenizer.decode(ids) == text
        assert tokenizer.special_ids.isdisjoint(ids)
        assert tokenizer.token_bytes[ids].sum() == len(text.encode())


def test_a_space_comes_back_though_the_text_that_was_learned_had_none(monkeypatch):
    monkeypatch.setattr("jaxpt.tokenizer.sentencepiece.COMPILES", False)
    tokenizer = train_tokenizer(["acgtgtcaacgt" * 50], 280)

    assert tokenizer.decode(tokenizer.encode("a c▁g")) == "a c▁g"


def test_the_ids_are_those_of_sentencepiece_itself(tmp_path):
    trained().save(locate(tmp_path))
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    texts = [PROSE, *(" " * n + "self" for n in range(40)), *awkward_texts(2000)]

    assert [list(ids) for ids in trained().encode_batch(texts)] == reference.encode(texts)


def test_it_has_the_tokens_that_a_masked_model_needs():
    tokenizer = trained()
    roles = [tokenizer.begin, tokenizer.mask, tokenizer.end]

    assert tokenizer.vocab_size == 500
    assert tokenizer.decode(roles) == "<s><mask></s>"
    assert tokenizer.token_bytes[roles].tolist() == [0, 0, 0]


def test_the_fingerprint_follows_the_content(tmp_path):
    trained().save(locate(tmp_path))
    same = [
        train_tokenizer([PROSE], 500),
        load_tokenizer(str(tmp_path)),
        load_tokenizer(str(tmp_path / "tokenizer.model")),
        pickle.loads(pickle.dumps(trained())),
    ]

    assert {tokenizer.fingerprint for tokenizer in same} == {trained().fingerprint}
    assert train_tokenizer([PROSE.upper()], 500).fingerprint != trained().fingerprint


@pytest.mark.parametrize("start", ["ab " * 4000, "ab" * 40_000, "▅"], ids=["line", "word", "mark"])
def test_the_end_of_every_document_is_learned_from(start):
    tokenizer = train_tokenizer([start + " zyx" * 500], 290)

    assert len(tokenizer.encode(" zyx")) == 1


def test_blank_lines_are_learned():
    tokenizer = train_tokenizer(["arma.\n\nvirum.\n\n" * 50], 290)

    assert len(tokenizer.encode(".\n\n")) < 3


@pytest.mark.parametrize("size", [262, 300])
def test_characters_that_the_vocabulary_has_no_room_for_are_stored_as_bytes(size):
    text = "".join(f"{chr(0x4E00 + n)} a-z] " for n in range(500))
    tokenizer = train_tokenizer([text], size)

    assert tokenizer.vocab_size <= size
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer.encode(text[-7])) == 3
    assert len(tokenizer.encode(" a")) == (1 if size == 300 else 2)


def test_an_alphabet_that_would_just_fit_still_leaves_half_of_the_tokens_to_merges():
    letters = [chr(0x4E00 + n) for n in range(90)]
    words = ["".join(letters[n : n + 4]) for n in range(0, 48, 4)]
    pieces = train_tokenizer([" ".join(words * 20 + letters)], 361).vocabulary.pieces[261:]

    assert sum(len(piece) == 1 for piece in pieces) == 50
    assert sum(piece.lstrip("▁") in words for piece in pieces) >= len(words)


def test_a_vocabulary_that_the_text_cannot_fill_has_its_real_size_stated(messages):
    tokenizer = train_tokenizer([PROSE[:1000]], 5000)

    assert tokenizer.vocab_size < 5000
    assert f"only {tokenizer.vocab_size} of the 5000" in messages.text


@pytest.mark.parametrize(
    ("documents", "size", "message"),
    [
        (["abc"], 100, "256 bytes and 5 special tokens take 261"),
        (["", " \n"], 500, "no text"),
    ],
)
def test_what_cannot_be_trained_is_explained(documents, size, message):
    with pytest.raises(UserError, match=message):
        train_tokenizer(documents, size)


def test_an_error_in_reading_the_documents_reaches_the_user():
    def documents():
        yield "arma"
        raise UserError("wiki:2: invalid JSON")

    with pytest.raises(UserError, match=r"^wiki:2"):
        train_tokenizer(documents(), 300)


def test_a_lone_surrogate_is_refused_with_its_place():
    with pytest.raises(UserError, match="not UTF-8, at character 3"):
        trained().encode("ab\udc92")
