"""Fill-in-the-middle: a document is cut in three, and its middle is moved to its end.

This is done to what a sequence has of a document, so the three parts always lie in one context, and
are others in each epoch. The sequence is read a little short, to have room for the sentinels.
"""

import math
from itertools import pairwise

import numpy as np

from jaxpt.corpus.store import TokenStore, prefetched
from jaxpt.data.sequences import TokenSequence, derive, uniform
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.tokenizer import Sentinels

# Stored runs rely on these.
_GROWTH = 6  # Of a document: three sentinels, an end token, and two tokens that a cut divides.
_SAMPLES, _SAMPLE_TOKENS = 16, 4096


def spare_tokens(store: TokenStore, rate: float, seq_len: int) -> int:
    """The room to leave in a sequence, so that nearly every document that is drawn has some."""
    if not rate:
        return 0
    spans = store.samples(_SAMPLES, _SAMPLE_TOKENS)
    with prefetched(each for span in spans for each in store.ranges(*span)):
        documents = sum(len(store.starts(*span)) for span in spans)
    drawn = rate * (1 + seq_len * documents / sum(stop - start for start, stop in spans))
    return min(_GROWTH * math.ceil(drawn + math.sqrt(drawn)), seq_len // 4)


class Infilling:
    """Puts a share of the documents in the order prefix, suffix, middle."""

    def __init__(self, tokenizer: Tokenizer, sentinels: Sentinels, rate: float):
        self.tokenizer, self.sentinels, self.rate = tokenizer, sentinels, rate
        self._digit = tokenizer.encode("0")

    def __call__(self, sequence: TokenSequence, room: int) -> TokenSequence:
        """It grows by at most `room` tokens, and loses none."""
        documents = np.split(sequence.tokens, sequence.starts)
        draws = uniform((len(documents), 3), derive(sequence.seed, "infilling")).tolist()
        for number, (chance, *cuts) in enumerate(draws):
            if chance < self.rate:
                old = documents[number]
                documents[number] = self._reordered(old, sorted(cuts), room)
                room -= len(documents[number]) - len(old)
        starts = np.cumsum([len(document) for document in documents])[:-1]
        jumps, midway = (
            starts[sequence.starts.searchsorted(each)].tolist()
            for each in (sequence.jumps, sequence.midway)
        )
        return TokenSequence(np.concatenate(documents), starts, sequence.seed, jumps, midway)

    def _reordered(self, document: np.ndarray, cuts: list[float], room: int) -> np.ndarray:
        """The middle always ends in the end token, also where the sequence cuts the document."""
        ids, end = document.tolist(), self.tokenizer.end
        opening = ids[:1] if ids[0] in (self.tokenizer.begin, end) else []
        body = ids[len(opening) : -1 if ids[-1] == end else None]
        if len(body) < 2:
            return document
        by_tokens = [body[a:b] for a, b in _bounds(len(body), cuts)]
        for prefix, middle, suffix in filter(None, (self._by_characters(body, cuts), by_tokens)):
            first, second, third = self.sentinels
            new = [*opening, first, *prefix, second, *suffix, third, *middle, end]
            if len(new) - len(ids) <= room:
                return np.array(new, np.int32)
        return document

    def _by_characters(self, body: list[int], cuts: list[float]) -> list[list[int]] | None:
        """An editor's cursor may stand within a token. None if the ids are not plain text."""
        tokenizer, digit = self.tokenizer, self._digit
        if not tokenizer.special_ids.isdisjoint(body):
            return None
        # Behind a digit, a text neither gains nor loses a space at its start.
        text = tokenizer.decode(digit + body)[1:]
        texts = [f"0{text[a:b]}" for a, b in _bounds(len(text), cuts)]
        encoded = [np.asarray(ids).tolist() for ids in tokenizer.encode_batch(texts)]
        parts = [
            ids[len(digit) :] if ids[: len(digit)] == digit else tokenizer.encode(each[1:])
            for ids, each in zip(encoded, texts, strict=True)
        ]
        is_whole = tokenizer.decode([*digit, *parts[0], *parts[1], *parts[2]])[1:] == text
        return parts if is_whole and "\ufffd" not in text else None


def _bounds(length: int, cuts: list[float]) -> list[tuple[int, int]]:
    return list(pairwise([0, *(int(cut * (length + 1)) for cut in cuts), length]))
