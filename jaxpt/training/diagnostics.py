"""Optional metrics that are worked out inside the step: each layer's norms, and users' own."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpt.config import plugins
from jaxpt.model.network import Params, Weight
from jaxpt.runs.folder import OWN_KEYS


def layer_norms(weights: Mapping[str, Weight], **trees: Params) -> dict[str, dict[str, Array]]:
    """By tree, then by weight. A block's weight has one norm for each layer."""

    def norm(name: str, array: Array) -> Array:
        axes = range(1 if weights[name].stack else 0, array.ndim)
        return jnp.sqrt(jnp.square(array).sum(tuple(axes)))

    return {kind: {name: norm(name, tree[name]) for name in tree} for kind, tree in trees.items()}


def plugin_metrics(names: Sequence[str], *trees: Params) -> dict[str, Any]:
    metrics = {}
    for name in names:
        result = plugins.find("metric", name)(*map(dict, trees))
        for key, value in (result if isinstance(result, dict) else {name: result}).items():
            if not isinstance(value, Array | float | int) or jnp.ndim(value):
                raise plugins.mistake("metric", name, "must return a scalar, or a dict of them.")
            if key in OWN_KEYS:
                raise plugins.mistake("metric", name, f"gives {key}, as jaxpt does. Rename it.")
            metrics[key] = jnp.asarray(value)
    return metrics
