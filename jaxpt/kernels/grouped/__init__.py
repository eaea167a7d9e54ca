"""Grouped matrix products: M rows that are sorted into N groups, each with its own matrix.

`jax.lax.ragged_dot` multiplies every row by every matrix, except on TPUs. A kernel is one file:

- `tiling(rows, groups, is_padded)`: the rows of a tile, and of a buffer for any such groups;
- `WHOLE_TILES`: whether each group must be padded to whole tiles;
- `matmul(x_MI, weight, groups, transposed, dtype)`: [M, O], from [N, I, O] or from [N, O, I].
  Rows after the last group may hold anything;
- `weight_gradient(x_MI, dy_MO, groups)`: [N, I, O], in float32.
"""
