"""One epoch: a text cut into windows, which are visited in a seeded order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxpt.data.order import places_in_shuffle, shuffled

Span = tuple[int, int]

_CHUNK = 4096  # Windows. Those that are left are counted by chunk, and found within one.


@dataclass(frozen=True)
class Circle:
    """A source's training tokens, from a seeded offset round to it again."""

    tokens: int
    offset: int

    def spans(self, start: int, length: int) -> list[Span]:
        start = (self.offset + start) % self.tokens
        if (stop := start + length) <= self.tokens:
            return [(start, stop)]
        return [(start, self.tokens), (0, stop - self.tokens)]

    def most_gaps(self, length: int) -> int:
        return 0


@dataclass(frozen=True)
class Unread:
    """What is left of an epoch after some of its windows, in the text's order, end to end."""

    epoch: "Epoch"
    visited: int

    @property
    def tokens(self) -> int:
        return self.epoch.text.tokens - self.visited * self.epoch.stride

    @property
    def stretch(self) -> int:
        """The mean number of tokens from one gap to the next."""
        return self.epoch.stride * self.epoch.rows // self.visited

    def spans(self, start: int, length: int) -> list[Span]:
        stride, spans = self.epoch.stride, list[Span]()
        for piece in range(start // stride, (start + length - 1) // stride + 1):
            low, high = max(start - piece * stride, 0), min(start + length - piece * stride, stride)
            for span in self.epoch.text.spans(self._window(piece) * stride + low, high - low):
                joins = bool(spans) and spans[-1][1] == span[0]
                spans.append((spans.pop()[0], span[1]) if joins else span)
        return spans

    def most_gaps(self, length: int) -> int:
        """How often so many tokens may jump over a visited window."""
        pieces = length // self.epoch.stride + 2
        return pieces - 1 + pieces * self.epoch.text.most_gaps(self.epoch.stride)

    def _window(self, piece: int) -> int:
        bits, before = self._index
        if piece >= before[-1]:
            return self.epoch.rows  # The few tokens that filled no window.
        chunk = int(before.searchsorted(piece, side="right")) - 1
        return chunk * _CHUNK + int(np.unpackbits(bits[chunk]).nonzero()[0][piece - before[chunk]])

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """A bit for each window that is left, and how many such come before each chunk."""
        places = places_in_shuffle(self.epoch.rows, self.epoch.seed, at_once=64 * _CHUNK)
        packed = np.concatenate([np.packbits(each >= self.visited) for each in places])
        bits = np.pad(packed, (0, -len(packed) % (_CHUNK // 8))).reshape(-1, _CHUNK // 8)
        return bits, np.append(0, np.bitwise_count(bits).sum(1, dtype=np.int64).cumsum())


@dataclass(frozen=True)
class Epoch:
    text: Circle | Unread
    seed: int
    window: int
    stride: int

    @property
    def rows(self) -> int:
        return max(0, (self.text.tokens - self.window) // self.stride + 1)

    def spans(self, turn: int) -> list[Span]:
        return self.text.spans(shuffled(turn, self.rows, self.seed) * self.stride, self.window)
