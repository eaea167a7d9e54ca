"""A user's rule: any Optax transformation, applied to each weight by itself."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpt.config import plugins
from jaxpt.config.training import OptimizerConfig
from jaxpt.model.network import Weight
from jaxpt.optim.rules import Group


def group(weight: Weight, config: OptimizerConfig, dtype: str) -> Group:
    name = config.name
    rule = plugins.find("optimizer", name)(**config.options)
    if not isinstance(rule, optax.GradientTransformation):
        raise plugins.mistake("optimizer", name, "must return an optax.GradientTransformation.")
    init, update = (plugins.guarded(function, "optimizer", name) for function in rule)

    def checked(grad: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        direction, new = update(grad, state, params)
        if getattr(direction, "shape", None) != grad.shape or _layout(new) != _layout(state):
            fault = "must give an update shaped as its weight, and a state shaped as before."
            raise plugins.mistake("optimizer", name, fault)
        return direction, new

    return Group(optax.GradientTransformation(init, checked), counts_updates=False)


def _layout(state: Any) -> Any:
    return jax.tree.structure(state), list(map(jnp.shape, jax.tree.leaves(state)))
