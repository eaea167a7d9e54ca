"""One source as an endless sequence of rows, and its held-out end."""

from typing import NamedTuple

import numpy as np

from jaxpt.corpus.store import TokenStore
from jaxpt.data.order import derive, shuffled

Span = tuple[int, int]


class Row(NamedTuple):
    tokens: np.ndarray
    starts: np.ndarray
    """Where in `tokens` a document begins, not counting 0."""
    seed: int
    """For any random choice about this row; a new one each time the row comes round."""
    seam: int = 0
    """Where the row runs round to the start of the text, if it does. What precedes may be cut."""


class Rows:
    """The training part of a source is a circle of tokens, cut into windows.

    Each epoch turns the circle by a seeded offset, so the few tokens that fill no window differ
    each time, and visits the windows in a seeded order.
    """

    def __init__(self, store: TokenStore, seed: int, holdout: float, window: int, stride: int):
        self.store, self.seed, self.window, self.stride = store, seed, window, stride
        self.held_out = int(store.tokens * holdout)
        self.tokens = store.tokens - self.held_out
        self.per_epoch = max(0, (self.tokens - window) // stride + 1)

    def spans(self, index: int) -> list[Span]:
        """The stretch of the store that row `index` reads; two, if it runs round the end."""
        epoch, turn = divmod(index, self.per_epoch)
        seed = derive(self.seed, epoch)
        start = (seed + shuffled(turn, self.per_epoch, seed) * self.stride) % self.tokens
        stop = start + self.window
        if stop <= self.tokens:
            return [(start, stop)]
        return [(start, self.tokens), (0, stop - self.tokens)]

    def __getitem__(self, index: int) -> Row:
        return self._read(self.spans(index), derive(self.seed, "row", index))

    def documents(self, index: int) -> int:
        """How many documents a row touches, found without reading its tokens."""
        return sum(1 + len(self.store.starts(a + 1, b)) for a, b in self.spans(index))

    def held_out_starts(self, max_tokens: int) -> list[int]:
        """Where the held-out rows begin: all of them, or evenly spaced ones if that is too many."""
        starts = range(self.tokens, self.store.tokens - (self.window - self.stride), self.stride)
        count = min(len(starts), -(-max_tokens // self.stride))
        return [starts[n * len(starts) // count] for n in range(count)]

    def held_out_row(self, start: int) -> Row:
        span = (start, min(start + self.window, self.store.tokens))
        return self._read([span], derive("held out", start))

    def _read(self, spans: list[Span], seed: int) -> Row:
        tokens, starts, length = [], [], 0
        for start, stop in spans:
            tokens.append(self.store.read(start, stop))
            starts += [[length], self.store.starts(start + 1, stop) - start + length]
            length += stop - start
        seam = len(tokens[0]) if len(spans) > 1 else 0
        return Row(np.concatenate(tokens, dtype=np.int32), np.concatenate(starts)[1:], seed, seam)
