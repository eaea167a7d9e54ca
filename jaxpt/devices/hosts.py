"""Several processes acting as one: joining a job, waiting for each other, and failing together."""

import math
import os
import pickle
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
import orjson
from jax.experimental import multihost_utils

from jaxpt.errors import RunError, Stop, TransientError, UserError
from jaxpt.system.console import is_transient, log
from jaxpt.system.files import seconds_from
from jaxpt.system.watchdog import watchdog

_BY_HAND = ("JAXPT_COORDINATOR", "JAXPT_PROCESSES", "JAXPT_PROCESS_ID")

S = TypeVar("S")
T = TypeVar("T")

# Enough that no device waits for the host. With 32 queued, XLA's CPU collectives deadlock.
MOST_IN_FLIGHT = 4


def is_first() -> bool:
    """Whether this is the host that writes logs, metrics and the run's other small files."""
    return index() == 0


def index() -> int:
    return 0 if is_alone() else jax.process_index()


def is_alone() -> bool:
    """A process that has joined no cluster need not open its devices to know."""
    return not jax.distributed.is_initialized() or jax.process_count() == 1


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, in host order."""
    if is_alone():
        return [value]
    encoded = orjson.dumps(value)
    longest = multihost_utils.process_allgather(np.int32(len(encoded))).max()
    padded = np.frombuffer(encoded.ljust(int(longest)), np.uint8)
    return [orjson.loads(each.tobytes()) for each in multihost_utils.process_allgather(padded)]


def broadcast(value: T) -> T:
    """The first host's value, whatever the others give. It may be any object of some megabytes."""
    if is_alone():
        return value
    encoded = np.frombuffer(pickle.dumps(value) if is_first() else b"", np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(encoded))))
    words = np.resize(encoded, -(-size // 4) * 4).view(np.int32)
    received = multihost_utils.broadcast_one_to_all(words)
    return value if is_first() else pickle.loads(received.tobytes()[:size])


@contextmanager
def together() -> Iterator[None]:
    """No host leaves the block until all have finished it, and one's failure is raised on all.

    The block may take hours, but must not use the devices.
    """
    if is_alone():
        with watchdog.unwatched():
            yield
        return
    finished = threading.Event()
    waiter = threading.Thread(target=_wait_for_all, args=(finished,), daemon=True)
    waiter.start()
    failure = None
    try:
        yield
    except (Stop, OSError) as error:
        status = getattr(error, "status", TransientError.status if is_transient(error) else 1)
        failure = (status, f"host {index()}: {error}")
    finished.set()
    waiter.join()
    kinds = {kind.status: kind for kind in (UserError, RunError, TransientError)}
    for status, message in filter(None, gather(failure)):
        stop = kinds[status](message)
        stop.on_every_host = True
        raise stop


def first_then_others(make: Callable[[S | None], T], to_share: Callable[[T], S]) -> T:
    """The first host makes something from nothing. The others then make theirs from its share."""
    with together():
        made = [make(None)] if is_first() else []
    shared = broadcast([to_share(each) for each in made])
    with together():
        made = made or [make(shared[0])]
    return made[0]


def _wait_for_all(finished: threading.Event) -> None:
    # Many short meetings, because one long wait in a collective would time out.
    while not multihost_utils.process_allgather(np.int32(finished.is_set())).all():
        watchdog.expect("Waiting for the other hosts")
        time.sleep(0.05)


def require_agreement(facts: dict[str, Any]) -> None:
    """Stop every host if any has other facts than the first."""
    first, *others = gather(facts)
    for number, other in enumerate(others, start=1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise UserError(
                    f"The hosts disagree on {key}: {first.get(key)} on host 0, {other.get(key)} on "
                    f"host {number}. Give every host the same config, data and run folder."
                )


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    """At exit JAX waits minutes for the other hosts, which may be stuck waiting for this one."""
    try:
        yield
    except Exception as error:
        if jax.distributed.is_initialized():
            status = getattr(error, "status", 1)
            seconds = 0.1 if status == TransientError.status else 10
            timer = threading.Timer(seconds, os._exit, [status])
            timer.daemon = True
            timer.start()
        raise


class Throttle:
    """Keeps the host only a little ahead of the devices."""

    def __init__(self) -> None:
        self._in_flight: deque[Any] = deque()

    def __call__(self, result: T) -> T:
        """Given each launch's result, this waits for the oldest once there are too many."""
        self._in_flight.append(result)
        if len(self._in_flight) > MOST_IN_FLIGHT:
            jax.block_until_ready(self._in_flight.popleft())
        return result


def join() -> None:
    """Join the cluster that the environment names. A lone process never looks for one.

    It opens no device, so that `Machine.at_hand` can still set them up.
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
