"""What the data pipeline hands to the model."""

from typing import Generic, NamedTuple, TypeVar

ArrayT = TypeVar("ArrayT")


class Batch(NamedTuple, Generic[ArrayT]):
    """Rows of packed documents. Every field is [rows, seq_len]."""

    inputs: ArrayT
    targets: ArrayT
    weights: ArrayT
    """What each target counts for in the loss: 1 or 0."""
    positions: ArrayT
    segments: ArrayT
    """Counts up from 0 along a row. A token attends only within its own segment."""
