"""The ways to lay a run out on a machine, fastest first."""

import math
from dataclasses import dataclass, replace

from jaxpt.config.run import Config
from jaxpt.config.section import divisors
from jaxpt.devices.chips import compiler_options
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.errors import UserError
from jaxpt.kernels.choice import choose_kernel
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network

# A CPU wants a chunk of logits that its cache can hold, and a GPU wants few, large products.
_LOGITS_AT_ONCE = {"cpu": 2**23, "gpu": 2**29, "tpu": 2**27}
_MOST_LAYERS_UNROLLED = 48  # Past this, the compile takes longer than the speed is worth.


@dataclass(frozen=True)
class Layout:
    mesh: MeshShape
    compute: Compute
    micro_batch_size: int
    passes: int


def layouts(config: Config, network: Network, machine: Machine) -> list[Layout]:
    """All that the config allows. Accumulating costs less than recomputing, so it comes first."""
    mesh, settings, chip = _mesh_shape(config, network, machine), config.compute, machine.chip
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = "bfloat16" if chip.platform == "tpu" or chip.capability >= 8 else "float32"
    kernel = choose_kernel(
        settings.attention,
        chip,
        dtype=dtype,
        seq_len=config.data.seq_len,
        head_size=config.model.head_size,
        masks_documents=config.data.mask_documents,
        deterministic=settings.deterministic,
    )
    unroll = chip.platform != "tpu" and 2 < config.model.layers <= _MOST_LAYERS_UNROLLED
    options = compiler_options(chip, machine.count, deterministic=settings.deterministic)
    logits_at_once = _LOGITS_AT_ONCE[chip.platform]
    compute = Compute(dtype, kernel, False, unroll, logits_at_once, tuple(options.items()))
    rows = config.train.batch_size // mesh.batch_shards
    return [
        Layout(mesh, replace(compute, remat=remat), micro_batch_size, rows // micro_batch_size)
        for remat in {"auto": (False, True), "none": (False,), "full": (True,)}[settings.remat]
        for micro_batch_size in _micro_batch_sizes(config, mesh)
    ]


def _micro_batch_sizes(config: Config, mesh: MeshShape) -> list[int]:
    batch, wanted = config.train.batch_size, config.train.micro_batch_size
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


def _mesh_shape(config: Config, network: Network, machine: Machine) -> MeshShape:
    data, fsdp, tensor = config.mesh.data, config.mesh.fsdp, config.mesh.tensor
    width, in_slice = config.model.width, machine.count // machine.slices
    if fsdp == "auto":
        fsdp = (
            math.gcd(in_slice // tensor, width)
            if data == "auto"
            else machine.count // data // tensor
        )
    if data == "auto":
        data = machine.count // max(1, fsdp * tensor)
    if data * fsdp * tensor != machine.count:
        asked = ", ".join(f"{key} {value}" for key, value in config.mesh)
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
    if (common := math.gcd(*(network.sizes[letter] for letter in "GFV"))) % tensor:
        raise UserError(
            f"mesh.tensor: {tensor} must divide the key/value heads ({config.model.kv_heads}), the "
            f"feed-forward width and the padded vocabulary. Use one of {divisors(common)}."
        )
    return MeshShape(data, fsdp, tensor)
