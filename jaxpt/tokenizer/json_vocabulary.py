"""A `tokenizer.json`, run by the tokenizers library before or after its version 1.0."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import tokenizers

Spec = dict[str, Any]

# A key that holds one of these values means the same as no key.
_DEFAULTS = {"use_regex": True, "fuse_unk": False, "byte_fallback": False, "ignore_merges": False}
COMPILES = hasattr(tokenizers.Tokenizer, "compile")
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class JsonVocabulary:
    file_name = "tokenizer.json"

    def __init__(self, spec: Spec):
        # These settings would cut or pad documents, or give other ids on each call.
        model = (
            {**spec["model"], "dropout": None} if spec["model"].get("dropout") else spec["model"]
        )
        self.spec = {**spec, "model": model, "truncation": None, "padding": None}
        self.content = orjson.dumps(self.spec)
        vocab: Any = model["vocab"]
        listed = [entry["id"] for entry in spec.get("added_tokens", [])]
        listed += vocab.values() if isinstance(vocab, dict) else range(len(vocab))
        if not listed or max(listed) > 2 * len(listed) + 1000:  # Each id below it takes memory.
            raise ValueError("most of its ids have no token")
        self._library = _open(self.content)
        ids = self._library.get_vocab()
        self.pieces = [""] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            self.pieces[token] = piece
        self.added = {ids[token["content"]]: token for token in spec.get("added_tokens", [])}
        self.special_ids = {token for token, entry in self.added.items() if entry["special"]}
        self.unknown = model.get("unk_id", ids.get(model.get("unk_token")))
        self.byte_level = b'"ByteLevel"' in orjson.dumps(spec.get("decoder"))

    def __reduce__(self) -> tuple[type, tuple[Spec]]:
        return JsonVocabulary, (self.spec,)

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        if not COMPILES:
            encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        encodings = self._encoder.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def parse_batch(self, texts: list[str]) -> list[list[int]]:
        """As `encode_batch`, but text that spells a special token is that token."""
        return [each.ids for each in self._parser.encode_batch(texts, add_special_tokens=False)]

    @cached_property
    def _parser(self) -> Any:
        if COMPILES:
            return self._library
        return tokenizers.Tokenizer.from_str(self.content.decode())

    def decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)

    def frame(self) -> tuple[int | None, int | None]:
        """The tokens that the file itself puts before and after a text."""
        ids = self._library.encode("").ids
        if not ids:
            return None, None
        framed = self._library.encode("a").ids
        return (ids[0] if framed[0] == ids[0] else None, ids[-1] if framed[-1] == ids[-1] else None)

    @property
    def merges(self) -> list[list[str]]:
        merges = self.spec["model"].get("merges", [])
        return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]

    def stage(self, name: str) -> Any:
        """One stage of the pipeline, without the keys that cannot change an id."""
        return essentials(self.spec.get(name))

    def identity(self) -> Any:
        model = self.spec["model"]
        options = {key: model[key] for key in model.keys() - {"type", "vocab", "merges"}}
        scores = [float(s) for _, s in model["vocab"]] if isinstance(model["vocab"], list) else []
        stages = [self.stage(name) for name in ("normalizer", "piece_normalizer", "pre_tokenizer")]
        in_text = [entry for _, entry in sorted(self.added.items()) if not entry["special"]]
        rules = [self.merges, scores, essentials(options), stages, in_text]
        return [self.pieces, sorted(self.special_ids), rules]

    def byte_lengths(self) -> list[int]:
        model = self.spec["model"]
        if self.byte_level:
            lengths = [len(piece) for piece in self.pieces]  # One character stands for one byte.
        elif prefix := model.get("continuing_subword_prefix"):
            words = [p[len(prefix) :] if p.startswith(prefix) else f" {p}" for p in self.pieces]
            lengths = [len(word.encode()) for word in words]
        else:
            lengths = [piece_length(piece) for piece in self.pieces]
        for token in self.added:
            lengths[token] = len(self.pieces[token].encode())
        return lengths

    def lost_bytes(self) -> bytes:
        """The bytes of UTF-8 that a byte-level vocabulary has no token for."""
        if not self.byte_level or self.unknown is not None:
            return b""
        # These are spelt from U+0100 on, and every other byte as itself.
        moved = {b: 256 + n for n, b in enumerate([*range(33), *range(127, 161), 173])}
        known = set(self.pieces)
        used = [*range(0xC0), *range(0xC2, 0xF5)]
        return bytes(byte for byte in used if chr(moved.get(byte, byte)) not in known)

    @cached_property
    def _encoder(self) -> Any:
        """A Unigram model finds its own special tokens in text, unless they cannot be spelt."""
        model = self.spec["model"]
        if not isinstance(model["vocab"], list):
            return self._library
        vocab = [
            [f" \0{piece}" if token in self.special_ids else piece, score]
            for token, (piece, score) in enumerate(model["vocab"])
        ]
        added = [
            {**entry, "content": vocab[token][0]} if token < len(vocab) else entry
            for token, entry in sorted(self.added.items())
        ]
        changes = {
            "model": {**model, "vocab": vocab},
            "added_tokens": added,
            "post_processor": None,
        }
        return _open(orjson.dumps(self.spec | changes))


def _open(content: bytes) -> Any:
    try:
        library: Any = tokenizers.Tokenizer.from_str(content.decode())
        if COMPILES:
            return library.compile()
    except Exception as error:  # Before 1.0 the library raises nothing narrower.
        raise ValueError(f"tokenizers {tokenizers.__version__} says: {error}") from None
    library.encode_special_tokens = True
    return library


def essentials(value: Any) -> Any:
    """A part of a `tokenizer.json` in one spelling, whichever version of the library wrote it."""
    if isinstance(value, list):
        return [essentials(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: essentials(item)
        for key, item in value.items()
        if key != "trim_offsets" and item not in (None, "", _DEFAULTS.get(key))
    }


def piece_length(piece: str) -> int:
    """The bytes of text in a piece, as sentencepiece spells it."""
    return 1 if BYTE_PIECE.fullmatch(piece) else len(piece.replace("▁", " ").encode())


def special_token(token: int, piece: str, special: bool = True) -> Spec:
    """An entry of `added_tokens`."""
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": piece, "special": special, **matching}


def splitter(pattern: str) -> Spec:
    """The pre-tokenizer that makes a word of each match."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
