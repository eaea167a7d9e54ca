"""Loss, perplexity and bits per byte: of held-out rows, or of every token of a text."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self, cast

import numpy as np
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.loader import own_rows, to_devices
from jaxpt.data.objectives import blank, lay_out, stack
from jaxpt.devices.mesh import placed
from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network, Params
from jaxpt.tokenizer import Tokenizer

MASKED_PASSES = 7  # A masked model sees each text this often, with every seventh token masked.
_TOKENS_AT_ONCE = 4096

Piece = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The inputs, targets and weights of one segment."""


@dataclass(frozen=True)
class Score:
    nats: float = 0.0
    tokens: int = 0
    text_bytes: int = 0

    def __add__(self, other: Self) -> "Score":
        return Score(
            self.nats + other.nats, self.tokens + other.tokens, self.text_bytes + other.text_bytes
        )

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.text_bytes if self.text_bytes else math.nan


class Scorer:
    def __init__(self, network: Network, compute: Compute, mesh: Mesh, scored: int):
        nats = functools.partial(network.nats, compute=compute, scored=scored)
        self._nats, self._mesh = compute.jit(mesh, nats, out_shardings=placed(mesh)), mesh

    def __call__(
        self, params: Params, batches: Iterable[Batch[np.ndarray]], tokenizer: Tokenizer
    ) -> Score:
        """Every host passes the same batches."""
        sums, tokens, text_bytes = [], 0, 0
        for batch in batches:
            size = len(batch.inputs)
            own = Batch(*(array[own_rows(self._mesh, size)] for array in batch))
            sums.append(self._nats(params, to_devices(own, self._mesh, size)))
            scored = batch.targets[batch.weights > 0]
            tokens += len(scored)
            text_bytes += int(tokenizer.token_bytes[scored].sum())
        return Score(math.fsum(map(float, sums)), tokens, text_bytes)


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

    def batches() -> Iterator[Batch[np.ndarray]]:
        size, rows = max(1, _TOKENS_AT_ONCE // seq_len), _packed(pieces(), seq_len)
        while some := list(islice(rows, size)):
            yield stack(some + [blank(seq_len)] * (size - len(some)))

    scorer = Scorer(model.network, model.compute, model.mesh, seq_len)
    score = scorer(model.params, batches(), model.tokenizer)
    if not score.tokens:
        raise UserError("There is no text to score.")
    model.tokenizer.report_lost(lost)
    return Score(score.nats, score.tokens, text_bytes - lost)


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
