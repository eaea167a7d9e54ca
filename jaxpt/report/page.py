"""The page: which charts and tables there are, and what goes into each."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import jinja2
import numpy as np
import orjson
from markupsafe import Markup

from jaxpt.config.yaml_file import flatten, to_yaml
from jaxpt.report.charts import Curve, brief, chart
from jaxpt.report.history import History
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
_FROM_ZERO = ("lr", "tokens_per_second")
_MOST_SAMPLES = 8  # For each prompt.


def render(runs: Sequence[History]) -> str:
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
    sources = dict.fromkeys(source for run in runs for _, source in run.curves if source)
    by_source = {name: _chart(coloured, "eval_loss", name) for name in sources if len(sources) > 1}
    page = templates.get_template("page.html").render(
        runs=coloured,
        charts={title: svg for key, title in _TITLES.items() if (svg := _chart(coloured, key))},
        by_source=by_source,
        differences=_differences(runs),
    )
    return printable(page)


def _chart(runs: list[tuple[History, str]], metric: str, source: str | None = None) -> Markup:
    curves = [
        Curve(colour, run.curves[metric, source], run.events)
        for run, colour in runs
        if (metric, source) in run.curves
    ]
    last_step = int(max(run.latest.get("step", 0) for run, _ in runs))
    return Markup(chart(curves, last_step, may_be_log=metric not in _FROM_ZERO) if curves else "")


def _evenly_spaced(samples: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """The first, the last and a few between."""
    picks = np.linspace(0, len(samples) - 1, min(_MOST_SAMPLES, len(samples))).round()
    return [samples[int(index)] for index in picks]


def _differences(runs: Sequence[History]) -> dict[str, list[str]]:
    """Each run's value of every key on which the runs disagree."""
    configs = [flatten(run.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    rows = {key: [_shown(config.get(key, "–")) for config in configs] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
