"""Going through the layers: unrolled, or in a loop.

`layer(x, context, own)` gives the next x and its extras. `stacked` holds each layer's `own`, and
`contexts` repeats through the depth.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import shards

Layer = Callable[[Array, Any, Any], tuple[Array, Any]]


def unrolled(layer: Layer, x: Array, contexts: Sequence[Any], stacked: Any) -> tuple[Array, Any]:
    """A weight may come as a list with an array for each layer, and then so does its gradient."""

    def is_list(node: Any) -> bool:
        return type(node) is list

    leaves, structure = jax.tree.flatten(stacked, is_leaf=is_list)
    owns = [jax.tree.unflatten(structure, each) for each in zip(*leaves, strict=True)]
    extras = []
    for n in range(len(owns)):
        if n + 1 < len(owns) and shards("B") > 1:
            x, owns[n + 1] = _gradients_together((x, owns[n + 1]))
        x, extra = layer(x, contexts[n % len(contexts)], owns[n])
        extras.append(extra)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *extras)


def scanned(layer: Layer, x: Array, contexts: Sequence[Any], stacked: Any) -> tuple[Array, Any]:
    """The loop's body is one period of the pattern."""
    periods = jax.tree.map(lambda each: each.reshape(-1, len(contexts), *each.shape[1:]), stacked)
    x, extras = jax.lax.scan(lambda x, period: unrolled(layer, x, contexts, period), x, periods)
    return x, jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), extras)


@jax.custom_vjp
def _gradients_together(arrays: Any) -> Any:
    """The same arrays. In the backward pass, nothing goes on until all of their gradients are in.

    That gives a layer's gradients one more layer's time to be reduced over the devices. The
    compiler would leave every reduction for the end, where no work is left to hide it behind.
    """
    return arrays


_gradients_together.defvjp(
    lambda arrays: (arrays, None), lambda _, grads: (jax.lax.optimization_barrier(grads),)
)
