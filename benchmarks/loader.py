"""How fast batches are made on one core, and how soon at step 1,000,000 of a trillion tokens.

    python benchmarks/loader.py

The corpus is five sources of 1,000 prepared shards each. Every shard is a hard link to one real
shard of 200M tokens, so the reads are real and checksummed, but come from the page cache.
"""

import os
import resource
import shutil
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import jax
import machine
import synthetic

import jaxpt
from jaxpt.data.pipeline import train_batches
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.job.inputs import open_inputs
from jaxpt.system.files import locate, write_json

WEIGHTS = {"a": 0.7, "b": 0.15, "c": 0.08, "d": 0.06, "e": 0.01}
SHARDS, ROWS, SEQ_LEN = 1000, 512, 2048


def write_sources(work: Path) -> None:
    manifest = synthetic.write_corpus(work, SHARDS, tokens=200_000_000)
    entries = manifest["shards"]
    for source in WEIGHTS:
        shutil.copytree(work / "tokenizer", work / source / "tokenizer")
        write_json(locate(work / source / "manifest.json"), manifest)
        for each in entries:
            for suffix in ("bin", "idx", "sum", "src"):
                os.link(work / f"shard.{suffix}", work / source / f"{each['name']}.{suffix}")


def measure(work: Path) -> None:
    sources = {name: {"path": str(work / name), "weight": w} for name, w in WEIGHTS.items()}
    keys = [f"data.sources={sources}", f"tokenizer.path={work}/tokenizer", "train.steps=2000000"]
    config = jaxpt.load_config("smollm-135m", [*keys, "data.mask_documents=true"])
    mesh = make_mesh(MeshShape(), jax.devices()[:1])

    started = time.perf_counter()
    batches = open_inputs(config).batches
    loader = iter(train_batches(batches, range(1_000_000, 2_000_001), mesh))
    next(loader)
    start_up = time.perf_counter() - started

    list(islice(loader, 8))  # Use up what was read ahead.
    rates = []
    for _ in range(7):
        started = time.perf_counter()
        jax.block_until_ready(list(islice(loader, 20)))
        rates.append(20 * ROWS * SEQ_LEN / (time.perf_counter() - started))
    tokens = sum(rows.store.tokens for rows in batches.sources.values())
    print("| Tokens | Shards | Batch | To the batch of step 1,000,000, s | Million tokens/s |")
    print("|---|---|---|---|---|")
    print(
        f"| {tokens:,} | {SHARDS * len(WEIGHTS):,} | {ROWS} × {SEQ_LEN:,} | {start_up:.2f} "
        f"| {median(rates) / 1e6:.1f} |"
    )


def main() -> None:
    print(f"{machine.describe('jax', 'grain', 'numpy')}; held to one core and 1,024 open files\n")
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with tempfile.TemporaryDirectory() as work:
        write_sources(Path(work))
        measure(Path(work))


if __name__ == "__main__":
    main()
