"""The layouts for rows that are too long for one device, or for cuDNN's scratch memory."""

from contextlib import suppress
from dataclasses import replace

from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.layouts import layouts
from jaxpt.fit.memory import estimate, usable_memory
from jaxpt.fit.meshes import NEIGHBOURS, largest_context
from jaxpt.fit.workload import Layout, Workload
from jaxpt.model.compute import REMAT_POLICIES

_LEANEST = {"train.micro_batch_size": 1, "compute.remat": "full", "mesh.context": 1}


def all_layouts(work: Workload, machine: Machine) -> list[Layout]:
    """Those that keep a row on one device; any that `auto` may spread it in; a slower kernel's."""
    spread = _spread(work, machine) if work.mesh.context == "auto" else []
    try:
        whole = layouts(work, machine)
    except UserError:  # A batch of long rows may have fewer rows than there are devices.
        if not spread:
            raise
        return spread
    if work.compute.attention != "auto" or whole[0].compute.kernel.name != "cudnn":
        return whole + spread
    lean = layouts(work.but({"compute.attention": "xla"}), machine)
    kernel = replace(lean[0].compute.kernel, reason="cudnn needs more memory than there is")
    return whole + spread + [replace(x, compute=replace(x.compute, kernel=kernel)) for x in lean]


def _spread(work: Workload, machine: Machine) -> list[Layout]:
    """Among neighbours before slower links; then the least recomputing; then the fewest devices."""
    found: list[Layout] = []
    with suppress(UserError):
        one_row = work.but(_LEANEST | {"train.batch_size": machine.count})
        if estimate(one_row, layouts(one_row, machine)[0]) <= usable_memory(machine.chip):
            return []
        for context in range(2, largest_context(work) + 1):
            with suppress(UserError):  # This size does not divide what it must.
                found += layouts(work.but({"mesh.context": context}), machine)

    def cost(layout: Layout) -> tuple[int, ...]:
        reach = max(NEIGHBOURS, layout.mesh.tensor * layout.mesh.context)
        return reach, list(REMAT_POLICIES).index(layout.compute.remat), layout.mesh.context

    return sorted(found, key=cost)
