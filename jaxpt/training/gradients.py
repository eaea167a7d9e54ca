"""Gradient accumulation, laid out so that the devices exchange as little as they can."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxpt.devices.mesh import constrain, shards
from jaxpt.model.compute import Compute
from jaxpt.model.layers import per_device
from jaxpt.model.network import Params, Weight


def accumulate(
    loss: Callable[[Params, Any], Any],
    params: Params,
    rows: Any,
    *,
    passes: int,
    weights: dict[str, Weight],
    compute: Compute,
) -> tuple[Any, Params]:
    """The sums, over `passes` micro-batches of `rows`, of what `loss` returns and its gradient.

    A table is gathered once a step, each device sums its own gradient for it, and those meet once.
    Unrolled layers have a gradient each, which is reduced as soon as the backward pass has it.
    """
    split_in = shards("B"), shards("T")
    tables = {
        name: per_device(constrain(params[name].astype(compute.dtype), weight.axes), *split_in)
        for name, weight in weights.items()
        if weight.is_table
    }

    def split(name: str, weight: Weight) -> Any:
        if name in tables:  # Only for its gradient's sake: the compiler never widens the values.
            return tables[name].astype(jnp.float32)
        return list(params[name]) if weight.stack and compute.unroll else params[name]

    def pinned(name: str, grad: Any) -> Any:
        axes = "ZV" if name in tables else weights[name].axes
        if type(grad) is list:
            return [constrain(each, axes[1:]) for each in grad]
        return constrain(grad, axes)

    def joined(name: str, grad: Any) -> Array:
        whole = grad.sum(0) if name in tables else jnp.asarray(grad)
        return constrain(whole, weights[name].axes)

    @jax.jit
    def one_pass(micro_batch: Any) -> Any:
        parts = {name: split(name, weight) for name, weight in weights.items()}
        value, grads = jax.value_and_grad(loss, has_aux=True)(parts, micro_batch)
        return value, {name: pinned(name, grad) for name, grad in grads.items()}

    def by_pass(array: Array) -> Array:
        # Every device's rows are dealt out to the passes, so that none has to move.
        return constrain(array.reshape(-1, passes, *array.shape[1:]).swapaxes(0, 1), "ABT")

    if passes == 1:
        value, grads = one_pass(rows)
    else:
        dealt = jax.tree.map(by_pass, rows)
        like = jax.eval_shape(one_pass, jax.tree.map(lambda array: array[0], dealt))
        (value, grads), _ = jax.lax.scan(
            lambda total, micro_batch: (optax.tree.add(total, one_pass(micro_batch)), None),
            optax.tree.zeros_like(like),
            dealt,
        )
    return value, {name: joined(name, grad) for name, grad in grads.items()}
