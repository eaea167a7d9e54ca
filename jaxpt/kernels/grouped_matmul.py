"""Grouped matrix products: M rows that are sorted into N groups, each with its own matrix.

`jax.lax.ragged_dot` multiplies every row by every matrix, except on TPUs, so there are three
kernels here. One is chosen before step 1, and nothing falls back later.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.chips import Chip
from jaxpt.devices.mesh import ceil_div, power_of_two_below, round_up
from jaxpt.errors import UserError
from jaxpt.kernels.attention import STATIC, unmet
from jaxpt.kernels.matmul import GRADIENTS, VALUES, dot, quantized

_LARGE_MATRIX = 2**24  # A copy of one this large for every tile would take gigabytes.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    sizes_N: Array
    """The rows that each group takes up, its padding included."""
    tile: int = field(metadata=STATIC)
    rows: int = field(metadata=STATIC)

    def of_rows(self, every: int = 1) -> Array:
        """The group of each row, or of `every` nth. Those after the last group get N."""
        return (jnp.arange(0, self.rows, every)[:, None] >= jnp.cumsum(self.sizes_N)).sum(1)


class GroupedKernel(Protocol):
    description: str
    whole_tiles: bool
    """Whether each group must be padded to whole tiles."""

    def tiling(self, rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
        """The rows of a tile, and of a buffer for any such groups."""

    def matmul(self, x_MI: Array, w: Array, groups: Groups, transposed: bool, dtype: Any) -> Array:
        """[M, O], from [N, I, O] or [N, O, I]. Rows after the last group may hold anything."""

    def weight_gradient(self, x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
        """[N, I, O], in float32."""


class Loop:
    """For CPUs, and for very large matrices."""

    description = "one tile of one expert at a time"
    whole_tiles = False

    def tiling(self, rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
        """A quarter to a half of an even group. On average, half of its last tile is waste."""
        return power_of_two_below(rows // groups // 2), rows

    def matmul(self, x_MI: Array, w: Array, groups: Groups, transposed: bool, dtype: Any) -> Array:
        def write(y_MO: Array, group: Array, start: Array, is_own_T1: Array) -> Array:
            x_TI = jax.lax.dynamic_slice_in_dim(x_MI, start, groups.tile)
            old_TO = jax.lax.dynamic_slice_in_dim(y_MO, start, groups.tile)
            new_TO = jnp.where(is_own_T1, dot(x_TI, w[group], (1, int(transposed)), dtype), old_TO)
            return jax.lax.dynamic_update_slice_in_dim(y_MO, new_TO, start, 0)

        zeros = jnp.zeros((len(x_MI), w.shape[1 if transposed else 2]), dtype)
        return _for_each_tile(write, zeros, groups)

    def weight_gradient(self, x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
        def add(total_NIO: Array, group: Array, start: Array, is_own_T1: Array) -> Array:
            x_TI = jax.lax.dynamic_slice_in_dim(x_MI, start, groups.tile)
            dy_TO = jax.lax.dynamic_slice_in_dim(dy_MO, start, groups.tile)
            term = dot(jnp.where(is_own_T1, x_TI, 0).T, dy_TO, (1, 0), jnp.float32)
            return jax.lax.dynamic_update_index_in_dim(total_NIO, total_NIO[group] + term, group, 0)

        zeros = jnp.zeros((len(groups.sizes_N), x_MI.shape[1], dy_MO.shape[1]), jnp.float32)
        return _for_each_tile(add, zeros, groups)


def _for_each_tile(visit: Callable[..., Array], result: Array, groups: Groups) -> Array:
    sizes_N, tile, rows = groups.sizes_N, groups.tile, groups.rows
    tiles_N = ceil_div(sizes_N, tile)
    ends_N, tile_ends_N = jnp.cumsum(sizes_N), jnp.cumsum(tiles_N)

    def one_tile(n: Array, result: Array) -> Array:
        group = (tile_ends_N <= n).sum()
        first = (ends_N - sizes_N)[group] + tile * (n - (tile_ends_N - tiles_N)[group])
        start = jnp.minimum(first, rows - tile)  # The last tiles reach back, not past the end.
        rows_T1 = start + jnp.arange(tile)[:, None]
        return visit(result, group, start, (first <= rows_T1) & (rows_T1 < ends_N[group]))

    return jax.lax.fori_loop(0, tile_ends_N[-1], one_tile, result)


class Batched:
    """For GPUs, where a batched product is cuBLAS's.

    The shapes are fixed, so the arithmetic is the same however uneven the groups are. The price is
    a copy of a matrix for each tile.
    """

    description = "rows padded to tiles, under one batched product"
    whole_tiles = True

    def tiling(self, rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
        """Padding adds up to a quarter; only an eighth, if the rows include some already."""
        tile = power_of_two_below(rows // groups // (8 if is_padded else 4))
        return tile, (rows + groups * (tile - 1)) // tile * tile

    def matmul(self, x_MI: Array, w: Array, groups: Groups, transposed: bool, dtype: Any) -> Array:
        matrices = w[groups.of_rows(every=groups.tile)]
        y = dot(_in_tiles(x_MI, groups), matrices, (1, int(transposed)), dtype)
        return y.reshape(len(x_MI), -1)

    def weight_gradient(self, x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
        by_tile = dot(_in_tiles(x_MI, groups), _in_tiles(dy_MO, groups), (0, 0), jnp.float32)
        own = groups.of_rows(every=groups.tile)
        return jax.ops.segment_sum(by_tile, own, len(groups.sizes_N), indices_are_sorted=True)


def _in_tiles(x_MI: Array, groups: Groups) -> Array:
    return x_MI.reshape(-1, groups.tile, x_MI.shape[1])


@dataclass
class Megablox:
    """For TPUs. Pallas takes a second to import, so that waits until it is needed."""

    description = "the Pallas grouped product"
    whole_tiles = False
    interpret: bool = False

    def tiling(self, rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
        """A tile that two groups share is computed for both, so small groups take small tiles."""
        tile = next((n for n in (512, 256) if 4 * n * groups <= rows), 128)
        return tile, round_up(rows, tile)

    def matmul(self, x_MI: Array, w: Array, groups: Groups, transposed: bool, dtype: Any) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

        outputs = w.shape[1 if transposed else 2]
        tiles = (groups.tile, _block(x_MI.shape[1], 1024), _block(outputs, 1024))
        options = {"transpose_rhs": transposed, "interpret": self.interpret}
        return gmm(x_MI, w, groups.sizes_N, dtype, tiles, **options)

    def weight_gradient(self, x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        # Its blocks of output are float32, so they are half as large.
        tiles = (groups.tile, _block(x_MI.shape[1], 512), _block(dy_MO.shape[1], 1024))
        return tgmm(x_MI.T, dy_MO, groups.sizes_N, jnp.float32, tiles, interpret=self.interpret)


def _block(width: int, most: int) -> int:
    """The largest multiple of 128 that divides the width, if there is one."""
    return next((n for n in range(most, 0, -128) if width % n == 0), min(width, most))


KERNELS: dict[str, GroupedKernel] = {"loop": Loop(), "batched": Batched(), "megablox": Megablox()}


@dataclass(frozen=True)
class Grouped:
    """A run's kernel, with the types that it multiplies in."""

    name: str = "loop"
    fp8: bool = False
    reason: str = field(default="", compare=False)
    widens: bool = False
    """A CPU multiplies in float32. Left to itself, it would widen whole arrays for every tile."""

    @property
    def kernel(self) -> GroupedKernel:
        return KERNELS[self.name]

    def groups(self, counts_N: Array, most_rows: int, *, is_padded: bool = False) -> Groups:
        """The room that this kernel wants for groups with these numbers of rows."""
        tile, rows = self.kernel.tiling(most_rows, len(counts_N), is_padded)
        multiple = tile if self.kernel.whole_tiles else 1
        return Groups(round_up(counts_N, multiple), tile, rows)

    def matmul(self, x_MI: Array, weight: Array, groups: Groups, *, backward: bool) -> Array:
        """By each group's matrix or, for a gradient that goes `backward`, by its transpose."""
        x, x_scale = self._factor(x_MI, GRADIENTS if backward else VALUES)
        w, w_scale = self._factor(weight, VALUES)
        y_MO = self.kernel.matmul(x, w, groups, backward, x.dtype if self.widens else x_MI.dtype)
        return (y_MO * (x_scale * w_scale)).astype(x_MI.dtype)

    def weight_gradient(self, x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
        (x, x_scale), (dy, dy_scale) = self._factor(x_MI, VALUES), self._factor(dy_MO, GRADIENTS)
        return self.kernel.weight_gradient(x, dy, groups) * (x_scale * dy_scale)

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
    lacks, why = unmet(needs), ""
    if request == "megablox" and lacks:
        raise UserError(f"compute.experts: megablox {lacks}. Change that, or the kernel.")
    if request != "auto":
        name, why = request, ", as requested"
    elif chip.platform == "tpu":
        name, why = ("batched", f", as megablox {lacks}") if lacks else ("megablox", "")
    elif chip.platform == "gpu" and matrix_size > _LARGE_MATRIX:
        name, why = "loop", ", as these experts are too large to copy for each tile"
    else:
        name = "batched" if chip.platform == "gpu" else "loop"
    return Grouped(name, fp8, KERNELS[name].description + why, widens=chip.platform == "cpu")
