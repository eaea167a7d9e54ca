"""AdamW and Muon. Optax does the arithmetic; the state is ours, as named arrays."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax import Array

from jaxpt.config.training import OptimizerConfig
from jaxpt.model.network import Params, Weight

Slots = dict[str, Params]
"""`mean` holds each weight's momentum, and `square` AdamW's second moment."""

_MUON_RMS = 0.2  # About that of an AdamW update, so that both take the same learning rate.


@dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    weights: dict[str, Weight]

    def slot_names(self) -> dict[str, list[str]]:
        adam = [name for name in self.weights if not self._takes_muon(name)]
        return {"mean": list(self.weights), "square": adam}

    def update(
        self, params: Params, slots: Slots, grads: Params, norm: Array, count: Array, lr: Array
    ) -> tuple[Params, Slots]:
        """Apply gradients whose global norm is `norm`, after `count` earlier updates."""
        config = self.config
        scale = jnp.minimum(1, config.clip / (norm + 1e-6)) if config.clip else 1
        updated: Params = {}
        mean: Params = {}
        square: Params = {}
        for name, weight in self.weights.items():
            grad = grads[name] * scale
            if self._takes_muon(name):
                direction, mean[name] = _muon(weight, grad, slots["mean"][name], count)
            else:
                adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
                state = optax.ScaleByAdamState(count, slots["mean"][name], slots["square"][name])
                direction, (_, mean[name], square[name]) = adam.update(grad, state)
            if weight.kind in config.weight_decay_on:
                direction += config.weight_decay * params[name]
            updated[name] = params[name] - lr * direction
        return updated, {"mean": mean, "square": square}

    def _takes_muon(self, name: str) -> bool:
        weight = self.weights[name]
        in_a_block = weight.axes.startswith("L")
        return self.config.name == "muon" and weight.kind == "matrices" and in_a_block


def _muon(weight: Weight, grad: Array, momentum: Array, count: Array) -> tuple[Array, Array]:
    """Each layer's matrix is orthogonalised apart, with its axes split at the arrow."""
    arrow = weight.signature.index("->")
    inputs, outputs = tuple(range(1, arrow)), tuple(range(arrow, len(weight.shape)))
    muon = optax.contrib.scale_by_muon(
        weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(inputs, outputs)
    )
    direction, state = muon.update(grad, muon.init(grad)._replace(count=count, mu=momentum))
    longer_side = max(math.prod(weight.shape[1:arrow]), math.prod(weight.shape[arrow:]))
    return direction * _MUON_RMS * math.sqrt(longer_side), state.mu
