"""The devices that a run is checked against: those at hand, or a target such as `v6e-16`.

Opening them needs some defaults that JAX reads only then. Each chip has its compiler flags.
"""

import ctypes
import functools
import logging
import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Self

import jax
import psutil
from jax.experimental import topologies
from pydantic import ByteSize, TypeAdapter, ValidationError

from jaxpt.config.training import ComputeConfig
from jaxpt.devices import hosts
from jaxpt.devices.chips import CHIPS, Chip, gpu_pool, identify, topology
from jaxpt.devices.mesh import MeshShape, count_slices, make_mesh, placed
from jaxpt.errors import RunError, TransientError, UserError
from jaxpt.system.console import gist, log
from jaxpt.system.files import user_cache
from jaxpt.system.watchdog import is_restarted_on_failure

_SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_MOST_CPU_DEVICES = 8
_SYSTEM = Path("/")
_GOOGLE, _TPU_MODELS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_MOST_DEVICES = 18_432

Flags = dict[str, bool | int | float | str]
_OVERLAP: Flags = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_overlap_compute_collective_tc": True,
    "xla_enable_async_all_gather": True,
}
_DATA_PARALLEL: Flags = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
# By a TPU's name, or another chip's platform. The TPUs' are those of MaxText's tuned runs.
_BY_CHIP: dict[str, Flags] = {
    "gpu": {"xla_gpu_enable_triton_gemm": False},  # cuBLAS is faster at these shapes.
    "v4": {"xla_enable_async_all_gather": True},
    # libtpu warns of wrong results from collective fusion on any other chip.
    "v5e": _OVERLAP | _DATA_PARALLEL | {"xla_tpu_scoped_vmem_limit_kib": 98304},
    "v5p": _DATA_PARALLEL | {"xla_enable_async_collective_permute": True},
    "v6e": {"xla_tpu_scoped_vmem_limit_kib": 98304},
    "tpu7x": {"xla_tpu_scoped_vmem_limit_kib": 65536},
}
# Before Hopper this is off, and then no collective overlaps a product. Pipelined collectives add
# little to it but memory, and larger combine thresholds take overlap away.
_SEVERAL_GPUS: Flags = {"xla_gpu_enable_latency_hiding_scheduler": True}
# A CPU's workspace is mapped and zeroed anew for every step, so a smaller one is faster; and
# cores that are devices wait less for each other. With this scheduler, though, the collectives of
# several hosts run into each other in Gloo.
_LONE_CPU: Flags = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# Autotuning goes by timings, so it may pick another kernel, with other rounding, on each compile.
_SAME_BITS: Flags = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}


@dataclass(frozen=True)
class Machine:
    chip: Chip
    count: int
    slices: int = 1
    devices: Sequence[Any] = ()
    """What the step can be compiled for. Without them there is only an estimate."""
    can_run: bool = False
    """Whether the devices are attached, and not only described to a compiler."""
    cores: Sequence[Any] = field(default=(), compare=False)
    """Of a CPU that counts as one device: a device for each core, which a step may take instead."""
    node_size: int = _MOST_DEVICES
    """How many devices share fast links: the GPUs of one host, or a TPU slice."""

    @classmethod
    def at_hand(cls) -> Self:
        prepare_runtime()
        devices = open_devices()
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise UserError("This host is part of a pod. Set JAXPT_CLUSTER=auto on every host.")
        if not hosts.is_first():
            log.setLevel(logging.ERROR)
        if devices[0].platform == "cpu" and not hosts.is_alone():
            # Only the first host would find its programs in the cache, and Gloo may then hang.
            jax.config.update("jax_enable_compilation_cache", False)
        cores: Sequence[Any] = ()
        if devices[0].platform == "cpu" and cores_are_devices():
            devices, cores = devices[:1], devices
        nodes = len({getattr(device, "slice_index", 0) for device in devices})  # Or GPU hosts.
        known = (identify(devices), len(devices), count_slices(devices), devices)
        return cls(*known, True, cores, len(devices) // nodes if nodes > 1 else _MOST_DEVICES)

    @classmethod
    def named(cls, target: str, *, compile: bool = True, memory: str | None = None) -> Self:
        """`CHIP-N` as Google Cloud or a GPU box counts them; `2xv5e-256` is two slices.

        `memory`, such as `12GiB`, stands in for the chip's own.
        """
        jax.config.update("jax_platforms", "cpu")  # A run may be holding this machine's own.
        chips = {chip.name: chip for chip in CHIPS.values()}
        name = target.lower().replace("v5litepod", "v5e")
        found = re.fullmatch(r"(?:([1-9]\d*)x)?(\w+)(?:-([1-9]\d*))?", name)
        chip = chips.get(found[2]) if found else None
        if not found or not chip or not (found[3] or chip.platform == "gpu"):
            raise UserError(
                f"--target {target}: write CHIP-N, as in v6e-16 or h100-8, or 2xv5e-256 for two "
                f"slices. The chips: {', '.join(chips)}. For another card, name one of its "
                "generation, and give jaxpt check its --memory."
            )
        slices, number = int(found[1] or 1), int(found[3] or 1)
        if slices * number > _MOST_DEVICES:
            raise UserError(f"--target {target}: at most {_MOST_DEVICES:,} devices are checked.")
        if memory:
            chip = chip._replace(memory=_bytes_in(memory))
        if chip.platform == "gpu":
            chip = chip._replace(memory=gpu_pool(chip.memory, chip.memory))
            return cls(chip, slices * number, node_size=min(number, 8))

        grid = topology(chip.name, number)
        count = slices * math.prod(grid) * (2 if chip.name == "tpu7x" else 1)
        if compile and not find_spec("libtpu"):
            log.warning("libtpu is not installed, so this is an estimate. It is in the tpu extra.")
            compile = False
        devices = _described_devices(chip.name, grid, slices) if compile else ()
        return cls(chip, count, slices, devices, node_size=count // slices)


def _bytes_in(memory: str) -> int:
    with suppress(ValidationError):
        if 2**30 <= (count := TypeAdapter(ByteSize).validate_python(memory)) <= 2**50:
            return int(count)
    raise UserError(f"--memory {memory}: give one device's memory with its unit, such as 12GiB.")


def _described_devices(generation: str, grid: list[int], slices: int) -> Sequence[Any]:
    """Devices that libtpu can compile for, though none is attached."""
    offline = {
        "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud metadata server where it is.
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # Any type: these two only quieten its start.
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    os.environ.update(offline | dict(os.environ))
    jax.config.update("jax_enable_compilation_cache", False)  # It cannot hold these programs.
    options: dict[str, Any] = {"num_slices": slices}
    if generation == "v4":
        options["chip_config_name"] = "megacore"
    if math.prod(grid) == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{generation}:{'x'.join(map(str, grid))}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def prepare_runtime() -> None:
    """Defaults that must be in place before JAX opens a device. The user's own settings win."""
    if not any(name in os.environ for name in _SHARE_VARIABLES):
        os.environ[_SHARE_VARIABLES[0]] = f"{_gpu_share():.3f}"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(user_cache() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    cores_are_devices()


def release_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that a compiler has freed, for the whole run."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def usable_cores() -> int:
    """Physical ones, since two threads of a core share its multipliers."""
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if psutil.LINUX else physical


@functools.cache
def cores_are_devices() -> bool:
    """Have JAX make a CPU device of each core, unless it is too late or their number is given."""
    is_given = jax.config.values["jax_num_cpu_devices"] > 0 or (
        "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    )
    if is_given or hosts.is_expected():
        return False
    try:
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MOST_CPU_DEVICES))
    except RuntimeError:  # The user's own code has opened the devices.
        return False
    return True


def _gpu_share() -> float:
    """Of a card's whole memory, for JAX to take. A desktop or another program may hold some."""
    # A job's cards are its own, and its other processes may already have filled theirs.
    cards = [] if hosts.is_expected() else _nvidia_cards()
    shares = [gpu_pool(total, free) / total for total, free in cards]
    return min(shares, default=0.9)


def _nvidia_cards() -> list[tuple[int, int]]:
    """The total and the free bytes of each that this process may use, without opening any."""
    query = ["nvidia-smi", "--query-gpu=memory.total,memory.free", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    # A card that shares the host's memory answers N/A.
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.check_output(query, stderr=subprocess.DEVNULL, timeout=30).splitlines()
        pairs = (line.split(b",") for line in lines)
        return [(int(total) * 2**20, int(free) * 2**20) for total, free in pairs]
    return []


def open_devices() -> Sequence[Any]:
    """JAX's devices. Where an accelerator fails to start, JAX would go on with the CPU."""
    logger, said = logging.getLogger("jax"), BufferingHandler(capacity=10_000)
    level, propagates = logger.level, logger.propagate
    logger.addHandler(said)
    logger.setLevel(logging.INFO)  # At that level it says why a backend did not start.
    logger.propagate = False
    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise _failure(
            f"JAX could not open the devices: {gist(error)}. If another program holds them, such "
            "as a notebook that has used JAX, end that first."
        ) from None
    finally:
        logger.removeHandler(said)
        logger.setLevel(level)
        logger.propagate = propagates
    if devices[0].platform == "cpu" and not jax.config.values["jax_platforms"]:
        _refuse_an_idle_accelerator(said.buffer)
    return devices


def _refuse_an_idle_accelerator(said: list[logging.LogRecord]) -> None:
    on_cpu = "To use the CPU, set JAX_PLATFORMS=cpu."
    for extra, what, is_present, plugins in (
        ("cuda", "an NVIDIA GPU", _has_nvidia_gpu, ("jax_cuda12_plugin", "jax_cuda13_plugin")),
        ("tpu", "a TPU", _has_tpu, ("libtpu",)),
        ("rocm", "an AMD GPU", _has_amd_gpu, ("jax_rocm7_plugin",)),
    ):
        if not is_present():
            continue
        if not any(map(find_spec, plugins)):
            raise UserError(
                f"This machine has {what}, but this install has no support for it. In jaxpt's "
                f"folder, run pip install '.[{extra}]'. {on_cpu}"
            )
        causes = [
            gist(record.exc_info[1] or "") if record.exc_info else gist(record.getMessage())
            for record in said
            if extra in record.getMessage().lower()
        ]
        cause = causes[0].rstrip(".") if causes else "JAX gave no reason"
        raise _failure(
            f"This machine has {what}, but JAX could not start it: {cause}. Check its driver, and "
            f"that pip install '.[{extra}]' has nothing to change. {on_cpu}"
        )


def _failure(message: str) -> RunError:
    """In a job, a restart may find the device free again, or get another node."""
    is_a_job = hosts.is_expected() or is_restarted_on_failure()
    return (TransientError if is_a_job else RunError)(message)


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A broken driver leaves the device file but no answer. WSL gives an answer but has no file.
    return any(_SYSTEM.glob("dev/nvidia[0-9]*")) or bool(_nvidia_cards())


def _has_tpu() -> bool:
    return any(
        (slot / "vendor").read_text().strip() == _GOOGLE
        and (slot / "device").read_text().strip() in _TPU_MODELS
        for slot in _SYSTEM.glob("sys/bus/pci/devices/*")
    )


def _has_amd_gpu() -> bool:
    """Only where its plugin is installed: the graphics in a Ryzen have the device file too."""
    return (_SYSTEM / "dev/kfd").exists() and bool(find_spec("jax_rocm7_plugin"))


def xla_flags(machine: Machine, config: ComputeConfig) -> Flags:
    """Ours, less any that the environment sets or the compiler refuses; then the config's own."""
    chip, devices = machine.chip, tuple(machine.devices)
    ours = dict(_BY_CHIP.get(chip.name if chip.platform == "tpu" else chip.platform, {}))
    if chip.platform == "cpu" and (machine.count == 1 or machine.cores):
        ours |= _LONE_CPU
    if chip.platform == "gpu" and machine.count > 1:
        ours |= _SEVERAL_GPUS
    if chip.name == "v6e" and machine.slices > 1:
        ours |= _DATA_PARALLEL
    # Another platform's compiler, as in a lowering, cannot judge them.
    if devices and devices[0].platform == chip.platform != "cpu":
        ours = dict(_accepted(tuple(_spelt(ours, chip).items()), devices))
    if chip.platform == "gpu" and config.deterministic:
        ours |= _SAME_BITS
    for word in f"{os.getenv('XLA_FLAGS', '')} {os.getenv('LIBTPU_INIT_ARGS', '')}".split():
        ours.pop(word.lstrip("-").partition("=")[0], None)
    return _spelt(ours | config.xla_flags, chip)


def require_known(flags: Mapping[str, Any], machine: Machine) -> None:
    """Try the config's flags, so that a mistake names its key."""
    for name, value in _spelt(flags, machine.chip).items() if machine.devices else ():
        if reason := _why_refused({name: value}, machine.devices):
            raise UserError(
                f"compute.xla_flags.{name}: the compiler for a {machine.chip.name} refuses it: "
                f"{reason}. Correct it, or remove it."
            )


def _spelt(flags: Mapping[str, Any], chip: Chip) -> Flags:
    """libtpu reads its flags as text, and some that take true and false are no booleans."""
    is_text = chip.platform == "tpu"
    return {
        name: str(value).lower() if is_text and isinstance(value, bool) else value
        for name, value in flags.items()
        if value is not None
    }


@functools.cache
def _accepted(flags: tuple[tuple[str, Any], ...], devices: tuple[Any, ...]) -> Flags:
    """Compilers drop flags from one release to the next. Ours only tune, so a run does without."""
    if not _why_refused(dict(flags), devices):
        return dict(flags)
    kept: Flags = {}
    for name, value in flags:
        if reason := _why_refused(kept | {name: value}, devices):
            log.warning("going on without the compiler flag %s: %s", name, reason)
        else:
            kept[name] = value
    return kept


def _why_refused(flags: dict[str, Any], devices: Sequence[Any]) -> str | None:
    """By the smallest of programs."""
    whole = placed(make_mesh(MeshShape(len(devices)), devices))
    try:
        jax.jit(abs).lower(jax.ShapeDtypeStruct((), "int32", sharding=whole)).compile(flags)
    except jax.errors.JaxRuntimeError as error:
        return gist(error)
    return None
