"""Each step's metrics, as lines for the log, the terminal and the trackers; and the profiler.

The logger also stops a run that has diverged, and `Trend` one that has ceased to improve. A tracker
or a profiler that fails is dropped, and training goes on.
"""

import math
import shlex
import sys
import textwrap
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import jax
from jax import Array
from rich.progress import BarColumn, TextColumn
from upath import UPath

from jaxpt.config.yaml_file import flatten
from jaxpt.data.pipeline import StepBatch
from jaxpt.errors import Diverged
from jaxpt.evaluate.scoring import in_bits_per_byte
from jaxpt.evaluate.tasks import in_words
from jaxpt.runs.metrics import HeldOutLoss, Line, held_out_loss, latest_values
from jaxpt.system.console import duration, for_sharing, log, optional, progress_bar
from jaxpt.system.files import is_local, user_cache
from jaxpt.training.progress import SkipReason
from jaxpt.training.step import State

Sink = Callable[[Line], None]
Send = Callable[[int, dict[str, float]], None]

_REASONS = {
    SkipReason.LISTED: "it is in train.skip_steps",
    SkipReason.NOT_FINITE: "its loss or gradient is not finite",
    SkipReason.SPIKE: "its loss or gradient is far above the recent range",
}
BLOWN_UP = 3  # A loss has, at this many times that of guessing.
# A held-out loss has turned upward once it is this far above its best, or above it this often.
_CLEAR_RISE, _LASTING_RISE = 1.01, 3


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
    learning_rate: Callable[[int], float | None]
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
    is_sound: bool = True
    """Whether the latest step, even if it was skipped, had a loss better than guessing."""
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
        self.is_sound = bool(fetched[max(fetched)].get("loss", 0) < 0.99 * self.guessing_loss)
        line: Line = {}
        diverged = None
        for step, arrays in fetched.items():
            self.write(line)
            metrics = jax.tree.map(lambda array: array.tolist(), dict(arrays))
            reason = _REASONS.get(metrics.pop("skip_reason"))
            streak = metrics.pop("skipped_in_a_row")
            line = self._line(step, metrics, reason, speed)
            if sign := self._divergence(step, metrics.get("loss", 0), reason, streak):
                diverged = diverged or Diverged(f"{sign}, up to step {step}", self.last_good_step)
                if not self.is_sound:  # Or else the last step is saved, and needs all its lines.
                    break
        self._since, self._flushed = time.perf_counter(), line
        if diverged:
            self.write(line)
            raise diverged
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
        elif loss > self.guessing_loss * (0.99 if self._has_blown_up else BLOWN_UP):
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


class Trend:
    """Follows the held-out loss, to remark when it turns upward and to stop when patience runs out.

    It goes by the scores alone, so every host, and every start of a run, decides alike.
    """

    def __init__(self, earlier: Iterable[HeldOutLoss], patience: int | None, last_step: int):
        self._patience, self._last_step = patience, last_step
        self._best: HeldOutLoss | None = None
        self._since_best = 0
        self._turn: HeldOutLoss | None = None
        for score in earlier:
            self._add(score)

    def observe(self, _: State, line: Line) -> Line:
        """To follow the evaluations. `stopped_early` makes this step the run's last."""
        if not (score := held_out_loss(line)):
            return {}
        self._add(score)
        if self._patience and self._since_best >= self._patience and score.step < self._last_step:
            return {"stopped_early": self._since_best}
        return {}

    def remark(self, line: Line) -> None:
        """A sink, so that what it says comes after the scores."""
        best, turn = self._best, self._turn
        if best and "stopped_early" in line:
            log.info("Stopping early, by train.patience: step %d is still the best.", best.step)
        elif best and turn and turn.step == line["step"] < self._last_step:
            advice = "" if self._patience else " train.patience stops a run that no longer gains."
            log.warning(
                "the held-out loss has turned upward, from %.4f at step %d to %.4f at step %d. "
                "The model may be overfitting, or the learning rate too high.%s",
                *(best.loss, best.step, turn.loss, turn.step, advice),
            )

    def _add(self, score: HeldOutLoss) -> None:
        if score.step == 0:  # A baseline, which has no checkpoint to go back to.
            return
        best = self._best
        if not best or best.basis != score.basis or score.loss < best.loss:
            self._best, self._since_best, self._turn = score, 0, None
            return
        self._since_best += 1
        margin = _CLEAR_RISE if self._since_best < _LASTING_RISE else 1
        if not self._turn and score.loss > margin * best.loss:
            self._turn = score


@contextmanager
def display(first: int, last: int, tokens: int, *, causal: bool) -> Iterator[Sink]:
    """The run as a person sees it: a progress bar on a terminal, and plain lines in a log."""

    def score(loss: float, bits_per_byte: float) -> str:
        return f"loss {loss:.4f}, {in_bits_per_byte(bits_per_byte, causal=causal)}"

    with progress_bar(BarColumn(bar_width=12), TextColumn("{task.description}")) as bar:
        task = bar.add_task(f"step {first}/{last}", total=last, completed=first)

        @optional("Showing a step")
        def show(line: Line) -> None:
            step = line["step"]
            if line.get("loss") is not None:
                status = _status(line, last, tokens)
                bar.update(task, completed=step, description=status)
                if bar.disable:
                    log.info("%s", status)
            if "eval_loss" in line:
                log.info(
                    "step %d  held-out %s",
                    step,
                    score(line["eval_loss"], line["eval_bits_per_byte"]),
                )
            for name, own in line.get("eval_sources", {}).items():
                if len(line["eval_sources"]) > 1:
                    log.info("  %s: %s", name, score(own["loss"], own["bits_per_byte"]))
            for name, own in line.get("eval_sets", {}).items():
                log.info("step %d  %s: %s", step, name, score(own["loss"], own["bits_per_byte"]))
            for name, own in line.get("eval_tasks", {}).items():
                log.info("step %d  %s: %s", step, name, in_words(own))
            for sample in line.get("samples", []):
                text = textwrap.indent(sample["text"], "  | ", lambda _: True)
                log.info("step %d  sample:\n%s", step, text)

        yield show


def _status(line: Line, last: int, tokens: int) -> str:
    rate = line["tokens_per_second"]
    parts = [
        f"step {line['step']}/{last}",
        f"{'estimated ' if line.get('loss_is_estimate') else ''}loss {line['loss']:.4f}",
        f"{rate:,.0f} tokens/s",
        *([f"MFU {line['mfu']:.1%}"] if line["mfu"] else []),
        f"{duration((tokens - line['tokens']) / rate)} left",
    ]
    return "  ".join(parts)


@contextmanager
def tensorboard(run: UPath, step: int) -> Iterator[Send]:
    from tensorboardX import SummaryWriter

    # Steps that a resume repeats replace their earlier values.
    with SummaryWriter(str(run / "tensorboard"), purge_step=step + 1, flush_secs=30) as writer:

        def send(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield send


@contextmanager
def weights_and_biases(run: UPath, project: str, run_id: str, config: Any) -> Iterator[Send]:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        login_timeout=10,
        init_timeout=30,
        finish_timeout=60,
        disable_git=True,
        x_disable_meta=True,  # It has the command line, with any URL's password, and local paths.
    )
    tracked = wandb.init(
        project=project,
        name=run.name,
        id=run_id,
        resume="allow",
        config=for_sharing(config),
        dir=str(run if is_local(run) else user_cache()),
        settings=settings,
    )
    exit_code = 1
    try:  # In a `with`, it would print any error's traceback as it is, past the log.
        tracked.define_metric("*", step_metric="step")
        yield lambda step, numbers: tracked.log({"step": step, **numbers})
        exit_code = 0
    finally:
        tracked.finish(exit_code)


@contextmanager
def guarded(name: str, tracker: AbstractContextManager[Send]) -> Iterator[Sink]:
    """A sink that hands each line's numbers to `tracker`, for as long as it works."""
    send: Send | None = None

    def write(line: Line) -> None:
        nonlocal send
        numbers = {key: value for key, value in flatten(line).items() if _is_number(value)}
        trying, send = send, None
        if trying:
            with optional(name):
                trying(numbers.pop("step"), numbers)
                send = trying

    opened = ExitStack()
    with optional(name):
        send = opened.enter_context(tracker)
    try:
        yield write
    finally:
        ending = sys.exc_info()  # A tracker that sees the error marks its run as failed.
        with optional(name):
            opened.__exit__(*ending)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def profiled(
    batches: Iterable[StepBatch], first: int, last: int, folder: str
) -> Iterator[StepBatch]:
    """The same batches, with a trace of the steps that take those from `first` to `last`."""
    remaining = iter(batches)
    for loaded in remaining:
        if not first <= loaded.step <= last:
            yield loaded
            continue
        tracing = ExitStack()
        with optional("The profiler"):
            jax.block_until_ready(jax.live_arrays())
            jax.profiler.start_trace(folder)
            tracing.callback(_stop_profiler, loaded.step, last, folder)
        with tracing:
            yield loaded
            yield from islice(remaining, last - loaded.step)


def _stop_profiler(first: int, last: int, folder: str) -> None:
    with optional("The profiler"):
        try:
            jax.block_until_ready(jax.live_arrays())
        finally:
            jax.profiler.stop_trace()
        log.info("Wrote a profile of steps %d to %d to %s.", first, last, folder)
