"""`jaxpt eval --task` against lm-eval's Hugging Face backend: the scores, and the time.

    python benchmarks/tasks.py arc_easy.jsonl piqa.jsonl --lm-eval .peers/torch/bin/python

Each file has lines of {query, choices, gold}. Both sides work in float32 on the CPU, and every time
is that of a whole command, with nothing compiled beforehand. lm-eval is spared the index of its
own tasks, which its command would build. The exit status is 1 if a score is over one item apart.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

METRICS = ("acc", "acc_norm")
LM_EVAL = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

model, limit, batch_size, *tasks = sys.argv[1:]
lm = HFLM(model, device="cpu", dtype="float32", batch_size=int(batch_size))
manager = TaskManager(include_defaults=False)
found = simple_evaluate(lm, tasks=tasks, limit=int(limit), task_manager=manager, log_samples=False)
named = {n: {k.split(",")[0]: v for k, v in own.items()} for n, own in found["results"].items()}
print(json.dumps({"tasks": named}))
"""


def task_yaml(file: Path, folder: Path) -> Path:
    keys = {
        "task": file.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file.absolute())}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": name} for name in METRICS],
    }
    (path := folder / f"{file.stem}.yaml").write_text(json.dumps(keys))
    return path


def measure(command: list, folder: Path) -> tuple[dict, float, float]:
    """The scores, and the seconds on the clock and on the processors."""
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=folder),
        "HF_DATASETS_CACHE": tempfile.mkdtemp(dir=folder),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    before, started = os.times(), time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True
    )
    seconds, after = time.perf_counter() - started, os.times()
    if done.returncode:
        sys.exit(done.stderr)
    processor = sum(after[2:4]) - sum(before[2:4])
    return json.loads(done.stdout.splitlines()[-1])["tasks"], seconds, processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--lm-eval", required=True, help="A Python with lm-eval[hf].")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16], help="lm-eval's.")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        ours = [sys.executable, "-m", "jaxpt", "eval", options.model, "--limit", options.limit]
        theirs = [options.lm_eval, "-c", LM_EVAL, options.model, options.limit]
        yamls = [task_yaml(file, Path(name)) for file in options.files]
        sides = {"jaxpt": [*ours, "--json", *(f"--task={file}" for file in options.files)]}
        sides |= {f"lm-eval, batch {n}": [*theirs, n, *yamls] for n in options.batch_sizes}
        results = {side: measure(command, Path(name)) for side, command in sides.items()}

    items = {task: own["items"] for task, own in results["jaxpt"][0].items()}
    columns = [(task, metric) for task in items for metric in METRICS]
    print(f"{machine.describe('jax')}; load {os.getloadavg()[1]:.1f}\n")
    heads = [f"{task} {metric}, of {items[task]}" for task, metric in columns]
    print("| | " + " | ".join([*heads, "Seconds", "CPU seconds"]) + " |")
    print("|---" * (len(heads) + 3) + "|")
    rights = []
    for side, (scores, *times) in results.items():
        rights.append([round(scores[task][metric] * items[task]) for task, metric in columns])
        print(f"| {side} | " + " | ".join(f"{n:.0f}" for n in [*rights[-1], *times]) + " |")
    sys.exit(any(max(column) - min(column) > 1 for column in zip(*rights, strict=True)))


if __name__ == "__main__":
    main()
