"""A planned run against the clock, and against its neighbours.

    python benchmarks/learning/plan.py train.jsonl valid.jsonl runs/plan 15

The last argument is the budget in minutes. The neighbours have about half and twice the parameters,
and half and twice the vocabulary. All five are timed in turns, and each neighbour gets as many
steps as take the time of the plan's. Each result is kept as it comes, and the first one stands.
"""

import json
import math
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import harmonic_mean, median

from sweeps import command, kept

import jaxpt
from jaxpt.__main__ import HUGE_PAGES
from jaxpt.devices.machine import Machine
from jaxpt.fit.search import find_fit
from jaxpt.job.bench import Loop, open_bench
from jaxpt.sizing.design import Design, ModelShape

TURNS = 7


def resized(own: ModelShape, times: float) -> ModelShape:
    shapes = [ModelShape(width, own.vocab_size) for width in range(32, 2 * own.width + 1, 8)]
    return min(shapes, key=lambda each: abs(math.log(each.parameters / own.parameters / times)))


def keys_of(shape: ModelShape) -> list[str]:
    model = [f"model.{key}={value}" for key, value in shape.keys.items()]
    return [*model, f"tokenizer.vocab_size={shape.vocab_size}"]


def seconds_per_step(file: Path, shapes: dict[str, ModelShape]) -> dict[str, float]:
    machine, loops = Machine.at_hand(), {}
    with ExitStack() as benches:
        for name, shape in shapes.items():
            config = jaxpt.load_config(file, keys_of(shape))
            bench = benches.enter_context(open_bench(config, machine, None, 900, 0))
            loops[name] = Loop(bench.config, machine, find_fit(bench.work, machine), bench.batches)
            loops[name].run(2)
        turns = [{n: loop.seconds_per_step(1) for n, loop in loops.items()} for _ in range(TURNS)]
    return {name: median(turn[name] for turn in turns) for name in shapes}


def neighbours(file: Path) -> dict[str, list[str]]:
    config = jaxpt.load_config(file)
    own = ModelShape(config.model.width, config.tokenizer.vocab_size)
    shapes = {
        "twice-size": resized(own, 2),
        "half-size": resized(own, 0.5),
        "twice-vocabulary": ModelShape(own.width, 2 * own.vocab_size),
        "half-vocabulary": ModelShape(own.width, own.vocab_size // 2),
    }
    seconds, found = seconds_per_step(file, {"planned": own, **shapes}), {}
    for name, shape in shapes.items():
        steps = round(config.train.steps * seconds["planned"] / seconds[name])
        rates = Design(own, config.train.batch_size, steps).rates
        found[name] = [*keys_of(shape), f"train.steps={steps}", f"eval.every={steps}"]
        found[name] += [f"optimizer.{key}={value}" for key, value in rates.items()]
    return found


def trained(file: Path, name: str, keys: list[str], valid: str) -> None:
    if not (result := file.with_name(f"{name}.json")).exists():
        run, started = file.with_name(name), time.perf_counter()
        command("train", file, f"run_dir={run}", *keys)
        seconds = time.perf_counter() - started
        lines = [line for line in jaxpt.metrics(run) if "tokens_per_second" in line]
        rate = harmonic_mean(line["tokens_per_second"] for line in lines[1:])
        found = {
            "bits_per_byte": json.loads(command("eval", run, valid, "--json"))["bits_per_byte"],
            "seconds": round(seconds),
            "seconds_in_steps": round(lines[-1]["tokens"] / rate),
            "tokens": lines[-1]["tokens"],
            "keys": keys,
        }
        result.write_text(json.dumps(found))
    print(name, result.read_text(), flush=True)


if __name__ == "__main__":
    if "GLIBC_TUNABLES" not in os.environ:  # As `jaxpt train` has them.
        os.execve(sys.executable, sys.orig_argv, os.environ | HUGE_PAGES)
    corpus, valid, folder, minutes = sys.argv[1:]
    file = Path(folder, "run.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    hours = f"--hours={float(minutes) / 60}"
    plan = kept(file.with_name("plan.json"), "plan", corpus, hours, f"--out={file}")
    print(plan["config"]["tokenizer"], plan["config"]["model"], plan["parameters"], flush=True)
    trained(file, "planned", [], valid)
    if not (timed := file.with_name("neighbours.json")).exists():
        timed.write_text(json.dumps(neighbours(file)))
    for name, keys in json.loads(timed.read_text()).items():
        trained(file, name, keys, valid)
