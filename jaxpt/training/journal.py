"""Turns what the device reports into lines of metrics, and stops a run that has diverged."""

import shlex
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxpt.errors import RunError
from jaxpt.system.console import log
from jaxpt.training.spikes import Verdict
from jaxpt.training.step import Metrics

Line = dict[str, Any]

_REASONS = {
    Verdict.LISTED: "it is in train.skip_steps",
    Verdict.NOT_FINITE: "its loss or gradient is not finite",
    Verdict.SPIKE: "its loss or gradient is far above the recent range",
}


@dataclass(frozen=True)
class Every:
    """The multiples of any of `periods`, and the last step."""

    periods: tuple[int | None, ...]
    last: int

    def __contains__(self, step: Any) -> bool:
        return step == self.last or any(period and step % period == 0 for period in self.periods)


@dataclass
class Journal:
    steps: Container[int]
    """Those that get a line of training metrics. A skipped step always does."""
    last_step: int
    run_dir: str
    learning_rate: Callable[[int], float]
    tokens_per_step: int
    peak_tokens_per_second: float | None
    max_skipped_in_a_row: int
    readers: Sequence[Callable[[Line], None]]
    sync: Callable[[], None]
    last_applied: int = 0
    """The latest step known to have been applied, which shows that the weights were sound."""
    latest: Line = field(default_factory=dict)
    _pending: dict[int, Metrics] = field(default_factory=dict)
    _since: float = field(default_factory=time.perf_counter)

    def add(self, step: int, metrics: Metrics) -> None:
        self._pending[step] = metrics

    @contextmanager
    def entry(self) -> Iterator[Line]:
        """Wait for the steps added so far, and yield the last one's line to be added to."""
        fetched, self._pending = jax.device_get(self._pending), {}
        rate = len(fetched) * self.tokens_per_step / (time.perf_counter() - self._since)
        for step, metrics in fetched.items():
            line = self._line(step, metrics, rate)
            streak = int(metrics.skipped_in_a_row)
            if metrics.verdict == Verdict.APPLIED:
                self.last_applied = step
            diverged = streak >= self.max_skipped_in_a_row or (
                step == self.last_step and streak > 1
            )
            if step == max(fetched) and not diverged:
                yield line
            if len(line) > 1:
                self.latest |= line
                for reader in self.readers:
                    reader(line)
            if diverged:
                raise RunError(
                    f"The run has diverged: {streak} steps in a row were skipped, up to step "
                    f"{step}. Its checkpoints are kept. To go on with a lower rate: jaxpt train "
                    f"{shlex.quote(self.run_dir)} run_dir=NEW optimizer.lr=LOWER "
                    f"branch_from={shlex.quote(self.run_dir)}/checkpoints/STEP"
                )
        self._since = time.perf_counter()

    def _line(self, step: int, metrics: Metrics, rate: float) -> Line:
        line: Line = {"step": step}
        if reason := _REASONS.get(Verdict(int(metrics.verdict))):
            show = f"jaxpt show {shlex.quote(self.run_dir)} --step {step}"
            log.warning("step %d was skipped: %s. Its text: %s", step, reason, show)
            line["skipped"] = reason
        elif step not in self.steps:
            return line
        peak = self.peak_tokens_per_second
        return line | {
            "loss": float(metrics.loss),
            "lr": self.learning_rate(step),
            "grad_norm": float(metrics.grad_norm),
            "tokens": step * self.tokens_per_step,
            "tokens_per_second": rate,
            "mfu": rate / peak if peak else None,
        }
