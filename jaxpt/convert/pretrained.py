"""A trained model in the form that every reader gives and every writer takes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxpt.config.model import ModelConfig
from jaxpt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pretrained:
    name: str
    config: ModelConfig
    """Its `max_positions` is always set."""
    tokenizer: Tokenizer
    weight: Callable[[str], np.ndarray]
    """Reads one weight by name when called, so that no second copy of the model is ever held.
    It is float32, with the layers stacked and one row per token."""
    step: int | None = None
    """Of a run's checkpoint."""
    verify: Callable[[], object] = lambda: None
    """Refuses files whose weights are not this model's, as the first `weight` otherwise would."""
    spare: Callable[[], dict[str, np.ndarray]] = dict
    """Reads the trained tensors that came with it and are not used here, by transformers' names."""


def resized(table: np.ndarray, rows: int) -> np.ndarray:
    """Cut to `rows`, or grown. A new token starts as the mean, which barely moves the loss."""
    if rows <= len(table):
        return table[:rows]
    return np.concatenate([table, table.mean(0, keepdims=True).repeat(rows - len(table), 0)])
