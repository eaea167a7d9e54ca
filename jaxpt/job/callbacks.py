"""Users' functions that are called at each logged step."""

import copy
from collections.abc import Callable, Container

import numpy as np
import orjson

from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.runs.folder import OWN_KEYS
from jaxpt.runs.metrics import Line
from jaxpt.training.loop import Observer
from jaxpt.training.step import State

IN_A_CALLBACK = "It was raised in a callback of jaxpt.train."

Callback = Callable[[int, Line, Model], Line | None]


def as_observer(
    callback: Callback, steps: Container[int], model_at: Callable[[State], Model]
) -> Observer:
    def run(state: State, line: Line) -> Line:
        if line["step"] == 0:  # The evaluation at the start, before any step is logged.
            return {}
        try:
            result = callback(line["step"], copy.deepcopy(line), model_at(state))
        except Exception as error:
            error.add_note(IN_A_CALLBACK)
            raise
        if not isinstance(result, dict):
            return {}
        name = getattr(callback, "__name__", callback)
        logged = {}
        for key, value in result.items():
            if (key := str(key)) in line and _is_same(value, line[key]):
                continue  # It may return the metrics that it was given.
            if key in line or key in OWN_KEYS:
                raise UserError(f"The callback {name} returns {key}, as jaxpt does. Rename it.")
            try:
                orjson.dumps(plain := _plain(value))
            except TypeError as error:
                raise UserError(
                    f"The callback {name} returns {key}, which JSON cannot hold: {error}. "
                    "Give numbers, strings, arrays, lists or dicts."
                ) from None
            logged[key] = plain
        return logged

    return Observer(steps, run, may_fail=False)


def _is_same(value: object, logged: object) -> bool:
    """Two NaNs count as the same."""
    return (plain := _plain(value)) == logged or repr(plain) == repr(logged)


def _plain(value: object) -> object:
    """Arrays as the numbers and lists that JSON has. All else stays as it is."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner) for inner in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
