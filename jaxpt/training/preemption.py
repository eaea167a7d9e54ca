"""Reasons to save that come from outside the step count: a signal, or the clock."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpt.devices.mesh import placed


class Notice(NamedTuple):
    signal: int = 0
    overdue: bool = False


class Watch:
    def __init__(self, mesh: Mesh, every_minutes: float | None):
        self._signal = 0
        self._interval = 60 * (every_minutes or np.inf)
        self._ballots = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count = jax.jit(
            lambda ballots, _: ballots.max(0), out_shardings=placed(mesh), keep_unused=True
        )
        self._vote: Any = np.zeros(2, np.int32)
        self._saves = 0
        self._last_save = time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn SIGINT and SIGTERM into a notice. A second Ctrl-C is not held back."""

        def note(number: int, _: FrameType | None) -> None:
            self._signal = number
            signal.signal(signal.SIGINT, signal.SIG_DFL if number == signal.SIGINT else note)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        earlier = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def saved(self) -> None:
        self._saves += 1
        self._last_save = time.monotonic()

    def poll(self, after: Any) -> Notice:
        """Several hosts vote on the devices, behind `after`, and read the previous step's vote.

        That one is counted while this step runs, so the devices never wait for it.
        """
        overdue = time.monotonic() - self._last_save >= self._interval
        if jax.process_count() == 1:
            return Notice(self._signal, overdue)
        number, wanted_saves = np.asarray(self._vote)
        own = np.array([[self._signal, self._saves + overdue]], np.int32)
        shape = (self._ballots.num_devices, 2)
        ballots = jax.make_array_from_callback(shape, self._ballots, lambda _: own)
        self._vote = self._count(ballots, after)
        return Notice(int(number), bool(wanted_saves > self._saves))
