"""How tokens get to their experts and back, inside a `shard_map`. No token is dropped.

A device has T tokens with C choices each. Each choice becomes one of M rows, sorted by expert.
With `mesh.expert`, the rows first go to their experts' devices by an all-to-all. Its size is fixed,
so they go in rounds: the first has room for loads that are about even, and as many smaller ones
follow as the busiest pair of devices needs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.devices.mesh import MESH_AXES_OF, shards
from jaxpt.kernels.grouped.product import Grouped, Groups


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
    even = -(-choices // devices)
    return even + even // 8, -(-even // 4)


def later_rounds(chosen_TC: Array, held: int) -> Array:
    """How many follow the first, if each device holds `held` experts. The devices agree on it."""
    first, later = room(chosen_TC.size, shards("N"))
    most = jax.lax.pmax(_counts(chosen_TC // held, shards("N")).max(), MESH_AXES_OF["N"])
    return -(-jnp.maximum(most - first, 0) // later)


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
    group_M = (jnp.arange(groups.rows)[:, None] >= row_ends_N).sum(1)
    sorted_M = jnp.arange(groups.rows) - shift_N[group_M]
    is_used_M = (group_M < count) & (sorted_M < choice_ends_N[group_M])
    choice_M = jnp.where(is_used_M, by_group[sorted_M], group.size)
    return Order(choice_M, jnp.where(has_row, row, groups.rows).reshape(group_TC.shape)), groups


def _counts(group_TC: Array, count: int) -> Array:
    return (group_TC.reshape(-1, 1) == jnp.arange(count)).sum(0)


def _take(x: Array, indexes: Array) -> Array:
    return x.at[indexes].get(mode="fill", fill_value=0)


def _exchanged(x_MD: Array) -> Array:
    return jax.lax.all_to_all(x_MD, MESH_AXES_OF["N"], 0, 0, tiled=True)
