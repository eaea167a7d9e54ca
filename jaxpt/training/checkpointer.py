"""When a run saves: by step, by the clock, or because a signal asks it to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpt.devices.mesh import placed
from jaxpt.errors import Interrupted
from jaxpt.runs.checkpoints import Saver
from jaxpt.runs.metrics import Line, MetricsFile
from jaxpt.training.metrics import Every
from jaxpt.training.step import State


class Checkpointer:
    def __init__(self, saver: Saver, metrics: MetricsFile | None, last_step: int, mesh: Mesh):
        """Only the first host has `metrics`."""
        self.saver, self._metrics, self._last_step = saver, metrics, last_step
        config = saver.config
        self._steps = Every((config.every, config.keep_every), last_step)
        self._interval = 60 * (config.every_minutes or np.inf)
        self._saves, self._last_save = 0, time.monotonic()
        self._own_signal = self._signal = 0
        self._per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._reduce = jax.jit(
            lambda values, _: values.max(0), out_shardings=placed(mesh), keep_unused=True
        )
        self._reduced: Any = np.zeros(2, np.int32)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Make SIGINT and SIGTERM ask for a save. A second Ctrl-C is not held back."""

        def note(number: int, _: FrameType | None) -> None:
            self._own_signal = number
            signal.signal(signal.SIGINT, signal.SIG_DFL if number == signal.SIGINT else note)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        earlier = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def is_due(self, step: int, after: Any) -> bool:
        """Every host gets the same answer at the same step."""
        overdue = time.monotonic() - self._last_save >= self._interval
        own = [self._own_signal, self._saves + overdue]
        self._signal, saves_wanted = self._max_over_hosts(own, after)
        return bool(self._signal) or saves_wanted > self._saves or step in self._steps

    def _max_over_hosts(self, own: list[int], after: Any) -> list[int]:
        """Several hosts reduce on the devices, behind `after`, and get the previous step's result.

        That one is worked out while this step runs, so the devices never wait for it.
        """
        if jax.process_count() == 1:
            return own
        previous = np.asarray(self._reduced).tolist()
        shape, row = (self._per_device.num_devices, len(own)), np.array([own], np.int32)
        values = jax.make_array_from_callback(shape, self._per_device, lambda _: row)
        self._reduced = self._reduce(values, after)
        return previous

    @contextmanager
    def saving(self, state: State, line: Line) -> Iterator[None]:
        """Save, let the block finish the step's line, and then stop if a signal has asked to."""
        step = line["step"]
        with self._metrics.holding(line) if self._metrics else nullcontext():
            self.saver.save(step, state._asdict())
            self._saves, self._last_save = self._saves + 1, time.monotonic()
            yield
        if step == self._last_step:
            self.saver.prune(last_applied=step + 1)  # No later step will vouch for this one.
        elif self._signal:
            self.saver.wait()
            raise Interrupted(self._signal, step)
