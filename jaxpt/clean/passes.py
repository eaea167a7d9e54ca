"""A worker's tasks, each of which leaves a file behind, so that a killed job continues.

The corpus is read once, into parts. A part has a table of its `text`, and one of `marks`: what is
known of each document. The later passes go over the parts.
"""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from posixpath import basename, splitext
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from upath import UPath

from jaxpt.clean import rules
from jaxpt.clean.report import EXCERPT, Row, Tally, tally_of
from jaxpt.clean.rules import Cut
from jaxpt.clean.words import SHINGLE, Words, sketch
from jaxpt.config.data import ReadOptions
from jaxpt.corpus.documents import read_records
from jaxpt.corpus.files import CLEANED_FROM, CLEANING, CODE_SUFFIXES, json_lines
from jaxpt.corpus.index import Span, grouped
from jaxpt.corpus.readers import Bad, Document, Filtered, Record
from jaxpt.corpus.workers import Advance
from jaxpt.errors import UserError
from jaxpt.system.files import is_local, read_json, write_json, write_whole

PART = "part-{:06}.jsonl"
LONGEST = 4_000_000
"""Characters. A longer document is divided."""
_PART_CHARACTERS = 20 << 20
_BATCH_CHARACTERS = 1 << 18  # The work on them stays in the processor's cache.
_WORDS_OF_A_PAGE = 1000  # A longer document loses a quotation, and a shorter one goes with it.

_TEXT = pa.schema({"text": pa.large_string(), "fields": pa.large_binary()})
_MARKS = pa.schema(
    {
        "input": pa.int64(),  # The number of the file that was read.
        "file": pa.string(),
        "line": pa.int64(),
        "is_typeset": pa.bool_(),
        "bytes": pa.int64(),
        "removal": pa.binary(),  # In JSON, as are the cuts. Null if it stays so far.
        "cuts": pa.binary(),
        "digest": pa.binary(),  # Null if it is compared with no other.
        "words": pa.int64(),
        "signature": pa.binary(),
        "bands": pa.list_(pa.uint64()),
        "outer": pa.list_(pa.uint64()),
    }
)


class Piece(NamedTuple):
    """Some of the corpus, as one worker reads it."""

    key: str
    spans: list[Span]
    names: dict[int, str]
    """Of its files, by number, as they are to be shown."""
    following: Span | None
    """If the last document runs on into it."""


class Part(NamedTuple):
    name: str
    number: int
    first_id: int
    documents: int
    first_byte: int
    size: int


class _Entry(NamedTuple):
    """A document that is being judged."""

    input: int
    file: str
    line: int
    text: str
    cuts: Sequence[Cut] = ()
    fields: bytes = b""
    """Its record without its text, in JSON."""
    conversation: bytes | None = None
    is_passage: bool = False
    """Whether it is a line or a paragraph of a plain text."""
    is_typeset: bool = False
    """Whether it is a page, an e-book or a PDF: those may show code, but are no programs."""
    is_filtered: bool = False


def read_table(path: UPath) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(path.read_bytes(), options=options).read_all()


def write_table(path: UPath, table: pa.Table) -> None:
    stream, compression = pa.BufferOutputStream(), None if is_local(path) else "lz4"
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(stream, table.schema, options=options) as writer:
        writer.write_table(table)
    write_whole(path, stream.getvalue())


@dataclass(frozen=True)
class Job:
    out: UPath
    key: str
    """Stands for the corpus and all settings."""
    options: ReadOptions
    languages: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """The rules that are turned off."""
    phrases: str | None = None
    """The file with those of the evaluations, if there are any."""
    writes_text: bool = False
    most_characters: int | None = None
    """Of each piece, if only a sample is wanted."""

    def path(self, kind: str, part: Part | None = None) -> UPath:
        """Of a file that depends on the whole corpus."""
        return self.out / CLEANING / f"{self.key}{f'-{part.number}' if part else ''}.{kind}"

    def marks(self, part: Part) -> pa.Table:
        """The latest."""
        trimmed = self.path("marks", part)
        return read_table(trimmed if trimmed.exists() else self._as_read(part.name, "marks"))

    def framed(self, part: Part) -> tuple[pa.Table, np.ndarray]:
        """The marks as they were read, and the rows of those whose outer lines recur."""
        marks = read_table(self._as_read(part.name, "marks"))
        outer = marks["outer"].combine_chunks()
        recurs = np.isin(outer.flatten(), read_table(self.path("outer"))["hash"])
        return marks, np.unique(outer.value_parent_indices().to_numpy()[recurs])

    def _as_read(self, name: str, kind: str) -> UPath:
        return self.out / CLEANING / f"{name}.{kind}"

    # The first pass

    def read(self, advance: Advance, piece: Piece) -> dict[str, Any]:
        """Judge each document on its own. Stops at one bad record too many."""
        if not (self.out / CLEANING).exists():
            raise UserError(
                f"{self.out}: a worker cannot see this folder. Use an --out that machines share."
            )
        if (path := self._as_read(piece.key, "json")).exists():
            advance(sum(span.size for span in piece.spans))
            return read_json(path)
        receipt: dict[str, Any] = {"parts": [], "rejected": [], "empty": 0, "divided": 0}
        entries = self._entries(piece, receipt, advance)
        batches = grouped(entries, _weight, _BATCH_CHARACTERS)
        if self.most_characters:
            batches = islice(batches, max(1, self.most_characters // _BATCH_CHARACTERS))
        # A compressed file cannot be divided beforehand, so a piece may fill many parts.
        for number, first in enumerate(batches):
            texts, marks, weight = [], [], 0
            for batch in chain([first], batches):
                columns = [entry.text for entry in batch], [entry.fields for entry in batch]
                texts.append(pa.table(columns, schema=_TEXT))
                marks.append(self._examine(batch))
                if (weight := weight + sum(map(_weight, batch))) > _PART_CHARACTERS:
                    break
            name, table = f"{piece.key}-{number}", pa.concat_tables(marks).combine_chunks()
            write_table(self._as_read(name, "text"), pa.concat_tables(texts))
            write_table(self._as_read(name, "marks"), table)
            receipt["parts"].append((name, len(table), int(table["bytes"].to_numpy().sum())))
        if len(receipt["rejected"]) <= self.options.max_bad:
            write_json(path, receipt)
        return receipt

    def _entries(self, piece: Piece, receipt: dict[str, Any], advance: Advance) -> Iterator[_Entry]:
        plain = {span.number for span in piece.spans if span.format == "text"}
        typeset = {span.number for span in piece.spans if span.is_typeset}
        for record in _whole(_own_records(piece, self.options, advance), plain):
            if isinstance(record, Bad):
                receipt["rejected"].append(list(record))
                if len(receipt["rejected"]) > self.options.max_bad:
                    return
                continue
            document = record.document if isinstance(record, Filtered) else record
            if document is record and not (document.conversation or document.text.strip()):
                receipt["empty"] += document.first
                continue
            receipt["divided"] += not document.first
            file, line = document.origin or piece.names[document.file], document.line
            yield _Entry(
                input=document.file,
                file=file,
                line=line,
                text=document.text,
                fields=_json(self._fields(document) | {CLEANED_FROM: {"file": file, "line": line}}),
                conversation=_json(document.conversation) if document.conversation else None,
                is_passage=document.file in plain and self.options.split != "file",
                is_typeset=document.file in typeset,
                is_filtered=document is not record,
            )

    def _fields(self, document: Document) -> dict[str, Any]:
        """They must make a source that is read with no options."""
        fields = document.fields or {}
        if document.conversation and self.options.prompt_key:
            fields |= document.conversation
        if "text" in fields:  # It is not the text that was asked for.
            fields["other_text"] = fields.pop("text")
        return fields

    def _examine(self, entries: list[_Entry]) -> pa.Table:
        """Their marks. They are judged without the boilerplate that has been cut."""
        texts = ["" if e.is_filtered else rules.without(e.text, e.cuts, " ") for e in entries]
        words = Words(texts)
        sketches, counts = sketch(words), words.counts.tolist()
        sketched = {number: row for row, number in enumerate(sketches.texts.tolist())}
        junk = {} if "quality" in self.keep else rules.junk(texts, words, sketches)
        quotations = {}
        if self.phrases:
            quotations = _evaluations(self.out / CLEANING / self.phrases).quotations(words)
        rows = []
        for number, (entry, text) in enumerate(zip(entries, texts, strict=True)):
            # A speaker's name or a brace is no junk, nor a copy, however often it comes.
            is_scrap = entry.is_passage and counts[number] < SHINGLE and len(text) < 100
            fault = None if is_scrap or entry.conversation else junk.get(number)
            quoted, cuts = quotations.get(number, []), entry.cuts
            removal = self._removal(entry, text, counts[number], fault, quoted)
            if quoted and not removal:
                cuts = rules.merged([*cuts, *(rules.to_ends_of_lines(text, c) for c in quoted)])
            digest = signature = bands = None
            if not (is_scrap or entry.is_filtered):
                digest = xxhash.xxh3_128_digest(entry.conversation or text.strip().encode())
            if number in sketched and not entry.conversation:
                signature = sketches.signatures[sketched[number]].tobytes()
                bands = sketches.bands[sketched[number]] ^ np.uint64(_name_of_code(entry.file))
            is_whole = entry.conversation or entry.is_passage or _name_of_code(entry.file)
            outer = [] if is_whole or "boilerplate" in self.keep else rules.outer_lines(text)
            rows.append(
                {
                    "input": entry.input,
                    "file": entry.file,
                    "line": entry.line,
                    "is_typeset": entry.is_typeset,
                    "bytes": len(entry.text.encode()),
                    "removal": removal and _json(removal),
                    "cuts": _json(list(map(tuple, cuts))) if cuts else None,
                    "digest": digest,
                    "words": counts[number],
                    "signature": signature,
                    "bands": bands,
                    "outer": outer,
                }
            )
        return pa.Table.from_pylist(rows, _MARKS)

    def _removal(
        self, entry: _Entry, text: str, words: int, fault: str | None, quoted: list[Cut]
    ) -> Row | None:
        if entry.is_filtered:
            return {"reason": "filtered", "where": self.options.where}
        if fault:
            return {"reason": "quality", "cause": fault}
        has_language = self.languages and not _name_of_code(entry.file)
        if has_language and (code := rules.other_language(text, self.languages)):
            return {"reason": "language", "language": code}
        is_mostly_quoted = 2 * sum(cut.stop - cut.start for cut in quoted) > len(text)
        if quoted and (entry.conversation or words <= _WORDS_OF_A_PAGE or is_mostly_quoted):
            quote = text[quoted[0].start : quoted[0].stop][:EXCERPT]
            return {"reason": "contaminated", "against": quoted[0].against, "quote": quote}
        return None

    # The two passes for boilerplate, over the documents whose outer lines recur

    def list_lines(self, advance: Advance, part: Part) -> None:
        """Those at the edges. A copy does not count, or all lines of its original would recur."""
        if not (path := self.path("lines", part)).exists():
            copies = read_table(self.path("early-copies", part))["id"].to_numpy() - part.first_id
            outer, hashes = _hashes(self.path("outer")), [np.empty(0, np.uint64)]
            for text in self._texts(part, np.setdiff1d(self.framed(part)[1], copies)):
                hashes.append(np.fromiter(rules.edge_lines(text, outer), np.uint64))
            write_table(path, pa.table({"hash": np.concatenate(hashes)}))
        advance(part.size)

    def trim(self, advance: Advance, part: Part) -> None:
        """Mark the boilerplate, and judge anew each document that has some."""
        if not (path := self.path("marks", part)).exists():
            (marks, framed), repeated = self.framed(part), _hashes(self.path("boilerplate"))
            places = marks.select(["input", "file", "line", "is_typeset"]).take(framed).to_pylist()
            entries = {
                row: _Entry(**place, text=text, cuts=cuts)
                for row, place, text in zip(framed, places, self._texts(part, framed), strict=True)
                if (cuts := rules.boilerplate(text, repeated, may_be_code=not place["is_typeset"]))
            }
            anew = map(self._examine, grouped(entries.values(), _weight, _BATCH_CHARACTERS))
            order = np.arange(len(marks))
            order[list(entries)] = len(marks) + np.arange(len(entries))
            write_table(path, pa.concat_tables([marks, *anew]).take(order))
        advance(part.size)

    def _texts(self, part: Part, rows: np.ndarray) -> list[str]:
        if not len(rows):
            return []
        return read_table(self._as_read(part.name, "text"))["text"].take(rows).to_pylist()

    # The last pass

    def write(self, is_chat: bool, stride: int, advance: Advance, part: Part) -> Tally:
        """Write what stays, and list what goes. Each `stride` bytes, an excerpt is taken."""
        shard, path = self.out / PART.format(part.number), self.path("json", part)
        if path.exists() and (shard.exists() or not self.writes_text):
            advance(part.size)
            return read_json(path)
        marks, excerpts, kept_sizes = self.marks(part), [], []
        lines: list[bytes] = []
        removed: list[tuple[Row, str]] = []
        trimmed: list[Row] = []
        offset = part.first_byte
        for place, size, removal, cuts, text, fields in self._verdicts(part, marks):
            for at in range(-offset % stride, size, stride):
                start = max(0, at * len(text) // size - EXCERPT // 2)
                excerpts.append(text[start : start + EXCERPT])
            offset += size
            if removal:
                removed.append((place | removal | {"bytes": size}, text.strip()[:EXCERPT]))
                kept_sizes.append(-1)
                continue
            rows = [_cut_row(place, text, cut) for cut in cuts]
            trimmed += rows
            kept_sizes.append(size - sum(row["bytes"] for row in rows))
            if self.writes_text and is_chat:
                lines += (fields, b"\n")
            elif self.writes_text:
                left = orjson.dumps(rules.without(text, cuts))
                lines += (b'{"text":', left, b",", fields[1:], b"\n")
        if self.writes_text:
            write_whole(shard, b"".join(lines))
        write_whole(self.path("removed", part), json_lines(row for row, _ in removed))
        write_whole(self.path("trimmed", part), json_lines(trimmed))
        inputs, sizes = marks["input"].to_numpy(), marks["bytes"].to_numpy()
        tally = tally_of(inputs, sizes, np.array(kept_sizes), removed, trimmed, excerpts)
        write_json(path, tally)
        advance(part.size)
        return tally

    def _verdicts(
        self, part: Part, marks: pa.Table
    ) -> Iterator[tuple[Row, int, Row | None, list[Cut], str, bytes]]:
        """Each document's place and size, why it goes or what it loses, its text and its fields."""
        copies = {row["id"]: row for row in read_table(self.path("copies", part)).to_pylist()}
        batches = read_table(self._as_read(part.name, "text")).to_batches()
        contents = chain.from_iterable(zip(*b.to_pydict().values(), strict=True) for b in batches)
        columns = marks.select(["file", "line", "bytes", "removal", "cuts"]).to_pydict().values()
        rows = enumerate(zip(*columns, contents, strict=True), part.first_id)
        for number, (file, line, size, removal, cuts, (text, fields)) in rows:
            why = removal and orjson.loads(removal)
            if number in copies:
                why = _as_copy(copies[number])
            lost = list(map(Cut._make, orjson.loads(cuts))) if cuts else []
            yield {"file": file, "line": line}, size, why, lost, text, fields


def _as_copy(found: Row) -> Row:
    same_as = {"file": found["file"], "line": found["line"]}
    if (similarity := found["similarity"]) is None:
        return {"reason": "duplicate", "same_as": same_as}
    return {"reason": "near_duplicate", "same_as": same_as, "similarity": round(similarity, 2)}


def _cut_row(place: Row, text: str, cut: Cut) -> Row:
    lost = text[cut.start : cut.stop]
    row = place | {"reason": cut.reason} | ({"against": cut.against} if cut.against else {})
    at_line = 1 + text.count("\n", 0, cut.start)
    return row | {"at_line": at_line, "bytes": len(lost.encode()), "removed": lost}


def _json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_as_string)
    except orjson.JSONEncodeError:  # For a lone surrogate, or an integer of over 64 bits.
        return json.dumps(value, default=_as_string).encode()


def _as_string(value: Any) -> str:
    """A table's value for which JSON has no type."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _weight(entry: _Entry) -> int:
    """Characters, and an allowance for the memory that even an empty document takes."""
    return 200 + len(entry.text) + len(entry.fields)


@lru_cache(maxsize=64)
def _name_of_code(file: str) -> int:
    """A hash of a source file's name, and 0 for any other file.

    Two tables of characters differ in a line or two, and are two programs. So code is a near copy
    only of a file with the same name.
    """
    is_code = splitext(file)[1].lower() in CODE_SUFFIXES
    return xxhash.xxh3_64_intdigest(basename(file).encode()) if is_code else 0


@lru_cache(maxsize=1)
def _evaluations(path: UPath) -> rules.Evaluations:
    return rules.Evaluations(read_table(path))


@lru_cache(maxsize=1)
def _hashes(path: UPath) -> frozenset[int]:
    return frozenset(read_table(path)["hash"].to_pylist())


# Whole documents. Plain text comes in fragments, and a piece may end within one of its documents.


def _own_records(piece: Piece, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    """A piece takes the rest of its last document from the next one, which leaves that out."""
    first, is_owed = piece.spans[0], is_continued(piece.spans[0], options)
    for span in piece.spans:
        for record in read_records(span, options, advance, all_fields=True):
            if is_owed and isinstance(record, Document):
                seam, is_owed = _seam(record), False
                line = first.line + record.text.count("\n", 0, seam)
                record = record._replace(text=record.text[seam:], line=line)
            yield record
    if piece.following:
        records = read_records(piece.following, options)
        rest = next(record for record in records if isinstance(record, Document))
        yield rest._replace(text=rest.text[: _seam(rest)], last=True)


def is_continued(span: Span, options: ReadOptions) -> bool:
    """Whether a span may start within a document."""
    return span.format == "text" and options.split == "file" and span.start > 0


def _seam(fragment: Document) -> int:
    """How much of a span's first fragment goes with the piece before it."""
    return len(fragment.text) if fragment.last else _last_break(fragment.text)


def _last_break(text: str) -> int:
    """After a paragraph if there is one in the second half, or else after a line, or a word."""
    found = ((text.rfind(mark, len(text) // 2), len(mark)) for mark in ("\n\n", "\n", " "))
    return next((at + size for at, size in found if at >= 0), len(text))


def _whole(records: Iterator[Record], plain: set[int]) -> Iterator[Record]:
    """Fragments joined. Where a document is too long for that, only its first part is `first`."""
    held: Document | None = None
    for record in records:
        if not isinstance(record, Document):
            yield record
            continue
        held = held._replace(text=held.text + record.text) if held else record
        while len(held.text) > LONGEST and not held.conversation:
            cut = _last_break(held.text[:LONGEST])
            yield held._replace(text=held.text[:cut])
            line = held.line + held.text.count("\n", 0, cut) * (held.file in plain)
            held = held._replace(text=held.text[cut:], line=line, first=False)
        if record.last:
            yield held
            held = None
