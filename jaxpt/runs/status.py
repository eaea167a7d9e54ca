"""How a run is doing, from its folder alone."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir
from jaxpt.runs.lock import is_in_use
from jaxpt.runs.log import KILLED, starts_of
from jaxpt.runs.metrics import Line, held_line
from jaxpt.runs.scores import (
    best_checkpoint,
    is_evaluation,
    own_evaluations,
    training_basis,
)
from jaxpt.system.console import duration
from jaxpt.system.files import locate

_CLEAN_STOPS = (0, 129, 130, 143)
_SCORES = ("eval_loss", "eval_bits_per_byte", "eval_sets", "eval_tasks")
_NOT_YET = "A new run shows there once its text is tokenized and its step is compiled."
_UNKNOWN_AT_FIRST = (
    *("steps", "loss", *_SCORES, "eval_step", "scored_on", "masked", "tokenizer"),
    *("best_step", "best_loss", "seconds_left", "checkpoint_step", "ended"),
)


def find_runs(names: Sequence[str]) -> list[RunDir]:
    """Each name is a run or a folder of runs. What else a glob finds beside a run is left out."""
    paths = [locate(name) for name in names]
    folders = {path.parent for path in paths if _is_run(RunDir(path))}
    runs = []
    for name, path in zip(names, paths, strict=True):
        if _is_run(RunDir(path)):
            runs.append(RunDir(path))
        elif not path.exists():
            raise UserError(f"{name}: no such folder. {_NOT_YET}")
        elif inner := _runs_in(RunDir(path)):
            runs += inner
        elif path.parent not in folders:
            raise UserError(f"{name}: not a run folder, nor a folder of runs. {_NOT_YET}")
    return runs


def _runs_in(folder: RunDir) -> list[RunDir]:
    paths = sorted(folder.path.iterdir(), key=str) if folder.path.is_dir() else []
    return list(filter(_is_run, map(RunDir, paths)))


def _is_run(run: RunDir) -> bool:
    return run.started or is_in_use(run)


def is_starting(run: RunDir) -> bool:
    """Whether a process has locked the folder, and has yet to write the run into it."""
    return not run.config_file.exists() and is_in_use(run)


def status_of(run: RunDir) -> dict[str, Any]:
    if is_starting(run):
        known = {"run_dir": str(run.path), "state": "running", "step": 0, "failed_starts": 0}
        return known | dict.fromkeys(_UNKNOWN_AT_FIRST)
    record, running, starts = run.record(), is_in_use(run), starts_of(run)
    config, checkpoint = run.config(), run.newest_checkpoint()
    latest: Line = {}
    evaluations = []
    for line in run.metrics():
        latest |= line
        if is_evaluation(line):
            evaluations.append(line)
    evaluations = own_evaluations(run, evaluations)
    step, steps = latest.get("step", 0), config.train.steps
    last = starts[-1] if starts else None
    if running:
        state = "running"
    elif last and last.status not in (None, *_CLEAN_STOPS):
        state = "failed"
    else:
        awaits_evaluation = step < steps == held_line(run).get("step")
        state = "finished" if checkpoint == steps and not awaits_evaluation else "stopped"
    scores = evaluations[-1] if evaluations else {}
    if state == "finished" and scores.get("step") != steps:
        scores = {}
    best = best_checkpoint(run, evaluations)

    over = starts[:-1] if running and last and last.status is None else starts
    fruitless = takewhile(
        lambda start: start.step >= (checkpoint or 0) and start.status not in _CLEAN_STOPS,
        reversed(over),
    )
    rate, timeline = latest.get("tokens_per_second"), run.timeline()
    tokens_left = timeline.tokens(steps) - timeline.tokens(step)
    killed = f"It {KILLED}" if last and last.status is None else None
    return {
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
        "seconds_left": tokens_left / rate if rate else None,
        "checkpoint_step": checkpoint,
        "failed_starts": len(list(fruitless)),
        "ended": None if running else killed or (last and last.message),
    }


def describe(status: dict[str, Any]) -> str:
    if status["steps"] is None:
        return f"{status['run_dir']}: starting"
    parts = [f"{status['state']} at step {status['step']:,} of {status['steps']:,}"]
    loss = "masked loss" if status["masked"] else "loss"
    if status["loss"] is not None:
        parts.append(f"{loss} {status['loss']:.4f}")
    if status["eval_loss"] is not None:
        when = "" if status["eval_step"] == status["step"] else f" at step {status['eval_step']:,}"
        parts.append(f"held-out {loss} {status['eval_loss']:.4f}{when}")
    parts += [f"{duration(status['seconds_left'])} left"] if status["seconds_left"] else []
    saved = status["checkpoint_step"]
    parts.append("no checkpoint" if saved is None else f"last checkpoint {saved}")
    if status["best_step"] not in (None, status["eval_step"]):
        parts.append(f"best {status['best_step']} with {status['best_loss']:.4f}")
    why = f"\n  {status['ended']}" if status["ended"] and status["state"] != "finished" else ""
    return f"{status['run_dir']}: {', '.join(parts)}{why}"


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
