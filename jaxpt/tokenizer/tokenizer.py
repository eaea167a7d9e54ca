"""A tokenizer: a vocabulary, together with the tokens that frame a document.

One may be given more special tokens, or trained as a sentencepiece model that loses no text.
"""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
import sentencepiece
from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.huggingface import SETTINGS, TransformersFiles
from jaxpt.tokenizer.json import JsonVocabulary, Spec, special_token
from jaxpt.tokenizer.sentencepiece import SPACE, Kind, ModelProto, SentencePieceVocabulary

Vocabulary = JsonVocabulary | SentencePieceVocabulary

ROLES_FILE = "jaxpt_tokenizer.json"
SOURCE_FOLDER = "transformers"
FORMAT_VERSION = 1

MIN_SIZE = 256 + 5  # The bytes, then <unk>, <s>, </s>, <pad> and <mask>.
_MAX_SIZE = 1_000_000
_CHARACTER_COVERAGE = 0.9999  # The rarer characters get no token, and are stored as bytes.

# Before the prefix, the suffix and the middle: as Qwen, StarCoder and DeepSeek spell them.
_SENTINELS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
]

# The trainer skips a long input, and aborts on a word of over 65,535 characters.
_PASSAGE = re.compile(r".{1,8192}(?= |\Z)|.{1,8192}", re.DOTALL)

_TRAINER_OPTIONS: dict[str, Any] = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
    "character_coverage": _CHARACTER_COVERAGE,
    "max_sentence_length": 1 << 20,
    "hard_vocab_limit": False,
    "pad_id": 3,
    "control_symbols": ["<mask>"],
    "minloglevel": 2,
}


@dataclass(frozen=True)
class Tokenizer:
    name: str
    vocabulary: Vocabulary
    begin: int | None
    """Put before each document, where this tokenizer uses one."""
    end: int
    """Put after each document."""
    mask: int | None
    source: TransformersFiles = field(default_factory=TransformersFiles)
    """The files that it came with. They are no part of the fingerprint."""
    chat_day: str | None = None
    """The day on which it was taken up for training on conversations. From then on the chat
    template stays with it, and one that writes the date writes this one."""

    @property
    def vocab_size(self) -> int:
        """The highest id + 1."""
        return len(self.vocabulary.pieces)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        roles = {role for role in (self.begin, self.end, self.mask) if role is not None}
        return frozenset(self.vocabulary.special_ids | roles)

    @cached_property
    def sentencepiece(self) -> SentencePieceVocabulary | None:
        """The model that the vocabulary is, or was converted from."""
        if isinstance(self.vocabulary, SentencePieceVocabulary):
            return self.vocabulary
        with suppress(KeyError, ValueError):
            model = SentencePieceVocabulary(self.source.contents[SentencePieceVocabulary.file_name])
            return model if model.underlies(self.vocabulary) else None
        return None

    def borrowed(self) -> "Tokenizer":
        """For a model that does not start from the weights that this tokenizer came with."""
        source = self.source.without_model()
        return replace(self, source=source if self.chat_day else source.without_templates())

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is `default`."""
        given = self.source.settings.get("chat_template") or {}
        if isinstance(given, list):
            return {each["name"]: each["template"] for each in given}
        return given if isinstance(given, dict) else {"default": given}

    @property
    def template_tokens(self) -> dict[str, str]:
        """What a chat template means by `bos_token` and the like."""
        pieces = self.vocabulary.pieces
        tokens = {"bos_token": pieces[self.end]} | self.source.special_tokens()
        if self.begin is not None:
            tokens["bos_token"] = pieces[self.begin]
        return tokens | {"eos_token": pieces[self.end]}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides the ids. A file's name and formatting play no part."""
        content = [self.vocabulary.identity(), self.begin, self.end, self.mask]
        return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()

    @cached_property
    def starts_word(self) -> np.ndarray:
        """By id, whether it begins with sentencepiece's mark for a space."""
        return np.array([piece.startswith(SPACE) for piece in self.vocabulary.pieces])

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The UTF-8 bytes of text that each id stands for; 0 for the special ones."""
        lengths = np.array(self.vocabulary.byte_lengths(), np.int64)
        lengths[list(self.special_ids)] = 0
        return lengths

    @cached_property
    def _lost_bytes(self) -> bytes:
        """The bytes of UTF-8 that have no token, not even an unknown one, and so are dropped."""
        return self.vocabulary.lost_bytes() if isinstance(self.vocabulary, JsonVocabulary) else b""

    def count_lost(self, text: str) -> int:
        """How many of a text's bytes its ids leave out."""
        content = text.encode() if self._lost_bytes else b""
        return len(content) - len(content.translate(None, self._lost_bytes))

    def report_lost(self, count: int) -> None:
        if count:
            log.warning(
                "%d bytes of the text are dropped, because %s has no token for the bytes %s.",
                count,
                self.name,
                self._lost_bytes.hex(" "),
            )

    def encode(self, text: str, *, parses: bool = False) -> list[int]:
        """The ids, unframed. Text that spells a special token stays text, unless it `parses`."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not UTF-8, at character {error.start + 1}.") from None
        [ids] = self.parse_batch([text]) if parses else self.encode_batch([text])
        return np.asarray(ids, np.int64).tolist()

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        """The ids that `encode` gives, in whichever form is quickest to make."""
        return self.vocabulary.encode_batch(texts)

    def parse_batch(self, texts: list[str]) -> list[list[int]]:
        """Text that spells a special token is that token, as it is in transformers."""
        return self.as_json.parse_batch(texts)

    @cached_property
    def as_json(self) -> JsonVocabulary:
        """The vocabulary in the form that can find special tokens in a text."""
        if isinstance(self.vocabulary, JsonVocabulary):
            return self.vocabulary
        if found := self.vocabulary.peculiarities():
            raise UserError(
                f"{self.name}: special tokens cannot be parsed, since it has {found[0]}. Save it "
                "from transformers, to get a tokenizer.json."
            )
        return self.vocabulary.faster or JsonVocabulary(self.vocabulary.spec)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text, with special tokens spelt out."""
        return self.vocabulary.decode([int(token) for token in ids])

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Their text as they come. A character that is split over tokens waits until it is whole.

        How a token reads depends on those before it, so each is decoded behind the last part.
        """
        shown, waiting = list(after), list[int]()

        def new_text() -> str:
            return self.decode(shown + waiting)[len(self.decode(shown)) :]

        for token in ids:
            waiting.append(token)
            if (text := new_text()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                shown, waiting = waiting, []
        if waiting:
            yield new_text()

    def save(self, folder: UPath) -> None:
        """Write a folder that loads as this same tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        file = self.vocabulary.file_name
        files.write_whole(folder / file, self.vocabulary.content)
        roles = {"begin": self.begin, "end": self.end, "mask": self.mask}
        saved = {"format_version": FORMAT_VERSION, "file": file, **roles}
        if self.source.contents:
            self.source.write(folder / SOURCE_FOLDER)
            saved["has_source"] = True
        if self.chat_day:
            saved["chat_day"] = self.chat_day
        files.write_json(folder / ROLES_FILE, saved)


def with_tokens(tokenizer: Tokenizer, pieces: Sequence[str]) -> Tokenizer:
    """They get the next ids, so no text's ids change. One that was added before stays as it is."""
    old = tokenizer.vocabulary
    ids = {piece: token for token, piece in enumerate(old.pieces)} if pieces else {}
    for piece in pieces:
        if piece in ids and ids[piece] not in {*old.special_ids, *old.added}:
            raise UserError(
                f"{piece!r} is token {ids[piece]} of {tokenizer.name} already, and stands for "
                f"text. Spell the new one differently, as in <|{piece}|>."
            )
    new = [piece for piece in dict.fromkeys(pieces) if piece not in ids]
    if not new:
        return tokenizer
    entries = [special_token(token, piece) for token, piece in enumerate(new, len(old.pieces))]
    source = _files_with(tokenizer.source, old, entries)
    return replace(tokenizer, vocabulary=_vocabulary_with(old, entries), source=source)


class Sentinels(NamedTuple):
    """The tokens that open the three parts of a document in fill-in-the-middle order."""

    prefix: int
    suffix: int
    middle: int


def sentinels_of(tokenizer: Tokenizer) -> Sentinels | None:
    vocabulary = tokenizer.vocabulary
    ids = {vocabulary.pieces[t]: t for t in (*vocabulary.special_ids, *vocabulary.added)}
    whole = (pieces for pieces in _SENTINELS if ids.keys() >= set(pieces))
    return next((Sentinels(*(ids[piece] for piece in pieces)) for pieces in whole), None)


def with_sentinels(tokenizer: Tokenizer) -> Tokenizer:
    """For fill-in-the-middle. A tokenizer that has its own keeps them."""
    return tokenizer if sentinels_of(tokenizer) else with_tokens(tokenizer, _SENTINELS[0])


def extends(tokenizer: Tokenizer, base: Tokenizer) -> bool:
    """Whether it is `base` with some tokens added, and so can read tokens that `base` made."""
    added = tokenizer.vocabulary.pieces[base.vocab_size :]
    if not added or not set(added).isdisjoint(base.vocabulary.pieces):
        return False
    if not tokenizer.special_ids >= set(range(base.vocab_size, tokenizer.vocab_size)):
        return False
    return with_tokens(base, added).fingerprint == tokenizer.fingerprint


def _vocabulary_with(vocabulary: Vocabulary, entries: list[Spec]) -> Vocabulary:
    if isinstance(vocabulary, JsonVocabulary):
        added = [*vocabulary.spec.get("added_tokens", []), *entries]
        return JsonVocabulary(vocabulary.spec | {"added_tokens": added})
    model = ModelProto.FromString(vocabulary.content)
    for entry in entries:
        model.pieces.add(piece=entry["content"], score=0, type=Kind.CONTROL)
    return SentencePieceVocabulary(model.SerializeToString())


def _files_with(
    source: TransformersFiles, old: Vocabulary, entries: list[Spec]
) -> TransformersFiles:
    """The files that an export gives back to transformers must have the tokens too."""
    if not source.contents:
        return source
    if JsonVocabulary.file_name in source.contents:
        added = source.parsed(JsonVocabulary.file_name).get("added_tokens", [])
        source = source.edited(JsonVocabulary.file_name, added_tokens=[*added, *entries])
    listed = source.parsed(SETTINGS).get("added_tokens_decoder")
    every = entries if listed else [*old.spec.get("added_tokens", []), *entries]
    flags = {str(each["id"]): {k: v for k, v in each.items() if k != "id"} for each in every}
    return source.edited(SETTINGS, added_tokens_decoder=(listed or {}) | flags)


def train_tokenizer(documents: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn at most `vocab_size` tokens. The same documents give the same tokenizer."""
    if not MIN_SIZE < vocab_size <= _MAX_SIZE:
        raise UserError(
            f"A vocabulary of {vocab_size:,} cannot be trained: the 256 bytes and 5 special tokens "
            f"take {MIN_SIZE}. Choose a size above that, up to {_MAX_SIZE:,}."
        )
    vocabulary = learn_vocabulary(documents, vocab_size)
    if (size := len(vocabulary.pieces)) < vocab_size:
        log.warning("The text fills only %d of the %d tokens asked for.", size, vocab_size)
    begin, end, mask = map(vocabulary.pieces.index, ("<s>", "</s>", "<mask>"))
    return Tokenizer(f"trained, {size} tokens", vocabulary, begin, end, mask)


def learn_vocabulary(documents: Iterable[str], vocab_size: int) -> SentencePieceVocabulary:
    """Characters get at most half of the tokens, so a large alphabet leaves room for merges."""
    # Read first: the trainer would turn a reader's error, or Ctrl-C, into one of its own.
    # It keeps U+2585 for itself, and would skip a passage that holds one.
    passages = [each for text in documents for each in _PASSAGE.findall(text.replace("▅", " "))]
    if not any(passage.strip() for passage in passages):
        raise UserError("There is no text to train a tokenizer on.")
    counts = Counter(chain.from_iterable(passages))
    common = dict(counts.most_common(max(1, (vocab_size - MIN_SIZE) // 2)))
    texts: Iterator[str] = iter(passages)
    if sum(common.values()) < _CHARACTER_COVERAGE * counts.total():
        # The trainer takes no character_coverage under 0.98, so it is not shown the others.
        stretch = re.compile(f"[{re.escape(''.join(common))}]+")
        texts = chain.from_iterable(map(stretch.findall, passages))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=model, vocab_size=vocab_size, **_TRAINER_OPTIONS
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"A vocabulary of {vocab_size:,} cannot be trained: {error}.") from None
    return SentencePieceVocabulary(model.getvalue())
