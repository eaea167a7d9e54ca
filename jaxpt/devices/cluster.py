"""Finding the other processes of a job, and joining them."""

import logging
import os
from typing import Any

import jax

from jaxpt.devices.hosts import is_first
from jaxpt.errors import UserError
from jaxpt.system.console import log

HEARTBEAT_SECONDS = 30  # A host that is silent for this long ends the job.


def join() -> None:
    """Join the cluster that the environment names. A lone process never looks for one."""
    if jax.distributed.is_initialized() or (settings := _cluster_settings()) is None:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **settings)
    if not is_first():
        log.setLevel(logging.ERROR)


def _cluster_settings() -> dict[str, Any] | None:
    names = ("JAXPT_COORDINATOR", "JAXPT_PROCESSES", "JAXPT_PROCESS_ID")
    address, count, index = (os.environ.get(name, "") for name in names)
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
    if "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return {"cluster_detection_method": "slurm"}
    if (cluster := os.environ.get("JAXPT_CLUSTER", "")).lower() not in ("", "auto"):
        raise UserError(f"JAXPT_CLUSTER is {cluster!r}. Set it to auto, or unset it.")
    return {} if cluster else None
