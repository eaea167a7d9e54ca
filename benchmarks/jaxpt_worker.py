"""The jaxpt side of speed.py, a process for each measurement. Prints one JSON object."""

import json
import logging
import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
from turns import end_turn, since_start

import jaxpt
from jaxpt.config.run import Config
from jaxpt.devices.machine import Machine
from jaxpt.fit.search import find_fit
from jaxpt.job.bench import Loop, open_bench, peak_bytes
from jaxpt.system.console import log


def train(config: Config, task: dict) -> dict:
    """A whole run, with its folder and checkpoint. The clock is read as each line is logged."""
    times, lines_a_turn = [], 1 + task["window"] // task["lead"]

    def clock(line: logging.LogRecord) -> bool:
        if "tokens/s" in line.getMessage():
            times.append(since_start())
            if len(times) % lines_a_turn == 0:
                end_turn()
        return True

    log.addFilter(clock)
    jaxpt.train(config)
    windows = zip(times[::lines_a_turn], times[lines_a_turn - 1 :: lines_a_turn], strict=False)
    seconds = [(end - start) / task["window"] for start, end in windows]
    return {"seconds": seconds[1:], "first_step": times[0]}


def bench(config: Config, task: dict) -> dict:
    """The loop of `jaxpt bench`, a window at a time."""
    machine, seconds = Machine.at_hand(), []
    with open_bench(config, machine, None, task["document_length"], seconds=0) as opened:
        fit = find_fit(opened.work, machine)
        loop = Loop(opened.config, machine, fit, opened.batches)
        loop.run(1)
        first_step = since_start()
        for _ in range(task["windows"]):
            end_turn()
            loop.run(task["lead"])
            seconds.append(loop.run(task["window"]) / task["window"])
        end_turn()
        kernels = slowest_kernels(lambda: loop.run(1)) if task["kernels"] else []
    flops = opened.work.flops_per_token * config.train.batch_size * config.data.seq_len
    layout, kind = fit.layout, jax.devices()[0].device_kind
    return {
        "seconds": seconds,
        "first_step": first_step,
        "device": f"{math.prod(layout.mesh)} × {kind}, {layout.compute.kernel.name} attention, "
        f"{layout.micro_batches} × {layout.micro_batch_size} rows, remat {layout.compute.remat}",
        "seconds_at_peak": machine.chip.flops and flops / machine.chip.flops / machine.count,
        "kernels": kernels,
    }


def slowest_kernels(one_step: Callable[[], object]) -> list:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            one_step()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    milliseconds, calls = Counter(), Counter()
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        if "hlo_op" in dict(event.stats) and not event.name.startswith(("while", "call")):
            name = re.sub(r"[_.]\d+(\.clone)?$", "", event.name)[:70]
            milliseconds[name] += event.duration_ns / 1e6
            calls[name] += 1
    return [(name, calls[name], spent) for name, spent in milliseconds.most_common(15)]


def main() -> None:
    task = json.loads(sys.argv[1])
    config = jaxpt.load_config(task["recipe"], task["overrides"])
    found = {"train": train, "bench": bench}[task["measure"]](config, task)
    print(json.dumps(found | {"peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
