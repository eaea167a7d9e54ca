"""Users' functions that are called at each logged step."""

from collections.abc import Callable, Container

import numpy as np

from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.runs.metrics import Line
from jaxpt.training.loop import Observer
from jaxpt.training.step import State

IN_A_CALLBACK = "It was raised in a callback of jaxpt.train."

Callback = Callable[[int, Line, Model], Line | None]


def as_observer(
    callback: Callback, steps: Container[int], model_at: Callable[[State], Model]
) -> Observer:
    def run(state: State, line: Line) -> Line:
        try:
            result = callback(line["step"], dict(line), model_at(state))
        except Exception as error:
            error.add_note(IN_A_CALLBACK)
            raise
        if not isinstance(result, dict):
            return {}
        name = getattr(callback, "__name__", callback)
        logged = {str(key): _plain(value) for key, value in result.items()}
        if taken := [key for key in logged if key in line and logged[key] != line[key]]:
            raise UserError(f"The callback {name} returns {taken[0]}, as jaxpt does. Rename it.")
        return logged

    return Observer(steps, run, may_fail=False)


def _plain(value: object) -> object:
    """Arrays as the numbers and lists that JSON has."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    return np.asarray(value).tolist()
