"""`jaxpt fit`: from finished runs to the laws that they follow, and to what those predict.

The runs are a ladder of sizes or a set of mixtures. Each variant has a law of its own.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir
from jaxpt.runs.status import Ranking
from jaxpt.sizing.laws import (
    CONFIDENCE,
    Estimate,
    Fitted,
    MixtureLaw,
    SizeLaw,
    fit_mixtures,
    fit_sizes,
)
from jaxpt.sizing.trials import (
    Run,
    Scale,
    differing_keys,
    distinct,
    finished_runs,
    is_among,
    key_beside_weights,
    key_of_ladders,
    values_of,
    variants_of,
)
from jaxpt.system.console import count, for_sharing, without_secrets

T = TypeVar("T")

_DEFAULT_REACH = 10
_FRESH_EPOCHS = 4
_POOR_FIT = 0.02
_POINTS_IN_A_BAND = 25
_LEAST_TO_PLOT = 3
_INTERVALS = f"with {CONFIDENCE:.0%} intervals"


class Series(NamedTuple):
    label: str
    points: np.ndarray
    """Rows of (x, y) that were measured."""
    band: np.ndarray
    """Rows of (x, lowest, y, highest) from a law."""


class Plot(NamedTuple):
    title: str
    series: list[Series]
    is_log: bool


@dataclass
class Findings:
    heading: str
    table: Ranking
    """Empty if no law could be fitted. Its notes then say why."""
    plots: list[Plot] = field(default_factory=list)
    caption: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    """For --json."""


def fit(
    folders: Sequence[RunDir],
    flops: float | None = None,
    parameters: float | None = None,
    sets: Sequence[str] = (),
) -> Findings:
    """It refuses runs that give no law, and says what to run next."""
    found = _attempt(*finished_runs(folders, without_secrets), flops, parameters, sets)
    if not found.figures:
        raise UserError("\n".join(found.table.notes))
    return found


def for_report(folders: Sequence[RunDir]) -> Findings | None:
    """A ladder that is too short for a law still has its plot. Other runs have nothing."""
    if len(folders) < _LEAST_TO_PLOT:
        return None
    with suppress(UserError):
        runs, notes = finished_runs(folders, for_sharing)
        found = _attempt(runs, notes, None, None, ())
        has_sizes = len(values_of(runs, "model.width")) > 1
        return found if found.figures or (found.plots and has_sizes) else None
    return None


def _attempt(
    runs: list[Run],
    notes: list[str],
    flops: float | None,
    parameters: float | None,
    sets: Sequence[str],
) -> Findings:
    scale = Scale.common_to(runs, sets)
    sizes = len(distinct(runs, Run.is_as_large_as))
    mixtures = len(distinct(runs, lambda a, b: a.weights == b.weights))
    if sizes == mixtures == 1:
        raise UserError(
            "These runs all have one size, budget and mixture. Make a ladder with jaxpt sweep "
            "CONFIG --sizes 1M,3M,10M, or mixtures with jaxpt sweep CONFIG --mixtures 12."
        )
    if sizes == 1 and (flops or parameters):
        raise UserError(
            "--at and --parameters apply to runs of several sizes, and these are mixtures at one. "
            "Leave them out."
        )
    if sizes >= mixtures or flops or parameters:
        found = _over_sizes(runs, scale, flops, parameters)
    else:
        found = _over_mixtures(runs, scale)
    found.table.notes.extend(notes)
    if found.figures:
        found.figures |= {"score": scale.name, "confidence": CONFIDENCE, "notes": found.table.notes}
    return found


# What both kinds of law share


def _fit_each(
    variants: dict[str, list[Run]], fit_one: Callable[[list[Run]], T]
) -> tuple[dict[str, T], list[str]]:
    """The laws by variant, and why the others have none."""
    fitted, refused = {}, defaultdict(list)
    for name, runs in variants.items():
        try:
            fitted[name] = fit_one(runs)
        except UserError as error:
            refused[str(error)].append(name)
    notes = []
    for reason, names in refused.items():
        more = f" and {len(names) - 3} more" if names[3:] else ""
        notes.append(f"With {'; '.join(names[:3])}{more}: {reason}" if names[0] else reason)
    if refused and len(variants) > 1:
        notes.append("Runs that differ in such a setting are variants, and each is fitted apart.")
    return fitted, notes


def _cautions(name: str, runs: Sequence[Run], fitted: Fitted[Any]) -> list[str]:
    notes = []
    if fitted.noise > _POOR_FIT:
        worst = int(np.abs(fitted.residuals).max(axis=1).argmax())
        notes.append(
            f"The runs stray from the law by {fitted.noise:.1%}, which is a poor fit. Look at "
            f"{runs[worst].name}, which strays most."
        )
    if (epochs := max(run.epochs for run in runs)) > _FRESH_EPOCHS:
        notes.append(
            f"A run reads a source {epochs:.0f} times, and the law takes every token for fresh. "
            "Add text, or leave such runs out."
        )
    return [_about(name, note) for note in notes]


def _about(variant: str, note: str) -> str:
    return f"With {variant}: {note}" if variant else note


def _verdict(losses: dict[str, Estimate]) -> list[str]:
    """Of the best two variants."""
    if len(losses) < 2:
        return []
    (best, first), (_, second), *_ = losses.items()
    gap, margin = second.value - first.value, math.hypot(first.margin, second.margin)
    lead = Estimate(gap, gap - margin, gap + margin)
    sure = "the lead holds" if lead.low > 0 else "the first two cannot be told apart. Add seeds"
    return [f"{best} leads by {_spread(lead)}: {sure}."]


def _spread(estimate: Estimate) -> str:
    return f"{estimate.value:.3f} ± {estimate.margin:.3f}"


def _table(rows: list[dict[str, str]], notes: list[str]) -> Ranking:
    """Without the columns that are empty."""
    if not rows:
        return Ranking([], notes)
    headings = [key for key in rows[0] if any(row.get(key) for row in rows)]
    return Ranking([headings, *([row.get(key, "") for key in headings] for row in rows)], notes)


# Over sizes


@dataclass(frozen=True)
class _Ladder:
    """A variant's runs and their law."""

    runs: list[Run]
    fitted: Fitted[SizeLaw]

    @classmethod
    def of(cls, runs: list[Run], scale: Scale) -> "_Ladder":
        for section in ("lora", "distill", "train.sampled_softmax"):
            if any(key.startswith(f"{section}.") for key in runs[0].settings):
                raise UserError(f"Under {section}, FLOPs do not give a model's size. Remove it.")
        parameters, tokens = np.array([(run.parameters, run.tokens) for run in runs]).T
        return cls(runs, fit_sizes(parameters, tokens, scale.losses(runs).mean(axis=1)))

    def loss(self, flops: float, parameters: float | None) -> Estimate:
        return self.fitted.estimate_of_positive(lambda law: law.loss_at(flops, parameters))

    def best_parameters(self, flops: float) -> Estimate:
        return self.fitted.estimate_of_positive(lambda law: law.best_parameters(flops))

    def figures(self, flops: float, given_parameters: float | None) -> dict[str, Any]:
        loss, best = self.loss(flops, given_parameters), self.best_parameters(flops)
        parameters = given_parameters or best.value
        asked = {"flops": flops, "parameters": parameters, "tokens": flops / (6 * parameters)}
        ranges = {key: _range_of(getattr(run, key) for run in self.runs) for key in asked}
        settings = self.runs[0].settings
        return asked | {
            "predicted_loss": loss.value,
            "interval": loss.interval,
            "best_parameters": best.value,
            "best_parameters_interval": best.interval,
            "extrapolation": {key: _times_beyond(asked[key], *ranges[key]) for key in asked},
            "law": self.fitted.law._asdict(),
            "fitted_on": ranges,
            "tokenizer": {key: settings[f"tokenizer.{key}"] for key in ("path", "vocab_size")},
            "noise": self.fitted.noise,
            "runs": [run.name for run in self.runs],
        }


def _range_of(values: Iterable[float]) -> tuple[float, float]:
    ordered = sorted(values)
    return ordered[0], ordered[-1]


def _times_beyond(value: float, lowest: float, highest: float) -> float:
    """1 within the range, and under 1 below it."""
    return value / min(max(value, lowest), highest)


def _over_sizes(
    runs: list[Run], scale: Scale, flops: float | None, parameters: float | None
) -> Findings:
    variants = variants_of(runs, key_of_ladders)
    ladders, refusals = _fit_each(variants, lambda own: _Ladder.of(own, scale))
    flops = flops or float(f"{_DEFAULT_REACH * max(run.flops for run in runs):.2g}")
    plots = _size_plots(variants, ladders, scale, flops)
    if not ladders:
        return Findings("No law yet", _table([], refusals), plots, "Each point is a run.")

    losses = {name: ladder.loss(flops, parameters) for name, ladder in ladders.items()}
    losses = dict(sorted(losses.items(), key=lambda item: item[1].value))
    figures: list[dict[str, Any]] = [
        {"name": name} | ladders[name].figures(flops, parameters) for name in losses
    ]
    notes = [*_verdict(losses), *refusals]
    for name in losses:
        notes += _notes_on_ladder(name, ladders[name], flops)
    best = figures[0]
    ratio = best["tokens"] / best["parameters"]
    notes.append(
        f"To try it: jaxpt sweep CONFIG --sizes {count(best['parameters'])} "
        f"--tokens-per-parameter {float(f'{ratio:.2g}'):g} {best['name']}".rstrip()
    )
    size = f"for {count(parameters)} parameters" if parameters else "at the best size"
    heading = f"The {scale.name} after {flops:.2g} FLOPs, {size}, {_INTERVALS}"
    table = _table(list(map(_size_row, figures)), notes)
    caption = (
        "Each point is a run. A line is the law at the best size for each budget, dashed beyond "
        "the runs, and its band is the interval."
    )
    return Findings(heading, table, plots, caption, {"kind": "sizes", **best, "variants": figures})


def _size_row(figures: dict[str, Any]) -> dict[str, str]:
    beyond = [
        f"{times:.3g}× {key.replace('flops', 'FLOPs')}"
        for key, times in figures["extrapolation"].items()
        if times != 1
    ]
    fewest, most = map(count, figures["best_parameters_interval"])
    return {
        "Variant": figures["name"],
        "Predicted": "{:.3f} ({:.3f} to {:.3f})".format(
            figures["predicted_loss"], *figures["interval"]
        ),
        "Best parameters": f"{count(figures['best_parameters'])} ({fewest} to {most})",
        "Tokens": count(figures["tokens"]),
        "Beyond the runs": ", ".join(beyond) or "no",
    }


def _notes_on_ladder(name: str, ladder: _Ladder, flops: float) -> list[str]:
    law, runs = ladder.fitted.law, ladder.runs
    formula = (
        f"{law.floor:.4g} + {law.a:.4g} / parameters^{law.alpha:.3f} + "
        f"{law.b:.4g} / tokens^{law.beta:.3f}"
    )
    notes = [f"The law is {formula}. Its {len(runs)} runs stray by {ladder.fitted.noise:.2%}."]
    shape = ("model.*", "init_from", "branch_from")
    if tuned := [key for key in differing_keys(runs) if not is_among(key, shape)]:
        notes.append(f"These differ only along with the size or budget: {', '.join(tuned)}.")
    tokens = flops / (6 * law.best_parameters(flops))
    if (epochs := tokens * runs[0].epochs / runs[0].tokens) > _FRESH_EPOCHS:
        notes.append(
            f"The prediction is for fresh text, but would read a source {count(epochs)} times. "
            "jaxpt plan --law allows for repeats."
        )
    return [*(_about(name, note) for note in notes), *_cautions(name, runs, ladder.fitted)]


def _size_plots(
    variants: dict[str, list[Run]], ladders: dict[str, _Ladder], scale: Scale, flops: float
) -> list[Plot]:
    least, most = _range_of([flops, *(run.flops for own in variants.values() for run in own)])
    budgets = np.geomspace(least, most, _POINTS_IN_A_BAND)
    losses, sizes = [], []
    for name, runs in variants.items():
        spent, loss_band, size_band = [run.flops for run in runs], [], []
        if ladder := ladders.get(name):
            loss_band = [_in_a_band(each, ladder.loss(each, None)) for each in budgets]
            size_band = [_in_a_band(each, ladder.best_parameters(each)) for each in budgets]
        points = np.column_stack([spent, scale.losses(runs).mean(axis=1)])
        losses.append(Series(name, points, np.array(loss_band)))
        points = np.column_stack([spent, [run.parameters for run in runs]])
        sizes.append(Series(name, points, np.array(size_band)))
    return [
        Plot(f"Final {scale.name} by FLOPs", losses, is_log=True),
        Plot("Parameters by FLOPs", sizes, is_log=True),
    ]


def _in_a_band(x: float, estimate: Estimate) -> tuple[float, float, float, float]:
    return x, estimate.low, estimate.value, estimate.high


# Over mixtures


@dataclass(frozen=True)
class _Mixtures:
    """A variant's runs and their laws, one for each text that they were scored on."""

    runs: list[Run]
    sources: list[str]
    weights: np.ndarray
    """A row for each run, and a column for each source."""
    fitted: Fitted[MixtureLaw]

    @classmethod
    def of(cls, runs: list[Run], scale: Scale) -> "_Mixtures":
        sources = [name for name in runs[0].weights if any(run.weights[name] for run in runs)]
        weights = np.array([[run.weights[name] for name in sources] for run in runs])
        return cls(runs, sources, weights, fit_mixtures(weights, scale.losses(runs)))

    def best(self, law: MixtureLaw, texts: Any = slice(None)) -> np.ndarray:
        """No source gets more or less than it has in some run."""
        return law.best_weights(self.weights.min(axis=0), self.weights.max(axis=0), texts)

    def at_an_edge(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which sources have the least share that was tried, and which the most."""
        return weights < self.weights.min(axis=0) + 1e-4, weights > self.weights.max(axis=0) - 1e-4

    def loss(self, weights: np.ndarray, texts: Any = slice(None)) -> Estimate:
        return self.fitted.estimate(lambda law: law.losses(weights)[texts].mean())

    def rise(self, start: np.ndarray, end: np.ndarray, texts: Any = slice(None)) -> Estimate:
        return self.fitted.estimate(lambda law: (law.losses(end) - law.losses(start))[texts].mean())

    def prediction(self, weights: np.ndarray, texts: list[str]) -> dict[str, Any]:
        def as_figures(loss: Estimate) -> dict[str, Any]:
            return {"predicted_loss": loss.value, "interval": loss.interval}

        return {
            "weights": dict(zip(self.sources, weights.tolist(), strict=True)),
            **as_figures(self.loss(weights)),
            "sets": {text: as_figures(self.loss(weights, [n])) for n, text in enumerate(texts)},
            "extrapolation": float(np.abs(self.weights - weights).sum(axis=1).min() / 2),
        }

    def figures(self, scale: Scale) -> dict[str, Any]:
        law, texts = self.fitted.law, scale.texts
        best, equal = self.best(law), np.full(len(self.sources), 1 / len(self.sources))
        tried = self.weights[scale.losses(self.runs).mean(axis=1).argmin()]
        mixtures = {"proposed": best, "best tried": tried, "equal": equal}
        if len(texts) > 1:
            mixtures |= {f"best for {text}": self.best(law, [n]) for n, text in enumerate(texts)}
        trade_off = {name: self.prediction(weights, texts) for name, weights in mixtures.items()}
        proposed, gain = dict(trade_off["proposed"]), self.rise(best, equal)
        _, low, high = np.array(self.fitted.estimates(self.best)).T
        is_least, is_most = self.at_an_edge(best)  # Then the best may lie anywhere beyond it.
        ranges = np.column_stack([np.where(is_least, 0, low), np.where(is_most, 1, high)])
        return {
            "best_weights": proposed.pop("weights"),
            "best_weights_interval": dict(
                zip(self.sources, ranges.clip(0, 1).tolist(), strict=True)
            ),
            **proposed,
            "gain_over_equal": gain.value,
            "gain_interval": gain.interval,
            "trade_off": trade_off,
            "noise": self.fitted.noise,
            "runs": [run.name for run in self.runs],
        }

    def plot(self, source: int, texts: list[str]) -> Plot:
        """From the proposed mixture, with the other sources in proportion."""
        best = self.best(self.fitted.law)
        others = np.where(np.arange(len(best)) == source, 0, best + 1e-9)
        shares = np.linspace(*_range_of(self.weights[:, source]), _POINTS_IN_A_BAND)
        path = np.outer(1 - shares, others / others.sum())
        path[:, source] = shares
        chosen = {text: [n] for n, text in enumerate(texts)}
        if len(texts) > 1:
            chosen["their mean"] = list(range(len(texts)))
        series = []
        for label, some in chosen.items():
            band = [_in_a_band(each[source], self.rise(best, each, some)) for each in path]
            series.append(Series(label, np.empty((0, 2)), np.array(band)))
        return Plot(f"Change in loss by the share of {self.sources[source]}", series, is_log=False)


def _over_mixtures(runs: list[Run], scale: Scale) -> Findings:
    variants = variants_of(runs, key_beside_weights)
    fits, refusals = _fit_each(variants, lambda own: _Mixtures.of(own, scale))
    if not fits:
        return Findings("No law yet", _table([], refusals))

    figures: list[dict[str, Any]] = [
        {"name": name} | each.figures(scale) for name, each in fits.items()
    ]
    figures.sort(key=lambda each: each["predicted_loss"])
    rows, notes = [], refusals
    for own in figures:
        name = own["name"]
        rows += [{"Variant": name} | _mixture_row(*each) for each in own["trade_off"].items()]
        notes += _notes_on_mixtures(name, fits[name], own)
    best, first = figures[0], fits[figures[0]["name"]]
    keys = [f"data.sources.{n}.weight={share:.3g}" for n, share in best["best_weights"].items()]
    notes.append(f"To try it: jaxpt train CONFIG run_dir=NEW {shlex.join(keys)}")
    heading = f"The {scale.name} by mixture, at the runs' own size and budget, {_INTERVALS}"
    plots = [first.plot(source, scale.texts) for source in range(len(first.sources))]
    caption = _about(
        best["name"],
        "Each chart moves one source away from the proposed mixture, and keeps the others in "
        "proportion. A band is the interval.",
    )
    found = {"kind": "mixtures", **best, "variants": figures}
    return Findings(heading, _table(rows, notes), plots, caption, found)


def _mixture_row(name: str, prediction: dict[str, Any]) -> dict[str, str]:
    def spread(figures: dict[str, Any]) -> str:
        return _spread(Estimate(figures["predicted_loss"], *figures["interval"]))

    sets = prediction["sets"]
    return {
        "Mixture": name,
        **{f"{source} %": f"{100 * share:.1f}" for source, share in prediction["weights"].items()},
        **{f"On {text}": spread(own) for text, own in sets.items()},
        "Mean": spread(prediction) if len(sets) > 1 else "",
        "From a run": f"{prediction['extrapolation']:.0%}",
    }


def _notes_on_mixtures(name: str, mixtures: _Mixtures, figures: dict[str, Any]) -> list[str]:
    gain = Estimate(figures["gain_over_equal"], *figures["gain_interval"])
    ranges = figures["best_weights_interval"].items()
    notes = [
        f"The proposed mixture gains {_spread(gain)} on equal weights. "
        f"The {len(mixtures.runs)} runs stray from the laws by {figures['noise']:.2%}.",
        "The best shares lie within: "
        + ", ".join(f"{source} {low:.0%} to {high:.0%}" for source, (low, high) in ranges)
        + ".",
    ]
    is_least, is_most = mixtures.at_an_edge(mixtures.best(mixtures.fitted.law))
    if held := list(compress(mixtures.sources, is_least | is_most)):
        notes.append(
            f"The share of {', '.join(held)} is at the edge of those tried. To go further, sweep "
            "again from these weights."
        )
    cautions = _cautions(name, mixtures.runs, mixtures.fitted)
    return [*(_about(name, note) for note in notes), *cautions]
