"""The rows that are scored and never trained on: a source's end, or a whole validation set."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxpt.data.batch import Batch
from jaxpt.data.objectives import Objective
from jaxpt.data.rows import Row, Rows, read_rows


class HeldOutRows:
    def __init__(self, rows: Rows, objective: Objective, max_tokens: int):
        self._addresses, self._objective = rows.held_out_rows(max_tokens), objective
        self._read: dict[int, Row] = {}

    def __call__(self, is_wanted: Callable[[int], bool]) -> Iterator[Batch[np.ndarray] | None]:
        """None stands for each row whose number is not wanted. The others are read only once."""
        numbers = range(len(self._addresses))
        unread = [n for n in numbers if is_wanted(n) and n not in self._read]
        self._read |= zip(unread, read_rows([self._addresses[n] for n in unread]), strict=True)
        return (self._objective(self._read[n]) if is_wanted(n) else None for n in numbers)
