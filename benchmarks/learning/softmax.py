"""`speedrun-32k` with its sampled softmax and without: the held-out loss, and the CPU seconds.

    python benchmarks/learning/softmax.py latin.jsonl runs/softmax full

Each side starts in a new process, with the text tokenized and nothing compiled, and the seconds are
of its first seed. Those of the steps leave out the first logged line's, which compile, and the last
step, which saves and evaluates. `small` is a longer run of a smaller model, for three seeds.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from sweeps import shape

import jaxpt

SETTINGS = ["eval={max_tokens: 16384, holdout: 0.02}", "checkpoint.every_minutes=null"]
SMALL = [*shape(2, 32), "tokenizer.vocab_size=4096", "data.seq_len=64", "train.batch_size=4"]
NO_STOPS = ["log.every=10", "eval.every=9999", "checkpoint.every=9999"]
# The keys, the seeds, and the steps of each side. The last rates are the exact softmax's best.
SIZES = {
    "small": (
        [*SMALL, "train.sampled_softmax.size=256", "schedule.min_lr=0.0036", *NO_STOPS],
        [0, 1, 2],
        {"exact": 1201, "sampled": 1381},
    ),
    "full": (["schedule.min_lr=0.0072", "log.every=1"], [0], {"exact": 137, "sampled": 137}),
}
SIDES = {"exact": ["train.sampled_softmax=null"], "sampled": []}


def trained(folder: Path, keys: list[str], seeds: list[int]) -> dict:
    def one(seed: int) -> tuple[float, float]:
        clock = []
        config = jaxpt.load_config(
            "speedrun-32k", [*keys, f"run_dir={folder}/{seed}", f"seed={seed}"]
        )
        last = jaxpt.train(config, callbacks=[lambda *_: clock.append(time.process_time())])
        return round(last["eval_loss"], 4), round(clock[-2] - clock[0], 1)

    loss, steps = one(seeds[0])
    seconds = {"steps": steps, "whole": round(time.process_time(), 1)}
    return {"losses": [loss, *(one(seed)[0] for seed in seeds[1:])], "cpu_seconds": seconds}


if __name__ == "__main__":
    corpus, folder, size = sys.argv[1:]
    own, seeds, steps = SIZES[size]
    keys = [*SETTINGS, f"data.sources={corpus}", *own]
    next(jaxpt.batches(jaxpt.load_config("speedrun-32k", keys)))
    for side, changes in SIDES.items():
        if not (result := Path(folder, f"{side}-{size}.json")).exists():
            all_keys = [*keys, *changes, f"train.steps={steps[side]}"]
            child = ProcessPoolExecutor(1, get_context("spawn"))
            with tempfile.TemporaryDirectory() as empty, child:
                os.environ["JAX_COMPILATION_CACHE_DIR"] = empty
                found = child.submit(trained, result.with_suffix(""), all_keys, seeds)
                result.write_text(json.dumps(found.result()))
        print(side, result.read_text(), flush=True)
