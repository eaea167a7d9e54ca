"""The folder of prepared tokens: writing a shard, and reading them all with their checksums."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, cast
from zlib import crc32

import numpy as np
import psutil
import xxhash
from upath import UPath

from jaxpt.corpus import store as stretches
from jaxpt.corpus.files import MANIFEST, REJECTED, UNFINISHED
from jaxpt.corpus.store import Folder, Location, Range, Shard, SourceFile, TokenStore
from jaxpt.errors import UserError
from jaxpt.system.files import is_local, read_json, require_format, write_whole
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.tokenizer import extends

FORMAT_VERSION = 1
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_CHECKED_TOKENS = 2048  # Each run of this many has a checksum, so a read checks only what it uses.
# Of remote shards' checksums. A GiB holds those of 275 billion tokens.
_MOST_KEPT_BYTES = max(1 << 30, psutil.virtual_memory().total // 32)
_KEYS = {"documents", "tokens", "empty", "rejected", "tokenizer", "corpus", "files"}
_BASE = 0x9E3779B97F4A7C15

Entry = dict[str, Any]
"""A shard as the manifest lists it."""


class DamagedTokens(UserError):
    """A file of prepared tokens is not as it was written."""

    def __init__(self, path: UPath, fault: str):
        self.what = f"{path}: is damaged: {fault}"
        first = "" if is_local(path) else "delete it and "
        super().__init__(
            f"{self.what}. If it is in jaxpt's cache, {first}run the command again to have it made "
            f"anew. Otherwise restore it, or delete {path.parent} and run `jaxpt prepare` again."
        )


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


def write_shard(out: UPath, name: str, ids: np.ndarray, places: np.ndarray) -> Entry:
    """Store ids, whose documents each have a row in `places`: first token, file number, line."""
    starts = places[:, 0]
    code = next(code for code, dtype in MEGATRON_TYPES.items() if ids.dtype == dtype)
    index = [
        MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, len(starts), len(starts) + 1),
        np.diff(starts, append=len(ids)).astype("<i4").tobytes(),
        (starts * ids.itemsize).astype("<i8").tobytes(),
        np.arange(len(starts) + 1, dtype="<i8").tobytes(),
    ]
    sources = places.astype("<i8").tobytes()
    write_whole(out / f"{name}.bin", cast(bytes, ids.data.cast("B")))  # No copy.
    write_whole(out / f"{name}.idx", b"".join(index))
    write_whole(out / f"{name}.sum", _checksums(ids))
    write_whole(out / f"{name}.src", sources)
    return {
        "name": name,
        "tokens": len(ids),
        "sequences": len(starts),
        "polynomial": f"{_polynomial(ids):016x}",
        "src_crc32": crc32(sources),
    }


def write_stretches(
    out: UPath, name: str, ids: np.ndarray, starts: np.ndarray, continues: bool, runs_on: bool
) -> Entry:
    """List a shard's stretches, but for any that it shares with the shard before or after it."""
    edges = stretches.edges_of(ids, starts)
    edges = edges[int(continues) : len(edges) - runs_on]
    entries = stretches.listed(stretches.stretches_between(ids, edges))
    write_whole(out / f"{name}.hsh", entries.tobytes())
    return {
        "stretches": len(entries),
        "lowest_hash": int(entries["hash"].min(initial=stretches.HASHES)),
        "listed": edges[[0, -1]].tolist() if len(edges) else None,
    }


def seams_of(path: UPath, manifest: dict[str, Any], vocab_size: int) -> list[list[int]]:
    """The stretches that no shard lists, as hash, start and stop."""
    store = TokenStore(_shards(path, manifest, end=-1, doubled=False), vocab_size, "")
    seams: list[list[int]] = []
    offset = listed = 0
    for entry in manifest["shards"]:
        if entry["listed"]:
            first, last = (offset + edge for edge in entry["listed"])
            if first > listed:
                ids = store.read(listed, first)
                found = stretches.stretches_between(ids, stretches.edges_of(ids, np.array([0])))
                seams += [[key, listed + low, listed + high] for key, low, high in found.tolist()]
            listed = last
        offset += entry["tokens"]
    return seams


def file_sizes(entry: Entry, dtype: np.dtype) -> dict[str, int]:
    name, tokens, sequences = entry["name"], entry["tokens"], entry["sequences"]
    sizes = {
        f"{name}.bin": tokens * dtype.itemsize,
        f"{name}.idx": MEGATRON_HEADER.size + 20 * sequences + 8,
        f"{name}.sum": -(-tokens // _CHECKED_TOKENS) * 8,
        f"{name}.src": 24 * sequences,
    }
    if "stretches" in entry:
        sizes[f"{name}.hsh"] = stretches.ENTRY.itemsize * entry["stretches"]
    return sizes


def fingerprint_of(entries: list[Entry]) -> str:
    """A hash of the stream of ids that does not depend on where the shards divide it."""
    total = tokens = 0
    for entry in entries:
        total += int(entry["polynomial"], 16) * pow(_BASE, tokens, 1 << 64)
        tokens += entry["tokens"]
    return xxhash.xxh3_128_hexdigest(struct.pack("<QQ", total % (1 << 64), tokens))


def _polynomial(ids: np.ndarray) -> int:
    """The sum of ids[n] × BASE ** (n + 1), modulo 2 ** 64."""
    step, total = 1 << 15, 0
    powers = np.full(step, _BASE, np.uint64).cumprod()
    for start in range(0, len(ids), step):
        part = ids[start : start + step].astype(np.uint64)
        total += int(part @ powers[: len(part)]) * pow(_BASE, start, 1 << 64)
    return total % (1 << 64)


def _checksums(ids: np.ndarray) -> bytes:
    starts = range(0, len(ids), _CHECKED_TOKENS)
    return b"".join([xxhash.xxh3_64_digest(ids.data[at : at + _CHECKED_TOKENS]) for at in starts])


@dataclass(eq=False)
class _PreparedShard(Shard):
    entry: Entry
    files: list[str]
    doubled: bool
    """Whether the end token serves as the begin token too."""
    keeps_sums = False
    _sums = b""
    _kept_bytes: ClassVar[int] = 0

    def ranges(self, start: int, stop: int) -> list[Range]:
        """While memory allows, a shard's checksums are fetched whole and kept. That saves a
        request for each later row."""
        first, last = start // _CHECKED_TOKENS, -(-stop // _CHECKED_TOKENS)
        ranges = super().ranges(first * _CHECKED_TOKENS, min(last * _CHECKED_TOKENS, self.tokens))
        if not self.keeps_sums and _PreparedShard._kept_bytes < _MOST_KEPT_BYTES:
            _PreparedShard._kept_bytes += 8 * self._runs
            self.keeps_sums = True
        if not self._sums:
            first, last = (0, self._runs) if self.keeps_sums else (first, last)
            ranges.append(Range(self.folder, f"{self.entry['name']}.sum", 8 * first, 8 * last))
        return ranges

    @property
    def _runs(self) -> int:
        return -(-self.tokens // _CHECKED_TOKENS)

    def sums(self, first: int, last: int) -> bytes:
        name = f"{self.entry['name']}.sum"
        if not self.keeps_sums:
            return self.folder.read(name, 8 * first, 8 * last)
        self._sums = self._sums or self.folder.read(name, 0, 8 * self._runs)
        return self._sums[8 * first : 8 * last]

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = start // _CHECKED_TOKENS, -(-stop // _CHECKED_TOKENS)
        low = first * _CHECKED_TOKENS
        return _checked(self, first, last)[start - low : stop - low]

    def starts(self, start: int, stop: int) -> np.ndarray:
        starts = super().starts(start, stop)
        if self.doubled:
            starts = starts[self.read(start, stop)[starts - start] == self.separator]
        return starts[starts > 0] if start == 0 and self.entry["continues"] else starts

    def places(self) -> np.ndarray:
        """A row for each document: its first token, its file's number and its line."""
        name = f"{self.entry['name']}.src"
        content = self.folder.read(name, 0, 24 * self.entry["sequences"])
        if crc32(content) != self.entry["src_crc32"]:
            raise DamagedTokens(self.folder.path / name, "it does not match its checksum")
        return np.frombuffer(content, "<i8").reshape(-1, 3)

    def locations(self, start: int, stop: int) -> list[Location]:
        places = self.places()
        first, last = places[:, 0].searchsorted([start, stop - 1], side="right")
        rows = places[first - 1 : last].tolist()
        return [Location(self.files[file], line) for _, file, line in rows]


@lru_cache(maxsize=16)  # A row's tokens and then its document starts come from the same runs.
def _checked(shard: _PreparedShard, first: int, last: int) -> np.ndarray:
    """The ids of some runs, once they have matched their checksums."""
    low, high = first * _CHECKED_TOKENS, min(last * _CHECKED_TOKENS, shard.tokens)
    ids = Shard.read(shard, low, high)
    if _checksums(ids) != shard.sums(first, last):
        raise DamagedTokens(shard.path, f"tokens {low:,} to {high:,} do not match their checksums")
    return ids


def is_prepared(path: UPath) -> bool:
    """Whether `jaxpt prepare` wrote this folder, or a part of it was copied here."""
    marks = [UNFINISHED], [MANIFEST, "tokenizer"], ["00000-000.src"]
    return any(all((path / name).exists() for name in names) for names in marks)


def read_manifest(folder: UPath) -> dict[str, Any]:
    """The manifest of a finished folder in which every file has its size."""
    path = folder / MANIFEST
    if not path.exists():
        raise UserError(
            f"{folder}: is half made. Finish its copying, or run `jaxpt prepare` again."
        )
    try:
        manifest = read_json(path)
    except UserError:
        raise DamagedTokens(path, "it is not valid JSON") from None
    require_format(path, manifest.get("format_version"), FORMAT_VERSION)
    try:
        dtype, entries = np.dtype(manifest["dtype"]), manifest["shards"]
        expected = [size for entry in entries for size in file_sizes(entry, dtype).items()]
        consistent = manifest["fingerprint"] == fingerprint_of(entries) and manifest.keys() >= _KEYS
    except (KeyError, TypeError, ValueError):
        consistent = False
    if not consistent:
        raise DamagedTokens(path, "its entries do not add up")
    found = Folder(folder).sizes_by({entry["name"][:3] for entry in entries})
    for name, size in expected:
        if found.get(name) != size:
            fault = f"it has {found[name]:,} bytes, not {size:,}" if name in found else "it is gone"
            raise DamagedTokens(folder / name, fault)
    return manifest


def open_prepared(path: UPath, tokenizer: Tokenizer, files: list[str] | None = None) -> TokenStore:
    """The tokens in a folder. `files` replaces the names that the text's files had then."""
    manifest = read_manifest(path)
    used = manifest["tokenizer"]
    if used["fingerprint"] != tokenizer.fingerprint and not _has_grown(tokenizer, path, used):
        raise UserError(
            f"{path} was prepared with tokenizer {used['fingerprint'][:6]} ({used['name']}), but "
            f"this run uses {tokenizer.fingerprint[:6]} ({tokenizer.name}). Set tokenizer.path to "
            f"{path}, or prepare the text again with this run's tokenizer, into another folder."
        )
    manifest["files"] = files or manifest["files"]
    shards = _shards(path, manifest, tokenizer.end, doubled=tokenizer.begin == tokenizer.end)
    framed = tokenizer.begin is not None
    store = TokenStore(shards, tokenizer.vocab_size, manifest["fingerprint"], framed)
    store.corpus = manifest["corpus"]
    store.stretches = _stretches_in(path, manifest)
    store.made_from = [SourceFile(shards[0].path), *_text_files(manifest)]
    return store


def _stretches_in(path: UPath, manifest: dict[str, Any]) -> stretches.Stretches | None:
    if "seams" not in manifest:
        return None
    return stretches.Stretches(Folder(path), manifest["shards"], manifest["seams"])


def _text_files(manifest: dict[str, Any]) -> list[SourceFile]:
    """By their content, or else only by the names that they had."""
    if "file_digests" not in manifest:
        return [SourceFile(name) for name in manifest["files"]]
    pairs = zip(manifest["files"], manifest["file_digests"], strict=True)
    return [SourceFile(name, manifest["text_key"], digest) for name, digest in pairs]


def _has_grown(tokenizer: Tokenizer, path: UPath, used: dict[str, str]) -> bool:
    own = load_tokenizer(path / "tokenizer")
    return own.fingerprint == used["fingerprint"] and extends(tokenizer, own)


def counts_in(manifest: dict[str, Any]) -> dict[str, int]:
    return {key: manifest[key] for key in ("documents", "tokens", "empty", "rejected")}


def damage_in(path: UPath) -> str | None:
    """What is wrong with a finished folder, if anything, once every token has been checked.

    In a bucket, which keeps its own checksums and bills for each read, only the sizes are.
    """
    if not (path / MANIFEST).exists():
        return f"{path / MANIFEST}: is gone"
    try:
        manifest = read_manifest(path)
        if manifest["rejected"] and not (path / REJECTED).exists():
            raise DamagedTokens(path / REJECTED, "it is gone")
        if is_local(path) and (listed := _stretches_in(path, manifest)):
            listed.check()
        for shard in _shards(path, manifest, end=-1, doubled=False) if is_local(path) else ():
            shard.places()
            for start in range(0, shard.tokens, step := 512 * _CHECKED_TOKENS):
                shard.read(start, min(start + step, shard.tokens))
    except UserError as error:
        return error.what if isinstance(error, DamagedTokens) else f"{path / MANIFEST}: is damaged"
    finally:
        _checked.cache_clear()
    return None


def _shards(path: UPath, manifest: dict[str, Any], end: int, doubled: bool) -> list[_PreparedShard]:
    folder, dtype, files = Folder(path), np.dtype(manifest["dtype"]), manifest["files"]
    return [
        _PreparedShard(folder, f"{e['name']}.bin", e["tokens"], dtype, end, e, files, doubled)
        for e in manifest["shards"]
    ]
