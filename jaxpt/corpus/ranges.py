"""Reading byte ranges of token files: one at a time from a disk, and many at once from a bucket."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from upath import UPath

from jaxpt.errors import TransientError, UserError
from jaxpt.system.files import in_cloud_storage, is_local

_RESTORE = "Restore the file or, if it is in jaxpt's cache, run the command again."

_Fetched = dict[tuple["Folder", str], list[tuple[int, bytes]]]
_fetched: ContextVar[_Fetched] = ContextVar("fetched")


class Folder:
    """Reads byte ranges of the files in a folder, and keeps none of them open."""

    def __init__(self, path: UPath):
        self.path = path
        self._local = str(path.absolute()) if is_local(path) else None
        self.remote = not self._local
        self.prefix = f"{path.path.rstrip('/')}/"

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each file, by name."""
        if self._local:
            files = filter(os.DirEntry.is_file, os.scandir(self._local))
            return {file.name: file.stat().st_size for file in files}
        self.path.fs.invalidate_cache(self.path.path)  # Other processes may have written here.
        entries = self.path.fs.ls(self.path.path, detail=True)
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}

    def sizes_by(self, prefixes: Collection[str]) -> dict[str, int]:
        """At least those whose names have these prefixes. A bucket lists 1,000 names a request."""
        bucket: Any = self.path.fs
        return bucket.sizes_in(self.prefix, prefixes) if in_cloud_storage(self.path) else self.sizes

    def read(self, name: str, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        try:
            content = self._read(name, start, stop)
        except FileNotFoundError:  # A restart makes it again, or says that it cannot.
            raise TransientError(f"{self.path / name}: is gone. {_RESTORE}") from None
        except PermissionError:
            raise UserError(f"{self.path / name}: may not be read. {_RESTORE}") from None
        if len(content) != stop - start:
            raise UserError(f"{self.path / name}: ends before byte {stop:,}. {_RESTORE}")
        return content

    def _read(self, name: str, start: int, stop: int) -> bytes:
        if self._local:
            # With more shards than may be open at once, this beats mapping them anew each time.
            descriptor = os.open(f"{self._local}/{name}", os.O_RDONLY)
            try:
                return os.pread(descriptor, stop - start, start)
            finally:
                os.close(descriptor)
        for at, content in _fetched.get({}).get((self, name), ()):
            if at <= start and stop <= at + len(content):
                return content[start - at : stop - at]
        return self.path.fs.cat_file(self.prefix + name, start=start, end=stop)


class Range(NamedTuple):
    folder: Folder
    name: str
    start: int
    stop: int


@contextmanager
def prefetched(ranges: Iterable[Range]) -> Iterator[None]:
    """Fetch remote ranges side by side. Within the block, this thread reads them from memory."""
    by_folder: dict[Folder, list[Range]] = defaultdict(list)
    for each in dict.fromkeys(ranges):
        by_folder[each.folder].append(each)
    by_system: dict[Any, list[Range]] = defaultdict(list)
    for folder, wanted in by_folder.items():
        by_system[folder.path.fs] += wanted
    fetched: _Fetched = defaultdict(list)
    for system, wanted in by_system.items():
        paths = [each.folder.prefix + each.name for each in wanted]
        _, _, starts, stops = map(list, zip(*wanted, strict=True))
        read = system.read_ranges if in_cloud_storage(wanted[0].folder.path) else system.cat_ranges
        for each, content in zip(wanted, read(paths, starts, stops), strict=True):
            if not isinstance(content, BaseException):
                fetched[each.folder, each.name].append((each.start, content))
            elif not isinstance(content, OSError):  # `Folder.read` meets that again, and names it.
                raise content
    token = _fetched.set(fetched)
    try:
        yield
    finally:
        _fetched.reset(token)
