"""Loss, perplexity and bits per byte: of held-out rows, or of every token of a text."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, Self, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpt.corpus.sources import report_unknown
from jaxpt.data.batch import Batch
from jaxpt.data.objectives import lay_out
from jaxpt.data.pipeline import eval_batches
from jaxpt.devices import hosts
from jaxpt.devices.launches import Throttle
from jaxpt.devices.mesh import placed
from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network
from jaxpt.tokenizer import Tokenizer

MASKED_PASSES = 7  # A masked model sees each text this often, with every seventh token masked.
MASKED_CAVEAT = " (masked: not comparable with a causal model's)"
_TOKENS_AT_ONCE = 4096

Piece = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The inputs, targets and weights of one segment."""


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


def score_rows(
    model: Model, rows: Iterable[Batch[np.ndarray] | None], shape: tuple[int, int], scored: int
) -> Score:
    """In batches of `shape`. No row has more than `scored` weighted targets.

    A host may give None for each row that is not on its own devices.
    """
    tokenizer, lengths = model.tokenizer, model.tokenizer.token_bytes.copy()
    if (unknown := tokenizer.vocabulary.unknown) is not None:
        lengths[unknown] = 0
    counts: list[tuple[int, int] | None] = []

    def count(row: Batch[np.ndarray]) -> tuple[int, int]:
        """The row's scored tokens, and the bytes of text that they stand for."""
        is_scored = row.weights > 0
        text_bytes = int(lengths[row.targets[is_scored]].sum())
        before = row.inputs if model.network.config.causal else np.roll(row.targets, 1)
        for first in row.targets[is_scored & (before == model.opening)]:
            # A document's first token may have a space that the text has not.
            text_bytes -= max(0, int(lengths[first]) - len(tokenizer.decode([first]).encode()))
        return int(is_scored.sum()), text_bytes

    def counted(row: Batch[np.ndarray] | None) -> Batch[np.ndarray] | None:
        counts.append(row and count(row))
        return row

    losses_of = _compiled_losses(model.network, model.mesh, model.compute, scored)
    throttle, losses = Throttle(), []
    for batch in eval_batches(map(counted, rows), *shape, model.mesh):
        losses.append(throttle(losses_of(model.params, batch, lengths > 0)))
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


def score_texts(model: Model, texts: Iterable[str], seq_len: int | None = None) -> Score:
    """Score every token of every text once. A long text is cut into windows that share nothing."""
    context, causal = model.network.context, model.network.config.causal
    seq_len = min(context, 2048) if seq_len is None else seq_len
    if not 4 <= seq_len <= (longest := model.network.longest_text):
        raise UserError(f"--seq-len {seq_len}: this model takes from 4 to {longest} tokens.")
    model.warn_if_past_context(seq_len)
    tokenizer, unknown, lost = model.tokenizer, 0, 0

    def pieces() -> Iterator[Piece]:
        nonlocal unknown, lost
        for text in texts:
            lost += tokenizer.count_lost(text)
            ids = np.asarray(tokenizer.encode_batch([text])[0], np.int32)
            unknown += int(np.count_nonzero(ids == tokenizer.vocabulary.unknown))
            if causal:
                yield from _next_token_pieces(ids, model.opening, seq_len)
            else:
                yield from _masked_pieces(ids, tokenizer, seq_len)

    shape = max(1, _TOKENS_AT_ONCE // seq_len), seq_len
    score = score_rows(model, _packed(pieces(), seq_len), shape, scored=seq_len)
    if not score.tokens:
        raise UserError("There is no text to score.")
    tokenizer.report_lost(lost)
    report_unknown("the text", unknown / score.tokens, tokenizer)
    return score


def _next_token_pieces(ids: np.ndarray, opening: int | None, seq_len: int) -> Iterator[Piece]:
    """With no opening token, nothing predicts the first, as in training."""
    ids = ids if opening is None else np.insert(ids, 0, opening)
    for at in range(0, len(ids) - 1, seq_len):
        window = ids[at : at + seq_len + 1]
        yield window[:-1], window[1:], np.ones(len(window) - 1)


def _masked_pieces(ids: np.ndarray, tokenizer: Tokenizer, seq_len: int) -> Iterator[Piece]:
    for at in range(0, len(ids), seq_len - 2):
        targets = np.array([tokenizer.begin, *ids[at : at + seq_len - 2], tokenizer.end], np.int32)
        for first in range(1, min(MASKED_PASSES + 1, len(targets) - 1)):
            inputs, weights = targets.copy(), np.zeros(len(targets))
            weights[first:-1:MASKED_PASSES] = 1
            inputs[weights > 0] = cast(int, tokenizer.mask)
            yield inputs, targets, weights


def _packed(pieces: Iterable[Piece], seq_len: int) -> Iterator[Batch[np.ndarray]]:
    """Rows of whole pieces, so that no score depends on what came before."""

    def finished(row: list[Piece]) -> Batch[np.ndarray]:
        inputs, targets, weights = map(np.concatenate, zip(*row, strict=True))
        return lay_out(inputs, targets, weights, np.cumsum([len(p[0]) for p in row]), seq_len)

    row: list[Piece] = []
    used = 0
    for piece in pieces:
        if used + len(piece[0]) > seq_len:
            yield finished(row)
            row, used = [], 0
        row.append(piece)
        used += len(piece[0])
    if row:
        yield finished(row)
