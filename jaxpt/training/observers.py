"""What looks at the run now and then: held-out loss, samples and the profiler."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import jax

from jaxpt.config.training import EvalConfig
from jaxpt.data.batches import Batches
from jaxpt.data.loader import Loaded
from jaxpt.evaluate.scoring import Score, Scorer
from jaxpt.infer.model import Model
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer
from jaxpt.training.step import State, TrainStep


class Evaluation:
    def __init__(self, config: EvalConfig, step: TrainStep, batches: Batches, tokenizer: Tokenizer):
        self._config, self._step, self._batches, self._tokenizer = config, step, batches, tokenizer
        self._scorer = Scorer(step.network, step.compute, step.mesh, step.scored)

    def __call__(self, state: State) -> dict[str, Any]:
        return self._held_out(state) | self._samples(state)

    def _held_out(self, state: State) -> dict[str, Any]:
        rows = self._batches.batch_size // self._step.passes
        scores = {}
        for name in self._batches.sources:
            held_out = self._batches.held_out(name, self._config.max_tokens, rows)
            if (score := self._scorer(state.params, held_out, self._tokenizer)).tokens:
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

    def _samples(self, state: State) -> dict[str, Any]:
        step = self._step
        model = Model(step.network, self._tokenizer, state.params, step.mesh, step.compute)
        samples = [
            {"prompt": prompt, "text": model.generate(prompt, tokens=self._config.sample_tokens)}
            for prompt in self._config.prompts
            if prompt or step.network.config.causal  # An empty prompt has no mask to fill.
        ]
        return {"samples": samples} if samples else {}


def profiled(batches: Iterable[Loaded], first: int, last: int, folder: str) -> Iterator[Loaded]:
    """The same batches, with a trace of the steps that take those from `first` to `last`."""
    remaining = iter(batches)
    for loaded in remaining:
        if not first <= loaded.step <= last:
            yield loaded
            continue
        jax.block_until_ready(jax.live_arrays())
        with jax.profiler.trace(folder):
            yield loaded
            yield from islice(remaining, last - loaded.step)
            jax.block_until_ready(jax.live_arrays())
        log.info("Wrote a profile of steps %d to %d to %s.", loaded.step, last, folder)
