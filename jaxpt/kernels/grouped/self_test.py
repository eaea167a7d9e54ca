"""A grouped product proves itself on the device at hand, against NumPy's product for each group."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpt.errors import RunError
from jaxpt.kernels.grouped.product import Grouped, Groups
from jaxpt.kernels.self_test import TOLERANCE

_COUNTS = ([1, 0, 513, 127, 300], [0, 0, 0, 1024, 0])  # They suit no tile, or leave groups empty.
_WIDEST = 2048


def self_test(
    grouped: Grouped, widths: tuple[int, int], dtype: str, options: dict[str, Any]
) -> float:
    """The worst error of the product and its two gradients. One too large stops the run."""

    @partial(jax.jit, compiler_options=options)
    def products(x: Array, dy: Array, weight: Array, groups: Groups) -> list[Array]:
        return [
            grouped.matmul(x, weight, groups, backward=False),
            grouped.matmul(dy, weight, groups, backward=True),
            grouped.weight_gradient(x, dy, groups),
        ]

    rng, errors = np.random.default_rng(0), []
    inputs, outputs = (min(width, _WIDEST) for width in widths)
    for counts in _COUNTS:
        groups = grouped.groups(jnp.array(counts), 1024)
        shapes = [(groups.rows, inputs), (groups.rows, outputs), (len(counts), inputs, outputs)]
        # Every type holds these numbers exactly, so fp8 needs no wider tolerance.
        x, dy, weight = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
        found = products(*(jnp.asarray(each, dtype) for each in (x, dy, weight)), groups)
        y, dx, d_weight = (np.asarray(each, np.float32) for each in found)
        sizes = np.asarray(groups.sizes_N)
        for n, end in enumerate(np.cumsum(sizes)):
            own = slice(end - sizes[n], end)
            right = x[own] @ weight[n], dy[own] @ weight[n].T, x[own].T @ dy[own]
            for a, b in zip((y[own], dx[own], d_weight[n]), right, strict=True):
                errors.append(abs(a - b).max(initial=0) / abs(b).max(initial=1))
    if not (worst := float(np.max(errors))) <= TOLERANCE[dtype]:
        raise RunError(
            f"The {grouped.name} product for experts is wrong on this device: it is off by "
            f"{worst:.2g} of the largest value, where rounding explains {TOLERANCE[dtype]:.0g}. "
            f"Pick another, with compute.experts={'batched' if grouped.name == 'loop' else 'loop'}."
        )
    return worst
