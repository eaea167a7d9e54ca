"""What is measured during a run. Given its settings, each is `(model) -> {metric: value}`."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpt.data.batch import Batch
from jaxpt.data.batches import Batches
from jaxpt.data.pipeline import own_rows
from jaxpt.devices import hosts
from jaxpt.evaluate.pieces import BatchShape
from jaxpt.evaluate.scoring import Score, score_rows
from jaxpt.infer.model import Model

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
