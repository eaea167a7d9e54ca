"""How runs are doing, from their folders alone, and their ranking as a table, best first.

Only scores of one basis are ranked together. Runs that differ only in their seed share a row, and
a lead is weighed against the seeds' noise.
"""

import functools
import math
import shlex
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir, Snapshot, heartbeat_of, is_in_use
from jaxpt.runs.metrics import (
    KILLED,
    Line,
    basis_of,
    best_checkpoint,
    held_line,
    is_evaluation,
    own_evaluations,
    starts_of,
    stopped_early_at,
    training_basis,
)
from jaxpt.system.console import duration
from jaxpt.system.files import locate

LIVE = ("running", "stalled")
"""The states in which a process holds the run."""

_DEEPEST = 2  # A folder of runs may hold sweeps, which are folders of runs.
_A_WHILE = 10  # Seconds. A shorter pause between steps needs no explaining.
_LINES_FOR_A_RATE = 15
_CLEAN_STOPS = (0, 129, 130, 143)
_SCORES = ("eval_loss", "eval_bits_per_byte", "eval_sets", "eval_tasks")
_UNKNOWN_AT_FIRST = (
    *("steps", "loss", *_SCORES, "eval_step", "scored_on", "masked", "tokenizer"),
    *("best_step", "best_loss", "seconds_left", "checkpoint_step", "ended", "stopped_early"),
)

_Row = tuple[str, ...]
"""Its settings."""
_Column = dict[str, dict[_Row, list[float]]]
"""By basis and by row, the values of the seeds."""
_RANKED_BY = ("Sets' bits per byte", "Bits per byte", "Held-out loss", "Loss")
"""Those that compare best come first: sets do not move with the mixture, nor bits per byte with
the size of the tokens."""


def find_runs(names: Sequence[str]) -> list[RunDir]:
    """Each name is a run or a folder of runs. What else a glob finds beside a run is left out."""
    paths = [locate(name) for name in names]
    folders = {path.parent for path in paths if _is_run(RunDir(path))}
    runs = []
    for name, path in zip(names, paths, strict=True):
        if _is_run(RunDir(path)):
            runs.append(RunDir(path))
        elif not path.exists():
            raise UserError(f"{name}: no such folder.")
        elif inner := _runs_in(RunDir(path)):
            runs += inner
        elif path.parent not in folders:
            raise UserError(f"{name}: not a run folder, nor a folder of runs.")
    once: dict[str, RunDir] = {}
    for run in runs:  # One that is named twice, or by a link too, would count as another seed.
        once.setdefault(str(run.path.resolve()), run)
    return list(once.values())


def _runs_in(folder: RunDir, depth: int = 1) -> list[RunDir]:
    paths = sorted(folder.path.iterdir(), key=str) if folder.path.is_dir() else []
    runs = []
    for inner in map(RunDir, paths):
        with suppress(PermissionError):  # As for a disk's lost+found.
            if _is_run(inner):
                runs.append(inner)
            elif depth < _DEEPEST:
                runs += _runs_in(inner, depth + 1)
    return runs


def _is_run(run: RunDir) -> bool:
    return run.started or is_in_use(run)


def is_starting(run: RunDir) -> bool:
    """Whether a process has locked the folder, and has yet to write the run into it."""
    return not run.config_file.exists() and is_in_use(run)


def status_of(run: RunDir, see: Callable[[Line], None] = lambda _: None) -> dict[str, Any]:
    """`see` gets each line of the metrics, so that a caller need not read them again."""
    run = Snapshot(run.path)
    if is_starting(run):
        known = {"run_dir": str(run.path), "step": 0, "failed_starts": 0}
        return known | dict.fromkeys(_UNKNOWN_AT_FIRST) | _signs_of_life(run)
    record, running, starts = run.record(), is_in_use(run), starts_of(run)
    config, checkpoint = run.config(), run.newest_checkpoint()
    latest: Line = {}
    evaluations, rates = [], deque[float](maxlen=_LINES_FOR_A_RATE)
    for line in run.metrics():
        see(line)
        latest |= line
        if rate := line.get("tokens_per_second"):
            rates.append(rate)
        if is_evaluation(line):
            evaluations.append(line)
    evaluations = own_evaluations(run, evaluations)
    step, steps = latest.get("step", 0), config.train.steps
    last = starts[-1] if starts else None
    has_stopped_early = checkpoint == step == stopped_early_at(evaluations, config.train.patience)
    end = step if has_stopped_early else steps
    if running:
        state = "running"
    elif last and last.status not in (None, *_CLEAN_STOPS):
        state = "failed"
    else:
        awaits_evaluation = step < steps == held_line(run).get("step")
        state = "finished" if checkpoint == end and not awaits_evaluation else "stopped"
    scores = evaluations[-1] if evaluations else {}
    if state == "finished" and scores.get("step") != end:
        scores = {}
    best = best_checkpoint(run, evaluations)

    over = starts[:-1] if running and last and last.status is None else starts
    fruitless = takewhile(
        lambda start: start.step >= (checkpoint or 0) and start.status not in _CLEAN_STOPS,
        reversed(over),
    )
    timeline = run.timeline()
    tokens_left = timeline.tokens(end) - timeline.tokens(step)
    killed = f"It {KILLED}" if last and last.status is None else None
    status = {
        "run_dir": str(run.path),
        "state": state,
        "step": step,
        "steps": steps,
        "loss": latest.get("loss"),
        **{key: scores.get(key) for key in _SCORES},
        "eval_step": scores.get("step"),
        "scored_on": scores.get("scored_on", {}) | {"loss": training_basis(run)},
        "masked": not config.model.causal,
        "tokenizer": record.get("tokenizer"),
        "best_step": best and best.step,
        "best_loss": best and best.loss,
        "seconds_left": tokens_left / statistics.median(rates) if rates else None,
        "seconds_since_step": _seconds_since(latest.get("time")),
        "checkpoint_step": checkpoint,
        "failed_starts": len(list(fruitless)),
        "ended": None if running else killed or (last and last.message),
        "stopped_early": has_stopped_early,
        "doing": None,
        "stalled": None,
    }
    return status | _signs_of_life(run, latest.get("time")) if running else status


def _signs_of_life(run: RunDir, logged_at: float | None = None) -> dict[str, Any]:
    """Of a run that a process holds. Its heartbeat also knows of the steps that are not logged."""
    beat = heartbeat_of(run)
    stall = beat.why_stalled() if beat else None
    step_times = filter(None, (logged_at, beat.step_time if beat else None))
    return {
        "state": "stalled" if stall else "running",
        "seconds_since_step": _seconds_since(max(step_times, default=None)),
        "doing": beat.work if beat else None,
        "stalled": stall,
    }


def _seconds_since(moment: float | None) -> float | None:
    """Never negative, though the clock of the run's machine may be ahead."""
    return None if moment is None else max(0.0, time.time() - moment)


def how_to_go_on(run_dir: str) -> str:
    """For a run that has stopped early."""
    return f"To train on: jaxpt train {shlex.quote(run_dir)} train.patience=null"


def describe(status: dict[str, Any]) -> str:
    """A line, and below it whatever needs looking into."""
    below = status["stalled"] or status["ended"]
    if status["state"] == "finished":
        below = status["stopped_early"] and how_to_go_on(status["run_dir"])
    line = f"{status['run_dir']}: {', '.join(_progress(status))}"
    return f"{line}\n  {below}" if below else line


def in_a_word(status: Mapping[str, Any]) -> str:
    is_early = status["state"] == "finished" and status["stopped_early"]
    return "finished early" if is_early else status["state"]


def pace(status: Mapping[str, Any]) -> list[str]:
    """When the last step was, what has kept the next one waiting, and the time left."""
    parts, age = [], status["seconds_since_step"]
    if age is not None:
        parts.append(f"last step {duration(age)} ago")
    if status["doing"] and (age is None or age > _A_WHILE):
        parts.append(f"now: {status['doing'].lower()}")
    if status["seconds_left"] and not status["stalled"]:
        parts.append(f"{duration(status['seconds_left'])} left")
    return parts


def _progress(status: dict[str, Any]) -> list[str]:
    if status["steps"] is None:
        return ["stalled while starting" if status["stalled"] else "starting"]
    parts = [f"{in_a_word(status)} at step {status['step']:,} of {status['steps']:,}"]
    loss = "masked loss" if status["masked"] else "loss"
    if status["loss"] is not None:
        parts.append(f"{loss} {status['loss']:.4f}")
    if status["eval_loss"] is not None:
        when = "" if status["eval_step"] == status["step"] else f" at step {status['eval_step']:,}"
        parts.append(f"held-out {loss} {status['eval_loss']:.4f}{when}")
    parts += pace(status)
    saved = status["checkpoint_step"]
    parts.append("no checkpoint" if saved is None else f"last checkpoint {saved}")
    if status["best_step"] not in (None, status["eval_step"]):
        parts.append(f"best {status['best_step']} with {status['best_loss']:.4f}")
    return parts


def caution(statuses: Sequence[dict[str, Any]]) -> str | None:
    """For wherever the scores of several runs stand side by side."""
    kinds = defaultdict(set)
    for status in statuses:
        for key, basis in (status["scored_on"] or {}).items():
            is_per_token = not key.startswith("eval_tasks.")
            kinds[key].add((basis, is_per_token and status["tokenizer"]))
    if unlike := [key for key, found in kinds.items() if len(found) > 1]:
        return (
            f"These runs do not all compare in {', '.join(unlike)}: their texts, tokenizers or "
            "objectives differ."
        )
    return None


class Entry(NamedTuple):
    settings: Mapping[str, str]
    """The keys in which the runs differ."""
    status: Mapping[str, Any]


class Ranking(NamedTuple):
    table: list[list[str]]
    """A heading, then the rows."""
    notes: list[str]


class _Score(NamedTuple):
    value: float
    basis: str


def ranking(entries: Sequence[Entry]) -> Ranking:
    """Only finished runs are scored, and rows with others come last."""
    keys = [key for key in entries[0].settings if key != "seed"]
    rows: dict[_Row, list[Entry]] = {}
    for entry in entries:
        rows.setdefault(tuple(entry.settings[key] for key in keys), []).append(entry)
    columns = _columns(rows)
    decider = _decider(columns)
    deciding = columns[decider] if decider else {}

    def rank(row: _Row) -> tuple[bool, float, float]:
        for index, by_row in enumerate(deciding.values()):
            if values := by_row.get(row):
                return len(values) < len(rows[row]), index, statistics.fmean(values)
        return True, math.inf, math.inf

    order = sorted(rows, key=rank)
    table = [
        [*row, *(_cell(column, row) for column in columns.values()), _states(rows[row])]
        for row in order
    ]
    notes = []
    if any(len(column) > 1 for column in columns.values()):
        notes.append(
            "In a column, figures with different letters are not comparable: their texts, "
            "tokenizers or objectives (masked or causal) differ."
        )
    if len(deciding) > 1:
        notes.append(
            "So rows are ranked only within a letter. To rank runs with other data, give them all "
            "the same eval.sets."
        )
    elif decider and len(by_row := next(iter(deciding.values()))) > 1:
        whole = [by_row[row] for row in order if len(by_row.get(row, ())) == len(rows[row])]
        notes.append(f"Ranked by {decider.lower()}. {verdict(whole)}".rstrip())
    return Ranking([[*keys, *columns, "Runs"], *table], notes)


def verdict(rows: Sequence[Sequence[float]]) -> str:
    """Whether the first row's lead is more than noise, by Tukey's test at 95%.

    That allows for the first row's being the best of many. Each row has its seeds' scores.
    """
    if len(rows) < 2:
        return ""
    if not (freedom := sum(len(seeds) - 1 for seeds in rows)):
        return "With one seed each, a lead may be noise. To measure that, add --over seed=0,1,2."
    variance = sum(len(seeds) * statistics.pvariance(seeds) for seeds in rows) / freedom
    spread = _critical_range(len(rows), freedom)
    first, *others = rows
    noise = [spread * math.sqrt(variance / 2 * (1 / len(first) + 1 / len(s))) for s in others]
    gaps = [statistics.fmean(seeds) - statistics.fmean(first) for seeds in others]
    lead = f"The first row leads by {gaps[0]:.4f}, and seeds alone give gaps up to {noise[0]:.4f}"
    tied = [index for index, gap in enumerate(gaps) if gap <= noise[index]]
    if tied:
        return f"{lead}: the first {tied[-1] + 2} rows cannot be told apart. Add seeds."
    return f"{lead}: the lead is more than noise."


@functools.cache
def _critical_range(rows: int, freedom: int) -> float:
    from scipy.stats import studentized_range  # It takes a second to import.

    return float(studentized_range.ppf(0.95, rows, freedom))


def as_text(ranked: Ranking) -> str:
    widths = [max(map(len, column)) for column in zip(*ranked.table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in ranked.table]
    return "\n".join([*lines, *ranked.notes])


def _columns(rows: Mapping[_Row, list[Entry]]) -> dict[str, _Column]:
    """By heading. Where some sets are common to all the runs that have any, only those count."""
    finished = [
        (row, entry.status)
        for row, entries in rows.items()
        for entry in entries
        if entry.status["state"] == "finished"
    ]
    sets = [set(_set_scores(status)) for _, status in finished if status.get("eval_sets")]
    common = set.intersection(*sets) if sets else set()
    columns: dict[str, _Column] = {heading: {} for heading in _RANKED_BY}
    for row, status in finished:
        for heading, (value, basis) in _scores(status, common).items():
            columns.setdefault(heading, {}).setdefault(basis, {}).setdefault(row, []).append(value)
    return {heading: column for heading, column in columns.items() if column}


def _set_scores(status: Mapping[str, Any]) -> dict[str, float | None]:
    """Bits per byte, by the set's basis. One that has none is like no other run's."""
    scores = {}
    for name, own in (status.get("eval_sets") or {}).items():
        basis = status["scored_on"].get(f"eval_sets.{name}") or basis_of(status["run_dir"], name)
        scores[basis] = own["bits_per_byte"]
    return scores


def _scores(status: Mapping[str, Any], common_sets: set[str]) -> dict[str, _Score]:
    """By heading. A loss is for each token, so its basis takes in the tokenizer."""
    bases, sets = status["scored_on"], _set_scores(status)
    counted = sorted(common_sets or sets) if sets else []
    bits = [value for basis in counted if (value := sets[basis]) is not None]
    mean = statistics.fmean(bits) if bits and len(bits) == len(counted) else None
    text, held_out_loss = bases.get("eval_loss"), status.get("eval_loss")
    found = {
        "Sets' bits per byte": (mean, counted),
        "Bits per byte": (status.get("eval_bits_per_byte"), text),
        "Held-out loss": (held_out_loss, (text, status.get("tokenizer"))),
        "Loss": (None if held_out_loss else status.get("loss"), bases.get("loss")),
    }
    for name, own in (status.get("eval_tasks") or {}).items():
        found[f"{name} acc"] = own.get("acc"), bases.get(f"eval_tasks.{name}")
    return {
        heading: _Score(value, basis_of(basis))
        for heading, (value, basis) in found.items()
        if value is not None
    }


def _decider(columns: Mapping[str, _Column]) -> str | None:
    """The column in which the most runs can be compared."""

    def most_alike(heading: str) -> int:
        return max(sum(map(len, by_row.values())) for by_row in columns[heading].values())

    return max((each for each in _RANKED_BY if each in columns), key=most_alike, default=None)


def _cell(column: _Column, row: _Row) -> str:
    parts = [
        _spread(by_row[row]) + (f" ({_letters(index)})" if len(column) > 1 else "")
        for index, by_row in enumerate(column.values())
        if row in by_row
    ]
    return ", ".join(parts) or "–"


def _letters(index: int) -> str:
    """From a to z, and then aa."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("a") + index % 26)


def _spread(values: list[float]) -> str:
    """The mean, and the standard deviation over the seeds. One seed is not worth four decimals."""
    if len(values) == 1:
        return f"{values[0]:.3f}"
    return f"{statistics.fmean(values):.4f} ± {statistics.stdev(values):.4f}"


def _states(entries: list[Entry]) -> str:
    states = [entry.status["state"] for entry in entries]
    return ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
