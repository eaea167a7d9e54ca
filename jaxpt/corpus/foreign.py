"""Token files that Megatron, datatrove, llm.c and nanoGPT made, read where they are.

They do not say which tokenizer made them, so samples of them are checked against the run's.
"""

import re
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from jaxpt.corpus.files import TOKEN_SUFFIXES, Input, Listing, refuse_lfs_pointer
from jaxpt.corpus.listing import report_skipped
from jaxpt.corpus.shards import MEGATRON_HEADER, MEGATRON_MAGIC, MEGATRON_TYPES, is_prepared
from jaxpt.corpus.store import Folder, Range, Shard, SourceFile, TokenStore
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.files import is_local
from jaxpt.tokenizer import Tokenizer, load_tokenizer

_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024
_HEAD_BYTES = 1 << 14
_ENTRIES = 1024  # Of an index, that are read at once.
_COMPANION = re.compile(r".*\.(idx|ds\.index|ds\.metadata)")
_VALIDATION = re.compile(r"(.*_)?val(_\d+)?\.bin")

_WINDOWS, _WINDOW_TOKENS = 64, 1 << 16
_EXCERPTS, _EXCERPT_TOKENS = 64, 64
# Of the ids, when their text is encoded again: with and without the separator as another sign.
_LEAST_KEPT, _LEAST_KEPT_ALONE = 0.9, 0.97
_FIX = "Set tokenizer.path to the tokenizer that made them"


def open_foreign(listing: Listing, format: str, tokenizer: Tokenizer) -> TokenStore:
    """The token files in a listing as one stream, once samples of it suit the tokenizer."""
    name, shards = listing.name, _open_shards(listing, format, tokenizer)
    store = TokenStore(shards, tokenizer.vocab_size, fingerprint="")
    store.made_from = [SourceFile(shard.path) for shard in shards if shard.tokens]
    if not store.tokens:
        raise UserError(f"{name}: holds no tokens. Expected .bin or .ds files.")
    for made_by in {shard.tokenizer_name for shard in shards if isinstance(shard, _IndexedShard)}:
        if made_by and made_by != tokenizer.name:
            _compare_tokenizers(name, made_by, tokenizer)

    windows = store.samples(_WINDOWS, _WINDOW_TOKENS)
    with ThreadPoolExecutor(16) as pool:
        samples = list(pool.map(lambda window: store.read(*window), windows))
        starts = list(pool.map(lambda window: store.starts(*window) - window[0], windows))
    pairs = list(zip(samples, starts, strict=True))
    firsts = np.concatenate([ids[at] for ids, at in pairs])
    lasts = np.concatenate([ids[at[at > 0] - 1] for ids, at in pairs])
    lasts = np.append(lasts, store.read(store.tokens - 1, store.tokens))
    ids = np.concatenate(samples)
    _check_separator(name, shards[0], ids, lasts, tokenizer)
    if not listing.files[0].rules.any_tokenizer:
        least = _LEAST_KEPT if shards[0].separator in ids else _LEAST_KEPT_ALONE
        _check_spelling(name, ids, tokenizer, least)

    sizes = np.array([shard.tokens for shard in shards], "<i8")
    store.fingerprint = xxhash.xxh3_128_hexdigest(sizes.tobytes() + ids.astype("<i4").tobytes())
    store.framed = bool((firsts == tokenizer.begin).all() and (lasts == tokenizer.end).all())
    excerpt = tokenizer.decode(ids[:64].tolist())
    log.info("%s was tokenized elsewhere. Check that this reads well: %r", name, excerpt)
    return store


def _compare_tokenizers(name: str, made_by: str, tokenizer: Tokenizer) -> None:
    try:
        original = load_tokenizer(made_by)
    except UserError:
        log.warning(
            "%s was made with the tokenizer %s, which could not be compared with %s.",
            *(name, made_by, tokenizer.name),
        )
        return
    if not np.array_equal(original.token_bytes, tokenizer.token_bytes):
        raise UserError(f"{name}: was made with {made_by}, not {tokenizer.name}. {_FIX}.")


def _check_separator(
    name: str, shard: Shard, ids: np.ndarray, lasts: np.ndarray, tokenizer: Tokenizer
) -> None:
    """`lasts` holds the last id of each document that ends within the sampled `ids`."""
    if shard.separator in ids:
        return
    missing = f"{tokenizer.name}'s separator (id {shard.separator}) is not among these tokens"
    if isinstance(shard, _LlmcShard):
        raise UserError(f"{name}: {missing}. {_FIX}.")
    # An id that ends every document and occurs nowhere else is a separator, not a full stop.
    if len(lasts) > 2 and (lasts == lasts[0]).all() and (ids == lasts[0]).sum() <= len(lasts):
        raise UserError(
            f"{name}: {missing}; their documents end with id {lasts[0]}. {_FIX}, "
            "and tokenizer.end_token if they used another end token."
        )
    log.warning("%s: %s, so the model will not learn to end a text.", name, missing)


def _check_spelling(name: str, ids: np.ndarray, tokenizer: Tokenizer, least: float) -> None:
    """A tokenizer's own ids come back when their text is encoded. Another's are cut otherwise."""
    kept = total = 0
    for at in range(0, len(ids), max(_EXCERPT_TOKENS, len(ids) // _EXCERPTS)):
        excerpt = ids[at : at + _EXCERPT_TOKENS]
        for part in np.split(excerpt, np.flatnonzero(tokenizer.token_bytes[excerpt] == 0)):
            inner = Counter(part[4:-4].tolist())  # Its ends may be parts of words or characters.
            text = tokenizer.decode(part[1:].tolist())
            kept += (inner & Counter(tokenizer.encode(text))).total()
            total += inner.total()
    is_tiny = ids.max() < tokenizer.vocab_size // 100  # Characters' ids may pass for bytes'.
    if total >= 4 * _EXCERPT_TOKENS and (is_tiny or kept < least * total):
        raise UserError(
            f"{name}: these ids are not as {tokenizer.name} would give them. With it, they start "
            f"{tokenizer.decode(ids[:24].tolist())!r}. {_FIX}, or train on the text."
        )


# The formats


def _open_shards(listing: Listing, format: str, tokenizer: Tokenizer) -> list[Shard]:
    files, skipped = [], list(listing.skipped)
    shards = [file for file in listing.files if file.suffix in TOKEN_SUFFIXES]
    has_training = not all(_VALIDATION.fullmatch(file.path.name) for file in shards)
    for file in listing.files:
        held_out = has_training and not file.chosen and _VALIDATION.fullmatch(file.path.name)
        if _COMPANION.fullmatch(file.name):
            continue
        if (file.suffix in TOKEN_SUFFIXES and not held_out) or (file.chosen and format != "auto"):
            files.append(file)
        else:
            skipped.append(file.name)
    report_skipped(*skipped)
    parents = [file.path.parent for file in files]
    folders = {parent: Folder(parent) for parent in parents}
    if ours := next(filter(is_prepared, folders), None):
        raise UserError(f"{listing.name}: is a part of prepared tokens. Give the folder, {ours}.")
    opener = partial(_open_shard, format=format, tokenizer=tokenizer)
    # Threads hide a bucket's latency, but on a disk they only get in each other's way.
    with ThreadPoolExecutor(1 if all(map(is_local, folders)) else 32) as pool:
        return list(pool.map(opener, files, map(folders.get, parents)))


def _open_shard(file: Input, folder: Folder, format: str, tokenizer: Tokenizer) -> Shard:
    """A token file in the given format, or with `auto` in the one that its surroundings show."""
    head = folder.read(file.path.name, 0, min(file.size, _HEAD_BYTES))
    refuse_lfs_pointer(file, head)
    if head.startswith(b"\x93NUMPY") and not file.rules.any_content_as_text:
        raise UserError(f"{file.name}: is a NumPy array. Write its ids to a train.bin by `tofile`.")
    if format == "auto":
        format = _format_of(file, folder, head)
    if format == "nanogpt":
        dtype = np.dtype("<u2") if file.rules.narrow_ids else _bare_type(head, tokenizer)
        tokens = file.size // dtype.itemsize
        _require_size(file, tokens * dtype.itemsize, f"{8 * dtype.itemsize}-bit ids")
        return Shard(folder, file.path.name, tokens, dtype, tokenizer.end)
    opener = {"megatron": _megatron, "datatrove": _datatrove, "llmc": _llmc}[format]
    return opener(file, folder, tokenizer)


def _format_of(file: Input, folder: Folder, head: bytes) -> str:
    if file.suffix == ".ds":
        return "datatrove"
    if f"{file.path.stem}.idx" in folder.sizes:
        return "megatron"
    if int.from_bytes(head[:4], "little") in _LLMC_TYPES:
        return "llmc"
    if "meta.pkl" in folder.sizes:
        raise UserError(
            f"{file.name}: meta.pkl beside it marks nanoGPT's character ids. Train on the text "
            "instead, or set `format: nanogpt` if your tokenizer has these very ids."
        )
    if file.path.name.lower() not in ("train.bin", "val.bin"):
        raise UserError(
            f"{file.name}: has no header and no .idx beside it. Restore the .idx, or set "
            "`format: nanogpt` if it holds bare ids."
        )
    return "nanogpt"


def _bare_type(head: bytes, tokenizer: Tokenizer) -> np.dtype:
    """The widest type that gives ids: narrower ones, taken in pairs, are far too large for ids."""
    for dtype in map(np.dtype, ("<u8", "<u4")):
        ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
        if ids.any() and ids.max() < max(tokenizer.vocab_size, 1 << 16):
            return dtype
    return np.dtype("<u2")


def _megatron(file: Input, folder: Folder, tokenizer: Tokenizer) -> Shard:
    index = f"{file.path.stem}.idx"
    size = folder.sizes.get(index, 0)
    header = folder.read(index, 0, min(MEGATRON_HEADER.size, size))
    magic, version, code, sequences, boundaries = MEGATRON_HEADER.unpack(
        header.ljust(MEGATRON_HEADER.size)
    )
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_TYPES:
        raise UserError(
            f"{folder.path / index}: is missing, or is not an index of integer ids in Megatron's "
            "mmap format. Restore it, or prepare the text again."
        )
    dtype, pointers = np.dtype(MEGATRON_TYPES[code]), len(header) + 4 * sequences
    if size - (pointers + 8 * sequences + 8 * boundaries) not in (0, sequences):
        raise UserError(
            f"{folder.path / index}: its size does not fit its {sequences:,} sequences. Restore it."
        )
    offsets = _Column(folder, index, pointers, sequences, file.size)
    documents = _Column(folder, index, pointers + 8 * sequences, boundaries, sequences)
    end = 0
    if sequences:
        [length] = struct.unpack("<i", folder.read(index, pointers - 4, pointers))
        end = int(offsets.read(sequences - 1, sequences)[0]) + length * dtype.itemsize
    _require_size(file, end, index)
    tokens, unit = file.size // dtype.itemsize, dtype.itemsize
    return _IndexedShard(
        folder, file.path.name, tokens, dtype, tokenizer.end, offsets, unit, documents
    )


def _datatrove(file: Input, folder: Folder, tokenizer: Tokenizer) -> Shard:
    index, metadata = f"{file.path.name}.index", f"{file.path.name}.metadata"
    if index not in folder.sizes:
        raise UserError(
            f"{folder.path / index}: is missing, and it says where the documents end. Restore it."
        )
    documents = folder.sizes[index] // 8
    ends = _Column(folder, index, 0, documents, 0)
    tokens = int(ends.read(documents - 1, documents)[0]) if documents else 0
    dtype = np.dtype("<u4" if file.size > 3 * tokens else "<u2")
    _require_size(file, tokens * dtype.itemsize, index)
    about = folder.read(metadata, 0, folder.sizes.get(metadata, 0)).decode(errors="replace")
    name = about.partition("\n")[0].partition("|")[0]
    ends = ends._replace(top=tokens)
    return _IndexedShard(folder, file.path.name, tokens, dtype, tokenizer.end, ends, 1, None, name)


def _llmc(file: Input, folder: Folder, tokenizer: Tokenizer) -> Shard:
    magic, _, tokens = struct.unpack("<3I", folder.read(file.path.name, 0, 12))
    if magic not in _LLMC_TYPES:
        raise UserError(f"{file.name}: does not start with the header of an llm.c corpus.")
    dtype = np.dtype(_LLMC_TYPES[magic])
    _require_size(file, _LLMC_HEADER_BYTES + tokens * dtype.itemsize, "its header")
    separator = tokenizer.end if tokenizer.begin is None else tokenizer.begin
    return _LlmcShard(folder, file.path.name, tokens, dtype, separator)


def _require_size(file: Input, size: int, authority: str) -> None:
    if file.size != size:
        raise UserError(
            f"{file.name}: has {file.size:,} bytes, but should have {size:,} going by {authority}. "
            "It is cut short or belongs elsewhere: restore it."
        )


class _LlmcShard(Shard):
    """Ids behind a header, with the separator before each document."""

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        header = _LLMC_HEADER_BYTES // self.dtype.itemsize
        return super().byte_range(header + start, header + stop)

    def starts(self, start: int, stop: int) -> np.ndarray:
        return (self.read(start, stop) == self.separator).nonzero()[0] + start


@dataclass
class _IndexedShard(Shard):
    """Bare ids, with the boundaries in another file."""

    offsets: "_Column"
    unit: int
    """What one token adds to an offset."""
    documents: "_Column | None" = None
    """Which offsets start documents, where some start only sentences."""
    tokenizer_name: str = ""

    def ranges(self, start: int, stop: int) -> list[Range]:
        ranges = [*super().ranges(start, stop), self.offsets.likely_range(start * self.unit)]
        if self.documents:
            ranges.append(self.documents.likely_range(self.documents.top * start // self.tokens))
        return ranges

    def starts(self, start: int, stop: int) -> np.ndarray:
        first, offsets = self.offsets.between(start * self.unit, stop * self.unit)
        if self.documents:
            offsets = offsets[self.documents.between(first, first + len(offsets))[1] - first]
        starts = offsets // self.unit
        return np.unique(starts if start else np.append(0, starts))  # Empty documents repeat one.


class _Column(NamedTuple):
    """A rising array of 64-bit integers in an index file, none above `top`."""

    folder: Folder
    name: str
    offset: int
    length: int
    top: int

    def read(self, start: int, stop: int) -> np.ndarray:
        content = self.folder.read(self.name, self.offset + 8 * start, self.offset + 8 * stop)
        values = np.frombuffer(content, "<i8")
        if (values[1:] < values[:-1]).any():
            raise UserError(f"{self.folder.path / self.name}: is damaged. Restore it.")
        return values

    def likely_range(self, value: int) -> Range:
        """Where `between` will look first for a value near this one."""
        first, last = _guess(value, 0, self.length, 0, self.top)
        first, last = max(0, first - _ENTRIES // 8), min(self.length, last + _ENTRIES // 8)
        return Range(self.folder, self.name, self.offset + 8 * first, self.offset + 8 * last)

    def between(self, low: int, high: int) -> tuple[int, np.ndarray]:
        """The values in [low, high), and the index of the first of them."""
        left, right, smallest, largest = 0, self.length, 0, self.top
        while True:
            first, last = _guess(low, left, right, smallest, largest)
            values = self.read(first, last)
            if first > left and values[0] >= low:
                right, largest = first, int(values[0])
            elif last < right and values[-1] < low:
                left, smallest = last, int(values[-1])
            else:
                break
        while last < self.length and not (len(values) and values[-1] >= high):
            last = min(last + max(len(values), _ENTRIES), self.length)
            values = self.read(first, last)
        start, stop = values.searchsorted([low, high])
        return first + int(start), values[start:stop]


def _guess(value: int, left: int, right: int, smallest: int, largest: int) -> tuple[int, int]:
    """Documents are spread quite evenly, so a guess by proportion is seldom far off."""
    share = min(max((value - smallest) / max(largest - smallest, 1), 0.01), 0.99)
    first = max(left, left + int(share * (right - left)) - _ENTRIES // 2)
    return first, min(first + _ENTRIES, right)
