"""Writing metrics.jsonl, so that no checkpoint is ever ahead of it."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import orjson

from jaxpt.errors import TransientError
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log
from jaxpt.system.files import is_local, read_json, remove_file, write_json, write_whole

Line = dict[str, Any]

_HELD = ".held-line.json"


class MetricsFile:
    """Open for appending. A bucket cannot append, so there each sync uploads the whole file."""

    def __init__(self, run: Callable[[], RunDir], history: RunDir, step: int):
        """Start with the lines that `history` has up to `step`, and any of the user's own."""
        self._run, self._path = run, run().metrics_file
        content, last = bytearray(), 0
        for written, line in history.metrics_as_written():
            if not line or 0 < step >= line["step"]:
                content += written
                last = line["step"] if line else last
        held = held_line(history)
        self.unfinished: Line | None = held if last < step == held.get("step") else None
        """The line of `step`, if the run stopped after saving that step and before writing it."""
        write_whole(self._path, bytes(content))
        self._file: IO[bytes]
        if is_local(self._path):
            self._file = self._path.open("ab")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(content)

    def append(self, line: Line) -> None:
        self._file.write(_encode(line))
        self._file.flush()

    def hold(self, line: Line) -> None:
        """Keep a line, and all before it, safe from a crash until it is appended and released."""
        self._sync()
        with self._unless_the_bucket_fails():
            write_json(self._run().path / _HELD, line)

    def release(self) -> None:
        if self._sync():
            with self._unless_the_bucket_fails():
                remove_file(self._run().path / _HELD)

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self._sync()

    def _sync(self) -> bool:
        """Whether every line is now stored."""
        with self._unless_the_bucket_fails():
            if is_local(self._path):
                os.fsync(self._file.fileno())
            else:
                self._file.seek(0)
                write_whole(self._path, self._file.read())
            return True
        return False

    @contextmanager
    def _unless_the_bucket_fails(self) -> Iterator[None]:
        """A failed upload must not cost the run a checkpoint, and the next one makes up for it."""
        try:
            yield
        except TransientError as error:
            log.warning("%s is not up to date: %s", self._path, error)


def held_line(run: RunDir) -> Line:
    """The line of a step that is saved and may yet have to be evaluated. Empty if there is none."""
    return read_json(run.path / _HELD) if (run.path / _HELD).exists() else {}


def replace_line(run: RunDir, line: Line) -> None:
    """Put a line in the place of its step's. No MetricsFile may be open."""
    lines = (
        _encode(line) if old and old["step"] == line["step"] else written
        for written, old in run.metrics_as_written()
    )
    write_whole(run.metrics_file, b"".join(lines))


def _encode(line: Line) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
