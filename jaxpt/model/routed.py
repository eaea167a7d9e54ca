"""The routed experts' feed-forward on one device, inside a `shard_map`.

Its gradient is written out, because JAX cannot differentiate a loop of unknown length, and so that
a layer's weights are gathered once each way and do not stay gathered in between.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import gathered, scattered_sum, shards
from jaxpt.kernels.grouped.product import Grouped
from jaxpt.model.dispatch import Route, later_rounds, route
from jaxpt.model.mlp import activate

AXES = {"gate": "NDU", "up": "NDU", "down": "NUD"}
Weights = dict[str, Array]


class Tokens(NamedTuple):
    x_TD: Array
    chosen_TC: Array
    gates_TC: Array


class Round(NamedTuple):
    """What a round's first products leave, for the last one and for the backward pass."""

    route: Route
    received: Array
    gates_M1: Array
    projected: dict[str, Array]


@dataclass(frozen=True)
class FeedForward:
    activation: str
    grouped: Grouped

    def begin(self, weights: Weights, tokens: Tokens, later_round: Array | None) -> Round:
        way = route(tokens.chosen_TC, len(weights["up"]), self.grouped, later_round)
        received, gates = way.send(tokens.x_TD), way.by_choice.send(tokens.gates_TC.reshape(-1, 1))
        x_MD = way.received.to_rows(received)
        projected = {
            name: self.grouped.matmul(x_MD, weights[name], way.groups, backward=False)
            for name in weights
            if name != "down"
        }
        return Round(way, received, way.received.by_choice.to_rows(gates), projected)

    def hidden(self, projected: dict[str, Array], gates_M1: Array) -> Array:
        # Weighted here, so that the backward pass need not keep each expert's output.
        up = projected["up"]
        return (activate(self.activation, up, projected.get("gate")) * gates_M1).astype(up.dtype)

    def output(self, weights: Weights, begun: Round) -> Array:
        hidden_MU, way = self.hidden(begun.projected, begun.gates_M1), begun.route
        y_MD = self.grouped.matmul(hidden_MU, weights["down"], way.groups, backward=False)
        return way.bring_back(y_MD)

    def gradients(self, weights: Weights, begun: Round, dy_TD: Array) -> Any:
        """For the weights, x and the gates."""
        way = begun.route
        back = functools.partial(self.grouped.matmul, groups=way.groups, backward=True)
        for_weight = functools.partial(self.grouped.weight_gradient, groups=way.groups)
        x_MD, dy_MD = (way.received.to_rows(each) for each in (begun.received, way.send(dy_TD)))
        hidden_MU, pull_back = jax.vjp(self.hidden, begun.projected, begun.gates_M1)
        d_projected, d_gates_M1 = pull_back(back(dy_MD, weights["down"]))
        d_weights = {name: for_weight(x_MD, each) for name, each in d_projected.items()}
        d_weights["down"] = for_weight(hidden_MU, dy_MD)
        dx_MD: Any = sum(back(each, weights[name]) for name, each in d_projected.items())
        return d_weights, way.bring_back(dx_MD), way.by_choice.bring_back(d_gates_M1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix(layer: FeedForward, own: Weights, tokens: Tokens) -> Array:
    """Each token's weighted sum over its experts, from this device's shards of the weights."""
    return _forward(layer, own, tokens)[0]


def _forward(layer: FeedForward, own: Weights, tokens: Tokens) -> tuple[Array, Any]:
    own = {name: shard.astype(tokens.x_TD.dtype) for name, shard in own.items()}
    weights = _gathered(own)
    first = layer.begin(weights, tokens, None)
    y_TD = _over_rounds(functools.partial(layer.output, weights), layer, weights, tokens, first)
    return y_TD, (own, tokens, first)


def _backward(layer: FeedForward, kept: Any, dy_TD: Array) -> tuple[Weights, Any]:
    # Without the barrier, the compiler would keep what the forward pass gathered.
    (own, tokens, first), dy_TD = jax.lax.optimization_barrier((kept, dy_TD))
    weights = _gathered(own)
    gradients = functools.partial(layer.gradients, weights, dy_TD=dy_TD)
    d_weights, dx_TD, d_gates = _over_rounds(gradients, layer, weights, tokens, first)
    d_own = {name: scattered_sum(each, AXES[name], "D") for name, each in d_weights.items()}
    return d_own, tokens._replace(
        x_TD=dx_TD, chosen_TC=None, gates_TC=d_gates.reshape(tokens.gates_TC.shape)
    )


mix.defvjp(_forward, _backward)


def _gathered(own: Weights) -> Weights:
    return {name: gathered(shard, AXES[name], "D") for name, shard in own.items()}


def _over_rounds(
    term: Callable[[Round], Any], layer: FeedForward, weights: Weights, tokens: Tokens, first: Round
) -> Any:
    """The sum of `term`. Only the first round is kept for the backward pass: it redoes the rest."""

    def add_round(number: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, term(layer.begin(weights, tokens, number)))

    if shards("N") == 1:
        return term(first)
    rounds = later_rounds(tokens.chosen_TC, len(weights["up"]))
    return jax.lax.fori_loop(0, rounds, add_round, term(first))
