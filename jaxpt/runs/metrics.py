"""Writing metrics.jsonl, so that no checkpoint is ever ahead of it."""

import os
import tempfile
from collections.abc import Iterator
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

    def __init__(self, run: RunDir, history: RunDir, step: int):
        """Start with the lines that `history` has up to `step`, and any of the user's own."""
        self._path, self._held = run.metrics_file, run.path / _HELD
        content, last = bytearray(), 0
        for written, line in history.metrics_as_written():
            if not line or 0 < step >= line["step"]:
                content += written
                last = line["step"] if line else last
        held = read_json(history.path / _HELD) if (history.path / _HELD).exists() else {}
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
            write_json(self._held, line)

    def release(self) -> None:
        if self._sync():
            with self._unless_the_bucket_fails():
                remove_file(self._held)

    def close(self) -> None:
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


def _encode(line: Line) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
