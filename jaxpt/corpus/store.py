"""A source's tokens as one stream, over any number of local or remote shards."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from upath import UPath

from jaxpt.corpus.ranges import Folder, Range
from jaxpt.corpus.stretches import Stretches
from jaxpt.errors import UserError
from jaxpt.system.files import is_local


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

    def locations(self, start: int, stop: int) -> list[Location]:
        documents = 1 + np.count_nonzero(self.starts(start, stop) > start)
        return [Location(str(self.path), None)] * documents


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
        self.remote = not all(is_local(each.path) for each in {s.folder for s in self._shards})
        self.framed = framed
        """Whether each document starts with the begin token and finishes with the end token."""
        self.corpus: str | None = None
        """Stands for the text, whatever the tokenizer. None for other tools' tokens."""
        self.stretches: Stretches | None = None
        """None where the tokens came without a list of them."""
        self.made_from: list[SourceFile] = []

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
