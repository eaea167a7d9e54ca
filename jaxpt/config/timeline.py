"""The batch's shape at each step of a run. A stage may change its size, and a branch its length."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

from jaxpt.config.data import DataConfig


class Shape(NamedTuple):
    start_step: int
    batch_size: int
    seq_len: int

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len


@dataclass(frozen=True)
class Timeline:
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, data: DataConfig, batch_size: int, inherited: Sequence[Shape] = ()) -> Self:
        """`inherited` has a branch's shapes so far, if it changed them."""
        shapes = {
            each.start_step: each for each in inherited or [Shape(1, batch_size, data.seq_len)]
        }
        for stage in data.stages:
            if stage.batch_size and stage.start_step >= max(shapes):
                shapes[stage.start_step] = Shape(stage.start_step, stage.batch_size, data.seq_len)
        return cls(tuple(shapes.values()))

    @classmethod
    def constant(cls, batch_size: int, seq_len: int) -> Self:
        return cls((Shape(1, batch_size, seq_len),))

    def at(self, step: int) -> Shape:
        return self.shapes[self._number_at(step)]

    def rows(self, steps: int) -> int:
        """In all of the first `steps` steps."""
        shape, (rows, _) = self.at(steps), self._before[self._number_at(steps)]
        return rows + (steps + 1 - shape.start_step) * shape.batch_size

    def tokens(self, steps: int) -> int:
        shape, (_, tokens) = self.at(steps), self._before[self._number_at(steps)]
        return tokens + (steps + 1 - shape.start_step) * shape.tokens

    def _number_at(self, step: int) -> int:
        return bisect_right(self.shapes, max(step, 1), key=lambda shape: shape.start_step) - 1

    @cached_property
    def _before(self) -> list[tuple[int, int]]:
        """The rows and the tokens before each shape."""
        sums = [(0, 0)]
        for shape, later in pairwise(self.shapes):
            (rows, tokens), steps = sums[-1], later.start_step - shape.start_step
            sums.append((rows + steps * shape.batch_size, tokens + steps * shape.tokens))
        return sums

    def spans(self, steps: int) -> Iterator[tuple[Shape, int]]:
        """Each shape of the first `steps` steps, and how many of them have it."""
        ends = [*(each.start_step for each in self.shapes[1:]), steps + 1]
        for shape, end in zip(self.shapes, ends, strict=True):
            if shape.start_step <= steps:
                yield shape, min(end, steps + 1) - shape.start_step

    def steps_within(self, tokens: int) -> int:
        """The most steps that take no more than so many tokens."""
        shape = [each for each in self.shapes if self.tokens(each.start_step - 1) <= tokens][-1]
        return shape.start_step - 1 + (tokens - self.tokens(shape.start_step - 1)) // shape.tokens
