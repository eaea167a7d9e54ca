"""Loss, perplexity and bits per byte: of held-out rows, or of every token of a text."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, Self, cast

import numpy as np
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.objectives import lay_out
from jaxpt.data.pipeline import eval_batches
from jaxpt.devices.launches import Throttle
from jaxpt.devices.mesh import placed
from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network
from jaxpt.tokenizer import Tokenizer

MASKED_PASSES = 7  # A masked model sees each text this often, with every seventh token masked.
_TOKENS_AT_ONCE = 4096

Piece = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The inputs, targets and weights of one segment."""


@dataclass(frozen=True)
class Score:
    total_loss: float = 0.0
    tokens: int = 0
    text_bytes: int = 0

    def __add__(self, other: Self) -> "Score":
        return Score(*map(operator.add, astuple(self), astuple(other)))

    @property
    def loss(self) -> float:
        return self.total_loss / self.tokens if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.total_loss / math.log(2) / self.text_bytes if self.text_bytes else math.nan


def score_rows(
    model: Model, rows: Iterable[Batch[np.ndarray]], batch_size: int, scored: int
) -> Score:
    """Every host passes the same rows, of which none has more than `scored` weighted targets."""
    tokens = text_bytes = 0

    def counted(row: Batch[np.ndarray]) -> Batch[np.ndarray]:
        nonlocal tokens, text_bytes
        targets = row.targets[row.weights > 0]
        tokens += len(targets)
        text_bytes += int(model.tokenizer.token_bytes[targets].sum())
        return row

    total_loss = _compiled_loss(model.network, model.mesh, model.compute, scored)
    batches = eval_batches(map(counted, rows), batch_size, model.mesh)
    throttle = Throttle()
    losses = [throttle(total_loss(model.params, batch)) for batch in batches]
    return Score(math.fsum(map(float, losses)), tokens, text_bytes)


@functools.cache
def _compiled_loss(network: Network, mesh: Mesh, compute: Compute, scored: int) -> Any:
    total_loss = functools.partial(network.nats, compute=compute, scored=scored)
    return compute.jit(mesh, total_loss, out_shardings=placed(mesh))


def score_texts(model: Model, texts: Iterable[str], seq_len: int | None = None) -> Score:
    """Score every token of every text once. A long text is cut into windows that share nothing."""
    context, causal = model.network.context, model.network.config.causal
    seq_len = min(context, 2048) if seq_len is None else seq_len
    if not 4 <= seq_len <= context:
        raise UserError(f"--seq-len {seq_len}: this model takes from 4 to {context} tokens.")
    text_bytes = lost = 0

    def pieces() -> Iterator[Piece]:
        nonlocal text_bytes, lost
        for text in texts:
            text_bytes += len(text.encode())
            lost += model.tokenizer.count_lost(text)
            ids = np.asarray(model.tokenizer.encode_batch([text])[0], np.int32)
            yield from (_next_token_pieces if causal else _masked_pieces)(
                ids, model.tokenizer, seq_len
            )

    batch_size = max(1, _TOKENS_AT_ONCE // seq_len)
    score = score_rows(model, _packed(pieces(), seq_len), batch_size, scored=seq_len)
    if not score.tokens:
        raise UserError("There is no text to score.")
    model.tokenizer.report_lost(lost)
    return Score(score.total_loss, score.tokens, text_bytes - lost)


def _next_token_pieces(ids: np.ndarray, tokenizer: Tokenizer, seq_len: int) -> Iterator[Piece]:
    inputs = np.insert(ids, 0, tokenizer.end if tokenizer.begin is None else tokenizer.begin)[:-1]
    for at in range(0, len(ids), seq_len):
        targets = ids[at : at + seq_len]
        yield inputs[at : at + seq_len], targets, np.ones(len(targets))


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
