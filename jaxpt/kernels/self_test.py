"""A kernel proves itself on the device at hand, against attention by its definition."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpt.errors import RunError
from jaxpt.kernels import plain
from jaxpt.kernels.kernel import Kernel, Mask

# Relative to the largest value. Rounding gives about a third of this, and a wrong mask about 1.
TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}
_LONGEST_ROW = 4096  # Longer rows would cost the reference too much memory.


def self_test(kernel: Kernel, mask: Mask, *, grouped: bool, options: dict[str, Any]) -> float:
    """The worst error of any variant's output or gradients. One too large stops the run.

    `options` are the step's compiler options, without which a kernel may not even compile.
    """
    length = kernel.seq_len
    if length > _LONGEST_ROW:
        length = max(1, _LONGEST_ROW // (kernel.block or 1)) * (kernel.block or 1)
        if mask.window and length <= mask.window < kernel.seq_len:  # Keep its edge in the row.
            mask = replace(mask, window=length // 2)
    rng = np.random.default_rng(0)
    shapes = [(2, length, heads, kernel.head_size) for heads in (4, 2 if grouped else 4)]
    arrays = [jnp.asarray(rng.normal(size=shapes[n]), kernel.dtype) for n in (0, 1, 1, 0)]
    errors = []
    for capacity in (*kernel.capacities, None):
        variant = replace(kernel, seq_len=length, capacity=capacity)
        segments = awkward_segments(length, capacity or 40) if kernel.masks_documents else None
        error = jax.jit(partial(_error, variant), compiler_options=options)
        errors.append(error(replace(mask, segments=segments), *arrays))
    if not (worst := float(np.max(errors))) <= TOLERANCE[kernel.dtype]:
        other = "" if kernel.name == "xla" else "=xla"
        raise RunError(
            f"The {kernel.name} attention kernel is wrong on this {kernel.chip.name}: it is off "
            f"by {worst:.2g} of the largest value, where rounding explains "
            f"{TOLERANCE[kernel.dtype]:.0g}. Pick another kernel, with compute.attention{other}."
        )
    return worst


def awkward_segments(length: int, documents: int) -> Any:
    """A row with that many documents, of lengths that suit no tile, and a row with only two."""
    lengths = itertools.islice(itertools.cycle([1, 127, 2, 129, 63, 1, 3, 17]), documents - 1)
    rows = [np.cumsum(list(lengths)), np.array([length - 1])]
    return np.stack([starts.searchsorted(np.arange(length), "right") for starts in rows])


def _error(kernel: Kernel, mask: Mask, q: Array, k: Array, v: Array, dy: Array) -> Array:
    def with_gradients(attend: Any, dtype: str) -> list[Array]:
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            y, pull_back = jax.vjp(attend, *(x.astype(dtype) for x in (q, k, v)))
            return [y, *pull_back(dy.astype(dtype))]

    found = with_gradients(partial(kernel, mask=mask), kernel.dtype)
    right = with_gradients(partial(plain.attend, visible_BTS=mask.dense(q.shape[1])), "float32")
    # The inputs are about 1 in size, which is the yardstick where a gradient is all zero.
    errors = [abs(a - b).max() / abs(b).max(initial=1) for a, b in zip(found, right, strict=True)]
    return jnp.stack(errors).max()
