"""A score belongs to one step, one text and one objective. Only scores of one basis compare.

An evaluation's line has `scored_on`: the basis of `eval_loss`, of each `eval_sets.NAME` and of each
`eval_tasks.NAME`. A set's basis leaves out the tokenizer, so that its bits per byte compare.
"""

import math
import statistics
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson
import xxhash

from jaxpt.errors import UserError
from jaxpt.runs.folder import EVALUATION_KEYS, RunDir
from jaxpt.runs.metrics import Line

if TYPE_CHECKING:
    from jaxpt.config.run import Config


class HeldOutLoss(NamedTuple):
    step: int
    loss: float
    basis: str


def basis_of(*facts: Any) -> str:
    """Stands for all that decides what a score is a measure of."""
    return xxhash.xxh3_64_hexdigest(orjson.dumps(facts, list, orjson.OPT_SORT_KEYS))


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
    own = [line for line in lines if is_evaluation(line) and not 0 < inherited >= line["step"]]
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


def _bases_by_settings(line: Line, config: "Config", trained_on: str) -> dict[str, str]:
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


def best_checkpoint(run: RunDir, evaluations: list[Line] | None = None) -> HeldOutLoss | None:
    """Of those that are there, and were scored on the same text as the latest evaluation."""
    if evaluations is None:
        evaluations = own_evaluations(run, run.metrics())
    scores = list(filter(None, map(held_out_loss, evaluations)))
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
