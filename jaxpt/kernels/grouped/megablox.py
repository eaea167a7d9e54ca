"""Megablox, the Pallas grouped product for TPUs."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from jaxpt.kernels.grouped.product import Groups

WHOLE_TILES = False


def tiling(rows: int, groups: int, is_padded: bool) -> tuple[int, int]:
    """A tile that two groups share is computed for both, so small groups take small tiles."""
    tile = next((n for n in (512, 256) if 4 * n * groups <= rows), 128)
    return tile, -(-rows // tile) * tile


def matmul(
    x_MI: Array,
    weight: Array,
    groups: Groups,
    transposed: bool,
    dtype: Any,
    interpret: bool = False,
) -> Array:
    outputs = weight.shape[1 if transposed else 2]
    tiles = (groups.tile, _block(x_MI.shape[1], 1024), _block(outputs, 1024))
    options = {"transpose_rhs": transposed, "interpret": interpret}
    return gmm(x_MI, weight, groups.sizes_N, dtype, tiles, **options)


def weight_gradient(x_MI: Array, dy_MO: Array, groups: Groups, interpret: bool = False) -> Array:
    # Its blocks of output are float32, so they are half as large.
    tiles = (groups.tile, _block(x_MI.shape[1], 512), _block(dy_MO.shape[1], 1024))
    return tgmm(x_MI.T, dy_MO, groups.sizes_N, jnp.float32, tiles, interpret=interpret)


def _block(width: int, most: int) -> int:
    """The largest multiple of 128 that divides the width, if there is one."""
    return next((n for n in range(most, 0, -128) if width % n == 0), min(width, most))
