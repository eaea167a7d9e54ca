"""Matrix products in 8-bit floats. A factor's scale comes from its own values, so none is kept."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2  # Gradients need range more than digits.


class Scaled(NamedTuple):
    values: Array
    scale: Array


def quantized(x: Array, dtype: Any) -> Scaled:
    """Its largest magnitude becomes the type's. What is not finite spoils the scale, and shows."""
    limit = float(jnp.finfo(dtype).max)
    largest = jnp.maximum(abs(x).max().astype(jnp.float32), 1e-15)
    values = jnp.clip(x.astype(jnp.float32) * (limit / largest), -limit, limit)
    return Scaled(values.astype(dtype), largest / limit)


def dot(a: Array, b: Array, summed: tuple[int, int], dtype: Any) -> Array:
    """Of two matrices or two stacks of them, in any types. `summed` has an axis of each matrix."""
    stack = tuple(range(a.ndim - 2))
    axes = (len(stack) + summed[0],), (len(stack) + summed[1],)
    # By default cuBLASLt sums fp8 in fewer bits, which the long sums of a gradient cannot afford.
    precision = "highest" if GRADIENTS in (a.dtype, b.dtype) else None
    return jax.lax.dot_general(a, b, (axes, (stack, stack)), precision, dtype)


def _product(a: Scaled, b: Scaled, summed: tuple[int, int], dtype: Any) -> Array:
    # bfloat16 has the range for the unscaled sum, so that need not be written out in float32.
    return (dot(a.values, b.values, summed, dtype) * (a.scale * b.scale)).astype(dtype)


@jax.custom_vjp
def matmul(x: Array, weight: Array) -> Array:
    """In x's type. The weight's gradient is float32."""
    return _forward(x, weight)[0]


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Scaled, Scaled]]:
    factors = quantized(x, VALUES), quantized(weight, VALUES)
    return _product(*factors, (1, 0), x.dtype), factors


def _backward(factors: tuple[Scaled, Scaled], dy: Array) -> tuple[Array, Array]:
    (x, weight), rounded = factors, quantized(dy, GRADIENTS)
    return _product(rounded, weight, (1, 1), dy.dtype), _product(x, rounded, (0, 0), jnp.float32)


matmul.defvjp(_forward, _backward)
