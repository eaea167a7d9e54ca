"""One of two hosts with four devices each. Prints the sequences that it read, and whole batches."""

import json

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxpt.data.pipeline import train_batches
from jaxpt.devices import hosts
from jaxpt.devices.mesh import MeshShape
from tests.data.stores import batches_of, interleaved_documents

hosts.join()
a, b = ([device for device in jax.devices() if device.process_index == n] for n in (0, 1))
# Each pair of devices shares two sequences: host 0 has the first pair and the last.
grid = np.array([a[:2], b[:2], b[2:], a[2:]]).reshape(2, 2, 2)
mesh = Mesh(grid.reshape(*grid.shape, *[1] * (len(MeshShape._fields) - 3)), MeshShape._fields)
batches, read = batches_of({"main": interleaved_documents()}, batch_size=8), []
sequences = batches.sequences
batches.sequences = lambda draws: read.extend(index for _, index in draws) or sequences(draws)

loaded = list(train_batches(batches, range(1, 13), mesh, count_segments=True))
targets = [multihost_utils.process_allgather(each.batch.targets, tiled=True) for each in loaded]
found = {"read": sorted(read), "most_segments": [each.most_segments for each in loaded]}
print(json.dumps(found | {"targets": np.stack(targets).tolist()}))
