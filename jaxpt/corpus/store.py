"""A source's tokens as one stream, over any number of local or remote shards."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from jaxpt.errors import TransientError, UserError
from jaxpt.system.files import in_cloud_storage, is_local

HASHES = 1 << 52
"""How many hashes a stretch may have. JSON holds each exactly."""
STRETCH = np.dtype([("hash", "<i8"), ("start", "<i8"), ("stop", "<i8"), ("bytes", "<i8")])
"""A piece of text: its hash, where its tokens are, and its length."""
LISTED_STRETCH = np.dtype(
    [("hash", "<i8"), ("start", "<u4"), ("stop", "<u4"), ("bytes", "<u4"), ("check", "<u4")]
)
"""The same in a shard's .hsh file."""

_SHARDS_AT_ONCE = 256
_MOST_COMPARED = 1 << 20  # Stretches.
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


class Location(NamedTuple):
    """Where a document came from. In a Parquet file, the line is the row."""

    file: str
    line: int | None


class SourceFile(NamedTuple):
    """A file that a source's tokens were read or made from."""

    path: UPath | str
    """Only a name, if the file may be elsewhere or have changed by now."""
    text_key: str = "text"
    digest: str | None = None


@dataclass(eq=False)
class Shard:
    """A file of bare ids in which `separator` ends each document. Offsets are the shard's own."""

    folder: Folder
    name: str
    tokens: int
    dtype: np.dtype
    separator: int

    @property
    def path(self) -> UPath:
        return self.folder.path / self.name

    def ranges(self, start: int, stop: int) -> list[Range]:
        """What `read` and `starts` will ask for, as far as that is known beforehand."""
        return [Range(self.folder, self.name, *self.byte_range(start, stop))]

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        return start * self.dtype.itemsize, stop * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.folder.read(self.name, *self.byte_range(start, stop)), self.dtype)

    def starts(self, start: int, stop: int) -> np.ndarray:
        if start == 0:
            return np.append(0, self.starts(1, stop))
        return (self.read(start - 1, stop - 1) == self.separator).nonzero()[0] + start

    def answers(self, start: int, stop: int) -> np.ndarray:
        """For each token of some conversations, whether it is the assistant's."""
        raise NotImplementedError

    def locations(self, start: int, stop: int) -> list[Location]:
        documents = 1 + np.count_nonzero(self.starts(start, stop) > start)
        return [Location(str(self.path), None)] * documents

    def files(self) -> list[tuple[str, int]]:
        """The files that it was read or made from, each with its first token."""
        return [(str(self.path), 0)]


class _StretchList(NamedTuple):
    """A shard's .hsh file."""

    folder: Folder
    name: str
    offset: int
    """Of its shard, in the source's tokens."""
    length: int
    lowest_hash: int

    def likely_bytes(self, limit: int) -> int:
        """Enough for the hashes below `limit`, unless some are much repeated."""
        expected = self.length * limit / HASHES
        return min(self.length, int(expected + 6 * expected**0.5) + 16) * LISTED_STRETCH.itemsize


class Stretches:
    """Those of some folders of prepared tokens. Each shard lists its own in order of hash, so the
    lowest are found without a pass over the tokens."""

    def __init__(self, manifests: Sequence[tuple[Folder, dict[str, Any]]], tokens: int):
        """The folders lie end to end, and only their first `tokens` count."""
        self._tokens = tokens
        self._lists: list[_StretchList] = []
        seams, offset, listed = [], 0, 0
        for folder, manifest in manifests:
            seams += [(h, offset + a, offset + b, size) for h, a, b, size in manifest["seams"]]
            for shard in manifest["shards"]:
                name = f"{shard['name']}.hsh"
                count, lowest = shard["stretches"], shard["lowest_hash"]
                self._lists.append(_StretchList(folder, name, offset, count, lowest))
                offset += shard["tokens"]
                listed += shard["listed_bytes"]
        self._seams = np.array(seams, STRETCH)
        count = len(self._seams) + sum(each.length for each in self._lists)
        text_bytes = listed + int(self._seams["bytes"].sum())
        self.count = max(1, count * tokens // max(offset, 1))
        self.text_bytes = max(1, text_bytes * tokens // max(offset, 1))

    def below(self, limit: int) -> np.ndarray:
        """Those whose hash is lower, by hash and then by position."""
        return np.sort(np.concatenate(list(self._heads(limit))), order=["hash", "start"])

    def among(self, hashes: np.ndarray) -> np.ndarray:
        """Those that have one of these hashes, by position."""
        heads = self._heads(int(hashes.max(initial=-1)) + 1)
        found = [head[np.isin(head["hash"], hashes)] for head in heads]
        return np.sort(np.concatenate(found), order=["start", "stop"])

    def check(self) -> None:
        """Read every list, and raise if one is damaged."""
        for _ in self._heads(HASHES):
            pass

    def _heads(self, limit: int) -> Iterator[np.ndarray]:
        yield self._within_source(self._seams[self._seams["hash"] < limit])
        wanted = [each for each in self._lists if each.lowest_hash < limit]
        for at in range(0, len(wanted), _SHARDS_AT_ONCE):
            some = wanted[at : at + _SHARDS_AT_ONCE]
            ranges = [Range(each.folder, each.name, 0, each.likely_bytes(limit)) for each in some]
            with prefetched(each for each in ranges if each.folder.remote):
                heads = [self._head(each, limit) for each in some]
            yield self._within_source(np.concatenate(heads))

    def _within_source(self, stretches: np.ndarray) -> np.ndarray:
        stretches = stretches[stretches["start"] < self._tokens]
        stretches["stop"] = np.minimum(stretches["stop"], self._tokens)
        return stretches

    def _head(self, of: _StretchList, limit: int) -> np.ndarray:
        size = of.likely_bytes(limit)
        while True:
            entries = np.frombuffer(of.folder.read(of.name, 0, size), LISTED_STRETCH)
            if (entries["check"] != checks_of(entries)).any():
                raise UserError(
                    f"{of.folder.path / of.name}: is damaged. Restore it, or delete "
                    f"{of.folder.path} and prepare its text again."
                )
            if len(entries) == of.length or entries["hash"][-1] >= limit:
                break
            size = min(4 * size, of.length * LISTED_STRETCH.itemsize)
        found = entries[entries["hash"] < limit][["hash", "start", "stop", "bytes"]].astype(STRETCH)
        found["start"] += of.offset
        found["stop"] += of.offset
        return found


def checks_of(stretches: np.ndarray) -> np.ndarray:
    """Only the head of a list is read, so each entry has a checksum of its own."""
    mixed = np.ones(len(stretches), np.uint64)
    for field in ("hash", "start", "stop", "bytes"):
        mixed = (mixed + stretches[field].astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed >> np.uint64(32)


class TokenStore:
    """Shards, end to end. It holds no open file, and threads may share it."""

    def __init__(
        self, shards: Sequence[Shard], vocab_size: int, fingerprint: str, framed: bool = False
    ):
        self._shards = [shard for shard in shards if shard.tokens]
        self._offsets = [0, *accumulate(shard.tokens for shard in self._shards)]
        self._vocab_size = vocab_size
        self.tokens = self._offsets[-1]
        self.fingerprint = fingerprint
        """Stands for the tokens, whatever their paths and dates."""
        self.remote = any(shard.folder.remote for shard in self._shards)
        self.framed = framed
        """Whether each document starts with the begin token and finishes with the end token."""
        self.corpus: str | None = None
        """Stands for the text, whatever the tokenizer. None for other tools' tokens."""
        self.stretches: Stretches | None = None
        """None where the tokens came without a list of them."""
        self.made_from: list[SourceFile] = []
        self.is_chat = False
        """Whether its documents are conversations."""
        self.data_set: dict[str, Any] | None = None
        """The commit and the files of the Hub's data set that it was made from."""

    def keep_first(self, tokens: int, fingerprint: str) -> None:
        """From now on it ends there, and has another fingerprint."""
        self.tokens, self.fingerprint = tokens, fingerprint
        self.corpus = self.corpus and f"{self.corpus}:{tokens}"

    def samples(self, count: int, size: int) -> list[tuple[int, int]]:
        """About `count` evenly spread spans of `size` tokens. Stored runs rely on which."""
        starts = range(0, self.tokens, max(size, self.tokens // count))
        return [(at, min(at + size, self.tokens)) for at in starts]

    def ranges(self, start: int, stop: int) -> list[Range]:
        """What is worth fetching ahead, with `prefetched`, for [start, stop)."""
        overlaps = self._overlaps(start, stop) if self.remote else ()
        return [each for shard, _, low, high in overlaps for each in shard.ranges(low, high)]

    def read(self, start: int, stop: int) -> np.ndarray:
        """The ids in [start, stop), as int32. A damaged shard or a stray id is an error."""
        parts = []
        for shard, _, low, high in self._overlaps(start, stop):
            ids = shard.read(low, high)
            if ids.max() >= self._vocab_size or (ids.dtype.kind == "i" and ids.min() < 0):
                raise UserError(
                    f"{shard.path}: holds ids from {ids.min()} to {ids.max()}, but the tokenizer "
                    f"has {self._vocab_size} tokens. Set tokenizer.path to the one that made it."
                )
            parts.append(ids.astype(np.int32))
        return _joined(parts, np.int32)

    def answers(self, start: int, stop: int) -> np.ndarray:
        """For each token of some conversations, whether it is the assistant's."""
        overlaps = self._overlaps(start, stop)
        return _joined([shard.answers(low, high) for shard, _, low, high in overlaps], bool)

    def starts(self, start: int, stop: int) -> np.ndarray:
        """The sorted offsets in [start, stop) at which a document begins."""
        overlaps = self._overlaps(start, stop)
        parts = [shard.starts(low, high) + offset for shard, offset, low, high in overlaps]
        return _joined(parts, np.int64)

    def locations(self, start: int, stop: int) -> list[Location]:
        """The origin of each document that overlaps [start, stop), in order."""
        locations: list[Location] = []
        for shard, _, low, high in self._overlaps(start, stop):
            counted_already = bool(locations) and not len(shard.starts(0, 1))
            locations += shard.locations(low, high)[counted_already:]
        return locations

    def files(self) -> dict[str, tuple[int, int]]:
        """Where each file's tokens start and stop. This reads the origin of every document."""
        starts: dict[str, int] = {}
        for shard, offset in zip(self._shards, self._offsets, strict=False):
            for name, start in shard.files():
                starts.setdefault(name, offset + start)
        return dict(zip(starts, pairwise([*starts.values(), self.tokens]), strict=True))

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int, int]]:
        """Each shard that the range touches, its offset, and the part of it that is in range."""
        start, stop = int(start), int(stop)
        if not 0 <= start <= stop <= self.tokens:
            raise IndexError(f"[{start}, {stop}) is not within {self.tokens} tokens")
        while start < stop:
            number = bisect_right(self._offsets, start) - 1
            offset, end = self._offsets[number], min(stop, self._offsets[number + 1])
            yield self._shards[number], offset, start - offset, end - offset
            start = end


def _joined(parts: list[np.ndarray], dtype: type) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])


def shared_files(stores: Mapping[str, TokenStore]) -> dict[tuple[str, str], str]:
    """A file that both read, for each such pair of stores. It is known by its path or content."""
    readers: dict[tuple[str, str], str] = {}
    shared: dict[tuple[str, str], str] = {}
    files = [(name, file) for name, store in stores.items() for file in store.made_from]
    for name, file in files:
        real = None if isinstance(file.path, str) else str(file.path.resolve())
        for mark in filter(None, (real, file.digest, stores[name].fingerprint)):
            if (first := readers.setdefault((mark, file.text_key), name)) != name:
                shared.setdefault((first, name), str(file.path))
    # A mere name counts only if a file of that name is being read: two folders may share a name.
    for name, file in files:
        if isinstance(file.path, str) and not file.digest:
            reader = readers.get((os.path.realpath(file.path), file.text_key), name)
            if reader != name:
                one, other = sorted((reader, name), key=list(stores).index)
                shared.setdefault((one, other), file.path)
    return shared


def copied_share(store: TokenStore, source: TokenStore) -> float:
    """How much of a store's text a source has too, in whichever files. Of a large source, only the
    lowest hashes are read, and if that leaves too few of the store's to go by, this is 0."""
    if not (store.stretches and source.stretches):
        return 0
    count = max(store.stretches.count, source.stretches.count, _MOST_COMPARED)
    own = store.stretches.below(HASHES * _MOST_COMPARED // count)
    if len(own) < min(16, store.stretches.count):
        return 0
    is_copied = np.isin(own["hash"], source.stretches.among(own["hash"])["hash"])
    return float(own["bytes"][is_copied].sum() / own["bytes"].sum())
