"""Spreads rows over devices, when `mesh.context` is `auto` and one device cannot hold a row."""

from contextlib import suppress

from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.layouts import layouts
from jaxpt.fit.memory import estimate
from jaxpt.fit.meshes import NEIGHBOURS, largest_context
from jaxpt.fit.workload import Layout, Workload
from jaxpt.model.compute import REMAT_POLICIES

_LEANEST = {"train.micro_batch_size": 1, "compute.remat": "full", "mesh.context": 1}


def all_layouts(work: Workload, machine: Machine) -> list[Layout]:
    """Those that keep a row on one device, and then any that `auto` may spread it in."""
    spread = _spread(work, machine) if work.mesh.context == "auto" else []
    try:
        return layouts(work, machine) + spread
    except UserError:  # A batch of long rows may have fewer rows than there are devices.
        if not spread:
            raise
        return spread


def _spread(work: Workload, machine: Machine) -> list[Layout]:
    """Among neighbours before slower links; then the least recomputing; then the fewest devices."""
    found: list[Layout] = []
    with suppress(UserError):
        one_row = work.but(_LEANEST | {"train.batch_size": machine.count})
        if estimate(one_row, layouts(one_row, machine)[0]) <= machine.chip.memory:
            return []
        for context in range(2, largest_context(work) + 1):
            with suppress(UserError):  # This size does not divide what it must.
                found += layouts(work.but({"mesh.context": context}), machine)

    def cost(layout: Layout) -> tuple[int, ...]:
        reach = max(NEIGHBOURS, layout.mesh.tensor * layout.mesh.context)
        return reach, list(REMAT_POLICIES).index(layout.compute.remat), layout.mesh.context

    return sorted(found, key=cost)
