"""The ways to lay a step out on a machine, fastest first."""

from dataclasses import replace
from typing import Any

from jaxpt.config.section import divisors
from jaxpt.devices.chips import Chip
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.devices.xla_flags import xla_flags
from jaxpt.errors import UserError
from jaxpt.fit.meshes import mesh_shape
from jaxpt.fit.workload import Layout, Workload
from jaxpt.kernels.choice import choose_kernel
from jaxpt.kernels.grouped.product import Grouped, choose_grouped
from jaxpt.kernels.kernel import Kernel
from jaxpt.model.compute import REMAT_POLICIES, Compute

# A CPU wants a chunk of logits that its cache can hold, and a GPU wants few, large products.
_LOGITS_AT_ONCE = {"cpu": 2**24, "gpu": 2**29, "tpu": 2**27}
_MOST_LAYERS_UNROLLED = 48  # Past this, the compile takes longer than the speed is worth.
_LONGEST_DENSE_MASK = 2**14  # For rows that are spread: every device would hold all of it.


def layouts(work: Workload, machine: Machine) -> list[Layout]:
    """All that the config allows. Accumulating costs less than recomputing, so it comes first."""
    mesh, asked = mesh_shape(work, machine), work.compute.remat
    compute = _compute(work, machine, mesh)
    rows = work.train.batch_size // mesh.batch_shards
    return [
        Layout(mesh, replace(compute, remat=remat), micro_batch_size, rows // micro_batch_size)
        for remat in (REMAT_POLICIES if asked == "auto" else [asked])
        for micro_batch_size in _micro_batch_sizes(work, mesh)
    ]


def _compute(work: Workload, machine: Machine, mesh: MeshShape) -> Compute:
    def chosen(key: str, auto: Any) -> Any:
        return auto if (value := getattr(work.compute, key)) == "auto" else value

    chip, model, is_tpu = machine.chip, work.network.config, machine.chip.platform == "tpu"
    dtype = chosen("dtype", "bfloat16" if chip.has_bfloat16 else "float32")
    attention = Kernel(
        chip=chip,
        dtype=dtype,
        seq_len=work.data.seq_len,
        head_size=model.head_size,
        masks_documents=work.data.mask_documents,
        deterministic=work.compute.deterministic,
        block=chosen("attention_block", None),
        fused_backward=chosen("fused_backward", None),
        dense_mask=mesh.context == 1 or work.data.seq_len <= _LONGEST_DENSE_MASK,
    )
    return Compute(
        dtype,
        choose_kernel(work.compute.attention, attention),
        unroll=chosen("unroll", not is_tpu and 2 < model.layers <= _MOST_LAYERS_UNROLLED),
        one_hot_embedding=chosen("embedding", "one_hot" if is_tpu else "gather") == "one_hot",
        logits_at_once=_LOGITS_AT_ONCE[chip.platform],
        compiler_options=tuple(xla_flags(machine, work.compute).items()),
        fp8=_is_fp8(work, chip),
        grouped=_grouped(work, chip, mesh),
    )


def _is_fp8(work: Workload, chip: Chip) -> bool:
    if work.compute.matmul == "fp8" and not chip.has_fp8 and chip.platform != "cpu":
        raise UserError(
            f"compute.matmul: the {chip.name} has no fp8, which needs an NVIDIA GPU from Ada or "
            "Hopper on, or a TPU7x. Set it to auto."
        )
    return work.compute.matmul == "fp8"


def _grouped(work: Workload, chip: Chip, mesh: MeshShape) -> Grouped:
    model, request = work.network.config, work.compute.experts
    if not model.experts:
        if request != "auto":
            raise UserError("compute.experts: this model has no experts. Remove it.")
        return Grouped()
    matrix_size = model.width * model.expert_width // mesh.tensor
    return choose_grouped(request, chip, matrix_size, fp8=_is_fp8(work, chip))


def _micro_batch_sizes(work: Workload, mesh: MeshShape) -> list[int]:
    batch, wanted = work.train.batch_size, work.train.micro_batch_size
    rows, left_over = divmod(batch, mesh.batch_shards)
    if left_over:
        axes = "mesh.data × mesh.fsdp" + " × mesh.expert" * (mesh.expert > 1)
        raise UserError(
            f"train.batch_size: {batch} rows do not split over {mesh.batch_shards} devices "
            f"({axes}). Use a multiple, such as {(rows + 1) * mesh.batch_shards}."
        )
    if wanted == "auto":
        return [n for n in range(rows, 0, -1) if rows % n == 0]
    if rows % wanted:
        raise UserError(
            f"train.micro_batch_size: each device has {rows} rows a step, which do not split into "
            f"passes of {wanted}. Use auto or one of {divisors(rows)}."
        )
    return [wanted]
