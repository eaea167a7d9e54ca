from unittest import mock

import jax
import pytest

from jaxpt import UserError
from jaxpt.devices import cluster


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
        cluster.join()
    methods = [call.kwargs.get("cluster_detection_method", "any") for call in initialize.mock_calls]
    assert methods == ([expected] if expected else [])


def test_half_of_the_coordinators_settings_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXPT_COORDINATOR", "127.0.0.1:1234")
    with pytest.raises(UserError, match="Set all of JAXPT_COORDINATOR"):
        cluster.join()
