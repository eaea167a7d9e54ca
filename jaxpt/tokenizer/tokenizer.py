"""A vocabulary, together with the tokens that frame a document."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import orjson
from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary
from jaxpt.tokenizer.transformers_files import TransformersFiles

Vocabulary = JsonVocabulary | SentencePieceVocabulary

ROLES_FILE = "jaxpt_tokenizer.json"
SOURCE_FOLDER = "transformers"
FORMAT_VERSION = 1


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
        return replace(self, source=self.source.without_model())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides the ids. A file's name and formatting play no part."""
        content = [self.vocabulary.identity(), self.begin, self.end, self.mask]
        return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()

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
                *(count, self.name, self._lost_bytes.hex(" ")),
            )

    def encode(self, text: str) -> list[int]:
        """The ids, with no begin or end token. Text that spells a special token stays text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not UTF-8, at character {error.start + 1}.") from None
        return np.asarray(self.encode_batch([text])[0], np.int64).tolist()

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        """The ids that `encode` gives, in whichever form is quickest to make."""
        return self.vocabulary.encode_batch(texts)

    def parse_batch(self, texts: list[str]) -> list[list[int]]:
        """Text that spells a special token is that token, as it is in transformers."""
        return self._as_json.parse_batch(texts)

    @cached_property
    def _as_json(self) -> JsonVocabulary:
        if isinstance(self.vocabulary, JsonVocabulary):
            return self.vocabulary
        if found := self.vocabulary.peculiarities():
            raise UserError(
                f"{self.name}: special tokens cannot be parsed, since it has {found[0]}. Save it "
                "from transformers, to get a tokenizer.json."
            )
        return JsonVocabulary(self.vocabulary.spec)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text, with special tokens spelt out."""
        return self.vocabulary.decode([int(token) for token in ids])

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
        files.write_json(folder / ROLES_FILE, saved)
