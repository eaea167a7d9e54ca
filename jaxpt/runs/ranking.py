"""Runs as a table, best first. Those that differ only in their seed share a row."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Entry(NamedTuple):
    settings: Mapping[str, str]
    """The keys in which the runs differ."""
    status: Mapping[str, Any]

    @property
    def scores(self) -> dict[str, float | None]:
        """By heading. The first that any run has decides, so those that compare best lead: sets do
        not move with the mixture, nor bits per byte with the tokenizer."""
        status = self.status if self.status["state"] == "finished" else {}
        sets = [each["bits_per_byte"] for each in (status.get("eval_sets") or {}).values()]
        tasks = (status.get("eval_tasks") or {}).items()
        return {
            "Sets' bits per byte": statistics.fmean(sets) if sets and None not in sets else None,
            "Bits per byte": status.get("eval_bits_per_byte"),
            "Held-out loss": status.get("eval_loss"),
            "Loss": None if status.get("eval_loss") else status.get("loss"),
            **{f"{name} acc": scores.get("acc") for name, scores in tasks},
        }


def ranking(entries: Sequence[Entry]) -> list[list[str]]:
    """A heading, then the rows. Only finished runs are scored, and rows with others come last."""
    keys = [key for key in entries[0].settings if key != "seed"]
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        groups.setdefault(tuple(entry.settings[key] for key in keys), []).append(entry)
    headings = dict.fromkeys(score for entry in entries for score in entry.scores)
    scores = [score for score in headings if _values(entries, score)]

    def rank(settings: tuple[str, ...]) -> tuple[bool, float]:
        values = _values(groups[settings], scores[0]) if scores else []
        return len(values) < len(groups[settings]), statistics.fmean(values or [math.inf])

    rows = [
        [*each, *(_spread(_values(groups[each], s)) for s in scores), _states(groups[each])]
        for each in sorted(groups, key=rank)
    ]
    return [[*keys, *scores, "Runs"], *rows]


def as_text(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _values(entries: Iterable[Entry], score: str) -> list[float]:
    values = (entry.scores.get(score) for entry in entries)
    return [value for value in values if value is not None]


def _spread(values: list[float]) -> str:
    """The mean, and the standard deviation over the seeds."""
    spread = f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.4f}{spread}" if values else "–"


def _states(entries: list[Entry]) -> str:
    states = [entry.status["state"] for entry in entries]
    return ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
