"""A loop that takes one tile of one group at a time: for CPUs, and for very large matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.kernels.fp8 import dot
from jaxpt.kernels.grouped.product import Groups

WHOLE_TILES = False


def tiling(rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
    """A quarter to a half of an even group. On average, half of each group's last tile is waste."""
    return 1 << max(1, rows // groups // 2).bit_length() - 1, rows


def matmul(x_MI: Array, weight: Array, groups: Groups, transposed: bool, dtype: Any) -> Array:
    def write(y_MO: Array, group: Array, start: Array, is_own_T1: Array) -> Array:
        x_TI, old_TO = (jax.lax.dynamic_slice_in_dim(a, start, groups.tile) for a in (x_MI, y_MO))
        new_TO = dot(x_TI, weight[group], (1, int(transposed)), dtype)
        new_TO = jnp.where(is_own_T1, new_TO, old_TO)
        return jax.lax.dynamic_update_slice_in_dim(y_MO, new_TO, start, 0)

    zeros = jnp.zeros((len(x_MI), weight.shape[1 if transposed else 2]), dtype)
    return _for_each_tile(write, zeros, groups)


def weight_gradient(x_MI: Array, dy_MO: Array, groups: Groups) -> Array:
    def add(total_NIO: Array, group: Array, start: Array, is_own_T1: Array) -> Array:
        x_TI, dy_TO = (jax.lax.dynamic_slice_in_dim(a, start, groups.tile) for a in (x_MI, dy_MO))
        term = dot(jnp.where(is_own_T1, x_TI, 0).T, dy_TO, (1, 0), jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(total_NIO, total_NIO[group] + term, group, 0)

    zeros = jnp.zeros((len(groups.sizes_N), x_MI.shape[1], dy_MO.shape[1]), jnp.float32)
    return _for_each_tile(add, zeros, groups)


def _for_each_tile(visit: Callable[..., Array], result: Array, groups: Groups) -> Array:
    sizes_N, tile, rows = groups.sizes_N, groups.tile, groups.rows
    tiles_N = -(-sizes_N // tile)
    ends_N, tile_ends_N = jnp.cumsum(sizes_N), jnp.cumsum(tiles_N)

    def one_tile(n: Array, result: Array) -> Array:
        group = (tile_ends_N <= n).sum()
        first = (ends_N - sizes_N)[group] + tile * (n - (tile_ends_N - tiles_N)[group])
        start = jnp.minimum(first, rows - tile)  # The last tiles reach back, not past the end.
        rows_T1 = start + jnp.arange(tile)[:, None]
        return visit(result, group, start, (first <= rows_T1) & (rows_T1 < ends_N[group]))

    return jax.lax.fori_loop(0, tile_ends_N[-1], one_tile, result)
