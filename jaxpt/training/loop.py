"""The training loop."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from jaxpt.data.pipeline import StepBatch
from jaxpt.errors import Interrupted
from jaxpt.runs.checkpoints import Saver
from jaxpt.training.journal import Journal
from jaxpt.training.preemption import Watch
from jaxpt.training.step import Metrics, State


class Observer(NamedTuple):
    steps: Container[int]
    run: Callable[[State], dict[str, Any]]
    """Returns what to add to the step's line of metrics."""


def train(
    state: State,
    batches: Iterable[StepBatch],
    train_step: Callable[[State, StepBatch], tuple[State, Metrics]],
    *,
    journal: Journal,
    observers: Sequence[Observer],
    saver: Saver,
    saves: Container[int],
    watch: Watch,
) -> State:
    """Train until the batches run out or the machine is about to be taken away."""
    for loaded in batches:
        step = loaded.step
        state, metrics = train_step(state, loaded)  # Returns before the device finishes.
        journal.add(step, metrics)

        notice = watch.poll(metrics)  # Every host gets the same answer at the same step.
        saving = notice.signal or notice.overdue or step in saves
        due = [observer for observer in observers if step in observer.steps]
        if not (saving or due or step in journal.steps):
            continue

        with journal.entry() as line:  # The one place that waits for the device.
            for observer in due:
                line |= observer.run(state)
        saver.tend(sound_before=journal.last_applied)
        if saving:
            journal.sync()  # No checkpoint may be ahead of the metrics.
            saver.save(step, state._asdict())
            watch.saved()
        if notice.signal and step < journal.last_step:
            saver.wait()
            raise Interrupted(notice.signal, step)
    saver.tend(sound_before=journal.last_step + 1)
    return state
