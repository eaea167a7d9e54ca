"""log.txt: each start of a run, how it ended, its warnings, and every host's errors."""

import logging
import re
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import NamedTuple

from jaxpt.errors import Stop
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log, printable
from jaxpt.system.exits import before_abort
from jaxpt.system.files import append
from jaxpt.system.redaction import without_secrets

KILLED = "was killed, or lost its first host."

_FLUSH_SECONDS = 5  # A bucket allows one write a second to an object.
_LAST_FLUSH_SECONDS = 15
# A message's later lines are indented, so none of them can pass for one of these.
_EVENT = re.compile(r"^(\S+) host 0: (?:start at step (\d+)|end with status (\d+): (.*))", re.M)


class Start(NamedTuple):
    step: int
    status: int | None = None
    """None if it is still going, or was killed."""
    message: str = ""


def starts_of(run: RunDir) -> list[Start]:
    text = run.log_file.read_text("utf-8", "replace") if run.log_file.exists() else ""
    starts: list[Start] = []
    for _, step, status, message in _EVENT.findall(text):
        if step:
            starts.append(Start(int(step)))
        elif starts:
            starts[-1] = starts[-1]._replace(status=int(status), message=message)
    return starts


class RunLog(logging.Handler):
    """Holds its lines back until the run starts, so that a refused run writes nothing."""

    def __init__(self, run: RunDir, host: int):
        super().__init__(logging.WARNING)
        self.run: Callable[[], RunDir] = lambda: run
        """Where the run is now."""
        self._host = host
        self._lines: list[str] = []
        self._ended = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="log.txt", daemon=True)

    @contextmanager
    def listening(self) -> Iterator[None]:
        log.addHandler(self)
        try:
            with before_abort(self.finish):
                yield
        finally:
            log.removeHandler(self)
            self.finish()

    @property
    def has_started(self) -> bool:
        return self._writer.ident is not None

    def start(self, step: int, details: str = "") -> None:
        if self._host == 0:
            lines = [self._line(f"start at step {step}{details and ', '}{details}")]
            if any(each.status is None for each in starts_of(self.run())[-1:]):
                lines.insert(0, self._line(f"The start before this one {KILLED}"))
            self._lines[:0] = lines
            self._write()
        self._writer.start()

    def end(self, status: int, message: str) -> None:
        self._lines.append(self._line(f"end with status {status}: {message}"))

    def emit(self, record: logging.LogRecord) -> None:
        if status := getattr(record, "status", None):
            self.end(status, record.getMessage())
        else:
            self._lines.append(self._line(f"{record.levelname.lower()}: {record.getMessage()}"))

    def _line(self, message: str) -> str:
        first, _, rest = printable(without_secrets(message)).partition("\n")
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return f"{time} host {self._host}: {first}\n{textwrap.indent(rest, '    ')}".rstrip() + "\n"

    def _keep_writing(self) -> None:
        while not self._ended.wait(_FLUSH_SECONDS):
            self._write()
        self._write()

    def _write(self) -> None:
        if lines := self._lines[:]:
            with suppress(Stop, OSError):  # They are on the console too, and may get through later.
                append(self.run().log_file, "".join(lines).encode())
                del self._lines[: len(lines)]

    def finish(self) -> None:
        """Write what is left, but do not wait out an outage. Later lines are dropped."""
        self._ended.set()
        if self.has_started:
            self._writer.join(_LAST_FLUSH_SECONDS)
