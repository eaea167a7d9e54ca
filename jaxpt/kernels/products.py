"""The product that sums over tokens, as the gradient of a weight, a key or a value does."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

# Earlier releases gather an array to give it a layout. Later ones see through a barrier.
_SHARDS_LAYOUTS = jax.__version_info__ >= (0, 12, 1)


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
