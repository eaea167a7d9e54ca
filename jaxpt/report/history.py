"""What a run has logged, as curves, events and samples."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir
from jaxpt.runs.status import status_of

_METRICS = (
    "loss",
    "lr",
    "grad_norm",
    "tokens_per_second",
    "eval_loss",
    "eval_bits_per_byte",
    "balance_loss",
    "expert_load_max",
)
# For each key that has scores by name: the curves' metric, and the score that they show.
_BY_NAME = {
    "eval_sources": ("eval_loss", "loss"),
    "eval_sets": ("eval_sets", "loss"),
    "eval_tasks": ("eval_tasks", "acc"),
}


AXES = {"step": "step", "tokens": "tokens", "flops": "FLOPs", "time": "seconds of training"}


class Event(NamedTuple):
    step: int
    kind: Literal["resumed", "new stage", "skipped"]
    detail: str


@dataclass
class History:
    name: str
    config: dict[str, Any]
    latest: dict[str, float] = field(default_factory=dict)  # The last value of each number.
    curves: dict[tuple[str, str | None], np.ndarray] = field(default_factory=dict)
    """Rows of (step, value), by metric and by source. The whole mixture's source is None."""
    events: list[Event] = field(default_factory=list)
    samples: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # By prompt.
    status: dict[str, Any] = field(default_factory=dict)
    progress: np.ndarray = field(default_factory=lambda: np.zeros((1, len(AXES))))
    """A row for step 0 and for each logged one, with a column for each of `AXES`."""

    def along(self, axis: str, steps: Any) -> np.ndarray:
        """Where some steps lie on an axis."""
        if axis == "step":
            return np.asarray(steps, float)
        column = self.progress[:, list(AXES).index(axis)]
        if np.isnan(column).any():
            raise UserError(f"--axis {axis}: {self.name} has not logged that. Use another axis.")
        return np.interp(steps, self.progress[:, 0], column)


def read_history(run: RunDir, name: str, config: dict[str, Any]) -> History:
    """Everything up to the last complete line, so the run may still be going."""
    history = History(name, config)
    _read_metrics(run, history)
    history.status = status_of(run)
    for key in ("eval_loss", "eval_bits_per_byte"):  # Not a parent's, nor an earlier evaluation's.
        if history.status[key] is None:
            history.latest.pop(key, None)
    for start in run.record().get("starts", []):
        if start["step"]:
            history.events.append(Event(start["step"], "resumed", str(start.get("time", ""))))
    for stage in history.config["data"]["stages"]:
        if stage["start_step"] <= history.latest.get("step", 0):
            changes = [f"{name} {weight:g}" for name, weight in (stage["weights"] or {}).items()]
            changes += [f"batch size {size}"] if (size := stage["batch_size"]) else []
            history.events.append(Event(stage["start_step"], "new stage", ", ".join(changes)))
    history.events.sort()
    return history


def _read_metrics(run: RunDir, history: History) -> None:
    # Arrays of doubles hold a million lines in a fraction of the memory that lists would take.
    points: dict[tuple[str, str | None], array[float]] = defaultdict(lambda: array("d"))
    step, progress = 0, array("d", [0] * len(AXES))
    try:
        for line in run.metrics():
            step = history.latest["step"] = int(line["step"])
            for metric in _METRICS:
                if (value := line.get(metric)) is not None:
                    points[metric, None].extend((step, value))
            for total in ("tokens", "mfu"):
                if (value := line.get(total)) is not None:
                    history.latest[total] = float(value)
            if "tokens" in line:
                rate = line.get("tokens_per_second") or math.nan
                seconds = progress[-1] + (line["tokens"] - progress[-3]) / rate
                progress.extend((step, line["tokens"], line.get("flops", math.nan), seconds))
            for key, (metric, part) in _BY_NAME.items():
                for name, scores in (line.get(key) or {}).items():
                    if scores.get(part) is not None:
                        points[metric, name].extend((step, scores[part]))
            for sample in line.get("samples") or ():
                history.samples.setdefault(sample["prompt"], []).append((step, sample["text"]))
            if reason := line.get("skipped"):
                history.events.append(Event(step, "skipped", str(reason)))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise UserError(
            f"{run.path / 'metrics.jsonl'}: the line at or after step {step} is not one that "
            "jaxpt wrote. Remove it."
        ) from None
    history.progress = np.frombuffer(progress).reshape(-1, len(AXES))
    history.curves = {key: np.frombuffer(values).reshape(-1, 2) for key, values in points.items()}
    history.latest |= {key: values[-1] for (key, source), values in points.items() if not source}
