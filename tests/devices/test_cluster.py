from unittest import mock

import jax
import pytest

from jaxpt import UserError
from jaxpt.devices import hosts


def joined_with(monkeypatch, **variables):
    """The arguments of each call that JAX gets."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        hosts.join()
    return [call.kwargs for call in initialize.mock_calls]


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
    calls = joined_with(monkeypatch, **variables)
    methods = [call.get("cluster_detection_method", "any") for call in calls]
    assert methods == ([expected] if expected else [])


def test_half_of_the_coordinators_settings_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXPT_COORDINATOR", "127.0.0.1:1234")
    with pytest.raises(UserError, match="Set all of JAXPT_COORDINATOR"):
        hosts.join()


def test_the_heartbeat_and_the_time_to_join_are_settings(monkeypatch):
    times = {"JAXPT_HEARTBEAT_SECONDS": "7", "JAXPT_JOIN_SECONDS": "1800"}
    [call] = joined_with(monkeypatch, JAXPT_CLUSTER="auto", **times)
    assert (call["heartbeat_timeout_seconds"], call["initialization_timeout"]) == (7, 1800)

    with pytest.raises(UserError, match="JAXPT_JOIN_SECONDS is '5m'"):
        joined_with(monkeypatch, JAXPT_JOIN_SECONDS="5m")


def test_auto_with_no_cluster_to_detect_names_the_other_way(monkeypatch):
    monkeypatch.setenv("JAXPT_CLUSTER", "auto")
    missing = ValueError("coordinator_address should be defined.")
    with (
        mock.patch.object(jax.distributed, "initialize", side_effect=missing),
        pytest.raises(UserError, match="Set JAXPT_COORDINATOR"),
    ):
        hosts.join()


@pytest.mark.parametrize(
    ("tasks", "variables", "expected"),
    [
        ("8(x2),1", {}, []),
        ("8(x3)", {}, [1]),
        ("1,8,2(x5)", {}, [4, 5, 6, 7]),
        ("3(x3)", {}, [2, 3]),
        ("8(x3)", {"CUDA_VISIBLE_DEVICES": "1"}, []),
        ("2(x3)", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, []),
        ("8(x3)", {"CUDA_VISIBLE_DEVICES": ""}, None),
        ("2(x3)", {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_the_tasks_of_a_slurm_node_share_out_its_gpus(monkeypatch, tasks, variables, expected):
    task = {
        "SLURM_STEP_NODELIST": "a[1-3]",
        "SLURM_NTASKS": "17",
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": "2",
        "SLURM_LOCALID": "1",
        "SLURM_GPUS_ON_NODE": "8",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
    }
    [call] = joined_with(monkeypatch, **task | variables)
    assert call["local_device_ids"] == expected
