"""The speed of the real training loop, beside a PyTorch baseline.

    python benchmarks/speed.py SHAPE [KEY=VALUE ...] [--torch PYTHON] [--document-length N]

Each side has a process of its own, and times windows of steps. On a CPU the sides take turns, a
window at a time, and a ratio is the median over those turns. A GPU cannot hold them all, so there
one follows another. Each window comes after an untimed lead, because a step that follows a pause
is slow. A ratio is also given over the whole time, which for `train` includes a checkpoint.

PyTorch has jaxpt's optimizer, precision and huge pages. On a CPU it is compiled in two ways, by the
block and as a whole, and the faster is the one to compare with.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

import machine
import synthetic
from turns import Side, take_turns

import jaxpt
from jaxpt.__main__ import HUGE_PAGES, runs_on_cpu

HERE = Path(__file__).parent

# The recipe, its vocabulary, its optimizer, the rows of a step, and the steps of a lead and between
# logged lines.
SHAPES = {
    "laptop": ("shakespeare", 32_000, "adamw", 16, 1),
    "speedrun": ("speedrun", 1024, "muon", 8, 5),
    "tiny": ("tiny", 2048, "muon", 16, 4),
    "135m": ("smollm-135m", 49_152, "adamw", 16, 10),
    "1b": ("llama-1b", 128_256, "adamw", 4, 5),
    "gpt2-124m": ("gpt2-124m", 50_257, "adamw", 64, 10),
}
LEADS_IN_A_WINDOW = 4


def side(python: str, script: str, task: dict, work: Path, variables: dict[str, str]) -> Side:
    caches = {"JAX_COMPILATION_CACHE_DIR": "jax", "TORCHINDUCTOR_CACHE_DIR": "torch"}
    folders = {name: str(work / folder) for name, folder in caches.items()}
    return Side([python, str(HERE / script), json.dumps(task)], variables | folders)


def run(sides: dict[str, Side], *, in_turns: bool) -> dict[str, dict]:
    groups = [sides] if in_turns else [{name: sides[name]} for name in sides]
    return {name: json.loads(line) for group in groups for name, line in take_turns(group).items()}


def measure(arguments: argparse.Namespace, work: Path) -> tuple[dict[str, dict], int]:
    recipe, vocab_size, optimizer, rows, lead = SHAPES[arguments.shape]
    lead = arguments.lead or lead
    window = LEADS_IN_A_WINDOW * lead
    tokens = synthetic.write_tokens(work / "tokens", 2**23, vocab_size, arguments.document_length)
    overrides = [
        f"run_dir={work}/run",
        f"tokenizer.path={synthetic.write_tokenizer(work / 'tokenizer', vocab_size)}",
        f"data.sources={tokens}",
        f"train.batch_size={rows}",
        *("data.mask_documents=true", f"optimizer.name={optimizer}", "train.z_loss=0"),
        *(
            "schedule.decay_steps=null",
            "spikes.threshold=null",
            "eval.holdout=0",
            "eval.prompts=[]",
        ),
        *arguments.overrides,
    ]
    config = jaxpt.load_config(recipe, overrides)
    timing = {"lead": lead, "window": window, "windows": arguments.windows}
    timing |= {"kernels": arguments.kernels, "document_length": arguments.document_length}
    on_cpu = runs_on_cpu()
    shape = {"model": config.model.model_dump(), "vocab_size": vocab_size}
    shape |= {"batch_size": config.train.batch_size, "seq_len": config.data.seq_len}
    is_narrow = config.compute.dtype == "bfloat16" or (
        config.compute.dtype == "auto" and not on_cpu
    )
    shape |= {"optimizer": config.optimizer.name, "dtype": "bfloat16" if is_narrow else "float32"}
    pages = HUGE_PAGES if on_cpu else {}

    def ours(what: str, *more: str) -> Side:
        task = {"measure": what, "recipe": recipe, "overrides": [*overrides, *more], **timing}
        return side(sys.executable, "jaxpt_worker.py", task, work, pages)

    sides, found = {}, {}
    if not arguments.bench_only:
        starts = {"cold": ours("train", "train.steps=1"), "restart": ours("train", "train.steps=2")}
        found = run(starts, in_turns=False)
        turn, turns = lead + window, arguments.windows + 1
        saving = [f"train.steps={turns * turn}", f"log.every={lead}"]
        saving += [f"checkpoint.every={(turns + 1) // 2 * turn + lead}"]  # As a window starts.
        sides["train"] = ours("train", f"run_dir={work}/timed", *saving)
    sides["bench"] = ours("bench")
    for unit in ("blocks", "model") if on_cpu else ("blocks",):
        if arguments.torch:
            task = shape | timing | {"compile": unit}
            sides[unit] = side(arguments.torch, "torch_baseline.py", task, work, pages)
    if arguments.one_core:
        bench = sides["bench"]
        sides["one core"] = bench._replace(command=["taskset", "--cpu-list", "0", *bench.command])
    if arguments.windows:
        found |= run(sides, in_turns=on_cpu)
    return found, config.train.batch_size * config.data.seq_len


def report(found: dict[str, dict], tokens: int) -> None:
    bench, version = found["bench"], found.get("blocks", {}).get("version")
    titles = {
        "train": "jaxpt train",
        "bench": "jaxpt bench",
        "one core": "jaxpt bench on one core",
        "blocks": f"PyTorch {version}, compiled by the block",
        "model": f"PyTorch {version}, compiled as a whole",
    }
    seconds = {title: found[name]["seconds"] for name, title in titles.items() if name in found}
    print(f"{bench['device']}\n")
    print("| | tokens/s | Slowest to fastest window | MFU | Peak GiB | First step, s |")
    print("|---|---|---|---|---|---|")
    for name in filter(found.get, titles):
        each, own = found[name], found[name]["seconds"]
        spread = f"{tokens / max(own):,.0f} to {tokens / min(own):,.0f}"
        mfu = f"{bench['seconds_at_peak'] / median(own):.1%}" if bench["seconds_at_peak"] else ""
        # The later sides find their programs compiled.
        is_cached = name in ("bench", "one core") and "cold" in found
        first = found["cold"] if name == "train" else not is_cached and each
        print(
            f"| {titles[name]} | {tokens / median(own):,.0f} | {spread} | {mfu} "
            f"| {each['peak_bytes'] / 2**30:.2f} | {round(first['first_step']) if first else ''} |"
        )
    print()
    (ours, own), *others = seconds.items()
    for title, theirs in others:
        low, middle, high = quantiles([b / a for a, b in zip(own, theirs, strict=True)], n=4)
        print(
            f"{ours} against {title}: {middle:.3f} × (quartiles {low:.2f} and {high:.2f}); "
            f"{sum(theirs) / sum(own):.3f} × over the whole time"
        )
    for name, calls, milliseconds in bench["kernels"]:
        print(f"{milliseconds:9.2f} ms {calls:5} × {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter with transformers")
    parser.add_argument("--document-length", type=float, default=900, help="the mean, in tokens")
    parser.add_argument("--windows", type=int, default=16, help="0 times only the start")
    parser.add_argument("--lead", type=int, help="steps; a window has four times as many")
    parser.add_argument("--kernels", action="store_true", help="print the slowest kernels")
    parser.add_argument("--bench-only", action="store_true", help="leave out `jaxpt train`")
    parser.add_argument("--one-core", action="store_true", help="add `jaxpt bench` on one core")
    with tempfile.TemporaryDirectory() as work:
        found, tokens = measure(parser.parse_intermixed_args(), Path(work))
    print(machine.describe("jax", "flax"))
    if "bench" in found:
        report(found, tokens)
    if "cold" in found:
        cold, restart = (found[start]["first_step"] for start in ("cold", "restart"))
        print(f"The first step is done after {cold:.1f} s, and after {restart:.1f} s on a restart.")
        print(f"A start that compiles peaks at {found['cold']['peak_bytes'] / 2**30:.2f} GiB.")


if __name__ == "__main__":
    main()
