"""`jaxpt` commands in real processes, forked from one that has done the imports.

A command marks its moments: each change to a file and each logged step, under the name of the phase
that it is in. It can be told to have itself killed at one of them, so a seed repeats its kill.
"""

import gc
import importlib
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests import commands
from tests.conftest import QUICK_COMPILES

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "open"}
_MOST_SECONDS = 1200


class Kill(NamedTuple):
    phase: str
    moment: int
    """Of that phase, from 1."""
    delay: float
    """In seconds. It lets the kill land in what no moment marks, such as TensorStore's writes."""


class Ended(NamedTuple):
    status: int
    said: str
    moments: Counter


@contextmanager
def server(hash_seed):
    """Yields a function that runs a command in a folder, with a cache of tokens there."""
    variables = {"XLA_FLAGS": " ".join(QUICK_COMPILES), "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [sys.executable, "-m", __spec__.name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=commands.ROOT,
        env=commands.environment(PYTHONHASHSEED=str(hash_seed), **variables),
    )

    def run(folder, *arguments, devices=1, kill=None):
        folder.mkdir(exist_ok=True)
        print(json.dumps([str(folder), arguments, devices, kill]), file=process.stdin, flush=True)
        status = int(process.stdout.readline())
        said, moments = ((folder / name).read_text() for name in ("said.txt", "moments.txt"))
        return Ended(status, said, Counter(moments.splitlines()))

    with process:
        yield run


class _Moments(logging.Handler):
    def __init__(self, kill):
        super().__init__()
        self._kill, self._counts, self._has_stepped = kill, Counter(), False
        self._file = Path("moments.txt").open("w", buffering=1)  # noqa: SIM115
        self._cache, self._run = (str(Path(name).absolute()) for name in ("cache", "run"))

    def emit(self, record):
        if record.getMessage().startswith(("step ", "Evaluating")):
            self._has_stepped = True
            self._mark("training")

    def audit(self, event, arguments):
        if event not in _CHANGES or isinstance(arguments[0], int):
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        path = str(Path(os.fsdecode(arguments[0])).absolute())
        if path.startswith(self._cache):
            self._mark("tokenizing")
        elif path.startswith(f"{self._run}/checkpoints/") or "held-line" in path:
            self._mark("saving")
        elif path.startswith(self._run) and not self._has_stepped and "heartbeat" not in path:
            self._mark("starting")

    def _mark(self, phase):
        if phase in ("training", "saving") and not any(Path("run/checkpoints").glob("*[0-9]")):
            phase = "unsaved"
        self._counts[phase] += 1
        self._file.write(f"{phase}\n")
        if self._kill and self._kill[:2] == (phase, self._counts[phase]):
            if not self._kill.delay:
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Timer(self._kill.delay, os.kill, [os.getpid(), signal.SIGKILL]).start()


def _become(folder, arguments, devices, kill):
    """It ends as the command does, by leaving the interpreter."""
    import jax

    from jaxpt import cli
    from jaxpt.system.console import log

    os.chdir(folder)
    os.environ["JAXPT_CACHE"] = str(Path("cache").absolute())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("said.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    signal.alarm(_MOST_SECONDS)
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # It lowers sooner.
    moments = _Moments(kill and Kill(*kill))
    log.addHandler(moments)
    sys.addaudithook(moments.audit)
    sys.argv = ["jaxpt", *arguments]
    cli.main()


def _serve():
    """No backend is started here: its threads would not survive a fork."""
    gc.disable()  # No command lives long enough to need it.
    for name in ("cli", "convert", "corpus", "job"):
        package = importlib.import_module(f"jaxpt.{name}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for line in sys.stdin:
        if not (child := os.fork()):
            return _become(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
