"""Matrix products whose weight gets a float32 gradient: in the activations' type, or in fp8."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

# Earlier releases gather an array to give it a layout. Later ones see through a barrier.
_SHARDS_LAYOUTS = jax.__version_info__ >= (0, 12, 1)

VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2  # Gradients need range more than digits.


@jax.custom_vjp
def matmul(x: Array, weight: Array) -> Array:
    """In x's type. The weight's gradient is float32, and so is its sum over the devices."""
    return x @ weight.astype(x.dtype)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x, weight), (x, weight.astype(x.dtype))


def _backward(factors: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = factors  # Under FSDP the transpose is gathered anew, so no layer stays gathered.
    return dy @ weight.T, transposed_matmul(x, dy)


matmul.defvjp(_forward, _backward)


def transposed_matmul(a_TI: Array, b_TO: Array) -> Array:
    """`a.mT @ b`, in float32.

    On a CPU, a product that reads its left factor by columns is a tenth to a half slower. So there
    the smaller factor is copied, transposed, and put on the left.
    """

    def folded(a_TI: Array, b_TO: Array) -> Array:
        return jnp.einsum("...TI,...TO->...IO", a_TI, b_TO, preferred_element_type=jnp.float32)

    def copied(a_TI: Array, b_TO: Array) -> Array:
        if a_TI.shape[-1] > b_TO.shape[-1]:
            return _transposed_copy(copied(b_TO, a_TI))
        return jnp.matmul(_transposed_copy(a_TI), b_TO, preferred_element_type=jnp.float32)

    return jax.lax.platform_dependent(a_TI, b_TO, cpu=copied, default=folded)


def _transposed_copy(x: Array) -> Array:
    """`x.mT`, in a form that the compiler cannot fold into a product before or after it."""

    def by_rows(x: Array) -> Array:
        if _SHARDS_LAYOUTS:
            return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
        return jax.lax.optimization_barrier(x)

    return by_rows(by_rows(x).mT)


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
def fp8_matmul(x: Array, weight: Array) -> Array:
    """`matmul` in 8-bit floats. A factor's scale comes from its own values, so none is kept."""
    return _fp8_forward(x, weight)[0]


def _fp8_forward(x: Array, weight: Array) -> tuple[Array, tuple[Scaled, Scaled]]:
    factors = quantized(x, VALUES), quantized(weight, VALUES)
    return _product(*factors, (1, 0), x.dtype), factors


def _fp8_backward(factors: tuple[Scaled, Scaled], dy: Array) -> tuple[Array, Array]:
    (x, weight), rounded = factors, quantized(dy, GRADIENTS)
    return _product(rounded, weight, (1, 1), dy.dtype), _product(x, rounded, (0, 0), jnp.float32)


fp8_matmul.defvjp(_fp8_forward, _fp8_backward)
