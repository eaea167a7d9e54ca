"""Every tile by its group's matrix, in one batched product: for GPUs, where that is cuBLAS's.

The shapes are fixed, so the arithmetic is the same however uneven the groups are. The price is a
copy of a matrix for each tile.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.kernels.fp8 import dot
from jaxpt.kernels.grouped.product import Groups

WHOLE_TILES = True


def tiling(rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
    """Padding adds up to a quarter; only an eighth, if the rows include some already."""
    tiles_in_a_group = 8 if is_padded else 4
    tile = 1 << max(1, rows // groups // tiles_in_a_group).bit_length() - 1
    return tile, (rows + groups * (tile - 1)) // tile * tile


def matmul(x_MI: Array, weight: Array, groups: Groups, transposed: bool, dtype: Any) -> Array:
    y = dot(_in_tiles(x_MI, groups), weight[_group_of_tile(groups)], (1, int(transposed)), dtype)
    return y.reshape(len(x_MI), -1)


def weight_gradient(x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
    by_tile = dot(_in_tiles(x_MI, groups), _in_tiles(dy_MO, groups), (0, 0), jnp.float32)
    count = len(groups.sizes_N)
    return jax.ops.segment_sum(by_tile, _group_of_tile(groups), count, indices_are_sorted=True)


def _in_tiles(x_MI: Array, groups: Groups) -> Array:
    return x_MI.reshape(-1, groups.tile, x_MI.shape[1])


def _group_of_tile(groups: Groups) -> Array:
    """The tiles after the last group get a number that no group has."""
    starts = jnp.arange(0, groups.rows, groups.tile)
    return (starts[:, None] >= jnp.cumsum(groups.sizes_N)).sum(1)
