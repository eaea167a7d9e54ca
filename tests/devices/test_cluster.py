from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from jaxpt import UserError
from jaxpt.data import loader
from jaxpt.devices import hosts


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "a", "SLURM_NTASKS": "1"}, None),
        ({"SLURM_STEP_NODELIST": "a[1-2]", "SLURM_NTASKS": "2"}, "slurm"),
        ({"JAXPT_CLUSTER": "auto"}, "any"),
    ],
)
def test_only_a_process_that_is_told_to_looks_for_a_cluster(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        hosts.join()
    methods = [call.kwargs.get("cluster_detection_method", "any") for call in initialize.mock_calls]
    assert methods == ([expected] if expected else [])


def test_half_of_the_coordinators_settings_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXPT_COORDINATOR", "127.0.0.1:1234")
    with pytest.raises(UserError, match="Set all of JAXPT_COORDINATOR"):
        hosts.join()


def test_a_host_owns_the_rows_of_its_devices_wherever_they_lie(monkeypatch):
    owned = {"a": (slice(6, 8),), "b": (slice(0, 2),), "tensor twin of b": (slice(0, 2),)}
    sharding = SimpleNamespace(addressable_devices_indices_map=lambda shape: owned)
    monkeypatch.setattr(loader, "placed", lambda mesh, axes: sharding)
    assert loader.own_rows(None, 8) == [0, 1, 6, 7]
