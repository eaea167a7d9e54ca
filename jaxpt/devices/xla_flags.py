"""The compiler settings that suit each chip."""

import os
from collections.abc import Mapping
from typing import Any

import jax

from jaxpt.config.compute import ComputeConfig
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.errors import UserError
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
# A CPU's workspace is mapped and zeroed anew for every step, so a smaller one is faster. With this
# scheduler, though, the collectives of several hosts run into each other.
_LONE_CPU: Flags = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# Autotuning goes by timings, so it may pick another kernel, with other rounding, on each compile.
_SAME_BITS: Flags = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}


def xla_flags(machine: Machine, config: ComputeConfig) -> Flags:
    """Ours, less any that are set in the environment, and then the config's own."""
    chip = machine.chip
    ours = dict(_BY_CHIP.get(chip.name if chip.platform == "tpu" else chip.platform, {}))
    if chip.platform == "cpu" and machine.count == 1:
        ours |= _LONE_CPU
    if chip.name == "v6e" and machine.slices > 1:
        ours |= _DATA_PARALLEL
    if chip.platform == "gpu" and config.deterministic:
        ours |= _SAME_BITS
    for word in f"{os.getenv('XLA_FLAGS', '')} {os.getenv('LIBTPU_INIT_ARGS', '')}".split():
        ours.pop(word.lstrip("-").partition("=")[0], None)
    return {name: value for name, value in (ours | config.xla_flags).items() if value is not None}


def require_known(flags: Mapping[str, Any], machine: Machine) -> None:
    """Try the config's flags on the smallest of programs, so that a mistake names its key."""
    if not flags or not machine.devices:
        return
    whole = placed(make_mesh(MeshShape(machine.count), machine.devices))
    program = jax.jit(abs).lower(jax.ShapeDtypeStruct((), "int32", sharding=whole))
    for name, value in flags.items():
        try:
            program.compile({} if value is None else {name: value})
        except jax.errors.JaxRuntimeError as error:
            raise UserError(
                f"compute.xla_flags.{name}: the compiler for a {machine.chip.name} refuses it: "
                f"{gist(error)}. Correct it, or remove it."
            ) from None
