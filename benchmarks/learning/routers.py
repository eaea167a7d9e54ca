"""The sigmoid router with its balancing bias against the balance loss, in a smaller `tiny-moe`.

python benchmarks/learning/routers.py latin.jsonl runs/routers
"""

import sys
from statistics import mean, stdev

from sweeps import shape, sweep

import jaxpt

SMALL = [*shape(2, 64), "model.experts.mlp_width=96", "mesh.data=1", "log.every=10"]
SIGMOID = ["model.experts={router: sigmoid, balance: 0, z_loss: 0}"]
ROUTERS = {
    "softmax": ["model.experts={router: softmax, bias_rate: null, balance: 0.2, z_loss: 1e-3}"],
    "sigmoid-0.001": [*SIGMOID, "model.experts.bias_rate=0.001"],
    "sigmoid-0.01": [*SIGMOID, "model.experts.bias_rate=0.01"],
    "sigmoid-auto": SIGMOID,
}


def busiest(run: dict, first: int, last: int) -> float:
    lines = jaxpt.metrics(run["run_dir"])
    return mean(line["expert_load_max"] for line in lines if first <= line["step"] <= last)


if __name__ == "__main__":
    corpus, folder, *only = sys.argv[1:]
    for name in only or ROUTERS:
        runs = sweep("tiny-moe", corpus, f"{folder}/{name}", SMALL + ROUTERS[name], "seed=0,1,2")
        losses = [run["eval_loss"] for run in runs]
        early, late = (
            mean(busiest(run, *steps) for run in runs) for steps in [(1, 100), (261, 360)]
        )
        print(f"{name}: {mean(losses):.3f} ± {stdev(losses):.3f}; ", end="")
        print(f"the busiest expert has {early:.2f} shares at first, {late:.2f} at last", flush=True)
