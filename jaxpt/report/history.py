"""What a run has logged, as curves, events and samples."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir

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


def read_history(run: RunDir, name: str, config: dict[str, Any]) -> History:
    """Everything up to the last complete line, so the run may still be going."""
    history = History(name, config)
    _read_metrics(run, history)
    for start in run.record().get("starts", []):
        if start["step"]:
            history.events.append(Event(start["step"], "resumed", str(start.get("time", ""))))
    for stage in history.config["data"]["stages"]:
        if stage["start_step"] <= history.latest.get("step", 0):
            weights = ", ".join(f"{name} {weight:g}" for name, weight in stage["weights"].items())
            history.events.append(Event(stage["start_step"], "new stage", weights))
    history.events.sort()
    return history


def _read_metrics(run: RunDir, history: History) -> None:
    # Arrays of doubles hold a million lines in a fraction of the memory that lists would take.
    points: dict[tuple[str, str | None], array[float]] = defaultdict(lambda: array("d"))
    step = 0
    try:
        for line in run.metrics():
            step = history.latest["step"] = int(line["step"])
            for metric in _METRICS:
                if (value := line.get(metric)) is not None:
                    points[metric, None].extend((step, value))
            for total in ("tokens", "mfu"):
                if (value := line.get(total)) is not None:
                    history.latest[total] = float(value)
            for source, scores in (line.get("eval_sources") or {}).items():
                if scores["loss"] is not None:
                    points["eval_loss", source].extend((step, scores["loss"]))
            for sample in line.get("samples") or ():
                history.samples.setdefault(sample["prompt"], []).append((step, sample["text"]))
            if reason := line.get("skipped"):
                history.events.append(Event(step, "skipped", str(reason)))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise UserError(
            f"{run.path / 'metrics.jsonl'}: the line at or after step {step} is not one that "
            "jaxpt wrote. Remove it."
        ) from None
    history.curves = {key: np.frombuffer(values).reshape(-1, 2) for key, values in points.items()}
    history.latest |= {key: values[-1] for (key, source), values in points.items() if not source}
