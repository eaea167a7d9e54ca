"""Messages and progress bars. They go to stderr, hold no secret, and users' text stays text."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from rich.console import Console
from rich.progress import Progress, ProgressColumn

from jaxpt.system.library_errors import disk_fault, gist
from jaxpt.system.redaction import without_secrets

log = logging.getLogger("jaxpt")


class _Unfailing:
    """A stream whose reader may go away, as `tee` does at Ctrl-C, or a terminal with its ssh."""

    def __init__(self, name: str):
        self._name = name

    @property
    def _stream(self) -> IO[str]:
        stream = getattr(sys, self._name)  # A progress bar puts a proxy in its place.
        return getattr(stream, "rich_proxied_file", stream)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BlockingIOError:
            pass
        except OSError:  # What is still buffered would fail again at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def flush(self) -> None:
        """Each write has done so."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_stderr: Any = _Unfailing("stderr")
stderr = Console(file=_stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    """A line on stdout, from a command whose work counts whether or not anyone reads it."""
    _Unfailing("stdout").write(f"{printable(text)}\n")


@contextmanager
def optional(name: str) -> Iterator[None]:
    """For work that a run can do without. Its failure is a warning."""
    try:
        yield
    except Exception as error:  # Whatever another program's client may raise.
        log.warning("%s failed, so training goes on without it: %r", name, error)


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"


def count(number: float) -> str:
    """To three digits, as in 1.25M."""
    rounded = float(f"{number:.3g}")
    for unit, length in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= length:
            return f"{rounded / length:g}{unit}"
    return f"{number:.0f}"


def size(count: float) -> str:
    """A number of bytes."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    """A bar that shows only on a terminal, below the messages, and leaves nothing behind."""
    hidden = not (stderr.is_terminal and log.isEnabledFor(logging.INFO))
    return Progress(*columns, console=stderr, transient=True, disable=hidden, refresh_per_second=2)


def adopt_warnings(library: str) -> None:
    """Show a library's warnings in our log, a line each, and on every host."""

    def forward(record: logging.LogRecord) -> bool:
        # A failed write is also raised, and gets its one message then.
        if not disk_fault(logging.Formatter().format(record)):
            message = (library, gist(record.getMessage()))
            log.handle(log.makeRecord(log.name, logging.WARNING, "", 0, "%s: %s", message, None))
        return False

    logging.getLogger(library).addFilter(forward)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        stderr.print(prefix + printable(record.getMessage()))


def _redact(record: logging.LogRecord) -> bool:
    """On the logger, so that it holds for every handler."""
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


log.addFilter(_redact)
log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False
