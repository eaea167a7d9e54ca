"""Opening the devices: the defaults that JAX reads only then, and the reason if one will not."""

import ctypes
import functools
import logging
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxpt.devices import cluster
from jaxpt.devices.chips import gpu_pool
from jaxpt.errors import RunError, TransientError, UserError
from jaxpt.system.exits import is_restarted_on_failure
from jaxpt.system.files import user_cache
from jaxpt.system.library_errors import gist

_SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_MOST_CPU_DEVICES = 8
_SYSTEM = Path("/")
_GOOGLE, _TPU_MODELS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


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
    if is_given or cluster.is_expected():
        return False
    try:
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MOST_CPU_DEVICES))
    except RuntimeError:  # The user's own code has opened the devices.
        return False
    return True


def _gpu_share() -> float:
    """Of a card's whole memory, for JAX to take. A desktop or another program may hold some."""
    # A job's cards are its own, and its other processes may already have filled theirs.
    cards = [] if cluster.is_expected() else _nvidia_cards()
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
    is_a_job = cluster.is_expected() or is_restarted_on_failure()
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
