"""A run small enough to train in a test, and ways to look at what it left."""

import json
import random
import re
import subprocess
import time
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxpt
from jaxpt.devices.machine import Machine
from tests import commands

_LINE = "arma virum que cano troiae qui primus ab oris italiam fato profugus venit litora"
WORDS = _LINE.split()

CONFIG = """\
run_dir: {folder}/run
tokenizer: {{vocab_size: 300}}
data:
  seq_len: 32
  sources: {folder}/corpus.jsonl
model: {{layers: 2, width: 32, heads: 4, kv_heads: 2, mlp_width: 64}}
train: {{steps: 12, batch_size: 8}}
optimizer: {{lr: 1e-2}}
schedule: {{warmup_steps: 2}}
checkpoint: {{every: 4}}
eval: {{every: 6, holdout: 0.1}}
log: {{every: 1}}
"""


def documents(count=40, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 40))) + "." for _ in range(count)]


def write_corpus(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_config(folder):
    folder.mkdir(exist_ok=True)
    write_corpus(folder / "corpus.jsonl", documents())
    (folder / "run.yaml").write_text(CONFIG.format(folder=folder))
    return folder / "run.yaml"


def on_devices(count):
    """This process has eight."""
    machine = Machine(Machine.at_hand().chip, count, devices=jax.devices()[:count])
    return mock.patch.object(Machine, "at_hand", return_value=machine)


def train(config, *overrides, devices=1, **options):
    """In this process, on its first device unless told to take more."""
    with on_devices(devices):
        return jaxpt.train(jaxpt.load_config(config, overrides), **options)


def force_rate(run, rate):
    """As if the run had always had this rate, which no resume could give it."""
    for path in (run / "config.yaml", run / "run.json"):
        path.write_text(re.sub(r'(\blr"?: ?)0\.01\b', rf"\g<1>{rate}", path.read_text()))


def metrics(run):
    """The lines of metrics.jsonl, without the timings."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    timings = ("tokens_per_second", "mfu", "time")
    return [{key: line[key] for key in line if key not in timings} for line in lines]


def losses(run):
    return [line["loss"] for line in metrics(run)]


def steps_in(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir() if path.name.isdigit())


def arrays(run, step):
    """Everything in a checkpoint, read by Orbax alone."""
    path, reader = run.absolute() / "checkpoints" / str(step), ocp.PyTreeCheckpointer()
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    how = jax.tree.map(lambda _: as_numpy, reader.metadata(path).item_metadata.tree)
    leaves = jax.tree.leaves_with_path(reader.restore(path, restore_args=how))
    return {"/".join(part.key for part in key): value for key, value in leaves}


def assert_identical(run, other):
    assert metrics(run) == metrics(other)
    ours, theirs = (arrays(each, steps_in(other)[-1]) for each in (run, other))
    assert {name: array.tobytes() for name, array in ours.items()} == {
        name: array.tobytes() for name, array in theirs.items()
    }


def start(*arguments, env=None, quiet=False):
    output = subprocess.DEVNULL if quiet else subprocess.PIPE
    env = env or commands.environment()
    return subprocess.Popen(
        commands.command(*arguments), stdout=output, stderr=output, text=True, env=env
    )


def wait_until(condition, *processes):
    deadline = time.monotonic() + 240
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def has_logged(run, step):
    path = run / "metrics.jsonl"
    return lambda: path.exists() and path.read_bytes().count(b"\n") >= step
