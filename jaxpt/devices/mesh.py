"""The mesh, and the table that says how each axis of an array is spread over it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

MESH_AXES_OF = {
    "B": ("data", "fsdp"),  # batch
    "T": (),  # position in the sequence
    "D": ("fsdp",),  # model width
    "E": (),  # model width, where it is the second of two
    "F": ("tensor",),  # feed-forward width
    "U": ("tensor",),  # feed-forward width of one expert
    "W": ("tensor",),  # feed-forward width of the shared expert
    "N": (),  # experts
    "R": (),  # the router's logits, one for each expert
    "H": ("tensor",),  # query heads
    "G": ("tensor",),  # key/value heads
    "K": (),  # width of one head
    "V": ("tensor",),  # vocabulary
    "P": (),  # rows of the position table
    "Y": (),  # rows of the token-type table
    "L": (),  # layers
    "A": (),  # passes that accumulate, or chunks of the loss
}


class MeshShape(NamedTuple):
    data: int = 1
    fsdp: int = 1
    tensor: int = 1

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp


def make_mesh(shape: MeshShape, devices: Sequence[Any]) -> Mesh:
    """Arrange devices so that only `data` crosses the slow links between slices."""
    slices = count_slices(devices)
    if slices > 1:
        within = shape._replace(data=shape.data // slices)
        grid = mesh_utils.create_hybrid_device_mesh(
            within, (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MeshShape._fields, axis_types=(AxisType.Auto,) * 3)


def count_slices(devices: Sequence[Any]) -> int:
    # JAX calls each GPU host a slice too, but FSDP across GPU hosts is usual.
    return len({getattr(d, "slice_index", 0) for d in devices if d.platform == "tpu"}) or 1


def partition(axes: str) -> PartitionSpec:
    """Map axis letters to the mesh. The leftmost letter to ask for a mesh axis gets it."""
    taken: set[str] = set()
    spec = []
    for letter in axes:
        spec.append(tuple(name for name in MESH_AXES_OF[letter] if name not in taken))
        taken.update(MESH_AXES_OF[letter])
    return PartitionSpec(*spec)


def placed(mesh: Mesh, axes: str = "") -> NamedSharding:
    return NamedSharding(mesh, partition(axes))


def shards(letter: str) -> int:
    """Into how many parts the current mesh splits an axis."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes.get(name, 1) for name in MESH_AXES_OF[letter])


def constrain(x: Array, axes: str) -> Array:
    """Pin an activation's layout. A batch too small to split, as in sampling, stays whole."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    spec = [
        names if size % shards(letter) == 0 else None
        for letter, names, size in zip(axes, partition(axes), x.shape, strict=False)
    ]
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))


def gathered(shard: Array, axes: str, letter: str) -> Array:
    """Inside a `shard_map`, an array with one of its axes made whole."""
    if shards(letter) == 1:
        return shard
    return jax.lax.all_gather(shard, MESH_AXES_OF[letter], axis=axes.index(letter), tiled=True)


def scattered_sum(whole: Array, axes: str, letter: str) -> Array:
    """The gradient of `gathered`: this device's shard of the sum over the devices."""
    if shards(letter) == 1:
        return whole
    names, axis = MESH_AXES_OF[letter], axes.index(letter)
    return jax.lax.psum_scatter(whole, names, scatter_dimension=axis, tiled=True)


def by_layer(function: Callable[[Array], Array], stacked: Array, axes: str) -> Array:
    """Apply a function that needs whole weights to a stack of sharded ones, gathering none.

    The devices trade their shards of every layer for all of a few layers, and trade back.
    """
    mesh, spec = jax.sharding.get_abstract_mesh(), partition(axes)
    if mesh.size <= 1:
        return function(stacked)
    trades = [(name, axis) for axis, letter in enumerate(axes) for name in MESH_AXES_OF[letter]]
    copies = tuple(name for name in mesh.axis_names if name not in dict(trades))

    def on_whole_layers(x: Array) -> Array:
        for name, axis in trades:
            x = jax.lax.all_to_all(x, name, 0, axis, tiled=True)
        x = function(x)
        for name, axis in reversed(trades):
            x = jax.lax.all_to_all(x, name, axis, 0, tiled=True)
        return x

    layers, split = len(stacked), PartitionSpec(copies, *spec[1:])
    padded = jnp.pad(stacked, [(0, -layers % mesh.size)] + [(0, 0)] * (stacked.ndim - 1))
    done = jax.shard_map(on_whole_layers, in_specs=split, out_specs=split)(padded)
    return constrain(done, axes)[:layers]
