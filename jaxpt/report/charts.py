"""Curves as SVG. No text of the user's is drawn: names and legends are the page's job."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpt.report.history import Event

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


class Curve(NamedTuple):
    colour: str
    points: np.ndarray  # Rows of (step, value), by rising step.
    events: Sequence[Event]


def condense(points: np.ndarray, columns: int) -> np.ndarray:
    """Rows of (step, lowest, mean, highest) for equal groups of points, which keep every spike."""
    starts = np.linspace(0, len(points), min(columns, len(points)), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(points))
    steps, means = (np.add.reduceat(points, starts) / sizes[:, None]).T
    lowest, highest = (pick.reduceat(points[:, 1], starts) for pick in (np.minimum, np.maximum))
    return np.column_stack([steps, lowest, means, highest])


def chart(curves: Sequence[Curve], end: float, *, may_be_log: bool) -> str:
    """An `<svg>` element with the curves overlaid."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.6, 2.9))
        axes = figure.add_axes((0.12, 0.1, 0.84, 0.87), xlim=(0, max(end, 1) * 1.01))
        for curve in curves:
            _draw_values(axes, curve, end)
            _draw_events(axes, curve, end)
        _set_scales(axes, np.concatenate([curve.points[:, 1] for curve in curves]), may_be_log)
        svg = io.StringIO()
        untagged = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=untagged)
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _draw_values(axes: Axes, curve: Curve, end: float) -> None:
    columns = int(_COLUMNS * np.ptp(curve.points[:, 0]) / max(end, 1)) + 2
    steps, lowest, means, highest = condense(curve.points, columns).T
    if len(steps) < len(curve.points):
        axes.fill_between(
            steps, lowest, highest, fc=(curve.colour, 0.2), ec=(curve.colour, 0.5), lw=0.7
        )
    marker = "o" if len(steps) <= 25 else None
    axes.plot(steps, means, color=curve.colour, linewidth=1.3, marker=marker, markersize=3)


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
        multiples = (1, 1.5, 2, 3, 4, 5, 7) if spread < 15 else (1, 3) if spread < 1e4 else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=multiples))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    elif not may_be_log:
        axes.set_ylim(0, values.max() * 1.08 or 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_Labels())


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
