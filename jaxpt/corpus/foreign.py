"""Token files that Megatron, datatrove, llm.c and nanoGPT made, read where they are."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxpt.corpus.inputs import Input
from jaxpt.corpus.prepared import MEGATRON_HEADER, MEGATRON_MAGIC, MEGATRON_TYPES
from jaxpt.corpus.ranges import Folder, Range
from jaxpt.corpus.signatures import refuse_other_content
from jaxpt.corpus.store import Shard
from jaxpt.errors import UserError
from jaxpt.tokenizer import Tokenizer

_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024
_HEAD_BYTES = 1 << 14
_WINDOW = 1024  # Entries of an index that are read at once.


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
        first, last = max(0, first - _WINDOW // 8), min(self.length, last + _WINDOW // 8)
        return Range(self.folder, self.name, self.offset + 8 * first, self.offset + 8 * last)

    def between(self, low: int, high: int) -> tuple[int, np.ndarray]:
        """The values in [low, high), and the place of the first of them."""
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
            last = min(last + max(len(values), _WINDOW), self.length)
            values = self.read(first, last)
        start, stop = values.searchsorted([low, high])
        return first + int(start), values[start:stop]


def _guess(value: int, left: int, right: int, smallest: int, largest: int) -> tuple[int, int]:
    """Documents are spread quite evenly, so a guess by proportion is seldom far off."""
    share = min(max((value - smallest) / max(largest - smallest, 1), 0.01), 0.99)
    first = max(left, left + int(share * (right - left)) - _WINDOW // 2)
    return first, min(first + _WINDOW, right)


@dataclass
class IndexedShard(Shard):
    """Bare ids, with the boundaries in another file."""

    offsets: _Column
    unit: int
    """What one token adds to an offset."""
    documents: _Column | None = None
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


class LlmcShard(Shard):
    """Ids behind a header, with the separator before each document."""

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        header = _LLMC_HEADER_BYTES // self.dtype.itemsize
        return super().byte_range(header + start, header + stop)

    def starts(self, start: int, stop: int) -> np.ndarray:
        return (self.read(start, stop) == self.separator).nonzero()[0] + start


def open_shard(file: Input, folder: Folder, format: str, tokenizer: Tokenizer) -> Shard:
    """A token file in the given format, or with `auto` in the one that its surroundings show."""
    head = folder.read(file.path.name, 0, min(file.size, _HEAD_BYTES))
    refuse_other_content(file, head)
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
    return IndexedShard(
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
    return IndexedShard(folder, file.path.name, tokens, dtype, tokenizer.end, ends, 1, None, name)


def _llmc(file: Input, folder: Folder, tokenizer: Tokenizer) -> Shard:
    magic, _, tokens = struct.unpack("<3I", folder.read(file.path.name, 0, 12))
    if magic not in _LLMC_TYPES:
        raise UserError(f"{file.name}: does not start with the header of an llm.c corpus.")
    dtype = np.dtype(_LLMC_TYPES[magic])
    _require_size(file, _LLMC_HEADER_BYTES + tokens * dtype.itemsize, "its header")
    separator = tokenizer.end if tokenizer.begin is None else tokenizer.begin
    return LlmcShard(folder, file.path.name, tokens, dtype, separator)


def _require_size(file: Input, size: int, authority: str) -> None:
    if file.size != size:
        raise UserError(
            f"{file.name}: has {file.size:,} bytes, but should have {size:,} going by {authority}. "
            "It is cut short or belongs elsewhere: restore it."
        )
