"""How tokens get to their experts and back, inside a `shard_map`. No token is dropped.

A device has T tokens with C choices each. Each choice becomes one of M rows, sorted by expert.
With `mesh.expert`, the rows first go to their experts' devices by an all-to-all. Its size is fixed,
so they go in rounds: the first has room for loads that are about even, and as many smaller ones
follow as the busiest pair of devices needs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import MESH_AXES_OF, ceil_div, gathered, scattered_sum, shards
from jaxpt.kernels.grouped_matmul import Grouped, Groups
from jaxpt.kernels.matmul import transposed_matmul
from jaxpt.model.layers import activate


class Order(NamedTuple):
    """An index past the end marks a row that is empty, or a choice that has no row."""

    choice_M: Array
    """Which of the T × C choices each row is."""
    row_TC: Array

    # Each of these two is the other's gradient. JAX's own would be a scatter, which is slow.
    def to_rows(self, x_TD: Array) -> Array:
        return _take(x_TD, self.choice_M // self.row_TC.shape[1])

    def to_tokens(self, y_MD: Array) -> Array:
        return _take(y_MD, self.row_TC).sum(1)

    @property
    def by_choice(self) -> "Order":
        """For values of which each choice has its own, as [T × C, 1]."""
        return Order(self.choice_M, self.row_TC.reshape(-1, 1))


class Route(NamedTuple):
    """One round. What a device receives are its tokens, if none travels."""

    sent: Order | None
    received: Order
    groups: Groups

    def send(self, x_TD: Array) -> Array:
        return _exchanged(self.sent.to_rows(x_TD)) if self.sent else x_TD

    def bring_back(self, y_MD: Array) -> Array:
        """From the experts' rows to the sum for each token, on its own device."""
        y = self.received.to_tokens(y_MD)
        return self.sent.to_tokens(_exchanged(y)) if self.sent else y

    @property
    def by_choice(self) -> "Route":
        return Route(self.sent and self.sent.by_choice, self.received.by_choice, self.groups)


def room(choices: int, devices: int) -> tuple[int, int]:
    """The rows that a device may send to each other one: in the first round, and in a later one."""
    even = ceil_div(choices, devices)
    return even + even // 8, ceil_div(even, 4)


def later_rounds(chosen_TC: Array, held: int) -> Array:
    """How many follow the first, if each device holds `held` experts. The devices agree on it."""
    first, later = room(chosen_TC.size, shards("N"))
    most = jax.lax.pmax(_counts(chosen_TC // held, shards("N")).max(), MESH_AXES_OF["N"])
    return ceil_div(jnp.maximum(most - first, 0), later)


def route(chosen_TC: Array, held: int, grouped: Grouped, later_round: Array | None) -> Route:
    """Of the first round, or of a later one, counting those from 0."""
    sent, devices = None, shards("N")
    if devices > 1:
        first, later = room(chosen_TC.size, devices)
        size, skip = (first, 0) if later_round is None else (later, first + later * later_round)
        slots = Groups(jnp.full(devices, size), size, devices * size)
        sent, _ = _arranged(chosen_TC // held, devices, lambda _: slots, skip)
        # An empty row arrives as 0, and so chooses the expert after the last.
        from_the_end = sent.by_choice.to_rows(held - chosen_TC.reshape(-1, 1) % held)
        chosen_TC = held - _exchanged(from_the_end)
    make_room = functools.partial(grouped.groups, most_rows=chosen_TC.size, is_padded=devices > 1)
    return Route(sent, *_arranged(chosen_TC, held, make_room))


def _arranged(
    group_TC: Array, count: int, make_room: Callable[[Array], Groups], skip: Array | int = 0
) -> tuple[Order, Groups]:
    """Each group's room is filled with its choices in their order, after the first `skip`."""
    group, counts_N = group_TC.ravel(), _counts(group_TC, count)
    groups, by_group = make_room(counts_N), jnp.argsort(group)
    choice_ends_N, row_ends_N = jnp.cumsum(counts_N), jnp.cumsum(groups.sizes_N)
    row_starts_N = row_ends_N - groups.sizes_N
    shift_N = row_starts_N - (choice_ends_N - counts_N + skip)  # From a sorted choice to its row.

    row = jnp.argsort(by_group) + shift_N[group]
    has_row = (group < count) & (row_starts_N[group] <= row) & (row < row_ends_N[group])
    group_M = groups.of_rows()
    sorted_M = jnp.arange(groups.rows) - shift_N[group_M]
    is_used_M = (group_M < count) & (sorted_M < choice_ends_N[group_M])
    choice_M = jnp.where(is_used_M, by_group[sorted_M], group.size)
    return Order(choice_M, jnp.where(has_row, row, groups.rows).reshape(group_TC.shape)), groups


def _sum_by_group(x_MU: Array, groups: Groups) -> Array:
    """[N, U], in float32. The rows after the last group may hold anything."""
    is_in_MN = groups.of_rows()[:, None] == jnp.arange(len(groups.sizes_N))
    x_MU = jnp.where(is_in_MN.any(1, keepdims=True), x_MU, 0)
    return transposed_matmul(is_in_MN.astype(x_MU.dtype), x_MU)


def _counts(group_TC: Array, count: int) -> Array:
    return (group_TC.reshape(-1, 1) == jnp.arange(count)).sum(0)


def _take(x: Array, indexes: Array) -> Array:
    return x.at[indexes].get(mode="fill", fill_value=0)


def _exchanged(x_MD: Array) -> Array:
    return jax.lax.all_to_all(x_MD, MESH_AXES_OF["N"], 0, 0, tiled=True)


# The routed experts' feed-forward on one device.
#
# Its gradient is written out, because JAX cannot differentiate a loop of unknown length, and so
# that a layer's weights are gathered once each way and do not stay gathered in between.

AXES = {"gate": "NDU", "up": "NDU", "down": "NUD", "gate_bias": "NU", "up_bias": "NU"}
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
        projected: dict[str, Array] = {
            name: self.grouped.matmul(x_MD, weights[name], way.groups, backward=False)
            for name in ("gate", "up")
            if name in weights
        }
        if "up_bias" in weights:
            group_M = way.groups.of_rows()
            projected = {n: y + _take(weights[f"{n}_bias"], group_M) for n, y in projected.items()}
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
        if "up_bias" in weights:
            d_weights |= {f"{n}_bias": _sum_by_group(d, way.groups) for n, d in d_projected.items()}
        d_weights["down"] = for_weight(hidden_MU, dy_MD)
        dx_MD: Any = sum(back(each, weights[name]) for name, each in d_projected.items())
        return d_weights, way.bring_back(dx_MD), way.by_choice.bring_back(d_gates_M1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix(layer: FeedForward, own: Weights, tokens: Tokens) -> Array:
    """Each token's weighted sum over its experts, from this device's shards of the weights."""
    return _forward(layer, own, tokens)[0]


def _forward(layer: FeedForward, own: Weights, tokens: Tokens) -> tuple[Array, Any]:
    own = {name: shard.astype(tokens.x_TD.dtype) for name, shard in own.items()}
    weights = _along_the_width(gathered, own)
    first = layer.begin(weights, tokens, None)
    y_TD = _over_rounds(functools.partial(layer.output, weights), layer, weights, tokens, first)
    return y_TD, (own, tokens, first)


def _backward(layer: FeedForward, kept: Any, dy_TD: Array) -> tuple[Weights, Any]:
    # Without the barrier, the compiler would keep what the forward pass gathered.
    (own, tokens, first), dy_TD = jax.lax.optimization_barrier((kept, dy_TD))
    weights = _along_the_width(gathered, own)
    gradients = functools.partial(layer.gradients, weights, dy_TD=dy_TD)
    d_weights, dx_TD, d_gates = _over_rounds(gradients, layer, weights, tokens, first)
    d_own = _along_the_width(scattered_sum, d_weights)
    return d_own, tokens._replace(
        x_TD=dx_TD, chosen_TC=None, gates_TC=d_gates.reshape(tokens.gates_TC.shape)
    )


mix.defvjp(_forward, _backward)


def _along_the_width(collective: Callable[[Array, str, str], Array], weights: Weights) -> Weights:
    """FSDP splits only that axis, so it leaves a bias whole."""
    return {
        name: collective(array, AXES[name], "D") if "D" in AXES[name] else array
        for name, array in weights.items()
    }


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
