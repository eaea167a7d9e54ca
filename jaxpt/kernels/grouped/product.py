"""The grouped product that a run uses. It is chosen once, and nothing falls back later."""

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.chips import Chip
from jaxpt.errors import UserError
from jaxpt.kernels.fp8 import GRADIENTS, VALUES, quantized
from jaxpt.kernels.kernel import unmet

_LARGE_MATRIX = 2**24  # A copy of one this large for every tile would take gigabytes.
_HOW = {
    "loop": "one tile of one expert at a time",
    "batched": "rows padded to tiles, under one batched product",
    "megablox": "the Pallas grouped product",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    sizes_N: Array
    """The rows that each group takes up, its padding included."""
    tile: int = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})


@dataclass(frozen=True)
class Grouped:
    name: str = "loop"
    fp8: bool = False
    reason: str = field(default="", compare=False)
    widens: bool = False
    """A CPU multiplies in float32. Left to itself, it would widen whole arrays for every tile."""

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"jaxpt.kernels.grouped.{self.name}")

    def groups(self, counts_N: Array, most_rows: int, *, is_padded: bool = False) -> Groups:
        """The room that this kernel wants for groups with these numbers of rows."""
        tile, rows = self.module.tiling(most_rows, len(counts_N), is_padded)
        multiple = tile if self.module.WHOLE_TILES else 1
        return Groups(-(-counts_N // multiple) * multiple, tile, rows)

    def matmul(self, x_MI: Array, weight: Array, groups: Groups, *, backward: bool) -> Array:
        """By each group's matrix or, for a gradient that goes `backward`, by its transpose."""
        x, x_scale = self._factor(x_MI, GRADIENTS if backward else VALUES)
        w, w_scale = self._factor(weight, VALUES)
        y_MO = self.module.matmul(x, w, groups, backward, x.dtype if self.widens else x_MI.dtype)
        return (y_MO * (x_scale * w_scale)).astype(x_MI.dtype)

    def weight_gradient(self, x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
        (x, x_scale), (dy, dy_scale) = self._factor(x_MI, VALUES), self._factor(dy_MO, GRADIENTS)
        return self.module.weight_gradient(x, dy, groups) * (x_scale * dy_scale)

    def _factor(self, x: Array, fp8_type: Any) -> tuple[Array, Array | float]:
        """As the kernel takes it, and its scale."""
        values, scale = quantized(x, fp8_type) if self.fp8 else (x, 1.0)
        return values.astype(jnp.float32) if self.widens else values, scale


def choose_grouped(request: str, chip: Chip, matrix_size: int, *, fp8: bool) -> Grouped:
    """For `auto`, the one that suits the chip. A request that cannot be met is an error."""
    needs = {
        f"a TPU, not a {chip.name}": chip.platform == "tpu",
        "compute.matmul left as auto": not fp8,
    }
    obstacle, why = unmet(needs), ""
    if request == "megablox" and obstacle:
        raise UserError(f"compute.experts: megablox {obstacle}. Change that, or the kernel.")
    if request != "auto":
        name, why = request, ", as requested"
    elif chip.platform == "tpu":
        name, why = ("batched", f", as megablox {obstacle}") if obstacle else ("megablox", "")
    elif chip.platform == "gpu" and matrix_size > _LARGE_MATRIX:
        name, why = "loop", ", as these experts are too large to copy for each tile"
    else:
        name = "batched" if chip.platform == "gpu" else "loop"
    return Grouped(name, fp8, _HOW[name] + why, widens=chip.platform == "cpu")
