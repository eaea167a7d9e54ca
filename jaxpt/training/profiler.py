"""A profiler trace of some of a run's steps."""

from collections.abc import Iterable, Iterator
from itertools import islice

import jax

from jaxpt.data.pipeline import StepBatch
from jaxpt.system.console import log


def profiled(
    batches: Iterable[StepBatch], first: int, last: int, folder: str
) -> Iterator[StepBatch]:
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
