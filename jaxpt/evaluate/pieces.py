"""The log-probabilities of chosen tokens in many short sequences, packed into rows."""

import functools
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.objectives import lay_out
from jaxpt.data.pipeline import eval_batches
from jaxpt.devices.launches import MOST_IN_FLIGHT
from jaxpt.devices.mesh import placed
from jaxpt.infer.model import Model
from jaxpt.kernels.kernel import Kernel
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network

BatchShape = tuple[int, int]
"""The rows in a batch, and the tokens in a row."""


class Piece(NamedTuple):
    """A sequence that sees no other. Each target is predicted at a place in the inputs."""

    inputs: np.ndarray
    places: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        """The room that it takes in a row."""
        return max(len(self.inputs), len(self.targets))


class Scored(NamedTuple):
    piece: Piece
    log_probabilities: np.ndarray
    is_likeliest: np.ndarray


def scored(model: Model, pieces: Iterable[Piece], shape: BatchShape) -> Iterator[Scored]:
    """In the order given. Every host must give the same pieces, and gets all the results."""
    run = _compiled(model.network, model.mesh, model.compute)
    rows, (size, seq_len) = _in_rows(pieces, shape[1]), shape
    running: deque[tuple[list[list[Piece]], Any]] = deque()
    while (some := list(islice(rows, size))) or running:
        if some:
            (batch,) = eval_batches((_laid_out(row, seq_len) for row in some), *shape, model.mesh)
            running.append((some, run(model.params, batch, _places(some, shape))))
            model.between_launches(running[-1][1][0])
        if not some or len(running) > MOST_IN_FLIGHT:
            done, results = running.popleft()
            for row, *values in zip(done, *jax.device_get(results), strict=False):
                ends = np.cumsum([len(piece.targets) for piece in row])
                yield from map(Scored, row, *(np.split(each, ends) for each in values))


def tight_order(pieces: Sequence[Piece], seq_len: int) -> list[int]:
    """The order that leaves rows fullest: each takes the longest piece that still fits."""
    left = sorted(range(len(pieces)), key=lambda number: pieces[number].size)
    sizes, order, room = [pieces[number].size for number in left], [], seq_len
    while left:
        if sizes[0] > room:
            room = seq_len
        at = bisect_right(sizes, room) - 1
        room -= sizes.pop(at)
        order.append(left.pop(at))
    return order


def _in_rows(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    used = 0
    for piece in pieces:
        if used + piece.size > seq_len:
            yield row
            row, used = [], 0
        row.append(piece)
        used += piece.size
    if row:
        yield row


def _laid_out(row: list[Piece], seq_len: int) -> Batch[np.ndarray]:
    inputs, _, targets = (np.concatenate(field, dtype=np.int32) for field in zip(*row, strict=True))
    starts = np.cumsum([len(piece.inputs) for piece in row])
    return lay_out(inputs, inputs, inputs, starts, seq_len)._replace(
        targets=np.pad(targets, (0, seq_len - len(targets))),
        weights=(np.arange(seq_len) < len(targets)).astype(np.float32),
    )


def _places(rows: list[list[Piece]], shape: BatchShape) -> np.ndarray:
    places_BT = np.zeros(shape, np.int32)
    for places_T, row in zip(places_BT, rows, strict=False):
        starts = np.cumsum([0] + [len(piece.inputs) for piece in row])
        own = np.concatenate([piece.places + at for piece, at in zip(row, starts, strict=False)])
        places_T[: len(own)] = own
    return places_BT


@functools.cache
def _compiled(network: Network, mesh: Mesh, compute: Compute) -> Any:
    # Pieces must not see each other, even in a run whose documents do.
    kernel = replace(compute.kernel, masks_documents=True)
    if kernel.module.obstacle(kernel):
        kernel = Kernel(chip=kernel.chip)
    compute = replace(compute, kernel=kernel)
    function = functools.partial(network.log_probabilities, compute=compute)
    return compute.jit(mesh, function, out_shardings=placed(mesh))
