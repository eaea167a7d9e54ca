"""The compiler settings that suit each chip."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxpt.config.compute import ComputeConfig
from jaxpt.devices.chips import Chip
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.library_errors import gist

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
