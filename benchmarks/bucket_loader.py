"""How fast a host reads a trillion tokens in 30,000 shards from a bucket, and with what requests.

    python benchmarks/bucket_loader.py

The real loader talks HTTP to `slow_bucket.py`, which takes 40 ms over each request. Both
run in a network namespace that has only loopback.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median
from unittest import mock

import jax
import machine
import slow_bucket
import synthetic

import jaxpt
from jaxpt.data import pipeline
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.job.inputs import open_inputs
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.launch.bucket import VARIABLES, offline

SHARDS, ROWS, HOSTS, DELAY = 30_000, 512, 64, 0.04
STEPS = range(1_000_000, 2_000_001)
KEYS = [
    "data.sources=gs://bucket/tokens",
    "tokenizer.path=gs://bucket/tokens/tokenizer",
    f"train.steps={STEPS[-1]}",
    "data.mask_documents=true",
]


def alone(requests) -> None:
    config = jaxpt.load_config("smollm-135m", KEYS)
    mesh, started = make_mesh(MeshShape(), jax.devices()[:1]), time.perf_counter()
    loader = iter(pipeline.train_batches(open_inputs(config).batches, STEPS, mesh))
    next(loader)
    print(f"One host: its first batch after {time.perf_counter() - started:.1f} s.")
    rates, before, cpu = [], requests.value, time.process_time()
    for _ in range(9):
        started = time.perf_counter()
        jax.block_until_ready(list(islice(loader, 20)))
        rates.append(20 * ROWS / (time.perf_counter() - started))
    rows = 9 * 20 * ROWS
    each, cpu = (requests.value - before) / rows, (time.process_time() - cpu) / rows
    spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
    print(f"It then reads {median(rates):,.0f} rows/s ({spread}).")
    print(f"A row takes {each:.2f} requests and {1e6 * cpu:.0f} µs of processor time.")


def one_of_many(requests) -> None:
    """Any host but the first. Its devices are made up, and the rest is real."""
    config, own = jaxpt.load_config("smollm-135m", KEYS), ROWS // HOSTS
    shared, before = open_inputs(config).shared(), requests.value
    with (
        mock.patch.object(pipeline, "own_sequences", return_value=list(range(own, 2 * own))),
        mock.patch.object(pipeline, "to_devices"),
    ):
        batches = open_inputs(config, shared=shared).batches
        list(pipeline.train_batches(batches, STEPS[:500], mock.Mock()))
    made = requests.value - before
    print(f"As 1 of {HOSTS} hosts: {made:,} requests from its start, for {500 * own:,} rows.")


def main() -> None:
    if "STORAGE_EMULATOR_HOST" not in os.environ:
        names = ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL")
        address = dict.fromkeys(names, f"http://127.0.0.1:{slow_bucket.PORT}")
        inside = [*offline(), "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        sys.exit(subprocess.call(inside, env=os.environ | VARIABLES | address))
    print(machine.describe("gcsfs", "tensorstore", "grain", "numpy"))
    with tempfile.TemporaryDirectory() as folder:
        work, fork = Path(folder), multiprocessing.get_context("fork")
        manifest = synthetic.write_corpus(work, SHARDS, tokens=1 << 25)
        load_tokenizer(str(work / "tokenizer")).save(locate(work / "saved"))
        requests, ready = fork.RawValue("q"), fork.Event()
        bucket = slow_bucket.SlowBucket(slow_bucket.objects_of(work, manifest), DELAY, requests)
    fork.Process(target=bucket.serve, args=(ready,), daemon=True).start()
    ready.wait()
    for measure in (alone, one_of_many):  # Each in a process of its own, with nothing in memory.
        (process := fork.Process(target=measure, args=(requests,))).start()
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main()
