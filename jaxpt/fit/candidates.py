"""The layouts that are worth timing, as changes to a config."""

from collections.abc import Callable
from typing import Any

from jaxpt.fit.workload import Layout
from jaxpt.model.compute import REMAT_POLICIES

Keys = dict[str, Any]


def keys_of(layout: Layout) -> Keys:
    """The keys that pin a layout down."""
    compute = layout.compute
    return {
        "train.micro_batch_size": layout.micro_batch_size,
        "compute.dtype": compute.dtype,
        "compute.remat": compute.remat,
        "compute.attention": compute.kernel.name,
        "compute.attention_block": compute.kernel.block or "auto",
        "compute.unroll": compute.unroll,
        **({"compute.experts": compute.grouped.name} if compute.grouped.reason else {}),
        **{f"mesh.{axis}": size for axis, size in layout.mesh._asdict().items()},
    }


def _meshes(best: Layout) -> list[Keys]:
    """Plain data parallelism, FSDP within a host or over all, and two-way tensor parallelism."""
    free = {"mesh.data": "auto", "train.micro_batch_size": "auto"}
    shapes = [(1, 1), (8, 1), ("auto", 1), ("auto", 2)]
    return [free | {"mesh.fsdp": fsdp, "mesh.tensor": tensor} for fsdp, tensor in shapes]


def _experts_and_rows(best: Layout) -> list[Keys]:
    """Experts on fewer or more devices, and then rows."""
    free = {"mesh.data": "auto", "mesh.fsdp": "auto", "train.micro_batch_size": "auto"}
    experts = [{"mesh.expert": n} for n in (1, 2, 4, 8, 16) if n != best.mesh.expert]
    contexts = [{"mesh.context": n} for n in (best.mesh.context // 2, best.mesh.context * 2) if n]
    return [free | keys for keys in experts + contexts]


def _grouped_products(best: Layout) -> list[Keys]:
    return [{"compute.experts": name} for name in ("loop", "batched", "megablox")]


def _remats(best: Layout) -> list[Keys]:
    return [{"compute.remat": name, "train.micro_batch_size": "auto"} for name in REMAT_POLICIES]


def _micro_batches(best: Layout) -> list[Keys]:
    rows, size = best.micro_batch_size * best.passes, best.micro_batch_size
    smaller = [n for n in range(size // 2, 0, -1) if rows % n == 0]
    return [{"train.micro_batch_size": n} for n in smaller[:2]]


def _kernels(best: Layout) -> list[Keys]:
    kernel = best.compute.kernel
    blocks = [n for n in (128, 256, 512, 1024, 2048) if n <= kernel.seq_len / 2]
    plain = {"compute.attention": "xla", "compute.attention_block": "auto"}
    return [plain, *({"compute.attention_block": block} for block in blocks)]


def _precisions(best: Layout) -> list[Keys]:
    """Some processors multiply bfloat16 faster than float32, and the others emulate it."""
    return [{"compute.dtype": "bfloat16"}] if best.compute.kernel.chip.platform == "cpu" else []


def _unrolling(best: Layout) -> list[Keys]:
    return [{"compute.unroll": not best.compute.unroll}]


# Each gives changes to the best layout so far. Some may be impossible, or change nothing.
ROUNDS: list[Callable[[Layout], list[Keys]]] = [
    _meshes,
    _experts_and_rows,
    _remats,
    _micro_batches,
    _kernels,
    _grouped_products,
    _unrolling,
    _precisions,
]
