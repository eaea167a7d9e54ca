"""lm-eval's tasks. It words the requests and computes the metrics; jaxpt gives the likelihoods."""

import difflib
import functools
import io
import os
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tqdm
import yaml
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from jaxpt.errors import Stop, TransientError, UserError
from jaxpt.evaluate.likelihood import Likelihood, Request
from jaxpt.system.library_errors import gist, is_transient

_SUPPORTED = ("multiple_choice", "loglikelihood", "loglikelihood_rolling")
_SEED = 1234  # lm-eval's own, so that few-shot examples are the ones that it would draw.
_RESAMPLES = 1000  # For the standard error of a metric that is no mean, such as perplexity.


class HarnessTask:
    """A task, group or tag by its name, or a YAML file with a task or a group."""

    def __init__(self, name: str, file: Path | None, limit: int | None):
        self._place, self._file, self._limit = str(file or name), file, limit
        self.requests: list[Request] = []

        def record(request: Request) -> Likelihood:
            self.requests.append(request)
            return Likelihood(-1.0, False)

        with self._explained():
            self._loaded = _load_file(file) if file else _load_named(name)
            for member, task in self._loaded["tasks"].items():
                if task.OUTPUT_TYPE not in _SUPPORTED:
                    raise UserError(
                        f"{self._place}: the task {member} has output_type {task.OUTPUT_TYPE}, and "
                        f"jaxpt scores only {', '.join(_SUPPORTED)}. Run lm-eval on an export."
                    )
                task.set_fewshot_seed(_SEED)
            # A rehearsal gathers the requests, and meets any mistake in the metrics.
            found = self._evaluate(record, resamples=0)
        for task in self._loaded["tasks"].values():
            task.build_all_requests = lambda **_: None  # Every evaluation asks the same.
        own = next(iter(self._loaded["groups"] or self._loaded["tasks"]))
        self._renamed = {own: name} if file else {}
        self.names = [self._renamed.get(each, each) for each in found]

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

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """lm-eval runs the user's templates and functions, so it may raise anything."""
        try:
            with _contained():
                yield
        except Stop:
            raise
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            place = f"{mark.name}:{mark.line + 1}" if mark else self._place
            raise UserError(f"{place}: {error.problem}. Fix the YAML.") from None
        except Exception as error:
            kind = TransientError if is_transient(error) else UserError
            place = _place_in(self._file, error) if self._file else self._place
            cause = f"{type(error).__name__}: {gist(str(error))}"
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
def _index(folder: Path | None = None) -> Any:
    """Of lm-eval's thousands of task files, which takes seconds; and of those in `folder`."""
    return TaskManager(include_path=folder)


def _load_named(name: str) -> Any:
    if name not in (known := _index().all_tasks):
        close = difflib.get_close_matches(name.lower(), known, n=1)
        fix = f"Did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them."
        raise UserError(f"{name}: there is no such file, and no such task in lm-eval. {fix}")
    return _index().load([name])


def _load_file(file: Path) -> Any:
    """A group's members are lm-eval's tasks, or those in the files beside it."""
    keys = _lines(file)
    if not keys.keys() & {"task", "group"}:
        raise UserError(f"{file}:1: an lm-eval task file needs the key `task` or `group`.")
    manager = _index(file.parent) if "group" in keys else TaskManager(include_defaults=False)
    return manager.load([str(file)])


def _lines(file: Path) -> dict[str, tuple[int, Any]]:
    """The line and the text of each top-level key. Nothing in the file is run."""
    with file.open("rb") as stream:
        root = yaml.compose(stream, yaml.SafeLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    return {str(key.value): (key.start_mark.line + 1, value.value) for key, value in pairs}


def _place_in(file: Path, error: Exception) -> str:
    """The line at fault: in the task's own functions, or that of the key that was being used."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    for place in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(place.filename).parent == file.resolve().parent:
            return f"{place.filename}:{place.lineno}"
    keys, used = _lines(file), [frame.f_code.co_name for frame in frames]
    used += ["dataset_path"] * ("load_dataset" in used)
    named = [key for key, (_, text) in keys.items() if f"'{key}'" in str(error)]
    named += [key for key, (_, text) in keys.items() if f"'{text}'" in str(error)]
    key = next((each for each in used + named if each in keys), None)
    return f"{file}:{keys[key][0]}" if key else str(file)


def _plain_metrics(results: dict[str, Any]) -> dict[str, Any]:
    """lm-eval's `acc,none` is `acc`. A standard error that it cannot give is None."""
    metrics = {
        key.removesuffix(",none"): None if isinstance(value, str) else float(value)
        for key, value in results.items()
        if "," in key and isinstance(value, str | int | float | np.number)
    }
    return metrics and {"items": results.get("sample_len"), **metrics}


@contextmanager
def _contained() -> Iterator[None]:
    """lm-eval prints, draws bars, forks and uses the global seeds. None of it may reach a run."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_SEED)
    hidden = functools.partialmethod(tqdm.tqdm.__init__, disable=True)
    try:
        with (
            mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),
            mock.patch.object(tqdm.tqdm, "__init__", hidden),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
