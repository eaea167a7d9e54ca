"""How fast a machine trains: timed on it, or assumed from its data sheet."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax

from jaxpt.config.run import Config
from jaxpt.devices.machine import Machine
from jaxpt.devices.runtime import usable_cores
from jaxpt.errors import UserError
from jaxpt.fit.search import does_not_fit, find_fit
from jaxpt.job.bench import Loop, open_bench
from jaxpt.job.summary import ASSUMED_MFU

_FLOPS_OF_A_CORE = 30e9  # Only to choose the first model to time.
_DOCUMENT_LENGTH = 900
# A run also compiles its evaluation, and saves its last step.
_START_OVER_COMPILE, _IMPORTS_AND_SAVING_SECONDS = 1.3, 5


class Speed(NamedTuple):
    flops: float
    """A second, counting those of the model alone."""
    overhead: float = 0.0
    """The seconds that a run spends before its first step and after its last."""
    mfu: float | None = None
    """If the speed is assumed."""


def assumed_speed(machine: Machine, mfu: float | None) -> Speed:
    if not machine.chip.flops:
        raise UserError(
            f"The peak speed of a {machine.chip.name} is not known. Run jaxpt plan on that "
            "machine, without --target and --mfu, and it is timed."
        )
    mfu = mfu or ASSUMED_MFU
    return Speed(mfu * machine.chip.flops * machine.count, mfu=mfu)


def guessed_speed(machine: Machine) -> Speed:
    if machine.chip.platform != "cpu":
        return Speed(ASSUMED_MFU * (machine.chip.flops or 100e12) * machine.count)
    return Speed(_FLOPS_OF_A_CORE * usable_cores())


def timed_speed(config: Config, vocab_size: int, machine: Machine, seconds: float) -> Speed:
    """Of the real training loop, on made-up documents."""
    with open_bench(config, machine, vocab_size, _DOCUMENT_LENGTH, seconds) as bench:
        started = time.perf_counter()
        with _nothing_cached():
            if not (fit := find_fit(bench.work, machine)).fits:
                raise does_not_fit(bench.work, machine, fit)
            (loop := Loop(bench.config, machine, fit, bench.batches)).run(2)
        compiling = time.perf_counter() - started
        flops = bench.work.flops_per_token * config.train.batch_size * config.data.seq_len
        overhead = _START_OVER_COMPILE * compiling + _IMPORTS_AND_SAVING_SECONDS
        return Speed(flops / loop.seconds_per_step(seconds), overhead)


@contextmanager
def _nothing_cached() -> Iterator[None]:
    """So that the run has as much to compile as was timed here."""
    key = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[key]
    jax.config.update(key, float("inf"))
    try:
        yield
    finally:
        jax.config.update(key, usual)
