"""One of two hosts with four devices each. Prints the rows that it read, and the whole batch."""

import json

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.data.pipeline import to_devices
from jaxpt.devices import cluster

cluster.join()
a, b = ([device for device in jax.devices() if device.process_index == n] for n in (0, 1))
# Each pair of devices shares two rows: host 0 has the first pair and the last.
grid = np.array([a[:2], b[:2], b[2:], a[2:]]).reshape(2, 2, 2)
read = []


def row(number):
    read.append(number)
    return Batch(*[np.full(3, 10 * number + field, np.int32) for field in range(5)])


batch = to_devices(row, (8, 3), Mesh(grid, ("data", "fsdp", "tensor")))
targets = multihost_utils.process_allgather(batch.targets, tiled=True)
print(json.dumps({"read": sorted(read), "targets": targets[:, 0].tolist()}))
