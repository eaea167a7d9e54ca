"""Loss and bits per byte, and those of a run's held-out rows."""

import functools
import math
import operator
import statistics
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpt.corpus.sources import report_unknown
from jaxpt.data.objectives import Batch, lay_out
from jaxpt.data.pipeline import Batches, eval_batches, own_rows
from jaxpt.devices import hosts
from jaxpt.devices.hosts import MOST_IN_FLIGHT, Throttle
from jaxpt.devices.mesh import placed
from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.kernels.kernel import Kernel
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network

# MERGED evaluate.pieces
# The log-probabilities of chosen tokens in many short sequences, packed into rows.

BatchShape = tuple[int, int]
"""The rows in a batch, and the tokens in a row."""


class Piece(NamedTuple):
    """A sequence that sees no other. Each target is predicted at a place in the inputs."""

    inputs: np.ndarray
    places: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        """The room that it takes in a row."""
        return max(len(self.inputs), len(self.targets))


class Scored(NamedTuple):
    piece: Piece
    log_probabilities: np.ndarray
    is_likeliest: np.ndarray


def scored(model: Model, pieces: Iterable[Piece], shape: BatchShape) -> Iterator[Scored]:
    """In the order given. Every host must give the same pieces, and gets all the results."""
    run = _compiled(model.network, model.mesh, model.compute)
    rows, (size, seq_len) = _in_rows(pieces, shape[1]), shape
    running: deque[tuple[list[list[Piece]], Any]] = deque()
    while (some := list(islice(rows, size))) or running:
        if some:
            (batch,) = eval_batches((_laid_out(row, seq_len) for row in some), *shape, model.mesh)
            running.append((some, run(model.params, batch, _places(some, shape))))
            model.between_launches(running[-1][1][0])
        if not some or len(running) > MOST_IN_FLIGHT:
            done, results = running.popleft()
            for row, *values in zip(done, *jax.device_get(results), strict=False):
                ends = np.cumsum([len(piece.targets) for piece in row])
                yield from map(Scored, row, *(np.split(each, ends) for each in values))


def tight_order(pieces: Sequence[Piece], seq_len: int) -> list[int]:
    """The order that leaves rows fullest: each takes the longest piece that still fits."""
    left = sorted(range(len(pieces)), key=lambda number: pieces[number].size)
    sizes, order, room = [pieces[number].size for number in left], [], seq_len
    while left:
        if sizes[0] > room:
            room = seq_len
        at = bisect_right(sizes, room) - 1
        room -= sizes.pop(at)
        order.append(left.pop(at))
    return order


def _in_rows(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    used = 0
    for piece in pieces:
        if used + piece.size > seq_len:
            yield row
            row, used = [], 0
        row.append(piece)
        used += piece.size
    if row:
        yield row


def _laid_out(row: list[Piece], seq_len: int) -> Batch[np.ndarray]:
    inputs, _, targets = (np.concatenate(field, dtype=np.int32) for field in zip(*row, strict=True))
    starts = np.cumsum([len(piece.inputs) for piece in row])
    return lay_out(inputs, inputs, inputs, starts, seq_len)._replace(
        targets=np.pad(targets, (0, seq_len - len(targets))),
        weights=(np.arange(seq_len) < len(targets)).astype(np.float32),
    )


def _places(rows: list[list[Piece]], shape: BatchShape) -> np.ndarray:
    places_BT = np.zeros(shape, np.int32)
    for places_T, row in zip(places_BT, rows, strict=False):
        starts = np.cumsum([0] + [len(piece.inputs) for piece in row])
        own = np.concatenate([piece.places + at for piece, at in zip(row, starts, strict=False)])
        places_T[: len(own)] = own
    return places_BT


@functools.cache
def _compiled(network: Network, mesh: Mesh, compute: Compute) -> Any:
    # Pieces must not see each other, even in a run whose documents do.
    kernel = replace(compute.kernel, masks_documents=True)
    if kernel.module.obstacle(kernel):
        kernel = Kernel(chip=kernel.chip)
    compute = replace(compute, kernel=kernel)
    function = functools.partial(network.log_probabilities, compute=compute)
    return compute.jit(mesh, function, out_shardings=placed(mesh))


# MERGED evaluate.scoring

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


# MERGED evaluate.texts
# Scoring every token of a text once.

MASKED_PASSES = 7  # A masked model sees each text this often, with every seventh token masked.
_TOKENS_AT_ONCE = 4096


def check_window(model: Model, seq_len: int) -> None:
    longest = model.network.longest_text
    if not 4 <= seq_len <= longest:
        raise UserError(f"--seq-len {seq_len}: this model takes from 4 to {longest} tokens.")
    model.warn_if_past_context(seq_len)


def score_files(
    model: Model, texts: Iterable[tuple[str, str]], seq_len: int | None = None, parses: bool = False
) -> dict[str, Score]:
    """Each text follows its file's name. A long one is cut into windows that share no context.

    If it `parses`, text that spells a special token is that token.
    """
    seq_len = min(model.network.context, 2048) if seq_len is None else seq_len
    tokenizer, causal, unknown, lost = model.tokenizer, model.network.config.causal, 0, 0
    encode = tokenizer.parse_batch if parses else tokenizer.encode_batch
    owners: deque[str] = deque()

    def pieces() -> Iterator[Piece]:
        nonlocal unknown, lost
        for file, text in texts:
            lost += tokenizer.count_lost(text)
            ids = np.asarray(encode([text])[0], np.int32)
            unknown += int(np.count_nonzero(ids == tokenizer.vocabulary.unknown))
            for piece in (_next_token_pieces if causal else _masked_pieces)(ids, model, seq_len):
                owners.append(file)
                yield piece

    bytes_of, shape = TextBytes(model), (max(1, _TOKENS_AT_ONCE // seq_len), seq_len)
    scores: dict[str, Score] = defaultdict(Score)
    for (inputs, places, targets), log_probabilities, _ in scored(model, pieces(), shape):
        losses = -log_probabilities.astype(np.float64)
        of_text = float(losses[bytes_of.lengths_V[targets] > 0].sum())
        text_bytes = bytes_of(targets, inputs[places if causal else places - 1])
        scores[owners.popleft()] += Score(float(losses.sum()), len(targets), of_text, text_bytes)
    if not scores:
        raise UserError("There is no text to score.")
    tokenizer.report_lost(lost)
    report_unknown("the text", unknown / sum(each.tokens for each in scores.values()), tokenizer)
    return dict(scores)


def _next_token_pieces(ids: np.ndarray, model: Model, seq_len: int) -> Iterator[Piece]:
    """Each window has the begin token, if there is one.

    With no opening token, nothing predicts the first, as in training.
    """
    ids = ids if model.opening is None else np.insert(ids, 0, model.opening)
    at, begin = 0, model.tokenizer.begin
    while at < len(ids) - 1:
        head = np.array([begin] if at and begin is not None else [], np.int32)
        window = ids[at : at + seq_len + 1 - len(head)]
        places = len(head) + np.arange(len(window) - 1)
        yield Piece(np.concatenate([head, window[:-1]]), places, window[1:])
        at += len(places)


def _masked_pieces(ids: np.ndarray, model: Model, seq_len: int) -> Iterator[Piece]:
    tokenizer = model.tokenizer
    for at in range(0, len(ids), seq_len - 2):
        text = np.array([tokenizer.begin, *ids[at : at + seq_len - 2], tokenizer.end], np.int32)
        for first in range(1, min(MASKED_PASSES + 1, len(text) - 1)):
            inputs, places = text.copy(), np.arange(first, len(text) - 1, MASKED_PASSES)
            inputs[places] = cast(int, tokenizer.mask)
            yield Piece(inputs, places, text[places])


# MERGED evaluate.evaluations
# What is measured during a run. Given its settings, each is `(model) -> {metric: value}`.

Reader = Callable[[Callable[[int], bool]], Iterator[Batch[np.ndarray] | None]]
"""Gives a text's rows, with None for each whose number is not wanted."""


def held_out_loss(
    model: Model,
    *,
    batches: Batches,
    weights: Mapping[str, float],
    max_tokens: int,
    batch_size: int,
    scored: int,
) -> dict[str, Any]:
    """Of each source, and of the mixture that is being trained on: their mean, by `weights`."""
    readers = {n: functools.partial(batches.held_out, n, max_tokens) for n in batches.sources}
    scores = _scores(model, readers, (batch_size, batches.objective.seq_len), scored)
    results: dict[str, Any] = {}
    if trained := [name for name in scores if weights.get(name)]:
        shares = [weights[name] for name in trained]
        losses = [scores[name].loss for name in trained]
        bits = [scores[name].bits_per_byte for name in trained]
        results["eval_loss"] = statistics.fmean(losses, shares)
        results["eval_bits_per_byte"] = statistics.fmean(bits, shares)
    return results | ({"eval_sources": _by_name(scores)} if scores else {})


def set_losses(
    model: Model, *, sets: Mapping[str, Reader], seq_len: int, batch_size: int, scored: int
) -> dict[str, Any]:
    return {"eval_sets": _by_name(_scores(model, sets, (batch_size, seq_len), scored))}


def _scores(
    model: Model, readers: Mapping[str, Reader], shape: BatchShape, scored: int
) -> dict[str, Score]:
    scores, own = {}, set(own_rows(shape[0], model.mesh))
    for name, read in readers.items():
        with hosts.together():  # If one host cannot read its rows, none starts to score them.
            rows = read(lambda number: number % shape[0] in own)
        if (score := score_rows(model, rows, shape, scored)).tokens:
            scores[name] = score
    return scores


def _by_name(scores: Mapping[str, Score]) -> dict[str, dict[str, float]]:
    return {n: {"loss": s.loss, "bits_per_byte": s.bits_per_byte} for n, s in scores.items()}


def samples(model: Model, *, prompts: Sequence[str], tokens: int) -> dict[str, Any]:
    texts = [
        {"prompt": prompt, "text": model.generate(prompt, tokens=tokens)}
        for prompt in prompts
        if prompt or model.network.config.causal  # An empty prompt has no mask to fill.
    ]
    return {"samples": texts} if texts else {}
