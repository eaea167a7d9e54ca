"""The learning rate of each step. It is worked out on the host, and no checkpoint holds it."""

import math
from collections.abc import Callable

from jaxpt.config.training import ScheduleConfig

# How much of the way from the floor to the peak is left, by how much of the decay is done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
    "constant": lambda done: 1,
}


def learning_rate(step: int, peak: float, schedule: ScheduleConfig, steps: int) -> float:
    """The rate that step `step` of `steps` applies. Steps count from 1, so the first one moves."""
    warmup = schedule.warmup(steps)
    if step <= warmup:
        return peak * step / warmup
    end = schedule.decay_end or steps
    start = max(warmup, end - (schedule.decay_steps or end))
    done = min(1, max(0, step - start) / max(1, end - start))
    return schedule.min_lr + (peak - schedule.min_lr) * _DECAYS[schedule.decay](done)
