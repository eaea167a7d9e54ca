"""Fits for a run whose batch size changes. They share a mesh, so that the state stays in place."""

import math
from collections.abc import Collection
from dataclasses import replace

from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.cores import over_cores
from jaxpt.fit.search import Fit, Rehearsal, find_fit
from jaxpt.fit.workload import Workload


def fit_batch_sizes(
    work: Workload, machine: Machine, sizes: Collection[int], rehearsal: Rehearsal | None = None
) -> dict[int, Fit]:
    """The smallest batch chooses the mesh. Evaluations take its layout, and are rehearsed in it."""
    fits: dict[int, Fit] = {}
    if machine.cores:  # Every batch must split over those that are taken.
        _, shared = over_cores(work.but({"train.batch_size": math.gcd(*sizes)}), machine)
        machine = replace(machine, cores=shared.devices)
    for size in sorted(set(sizes)):
        try:
            stage = work.but({"train.batch_size": size})
            fits[size] = find_fit(stage, machine, None if fits else rehearsal)
        except UserError as error:
            if size == work.train.batch_size:
                raise
            raise UserError(f"data.stages: with a batch_size of {size}, {error}") from None
        mesh = fits[size].layout.mesh._asdict()
        work = work.but({f"mesh.{axis}": count for axis, count in mesh.items()})
    return fits
