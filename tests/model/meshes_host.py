"""One of two hosts with four devices each. The first saves the outcome of a step on every mesh."""

import sys

import numpy as np

from jaxpt.devices import hosts

hosts.join()

from tests.model.test_meshes import EIGHT_DEVICES, outcome  # noqa: E402  It opens the devices.

for number, mesh in enumerate(EIGHT_DEVICES):
    found = outcome("experts", mesh)
    if hosts.is_first():
        np.savez(f"{sys.argv[1]}/{number}.npz", **found)
