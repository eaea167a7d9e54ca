"""The devices that a run is checked against: those at hand, or a target such as `v6e-16`."""

import importlib.util
import logging
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import jax
from jax.experimental import topologies
from pydantic import ByteSize, TypeAdapter, ValidationError

from jaxpt.devices import hosts, runtime
from jaxpt.devices.chips import CHIPS, Chip, gpu_pool, identify
from jaxpt.devices.mesh import count_slices
from jaxpt.devices.topology import topology
from jaxpt.errors import UserError
from jaxpt.system.console import log

_MOST_DEVICES = 18_432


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

    @classmethod
    def at_hand(cls) -> Self:
        runtime.prepare_runtime()
        devices = runtime.open_devices()
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise UserError("This host is part of a pod. Set JAXPT_CLUSTER=auto on every host.")
        if not hosts.is_first():
            log.setLevel(logging.ERROR)
        cores: Sequence[Any] = ()
        if devices[0].platform == "cpu" and runtime.cores_are_devices():
            devices, cores = devices[:1], devices
        return cls(identify(devices), len(devices), count_slices(devices), devices, True, cores)

    @classmethod
    def named(cls, target: str, *, compile: bool = True, memory: str | None = None) -> Self:
        """`CHIP-N` as Google Cloud or a GPU box counts them; `2xv5e-256` is two slices.

        `memory`, such as `12GiB`, stands in for the chip's own.
        """
        jax.config.update("jax_platforms", "cpu")  # A run may be holding this machine's own.
        chips = {chip.name: chip for chip in CHIPS.values()}
        name = target.lower().replace("v5litepod", "v5e")
        found = re.fullmatch(r"(?:([1-9]\d*)x)?(\w+)-([1-9]\d*)", name)
        if not found or found[2] not in chips:
            raise UserError(
                f"--target {target}: write CHIP-N, as in v6e-16 or h100-8, or 2xv5e-256 for two "
                f"slices. The chips: {', '.join(chips)}."
            )
        slices, chip, number = int(found[1] or 1), chips[found[2]], int(found[3])
        if slices * number > _MOST_DEVICES:
            raise UserError(f"--target {target}: at most {_MOST_DEVICES:,} devices are checked.")
        if memory:
            chip = chip._replace(memory=_bytes_in(memory))
        if chip.platform == "gpu":
            return cls(chip._replace(memory=gpu_pool(chip.memory, chip.memory)), slices * number)

        grid = topology(chip.name, number)
        count = slices * math.prod(grid) * (2 if chip.name == "tpu7x" else 1)
        if compile and not importlib.util.find_spec("libtpu"):
            log.warning("libtpu is not installed, so this is an estimate. It is in the tpu extra.")
        elif compile:
            return cls(chip, count, slices, _described_devices(chip.name, grid, slices))
        return cls(chip, count, slices)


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
