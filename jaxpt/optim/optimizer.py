"""What every update rule shares: clipping, weight decay, the rate, and names for its state."""

import importlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.config.plugins import is_registered
from jaxpt.config.training import OptimizerConfig
from jaxpt.model.network import Params, Weight
from jaxpt.optim.groups import Rates, rates_of
from jaxpt.optim.rules import Group
from jaxpt.optim.transfer import for_batch, for_width

OptimizerState = dict[str, Params]
"""As it is saved: by the name of a field of the rules' states, then by the weight's name."""

_SAVED_AS = {"mu": "mean", "nu": "square"}


@dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    weights: dict[str, Weight]
    dtype: str = "float32"
    batch_tokens: int | None = None
    missed_updates: dict[str, int] = field(default_factory=dict)
    """By weight, the updates of earlier runs in which it was frozen. Its own count lacks them."""

    @cached_property
    def groups(self) -> dict[str, Group]:
        file = "plugin" if is_registered("optimizer", self.config.name) else self.config.name
        rule = importlib.import_module(f"jaxpt.optim.rules.{file}")
        groups = {name: rule.group(w, self.config, self.dtype) for name, w in self.weights.items()}
        return for_width(groups, self.weights, self.config.base_width)

    @cached_property
    def rates(self) -> dict[str, Rates]:
        rates = rates_of(self.config, self.weights)
        return for_batch(rates, self.batch_tokens, self.config.base_batch_tokens)

    @cached_property
    def trained(self) -> list[str]:
        """The weights that are not frozen. The others keep their state too, for a branch."""
        return [name for name, rates in self.rates.items() if rates.lr_scale]

    def init(self, params: Params) -> OptimizerState:
        return self._named({name: g.rule.init(params[name]) for name, g in self.groups.items()})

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
        updated, states = dict(params), {}
        for name, group in self.groups.items():
            own_count = count - self.missed_updates.get(name, 0)
            states[name] = self._unnamed(group.rule.init(params[name]), state, name, own_count)
            lr_scale, weight_decay = self.rates[name]
            if not lr_scale:
                continue
            direction: Any
            direction, states[name] = group.rule.update(
                grads[name] * clipping, states[name], params[name]
            )
            direction *= group.lr_scale
            if weight_decay:
                direction += weight_decay * params[name]
            updated[name] = params[name] - lr * lr_scale * direction
        return updated, self._named(states)

    def _field(self, name: str, path: Any) -> str | None:
        """None for a rule's count of updates, which the run keeps once for all."""
        parts = jax.tree_util.keystr(path, simple=True, separator=" ").split() or ["state"]
        if parts[-1] == "count" and self.groups[name].counts_updates:
            return None
        return "_".join(_SAVED_AS.get(part, part) for part in parts)

    def _named(self, states: dict[str, Any]) -> OptimizerState:
        named: OptimizerState = {}
        for name, state in states.items():
            for path, leaf in jax.tree.leaves_with_path(state):
                if saved_as := self._field(name, path):
                    named.setdefault(saved_as, {})[name] = (
                        jax.random.key_data(leaf) if _is_key(leaf) else leaf
                    )
        return named

    def _unnamed(self, like: Any, named: OptimizerState, name: str, count: Array) -> Any:
        def leaf(path: Any, own: Any) -> Any:
            saved = named[saved_as][name] if (saved_as := self._field(name, path)) else count
            if _is_key(own):
                return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(own))
            return saved

        return jax.tree.map_with_path(leaf, like)


def _is_key(leaf: Any) -> bool:
    """A random key is saved as its bits."""
    return isinstance(leaf, Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
