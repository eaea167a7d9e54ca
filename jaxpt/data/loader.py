"""Reads batches ahead of the step, each host only the rows that its devices own."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import grain
import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.batches import Batches
from jaxpt.data.mixture import Draw
from jaxpt.devices.mesh import placed

_STEPS_PLANNED = 256  # The mixture runs this far ahead; grain then reads those steps in order.
_STEPS_READ_AHEAD = 4


class Loaded(NamedTuple):
    step: int
    batch: Batch[Array]
    most_segments: int | None
    """The same on every host. It is counted only when a kernel needs it."""


def own_rows(mesh: Mesh, batch_size: int) -> list[int]:
    """The rows on this host's devices. They need not be adjacent, or differ between hosts."""
    slices = placed(mesh, "B").addressable_devices_indices_map((batch_size,)).values()
    return sorted({row for index in slices if index for row in range(batch_size)[index[0]]})


def to_devices(own: Batch[np.ndarray], mesh: Mesh, batch_size: int) -> Batch[Array]:
    """The global batch, from this host's rows of it."""
    shape = (batch_size, own.inputs.shape[1])
    return Batch(
        *(jax.make_array_from_process_local_data(placed(mesh, "BT"), a, shape) for a in own)
    )


def load(
    batches: Batches, steps: range, mesh: Mesh, *, count_segments: bool = False
) -> Iterator[Loaded]:
    own = own_rows(mesh, batches.batch_size)
    # More threads only fight for the interpreter, unless they are waiting for a network.
    remote = any(rows.store.remote for rows in batches.sources.values())
    ahead = 32 if remote else _STEPS_READ_AHEAD
    options = grain.ReadOptions(num_threads=ahead if remote else 1, prefetch_buffer_size=ahead)

    def read(planned: tuple[int, list[Draw]]) -> Loaded:
        step, draws = planned
        batch = to_devices(batches.read([draws[row] for row in own]), mesh, batches.batch_size)
        return Loaded(step, batch, batches.most_segments(draws) if count_segments else None)

    plan = zip(steps, batches.mixture.steps_from(steps.start), strict=False)
    while stretch := list(islice(plan, _STEPS_PLANNED)):
        yield from grain.MapDataset.source(stretch).map(read).to_iter_dataset(options)
