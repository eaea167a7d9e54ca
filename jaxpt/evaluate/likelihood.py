"""How likely a model finds each answer after its context: all that a benchmark asks of it."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from jaxpt.errors import UserError
from jaxpt.evaluate.pieces import BatchShape, Piece, scored, tight_order
from jaxpt.infer.model import Model, latest
from jaxpt.tokenizer import Tokenizer


class Request(NamedTuple):
    context: str
    answer: str


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each of the answer's tokens is the likeliest."""


class Encoded(NamedTuple):
    """Requests as pieces of at most a window's length."""

    pieces: list[Piece]
    owners: list[list[int]]
    """For each target of each piece, the number of its request."""
    requests: int
    cut: int
    """How many requests are longer than the window."""


def encode(requests: Sequence[Request], tokenizer: Tokenizer, window: int) -> Encoded:
    """Requests with the same inputs, such as an item's one-token answers, share a piece."""
    groups: list[tuple[np.ndarray, list[int], list[int], list[int]]] = []
    by_inputs: dict[bytes, int] = {}
    cut = 0
    for number, (context, answer) in enumerate(_split_ids(requests, tokenizer)):
        cut += len(context) + len(answer) - 1 > window
        for ids, own in _windows(context, answer, tokenizer, window):
            inputs = np.array(ids, np.int32)
            at = by_inputs.get(inputs.tobytes())
            if at is None or len(groups[at][1]) + len(own) > window:
                at = by_inputs[inputs.tobytes()] = len(groups)
                groups.append((inputs, [], [], []))
            _, places, targets, owners = groups[at]
            places += range(len(ids) - len(own), len(ids))
            targets += own
            owners += [number] * len(own)
    pieces = [Piece(*(np.asarray(field, np.int32) for field in group[:3])) for group in groups]
    return Encoded(pieces, [group[3] for group in groups], len(requests), cut)


def likelihoods(model: Model, encoded: Encoded, shape: BatchShape) -> list[Likelihood]:
    order = tight_order(encoded.pieces, shape[1])
    sums, is_greedy = np.zeros(encoded.requests), np.ones(encoded.requests, bool)
    results = scored(model, (encoded.pieces[number] for number in order), shape)
    for number, result in zip(order, results, strict=True):
        np.add.at(sums, encoded.owners[number], result.log_probabilities)
        np.logical_and.at(is_greedy, encoded.owners[number], result.is_likeliest)
    if not np.isfinite(sums).all():  # Or the first choice would always win, and pass for a score.
        raise UserError("The model's outputs are not finite, so it has no benchmark scores.")
    return list(map(Likelihood, sums.tolist(), is_greedy.tolist()))


def _split_ids(
    requests: Sequence[Request], tokenizer: Tokenizer
) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of each context and answer, as lm-eval finds them.

    An answer that is encoded alone may gain a space token, so its ids are those that it adds to the
    context's. Spaces that end the context belong to the answer's first token.

    Where a token spans the join, scoring starts with that token. It does so for all of an item's
    choices, which come one after another, so that each score covers the same text of the context.
    """
    stripped = [request.context.rstrip() for request in requests]
    distinct = list(dict.fromkeys(stripped))
    contexts = dict(zip(distinct, tokenizer.encode_batch(distinct), strict=True))
    wholes = tokenizer.encode_batch([request.context + request.answer for request in requests])
    begin = [] if tokenizer.begin is None else [tokenizer.begin]
    encoded = zip(stripped, requests, wholes, strict=True)
    for text, choices in groupby(encoded, lambda each: each[0]):
        context, texts = np.asarray(contexts[text]).tolist(), []
        for _, request, ids in choices:
            texts.append(whole := np.asarray(ids).tolist())
            context = _common_start(context, whole[:-1] if request.answer else whole)
        for whole in texts:
            yield begin + context or [tokenizer.end], whole[len(context) :]


def _common_start(ids: list[int], others: list[int]) -> list[int]:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(ids, others, strict=False))
    return [token for token, _ in same]


def _windows(
    context: list[int], answer: list[int], tokenizer: Tokenizer, window: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Inputs, and the targets that their last places predict.

    A long context loses its start. An answer that is too long by itself takes several windows.
    """
    ids, at = context + answer, len(context)
    while at < len(ids):
        stop = min(len(ids), max(window + 1, at + window - (tokenizer.begin is not None)))
        yield latest(ids[: stop - 1], window, tokenizer), ids[at:stop]
        at = stop
