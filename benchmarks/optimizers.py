"""Muon against AdamW: the time to a fixed held-out loss on real text, with the rate swept.

    python benchmarks/optimizers.py TEXT [KEY=VALUE ...] [--target 2.45]

Each run is the `tiny` recipe with its whole schedule. Time is the steps taken to reach the target,
interpolated between evaluations, at the optimizer's median step time.
"""

import argparse
import logging
import tempfile
from itertools import pairwise
from statistics import median

import machine

import jaxpt
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log


def steps_to(target: float, lines: list[dict]) -> float | None:
    scores = [(e["step"], e["eval_bits_per_byte"]) for e in lines if "eval_bits_per_byte" in e]
    for (before, high), (after, low) in pairwise(scores):
        if low <= target < high:
            return before + (after - before) * (high - target) / (high - low)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--target", type=float, default=2.45, help="held-out bits per byte")
    parser.add_argument("--adamw", type=float, nargs="*", default=[1e-3, 3e-3, 1e-2, 3e-2])
    parser.add_argument("--muon", type=float, nargs="*", default=[3e-3, 1e-2, 3e-2])
    parser.add_argument("--keep", metavar="DIR", help="keep the runs here, for `jaxpt report`")
    arguments = parser.parse_args()
    log.setLevel(logging.WARNING)
    print(f"{machine.describe('jax', 'optax')}\n")
    to_target = f"Steps to {arguments.target} | Seconds"
    print(f"| Optimizer | Rate | Final bits per byte | ms a step | {to_target} |")
    print("|---|---|---|---|---|---|")
    for name in ("adamw", "muon"):
        for rate in getattr(arguments, name):
            with tempfile.TemporaryDirectory() as scratch:
                work = f"{arguments.keep or scratch}/{name}-{rate:g}"
                keys = [f"run_dir={work}", f"data.sources={arguments.text}", "eval.every=20"]
                keys += [f"optimizer.name={name}", f"optimizer.lr={rate}", "eval.prompts=[]"]
                last = jaxpt.train(jaxpt.load_config("tiny", keys + arguments.overrides))
                lines = list(RunDir.open(work).metrics())
            rates = [line["tokens_per_second"] for line in lines if "loss" in line]
            seconds = last["tokens"] / last["step"] / median(rates)
            steps = steps_to(arguments.target, lines)
            reached = f"{steps:.0f} | {steps * seconds:.0f}" if steps else "not reached | "
            final = last["eval_bits_per_byte"]
            print(
                f"| {name} | {rate:g} | {final:.3f} | {seconds * 1e3:.0f} | {reached} |", flush=True
            )


if __name__ == "__main__":
    main()
