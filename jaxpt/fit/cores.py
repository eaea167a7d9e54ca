"""Gives each core of a CPU its own share of a small model's batch.

XLA splits every operation over the cores, and a small model's operations are too short to repay
that. As data-parallel devices, the cores meet only to add up their gradients.
"""

from contextlib import suppress
from dataclasses import replace

from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.layouts import layouts
from jaxpt.fit.workload import Workload

# At twice this size nothing is gained, and each device would hold a copy of its state.
_MOST_PARAMETERS = 2_000_000
_FEWEST_TOKENS = 256  # A device's, in a step.


def over_cores(work: Workload, machine: Machine) -> tuple[Workload, Machine]:
    """On the most cores that the batch splits over. XLA's own threads use any that are left."""
    tokens = work.train.batch_size * work.data.seq_len
    copies = work.but({"mesh.fsdp": 1}) if work.mesh.fsdp == "auto" else work
    for count in range(len(machine.cores), 1, -1):
        pays = work.network.parameters <= _MOST_PARAMETERS and tokens >= count * _FEWEST_TOKENS
        if pays or work.mesh.data != "auto":
            chip = machine.chip._replace(memory=machine.chip.memory // count)
            shared = replace(machine, chip=chip, count=count, devices=machine.cores[:count])
            with suppress(UserError):  # The batch, the micro-batch or the mesh rules it out.
                layouts(copies, shared)
                return copies, shared
    return work, machine
