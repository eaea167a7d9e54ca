"""Runs as a table, best first. Those that differ only in their seed share a row."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_SCORES = {"eval_bits_per_byte": "Bits per byte", "eval_loss": "Held-out loss", "loss": "Loss"}


class Entry(NamedTuple):
    settings: Mapping[str, str]
    """The keys in which the runs differ."""
    scores: Mapping[str, Any]
    state: str


def ranking(entries: Sequence[Entry]) -> list[list[str]]:
    """A heading, then the rows. Only finished runs are scored, and rows that have others come last.

    Bits per byte decides where there is any, since it compares across tokenizers.
    """
    keys = [key for key in entries[0].settings if key != "seed"]
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        groups.setdefault(tuple(entry.settings[key] for key in keys), []).append(entry)
    scores = [score for score in _SCORES if _values(entries, score)][:2]

    def rank(settings: tuple[str, ...]) -> tuple[bool, float]:
        values = _values(groups[settings], scores[0]) if scores else []
        return len(values) < len(groups[settings]), statistics.fmean(values or [math.inf])

    rows = [
        [*each, *(_spread(_values(groups[each], s)) for s in scores), _states(groups[each])]
        for each in sorted(groups, key=rank)
    ]
    return [[*keys, *(_SCORES[score] for score in scores), "Runs"], *rows]


def as_text(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _values(entries: Iterable[Entry], score: str) -> list[float]:
    values = (entry.scores.get(score) for entry in entries if entry.state == "finished")
    return [value for value in values if value is not None]


def _spread(values: list[float]) -> str:
    """The mean, and the standard deviation over the seeds."""
    spread = f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.4f}{spread}" if values else "–"


def _states(entries: list[Entry]) -> str:
    states = [entry.state for entry in entries]
    return ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
