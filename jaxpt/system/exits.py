"""Ending the process from another thread, when the main one is stuck or must not go on."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from jaxpt.errors import Stop
from jaxpt.system.console import log

_LAST_WORDS_SECONDS = 15

_callbacks: list[Callable[[], None]] = []


@contextmanager
def before_abort(callback: Callable[[], None]) -> Iterator[None]:
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)


def abort(reason: Stop) -> NoReturn:
    """Log the reason and exit with its status. The callbacks get a few seconds, side by side."""
    timer = threading.Timer(_LAST_WORDS_SECONDS, os._exit, [reason.status])
    timer.start()
    log.error("%s", reason, extra={"status": reason.status})
    threads = [threading.Thread(target=callback, daemon=True) for callback in _callbacks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(reason.status)


def is_restarted_on_failure() -> bool:
    """Whether this process is part of a cluster's job, whose launcher obeys status 75."""
    marks = ("JAXPT_CLUSTER", "JAXPT_COORDINATOR", "SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST")
    return any(map(os.environ.get, marks))
