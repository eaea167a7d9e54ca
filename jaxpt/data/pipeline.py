"""From rows to batches on the devices. In training, a host reads only the rows that it owns."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.batches import Batches
from jaxpt.data.objectives import blank, stack
from jaxpt.devices.mesh import placed

# More threads only fight for the interpreter, unless they are waiting for a network.
_LOCAL = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
_REMOTE = grain.ReadOptions(num_threads=32, prefetch_buffer_size=32)


class StepBatch(NamedTuple):
    step: int
    batch: Batch[Array]
    most_segments: int | None
    """The same on every host. It is counted only when a kernel needs it."""


def train_batches(
    batches: Batches, steps: range, mesh: Mesh, *, count_segments: bool = False
) -> Iterable[StepBatch]:
    """The batches of `steps`, read ahead."""

    def read(step: int) -> StepBatch:
        draws = batches.mixture.draws(step)
        shape = (len(draws), batches.objective.seq_len)
        batch = to_devices(lambda number: batches.row(draws[number]), shape, mesh)
        return StepBatch(step, batch, batches.most_segments(draws) if count_segments else None)

    remote = any(rows.store.remote for rows in batches.sources.values())
    return grain.MapDataset.source(steps).map(read).to_iter_dataset(_REMOTE if remote else _LOCAL)


def eval_batches(
    rows: Iterator[Batch[np.ndarray]], size: int, mesh: Mesh
) -> Iterator[Batch[Array]]:
    """`size` rows at a time. The last batch is filled with blank rows."""
    while some := list(islice(rows, size)):
        seq_len = len(some[0].inputs)
        some += [blank(seq_len)] * (size - len(some))
        yield to_devices(some.__getitem__, (size, seq_len), mesh)


def to_devices(
    row: Callable[[int], Batch[np.ndarray]], shape: tuple[int, int], mesh: Mesh
) -> Batch[Array]:
    """The global batch. `row` is asked once for each row on this host's devices, and no other."""

    @functools.cache
    def shard(numbers: range) -> Batch[np.ndarray]:
        return stack([row(number) for number in numbers])

    def part(field: int, index: Any) -> np.ndarray:
        return shard(range(shape[0])[index[0]])[field][:, index[1]]

    parts = (functools.partial(part, field) for field in range(len(Batch._fields)))
    return Batch(*(jax.make_array_from_callback(shape, placed(mesh, "BT"), each) for each in parts))
