"""A run's evaluations: opened and checked before step 1, then given to the loop as observers."""

import functools
from collections.abc import Callable
from typing import Any

from jaxpt.config.run import Config
from jaxpt.evaluate.evaluations import held_out_loss, samples
from jaxpt.infer.model import Model
from jaxpt.infer.stored import opening_token
from jaxpt.job.inputs import Inputs
from jaxpt.runs.metrics import Line
from jaxpt.training.loop import Observer
from jaxpt.training.metrics import Every
from jaxpt.training.step import State, TrainStep

Evaluation = Callable[..., Line]
"""Takes a model, and as keywords the `batch_size` that fits and the most targets `scored` a row."""


def open_evaluations(config: Config, inputs: Inputs) -> list[Evaluation]:
    """Every host must call this."""
    settings = config.eval
    return [
        functools.partial(held_out_loss, batches=inputs.batches, max_tokens=settings.max_tokens),
        lambda model, **_: samples(model, prompts=settings.prompts, tokens=settings.sample_tokens),
    ]


def model_at(
    state: State, step: TrainStep, inputs: Inputs, between_launches: Callable[[Any], None]
) -> Model:
    """On the run's own mesh. The next step uses its weights up."""
    parts = (step.network, inputs.tokenizer, state.params, step.mesh, step.compute)
    return Model(*parts, opening_token(inputs.tokenizer, inputs.run_format), between_launches)


def observers(
    config: Config,
    evaluations: list[Evaluation],
    step: TrainStep,
    inputs: Inputs,
    between_launches: Callable[[Any], None],
) -> list[Observer]:
    def run(evaluation: Evaluation, state: State, _: Line) -> Line:
        between_launches(state.progress)
        model = model_at(state, step, inputs, between_launches)
        return evaluation(model, batch_size=step.batch_shape[0] // step.passes, scored=step.scored)

    steps = Every((config.eval.every,), config.train.steps)
    return [Observer(steps, functools.partial(run, each)) for each in evaluations]
