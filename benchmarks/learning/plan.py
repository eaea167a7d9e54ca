"""A planned run against the clock, and against its neighbours.

    python benchmarks/learning/plan.py latin.jsonl runs/latin 15

The last argument is the budget in minutes. The neighbours have half and twice the rate, and about
half and twice the parameters. Each of those two is timed as the plan's model was, and gets as many
steps as fit in the plan's time.
"""

import json
import math
import sys
import time
from pathlib import Path

from sweeps import command

import jaxpt
from jaxpt.sizing.design import Design, ModelShape


def resized(config, times: float) -> dict[str, int]:
    """The model of so many times the parameters, with heads of about the same size."""

    def error(shape: ModelShape) -> float:
        return abs(math.log(shape.parameters / own.parameters / times))

    own = ModelShape(config.model.width, config.tokenizer.vocab_size)
    shapes = [ModelShape(width, own.vocab_size) for width in range(32, 2 * own.width, 8)]
    return min(shapes, key=error).keys


def speed(file: Path, keys: list[str]) -> float:
    found = command("bench", file, *keys, "--seconds=10", "--json")
    return json.loads(found)["tokens_per_second"]


def neighbour(file: Path, config, times: float, planned_speed: float) -> list[str]:
    keys = [f"model.{key}={value}" for key, value in resized(config, times).items()]
    steps = round(config.train.steps * speed(file, keys) / planned_speed)
    shape = ModelShape(config.model.width, config.tokenizer.vocab_size)
    rates = Design(shape, config.train.batch_size, steps).rates
    return [*keys, f"train.steps={steps}", *(f"optimizer.{k}={v}" for k, v in rates.items())]


def trained(file: Path, name: str, keys) -> None:
    """Each result is kept as it comes. `keys` is called only if there is none yet."""
    if not (result := file.with_name(f"{name}.json")).exists():
        given, started = keys(), time.perf_counter()
        command("train", file, f"run_dir={(run := file.with_name(name))}", *given)
        bits = jaxpt.metrics(run)[-1]["eval_bits_per_byte"]
        seconds = round(time.perf_counter() - started)
        result.write_text(json.dumps({"keys": given, "seconds": seconds, "bits_per_byte": bits}))
    print(name, result.read_text(), flush=True)


if __name__ == "__main__":
    corpus, folder, minutes, *only = sys.argv[1:]
    if not (file := Path(folder, f"plan-{minutes}", "run.yaml")).exists():
        print(command("plan", corpus, f"--hours={float(minutes) / 60}", f"--out={file}"))
    config = jaxpt.load_config(file)
    runs = {
        "planned": list,
        "half-rate": lambda: [f"optimizer.lr={config.optimizer.lr / 2}"],
        "twice-rate": lambda: [f"optimizer.lr={config.optimizer.lr * 2}"],
        "half-size": lambda: neighbour(file, config, 0.5, speed(file, [])),
        "twice-size": lambda: neighbour(file, config, 2, speed(file, [])),
    }
    for name in only or runs:
        trained(file, name, runs[name])
