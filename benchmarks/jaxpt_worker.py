"""The jaxpt side of speed.py, a process for each measurement. Prints one JSON object."""

import json
import logging
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import jax
from turns import end_turn, since_start

import jaxpt
from jaxpt.data.pipeline import train_batches
from jaxpt.devices import chips
from jaxpt.devices.machine import Machine
from jaxpt.job.plan import plan
from jaxpt.job.wiring import step_function
from jaxpt.system.console import log


def loop(config, task: dict) -> dict:
    """The real training loop. The clock is read as each line is logged."""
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


def bare(config, task: dict) -> dict:
    """The same step, on batches that wait on the device, with no logging or saving."""
    chips.prepare_runtime()
    planned = plan(config, Machine.at_hand())
    step, found, chip = planned.fit.step, planned.summary, planned.machine.chip
    batches = list(
        train_batches(planned.inputs.batches, range(1, 9), step.mesh, count_segments=True)
    )
    state, endless, seconds = step.start(0), cycle(batches), []

    advance = step_function(config, step)

    def run(steps: int) -> None:
        nonlocal state
        for loaded in islice(endless, steps):
            state, _ = advance(state, loaded)
        jax.block_until_ready(state)

    run(len(batches) if step.compute.kernel.ladder else 2)  # Every variant is compiled.
    for _ in range(task["windows"]):
        end_turn()
        run(task["lead"])
        start = time.perf_counter()
        run(task["window"])
        seconds.append((time.perf_counter() - start) / task["window"])
    end_turn()
    flops = found["flops"] / config.train.steps
    return {
        "seconds": seconds,
        "device": f"{found['devices']} × {jax.devices()[0].device_kind}, {found['attention']}",
        "seconds_at_peak": chip.flops and flops / chip.flops / found["devices"],
        "kernels": slowest_kernels(lambda: run(1)) if task["kernels"] else [],
    }


def slowest_kernels(one_step) -> list:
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
    found = {"loop": loop, "bare": bare}[task["measure"]](config, task)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident)
    print(json.dumps(found | {"peak_bytes": peak, "platform": jax.default_backend()}))


if __name__ == "__main__":
    main()
