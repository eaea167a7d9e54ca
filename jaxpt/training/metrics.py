"""Turns each step's metrics into lines for the log, and stops a run that has diverged."""

import math
import shlex
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxpt.errors import Diverged
from jaxpt.runs.metrics import Line
from jaxpt.runs.scores import latest_values
from jaxpt.system.console import log
from jaxpt.training.spikes import SkipReason

Sink = Callable[[Line], None]

_REASONS = {
    SkipReason.LISTED: "it is in train.skip_steps",
    SkipReason.NOT_FINITE: "its loss or gradient is not finite",
    SkipReason.SPIKE: "its loss or gradient is far above the recent range",
}


@dataclass(frozen=True)
class Every:
    """The multiples of any of `periods`, and the last step."""

    periods: tuple[int | None, ...]
    last: int

    def __contains__(self, step: Any) -> bool:
        return step == self.last or any(period and step % period == 0 for period in self.periods)


@dataclass
class MetricsLogger:
    steps: Container[int]
    """Those that get a line of training metrics. A skipped step always does."""
    last_step: int
    run_dir: str
    learning_rate: Callable[[int], float]
    tokens_after: Callable[[int], int]
    flops_after: Callable[[int], float]
    peak_flops: float | None
    """Of all the devices, in a second."""
    max_skipped_in_a_row: int
    sinks: Sequence[Sink]
    guessing_loss: float = math.inf
    """The loss of a model that finds every token equally likely."""
    last_good_step: int = 0
    """The latest step that was applied with a sane loss, so the weights before it were sound."""
    bad_steps: int = 0
    """How many steps in a row, up to the latest, were skipped unasked or had a hopeless loss."""
    unlogged: tuple[float, int] = (0.0, 0)
    """The sum and the count of the losses since the last line. A checkpoint keeps them."""
    latest: Line = field(default_factory=dict)
    _pending: dict[int, Mapping[str, Array]] = field(default_factory=dict)
    _flushed: Line = field(default_factory=dict)
    _has_blown_up: bool = False
    _since: float = field(default_factory=time.perf_counter)

    def add(self, step: int, metrics: Mapping[str, Array]) -> None:
        """`skip_reason` and `skipped_in_a_row` steer the run. All else is logged."""
        self._pending[step] = metrics

    def flush(self) -> Line:
        """Wait for the steps added so far. The last one's line is returned, for `write`."""
        if not self._pending:
            return dict(self._flushed)
        fetched, self._pending = jax.device_get(self._pending), {}
        speed = self._speed(min(fetched) - 1, max(fetched), time.perf_counter() - self._since)
        line: Line = {}
        for step, arrays in fetched.items():
            self.write(line)
            metrics = jax.tree.map(lambda array: array.tolist(), dict(arrays))
            reason = _REASONS.get(metrics.pop("skip_reason"))
            streak = metrics.pop("skipped_in_a_row")
            line = self._line(step, metrics, reason, speed)
            if sign := self._divergence(step, metrics.get("loss", 0), reason, streak):
                self.write(line)
                raise Diverged(f"{sign}, up to step {step}", self.last_good_step)
        self._since, self._flushed = time.perf_counter(), line
        return dict(line)

    def write(self, line: Line) -> None:
        if line.keys() - {"step"}:
            self.latest = latest_values([self.latest, line])
            for sink in self.sinks:
                sink(line)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """For work that `tokens_per_second` leaves out."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def _divergence(
        self, step: int, loss: float, reason: str | None, skipped_in_a_row: int
    ) -> str | None:
        if reason:
            # The device's count outlasts a resume, and leaves out the steps of train.skip_steps.
            self.bad_steps = max(
                skipped_in_a_row, self.bad_steps + (reason != _REASONS[SkipReason.LISTED])
            )
        elif loss > self.guessing_loss * (0.99 if self._has_blown_up else 3):
            # Ruined weights often collapse to mere guessing, which is no recovery.
            if not self._has_blown_up:
                log.warning("step %d has a loss of %.3g, far worse than guessing.", step, loss)
            self.bad_steps, self._has_blown_up = self.bad_steps + 1, True
        else:
            self.last_good_step, self.bad_steps, self._has_blown_up = step, 0, False
        count = self.bad_steps
        if count < self.max_skipped_in_a_row and not (step == self.last_step and count > 1):
            return None
        if count == skipped_in_a_row:
            return f"{count} steps in a row were skipped"
        return f"{count} steps in a row did no better than guessing"

    def _speed(self, before: int, last: int, seconds: float) -> Line:
        flops = (self.flops_after(last) - self.flops_after(before)) / seconds
        return {
            "tokens_per_second": (self.tokens_after(last) - self.tokens_after(before)) / seconds,
            "mfu": flops / self.peak_flops if self.peak_flops else None,
        }

    def _line(self, step: int, metrics: dict[str, Any], reason: str | None, speed: Line) -> Line:
        line: Line = {"step": step}
        total, count = self.unlogged
        if reason:
            show = f"jaxpt show {shlex.quote(self.run_dir)} --step {step}"
            log.warning("step %d was skipped: %s. Its text: %s", step, reason, show)
            line["skipped"] = reason
        else:
            total, count = self.unlogged = total + metrics.get("loss", 0), count + 1
            if step not in self.steps:
                return line
        self.unlogged = 0.0, 0
        return {
            **line,
            **metrics,
            "mean_loss": total / count if count else None,
            "lr": self.learning_rate(step),
            "tokens": self.tokens_after(step),
            "flops": self.flops_after(step),
            **speed,
            "time": time.time(),
        }
