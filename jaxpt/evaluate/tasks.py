"""Benchmarks by name or file: opened and checked once, then scored as often as is wanted."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from posixpath import basename
from typing import Any, Protocol

from jaxpt.corpus.inputs import Input
from jaxpt.devices import hosts
from jaxpt.errors import UserError
from jaxpt.evaluate.choices import ChoicesTask
from jaxpt.evaluate.likelihood import Encoded, Likelihood, Request, encode, likelihoods
from jaxpt.evaluate.pieces import BatchShape
from jaxpt.infer.model import Model
from jaxpt.system.console import log
from jaxpt.system.files import is_local, locate
from jaxpt.system.redaction import without_secrets
from jaxpt.tokenizer import Tokenizer

Results = dict[str, dict[str, Any]]
"""Each task's metrics, by its name. A metric's standard error is `NAME_stderr`."""

NEEDS_CAUSAL = "benchmarks score a text from left to right, which a masked model cannot do."
_YAML = (".yaml", ".yml")
_SHORTEST_ROW, _TOKENS_AT_ONCE = 256, 1024


class Task(Protocol):
    names: list[str]
    """Of its results. A group has its members' too."""
    requests: list[Request]
    basis: str
    """Stands for what is asked."""

    def metrics(self, likelihoods: Sequence[Likelihood]) -> Results: ...


def open_tasks(specs: Sequence[str], limit: int | None) -> list[Task]:
    """Each is one of lm-eval's names, its task YAML, or a JSON Lines file of choices."""
    tasks, givers = [], dict[str, str]()
    for spec in dict.fromkeys(specs):
        tasks.append(task := _open_task(spec, limit))
        for name in task.names:
            if givers.setdefault(name, spec) != spec:
                raise UserError(
                    f"{givers[name]} and {spec} both give a task named {name}. "
                    "Rename a file, or leave one out."
                )
    return tasks


def _open_task(spec: str, limit: int | None) -> Task:
    file = Input(without_secrets(spec), path := locate(spec), size=0, chosen=True)
    name, is_yaml = basename(file.stem), file.suffix in _YAML
    if not (is_yaml or file.named_format or "/" in spec or path.is_file()):
        return _harness(spec)(spec, None, limit)
    if not path.is_file():
        raise UserError(f"{spec}: no such file. A task is a JSONL or YAML file, or lm-eval's name.")
    if not is_yaml:
        return ChoicesTask(name, file._replace(size=path.stat().st_size), limit)
    if not is_local(path):
        raise UserError(f"{spec}: lm-eval reads only local task files. Copy it to this machine.")
    return _harness(spec)(name, Path(path.path), limit)


def _harness(spec: str) -> Any:
    # Or `datasets` would tell its makers' server of each local file that it opens.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        from jaxpt.evaluate.harness import HarnessTask
    except ImportError as error:
        raise UserError(
            f"{spec}: a task that is no JSONL file needs lm-eval ({error}). "
            "Install jaxpt with its eval extra."
        ) from None
    return HarnessTask


class Benchmarks:
    """The first host has the tasks and computes their metrics. Every host scores its rows."""

    def __init__(self, tasks: Sequence[Task], tokenizer: Tokenizer, window: int):
        """Every host must call this. The others give no tasks."""
        self._tasks, self._window = tasks, window
        with hosts.together():
            requests = [request for task in tasks for request in task.requests]
            encoded = encode(requests, tokenizer, window)
        self._encoded: Encoded = hosts.broadcast(encoded)
        bases = {name: task.basis for task in tasks for name in task.names}
        self.bases: dict[str, str] = hosts.broadcast(bases)
        if encoded.cut:
            log.warning(
                "%d of the benchmarks' %d texts are longer than the window of %d tokens, so the "
                "model does not see their start.",
                *(encoded.cut, encoded.requests, window),
            )

    def __call__(self, model: Model, batch_size: int | None = None) -> Results:
        """A run gives the size of its batches. Otherwise rows are as short as the texts allow."""
        shape = (batch_size, self._window) if batch_size else self._least_shape()
        left, results = likelihoods(model, self._encoded, shape), Results()
        with hosts.together():
            for task in self._tasks:
                results |= task.metrics(left[: len(task.requests)])
                left = left[len(task.requests) :]
        return hosts.broadcast({name: _never_certain(own) for name, own in results.items()})

    def _least_shape(self) -> BatchShape:
        longest = max((piece.size for piece in self._encoded.pieces), default=1)
        length = min(self._window, -(-longest // _SHORTEST_ROW) * _SHORTEST_ROW)
        return max(1, _TOKENS_AT_ONCE // length), length


def _never_certain(metrics: dict[str, Any]) -> dict[str, Any]:
    """Items that are all right, or all wrong, have no spread, yet prove no accuracy of 1 or 0.

    Their error is Agresti and Coull's: that of two more right answers and two more wrong ones.
    """
    count, errors = metrics.get("items", 0) + 4, {}
    for key, value in metrics.items():
        name, comma, filter_ = key.partition(",")
        error = f"{name}_stderr{comma}{filter_}"
        if value in (0, 1) and metrics.get(error) == 0:
            errors[error] = math.sqrt(2 / count * (1 - 2 / count) / count)
    return metrics | errors


def in_words(metrics: dict[str, Any]) -> str:
    """Each score with its standard error."""
    parts = []
    for key, value in metrics.items():
        name, comma, filter_ = key.partition(",")
        if key != "items" and not name.endswith("_stderr") and value is not None:
            error = metrics.get(f"{name}_stderr{comma}{filter_}")
            parts.append(f"{key} {value:.4f}" + ("" if error is None else f" ± {error:.4f}"))
    count = metrics.get("items")
    return ", ".join(parts) + (f" ({count:,} item{'s' * (count > 1)})" if count else "")
