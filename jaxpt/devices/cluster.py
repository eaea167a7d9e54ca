"""Finding the other processes of a job, and joining them."""

import math
import os
import re
from typing import Any

import jax

from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.retries import seconds_from

_BY_HAND = ("JAXPT_COORDINATOR", "JAXPT_PROCESSES", "JAXPT_PROCESS_ID")


def join() -> None:
    """Join the cluster that the environment names. A lone process never looks for one.

    It opens no device, so that `runtime` can still set them up.
    """
    if jax.distributed.is_initialized() or (settings := _cluster_settings()) is None:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    settings["heartbeat_timeout_seconds"] = math.ceil(seconds_from("JAXPT_HEARTBEAT_SECONDS", 100))
    settings["initialization_timeout"] = math.ceil(seconds_from("JAXPT_JOIN_SECONDS", 300))
    try:
        jax.distributed.initialize(**settings)
    except ValueError as error:
        raise UserError(
            f"JAX found no cluster to join ({error}). Set JAXPT_COORDINATOR=HOST:PORT, "
            "JAXPT_PROCESSES=N and JAXPT_PROCESS_ID."
        ) from None


def is_expected() -> bool:
    """Whether this process has joined a cluster, or is going to."""
    is_named = any(map(os.environ.get, (*_BY_HAND, "JAXPT_CLUSTER")))
    return jax.distributed.is_initialized() or is_named or _is_a_slurm_task()


def _is_a_slurm_task() -> bool:
    return "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1


def _cluster_settings() -> dict[str, Any] | None:
    address, count, index = (os.environ.get(name, "") for name in _BY_HAND)
    if address or count or index:
        if not (":" in address and count.isdigit() and index.isdigit() and int(index) < int(count)):
            raise UserError(
                "Set all of JAXPT_COORDINATOR=HOST:PORT, JAXPT_PROCESSES=N and JAXPT_PROCESS_ID "
                f"(0 to N-1). They are {address!r}, {count!r} and {index!r}."
            )
        return {
            "coordinator_address": address,
            "num_processes": int(count),
            "process_id": int(index),
            "cluster_detection_method": "deactivate",
        }
    if _is_a_slurm_task():
        return {"cluster_detection_method": "slurm", "local_device_ids": _slurm_gpus()}
    if (cluster := os.environ.get("JAXPT_CLUSTER", "")).lower() not in ("", "auto"):
        raise UserError(f"JAXPT_CLUSTER is {cluster!r}. Set it to auto, or unset it.")
    return {} if cluster else None


def _slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. An empty list stands for all of them.

    None leaves it to JAX, which takes JAX_LOCAL_DEVICE_IDS, or else only GPU number SLURM_LOCALID.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or not (tasks := _slurm_tasks_on_this_node()):
        return None
    if tasks == 1:
        return []
    names = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not names:
        return None
    visible = len(names.split(","))
    if visible < max(tasks, int(os.environ.get("SLURM_GPUS_ON_NODE", 0))):
        return []  # Slurm has shared them out, as it does for --gpus-per-task.
    each, idle = divmod(visible, tasks)
    first = each * int(os.environ["SLURM_LOCALID"])
    if idle and first == 0:
        log.warning(
            "%d tasks cannot share this node's %d GPUs evenly, which leaves %d idle. "
            "Set --ntasks-per-node=%d.",
            *(tasks, visible, idle, visible),
        )
    return list(range(first, first + each))


def _slurm_tasks_on_this_node() -> int | None:
    """Slurm writes 8, 8, 8 and 4 tasks on four nodes as `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])] if counts else None
