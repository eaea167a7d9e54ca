"""A multiple-choice benchmark in a JSON Lines file of `{query, choices, gold}`."""

import codecs
import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from jaxpt.corpus.blocks import decompressed, open_stored, read_blocks
from jaxpt.corpus.inputs import Input
from jaxpt.corpus.records import encoding_fault
from jaxpt.errors import UserError
from jaxpt.evaluate.likelihood import Likelihood, Request
from jaxpt.runs.scores import basis_of

_FORM = 'Each line is like {"query": "2 + 2 =", "choices": ["3", "4"], "gold": 1}.'


class Item(NamedTuple):
    query: str
    choices: list[str]
    gold: int


class ChoicesTask:
    def __init__(self, name: str, file: Input, limit: int | None):
        """The whole file is checked, though only the first `limit` items are asked."""
        self.names, self._items = [name], list(_items(file))[:limit]
        if not self._items:
            raise UserError(f"{file.name}: has no items. {_FORM}")
        self.requests = [
            Request(item.query, f" {choice}") for item in self._items for choice in item.choices
        ]
        self.basis = basis_of(self._items)

    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, dict[str, Any]]:
        """`acc` takes the likeliest choice, and `acc_norm` the likeliest for each character."""
        left, right = iter(likelihoods), []
        for item in self._items:
            scores = np.array([next(left).log_probability for _ in item.choices])
            per_character = scores / [len(choice) for choice in item.choices]
            right.append([each.argmax() == item.gold for each in (scores, per_character)])
        metrics: dict[str, Any] = {"items": (count := len(right))}
        for name, share in zip(("acc", "acc_norm"), np.mean(right, 0).tolist(), strict=True):
            error = math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
            metrics |= {name: share, f"{name}_stderr": error}
        return {self.names[0]: metrics}


def _items(file: Input) -> Iterator[Item]:
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        for content, first_line, _ in read_blocks(file.name, stream, "line", 1, None):
            for line, record in enumerate(content.splitlines(), first_line):
                if record := record.removeprefix(codecs.BOM_UTF8).rstrip():
                    try:
                        yield _item(record)
                    except ValueError as error:
                        raise UserError(f"{file.name}:{line}: {error}") from None


def _item(record: bytes) -> Item:
    try:
        keys = orjson.loads(record)
    except orjson.JSONDecodeError as error:
        fault = encoding_fault(record) or f"invalid JSON at column {error.colno}: {error.msg}"
        raise ValueError(f"{fault}. {_FORM}") from None
    if not isinstance(keys, dict):
        raise ValueError(f"this is not a JSON object. {_FORM}")
    if missing := [key for key in Item._fields if key not in keys]:
        raise ValueError(f'there is no "{missing[0]}" among {reprlib.repr(list(keys))}. {_FORM}')

    def wrong(key: str, wanted: str) -> ValueError:
        return ValueError(f'"{key}" is {reprlib.repr(keys[key])}. Make it {wanted}.')

    query, choices, gold = (keys[key] for key in Item._fields)
    if not isinstance(query, str):
        raise wrong("query", "a string")
    is_list = isinstance(choices, list) and len(choices) > 1
    if not (is_list and all(choice and isinstance(choice, str) for choice in choices)):
        raise wrong("choices", "a list of two or more strings, none of them empty")
    if isinstance(gold, bool) or gold not in range(len(choices)):
        raise wrong("gold", f"the number of the right choice, from 0 to {len(choices) - 1}")
    return Item(query, choices, int(gold))
