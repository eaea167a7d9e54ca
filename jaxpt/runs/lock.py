"""One process at a time trains in a run folder: by a file lock, or in a bucket by a lease."""

import fcntl
import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil
from filelock import FileLock, Timeout

from jaxpt.errors import RunError, UserError
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log
from jaxpt.system.files import in_cloud_storage, is_local, locate, remove_file, write_whole
from jaxpt.system.lease import Lease


def is_in_use(run: RunDir) -> bool:
    """Whether a process trains here. A killed one's lease takes a minute to lapse."""
    if in_cloud_storage(run.path):
        return Lease(run.path).is_held()
    try:
        with (run.path / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def shows_a_lock(run: RunDir) -> bool:
    """The folder itself proves nothing: JAX makes one on each host, for its cache."""
    return not is_local(run.path) or (run.path / ".lock").exists()


def require_unused(run: RunDir) -> None:
    if in_cloud_storage(run.path):
        if holder := Lease(run.path).living_holder():
            _refuse(run, holder)
    elif is_in_use(run):
        _refuse(run)


@contextmanager
def locked(run: RunDir) -> Iterator[None]:
    """Make the folder and keep other processes out. If no run starts in it, it goes again."""
    above = run.path.absolute().parents if is_local(run.path) else ()
    new = [folder for folder in (run.path, *above) if not folder.exists()]
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        write_whole(run.path / ".writable", b"ok")
        remove_file(run.path / ".writable")
    except OSError as error:
        raise RunError(f"run_dir: cannot write to {run.path}: {error}") from None
    with _lock(run):
        try:
            yield
        finally:
            if new and is_local(run.path) and not run.started:
                with suppress(OSError):
                    (run.path / ".lock").unlink()
                    for folder in new:
                        folder.rmdir()


class HeldFolder:
    """The folder that was locked, wherever it is moved to and whatever takes its name.

    Every host makes one, once the first has the lock. A bucket's folder cannot move.
    """

    def __init__(self, run: RunDir):
        self._run = run
        self._identity = Path(str(run.path)).stat() if is_local(run.path) else None
        self._anchor = (run.path / ".lock").open("rb") if self._identity else None

    def now(self) -> RunDir:
        """Ask before each write."""
        if not self._is_at(str(self._run.path)):
            was, self._run = self._run, self._find()
            log.warning("%s is now %s, and the run goes on there.", was.path, self._run.path)
        return self._run

    def close(self) -> None:
        if self._anchor:
            self._anchor.close()

    def _is_at(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return not self._identity or os.path.samestat(Path(name).stat(), self._identity)
        return False

    def _find(self) -> RunDir:
        """The system knows the present name of an open file."""
        for file in psutil.Process().open_files():
            if self._is_at(folder := str(Path(file.path).parent)):
                return RunDir(locate(folder))
        raise RunError(
            f"{self._run.path} was deleted, or moved to another disk, so the run has stopped. "
            "If there is a copy, `jaxpt train COPY` continues from its last checkpoint."
        )


def _lock(run: RunDir) -> AbstractContextManager[object]:
    if in_cloud_storage(run.path):
        return Lease(run.path).held(when_in_use=functools.partial(_refuse, run))
    try:  # `is_in_use` holds it for an instant.
        return FileLock(str(run.path / ".lock")).acquire(timeout=0.2)
    except Timeout:
        _refuse(run)


def _refuse(run: RunDir, holder: str = "") -> NoReturn:
    raise UserError(
        f"{run.path} is in use by another jaxpt process{holder and ' on '}{holder}. "
        "Stop it, or change run_dir."
    ) from None
