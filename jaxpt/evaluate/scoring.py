"""Loss and bits per byte, and those of a run's held-out rows."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.pipeline import eval_batches
from jaxpt.devices import hosts
from jaxpt.devices.launches import Throttle
from jaxpt.devices.mesh import placed
from jaxpt.infer.model import Model
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network

MASKED_CAVEAT = " (masked: not comparable with a causal model's)"


@dataclass(frozen=True)
class Score:
    total_loss: float = 0.0
    tokens: int = 0
    text_loss: float = 0.0
    """The loss of the targets that stand for text: an end token or an unknown one does not."""
    text_bytes: int = 0

    def __add__(self, other: Self) -> "Score":
        return Score(*map(operator.add, astuple(self), astuple(other)))

    @property
    def loss(self) -> float:
        return self.total_loss / self.tokens if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.text_loss / math.log(2) / self.text_bytes if self.text_bytes else math.nan


def in_bits_per_byte(value: float, *, causal: bool, digits: int = 3) -> str:
    return f"{value:.{digits}f} bits per byte{'' if causal else MASKED_CAVEAT}"


class TextBytes:
    """How much text a model's targets stand for."""

    def __init__(self, model: Model):
        self._tokenizer, self._opening = model.tokenizer, model.opening
        self.lengths_V = model.tokenizer.token_bytes.copy()
        if (unknown := model.tokenizer.vocabulary.unknown) is not None:
            self.lengths_V[unknown] = 0

    def __call__(self, targets: np.ndarray, before: np.ndarray) -> int:
        """`before` has the token that precedes each target."""
        count = int(self.lengths_V[targets].sum())
        for first in targets[before == self._opening]:
            # A document's first token may have a space that the text has not.
            spelt = self._tokenizer.decode([first]).encode()
            count -= max(0, int(self.lengths_V[first]) - len(spelt))
        return count


def score_rows(
    model: Model, rows: Iterable[Batch[np.ndarray] | None], shape: tuple[int, int], scored: int
) -> Score:
    """In batches of `shape`. No row has more than `scored` weighted targets.

    A host may give None for each row that is not on its own devices.
    """
    bytes_of = TextBytes(model)
    counts: list[tuple[int, int] | None] = []

    def count(row: Batch[np.ndarray]) -> tuple[int, int]:
        """The row's scored tokens, and the bytes of text that they stand for."""
        is_scored = row.weights > 0
        before = row.inputs if model.network.config.causal else np.roll(row.targets, 1)
        return int(is_scored.sum()), bytes_of(row.targets[is_scored], before[is_scored])

    def counted(row: Batch[np.ndarray] | None) -> Batch[np.ndarray] | None:
        counts.append(row and count(row))
        return row

    losses_of = _compiled_losses(model.network, model.mesh, model.compute, scored)
    throttle, losses = Throttle(), []
    for batch in eval_batches(map(counted, rows), *shape, model.mesh):
        losses.append(throttle(losses_of(model.params, batch, bytes_of.lengths_V > 0)))
        model.between_launches(losses[-1])
    total, of_text = np.array(jax.device_get(losses), np.float64).reshape(-1, 2).sum(0).tolist()
    by_row = zip(*hosts.gather(counts), strict=True)
    known = [next(filter(None, each)) for each in by_row]
    tokens, text_bytes = np.array(known, np.int64).reshape(-1, 2).sum(0).tolist()
    return Score(total, tokens, of_text, text_bytes)


@functools.cache
def _compiled_losses(network: Network, mesh: Mesh, compute: Compute, scored: int) -> Any:
    def losses(params: Any, batch: Batch[Any], is_text_V: Any) -> Any:
        """Of all targets, and of those that stand for text. The model runs once for both."""

        def loss(weights_BT: Any) -> Any:
            weighted = batch._replace(weights=weights_BT)
            return network.loss(params, weighted, compute, scored=scored)[0]

        text_BT = batch.weights * is_text_V[batch.targets]
        return jax.vmap(loss)(jax.numpy.stack([batch.weights, text_BT]))

    return compute.jit(mesh, losses, out_shardings=placed(mesh))
