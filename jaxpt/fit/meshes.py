"""The mesh that a config asks for, with its `auto` sizes filled in and each size checked."""

import math

from jaxpt.config.section import divisors
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.errors import UserError
from jaxpt.fit.workload import Workload

NEIGHBOURS = 8  # The GPUs of one host share the fast links. On a TPU, so few are a few hops apart.


def mesh_shape(work: Workload, machine: Machine) -> MeshShape:
    """`mesh.context: auto` is 1 here. Only the search for memory raises it."""
    data, fsdp, tensor = work.mesh.data, work.mesh.fsdp, work.mesh.tensor
    context = 1 if work.mesh.context == "auto" else work.mesh.context
    expert = _expert(work, machine, context) if work.mesh.expert == "auto" else work.mesh.expert
    width, in_slice = work.network.config.width, machine.count // machine.slices
    _check_context(work, context)
    _check_expert(work, expert, context)
    inner, width_left = tensor * context * expert, width // (context * expert)
    if fsdp == "auto":
        most = math.gcd(in_slice // inner, width_left)
        fsdp = most if data == "auto" else machine.count // data // inner
    if data == "auto":
        data = machine.count // max(1, fsdp * inner)
    if data * fsdp * inner != machine.count:
        asked = ", ".join(f"{key} {value}" for key, value in work.mesh)
        raise UserError(
            f"mesh: {asked} cannot multiply to the {machine.count} devices there are. "
            f"Take each size from {divisors(machine.count)}, or leave it as auto."
        )
    if data % machine.slices:
        raise UserError(f"mesh.data: must be a multiple of the {machine.slices} slices, or auto.")
    if width_left % fsdp:
        raise UserError(
            f"mesh.fsdp: a width of {width} does not split over {fsdp * context * expert} devices. "
            f"Use one of {divisors(math.gcd(width_left, in_slice // (context * expert)))}, and set "
            "mesh.data to auto."
        )
    _check_tensor(work)
    return MeshShape(data, fsdp, tensor, expert, context)


def largest_context(work: Workload) -> int:
    """The sizes that work are its divisors: a device attends for whole heads."""
    model = work.network.config
    return math.gcd(max(1, model.heads // work.mesh.tensor), work.data.seq_len, model.width)


def _expert(work: Workload, machine: Machine, context: int) -> int:
    """As many neighbours as the faster axes leave, so that tokens travel on the fast links."""
    mesh, model = work.mesh, work.network.config
    if not model.experts or machine.chip.platform == "cpu":
        return 1
    data = machine.slices if mesh.data == "auto" else mesh.data
    faster, fsdp = mesh.tensor * context, 1 if mesh.fsdp == "auto" else mesh.fsdp
    limits = (NEIGHBOURS // faster, machine.count // (data * fsdp * faster))
    sizes = (*limits, model.experts.count, model.width // (context * fsdp))
    return math.gcd(*(max(1, size) for size in sizes))


def _check_context(work: Workload, context: int) -> None:
    model, tensor = work.network.config, work.mesh.tensor
    if largest_context(work) % context:
        heads = f"{model.heads} over mesh.tensor {tensor}" if tensor > 1 else model.heads
        raise UserError(
            f"mesh.context: {context} must divide the heads ({heads}), data.seq_len "
            f"({work.data.seq_len}) and the width ({model.width}). "
            f"Use one of {divisors(largest_context(work))}."
        )


def _check_expert(work: Workload, expert: int, context: int) -> None:
    model = work.network.config
    if not model.experts and expert > 1:
        raise UserError("mesh.expert: this model has no experts. Remove it, or set model.experts.")
    count = model.experts.count if model.experts else 1
    if (common := math.gcd(count, model.width // context)) % expert:
        width = f"{model.width} over mesh.context {context}" if context > 1 else model.width
        raise UserError(
            f"mesh.expert: {expert} must divide the experts ({count}) and the width ({width}). "
            f"Use one of {divisors(common)}."
        )


def _check_tensor(work: Workload) -> None:
    network, tensor = work.network, work.mesh.tensor
    split = set("GFUWV") & {axis for weight in network.weights.values() for axis in weight.axes}
    if (common := math.gcd(*(network.sizes[letter] for letter in split))) % tensor:
        raise UserError(
            f"mesh.tensor: {tensor} must divide the key/value heads ({network.sizes['G']}), "
            f"the feed-forward width and the padded vocabulary. Use one of {divisors(common)}."
        )
