"""One self-contained HTML page that shows how runs went.

`read_history` turns what a run has logged into curves, events and samples, and `render` lays the
runs' over each other. No text of the user's is drawn in a chart: the page escapes and shows it.
"""

import io
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from itertools import cycle
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jinja2
import matplotlib
import numpy as np
import orjson
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpt.config.layers import MergedKeys
from jaxpt.config.yaml_file import flatten, to_yaml
from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir
from jaxpt.runs.metrics import Line
from jaxpt.runs.status import LIVE, Entry, caution, in_a_word, pace, ranking, status_of
from jaxpt.system.console import for_sharing, printable

if TYPE_CHECKING:
    from jaxpt.sizing.fitting import Findings, Plot

AXES = {"step": "step", "tokens": "tokens", "flops": "FLOPs", "time": "seconds of training"}
REFRESH_SECONDS = 10
"""How often a browser reloads the page of a live run."""

# For each key that has scores by name: the curves' metric, and the score that they show.
_BY_NAME = {
    "eval_sources": ("eval_loss", "loss"),
    "eval_sets": ("eval_sets", "loss"),
    "eval_tasks": ("eval_tasks", "acc"),
}
# The first six stay apart for readers with the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333", "#7f3c8d")
# The metrics that get a chart.
_TITLES = {
    "loss": "Training loss",
    "loss_is_estimate": "Sampled softmax (1 where the training loss is an estimate)",
    "eval_loss": "Held-out loss",
    "eval_bits_per_byte": "Held-out bits per byte",
    "distill_loss": "KL divergence from the teacher",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
    "balance_loss": "Balance loss (1 is even)",
    "expert_load_max": "Load of the busiest expert (1 is even)",
}
_SECTIONS = {
    "eval_loss": "Held-out loss by source",
    "eval_sets": "Loss by validation set",
    "eval_tasks": "Accuracy by benchmark",
}
_FROM_ZERO = ("lr", "tokens_per_second", "eval_tasks")
_MOST_SAMPLES = 8  # For each prompt.
_COLUMNS = 400  # About one for each pixel of a chart's width.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxpt",  # The same runs give the same page.
    "font.size": 10,
    "axes.axisbelow": True,
    "axes.edgecolor": "#c3c8d0",
    "axes.grid": True,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e4e7eb",
    "xtick.color": "#5b6472",
    "ytick.color": "#5b6472",
    "ytick.left": False,
    "ytick.minor.left": False,
}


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
    status: dict[str, Any] = field(default_factory=dict)
    progress: np.ndarray = field(default_factory=lambda: np.zeros((1, len(AXES))))
    """A row for step 0 and for each logged one, with a column for each of `AXES`."""

    def along(self, axis: str, steps: Any) -> np.ndarray:
        """Where some steps lie on an axis."""
        if axis == "step":
            return np.asarray(steps, float)
        column = self.progress[:, list(AXES).index(axis)]
        if np.isnan(column).any():
            raise UserError(f"--axis {axis}: {self.name} has not logged that. Use another axis.")
        return np.interp(steps, self.progress[:, 0], column)


def read_histories(runs: Sequence[RunDir]) -> list[History]:
    """Under names that tell them apart, and with no more of a local path than that takes."""
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = for_sharing([str(run.path) for run in runs])
    configs = for_sharing([run.config().model_dump(mode="json") for run in runs])
    return [read_history(*each) for each in zip(runs, names, configs, strict=True)]


def read_history(run: RunDir, name: str, config: dict[str, Any]) -> History:
    """Everything up to the last complete line, so the run may still be going."""
    history = History(name, config)
    reader = _Reader(run, history)
    history.status = status_of(run, reader.see)
    reader.finish()
    for key in ("eval_loss", "eval_bits_per_byte"):  # Not a parent's, nor an earlier evaluation's.
        if history.status[key] is None:
            history.latest.pop(key, None)
    for start in run.record().get("starts", []):
        if start["step"]:
            history.events.append(Event(start["step"], "resumed", str(start.get("time", ""))))
    for stage in history.config["data"]["stages"]:
        if stage["start_step"] <= history.latest.get("step", 0):
            changes = [f"{name} {weight:g}" for name, weight in (stage["weights"] or {}).items()]
            changes += [f"batch size {size}"] if (size := stage["batch_size"]) else []
            history.events.append(Event(stage["start_step"], "new stage", ", ".join(changes)))
    history.events.sort()
    return history


class _Reader:
    """Gathers a history from the lines of the metrics."""

    def __init__(self, run: RunDir, history: History):
        self._file, self._history = run.metrics_file, history
        # Arrays of doubles hold a million lines in a fraction of the memory that lists would take.
        self._points: dict[tuple[str, str | None], array[float]] = defaultdict(lambda: array("d"))
        self._progress = array("d", [0] * len(AXES))

    def see(self, line: Line) -> None:
        try:
            self._add(line["step"], line)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise UserError(
                f"{self._file}: the line of step {line['step']} is not one that jaxpt "
                "wrote. Remove it."
            ) from None

    def _add(self, step: int, line: Line) -> None:
        history = self._history
        history.latest["step"] = step
        for metric in _TITLES:
            if (value := line.get(metric)) is not None:
                self._points[metric, None].extend((step, value))
        for metric in (*_TITLES, "tokens", "mfu"):
            if (value := line.get(metric)) is not None:
                history.latest[metric] = float(value)
        if "tokens" in line:
            _, tokens, _, seconds = self._progress[-len(AXES) :]
            seconds += (line["tokens"] - tokens) / (line.get("tokens_per_second") or math.nan)
            self._progress.extend((step, line["tokens"], line.get("flops", math.nan), seconds))
        for key, (metric, part) in _BY_NAME.items():
            for name, scores in (line.get(key) or {}).items():
                if scores.get(part) is not None:
                    self._points[metric, name].extend((step, scores[part]))
        for sample in line.get("samples") or ():
            history.samples.setdefault(sample["prompt"], []).append((step, sample["text"]))
        if reason := line.get("skipped"):
            history.events.append(Event(step, "skipped", str(reason)))

    def finish(self) -> None:
        history = self._history
        history.progress = np.frombuffer(self._progress).reshape(-1, len(AXES))
        history.curves = {key: np.frombuffer(v).reshape(-1, 2) for key, v in self._points.items()}


def render(
    runs: Sequence[History], axis: str = "step", starting: int = 0, laws: "Findings | None" = None
) -> str:
    """The runs overlaid on one page, which has no scripts and loads nothing.

    It reloads itself while one is live, or while others are `starting` and have nothing to show.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxpt", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"brief": brief, "yaml": to_yaml, "spaced": _evenly_spaced}
    templates.filters |= {"state": in_a_word, "pace": pace}
    coloured = list(zip(runs, cycle(COLOURS)))
    sections = {
        heading: {name: _chart(coloured, axis, metric, name) for name in names}
        for metric, heading in _SECTIONS.items()
        if len(names := _names(runs, metric)) > (metric == "eval_loss")
    }
    differences = _differences(runs)
    page = templates.get_template("report.html").render(
        runs=coloured,
        live=[(run, colour) for run, colour in coloured if run.status["state"] in LIVE],
        starting=starting,
        refresh_seconds=REFRESH_SECONDS,
        now=datetime.now().astimezone(),
        axis=AXES[axis],
        charts={t: svg for key, t in _TITLES.items() if (svg := _chart(coloured, axis, key))},
        sections=sections,
        laws=laws,
        law_charts={plot.title: _law_chart(plot) for plot in laws.plots} if laws else {},
        law_colours=list(zip(laws.plots[0].series, cycle(COLOURS))) if laws else [],
        differences=differences,
        ranking=ranking(_entries(runs, differences)) if len(runs) > 1 else None,
        caution=caution([run.status for run in runs]),
    )
    return printable(page)


def _entries(runs: Sequence[History], differences: dict[str, list[str]]) -> list[Entry]:
    """Runs with one config and one seed are no sample of the seeds' noise, so they go by name.

    They may differ in what no config has, such as a plug-in's code or a given optimizer.
    """
    settings = [{key: row[n] for key, row in differences.items()} for n in range(len(runs))]
    if any(settings.count(each) > 1 for each in settings):
        settings = [{"Run": run.name} | own for run, own in zip(runs, settings, strict=True)]
    return [Entry(own, run.status) for run, own in zip(runs, settings, strict=True)]


def _names(runs: Sequence[History], metric: str) -> list[str]:
    return list(dict.fromkeys(n for run in runs for m, n in run.curves if n and m == metric))


def _chart(
    runs: list[tuple[History, str]], axis: str, metric: str, name: str | None = None
) -> Markup:
    def curve(run: History, colour: str) -> Curve:
        steps, values = run.curves[metric, name].T
        marks = run.along(axis, [event.step for event in run.events])
        events = [event._replace(step=at) for event, at in zip(run.events, marks, strict=True)]
        return Curve(colour, np.column_stack([run.along(axis, steps), values]), events)

    curves = [curve(run, colour) for run, colour in runs if (metric, name) in run.curves]
    if not curves:
        return Markup()
    end = max(float(run.along(axis, run.latest.get("step", 0))) for run, _ in runs)
    return Markup(chart(curves, end, may_be_log=metric not in _FROM_ZERO))


def _evenly_spaced(samples: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """The first, the last and a few between."""
    picks = np.linspace(0, len(samples) - 1, min(_MOST_SAMPLES, len(samples))).round()
    return [samples[int(index)] for index in picks]


def _differences(runs: Sequence[History]) -> dict[str, list[str]]:
    """Each run's value of every key on which the runs disagree, unless it follows from others."""
    configs = [flatten(run.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    rows = {key: [_shown(config.get(key, "–")) for config in configs] for key in keys}
    differing = [key for key, values in rows.items() if len(set(values)) > 1]
    derived = _derived(runs, differing)
    return {key: rows[key] for key in differing if key not in derived}


def _derived(runs: Sequence[History], keys: Sequence[str]) -> set[str]:
    """The keys that every run could do without, and get the same values from its other keys."""
    drafts = [MergedKeys("", deepcopy(run.config)) for run in runs]
    wanted, derived = [draft.config() for draft in drafts], set()
    for key in reversed([key for key in keys if key.count(".") == 1]):
        trials = deepcopy(drafts)
        for trial in trials:
            trial.remove(tuple(key.split(".")))
        if all(config and t.config() == config for t, config in zip(trials, wanted, strict=True)):
            drafts = trials
            derived.add(key)
    return derived


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


class Curve(NamedTuple):
    colour: str
    points: np.ndarray  # Rows of (step, value), by rising step.
    events: Sequence[Event]
    label: str | None = None
    """For a legend, in a chart that stands alone."""


def chart(curves: Sequence[Curve], end: float, *, may_be_log: bool) -> str:
    """An `<svg>` element with the curves overlaid."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.6, 2.9))
        axes = figure.add_axes((0.12, 0.1, 0.84, 0.87), xlim=(0, max(end, 1) * 1.01))
        for curve in curves:
            _draw_values(axes, curve, end)
            _draw_events(axes, curve, end)
        _set_scales(axes, np.concatenate([curve.points[:, 1] for curve in curves]), may_be_log)
        if any(curve.label for curve in curves):
            axes.legend(loc="upper right", frameon=False)
        return _as_svg(figure)


def _law_chart(plot: "Plot") -> Markup:
    """Runs are points, and a law is a line within its band, dashed where it is past the runs."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, 3.3))
        axes = figure.add_axes((0.12, 0.09, 0.84, 0.88))
        for series, colour in zip(plot.series, cycle(COLOURS)):
            axes.plot(*series.points.T, "o", color=colour, ms=4)
            if len(series.band):
                x, lowest, y, highest = series.band.T
                inside = np.searchsorted(x, max(series.points[:, 0], default=math.inf), "right")
                axes.fill_between(x, lowest, highest, color=colour, alpha=0.18, lw=0)
                axes.plot(x[:inside], y[:inside], color=colour, lw=1.3)
                axes.plot(x[inside - 1 :], y[inside - 1 :], "--", color=colour, lw=1.3)
        if plot.is_log:
            _set_log_scales(axes)
        else:
            axes.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
        return Markup(_as_svg(figure))


def _set_log_scales(axes: Axes) -> None:
    """A band may be vast where a law is loose, so only the lines and points set the limits."""
    values = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
    spread = max(values.max() / values.min(), 1.01)
    limits = values.min() / spread**0.15, values.max() * spread**0.08
    axes.set(xscale="log", yscale="log", ylim=limits)
    axes.yaxis.set_major_locator(_log_ticks(spread) if spread > 4 else ticker.MaxNLocator(7))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.yaxis.set_major_formatter(_Labels())
    least, most = axes.get_xlim()
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if most < 300 * least else (1,)))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_formatter(
        lambda flops, _: f"{flops:.0e}".replace("+0", "").replace("+", "")
    )


def _as_svg(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def condense(points: np.ndarray, columns: int) -> np.ndarray:
    """Rows of (step, lowest, mean, highest) for equal groups of points, which keep every spike."""
    starts = np.linspace(0, len(points), min(columns, len(points)), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(points))
    steps, means = (np.add.reduceat(points, starts) / sizes[:, None]).T
    lowest, highest = (pick.reduceat(points[:, 1], starts) for pick in (np.minimum, np.maximum))
    return np.column_stack([steps, lowest, means, highest])


def _draw_values(axes: Axes, curve: Curve, end: float) -> None:
    columns = int(_COLUMNS * np.ptp(curve.points[:, 0]) / max(end, 1)) + 2
    steps, lowest, means, highest = condense(curve.points, columns).T
    if len(steps) < len(curve.points):
        axes.fill_between(
            steps, lowest, highest, fc=(curve.colour, 0.2), ec=(curve.colour, 0.5), lw=0.7
        )
    marker = "o" if len(steps) <= 25 else None
    axes.plot(steps, means, color=curve.colour, lw=1.3, marker=marker, ms=3, label=curve.label)


def _draw_events(axes: Axes, curve: Curve, end: float) -> None:
    def steps_of(kind: str) -> list[float]:
        marked = (event.step for event in curve.events if event.kind == kind)
        return list({step * _COLUMNS // max(end, 1): step for step in marked}.values())

    style: dict[str, Any] = {"color": curve.colour, "transform": axes.get_xaxis_transform()}
    axes.vlines(steps_of("resumed"), 0, 1, linestyles="dashed", linewidth=0.8, alpha=0.7, **style)
    axes.vlines(steps_of("new stage"), 0, 1, linestyles="dotted", linewidth=1, **style)
    skipped = steps_of("skipped")
    axes.plot(skipped, [0.975] * len(skipped), "x", markersize=5, scaley=False, **style)


def _set_scales(axes: Axes, values: np.ndarray, may_be_log: bool) -> None:
    spread = values.max() / values.min() if values.min() > 0 else 1
    if may_be_log and spread > 4:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(_log_ticks(spread))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    elif not may_be_log:
        axes.set_ylim(0, values.max() * 1.08 or 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_Labels())


def _log_ticks(spread: float) -> ticker.Locator:
    multiples = (1, 1.5, 2, 3, 4, 5, 7) if spread < 15 else (1, 3) if spread < 1e4 else (1,)
    return ticker.LogLocator(subs=multiples)


class _Labels(ticker.Formatter):
    """With as many digits as tell the ticks apart."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return brief(x)

    def format_ticks(self, values: list[float]) -> list[str]:
        for digits in range(4, 17):
            labels = [brief(value, digits) for value in values]
            if len(set(labels)) == len(labels):
                break
        return labels


def brief(number: float, digits: int = 4) -> str:
    """With so many significant digits at most, as in 0.0003, 2.718, 12.5k and 629.1B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(number) < 1000 * size:
            return f"{number / size:.{digits}g}{suffix}"
    return f"{number:.{digits}g}"
