"""Keeps the host only a little ahead of the devices."""

from collections import deque
from typing import Any, TypeVar

import jax

T = TypeVar("T")

# Enough that no device waits for the host. With 32 queued, XLA's CPU collectives deadlock.
MOST_IN_FLIGHT = 4


class Throttle:
    def __init__(self) -> None:
        self._in_flight: deque[Any] = deque()

    def __call__(self, result: T) -> T:
        """Given each launch's result, this waits for the oldest once there are too many."""
        self._in_flight.append(result)
        if len(self._in_flight) > MOST_IN_FLIGHT:
            jax.block_until_ready(self._in_flight.popleft())
        return result
