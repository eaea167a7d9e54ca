"""What a run does on its devices beside the step, done once before step 1 to see that it fits."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax

from jaxpt.config.run import Config
from jaxpt.errors import UserError
from jaxpt.evaluate.evaluations import samples
from jaxpt.job.evaluation import Evaluation, model_at
from jaxpt.job.inputs import Inputs
from jaxpt.runs.checkpoints import checksums
from jaxpt.system.library_errors import is_out_of_memory
from jaxpt.training.step import State, TrainStep


class _Launched(Exception):
    """An evaluation's first launch has finished. Its others need no more memory."""


def rehearse(
    config: Config, evaluations: Sequence[Evaluation], inputs: Inputs, step: TrainStep, state: State
) -> None:
    """Each prompt, each evaluation and a save's checksums."""
    model = model_at(state, step, inputs, between_launches=_stop)
    for prompt in config.eval.prompts:
        try:
            with suppress(_Launched):
                samples(model, prompts=[prompt], tokens=config.eval.sample_tokens)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(  # No other layout of the step would leave it more room.
                "eval.prompts: a sample does not fit on the devices beside the run's state. "
                "Lower eval.sample_tokens, or set eval.prompts=[] and use jaxpt sample."
            ) from None
    rows = step.batch_shape[0] // step.passes
    for evaluation in evaluations:
        with suppress(_Launched):
            evaluation.run(model, config.train.steps, batch_size=rows, scored=step.scored)
    jax.block_until_ready(checksums(state._asdict()))


def _stop(result: Any) -> None:
    jax.block_until_ready(result)
    raise _Launched
