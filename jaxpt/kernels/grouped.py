"""Grouped matrix products: rows that are sorted into groups, each with its own matrix.

`sizes_N` says how many of the M rows each group has. A loop takes one tile of a group at a time, so
the arithmetic follows M. `jax.lax.ragged_dot` multiplies every row by every matrix, except on TPUs.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def matmul(x_MI: Array, weight: Array, sizes_N: Array, *, transposed: bool = False) -> Array:
    """[M, O], from a weight of [N, I, O], or of [N, O, I] if it is `transposed`."""
    tile = tile_size(len(x_MI), len(sizes_N))

    def write(y_MO: Array, group: Array, start: Array, is_own_T1: Array) -> Array:
        x_TI, old_TO = (jax.lax.dynamic_slice_in_dim(a, start, tile) for a in (x_MI, y_MO))
        new_TO = x_TI @ (weight[group].T if transposed else weight[group])
        new_TO = jnp.where(is_own_T1, new_TO, old_TO)
        return jax.lax.dynamic_update_slice_in_dim(y_MO, new_TO, start, 0)

    zeros = jnp.zeros((len(x_MI), weight.shape[1 if transposed else 2]), x_MI.dtype)
    return _for_each_tile(write, zeros, sizes_N, len(x_MI))


def weight_gradient(x_MI: Array, dy_MO: Array, sizes_N: Array) -> Array:
    """[N, I, O], in float32."""
    tile = tile_size(len(x_MI), len(sizes_N))

    def add(total_NIO: Array, group: Array, start: Array, is_own_T1: Array) -> Array:
        x_TI, dy_TO = (jax.lax.dynamic_slice_in_dim(a, start, tile) for a in (x_MI, dy_MO))
        term = jnp.matmul(jnp.where(is_own_T1, x_TI, 0).T, dy_TO, preferred_element_type="float32")
        return jax.lax.dynamic_update_index_in_dim(total_NIO, total_NIO[group] + term, group, 0)

    zeros = jnp.zeros((len(sizes_N), x_MI.shape[1], dy_MO.shape[1]), jnp.float32)
    return _for_each_tile(add, zeros, sizes_N, len(x_MI))


def tile_size(rows: int, groups: int) -> int:
    """A quarter to a half of an even group. On average, half of each group's last tile is waste."""
    return 1 << max(1, rows // groups // 2).bit_length() - 1


def _for_each_tile(visit: Callable[..., Array], result: Array, sizes_N: Array, rows: int) -> Array:
    tile = tile_size(rows, len(sizes_N))
    tiles_N = -(-sizes_N // tile)
    ends_N, tile_ends_N = jnp.cumsum(sizes_N), jnp.cumsum(tiles_N)

    def one_tile(n: Array, result: Array) -> Array:
        group = (tile_ends_N <= n).sum()
        first = (ends_N - sizes_N)[group] + tile * (n - (tile_ends_N - tiles_N)[group])
        start = jnp.minimum(first, rows - tile)  # The last tiles reach back, not past the end.
        rows_T1 = start + jnp.arange(tile)[:, None]
        return visit(result, group, start, (first <= rows_T1) & (rows_T1 < ends_N[group]))

    return jax.lax.fori_loop(0, tile_ends_N[-1], one_tile, result)
