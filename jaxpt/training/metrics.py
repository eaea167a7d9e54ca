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
    tokens_per_step: int
    peak_tokens_per_second: float | None
    max_skipped_in_a_row: int
    sinks: Sequence[Sink]
    guessing_loss: float = math.inf
    """The loss of a model that finds every token equally likely."""
    last_sound: int = 0
    """The latest step that was applied with a sane loss, so the weights before it were sound."""
    unsound_steps: int = 0
    """How many steps in a row, up to the latest, were skipped unasked or had a hopeless loss."""
    latest: Line = field(default_factory=dict)
    _pending: dict[int, Mapping[str, Array]] = field(default_factory=dict)
    _has_blown_up: bool = False
    _since: float = field(default_factory=time.perf_counter)

    def add(self, step: int, metrics: Mapping[str, Array]) -> None:
        """`skip_reason` and `skipped_in_a_row` steer the run. Every other scalar is logged."""
        self._pending[step] = metrics

    def flush(self) -> Line:
        """Wait for the steps added so far. The last one's line is returned, for `write`."""
        fetched, self._pending = jax.device_get(self._pending), {}
        rate = len(fetched) * self.tokens_per_step / (time.perf_counter() - self._since)
        line: Line = {}
        for step, arrays in fetched.items():
            self.write(line)
            metrics = {name: array.item() for name, array in arrays.items()}
            reason = _REASONS.get(metrics.pop("skip_reason"))
            streak = metrics.pop("skipped_in_a_row")
            line = self._line(step, metrics, reason, rate)
            if sign := self._divergence(step, metrics.get("loss", 0), reason, streak):
                self.write(line)
                raise Diverged(f"{sign}, up to step {step}", self.last_sound)
        self._since = time.perf_counter()
        return line

    def write(self, line: Line) -> None:
        if line.keys() - {"step"}:
            self.latest |= line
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
            self.unsound_steps = max(
                skipped_in_a_row, self.unsound_steps + (reason != _REASONS[SkipReason.LISTED])
            )
        elif loss > self.guessing_loss * (0.99 if self._has_blown_up else 3):
            # Ruined weights often collapse to mere guessing, which is no recovery.
            if not self._has_blown_up:
                log.warning("step %d has a loss of %.3g, far worse than guessing.", step, loss)
            self.unsound_steps, self._has_blown_up = self.unsound_steps + 1, True
        else:
            self.last_sound, self.unsound_steps, self._has_blown_up = step, 0, False
        count = self.unsound_steps
        if count < self.max_skipped_in_a_row and not (step == self.last_step and count > 1):
            return None
        if count == skipped_in_a_row:
            return f"{count} steps in a row were skipped"
        return f"{count} steps in a row did no better than guessing"

    def _line(self, step: int, metrics: dict[str, Any], reason: str | None, rate: float) -> Line:
        line: Line = {"step": step}
        if reason:
            show = f"jaxpt show {shlex.quote(self.run_dir)} --step {step}"
            log.warning("step %d was skipped: %s. Its text: %s", step, reason, show)
            line["skipped"] = reason
        elif step not in self.steps:
            return line
        peak = self.peak_tokens_per_second
        return {
            **line,
            **metrics,
            "lr": self.learning_rate(step),
            "tokens": step * self.tokens_per_step,
            "tokens_per_second": rate,
            "mfu": rate / peak if peak else None,
        }
