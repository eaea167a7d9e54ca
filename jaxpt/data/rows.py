"""One source as an endless sequence of rows, and its held-out end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.corpus.ranges import prefetched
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


class RowAddress(NamedTuple):
    """A row that has not been read yet."""

    store: TokenStore
    spans: list[Span]
    seed: int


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
        return read_rows([self.locate(index)])[0]

    def locate(self, index: int) -> RowAddress:
        return RowAddress(self.store, self.spans(index), derive(self.seed, "row", index))

    def held_out_rows(self, max_tokens: int) -> list[RowAddress]:
        """All of them, or evenly spaced ones if that is too many."""
        end = self.store.tokens
        starts = range(self.tokens, end - (self.window - self.stride), self.stride)
        count = min(len(starts), -(-max_tokens // self.stride))
        return [
            RowAddress(self.store, [(at, min(at + self.window, end))], derive("held out", at))
            for at in (starts[n * len(starts) // count] for n in range(count))
        ]


def read_rows(addresses: Sequence[RowAddress]) -> list[Row]:
    """Those in a bucket are fetched side by side."""
    ranges = (r for store, spans, _ in addresses for span in spans for r in store.ranges(*span))
    with prefetched(ranges):
        return [_read(*address) for address in addresses]


def _read(store: TokenStore, spans: list[Span], seed: int) -> Row:
    tokens, starts, length = [], [], 0
    for start, stop in spans:
        tokens.append(store.read(start, stop))
        starts += [[length], store.starts(start + 1, stop) - start + length]
        length += stop - start
    seam = len(tokens[0]) if len(spans) > 1 else 0
    return Row(np.concatenate(tokens, dtype=np.int32), np.concatenate(starts)[1:], seed, seam)
