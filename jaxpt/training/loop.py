"""The training loop."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from jaxpt.data.pipeline import StepBatch
from jaxpt.devices import hosts
from jaxpt.devices.launches import Throttle
from jaxpt.errors import Diverged, Stop
from jaxpt.runs.metrics import Line
from jaxpt.system.console import log
from jaxpt.system.redaction import without_secrets
from jaxpt.system.watchdog import watchdog
from jaxpt.training.checkpointer import Checkpointer
from jaxpt.training.metrics import MetricsLogger
from jaxpt.training.step import State

StepFunction = Callable[[State, StepBatch], tuple[State, Mapping[str, Array]]]


class Observer(NamedTuple):
    steps: Container[int]
    run: Callable[[State, Line], Line]
    """Returns what to add to the step's line of metrics."""
    may_fail: bool = True
    """Whether training goes on after an error in it."""


def train(
    state: State,
    batches: Iterable[StepBatch],
    train_step: StepFunction,
    logger: MetricsLogger,
    observers: Sequence[Observer] = (),
    checkpointer: Checkpointer | None = None,
) -> State:
    """Train until the batches run out, or a signal asks for a stop."""
    throttle, step = Throttle(), 0
    try:
        for batch in batches:
            watchdog.step(batch.step)
            state, metrics = train_step(state, batch)  # Returns before the device finishes.
            step = batch.step
            logger.add(step, throttle(metrics))

            saving = bool(checkpointer and checkpointer.is_due(step, after=metrics))
            is_observed = any(step in each.steps for each in observers)
            if not (saving or is_observed or step in logger.steps):
                continue

            line = logger.flush()  # Waits for the device.
            watchdog.expect(f"Saving or evaluating step {step}")
            if checkpointer:
                checkpointer.prune(logger.last_good_step)
                with checkpointer.observing(state, line, logger.unlogged, save=saving):
                    observe(state, line, logger, observers)
            else:
                observe(state, line, logger, observers)
            watchdog.step(step + 1)
    except BaseException as error:
        if checkpointer and not isinstance(error, Diverged):
            checkpointer.save_before_failing(state, step, logger)
        raise
    watchdog.expect("Saving the last step")
    if checkpointer and not logger.bad_steps:
        checkpointer.prune(logger.last_step + 1)  # No later step will vouch for the last.
    return state


def observe(state: State, line: Line, logger: MetricsLogger, observers: Sequence[Observer]) -> None:
    """Add the results of the observers that are due to a step's line, and write it."""
    with logger.untimed():
        add_results(state, line, observers)
        logger.write(line)


def add_results(state: State, line: Line, observers: Sequence[Observer]) -> None:
    for observer in observers:
        if line["step"] in observer.steps:
            line |= _result_of(observer, state, line)


def _result_of(observer: Observer, state: State, line: Line) -> Line:
    try:
        return observer.run(state, line)
    except Exception as error:
        if not observer.may_fail:
            raise
        if not (isinstance(error, Stop) or hosts.is_alone()):
            raise  # The other hosts do not know of it, and are no longer in step with this one.
        reason = str(error) if isinstance(error, Stop) else repr(error)
        log.warning(
            "an evaluation of step %d failed, so training goes on without it: %s",
            line["step"],
            reason,
        )
        return {"evaluation_failed": without_secrets(reason)}
