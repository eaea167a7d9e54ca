"""How well a model predicts text: a run's held-out sequences, whole files, or pieces of them.

Every score comes from the log-probabilities that `_predict` gives.
"""

import functools
import math
import operator
import statistics
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import groupby, islice, tee
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpt.corpus.sources import report_unknown
from jaxpt.data.objectives import Batch, lay_out
from jaxpt.data.pipeline import Batches, eval_batches, own_sequences
from jaxpt.devices import hosts
from jaxpt.devices.mesh import placed
from jaxpt.errors import UserError
from jaxpt.infer import Model
from jaxpt.kernels.attention import Kernel
from jaxpt.model.layers import Compute
from jaxpt.model.loss import log_probabilities
from jaxpt.model.network import Network
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer

MASKED_CAVEAT = " (masked: not comparable with a causal model's)"
_MASK_INTERVAL = 7  # A masked model sees each text this often, with every seventh token masked.
_TOKENS_AT_ONCE = 4096

BatchShape = tuple[int, int]
"""The sequences in a batch, and the tokens in a sequence."""
Reader = Callable[[Callable[[int], bool]], Iterator[Batch[np.ndarray] | None]]
"""Gives a text's sequences, with None for each whose number is not wanted."""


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


class Piece(NamedTuple):
    """Tokens that see no others. Each target is predicted at a position in the inputs."""

    inputs: np.ndarray
    positions: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        """The room that it takes in a sequence."""
        return max(len(self.inputs), len(self.targets))


class Prediction(NamedTuple):
    """Each field has a value for each target."""

    log_probabilities: np.ndarray
    is_likeliest: np.ndarray


def in_bits_per_byte(value: float, *, causal: bool, digits: int = 3) -> str:
    return f"{value:.{digits}f} bits per byte{'' if causal else MASKED_CAVEAT}"


def held_out_loss(
    model: Model,
    *,
    batches: Batches,
    weights: Mapping[str, float],
    max_tokens: int,
    batch_size: int,
) -> dict[str, Any]:
    """A run's metrics for each source, and for its mixture: their mean, by `weights`."""
    readers = {n: functools.partial(batches.held_out, n, max_tokens) for n in batches.sources}
    scores = _metrics_by_name(model, readers, (batch_size, batches.objective.seq_len))
    results: dict[str, Any] = {}
    if trained := {name: weights[name] for name in scores if weights.get(name)}:
        for key in ("loss", "bits_per_byte"):
            values = [scores[name][key] for name in trained]
            results[f"eval_{key}"] = statistics.fmean(values, list(trained.values()))
    return results | ({"eval_sources": scores} if scores else {})


def set_losses(
    model: Model, *, sets: Mapping[str, Reader], seq_len: int, batch_size: int
) -> dict[str, Any]:
    return {"eval_sets": _metrics_by_name(model, sets, (batch_size, seq_len))}


def samples(model: Model, *, prompts: Sequence[str], tokens: int) -> dict[str, Any]:
    texts = [
        {"prompt": prompt, "text": model.generate(prompt, tokens=tokens)}
        for prompt in prompts
        if prompt or model.network.config.causal  # An empty prompt has no mask to fill.
    ]
    return {"samples": texts} if texts else {}


def _metrics_by_name(
    model: Model, readers: Mapping[str, Reader], shape: BatchShape
) -> dict[str, dict[str, float]]:
    metrics, own = {}, set(own_sequences(shape[0], model.mesh))
    for name, read in readers.items():
        with hosts.together():  # If one host cannot read its sequences, none starts to score.
            sequences = read(lambda number: number % shape[0] in own)
        if (score := score_sequences(model, sequences, shape)).tokens:
            metrics[name] = {"loss": score.loss, "bits_per_byte": score.bits_per_byte}
    return metrics


def score_sequences(
    model: Model, sequences: Iterable[Batch[np.ndarray] | None], shape: BatchShape
) -> Score:
    """As they would be trained on. A host may give None for each that is on another's devices."""

    def score(sequence: Batch[np.ndarray], prediction: Prediction) -> Score:
        before = sequence.inputs if model.network.config.causal else np.roll(sequence.targets, 1)
        counts = sequence.weights > 0
        return _score(model, prediction, sequence.targets[counts], before[counts])

    sequences, ahead = tee(sequences)
    predictions = _predict(model, ((each, np.arange(shape[1])) for each in ahead), shape)
    pairs = zip(sequences, predictions, strict=True)
    own = [sequence and astuple(score(sequence, prediction)) for sequence, prediction in pairs]
    # Each sequence's score comes from the first host that has it.
    known = [next(filter(None, by_host)) for by_host in zip(*hosts.gather(own), strict=True)]
    # A NaN comes back from the hosts as None, which NumPy makes a NaN again.
    loss, tokens, text_loss, text_bytes = np.array(known, float).reshape(-1, 4).sum(0).tolist()
    return Score(loss, int(tokens), text_loss, int(text_bytes))


def score_files(
    model: Model, texts: Iterable[tuple[str, str]], seq_len: int | None = None, parses: bool = False
) -> dict[str, Score]:
    """Every token once. A long text is cut into windows that share no context.

    Each text follows its file's name. If it `parses`, text that spells a special token is that
    token.
    """
    seq_len = seq_len or min(model.network.max_positions, 2048)
    tokenizer, causal = model.tokenizer, model.network.config.causal
    pieces_of = _next_token_pieces if causal else _masked_pieces
    unknown = lost = 0
    owners: deque[str] = deque()

    def pieces() -> Iterator[Piece]:
        nonlocal unknown, lost
        for file, text in texts:
            lost += tokenizer.count_lost(text)
            for ids in _documents_in(text, tokenizer, parses):
                unknown += int(np.count_nonzero(ids == tokenizer.vocabulary.unknown))
                for piece in pieces_of(ids, model, seq_len):
                    owners.append(file)
                    yield piece

    shape = (max(1, _TOKENS_AT_ONCE // seq_len), seq_len)
    scores: dict[str, Score] = defaultdict(Score)
    for piece, prediction in predict_pieces(model, pieces(), shape):
        before = piece.inputs[piece.positions if causal else piece.positions - 1]
        scores[owners.popleft()] += _score(model, prediction, piece.targets, before)
    if not scores:
        raise UserError("There is no text to score.")
    tokenizer.report_lost(lost)
    report_unknown("the text", unknown / sum(each.tokens for each in scores.values()), tokenizer)
    return dict(scores)


def _documents_in(text: str, tokenizer: Tokenizer, parses: bool) -> Iterator[np.ndarray]:
    """As in training, a parsed end token ends one, and the frame that a text spells is dropped."""
    if not parses:
        yield np.asarray(tokenizer.encode_batch([text])[0], np.int32)
        return
    for is_end, run in groupby(tokenizer.encode(text, parses=True), tokenizer.end.__eq__):
        if not is_end:
            ids = np.fromiter(run, np.int32)
            yield ids[1:] if ids[0] == tokenizer.begin else ids


def _next_token_pieces(ids: np.ndarray, model: Model, seq_len: int) -> Iterator[Piece]:
    """Each window has the begin token, if there is one.

    With no opening token, nothing predicts the first, as in training.
    """
    ids = ids if model.opening is None else np.insert(ids, 0, model.opening)
    at, begin = 0, model.tokenizer.begin
    while at < len(ids) - 1:
        head = np.array([begin] if at and begin is not None else [], np.int32)
        window = ids[at : at + seq_len + 1 - len(head)]
        positions = len(head) + np.arange(len(window) - 1)
        yield Piece(np.concatenate([head, window[:-1]]), positions, window[1:])
        at += len(positions)


def _masked_pieces(ids: np.ndarray, model: Model, seq_len: int) -> Iterator[Piece]:
    tokenizer = model.tokenizer
    for at in range(0, len(ids), seq_len - 2):
        text = np.array([tokenizer.begin, *ids[at : at + seq_len - 2], tokenizer.end], np.int32)
        for first in range(1, min(_MASK_INTERVAL + 1, len(text) - 1)):
            inputs, positions = text.copy(), np.arange(first, len(text) - 1, _MASK_INTERVAL)
            inputs[positions] = cast(int, tokenizer.mask)
            yield Piece(inputs, positions, text[positions])


def _score(model: Model, prediction: Prediction, targets: np.ndarray, before: np.ndarray) -> Score:
    """`before` has the token that precedes each target."""
    tokenizer = model.tokenizer
    losses = -prediction.log_probabilities[: len(targets)].astype(np.float64)
    lengths = np.where(targets == tokenizer.vocabulary.unknown, 0, tokenizer.token_bytes[targets])
    text_loss = float(losses[lengths > 0].sum())
    for n in np.flatnonzero(before == model.opening):
        # A document's first token may have a space that the text has not.
        lengths[n] = min(lengths[n], len(tokenizer.decode([targets[n]]).encode()))
    return Score(float(losses.sum()), len(targets), text_loss, int(lengths.sum()))


def predict_pieces(
    model: Model, pieces: Iterable[Piece], shape: BatchShape
) -> Iterator[tuple[Piece, Prediction]]:
    """In the order given. Every host must give the same pieces, and gets all the results."""
    # A plug-in that mixes tokens need not keep to their segment, so it gets one piece at a time.
    may_pack = all(kind == "activation" for kind, _ in model.network.config.plugins)
    groups, ahead = tee(_packed(pieces, shape[1]) if may_pack else ([each] for each in pieces))
    model = replace(model, compute=_masking_documents(model.network, model.compute))
    predictions = _predict(model, (_laid_out(group, shape[1]) for group in ahead), shape)
    for group, prediction in zip(groups, predictions, strict=True):
        ends = np.cumsum([len(piece.targets) for piece in group])
        parts = map(Prediction, *(np.split(values, ends) for values in prediction))
        yield from zip(group, parts, strict=False)  # The last part is padding.


def tight_order(pieces: Sequence[Piece], seq_len: int) -> list[int]:
    """The order that leaves sequences fullest: each takes the longest piece that still fits."""
    left = sorted(range(len(pieces)), key=lambda number: pieces[number].size)
    sizes, order, room = [pieces[number].size for number in left], [], seq_len
    while left:
        if sizes[0] > room:
            room = seq_len
        at = bisect_right(sizes, room) - 1
        room -= sizes.pop(at)
        order.append(left.pop(at))
    return order


def _packed(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    used = 0
    for piece in pieces:
        if used + piece.size > seq_len:
            yield group
            group, used = [], 0
        group.append(piece)
        used += piece.size
    if group:
        yield group


def _laid_out(group: list[Piece], seq_len: int) -> tuple[Batch[np.ndarray], np.ndarray]:
    """One sequence with a segment for each piece, and the position of each of its targets."""
    inputs, _, targets = (np.concatenate(each, dtype=np.int32) for each in zip(*group, strict=True))
    starts = np.cumsum([0, *(len(piece.inputs) for piece in group)])
    positions = [piece.positions + start for piece, start in zip(group, starts, strict=False)]
    padding = (0, seq_len - len(targets))
    sequence = lay_out(inputs, inputs, inputs, starts[1:], seq_len)._replace(
        targets=np.pad(targets, padding), weights=np.pad(np.ones(len(targets), np.float32), padding)
    )
    return sequence, np.pad(np.concatenate(positions), padding)


@functools.cache
def _masking_documents(network: Network, compute: Compute) -> Compute:
    """Pieces must not see each other, even in a run whose documents do."""
    kernel = replace(compute.kernel, masks_documents=True)
    for call in network.attention_calls:
        if reason := kernel.module.why_unsupported(kernel, call):
            log.info("Benchmarks use XLA's attention, since %s %s.", kernel.name, reason)
            return replace(compute, kernel=Kernel(chip=kernel.chip))
    return replace(compute, kernel=kernel)


def _predict(
    model: Model,
    sequences: Iterator[tuple[Batch[np.ndarray] | None, np.ndarray]],
    shape: BatchShape,
) -> Iterator[Prediction]:
    """For each sequence, of its weighted targets in their order, and then padding.

    A sequence comes with the position at which each of its targets is predicted.
    """
    predict = _compiled(model.network, model.mesh, model.compute)
    in_flight: deque[tuple[int, Any]] = deque()
    while (some := list(islice(sequences, shape[0]))) or in_flight:
        if some:
            (batch,) = eval_batches((sequence for sequence, _ in some), *shape, model.mesh)
            positions_BT = np.zeros(shape, np.int32)
            positions_BT[: len(some)] = [positions_T for _, positions_T in some]
            results = predict(model.params, batch, positions_BT)
            in_flight.append((len(some), results))
            model.between_launches(results[0])
        if not some or len(in_flight) > hosts.MOST_IN_FLIGHT:
            count, results = in_flight.popleft()
            yield from islice(map(Prediction, *jax.device_get(results)), count)


@functools.cache
def _compiled(network: Network, mesh: Mesh, compute: Compute) -> Any:
    def predict(params: Any, batch: Batch[Array], positions_BT: Array) -> tuple[Array, Array]:
        # The weighted targets go first, and no logits are computed for the rest.
        order_BT = jnp.argsort(batch.weights == 0, axis=1, stable=True)
        take = jax.vmap(lambda values_T, order_T: values_T[order_T])
        targets_BT, weights_BT = take(batch.targets, order_BT), take(batch.weights, order_BT)
        batch = batch._replace(targets=targets_BT, weights=weights_BT)
        return log_probabilities(network.bind(params, compute), batch, take(positions_BT, order_BT))

    return compute.jit(mesh, predict, out_shardings=placed(mesh))
