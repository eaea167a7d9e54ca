"""Turns each step's metrics into lines for the log, and stops a run that has diverged."""

import shlex
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxpt.errors import RunError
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
    last_applied: int = 0
    """The latest step known to have been applied, which shows that the weights were sound."""
    latest: Line = field(default_factory=dict)
    _pending: dict[int, Mapping[str, Array]] = field(default_factory=dict)
    _since: float = field(default_factory=time.perf_counter)

    def add(self, step: int, metrics: Mapping[str, Array]) -> None:
        """`verdict` and `skipped_in_a_row` steer the run. Every other scalar is logged."""
        self._pending[step] = metrics

    def flush(self) -> Line:
        """Wait for the steps added so far. The last one's line is returned, for `write`."""
        fetched, self._pending = jax.device_get(self._pending), {}
        rate = len(fetched) * self.tokens_per_step / (time.perf_counter() - self._since)
        line: Line = {}
        for step, arrays in fetched.items():
            self.write(line)
            metrics = {name: array.item() for name, array in arrays.items()}
            reason, streak = _REASONS.get(metrics.pop("verdict")), metrics.pop("skipped_in_a_row")
            self.last_applied = self.last_applied if reason else step
            line = self._line(step, metrics, reason, rate)
            if streak >= self.max_skipped_in_a_row or (step == self.last_step and streak > 1):
                self.write(line)
                raise RunError(
                    f"The run has diverged: {streak} steps in a row were skipped, up to step "
                    f"{step}. Its checkpoints are kept. To go on with a lower rate: jaxpt train "
                    f"{shlex.quote(self.run_dir)} run_dir=NEW optimizer.lr=LOWER "
                    f"branch_from={shlex.quote(self.run_dir)}/checkpoints/STEP"
                )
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
