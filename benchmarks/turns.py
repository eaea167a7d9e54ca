"""Processes that take turns, so that a machine whose speed drifts treats them all alike."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple


class Side(NamedTuple):
    command: list[str]
    variables: dict[str, str]


def end_turn() -> None:
    """Freeze this process, with all of its threads, until its next turn."""
    os.kill(os.getpid(), signal.SIGSTOP)


def since_start() -> float:
    return time.time() - float(os.environ["STARTED"])


def take_turns(sides: dict[str, Side]) -> dict[str, str]:
    """Run each to its end, and return the last line of JSON that each printed."""
    waiting, started, last_lines = deque(sides), {}, {}
    with ExitStack() as stack:
        outputs = {name: stack.enter_context(tempfile.TemporaryFile("w+")) for name in sides}
        while waiting:
            if (name := waiting.popleft()) in started:
                started[name].send_signal(signal.SIGCONT)
            else:
                env = os.environ | sides[name].variables | {"STARTED": str(time.time())}
                files = {"stdout": outputs[name], "stderr": subprocess.STDOUT}
                started[name] = subprocess.Popen(sides[name].command, env=env, **files)
                stack.callback(started[name].kill)
            _, status = os.waitpid(started[name].pid, os.WUNTRACED)
            if os.WIFSTOPPED(status):
                waiting.append(name)
                continue
            outputs[name].seek(0)
            printed = outputs[name].read()
            if status:
                sys.exit(printed)
            last_lines[name] = [line for line in printed.splitlines() if line.startswith("{")][-1]
    return last_lines
