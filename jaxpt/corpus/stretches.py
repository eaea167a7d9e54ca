"""Stretches: a text in pieces of a few pages at most, each known by a hash of its tokens.

Where a stretch ends depends only on the tokens around it, so a copy of a text has the same
stretches wherever it stands. Those with the lowest hashes are held out. Each shard lists its own in
order of hash, so they are found without a pass over the tokens.

Stored runs name their held-out text by these hashes, so nothing that decides them may change.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jaxpt.corpus.ranges import Folder, Range, prefetched
from jaxpt.errors import UserError

HASHES = 1 << 52
"""How many there are. JSON holds each exactly."""
STRETCH = np.dtype([("hash", "<i8"), ("start", "<i8"), ("stop", "<i8")])
ENTRY = np.dtype([("hash", "<i8"), ("start", "<u4"), ("length", "<u2"), ("check", "<u2")])
"""A stretch as a shard's .hsh file lists it."""

_SHORTEST, _LONGEST = 256, 2048  # Tokens. A shorter document is one stretch.
_CUT_BELOW = np.uint64((1 << 64) // 512)  # One position in 512 is a candidate for a cut.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_AT_ONCE = 1 << 16  # Tokens, so that the work stays in the processor's cache.
_SHARDS_AT_ONCE = 256


def edges_of(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The documents' `starts`, the cuts that the content makes within documents, and the end."""
    narrow = np.ascontiguousarray(ids, "<u2")
    # Each position's four ids, as one number.
    grams: np.ndarray = np.ndarray((max(len(ids) - 3, 0),), "<u8", narrow, strides=(2,))
    found = [
        at + np.flatnonzero(grams[at : at + _AT_ONCE] * _MIXER < _CUT_BELOW)
        for at in range(0, len(grams), _AT_ONCE)
    ]
    candidates = np.concatenate([np.empty(0, np.int64), *found])
    bounds = np.append(starts, len(ids))
    document = bounds.searchsorted(candidates, side="right") - 1
    previous = np.maximum(np.append(0, candidates)[:-1], bounds[document])
    has_room = np.minimum(candidates - previous, bounds[document + 1] - candidates) >= _SHORTEST
    return np.sort(np.concatenate([bounds, candidates[has_room]]))


def stretches_between(ids: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The stretches from the first edge to the last. A long way between two is divided."""
    long = np.flatnonzero(np.diff(edges) > _LONGEST)
    more = [np.arange(edges[n] + _LONGEST, edges[n + 1], _LONGEST) for n in long]
    edges = np.sort(np.concatenate([edges, *more]))
    content = np.ascontiguousarray(ids, "<u2").data
    hashes = [xxhash.xxh3_64_intdigest(content[a:b]) >> 12 for a, b in pairwise(edges.tolist())]
    found = np.empty(len(hashes), STRETCH)
    found["hash"], found["start"], found["stop"] = hashes, edges[:-1], edges[1:]
    return found


def listed(stretches: np.ndarray) -> np.ndarray:
    """The content of a shard's .hsh file."""
    stretches = stretches[np.argsort(stretches["hash"], kind="stable")]
    entries = np.empty(len(stretches), ENTRY)
    entries["hash"], entries["start"] = stretches["hash"], stretches["start"]
    entries["length"] = stretches["stop"] - stretches["start"]
    entries["check"] = _checks(entries)
    return entries


def _checks(entries: np.ndarray) -> np.ndarray:
    """Only the head of a list is read, so each entry has a checksum of its own."""
    mixed = np.ones(len(entries), np.uint64)
    for field in ("hash", "start", "length"):
        mixed = (mixed + entries[field].astype(np.uint64)) * _MIXER
    return mixed >> np.uint64(48)


class _List(NamedTuple):
    name: str
    offset: int
    """Of its shard, in the source's tokens."""
    length: int
    lowest: int

    def likely_bytes(self, limit: int) -> int:
        """Enough for the hashes below `limit`, unless some are much repeated."""
        expected = self.length * limit / HASHES
        return min(self.length, int(expected + 6 * expected**0.5) + 16) * ENTRY.itemsize


class Stretches:
    """Those of a folder of prepared tokens."""

    def __init__(self, folder: Folder, shards: Sequence[dict[str, Any]], seams: list[list[int]]):
        """`seams` has the stretches that lie where a document runs on into another shard."""
        self._folder, self._lists, offset = folder, list[_List](), 0
        for shard in shards:
            name = f"{shard['name']}.hsh"
            self._lists.append(_List(name, offset, shard["stretches"], shard["lowest_hash"]))
            offset += shard["tokens"]
        self._seams = np.array(list(map(tuple, seams)), STRETCH)

    def below(self, limit: int) -> np.ndarray:
        """Those whose hash is lower, by hash and then by position."""
        return np.sort(np.concatenate(list(self._heads(limit))), order=["hash", "start"])

    def among(self, hashes: np.ndarray) -> np.ndarray:
        """Those that have one of these hashes, by position."""
        heads = self._heads(int(hashes.max(initial=-1)) + 1)
        found = [head[np.isin(head["hash"], hashes)] for head in heads]
        return np.sort(np.concatenate(found), order="start")

    def check(self) -> None:
        """Read every list, and raise if one is damaged."""
        for _ in self._heads(HASHES):
            pass

    def _heads(self, limit: int) -> Iterator[np.ndarray]:
        yield self._seams[self._seams["hash"] < limit]
        wanted = [each for each in self._lists if each.lowest < limit]
        for at in range(0, len(wanted), _SHARDS_AT_ONCE):
            some = wanted[at : at + _SHARDS_AT_ONCE]
            ranges = [Range(self._folder, each.name, 0, each.likely_bytes(limit)) for each in some]
            with prefetched(ranges if self._folder.remote else ()):
                heads = [self._head(each, limit) for each in some]
            yield np.concatenate(heads)

    def _head(self, of: _List, limit: int) -> np.ndarray:
        size = of.likely_bytes(limit)
        while True:
            entries = np.frombuffer(self._folder.read(of.name, 0, size), ENTRY)
            if (entries["check"] != _checks(entries)).any():
                raise UserError(
                    f"{self._folder.path / of.name}: is damaged. Restore it, or delete "
                    f"{self._folder.path} and prepare its text again."
                )
            if len(entries) == of.length or entries["hash"][-1] >= limit:
                break
            size = min(4 * size, of.length * ENTRY.itemsize)
        entries = entries[entries["hash"] < limit]
        found = np.empty(len(entries), STRETCH)
        found["hash"] = entries["hash"]
        found["start"] = entries["start"].astype(np.int64) + of.offset
        found["stop"] = found["start"] + entries["length"]
        return found
