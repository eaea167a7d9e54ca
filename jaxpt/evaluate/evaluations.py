"""What is measured during a run. Given its settings, each is `(model) -> {metric: value}`."""

from collections.abc import Sequence
from typing import Any

from jaxpt.data.batches import Batches
from jaxpt.data.pipeline import own_rows
from jaxpt.devices import hosts
from jaxpt.evaluate.scoring import Score, score_rows
from jaxpt.infer.model import Model


def held_out_loss(
    model: Model, *, batches: Batches, max_tokens: int, batch_size: int, scored: int
) -> dict[str, Any]:
    scores, own = {}, set(own_rows(batch_size, model.mesh))
    for name in batches.sources:
        with hosts.together():  # If one host cannot read its rows, none starts to score them.
            rows = batches.held_out(name, max_tokens, lambda number: number % batch_size in own)
        score = score_rows(model, rows, (batch_size, batches.objective.seq_len), scored)
        if score.tokens:
            scores[name] = score
    if not scores:
        return {}
    total = sum(scores.values(), Score())
    return {
        "eval_loss": total.loss,
        "eval_bits_per_byte": total.bits_per_byte,
        "eval_sources": {
            name: {"loss": score.loss, "bits_per_byte": score.bits_per_byte}
            for name, score in scores.items()
        },
    }


def samples(model: Model, *, prompts: Sequence[str], tokens: int) -> dict[str, Any]:
    texts = [
        {"prompt": prompt, "text": model.generate(prompt, tokens=tokens)}
        for prompt in prompts
        if prompt or model.network.config.causal  # An empty prompt has no mask to fill.
    ]
    return {"samples": texts} if texts else {}
