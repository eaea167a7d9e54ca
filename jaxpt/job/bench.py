"""The speed of the real loop on the devices at hand, with made-up documents and no run folder."""

import math
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NotRequired, TypedDict

import jax
import psutil

from jaxpt.config.run import Config
from jaxpt.data.objectives import synthetic_source
from jaxpt.data.pipeline import Batches, train_batches
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import RunError, UserError
from jaxpt.fit.layouts import Layout, Workload
from jaxpt.fit.search import Fit, does_not_fit, find_fit
from jaxpt.job import wiring
from jaxpt.job.summary import Summary, describe_layout, describe_model, out_of_memory, summarise
from jaxpt.job.teacher import Teacher
from jaxpt.model.layers import REMAT_POLICIES
from jaxpt.system.console import is_out_of_memory, log, size
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from jaxpt.training.loop import train_loop

# Of the recipes' tokenizers, so that none has to be fetched.
_VOCAB_SIZES = {
    "HuggingFaceTB/SmolLM2-135M": 49_152,
    "HuggingFaceTB/SmolLM3-3B": 128_256,
    "google-bert/bert-base-cased": 28_996,
    "openai-community/gpt2": 50_257,
}

Keys = dict[str, Any]


class Speed(TypedDict):
    tokens_per_second: float
    mfu: float | None
    peak_bytes: int
    seconds_to_first_step: float
    kernel_error: float
    device_kind: str
    versions: dict[str, str]


class Candidate(TypedDict):
    overrides: list[str]
    tokens_per_second: float | None


class Measured(Summary, Speed):
    """The keys of `bench --json`. The last two come with `--tune`."""

    candidates: NotRequired[list[Candidate]]
    best: NotRequired[list[str]]


class Loop:
    """The training loop of one layout, to be run a few steps at a time."""

    def __init__(self, config: Config, machine: Machine, fit: Fit, batches: Batches):
        assert fit.step
        self._config, self._machine, self._step, self._batches = config, machine, fit.step, batches
        fit.step.compile()
        self._state, self._done = fit.step.start(config.seed), 0

    def run(self, count: int) -> float:
        """The seconds that the next `count` steps take, without any compiling."""
        step, batches, first = self._step, self._batches, self._done + 1
        steps, packed = range(first, first + count), bool(step.compute.kernel.capacities)
        logger = wiring.metrics_logger(self._config, batches.timeline, step, self._machine.chip, [])
        read = train_batches(batches, steps, step.mesh, count_segments=packed)
        started = time.perf_counter()
        step_function = wiring.step_function(self._config, [step])
        self._state = train_loop(self._state, read, step_function, logger)
        jax.block_until_ready(self._state)
        self._done += count
        return time.perf_counter() - started

    def seconds_per_step(self, seconds: float) -> float:
        """Over about `seconds`, after a step that shows how many that takes."""
        count = max(2, math.ceil(seconds / hosts.gather(self.run(1))[0]))
        return hosts.gather(self.run(count))[0] / count


@dataclass(frozen=True)
class Bench:
    config: Config
    machine: Machine
    work: Workload
    batches: Batches
    seconds: float

    def measure(self, *, tune: bool) -> Measured:
        """The figures of the config's own layout or, if that runs out of memory, of the best."""
        best = own = find_fit(self.work, self.machine)
        if not (own.fits or tune):
            raise does_not_fit(self.work, self.machine, own)
        results = {own.layout: self._time(own)}

        def rate(layout: Layout) -> float:
            return speed["tokens_per_second"] if (speed := results[layout]) else 0

        for changes in ROUNDS if tune else ():
            for fit in self._fits(keys_of(best.layout), changes(best.layout)):
                if fit.layout not in results:
                    log.info("Timing %s", " ".join(_overrides(fit.layout)))
                    results[fit.layout] = self._time(fit)
                    best = max(best, fit, key=lambda each: rate(each.layout))
        shown = own if results[own.layout] else best
        found = summarise(self.config, self.work, self.machine, shown, None, self.batches.timeline)
        if not (speed := results[shown.layout]):
            raise RunError(out_of_memory(found))
        measured: Measured = {**found, **speed}
        if tune:
            measured["candidates"] = [
                {"overrides": _overrides(layout), "tokens_per_second": rate(layout) or None}
                for layout in results
            ]
            measured["best"] = _overrides(best.layout)
        return measured

    def _fits(self, pinned: Keys, changes: list[Keys]) -> Iterator[Fit]:
        for keys in changes:
            with suppress(UserError):  # This machine or model does not allow it.
                yield find_fit(self.work.but(pinned | keys), self.machine)

    def _time(self, fit: Fit) -> Speed | None:
        """None, if the memory runs out."""
        if not fit.fits:
            return None
        try:
            error = wiring.kernel_error(self.work.network, fit.layout.compute)
            loop = Loop(self.config, self.machine, fit, self.batches)
            loop.run(1)
            first_step = time.time() - psutil.Process().create_time()
            seconds = loop.seconds_per_step(self.seconds)
        except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as failure:
            if is_out_of_memory(failure):
                return None
            raise
        rate = self.work.train.batch_size * self.work.data.seq_len / seconds
        peak = self.machine.chip.flops
        return {
            "tokens_per_second": rate,
            "mfu": peak and rate * self.work.flops_per_token / peak / self.machine.count,
            "peak_bytes": peak_bytes(),
            "seconds_to_first_step": first_step,
            "kernel_error": error,
            "device_kind": self.machine.devices[0].device_kind,
            "versions": {name: version(name) for name in ("jaxpt", "jax")},
        }


@contextmanager
def open_bench(
    config: Config, machine: Machine, vocab_size: int | None, document_length: float, seconds: float
) -> Iterator[Bench]:
    teacher = Teacher(config.distill.teacher, None).config if config.distill else None
    # However short or hot the run is to be, the benchmark stays in its warm-up and skips no step.
    calm: dict[str, Any] = {"steps": 2**31 - 1, "skip_steps": ()}
    if sample := config.train.sampled_softmax:
        calm["sampled_softmax"] = sample.model_copy(update={"until": "100%"})
    config = config.model_copy(
        update={
            "train": config.train.model_copy(update=calm),
            "schedule": type(config.schedule)(warmup_steps=10**6),
            "spikes": type(config.spikes)(),
        }
    )
    work = wiring.workload(config, vocab_size or _vocab_size(config), teacher=teacher)
    with tempfile.TemporaryDirectory() as folder:
        tokens = max(2**22, 8 * config.data.seq_len)
        store, ids = synthetic_source(
            locate(folder), tokens, work.network.vocab_size, document_length
        )
        stores = dict.fromkeys(config.data.sources, store)
        batches = Batches(
            config.data, stores, ids, batch_size=config.train.batch_size, seed=config.seed
        )
        yield Bench(config, machine, work, batches, seconds)


def describe_bench(found: Measured) -> str:
    config, versions = found["config"], found["versions"]
    shape = f"{config['train']['batch_size']} × {config['data']['seq_len']:,} tokens"
    mfu = f", {found['mfu']:.1%} MFU" if found["mfu"] else ""
    sampled = ", while the softmax is sampled" if config["train"]["sampled_softmax"] else ""
    lines = [
        describe_model(found),
        f"machine   {found['device_kind']}; jaxpt {versions['jaxpt']}, jax {versions['jax']}",
        *describe_layout(found),
        f"batch     {shape}, {config['optimizer']['name']}",
        f"speed     {found['tokens_per_second']:,.0f} tokens/s{mfu}{sampled}",
        f"memory    {size(found['peak_bytes'])} at the peak",
        f"start     {found['seconds_to_first_step']:.1f} s to the end of the first step",
        f"kernel    off by {found['kernel_error']:.1e} of the largest value at most",
    ]
    for each in found.get("candidates", []):
        rate = each["tokens_per_second"]
        changes = " ".join(key for key in each["overrides"] if key not in found["best"])
        outcome = f"{rate:,.0f} tokens/s" if rate else "out of memory"
        lines.append(f"tried     {outcome}: {changes or 'the best'}")
    if "best" in found:
        lines.append(f"best      {' '.join(found['best'])}")
    return "\n".join(lines)


def _vocab_size(config: Config) -> int:
    path = config.tokenizer.path or ""
    if known := config.tokenizer.vocab_size or _VOCAB_SIZES.get(path):
        return known
    if not locate(path).exists():
        raise UserError(f"tokenizer.path: {path} is not at hand. Give its size, with --vocab-size.")
    return load_tokenizer(path, config.tokenizer.end_token).vocab_size


def peak_bytes() -> int:
    """Of one device, or on a CPU of this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _overrides(layout: Layout) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in keys_of(layout).items()]


# The layouts that `bench --tune` times, as changes to a config.


def keys_of(layout: Layout) -> Keys:
    """The keys that pin a layout down."""
    compute = layout.compute
    return {
        "train.micro_batch_size": layout.micro_batch_size,
        "compute.dtype": compute.dtype,
        "compute.remat": compute.remat,
        "compute.attention": compute.kernel.name,
        "compute.attention_block": compute.kernel.block or "auto",
        "compute.unroll": compute.unroll,
        **({"compute.interleave": compute.interleave} if layout.mesh.pipeline > 1 else {}),
        **({"optimizer.offload": True} if layout.offload else {}),
        **({"compute.experts": compute.grouped.name} if compute.grouped.reason else {}),
        **{f"mesh.{axis}": size for axis, size in layout.mesh._asdict().items()},
    }


def _meshes(best: Layout) -> list[Keys]:
    """Plain data parallelism, FSDP within a host or over all, and two-way tensor parallelism."""
    free = {"mesh.data": "auto", "train.micro_batch_size": "auto"}
    shapes = [(1, 1), (8, 1), ("auto", 1), ("auto", 2)]
    return [free | {"mesh.fsdp": fsdp, "mesh.tensor": tensor} for fsdp, tensor in shapes]


def _experts_and_contexts(best: Layout) -> list[Keys]:
    """Experts on fewer or more devices, and then sequences."""
    free = {"mesh.data": "auto", "mesh.fsdp": "auto", "train.micro_batch_size": "auto"}
    experts = [{"mesh.expert": n} for n in (1, 2, 4, 8, 16) if n != best.mesh.expert]
    contexts = [{"mesh.context": n} for n in (best.mesh.context // 2, best.mesh.context * 2) if n]
    return [free | keys for keys in experts + contexts]


def _grouped_products(best: Layout) -> list[Keys]:
    return [{"compute.experts": name} for name in ("loop", "batched", "megablox")]


def _remats(best: Layout) -> list[Keys]:
    return [{"compute.remat": name, "train.micro_batch_size": "auto"} for name in REMAT_POLICIES]


def _micro_batches(best: Layout) -> list[Keys]:
    sequences, size = best.micro_batch_size * best.micro_batches, best.micro_batch_size
    smaller = [n for n in range(size // 2, 0, -1) if sequences % n == 0]
    return [{"train.micro_batch_size": n} for n in smaller[:2]]


def _kernels(best: Layout) -> list[Keys]:
    kernel = best.compute.kernel
    blocks = [n for n in (128, 256, 512, 1024, 2048) if n <= kernel.seq_len / 2]
    plain = {"compute.attention": "xla", "compute.attention_block": "auto"}
    return [plain, *({"compute.attention_block": block} for block in blocks)]


def _precisions(best: Layout) -> list[Keys]:
    """Some processors multiply bfloat16 faster than float32, and the others emulate it."""
    return [{"compute.dtype": "bfloat16"}] if best.compute.kernel.chip.platform == "cpu" else []


def _unrolling(best: Layout) -> list[Keys]:
    return [{"compute.unroll": not best.compute.unroll}]


# Each gives changes to the best layout so far. Some may be impossible, or change nothing.
ROUNDS: list[Callable[[Layout], list[Keys]]] = [
    _meshes,
    _experts_and_contexts,
    _remats,
    _micro_batches,
    _kernels,
    _grouped_products,
    _unrolling,
    _precisions,
]
