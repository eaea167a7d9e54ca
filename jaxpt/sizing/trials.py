"""Finished runs as trials: their settings, the scores by which they compare, and their variants.

Runs that differ in a setting other than their size, budget or mixture are variants.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from jaxpt.config.yaml_file import flatten
from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir, given_in
from jaxpt.runs.metrics import basis_of, latest_values
from jaxpt.runs.status import status_of

T = TypeVar("T")

# Settings that leave the final loss as it is, or whose effect is measured in tokens.
_INCIDENTAL = (
    *("run_dir", "seed", "plugins", "mesh.*", "checkpoint.*", "watchdog.*", "log.*", "eval.*"),
    *("train.steps", "train.tokens", "train.epochs", "train.patience", "train.micro_batch_size"),
    *("train.skip_steps", "optimizer.offload", "data.cache_dir", "data.sources.*.tokens"),
)
_ROUNDINGS = ("compute.dtype", "compute.matmul")  # The rest of `compute` is incidental too.
# Settings that go with a run's size. One makes a variant only if it differs at the same size.
_MAY_FOLLOW_THE_SIZE = (
    *("model.width", "model.layers", "model.*heads", "model.*_size", "model.*_width"),
    *("model.latent.*rank", "model.init_std", "model.max_positions", "model.experts.balance"),
    *("data.seq_len", "train.batch_size", "optimizer.lr", "optimizer.weight_decay"),
    *("schedule.*_steps", "schedule.decay_end", "schedule.min_lr", "init_from", "branch_from"),
)
_WEIGHTS = "data.sources.*.weight"

_SAME_AMOUNT = 1.05  # Sizes or budgets within this ratio count as one.


class Score(NamedTuple):
    basis: str
    loss: float
    bits_per_byte: float | None


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    """By dotted key, with each source's weight as its share."""
    parameters: float
    """A sixth of a token's FLOPs: the weights that it is multiplied by, and attention's part."""
    tokens: int
    epochs: float
    """Of the source that it repeats most."""
    tokenizer: str
    scores: dict[str, dict[str, Score]]
    """By the metric's key, and by the name of the text."""

    @property
    def flops(self) -> float:
        return 6 * self.parameters * self.tokens

    @property
    def weights(self) -> dict[str, float]:
        keys = (key for key in self.settings if fnmatchcase(key, _WEIGHTS))
        return {key[len("data.sources.") : -len(".weight")]: self.settings[key] for key in keys}

    def is_as_large_as(self, other: "Run") -> bool:
        shape = ("model.width", "model.layers")
        is_as_long = 1 / _SAME_AMOUNT < self.tokens / other.tokens < _SAME_AMOUNT
        return is_as_long and all(self.settings[key] == other.settings[key] for key in shape)


def finished_runs(
    folders: Sequence[RunDir], redacted: Callable[[Any], Any]
) -> tuple[list[Run], list[str]]:
    """A run that is cut short has not had its whole schedule, so its loss is off the law."""
    runs, others = [], []
    for folder in {folder.path.resolve(): folder for folder in folders}.values():
        status = status_of(folder)
        if status["state"] == "finished" and not status["stopped_early"]:
            runs.append(_read_run(folder, status))
        else:
            others.append(folder.path.name)
    if not runs:
        raise UserError("None of these runs has reached its last step. Let them finish first.")
    shown = redacted([{"name": run.name, "settings": run.settings} for run in runs])
    runs = [replace(run, **own) for run, own in zip(runs, shown, strict=True)]
    named = ", ".join(others[:3]) + (f" and {len(others) - 3} more" if others[3:] else "")
    return runs, [f"Left out, for not having reached the last step: {named}."] if others else []


def _read_run(folder: RunDir, status: dict[str, Any]) -> Run:
    config, name = folder.config(), str(folder.path)
    latest, sources = latest_values(folder.metrics()), folder.record().get("sources", {})
    if not (latest.get("flops") and latest.get("tokens")):
        raise UserError(f"{name}: has not logged its FLOPs. Leave it out, or train it again.")
    total = sum(source.weight for source in config.data.sources.values())
    shares = {key: round(each.weight / total, 6) for key, each in config.data.sources.items()}

    settings = {
        key: value
        for key, value in flatten(config.model_dump(mode="json")).items()
        if key in _ROUNDINGS or not is_among(key, (*_INCIDENTAL, "compute.*"))
    }
    settings |= {f"data.sources.{key}.weight": share for key, share in shares.items()}
    # A family's own pattern is cut off at the model's depth.
    settings["model.pattern"] = given_in(folder.path).get("model", {}).get("pattern")

    bases, scoring = status["scored_on"], (config.eval.max_tokens, config.data.mask_rate)
    scores: dict[str, dict[str, Score]] = defaultdict(dict)

    def add(key: str, text: str, basis: Any, loss: Any, bits_per_byte: Any) -> None:
        if basis and loss and math.isfinite(loss):
            scores[key][text] = Score(basis, loss, bits_per_byte)

    add("eval_loss", "", bases.get("eval_loss"), status["eval_loss"], status["eval_bits_per_byte"])
    for text, own in (status["eval_sets"] or {}).items():
        add("eval_sets", text, bases.get(f"eval_sets.{text}"), own["loss"], own["bits_per_byte"])
    for text, own in (latest.get("eval_sources") or {}).items() if status["eval_loss"] else ():
        source = sources.get(text, {})
        basis = basis_of(source.get("fingerprint"), source.get("held_out"), scoring)
        add("eval_sources", text, basis, own["loss"], own["bits_per_byte"])

    tokens = latest["tokens"]
    epochs = (tokens * shares.get(key, 0) / each["tokens"] for key, each in sources.items())
    parameters = latest["flops"] / tokens / 6
    return Run(
        name, settings, parameters, tokens, max(epochs, default=0), status["tokenizer"], scores
    )


def is_among(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Scale(NamedTuple):
    """The scores by which all the runs compare."""

    key: str
    texts: list[str]
    in_bits: bool
    """Losses are for each token, so runs with different tokenizers compare in bits per byte."""

    @classmethod
    def common_to(cls, runs: Sequence[Run], wanted: Sequence[str]) -> "Scale":
        in_bits = len({run.tokenizer for run in runs}) > 1

        def texts_of(run: Run, key: str) -> set[tuple[str, str]]:
            scores = run.scores[key].items()
            return {(text, own.basis) for text, own in scores if own.bits_per_byte or not in_bits}

        def common(some: Sequence[Run]) -> dict[str, list[str]]:
            keys = ("eval_loss", "eval_sets", "eval_sources")
            found = {key: set.intersection(*(texts_of(run, key) for run in some)) for key in keys}
            return {key: sorted(text for text, _ in texts) for key, texts in found.items() if texts}

        if not (shared := common(runs)):
            odd = next(run for n, run in enumerate(runs) if not common(runs[: n + 1]))
            fault = f"was not scored on the same text as {runs[0].name}"
            raise UserError(
                f"{odd.name} {fault if common([odd]) else 'has no held-out loss'}. Leave it out, "
                "or give every run the same eval.sets and eval.max_tokens, and repeat its sweep or "
                "train command: a finished run is only scored."
            )
        for key, texts in shared.items():
            if set(wanted) <= set(filter(None, texts)):
                return cls(key, list(dict.fromkeys(wanted)) or texts, in_bits)
        choices = (", ".join(texts) for key, texts in shared.items() if key != "eval_loss")
        raise UserError(
            f"--set {', '.join(wanted)}: not every run was scored on that. "
            f"They share: {'; or '.join(choices) or 'only their held-out text'}."
        )

    @property
    def name(self) -> str:
        unit = "bits per byte" if self.in_bits else "loss"
        if self.key == "eval_loss":
            return f"held-out {unit}"
        kind = f"{'mean ' * (len(self.texts) > 1)}{'held-out ' * (self.key == 'eval_sources')}"
        return f"{kind}{unit} on {', '.join(self.texts)}"

    def losses(self, runs: Sequence[Run]) -> np.ndarray:
        """A row for each run, and a column for each text."""
        scores = [[run.scores[self.key][text] for text in self.texts] for run in runs]
        return np.array([[s.bits_per_byte if self.in_bits else s.loss for s in r] for r in scores])


# Variants


def distinct(items: Iterable[T], are_alike: Callable[[T, T], bool]) -> list[T]:
    found: list[T] = []
    for item in items:
        if not any(are_alike(item, other) for other in found):
            found.append(item)
    return found


def values_of(runs: Sequence[Run], key: str) -> dict[str, list[Run]]:
    """The runs by a setting's value, as that is typed."""
    groups = defaultdict(list)
    for run in runs:
        value = run.tokens if key == "train.tokens" else run.settings.get(key)
        groups[value if isinstance(value, str) else orjson.dumps(value).decode()].append(run)
    return groups


def differing_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len(values_of(runs, key)) > 1]


def key_of_ladders(runs: Sequence[Run]) -> str | None:
    """A setting that shows these runs to be of several ladders."""
    keys = differing_keys(runs)
    twins = [(a, b) for a, b in combinations(runs, 2) if a.is_as_large_as(b)]
    fixed = (key for key in keys if not is_among(key, _MAY_FOLLOW_THE_SIZE))
    varied = (k for k in keys if any(a.settings.get(k) != b.settings.get(k) for a, b in twins))
    return next(fixed, None) or next(varied, None)


def key_beside_weights(runs: Sequence[Run]) -> str | None:
    keys = [key for key in differing_keys(runs) if not fnmatchcase(key, _WEIGHTS)]
    keys.sort(key=lambda key: key != "model.width")
    if len(distinct(runs, Run.is_as_large_as)) > 1:
        keys.append("train.tokens")
    return next(iter(keys), None)


def variants_of(
    runs: list[Run], telling_key: Callable[[Sequence[Run]], str | None], path: tuple[str, ...] = ()
) -> dict[str, list[Run]]:
    """Each is named by the settings that it takes to tell it from the others."""
    if not (key := telling_key(runs)):
        return {shlex.join(path): runs}
    variants: dict[str, list[Run]] = {}
    for value, group in values_of(runs, key).items():
        variants |= variants_of(group, telling_key, (*path, f"{key}={value}"))
    return variants
