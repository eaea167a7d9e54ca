"""The learning rate of each step. It is worked out on the host, and no checkpoint holds it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxpt.config.training import ScheduleConfig

# How much of the way from the floor to the peak is left, by how much of the decay is done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
    "constant": lambda done: 1,
}


class BranchPoint(NamedTuple):
    """Where a run took up another schedule, by a branch or a new length, if that was higher."""

    step: int
    rate: float
    warmup_steps: int
    """How long the rate takes to rise to the branch's schedule. With 0, it decays from `rate`."""


def branch_point(
    step: int, rate: float, peak: float, schedule: ScheduleConfig, steps: int, *, raised: bool
) -> BranchPoint | None:
    """How to go on from `rate` with no jump upwards. `raised` says that the peak is higher."""
    if learning_rate(step, peak, schedule, steps) <= rate * (1 + 1e-9):
        return None
    if (rest_of_warmup := schedule.warmup(steps) - step) > 0:
        return BranchPoint(step, rate, rest_of_warmup)
    rises = raised or rate <= schedule.min_lr
    return BranchPoint(step, rate, max(1, ScheduleConfig().warmup(steps - step)) if rises else 0)


def learning_rate(
    step: int, peak: float, schedule: ScheduleConfig, steps: int, branch: BranchPoint | None = None
) -> float:
    """The rate that step `step` of `steps` applies. Steps count from 1, so the first one moves."""
    rate, floor = _scheduled(step, peak, schedule, steps), schedule.min_lr
    if branch and step < branch.step + branch.warmup_steps:
        done = max(0, step - branch.step)  # A damaged checkpoint may send a run further back.
        return branch.rate + (rate - branch.rate) * done / branch.warmup_steps
    if branch and not branch.warmup_steps:
        there = _scheduled(branch.step, peak, schedule, steps)
        if there > max(branch.rate, floor):
            return floor + (rate - floor) * (branch.rate - floor) / (there - floor)
    return rate


def _scheduled(step: int, peak: float, schedule: ScheduleConfig, steps: int) -> float:
    warmup = schedule.warmup(steps)
    if step <= warmup:
        return peak * step / warmup
    end = schedule.end(steps)
    start = max(warmup, end - (schedule.decay_length(steps) or end))
    done = min(1, max(0, step - start) / max(1, end - start))
    return schedule.min_lr + (peak - schedule.min_lr) * _DECAYS[schedule.decay](done)
