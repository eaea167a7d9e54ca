"""A long run's memory, and whether the same run survives many random kills bit for bit.

    python benchmarks/soak.py [--kills 50] [--steps 20000]

Most kills land while the run is training or saving; one in five lands anywhere in its start-up.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import machine
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import toy


def last_step(run: Path) -> int:
    path = run / "metrics.jsonl"
    return 10 * path.read_bytes().count(b"\n") if path.exists() else 0


def unbroken(arguments: list, run: Path, steps: int) -> dict[int, float]:
    """The resident MiB at each tenth of the run."""
    process, resident = toy.start(*arguments, f"run_dir={run}", quiet=True), {}
    for step in [*range(steps // 10, steps, steps // 10), steps - steps // 100]:
        while last_step(run) < step and process.poll() is None:
            time.sleep(0.05)
        resident[step] = psutil.Process(process.pid).memory_info().rss / 2**20
    assert process.wait() == 0
    return resident


def killed(arguments: list, run: Path, kills: int) -> int:
    """Returns how many of the kills left a checkpoint half saved or half pruned."""
    rng, untidy, start_up = random.Random(0), 0, 5.0
    for _ in range(kills):
        before, started = last_step(run), time.monotonic()
        process = toy.start(*arguments, f"run_dir={run}", quiet=True)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, start_up))
        else:
            while last_step(run) <= before and process.poll() is None:
                time.sleep(0.01)
            start_up = time.monotonic() - started
            time.sleep(rng.uniform(0, 0.8))
        assert process.poll() is None, "the run ended before the kills did: raise --steps"
        process.kill()
        process.wait()
        untidy += any(run.glob("checkpoints/*-tmp*"))
    assert toy.start(*arguments, f"run_dir={run}", quiet=True).wait() == 0
    return untidy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    print(machine.describe("jax", "orbax-checkpoint"))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        arguments = ["train", toy.write_config(work), f"train.steps={options.steps}"]
        arguments += ["log.every=10", "checkpoint.every=100", "eval.every=500", "model.dropout=0.1"]
        for step, mebibytes in unbroken(arguments, work / "unbroken", options.steps).items():
            print(f"step {step:>7,}: {mebibytes:.0f} MiB resident", flush=True)
        untidy = killed(arguments, work / "killed", options.kills)
        toy.assert_identical(work / "killed", work / "unbroken")
    print(f"{options.kills} kills, {untidy} inside a save or a prune: the same metrics and bits.")


if __name__ == "__main__":
    main()
