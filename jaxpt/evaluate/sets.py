"""A validation set's rows. They depend on its text and the row length, and on nothing else."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxpt.corpus.store import TokenStore
from jaxpt.data.batch import Batch
from jaxpt.data.objectives import Objective
from jaxpt.data.rows import Row, Rows, read_rows


class SetRows:
    def __init__(self, store: TokenStore, objective: Objective, max_tokens: int):
        all_held_out = Rows(store, 0, 1.0, {0: objective.cut})
        self._addresses, self._objective = all_held_out.held_out_rows(max_tokens), objective
        self._read: dict[int, Row] = {}

    def __call__(self, is_wanted: Callable[[int], bool]) -> Iterator[Batch[np.ndarray] | None]:
        """None stands for each row whose number is not wanted. The others are read only once."""
        numbers = range(len(self._addresses))
        unread = [n for n in numbers if is_wanted(n) and n not in self._read]
        self._read |= zip(unread, read_rows([self._addresses[n] for n in unread]), strict=True)
        return (self._objective(self._read[n]) if is_wanted(n) else None for n in numbers)
