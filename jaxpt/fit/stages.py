"""Fits for a run whose batch size changes. They share a mesh, so that the state stays in place."""

from collections.abc import Iterable

from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.search import Fit, find_fit
from jaxpt.fit.workload import Workload


def fit_batch_sizes(work: Workload, machine: Machine, sizes: Iterable[int]) -> dict[int, Fit]:
    """The smallest batch chooses the mesh."""
    fits: dict[int, Fit] = {}
    for size in sorted(set(sizes)):
        try:
            fits[size] = find_fit(work.but({"train.batch_size": size}), machine)
        except UserError as error:
            if size == work.train.batch_size:
                raise
            raise UserError(f"data.stages: with a batch_size of {size}, {error}") from None
        mesh = fits[size].layout.mesh._asdict()
        work = work.but({f"mesh.{axis}": count for axis, count in mesh.items()})
    return fits
