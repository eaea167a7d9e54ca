"""What every update rule shares: clipping, weight decay, the rate, and names for its state."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.config.training import OptimizerConfig
from jaxpt.model.network import Params, Weight
from jaxpt.optim.rules import Group

OptimizerState = dict[str, Params]
"""As it is saved: by the name of a field of the rules' states, then by the weight's name."""

_SAVED_AS = {"mu": "mean", "nu": "square"}


@dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    weights: dict[str, Weight]
    dtype: str = "float32"

    @cached_property
    def groups(self) -> dict[str, Group]:
        rule = importlib.import_module(f"jaxpt.optim.rules.{self.config.name}")
        return {name: rule.group(w, self.config, self.dtype) for name, w in self.weights.items()}

    def init(self, params: Params) -> OptimizerState:
        return _named({name: group.rule.init(params[name]) for name, group in self.groups.items()})

    def update(
        self,
        params: Params,
        state: OptimizerState,
        grads: Params,
        norm: Array,
        count: Array,
        lr: Array,
    ) -> tuple[Params, OptimizerState]:
        """Apply gradients whose global norm is `norm`, after `count` earlier updates."""
        config = self.config
        clipping = jnp.minimum(1, config.clip / (norm + 1e-6)) if config.clip else 1
        updated, states = {}, {}
        for name, (rule, lr_scale) in self.groups.items():
            own = _unnamed(rule.init(params[name]), state, name, count)
            direction: Any
            direction, states[name] = rule.update(grads[name] * clipping, own, params[name])
            direction *= lr_scale
            if self.weights[name].kind in config.weight_decay_on:
                direction += config.weight_decay * params[name]
            updated[name] = params[name] - lr * direction
        return updated, _named(states)


def _field(path: Any) -> str | None:
    """None for a rule's count of updates, which the run keeps once for all."""
    parts = jax.tree_util.keystr(path, simple=True, separator=" ").split()
    return None if parts[-1] == "count" else "_".join(_SAVED_AS.get(part, part) for part in parts)


def _named(states: dict[str, Any]) -> OptimizerState:
    named: OptimizerState = {}
    for name, state in states.items():
        for path, leaf in jax.tree.leaves_with_path(state):
            if field := _field(path):
                named.setdefault(field, {})[name] = leaf
    return named


def _unnamed(like: Any, named: OptimizerState, name: str, count: Array) -> Any:
    return jax.tree.map_with_path(
        lambda path, _: named[field][name] if (field := _field(path)) else count, like
    )
