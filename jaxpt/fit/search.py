"""Finds the fastest layout that fits in memory, or else the change that would make one fit."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jaxpt.config.run import Config
from jaxpt.data.objectives import masked_count
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import make_mesh
from jaxpt.errors import UserError
from jaxpt.fit.layouts import Layout, layouts
from jaxpt.fit.memory import estimate
from jaxpt.model.network import Network
from jaxpt.optim.optimizer import Optimizer
from jaxpt.system.console import log, size
from jaxpt.training.step import TrainStep


@dataclass(frozen=True)
class Fit:
    layout: Layout
    bytes_per_device: int
    fits: bool
    step: TrainStep | None = None
    program: jax.stages.Compiled | None = None
    """Present if the bytes are the compiler's, and not an estimate."""


def find_fit(config: Config, network: Network, machine: Machine) -> Fit:
    """The estimate rules layouts out. On an accelerator, the compiler has the last word."""
    *faster, leanest = layouts(config, network, machine)
    for layout in faster:
        likely = _estimate(config, network, layout) <= machine.chip.memory
        if likely and (fit := _try(config, network, machine, layout)).fits:
            return fit
    return _try(config, network, machine, leanest)


def _estimate(config: Config, network: Network, layout: Layout) -> int:
    optimizer = Optimizer(config.optimizer, network.weights)
    return estimate(network, optimizer, layout, config.data.seq_len)


def _try(config: Config, network: Network, machine: Machine, layout: Layout) -> Fit:
    needed, capacity = _estimate(config, network, layout), machine.chip.memory
    step = build_step(config, network, machine, layout) if machine.devices else None
    platform = machine.chip.platform
    # A GPU with room to spare is not made to compile a variant that it may never run.
    in_doubt = platform == "tpu" or (platform == "gpu" and needed > capacity / 2)
    if not step or not in_doubt or needed > 2 * capacity:
        return Fit(layout, needed, needed <= capacity, step)
    log.info("Compiling for %s, to measure its memory.", machine.chip.name)
    try:
        # The variant with the most document slots has the largest workspace.
        program = step.compiled(max(layout.compute.kernel.ladder, default=None))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Fit(layout, max(needed, capacity + 1), False, step)
    memory: Any = program.memory_analysis()
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    if platform == "tpu":  # There the sum overstates it, and differently in each release.
        needed = memory.peak_memory_in_bytes
    return Fit(layout, needed, needed <= capacity, step, program)


def build_step(config: Config, network: Network, machine: Machine, layout: Layout) -> TrainStep:
    return TrainStep(
        network,
        Optimizer(config.optimizer, network.weights),
        layout.compute,
        make_mesh(layout.mesh, machine.devices),
        batch_shape=(config.train.batch_size, config.data.seq_len),
        scored=scored_per_row(config),
        passes=layout.passes,
        z_loss=config.train.z_loss,
    )


def scored_per_row(config: Config) -> int:
    seq_len, rate = config.data.seq_len, config.data.mask_rate
    return masked_count(seq_len, rate) if rate else seq_len


def collectives(program: jax.stages.Compiled) -> dict[str, int]:
    """How many of each kind the program holds. One inside a loop counts once."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|send|recv"
    found = re.findall(rf" ({kinds})(?:-start)?\(.*?channel_id=(\d+)", program.as_text() or "")
    return dict(sorted(Counter(kind for kind, _ in set(found)).items()))


def does_not_fit(config: Config, network: Network, machine: Machine, fit: Fit) -> UserError:
    # If the compiler needed more than was estimated, it will for the other layouts too.
    room = machine.chip.memory * _estimate(config, network, fit.layout) / fit.bytes_per_device
    fix = "Use a smaller model"
    for words, changed, other in _remedies(config, machine):
        try:
            needs = [_estimate(changed, network, each) for each in layouts(changed, network, other)]
        except UserError:
            continue
        if min(needs) <= 0.95 * room:
            fix = f"By estimate it fits with {words}"
            break
    return UserError(
        f"The model does not fit: a step needs {size(fit.bytes_per_device)} on each device, and "
        f"one {machine.chip.name} has {size(machine.chip.memory)}. {fix}."
    )


def _remedies(config: Config, machine: Machine) -> Iterator[tuple[str, Config, Machine]]:
    """Changes to try, the mildest first. None of them changes what is learned."""
    words = []

    def changed(base: Config, key: str, value: Any) -> Config:
        section, name = key.split(".")
        return base.model_copy(
            update={section: getattr(base, section).model_copy(update={name: value})}
        )

    for key in (
        "train.micro_batch_size",
        "compute.remat",
        "compute.dtype",
        "mesh.data",
        "mesh.fsdp",
    ):
        if (freed := changed(config, key, "auto")) != config:
            config = freed
            words.append(f"{key}=auto")
            yield " ".join(words), config, machine
    for doubling in range(9):
        more = dataclasses.replace(machine, count=machine.count << doubling)
        devices = [f"on {more.count} devices"] if doubling else []
        yield " ".join(words + devices), config, more
        for tensor in (2, 4, 8):
            split = changed(config, "mesh.tensor", tensor)
            yield " ".join([*words, f"mesh.tensor={tensor}", *devices]), split, more
