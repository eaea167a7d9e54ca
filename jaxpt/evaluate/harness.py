"""lm-eval's tasks. It words the requests and computes the metrics; jaxpt gives the likelihoods."""

import difflib
import functools
import io
import logging
import random
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks.manager import TaskIndex, load_yaml

from jaxpt.errors import Stop, TransientError, UserError
from jaxpt.evaluate.tasks import Likelihood, Request
from jaxpt.runs.metrics import basis_of
from jaxpt.system.console import gist, is_transient, log

_SUPPORTED = ("multiple_choice", "loglikelihood", "loglikelihood_rolling")
_SEED = 1234  # lm-eval's own, so that few-shot examples are the ones that it would draw.
_RESAMPLES = 1000  # For the standard error of a metric that is no mean, such as perplexity.
_MOST_WARNINGS = 5


class HarnessTask:
    """A task, group or tag by its name, or a YAML file with a task or a group."""

    def __init__(self, name: str, path: Path | None, limit: int | None):
        self._place, self._file, self._limit = str(path or name), path, limit
        self.requests: list[Request] = []

        def record(request: Request) -> Likelihood:
            self.requests.append(request)
            return Likelihood(-1.0, False)

        with self._explained() as warnings:
            self._loaded = _load_file(path) if path else _load_named(name)
            for member, task in self._loaded["tasks"].items():
                if task.OUTPUT_TYPE not in _SUPPORTED:
                    raise UserError(
                        f"{self._place}: the task {member} has output_type "
                        f"{task.OUTPUT_TYPE}, and jaxpt scores only {', '.join(_SUPPORTED)}. "
                        "Run lm-eval on an export."
                    )
                task.set_fewshot_seed(_SEED)
            # A rehearsal gathers the requests, and meets any mistake in the metrics.
            found = self._evaluate(record, resamples=0)
        self._report([record.getMessage() for record in warnings])
        for task in self._loaded["tasks"].values():
            task.build_all_requests = lambda **_: None  # Every evaluation asks the same.
        own = next(iter(self._loaded["groups"] or self._loaded["tasks"]))
        self._renamed = {own: name} if path else {}
        self.names = [self._renamed.get(each, each) for each in found]
        self.basis = basis_of(self.requests)

    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, dict[str, Any]]:
        left = iter(likelihoods)
        for task in self._loaded["tasks"].values():
            for instance in task.instances:
                instance.resps = []
        with self._explained():
            found = self._evaluate(lambda _: next(left), _RESAMPLES)
        return {self._renamed.get(name, name): metrics for name, metrics in found.items()}

    def _evaluate(self, answer: Callable[[Request], Likelihood], resamples: int) -> dict[str, Any]:
        options = {"limit": self._limit, "bootstrap_iters": resamples, "log_samples": False}
        results = evaluate(_Answering(answer), self._loaded, **options)["results"]
        return {name: own for name, each in results.items() if (own := _plain_metrics(each))}

    def _report(self, warnings: list[str]) -> None:
        """lm-eval counts an item with no right answer as wrong. In a user's file, it is refused."""
        for warning in warnings if self._file else ():
            if warning.startswith("Label index was not"):
                item = textwrap.shorten(warning.partition("Sample:")[2], 200)
                raise UserError(f"{self._place}: doc_to_target gives no choice of {item}")
        telling = (gist(each) for each in warnings if "using default" not in each)
        for warning in list(dict.fromkeys(telling))[:_MOST_WARNINGS]:
            log.warning("%s: lm-eval says: %s", self._place, warning)

    @contextmanager
    def _explained(self) -> Iterator[list[logging.LogRecord]]:
        """lm-eval runs the user's templates and functions, so it may raise anything."""
        try:
            with _contained() as warnings:
                yield warnings
        except Stop:
            raise
        except Exception as error:
            kind = TransientError if is_transient(error) else UserError
            place, folder = self._place, self._file and self._file.resolve().parent
            for frame in traceback.extract_tb(error.__traceback__):
                if Path(frame.filename).parent == folder:  # One of the task's own functions.
                    place = f"{frame.filename}:{frame.lineno}"
            one_line = " ".join(str(error).split())  # A YAML error has its place on the second.
            cause = f"{type(error).__name__}: {gist(one_line)}"
            raise kind(f"{place}: lm-eval cannot run this task. {cause}") from None


class _Answering(LM):
    def __init__(self, answer: Callable[[Request], Likelihood]):
        super().__init__()
        self._answer = answer

    def loglikelihood(self, requests: list[Any]) -> list[Likelihood]:
        if odd := [each.args for each in requests if {*map(type, each.args)} != {str}]:
            raise TypeError(f"doc_to_text and doc_to_target must give text, not {odd[0]!r}")
        return [self._answer(Request(*each.args)) for each in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [self._answer(Request("", *each.args)).log_probability for each in requests]

    def generate_until(self, requests: list[Any]) -> list[str]:
        raise TypeError("it asks for generated text, and jaxpt gives only likelihoods")


@functools.cache
def _own_tasks() -> Any:
    """The index of lm-eval's thousands of task files, which takes seconds to make."""
    return TaskManager()


def _load_named(name: str) -> Any:
    if name not in (known := _own_tasks().all_tasks):
        close = difflib.get_close_matches(name.lower(), known, n=1)
        fix = f"Did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them."
        raise UserError(f"{name}: there is no such file, and no such task in lm-eval. {fix}")
    return _own_tasks().load([name])


def _load_file(path: Path) -> Any:
    """A group's members are lm-eval's tasks, or those in the files beside it."""
    manager, keys = TaskManager(include_defaults=False), load_yaml(path, resolve_func=False)
    if not keys.keys() & {"task", "group"}:
        raise UserError(f"{path}: an lm-eval task file needs the key `task` or `group`.")
    if "group" not in keys:
        return manager.load([str(path)])
    beside: dict[str, Any] = {}
    TaskIndex.process_cfg(keys, path, beside)
    for other in sorted(path.parent.glob("*.y*ml")):
        with suppress(Exception):  # It is some other YAML. Indexing runs nothing in it.
            TaskIndex.process_cfg(load_yaml(other, resolve_func=False), other, beside)
    manager.task_index.update(_own_tasks().task_index | beside)
    return manager.load([next(iter(beside))])


def _plain_metrics(results: dict[str, Any]) -> dict[str, Any]:
    """lm-eval's `acc,none` is `acc`. A standard error that it cannot give is None."""
    metrics = {
        key.removesuffix(",none"): None if isinstance(value, str) else float(value)
        for key, value in results.items()
        if "," in key and isinstance(value, str | int | float | np.number)
    }
    return metrics and {"items": results.get("sample_len"), **metrics}


@contextmanager
def _contained() -> Iterator[list[logging.LogRecord]]:
    """lm-eval prints, logs, draws bars and uses the global seeds. None of it reaches a run.

    Gives the list that its warnings go to.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_SEED)
    logger, logged = logging.getLogger("lm_eval"), BufferingHandler(sys.maxsize)
    logged.setLevel(logging.WARNING)
    logger.addHandler(logged)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield logged.buffer
    finally:
        logger.removeHandler(logged)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
