"""Which source each sequence comes from. At any point, each is within one of its share."""

import heapq
import math
import threading
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import islice, pairwise

from jaxpt.config.data import Timeline
from jaxpt.devices.mesh import ceil_div

Draw = tuple[str, int]
"""A source's name, and how many of its sequences came before this one."""

_NEARBY_STEPS = 64  # More than are ever read ahead at once.


class Quota:
    """Balinski and Young's quota method: of the sources that are not ahead of their share, the
    next sequence goes to the one whose share will soonest demand it."""

    def __init__(self, weights: Mapping[str, float]):
        exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
        scale = math.lcm(*(weight.denominator for weight in exact.values()))
        self._parts = {name: int(weight * scale) for name, weight in sorted(exact.items())}
        self._whole = sum(self._parts.values())

    def counts(self, sequences: int) -> Counter[str]:
        """Each source's part of the first `sequences` sequences.

        The method forgets its past once every source has had a sequence, so this replays only that
        many: one over the smallest share.
        """
        start = max(0, sequences - ceil_div(self._whole, min(self._parts.values())))
        counts = Counter({name: start * part // self._whole for name, part in self._parts.items()})
        behind = [name for name, part in self._parts.items() if start * part % self._whole]
        counts.update(behind[: start - counts.total()])
        counts.update(name for name, _ in islice(self.draws(counts), sequences - start))
        return counts

    def draws(self, counts: Mapping[str, int]) -> Iterator[Draw]:
        """The sequences that follow those counted."""
        parts, whole = self._parts, self._whole
        drawn = sum(counts.values())
        waiting = sorted(
            (counts[name] * whole // parts[name], name, counts[name]) for name in parts
        )
        ready: list[tuple[int, str, int]] = []
        while True:
            while waiting and waiting[0][0] <= drawn:
                _, name, count = heapq.heappop(waiting)
                heapq.heappush(ready, (ceil_div((count + 1) * whole, parts[name]), name, count))
            _, name, count = heapq.heappop(ready)
            yield name, count
            heapq.heappush(waiting, ((count + 1) * whole // parts[name], name, count + 1))
            drawn += 1


class Mixture:
    """Stages of weights. In a new stage, each source carries on where it was."""

    def __init__(self, weights_by_stage: Mapping[int, Mapping[str, float]], timeline: Timeline):
        self._stages = {start: Quota(weights) for start, weights in weights_by_stage.items()}
        self.timeline = timeline
        self._starts = list(self._stages)
        self._used_before = {self._starts[0]: Counter[str]()}
        for start, end in pairwise(self._starts):
            counts = self._stages[start].counts(self._sequences_in(start, end))
            self._used_before[end] = self._used_before[start] + counts
        self._lock = threading.Lock()
        self._recent: deque[list[Draw]] = deque(maxlen=_NEARBY_STEPS)
        self._next_step, self._upcoming = 1, self.steps_from(1)

    def draws(self, step: int) -> list[Draw]:
        """Those of any step, from any thread. One near the last asked for takes no replay."""
        with self._lock:
            if not -len(self._recent) <= step - self._next_step < _NEARBY_STEPS:
                self._next_step, self._upcoming = step, self.steps_from(step)
                self._recent.clear()
            while self._next_step <= step:
                self._recent.append(next(self._upcoming))
                self._next_step += 1
            return self._recent[step - self._next_step]

    def sequences_used(self, steps: int) -> Counter[str]:
        """How many sequences each source has given after `steps` steps."""
        start = self._starts[bisect_right(self._starts, steps + 1) - 1]
        counts = self._stages[start].counts(self._sequences_in(start, steps + 1))
        return self._used_before[start] + counts

    def tokens_used(self, steps: int) -> Counter[str]:
        used: Counter[str] = Counter()
        for (start, _, seq_len), count in self.timeline.spans(steps):
            sequences = self.sequences_used(start + count - 1) - self.sequences_used(start - 1)
            used.update({name: sequences[name] * seq_len for name in sequences})
        return used

    def steps_from(self, first: int) -> Iterator[list[Draw]]:
        """The sequences of each step from `first` on."""
        ends = [*list(self._stages)[1:], math.inf]
        for (start, quota), end in zip(self._stages.items(), ends, strict=True):
            if (step := max(first, start)) >= end:
                continue
            before = self._used_before[start]
            draws = quota.draws(quota.counts(self._sequences_in(start, step)))
            while step < end:
                sequences = islice(draws, self.timeline.at(step).batch_size)
                yield [(name, before[name] + n) for name, n in sequences]
                step += 1

    def _sequences_in(self, first: int, end: int) -> int:
        return max(0, self.timeline.sequences(end - 1) - self.timeline.sequences(first - 1))
