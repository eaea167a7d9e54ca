"""What a run writes as it goes, and the scores that are read from it.

metrics.jsonl is written so that no checkpoint is ever ahead of it. log.txt has each start, how it
ended, its warnings, and every host's errors.

A score belongs to one step, one text and one objective, and only scores of one basis compare. An
evaluation's line has `scored_on`: the basis of `eval_loss`, of each `eval_sets.NAME` and of each
`eval_tasks.NAME`. A set's basis leaves out the tokenizer, so that its bits per byte compare.
"""

import logging
import math
import os
import re
import statistics
import tempfile
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

import orjson
import xxhash

from jaxpt.config.run import Config
from jaxpt.errors import Stop, TransientError, UserError
from jaxpt.runs.folder import EVALUATION_KEYS, RunDir
from jaxpt.system.console import log, printable, without_secrets
from jaxpt.system.files import append, is_local, read_json, remove_file, write_json, write_whole
from jaxpt.system.watchdog import before_abort

Line = dict[str, Any]

_HELD = ".held-line.json"

KILLED = "was killed, or lost its first host."
_FLUSH_SECONDS = 5  # A bucket allows one write a second to an object.
_LAST_FLUSH_SECONDS = 15
# A message's later lines are indented, so none of them can pass for one of these.
_EVENT = re.compile(r"^(\S+) host 0: (?:start at step (\d+)|end with status (\d+): (.*))", re.M)


class MetricsFile:
    """Open for appending. A bucket cannot append, so there each sync uploads the whole file."""

    def __init__(self, run: Callable[[], RunDir], history: RunDir, step: int):
        """Start with the lines that `history` has up to `step`, and any of the user's own."""
        self._run, self._path = run, run().metrics_file
        content, last = bytearray(), 0
        for written, line in history.metrics_as_written():
            if not line or _is_within(line, step):
                content += written
                last = line["step"] if line else last
        held = held_line(history)
        self.unfinished: Line | None = held if last < step == held.get("step") else None
        """The line of `step`, if the run stopped after saving that step and before writing it."""
        write_whole(self._path, bytes(content))
        self._file: IO[bytes]
        if is_local(self._path):
            self._file = self._path.open("ab")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(content)

    def append(self, line: Line) -> None:
        self._file.write(_encode(line))
        self._file.flush()

    def hold(self, line: Line) -> None:
        """Keep a line, and all before it, safe from a crash until it is appended and released."""
        with self._unless_the_bucket_fails():
            self._sync()
        with self._unless_the_bucket_fails():
            write_json(self._run().path / _HELD, line)

    def release(self, *, is_last: bool) -> None:
        """No later upload makes up for the last one, so the run has not finished if that fails."""
        with nullcontext() if is_last else self._unless_the_bucket_fails():
            self._sync()
            remove_file(self._run().path / _HELD)

    def close(self) -> None:
        if not self._file.closed:
            with self._file, self._unless_the_bucket_fails():
                self._sync()

    def _sync(self) -> None:
        if is_local(self._path):
            os.fsync(self._file.fileno())
        else:
            self._file.seek(0)
            write_whole(self._path, self._file.read())

    @contextmanager
    def _unless_the_bucket_fails(self) -> Iterator[None]:
        """A failed upload must not cost the run a checkpoint, and the next one makes up for it."""
        try:
            yield
        except TransientError as error:
            log.warning("%s is not up to date: %s", self._path, error)


def held_line(run: RunDir) -> Line:
    """The line of a step that is saved and may yet have to be evaluated. Empty if there is none."""
    return read_json(run.path / _HELD) if (run.path / _HELD).exists() else {}


def replace_line(run: RunDir, line: Line) -> None:
    """Put a line in the place of its step's. No MetricsFile may be open."""
    lines = (
        _encode(line) if old and old["step"] == line["step"] else written
        for written, old in run.metrics_as_written()
    )
    write_whole(run.metrics_file, b"".join(lines))


def _is_within(line: Line, steps: int) -> bool:
    """Whether a start after so many steps keeps it. A start from none evaluates step 0 anew."""
    return steps > 0 and line["step"] <= steps


def _encode(line: Line) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


class Start(NamedTuple):
    step: int
    status: int | None = None
    """None if it is still going, or was killed."""
    message: str = ""


def starts_of(run: RunDir) -> list[Start]:
    text = run.log_file.read_text("utf-8", "replace") if run.log_file.exists() else ""
    starts: list[Start] = []
    for _, step, status, message in _EVENT.findall(text):
        if step:
            starts.append(Start(int(step)))
        elif starts:
            starts[-1] = starts[-1]._replace(status=int(status), message=message)
    return starts


class RunLog(logging.Handler):
    """Holds its lines back until the run starts, so that a refused run writes nothing."""

    def __init__(self, run: RunDir, host: int):
        super().__init__(logging.WARNING)
        self.run: Callable[[], RunDir] = lambda: run
        """Where the run is now."""
        self._host = host
        self._lines: list[str] = []
        self._ended = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="log.txt", daemon=True)

    @contextmanager
    def listening(self) -> Iterator[None]:
        log.addHandler(self)
        try:
            with before_abort(self.finish):
                yield
        finally:
            log.removeHandler(self)
            self.finish()

    @property
    def has_started(self) -> bool:
        return self._writer.ident is not None

    def start(self, step: int, details: str = "") -> None:
        if self._host == 0:
            lines = [self._line(f"start at step {step}{details and ', '}{details}")]
            if any(each.status is None for each in starts_of(self.run())[-1:]):
                lines.insert(0, self._line(f"The start before this one {KILLED}"))
            self._lines[:0] = lines
            self._write()
        self._writer.start()

    def end(self, status: int, message: str) -> None:
        self._lines.append(self._line(f"end with status {status}: {message}"))

    def emit(self, record: logging.LogRecord) -> None:
        if status := getattr(record, "status", None):
            self.end(status, record.getMessage())
        else:
            self._lines.append(self._line(f"{record.levelname.lower()}: {record.getMessage()}"))

    def _line(self, message: str) -> str:
        first, _, rest = printable(without_secrets(message)).partition("\n")
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return f"{time} host {self._host}: {first}\n{textwrap.indent(rest, '    ')}".rstrip() + "\n"

    def _keep_writing(self) -> None:
        while not self._ended.wait(_FLUSH_SECONDS):
            self._write()
        self._write()

    def _write(self) -> None:
        if lines := self._lines[:]:
            with suppress(Stop, OSError):  # They are on the console too, and may get through later.
                append(self.run().log_file, "".join(lines).encode())
                del self._lines[: len(lines)]

    def finish(self) -> None:
        """Write what is left, but do not wait out an outage. Later lines are dropped."""
        self._ended.set()
        if self.has_started:
            self._writer.join(_LAST_FLUSH_SECONDS)


class HeldOutLoss(NamedTuple):
    step: int
    loss: float
    basis: str


def basis_of(*facts: Any) -> str:
    """Stands for all that decides what a score is a measure of."""
    return xxhash.xxh3_64_hexdigest(orjson.dumps(facts, list, orjson.OPT_SORT_KEYS))


def benchmark_scores(metrics: dict[str, Any]) -> dict[str, str]:
    """Each of a task's scores as it is shown, with its standard error."""
    scores = {}
    for key, value in metrics.items():
        if key != "items" and "_stderr" not in key and value is not None:
            error = metrics.get(error_key(key))
            scores[key] = f"{value:.4f}" + ("" if error is None else f" ± {error:.4f}")
    return scores


def error_key(metric: str) -> str:
    """lm-eval's filter, if it is not the usual one, follows a comma."""
    name, comma, filter_ = metric.partition(",")
    return f"{name}_stderr{comma}{filter_}"


def is_evaluation(line: Line) -> bool:
    return not EVALUATION_KEYS.isdisjoint(line)


def latest_values(lines: Iterable[Line]) -> Line:
    """The last value of each metric. The scores are all of one step: the last one evaluated."""
    latest: Line = {}
    for line in lines:
        if is_evaluation(line):
            latest = {key: value for key, value in latest.items() if key not in EVALUATION_KEYS}
        latest |= line
    return latest


def own_evaluations(run: RunDir, lines: Iterable[Line]) -> list[Line]:
    """Those of the run's `lines` that it evaluated itself, rather than took from its parent."""
    starts = run.record().get("starts")
    inherited = starts[0]["step"] if starts else 0
    own = [line for line in lines if is_evaluation(line) and not _is_within(line, inherited)]
    if all("scored_on" in line for line in own):
        return own
    config, trained_on = run.config(), training_basis(run)
    return [{"scored_on": _bases_by_settings(line, config, trained_on)} | line for line in own]


def training_basis(run: RunDir) -> str:
    """Of the training loss at the run's end."""
    data = run.config().data
    weights = list(data.weights_by_stage().values())[-1]
    sources = run.record().get("sources", {})
    tokens = sorted((sources[name]["fingerprint"], weights.get(name, 0)) for name in sources)
    return basis_of(tokens, data.objective, data.mask_rate)


def _bases_by_settings(line: Line, config: Config, trained_on: str) -> dict[str, str]:
    """For a line that names none, so that runs with the same settings are still compared."""
    settings = config.eval
    bases = {"eval_loss": basis_of(trained_on, settings.holdout, settings.max_tokens)}
    for name in line.get("eval_sets") or ():
        text = settings.sets[name].model_dump() if name in settings.sets else config.run_dir
        bases[f"eval_sets.{name}"] = basis_of(text, config.data.mask_rate, settings.max_tokens)
    for name in line.get("eval_tasks") or ():
        bases[f"eval_tasks.{name}"] = basis_of(name, settings.tasks, settings.task_limit)
    return bases


def held_out_loss(line: Line) -> HeldOutLoss | None:
    """What picks the best checkpoint: the held-out loss, or with none, the mean over the sets."""
    sets = (line.get("eval_sets") or {}).items()
    losses = {f"eval_sets.{name}": scores.get("loss") for name, scores in sets}
    if "eval_loss" in line:
        losses = {"eval_loss": line["eval_loss"]}
    if not losses or not all(loss is not None and math.isfinite(loss) for loss in losses.values()):
        return None
    basis = basis_of([line.get("scored_on", {}).get(key) for key in sorted(losses)])
    return HeldOutLoss(line["step"], statistics.fmean(losses.values()), basis)


def held_out_losses(evaluations: Iterable[Line]) -> list[HeldOutLoss]:
    return list(filter(None, map(held_out_loss, evaluations)))


def stopped_early_at(evaluations: Sequence[Line], patience: int | None) -> int | None:
    """The step at which a run ran out of patience, unless it has been given more since."""
    latest = evaluations[-1] if evaluations else {}
    return latest["step"] if patience and latest.get("stopped_early", 0) >= patience else None


def best_checkpoint(run: RunDir, evaluations: list[Line] | None = None) -> HeldOutLoss | None:
    """Of those that are there, and were scored on the same text as the latest evaluation."""
    if evaluations is None:
        evaluations = own_evaluations(run, run.metrics())
    scores = held_out_losses(evaluations)
    alike = [score for score in scores if score.basis == scores[-1].basis]
    alike.sort(key=lambda score: (score.loss, -score.step))
    by_step = {score.step: score for score in alike}
    step = run.first_checkpoint_of(by_step)
    return None if step is None else by_step[step]


def require_best_step(run: RunDir) -> int:
    if best := best_checkpoint(run):
        return best.step
    raise UserError(
        f"--step best: no checkpoint of {run.path} has a held-out loss. Give a step's number, or "
        "leave the option out for the newest."
    )
