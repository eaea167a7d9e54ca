"""The page: which charts and tables there are, and what goes into each."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import cycle
from typing import Any

import jinja2
import numpy as np
import orjson
from markupsafe import Markup

from jaxpt.config.draft import Draft
from jaxpt.config.yaml_file import flatten, to_yaml
from jaxpt.report.charts import Curve, brief, chart
from jaxpt.report.history import AXES, History
from jaxpt.runs.ranking import Entry, ranking
from jaxpt.runs.status import caution
from jaxpt.system.console import printable

# The first six stay apart for readers with the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333", "#7f3c8d")
_TITLES = {
    "loss": "Training loss",
    "eval_loss": "Held-out loss",
    "eval_bits_per_byte": "Held-out bits per byte",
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


def render(runs: Sequence[History], axis: str = "step") -> str:
    """The runs overlaid on one page, which has no scripts and loads nothing."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxpt.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"brief": brief, "yaml": to_yaml, "spaced": _evenly_spaced}
    coloured = list(zip(runs, cycle(_COLOURS)))
    sections = {
        heading: {name: _chart(coloured, axis, metric, name) for name in names}
        for metric, heading in _SECTIONS.items()
        if len(names := _names(runs, metric)) > (metric == "eval_loss")
    }
    differences = _differences(runs)
    entries = [
        Entry({key: row[n] for key, row in differences.items()}, run.status)
        for n, run in enumerate(runs)
    ]
    page = templates.get_template("page.html").render(
        runs=coloured,
        axis=AXES[axis],
        charts={t: svg for key, t in _TITLES.items() if (svg := _chart(coloured, axis, key))},
        sections=sections,
        differences=differences,
        ranking=ranking(entries),
        caution=caution([run.status for run in runs]),
    )
    return printable(page)


def _names(runs: Sequence[History], metric: str) -> list[str]:
    return list(dict.fromkeys(n for run in runs for m, n in run.curves if n and m == metric))


def _chart(
    runs: list[tuple[History, str]], axis: str, metric: str, name: str | None = None
) -> Markup:
    def curve(run: History, colour: str) -> Curve:
        steps, values = run.curves[metric, name].T
        places = run.along(axis, [event.step for event in run.events])
        events = [event._replace(step=at) for event, at in zip(run.events, places, strict=True)]
        return Curve(colour, np.column_stack([run.along(axis, steps), values]), events)

    curves = [curve(run, colour) for run, colour in runs if (metric, name) in run.curves]
    end = max(float(run.along(axis, run.latest.get("step", 0))) for run, _ in runs)
    return Markup(chart(curves, end, may_be_log=metric not in _FROM_ZERO) if curves else "")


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
    drafts = [Draft("", deepcopy(run.config)) for run in runs]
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
