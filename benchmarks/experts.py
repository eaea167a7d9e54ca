"""What more experts cost: the step of `tiny-moe` with each count, and of a dense model.

    python benchmarks/experts.py [KEY=VALUE ...] [--counts 4 16] [--variants KEY=VALUE ...]

The models take turns in one process, so that a machine whose speed drifts treats them alike.
"""

import argparse
import time
from contextlib import ExitStack
from statistics import median

import machine

import jaxpt
from jaxpt.devices.machine import Machine
from jaxpt.fit.search import find_fit
from jaxpt.job.bench import Loop, open_bench

STEPS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--counts", type=int, nargs="*", default=[4, 16])
    parser.add_argument("--variants", nargs="*", default=[], help="each is tried on the last count")
    parser.add_argument("--windows", type=int, default=8)
    arguments = parser.parse_args()
    models = {f"{count} experts": [f"model.experts.count={count}"] for count in arguments.counts}
    name, keys = [*models.items()][-1]
    models |= {f"{name}, {variant}": [*keys, variant] for variant in arguments.variants}
    here, loops = Machine.at_hand(), {}
    with ExitStack() as stack:
        for name, keys in (models | {"dense": ["model.experts=null"]}).items():
            config = jaxpt.load_config("tiny-moe", [*arguments.overrides, *keys])
            bench = stack.enter_context(open_bench(config, here, None, 900, 0))
            loops[name] = Loop(bench.config, here, find_fit(bench.work, here), bench.batches)
            loops[name].run(2)
        times = {name: [] for name in loops}
        for _ in range(arguments.windows):
            for name, loop in loops.items():
                started = time.process_time()
                times[name].append((loop.run(STEPS), time.process_time() - started))
    print(f"{machine.describe('jax')}\n\n| Model | ms a step | ms of CPU time | Of dense's speed |")
    print("|---|---|---|---|")
    dense = median(wall for wall, _ in times["dense"]) * 1e3 / STEPS
    for name, windows in times.items():
        wall, cpu = (1e3 * median(each) / STEPS for each in zip(*windows, strict=True))
        print(f"| {name} | {wall:.0f} | {cpu:.0f} | {dense / wall:.2f} |")


if __name__ == "__main__":
    main()
