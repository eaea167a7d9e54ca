"""One source as an endless sequence of rows, and its held-out end."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.corpus.ranges import prefetched
from jaxpt.corpus.store import TokenStore
from jaxpt.data.epochs import Circle, Epoch, Span, Unread
from jaxpt.data.order import derive


class Row(NamedTuple):
    tokens: np.ndarray
    starts: np.ndarray
    """Where in `tokens` a document begins, not counting 0."""
    seed: int
    """For any random choice about this row; a new one each time the row comes round."""
    seam: int = 0
    """Where the row runs round to the start of the text, if it does. What precedes may be cut."""
    gaps: Sequence[int] = ()
    """Where it jumps over text that was read before. Both sides may be cut."""


class RowAddress(NamedTuple):
    """A row that has not been read yet."""

    store: TokenStore
    spans: list[Span]
    seed: int


class Cut(NamedTuple):
    """How rows are cut from a text."""

    window: int
    stride: int
    gap_tokens: int = 0
    """The room that a row needs for each place where it jumps in the text."""


class _Phase(NamedTuple):
    """Rows of one length: the rest of an epoch begun at another length, then whole epochs."""

    first_row: int
    cut: Cut
    rest: Epoch | None
    first_epoch: int


class Rows:
    """Each epoch cuts a source's training text into sequences at a different starting point, and
    shuffles them. So the few tokens that fill no sequence differ each time.

    When a branch changes their length, what is left of the epoch is cut anew. No text comes twice.
    """

    def __init__(self, store: TokenStore, seed: int, holdout: float, cuts: Mapping[int, Cut]):
        """`cuts` is by the number of the first row that has each."""
        self.store, self.seed = store, seed
        self.held_out = int(store.tokens * holdout)
        self.held_out_mark = ""
        """Tells apart the ways in which a share of one text may be held out."""
        self.tokens = store.tokens - self.held_out
        self._phases = [_Phase(0, cuts[0], None, 0)]
        for first_row in sorted(cuts)[1:]:
            self._phases.append(self._next_phase(first_row, cuts[first_row]))
        self.window, self.stride, _ = cut = self._phases[-1].cut
        self.per_epoch = self._epoch(0, cut).rows

    def _epoch(self, number: int, cut: Cut) -> Epoch:
        seed = derive(self.seed, number)
        return Epoch(Circle(self.tokens, seed), seed, cut.window, cut.stride)

    def _next_phase(self, first_row: int, cut: Cut) -> _Phase:
        number, epoch, turn = self._find(first_row)
        text = Unread(epoch, turn) if turn else epoch.text
        if isinstance(text, Circle):
            return _Phase(first_row, cut, None, number)
        room = min(cut.gap_tokens * text.most_gaps(cut.window), cut.stride - 1)
        rest = Epoch(text, derive(epoch.seed, "rest"), cut.window - room, cut.stride - room)
        return _Phase(first_row, cut, rest, number + 1)

    def _find(self, index: int) -> tuple[int, Epoch, int]:
        """The number of a row's epoch, that epoch or the rest of it, and the row's turn in it."""
        phase = next(each for each in reversed(self._phases) if each.first_row <= index)
        turn = index - phase.first_row
        if phase.rest:
            if turn < phase.rest.rows:
                return phase.first_epoch - 1, phase.rest, turn
            turn -= phase.rest.rows
        number, turn = divmod(turn, (self.tokens - phase.cut.window) // phase.cut.stride + 1)
        return phase.first_epoch + number, self._epoch(phase.first_epoch + number, phase.cut), turn

    @property
    def pieced(self) -> Epoch | None:
        """The rest of the epoch in which the length last changed."""
        return self._phases[-1].rest

    def epochs(self, rows: int) -> float:
        """How much of the text so many rows come to."""
        number, epoch, turn = self._find(rows)
        return number + 1 - (1 - turn / epoch.rows) * epoch.text.tokens / self.tokens

    def spans(self, index: int) -> list[Span]:
        """The stretches of the store that row `index` reads. Nearly always there is one."""
        _, epoch, turn = self._find(index)
        return epoch.spans(turn)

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
    tokens, starts, length, seam, gaps = [], [], 0, 0, []
    for start, stop in spans:
        if length and start:
            gaps.append(length)
        seam = seam if start else length
        tokens.append(store.read(start, stop))
        starts += [[length], store.starts(start + 1, stop) - start + length]
        length += stop - start
    return Row(np.concatenate(tokens, dtype=np.int32), np.concatenate(starts)[1:], seed, seam, gaps)
