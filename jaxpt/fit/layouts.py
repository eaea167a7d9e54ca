"""The ways to lay a step out on a machine, fastest first."""

import math
from dataclasses import replace
from typing import Any

from jaxpt.config.section import divisors
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.devices.xla_flags import xla_flags
from jaxpt.errors import UserError
from jaxpt.fit.workload import Layout, Workload
from jaxpt.kernels.choice import choose_kernel
from jaxpt.kernels.kernel import Kernel
from jaxpt.model.compute import REMAT_POLICIES, Compute

# A CPU wants a chunk of logits that its cache can hold, and a GPU wants few, large products.
_LOGITS_AT_ONCE = {"cpu": 2**23, "gpu": 2**29, "tpu": 2**27}
_MOST_LAYERS_UNROLLED = 48  # Past this, the compile takes longer than the speed is worth.


def layouts(work: Workload, machine: Machine) -> list[Layout]:
    """All that the config allows. Accumulating costs less than recomputing, so it comes first."""
    mesh, compute, asked = _mesh_shape(work, machine), _compute(work, machine), work.compute.remat
    rows = work.train.batch_size // mesh.batch_shards
    return [
        Layout(mesh, replace(compute, remat=remat), micro_batch_size, rows // micro_batch_size)
        for remat in (REMAT_POLICIES if asked == "auto" else [asked])
        for micro_batch_size in _micro_batch_sizes(work, mesh)
    ]


def _compute(work: Workload, machine: Machine) -> Compute:
    def chosen(key: str, auto: Any) -> Any:
        return auto if (value := getattr(work.compute, key)) == "auto" else value

    chip, model, is_tpu = machine.chip, work.network.config, machine.chip.platform == "tpu"
    dtype = chosen("dtype", "bfloat16" if is_tpu or chip.capability >= 8 else "float32")
    attention = Kernel(
        chip=chip,
        dtype=dtype,
        seq_len=work.data.seq_len,
        head_size=model.head_size,
        masks_documents=work.data.mask_documents,
        deterministic=work.compute.deterministic,
        block=chosen("attention_block", None),
        fused_backward=chosen("fused_backward", None),
    )
    return Compute(
        dtype,
        choose_kernel(work.compute.attention, attention),
        unroll=chosen("unroll", not is_tpu and 2 < model.layers <= _MOST_LAYERS_UNROLLED),
        one_hot_embedding=chosen("embedding", "one_hot" if is_tpu else "gather") == "one_hot",
        logits_at_once=_LOGITS_AT_ONCE[chip.platform],
        compiler_options=tuple(xla_flags(machine, work.compute).items()),
    )


def _micro_batch_sizes(work: Workload, mesh: MeshShape) -> list[int]:
    batch, wanted = work.train.batch_size, work.train.micro_batch_size
    rows, left_over = divmod(batch, mesh.batch_shards)
    if left_over:
        raise UserError(
            f"train.batch_size: {batch} rows do not split over {mesh.batch_shards} devices "
            f"(mesh.data × mesh.fsdp). Use a multiple, such as {(rows + 1) * mesh.batch_shards}."
        )
    if wanted == "auto":
        return [n for n in range(rows, 0, -1) if rows % n == 0]
    if rows % wanted:
        raise UserError(
            f"train.micro_batch_size: each device has {rows} rows a step, which do not split into "
            f"passes of {wanted}. Use auto or one of {divisors(rows)}."
        )
    return [wanted]


def _mesh_shape(work: Workload, machine: Machine) -> MeshShape:
    data, fsdp, tensor = work.mesh.data, work.mesh.fsdp, work.mesh.tensor
    width, in_slice = work.network.config.width, machine.count // machine.slices
    if fsdp == "auto":
        fsdp = (
            math.gcd(in_slice // tensor, width)
            if data == "auto"
            else machine.count // data // tensor
        )
    if data == "auto":
        data = machine.count // max(1, fsdp * tensor)
    if data * fsdp * tensor != machine.count:
        asked = ", ".join(f"{key} {value}" for key, value in work.mesh)
        raise UserError(
            f"mesh: {asked} cannot multiply to the {machine.count} devices there are. "
            f"Take each size from {divisors(machine.count)}, or leave it as auto."
        )
    if data % machine.slices:
        raise UserError(f"mesh.data: must be a multiple of the {machine.slices} slices, or auto.")
    if width % fsdp:
        raise UserError(
            f"mesh.fsdp: a width of {width} does not split over {fsdp} devices. Use one of "
            f"{divisors(math.gcd(width, in_slice))}, and set mesh.data to auto."
        )
    split = set("GFUWV") & {axis for w in work.network.weights.values() for axis in w.axes}
    if (common := math.gcd(*(work.network.sizes[letter] for letter in split))) % tensor:
        raise UserError(
            f"mesh.tensor: {tensor} must divide the key/value heads ({work.network.sizes['G']}), "
            f"the feed-forward width and the padded vocabulary. Use one of {divisors(common)}."
        )
    return MeshShape(data, fsdp, tensor)
