"""A profiler trace of some of a run's steps."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice

import jax

from jaxpt.data.pipeline import StepBatch
from jaxpt.system.console import log, optional


def profiled(
    batches: Iterable[StepBatch], first: int, last: int, folder: str
) -> Iterator[StepBatch]:
    """The same batches, with a trace of the steps that take those from `first` to `last`."""
    remaining = iter(batches)
    for loaded in remaining:
        if not first <= loaded.step <= last:
            yield loaded
            continue
        tracing = ExitStack()
        with optional("The profiler"):
            jax.block_until_ready(jax.live_arrays())
            jax.profiler.start_trace(folder)
            tracing.callback(_stop, loaded.step, last, folder)
        with tracing:
            yield loaded
            yield from islice(remaining, last - loaded.step)


def _stop(first: int, last: int, folder: str) -> None:
    with optional("The profiler"):
        try:
            jax.block_until_ready(jax.live_arrays())
        finally:
            jax.profiler.stop_trace()
        log.info("Wrote a profile of steps %d to %d to %s.", first, last, folder)
