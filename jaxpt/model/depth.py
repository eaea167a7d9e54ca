"""Going through the layers: unrolled, or in a loop.

`layer(x, context, own)` gives the next x and a dictionary of extras, and `contexts` repeats through
the depth. `stacked` holds each layer's `own`. Where layers differ, a stack has an entry only for
those that have the part: the others get None for it. Each extra is stacked in the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import shards
from jaxpt.model.attention import Context
from jaxpt.model.geometry import has_part

Stacks = dict[str, Any]
Layer = Callable[[Array, Context, Any], tuple[Array, Stacks]]


def unrolled(
    layer: Layer, x: Array, contexts: Sequence[Context], stacked: Any, periods: int
) -> tuple[Array, Stacks]:
    """A weight may come as a list with an array for each layer, and then so does its gradient."""
    contexts = list(contexts) * periods
    owns = _unstacked(stacked, contexts)
    extras: dict[str, list[Any]] = {}
    for n, context in enumerate(contexts):
        if n + 1 < len(owns) and shards("Z") > 1:
            x, owns[n + 1] = _gradients_together((x, owns[n + 1]))
        x, extra = layer(x, context, owns[n])
        for name, value in extra.items():
            extras.setdefault(name, []).append(value)
    return x, {name: jax.tree.map(lambda *a: jnp.stack(a), *each) for name, each in extras.items()}


def scanned(
    layer: Layer, x: Array, contexts: Sequence[Context], stacked: Any, periods: int
) -> tuple[Array, Stacks]:
    """The loop's body is one period of the pattern."""
    by_period = jax.tree.map(lambda each: each.reshape(periods, -1, *each.shape[1:]), stacked)
    x, extras = jax.lax.scan(lambda x, own: unrolled(layer, x, contexts, own, 1), x, by_period)
    return x, jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), extras)


def _unstacked(stacked: Any, contexts: Sequence[Context]) -> list[Any]:
    leaves, structure = jax.tree.flatten_with_path(stacked, lambda node: type(node) is list)
    stacks = [
        (jax.tree_util.keystr(path, simple=True, separator="."), iter(stack))
        for path, stack in leaves
    ]
    layers = ([next(s) if has_part(c.spec, name) else None for name, s in stacks] for c in contexts)
    return [jax.tree.unflatten(structure, own) for own in layers]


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
