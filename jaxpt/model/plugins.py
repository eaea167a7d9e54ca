"""Users' own functions inside the model."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxpt.config import plugins


def shape_preserving(kind: str, name: str) -> Callable[..., Array]:
    """A plug-in whose result takes the place of its first argument."""

    def call(x: Array, *others: Any) -> Array:
        y = plugins.find(kind, name)(x, *others)
        if (shape := getattr(y, "shape", None)) != x.shape:
            raise plugins.mistake(kind, name, f"must return the shape {x.shape}, not {shape}.")
        return y.astype(x.dtype)

    return call
