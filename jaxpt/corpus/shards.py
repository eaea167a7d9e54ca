"""The folder of prepared tokens: writing a shard, and reading them all with their checksums.

A shard also lists its stretches: its text in pieces of a few pages, each known by a hash. Where a
stretch ends depends only on the bytes around it. So a text has the same stretches wherever it
stands, and with any tokenizer. Stored runs name their held-out text by these hashes, so nothing
that decides them may change.
"""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, cast
from zlib import crc32

import numpy as np
import psutil
import xxhash
from upath import UPath

from jaxpt.corpus.files import MANIFEST, REJECTED, UNFINISHED
from jaxpt.corpus.store import (
    HASHES,
    LISTED_STRETCH,
    STRETCH,
    Folder,
    Location,
    Range,
    Shard,
    SourceFile,
    Stretches,
    TokenStore,
    checks_of,
)
from jaxpt.errors import UserError
from jaxpt.system.files import is_local, read_json, require_format, write_whole
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.tokenizer import extends

FORMAT_VERSION = 1
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
ANSWER = 1 << 30
"""In a conversation, this bit is set in the id of each token that is the assistant's."""
LEFT_OUT = ("filtered", "false_label", "dropped_reasoning_bytes")
"""A manifest's counts that only some sources have."""

_CHECKED_TOKENS = 2048  # Each run of this many has a checksum, so a read checks only what it uses.
# Of remote shards' checksums. A GiB holds those of 275 billion tokens.
_MOST_KEPT_BYTES = max(1 << 30, psutil.virtual_memory().total // 32)
_KEYS = {"documents", "tokens", "empty", "rejected", "tokenizer", "corpus", "files"}
_BASE = 0x9E3779B97F4A7C15

_SHORTEST, _LONGEST = 1024, 12 << 10  # Of a stretch, in bytes. A shorter document is one stretch.
_LONGEST_LOOSE = 1 << 16  # Bytes that may wait for the rest of their stretch. More are cut off.
_WORD_END = re.compile(rb"[^ \n][ \n]")
_BLOCK = 64  # Tokens whose lengths are added up together.
_AT_ONCE = 1 << 15  # Tokens, so that the work stays in the processor's cache.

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


def dtype_for(vocab_size: int, *, is_chat: bool = False) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 and not is_chat else "<i4")


def write_shard(out: UPath, name: str, ids: np.ndarray, origins: np.ndarray) -> Entry:
    """Store ids, whose documents each have a row in `origins`: first token, file number, line."""
    starts = origins[:, 0]
    code = next(code for code, dtype in MEGATRON_TYPES.items() if ids.dtype == dtype)
    index = [
        MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, len(starts), len(starts) + 1),
        np.diff(starts, append=len(ids)).astype("<i4").tobytes(),
        (starts * ids.itemsize).astype("<i8").tobytes(),
        np.arange(len(starts) + 1, dtype="<i8").tobytes(),
    ]
    sources = origins.astype("<i8").tobytes()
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


def write_stretches(out: UPath, name: str, stretches: np.ndarray) -> Entry:
    entries = np.empty(len(stretches), LISTED_STRETCH)
    entries[["hash", "start", "stop", "bytes"]] = stretches[stretches["hash"].argsort(stable=True)]
    entries["check"] = checks_of(entries)
    write_whole(out / f"{name}.hsh", entries.tobytes())
    return {
        "stretches": len(entries),
        "listed_bytes": int(stretches["bytes"].sum()),
        "lowest_hash": int(entries["hash"].min(initial=HASHES)),
    }


class LooseEnd(NamedTuple):
    """Text at a shard's edge, whose stretch runs on into the next shard or from the last."""

    text: str
    start: int
    stop: int
    opens: bool
    """Whether a stretch starts where it does."""


class StretchFinder:
    """Finds a shard's stretches, and their tokens, as its text is encoded."""

    def __init__(self, tokenizer: Tokenizer, *, parses: bool):
        self._encode = tokenizer.parse_batch if parses else tokenizer.encode_batch
        self._frame = tokenizer.begin, tokenizer.end
        self._token_bytes = tokenizer.token_bytes.astype(np.uint16)
        for token in tokenizer.special_ids - set(self._frame) if parses else ():
            self._token_bytes[token] = len(tokenizer.vocabulary.pieces[token].encode())
        self._starts_word = tokenizer.starts_word
        self.found = [np.empty(0, STRETCH)]
        self.loose: list[LooseEnd] = []
        self.pending: list[tuple[bytes, int, bool]] = []
        """Each text that was encoded apart, its first token, and whether it opens a document."""

    def cut(self, ids: np.ndarray, *, runs_on: bool) -> None:
        """Cut the pending text, whose tokens end `ids`. If it `runs_on`, its end stays pending."""
        if not self.pending:
            return
        texts, starts, opens = zip(*self.pending, strict=True)
        content, text_bounds = b"".join(texts), np.cumsum([0, *map(len, texts)])
        natural = edges_in(content, text_bounds[[True, *opens[1:], True]])
        edges = _with_long_gaps_divided(content, natural)
        tokens = self._tokens_at(edges, content, text_bounds, ids, np.array([*starts, len(ids)]))
        first, last, self.pending = 0, len(edges) - 1, []
        # The stretches at an open end are not known until the text beyond it is.
        if last and runs_on and len(content) - natural[-2] <= _LONGEST_LOOSE:
            last = int(edges.searchsorted(natural[-2]))
            self.pending = [(content[edges[last] :], int(tokens[last]), bool(last) or opens[0])]
        if last and not opens[0] and natural[1] <= _LONGEST_LOOSE:
            first = int(edges.searchsorted(natural[1]))
            head = content[: edges[first]].decode()
            self.loose.append(LooseEnd(head, starts[0], int(tokens[first]), opens=False))
        edges, tokens, view = edges[first : last + 1], tokens[first : last + 1], memoryview(content)
        hashes = [hash_of(view[a:b]) for a, b in pairwise(edges.tolist())]
        found = np.empty(len(hashes), STRETCH)
        found["hash"], found["bytes"] = hashes, np.diff(edges)
        found["start"], found["stop"] = tokens[:-1], tokens[1:]
        self.found.append(found)

    def _tokens_at(
        self,
        edges: np.ndarray,
        content: bytes,
        text_bounds: np.ndarray,
        ids: np.ndarray,
        token_bounds: np.ndarray,
    ) -> np.ndarray:
        """The token at each of the bytes `edges`. The bounds are the texts' in bytes and tokens."""
        owners = text_bounds.searchsorted(edges, side="right") - 1
        tokens = token_bounds[owners]
        if not len(inner := np.flatnonzero(edges > text_bounds[owners])):
            return tokens
        owners, first = owners[inner], token_bounds[0]
        spelling = _Spelling(ids[first:], self._token_bytes, token_bounds - first)
        # Counted from a text's end, since a tokenizer may put a space before it.
        remaining = text_bounds[owners + 1] - edges[inner]
        tokens[inner] = first + spelling.tokens_at(spelling.bounds[owners + 1] - remaining)
        surplus = (np.diff(spelling.bounds) - np.diff(text_bounds))[owners]
        # Where the tokenizer has changed a text, as by dropping spaces, its parts are counted.
        for owner in np.unique(owners[(surplus < 0) | (surplus > 1)]):
            own, (start, stop) = inner[owners == owner], token_bounds[owner : owner + 2]
            bounds = [text_bounds[owner], *edges[own], text_bounds[owner + 1]]
            parts = [content[low:high] for low, high in pairwise(bounds)]
            tokens[own] = start + self._tokens_before(parts, ids[start:stop])
        return tokens

    def _tokens_before(self, parts: list[bytes], ids: np.ndarray) -> np.ndarray:
        """Where each later part starts, among ids that do not spell their text byte for byte."""
        words = np.cumsum([_count_words(part) for part in parts])
        word_starts = np.flatnonzero(self._starts_word[ids])
        if words[-2] < words[-1] == len(word_starts):  # Far quicker than encoding them again.
            return word_starts[words[:-1]]
        begin, end = self._frame
        before, after = int(begin in ids[:1]), int(end in ids[-1:])
        counts = np.cumsum([len(part) for part in self._encode([part.decode() for part in parts])])
        return before + counts[:-1] * (len(ids) - before - after) // max(counts[-1], 1)


def hash_of(stretch: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(stretch) >> 12


def _count_words(text: bytes) -> int:
    is_space = np.frombuffer(b" " + text, np.uint8) <= ord(" ")
    return int(np.count_nonzero(is_space[:-1] > is_space[1:]))


class _Spelling:
    """How many bytes of text some ids stand for. A running sum over every token would slow
    preparing, so it is kept only for blocks of them."""

    def __init__(self, ids: np.ndarray, token_bytes: np.ndarray, bounds: np.ndarray):
        parts = np.split(ids, range(_AT_ONCE, len(ids), _AT_ONCE))
        self._lengths = np.concatenate([*map(token_bytes.take, parts), np.zeros(_BLOCK, np.uint16)])
        self._starts = _each_once(np.append(bounds, np.arange(0, len(ids), _BLOCK)))
        sums = np.add.reduceat(self._lengths, self._starts, dtype=np.uint32)
        self._before = sums.cumsum(dtype=np.int64) - sums
        self.bounds = self._before[self._starts.searchsorted(bounds)]
        """The bytes before each of the tokens `bounds`, the last of which is the end."""

    def tokens_at(self, offsets: np.ndarray) -> np.ndarray:
        """The first token that starts at or after each of these bytes."""
        blocks = np.maximum(self._before.searchsorted(offsets) - 1, 0)
        starts, wanted = self._starts[blocks], offsets - self._before[blocks]
        ends = self._lengths[starts[:, None] + np.arange(_BLOCK)].cumsum(axis=1, dtype=np.int32)
        return starts + 1 + (ends < wanted[:, None]).sum(axis=1)


def edges_in(content: bytes, documents: np.ndarray) -> np.ndarray:
    """The bounds of the `documents`, and the word ends within them that their bytes choose.

    Such an end counts if it is far enough from the one before it, and from its document's bounds.
    """
    if np.diff(documents).max(initial=0) < 2 * _SHORTEST:
        return _each_once(documents)
    # Two hashes of the next 8 bytes mark one position in 2,048. The first rules out most at once.
    text, found = np.frombuffer(content, np.uint8), []
    for at in range(0, len(text), step := 4 * _AT_ONCE):
        mixed = text[at : at + step + 7]
        for width, factor in ((1, 5), (2, 59), (4, 157)):
            mixed = mixed[:-width] * np.uint8(factor) + mixed[width:]
        found.append(at + np.flatnonzero(mixed == 77))
    marks = np.concatenate(found)
    marks = marks[(text[marks + 2] + text[marks + 3] + text[marks + 5]) % 8 == 1]
    marks = marks[np.diff(marks, append=len(text) + 8) > 8]  # A run of one character counts once.
    cuts = _word_ends(content, marks, documents[documents.searchsorted(marks, side="right")])
    following = documents.searchsorted(cuts, side="right")
    previous = np.maximum(np.append(0, cuts)[:-1], documents[following - 1])
    has_room = np.minimum(cuts - previous, documents[following] - cuts) >= _SHORTEST
    return _each_once(np.append(documents, cuts[has_room]))


def _with_long_gaps_divided(content: bytes, edges: np.ndarray) -> np.ndarray:
    more = [edges]
    for gap in np.flatnonzero(np.diff(edges) > _LONGEST + _SHORTEST):
        marks = np.arange(edges[gap] + _LONGEST, edges[gap + 1] - _SHORTEST, _LONGEST)
        more.append(_word_ends(content, marks, marks + _SHORTEST))
    return _each_once(np.concatenate(more))


def _word_ends(content: bytes, marks: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The first one after each mark, if it is near and comes before that mark's limit."""
    limits = np.minimum(limits, marks + _SHORTEST)
    found = map(partial(_WORD_END.search, content), marks.tolist(), limits.tolist())
    return _each_once(np.array([each.end() - 1 for each in found if each], np.int64))


def _each_once(offsets: np.ndarray) -> np.ndarray:
    """`np.unique`, which takes many times as long over numbers that are nearly in order."""
    offsets = np.sort(offsets, stable=True)
    return offsets[np.diff(offsets, prepend=-1) > 0]


def seams_of(
    path: UPath, manifest: dict[str, Any], loose: list[LooseEnd], tokenizer: Tokenizer, parses: bool
) -> list[Any]:
    """The stretches that no shard lists, from their `loose` ends in the source's tokens."""
    store = TokenStore(_shards(path, manifest, end=-1, doubled=False), tokenizer.vocab_size, "")
    joined: list[LooseEnd] = []
    for end in loose:
        if joined and joined[-1].stop == end.start and not end.opens:
            earlier = joined.pop()
            end = earlier._replace(text=earlier.text + end.text, stop=end.stop)
        joined.append(end)
    finder, seams = StretchFinder(tokenizer, parses=parses), []
    for text, offset, stop, _ in joined:
        finder.pending = [(text.encode(), 0, True)]
        finder.cut(store.read(offset, stop), runs_on=False)
        found = finder.found.pop()
        found["start"] += offset
        found["stop"] += offset
        seams += found.tolist()
    return seams


def file_sizes(entry: Entry, dtype: np.dtype) -> dict[str, int]:
    name, tokens, sequences = entry["name"], entry["tokens"], entry["sequences"]
    sizes = {
        f"{name}.bin": tokens * dtype.itemsize,
        f"{name}.idx": MEGATRON_HEADER.size + 20 * sequences + 8,
        f"{name}.sum": 8 * _runs(tokens),
        f"{name}.src": 24 * sequences,
    }
    if "stretches" in entry:
        sizes[f"{name}.hsh"] = LISTED_STRETCH.itemsize * entry["stretches"]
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
    step, total = _AT_ONCE, 0
    powers = np.full(step, _BASE, np.uint64).cumprod()
    for start in range(0, len(ids), step):
        part = ids[start : start + step].astype(np.uint64)
        total += int(part @ powers[: len(part)]) * pow(_BASE, start, 1 << 64)
    return total % (1 << 64)


def _runs(tokens: int) -> int:
    """How many checksums so many tokens have."""
    return math.ceil(tokens / _CHECKED_TOKENS)


def _checksums(ids: np.ndarray) -> bytes:
    starts = range(0, len(ids), _CHECKED_TOKENS)
    return b"".join([xxhash.xxh3_64_digest(ids.data[at : at + _CHECKED_TOKENS]) for at in starts])


@dataclass(eq=False)
class _PreparedShard(Shard):
    entry: Entry
    names: list[str]
    doubled: bool
    """Whether the end token serves as the begin token too."""
    keeps_sums = False
    _sums = b""
    _kept_bytes: ClassVar[int] = 0

    def ranges(self, start: int, stop: int) -> list[Range]:
        """While memory allows, a shard's checksums are fetched whole and kept. That saves a
        request for each later sequence."""
        first, last = start // _CHECKED_TOKENS, _runs(stop)
        ranges = super().ranges(first * _CHECKED_TOKENS, min(last * _CHECKED_TOKENS, self.tokens))
        if not self.keeps_sums and _PreparedShard._kept_bytes < _MOST_KEPT_BYTES:
            _PreparedShard._kept_bytes += 8 * _runs(self.tokens)
            self.keeps_sums = True
        if not self._sums:
            first, last = (0, _runs(self.tokens)) if self.keeps_sums else (first, last)
            ranges.append(Range(self.folder, f"{self.entry['name']}.sum", 8 * first, 8 * last))
        return ranges

    def sums(self, first: int, last: int) -> bytes:
        name = f"{self.entry['name']}.sum"
        if not self.keeps_sums:
            return self.folder.read(name, 8 * first, 8 * last)
        self._sums = self._sums or self.folder.read(name, 0, 8 * _runs(self.tokens))
        return self._sums[8 * first : 8 * last]

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = start // _CHECKED_TOKENS, _runs(stop)
        low = first * _CHECKED_TOKENS
        return _checked(self, first, last)[start - low : stop - low]

    def starts(self, start: int, stop: int) -> np.ndarray:
        starts = super().starts(start, stop)
        if self.doubled:
            starts = starts[self.read(start, stop)[starts - start] == self.separator]
        return starts[starts > 0] if start == 0 and self.entry["continues"] else starts

    def origins(self) -> np.ndarray:
        """A row for each document: its first token, its file's number and its line."""
        name = f"{self.entry['name']}.src"
        content = self.folder.read(name, 0, 24 * self.entry["sequences"])
        if crc32(content) != self.entry["src_crc32"]:
            raise DamagedTokens(self.folder.path / name, "it does not match its checksum")
        return np.frombuffer(content, "<i8").reshape(-1, 3)

    def locations(self, start: int, stop: int) -> list[Location]:
        origins = self.origins()
        first, last = origins[:, 0].searchsorted([start, stop - 1], side="right")
        rows = origins[first - 1 : last].tolist()
        return [Location(self._name(file), line) for _, file, line in rows]

    def _name(self, file: int) -> str:
        return self.names[file] if file >= 0 else self.entry["origins"][~file]

    def files(self) -> list[tuple[str, int]]:
        origins = self.origins()
        firsts = origins[np.diff(origins[:, 1], prepend=origins[0, 1] - 1) != 0].tolist()
        return [(self._name(file), start) for start, file, _ in firsts]


class _ChatShard(_PreparedShard):
    """A turn may end in the end token, so only the list of origins says where conversations do."""

    def read(self, start: int, stop: int) -> np.ndarray:
        return super().read(start, stop) & ~ANSWER

    def answers(self, start: int, stop: int) -> np.ndarray:
        return super().read(start, stop) >= ANSWER

    def starts(self, start: int, stop: int) -> np.ndarray:
        return self._starts[slice(*self._starts.searchsorted([start, stop]))]

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.origins()[:, 0].copy()


@lru_cache(maxsize=16)  # A sequence's tokens and its document starts come from the same runs.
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


class Prepared(NamedTuple):
    """A finished folder."""

    path: UPath
    manifest: dict[str, Any]


def open_prepared(path: UPath, tokenizer: Tokenizer, most: int | None = None) -> TokenStore:
    """The tokens in a folder, or at `most` its first so many."""
    manifest = read_manifest(path)
    used = manifest["tokenizer"]
    if used["fingerprint"] != tokenizer.fingerprint and not _has_grown(tokenizer, path, used):
        raise UserError(
            f"{path} was prepared with tokenizer {used['fingerprint'][:6]} ({used['name']}), but "
            f"this run uses {tokenizer.fingerprint[:6]} ({tokenizer.name}). Set tokenizer.path to "
            f"{path}, or prepare the text again with this run's tokenizer, into another folder."
        )
    own = load_tokenizer(path / "tokenizer") if manifest.get("chat") else None
    if own and own.chat_templates != tokenizer.chat_templates:
        raise UserError(
            f"{path} was prepared with another chat template than that of {tokenizer.name}. "
            "Prepare its conversations again with this run's tokenizer, into another folder."
        )
    store = joined([Prepared(path, manifest)], tokenizer, most)
    store.made_from = [SourceFile(path / f"{manifest['shards'][0]['name']}.bin")]
    store.made_from += text_files_of(manifest)
    return store


def joined(parts: Sequence[Prepared], tokenizer: Tokenizer, most: int | None = None) -> TokenStore:
    """Folders end to end. They end after `most` tokens, or with the conversation that has those."""
    doubled, manifests = tokenizer.begin == tokenizer.end, [part.manifest for part in parts]
    shards = [each for part in parts for each in _shards(*part, tokenizer.end, doubled)]
    fingerprint = fingerprint_of([shard.entry for shard in shards])
    store = TokenStore(shards, tokenizer.vocab_size, fingerprint, tokenizer.begin is not None)
    store.is_chat = any(manifest.get("chat") for manifest in manifests)
    store.corpus = " ".join(manifest["corpus"] for manifest in manifests)
    if most and most < store.tokens and store.is_chat:
        most = int(store.starts(most, store.tokens).min(initial=store.tokens))
    if most and most < store.tokens:
        store.keep_first(most, fingerprint_of(_first_entries(shards, most)))
    if all("seams" in manifest for manifest in manifests):
        store.stretches = Stretches([(Folder(path), own) for path, own in parts], store.tokens)
    return store


def _first_entries(shards: list[_PreparedShard], tokens: int) -> list[Entry]:
    """As they would be if the shards ended there."""
    entries: list[Entry] = []
    for shard in shards:
        if tokens <= shard.tokens:
            polynomial = _polynomial(Shard.read(shard, 0, tokens))
            return [*entries, {"tokens": tokens, "polynomial": f"{polynomial:x}"}]
        entries.append(shard.entry)
        tokens -= shard.tokens
    return entries


def text_files_of(manifest: dict[str, Any]) -> list[SourceFile]:
    """By their content, or else only by the names that they had."""
    if "file_digests" not in manifest:
        return [SourceFile(name) for name in manifest["files"]]
    pairs = zip(manifest["files"], manifest["file_digests"], strict=True)
    return [SourceFile(name, manifest["text_key"], digest) for name, digest in pairs]


def _has_grown(tokenizer: Tokenizer, path: UPath, used: dict[str, str]) -> bool:
    own = load_tokenizer(path / "tokenizer")
    return own.fingerprint == used["fingerprint"] and extends(tokenizer, own)


def counts_in(manifest: dict[str, Any]) -> dict[str, int]:
    counts = {key: manifest[key] for key in ("documents", "tokens", "empty", "rejected")}
    return counts | {key: manifest[key] for key in LEFT_OUT if manifest.get(key)}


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
        if is_local(path) and "seams" in manifest:
            Stretches([(Folder(path), manifest)], manifest["tokens"]).check()
        for shard in _shards(path, manifest, end=-1, doubled=False) if is_local(path) else ():
            shard.origins()
            for start in range(0, shard.tokens, step := 512 * _CHECKED_TOKENS):
                shard.read(start, min(start + step, shard.tokens))
    except UserError as error:
        return error.what if isinstance(error, DamagedTokens) else f"{path / MANIFEST}: is damaged"
    finally:
        _checked.cache_clear()
    return None


def _shards(path: UPath, manifest: dict[str, Any], end: int, doubled: bool) -> list[_PreparedShard]:
    folder, dtype, files = Folder(path), np.dtype(manifest["dtype"]), manifest["files"]
    kind = _ChatShard if manifest.get("chat") else _PreparedShard
    return [
        kind(folder, f"{e['name']}.bin", e["tokens"], dtype, end, e, files, doubled)
        for e in manifest["shards"]
    ]
