"""The weights that `jaxpt fit` proposes, against the best that were tried and against equal ones.

    python benchmarks/learning/mixture.py runs/mix 'data.sources={a: A, b: B, c: C}' 'eval.sets={…}'

The three are trained with new seeds, since the best of many runs is also the luckiest.
"""

import sys
from pathlib import Path
from statistics import fmean, stdev

from sweeps import kept

SETTINGS = [
    "tokenizer.vocab_size=2048",
    "data.seq_len=64",
    "model={layers: 2, width: 48, heads: 1}",
    "train={tokens: 500k, batch_size: 16}",
    "eval={every: 100000, max_tokens: 32768, holdout: 0}",
    "checkpoint={every: 100000, keep: 1}",
    "log.every=500",
    "compute.remat=none",
]

if __name__ == "__main__":
    folder, texts = Path(sys.argv[1]), sys.argv[2:]

    def sweep(name: str, *flags: str) -> list[dict]:
        keys = [*SETTINGS, *texts, f"run_dir={folder / name}"]
        return kept(folder / f"{name}.json", "sweep", "speedrun", *keys, *flags)["runs"]

    sweep("tried", "--mixtures=12")
    found = kept(folder / "fit.json", "fit", folder / "tried")
    for name in ("proposed", "best tried", "equal"):
        own = found["trade_off"][name]
        weights = [f"data.sources.{key}.weight={w:.3g}" for key, w in own["weights"].items()]
        runs = sweep(name.replace(" ", "-"), *weights, "--over=seed=1,2,3")
        losses = [fmean(each["loss"] for each in run["eval_sets"].values()) for run in runs]
        print(name, *weights, f"predicted {own['predicted_loss']:.4f}", own["interval"])
        print(f"  {fmean(losses):.4f} ± {stdev(losses):.4f}", losses, flush=True)
