"""A reader for each format: plain text, JSON Lines, CSV and TSV, Parquet and Arrow.

Each yields a file's documents in order, and a `Bad` for each line or row that holds none.
"""

import codecs
import csv
import io
import json
import re
import reprlib
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from jaxpt.corpus.files import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    Block,
    Input,
    decompressed,
    open_stored,
)
from jaxpt.errors import UserError
from jaxpt.system.console import is_transient

_KEPT_BYTES = 4096  # Of a bad record, in rejected.jsonl.
_NOT_UTF8 = "is not UTF-8. If the file is Windows-1252, convert it with `iconv -f CP1252 -t UTF-8`"

_PARAGRAPH = re.compile(rb"^[ \t\r]*+[^\n].*(\n[ \t\r]*+[^\n].*)*+", re.MULTILINE)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # A lone column's text may hold any of the others without quotes.
_PREAMBLE = re.compile(r'[\s,;|]*|"?sep=.?"?\s*')  # Empty rows, and Excel's hint.

ARROW_FILE, ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_END_OF_STREAM = ARROW_STREAM + bytes(4)
_ROWS_AT_ONCE = 64
# The type of a column's offsets, by its own type.
_OFFSETS = {"string": "<i4", "binary": "<i4", "large_string": "<i8", "large_binary": "<i8"}


class Document(NamedTuple):
    """A document, or a fragment of one that is too long to hold at once."""

    file: int
    line: int
    text: str
    first: bool = True
    last: bool = True


class Bad(NamedTuple):
    """A line or a row that holds no document."""

    file: int
    line: int
    cause: str
    record: str


Record = Document | Bad


def _bad_record(file: int, line: int, cause: str, record: bytes) -> Bad:
    return Bad(file, line, cause, record[:_KEPT_BYTES].decode(errors="backslashreplace"))


def encoding_fault(record: bytes) -> str | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        return f"byte {record[error.start]:#04x} {_NOT_UTF8}"
    return None


def _no_such_key(key: str, keys: list[str]) -> str:
    names = ", ".join(name[:60] for name in keys[:30]) or "none"
    return f'there is no "{key}" (choose with --text-key, or text_key, among: {names})'


# Plain text


def text_records(
    number: int, block: Block, split: str, separators: list[str], *, first: bool, last: bool
) -> Iterator[Record]:
    """The documents in a block, which may be the `first` or the `last` of its file."""
    content = _with_plain_newlines(block.content, first)
    if split == "file":
        records = _decoded(number, block.line, content, first, last)
    elif split == "line":
        records = _lines(number, block.line, content)
    else:
        records = _paragraphs(number, block.line, content)
    # One byte is found far faster than several, and most blocks lack the first.
    if any(each[:1].encode() in content and each.encode() in content for each in set(separators)):
        return _divided(records, block.line, separators)
    return records


def _with_plain_newlines(content: bytes, first: bool) -> bytes:
    if b"\r" in content:
        content = content.replace(b"\r\n" if b"\n" in content else b"\r", b"\n")
    return content.removeprefix(codecs.BOM_UTF8) if first else content


def _decoded(file: int, line: int, content: bytes, first: bool, last: bool) -> Iterator[Record]:
    """One document or fragment. A line that is not UTF-8 is taken out, and the rest is kept."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        good = []
        for number, record in enumerate(re.findall(rb".*\n|.+", content), line):
            if cause := encoding_fault(record):
                yield _bad_record(file, number, cause, record)
            else:
                good.append(record)
        if not good and first and last:
            return
        text = b"".join(good).decode()
    blank = first and last and text.isspace()
    yield Document(file, line if first else 1, "" if blank else text, first, last)


def _lines(file: int, first_line: int, content: bytes) -> Iterator[Record]:
    for line, record in enumerate(content.split(b"\n"), first_line):
        if record.strip():
            yield from _decoded(file, line, record, first=True, last=True)


def _paragraphs(file: int, line: int, content: bytes) -> Iterator[Record]:
    counted = 0
    for paragraph in _PARAGRAPH.finditer(content):
        line += content.count(b"\n", counted, paragraph.start())
        counted = paragraph.start()
        yield from _decoded(file, line, paragraph[0], first=True, last=True)


def _divided(records: Iterable[Record], block_line: int, separators: list[str]) -> Iterator[Record]:
    """A document ends at each line that is a separator."""
    pattern = re.compile(rf"^[ \t]*(?:{'|'.join(map(re.escape, separators))})[ \t]*$\n?", re.M)
    for record in records:
        if not isinstance(record, Document) or len(texts := pattern.split(record.text)) == 1:
            yield record
            continue
        line = record.line if record.first else block_line
        for number, text in enumerate(texts, 1):
            first, last = record.first or number > 1, record.last or number < len(texts)
            if text.strip() or not (first and last):
                yield Document(record.file, line if first else record.line, text, first, last)
            line += text.count("\n") + 1


# JSON Lines


def json_records(file: Input, number: int, block: Block, key: str) -> Iterator[Record]:
    """The string under `key` on each line of a block."""
    content = _with_plain_newlines(block.content, first=block.line == 1)
    for line, record in enumerate(io.BytesIO(content), block.line):
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        if not (record := record.removeprefix(codecs.BOM_UTF8).rstrip()):
            continue
        try:
            value = orjson.loads(record)
        except orjson.JSONDecodeError as error:
            if file.rules.strict_json or not (value := _as_python_reads(record, key)):
                fault = f"invalid JSON at column {error.colno}: {error.msg}"
                yield _bad_record(number, line, encoding_fault(record) or fault, record)
                continue
        if not isinstance(value, dict):
            yield _bad_record(number, line, "this is not a JSON object", record)
        elif key not in value:
            yield _bad_record(number, line, _no_such_key(key, list(value)), record)
        elif not isinstance(value[key], str):
            found = "null" if value[key] is None else reprlib.repr(value[key])
            yield _bad_record(number, line, f'"{key}" is {found}, not a string', record)
        else:
            yield Document(number, line, value[key])


def _as_python_reads(record: bytes, key: str) -> Any:
    """The object, if its text is sound. Python writes NaN and lone surrogates; JSON has neither.

    Python's parser is several times as slow as orjson, so it gets only the lines that need it.
    """
    try:
        value = json.loads(record.decode())
        value[key].encode()
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return None
    return value


# CSV and TSV


def csv_records(
    file: Input, number: int, blocks: Iterable[Block], key: str, format: str
) -> Iterator[Record]:
    """The documents under the heading `key`, each with the line on which its row starts."""
    texts = (block.content.decode(errors="surrogateescape") for block in blocks)
    lines = (line.removeprefix("\ufeff") for t in texts for line in io.StringIO(t, newline=None))
    above, heading = _heading(lines)
    if not heading:
        return
    delimiter, names = _columns(heading, key)
    if (column := _index_of(key, names)) is None:
        raise UserError(
            f"{file.name}:{above + 1}: {_no_such_key(key, names)}. If this line does not name the "
            "columns, start the file with one that does, or set the format to text."
        )
    dialect: dict[str, Any] = {"delimiter": delimiter}
    is_tsv = delimiter == "\t" or (format == "tsv" and len(names) == 1)
    if is_tsv and _is_unquoted(file, len(names)):
        dialect["quoting"] = csv.QUOTE_NONE
    if names[1:] and all(name.startswith(" ") for name in names[1:]):  # Typed as `id, text`.
        dialect["skipinitialspace"], names = True, [name.lstrip(" ") for name in names]
    reader, line = _reader(lines, **dialect), above + 2
    try:
        for row in reader:
            if row != names and any(map(str.strip, row)):  # Joined files repeat their heading.
                yield _csv_record(number, line, row, column, len(names), delimiter)
            line = above + 2 + reader.line_num
    except csv.Error as error:  # Where the row ends is unknown, so it cannot be set aside.
        if "field limit" in str(error):
            raise UserError(
                f"{file.name}:{line}: a value in this row is over {MAX_RECORD_BYTES >> 20} MiB. "
                "Divide it, or close its quotes if they are open."
            ) from None
        raise UserError(
            f"{file.name}:{line}: this row's quotes do not pair up ({error}). Put its text in "
            'quotes, and write each " within it twice.'
        ) from None


def _csv_record(
    number: int, line: int, row: list[str], column: int, columns: int, delimiter: str
) -> Record:
    if len(row) < columns or any(row[columns:]):
        cause = f"this row has {len(row)} fields, and the heading has {columns}"
        record = delimiter.join(row).encode(errors="surrogateescape")
        return _bad_record(number, line, cause, record)
    content = row[column].encode(errors="surrogateescape")
    if fault := encoding_fault(content):
        return _bad_record(number, line, fault, content)
    return Document(number, line, row[column])


def _heading(lines: Iterator[str]) -> tuple[int, str]:
    """The line that names the columns, and how many come before it."""
    numbered = enumerate(lines)
    return next(((n, line) for n, line in numbered if not _PREAMBLE.fullmatch(line)), (0, ""))


def _columns(heading: str, key: str) -> tuple[str, list[str]]:
    """The delimiter that finds `key` in the heading, or else the most names; and the names.

    `csv.Sniffer` would go by the text, and take its apostrophes for quotes.
    """
    choices = [
        (delimiter, next(csv.reader([heading[: 1 << 16]], delimiter=delimiter), []))
        for delimiter in _NO_DELIMITER + _DELIMITERS
    ]
    return max(choices, key=lambda each: (_index_of(key, each[1]) is not None, len(each[1])))


def _index_of(key: str, names: list[str]) -> int | None:
    """The column called `key` or, failing that, called so but for its spaces and letter case."""
    folded = [name.strip(' "').casefold() for name in names]
    for wanted, among in ((key, names), (key.casefold(), folded)):
        if wanted in among:
            return among.index(wanted)
    return None


def _is_unquoted(file: Input, columns: int) -> bool:
    """Whether quotes are plain text in a TSV: spreadsheets escape them, but most scripts do not."""
    joined = 0  # The first line that ends a row of several lines.
    with _text_of(file) as lines:
        reader, line = _reader(lines, delimiter="\t"), 0
        try:
            for row in reader:
                if reader.line_num > line + 1 and not file.rules.tsv_quotes_join_rows:
                    joined = joined or reader.line_num
                    if columns > 1 and _is_whole_rows("\t".join(row), columns):
                        return True
                line = reader.line_num
        except csv.Error:
            with _text_of(file) as again:
                return len({line.count("\t") for line in again if line.strip()}) == 1
    if joined and columns == 1:
        raise UserError(
            f"{file.name}:{joined}: closes a quote that an earlier line opened. If those lines are "
            "one value, set the format to csv. If each is a document, set it to text, with split "
            "line, and take out the heading."
        )
    return False


def _is_whole_rows(text: str, columns: int) -> bool:
    """Whether each line is a row, with no escaped quote to show that a writer did the quoting."""
    lines = filter(str.strip, text.split("\n"))
    return '"' not in text and all(line.count("\t") == columns - 1 for line in lines)


@contextmanager
def _text_of(file: Input) -> Iterator[Iterator[str]]:
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        yield iter(lambda: text.readline(MAX_RECORD_BYTES), "")


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    return csv.reader(lines, strict=True, **dialect)


def has_column(file: Input, key: str) -> bool:
    if file.named_format == "arrow":
        with open_stored(file) as stored, open_arrow(file, stored, key) as (schema, _):
            return key in schema.names
    with _text_of(file) as lines:
        return _index_of(key, _columns(_heading(lines)[1], key)[1]) is not None


# Parquet and Arrow


def column_records(
    file: Input, number: int, first_row: int, key: str, schema: Any, values: Iterable[Any]
) -> Iterator[Record]:
    """The documents among a column's values, which are read only if the schema has text there."""
    if key not in schema.names:
        raise UserError(f"{file.name}: {_no_such_key(key, schema.names)}.")
    if schema.names.count(key) > 1:
        raise UserError(f'{file.name}: more than one column is called "{key}". Rename the others.')
    kind = str(schema.field(key).type)
    if not re.match(r"(dictionary<values=)?(large_)?(string|binary)", kind):
        raise UserError(f'{file.name}: the column "{key}" holds {kind}, not text. Choose another.')
    for row, value in enumerate(values, first_row):
        if value is None:
            yield Bad(number, row, f'"{key}" is null', "")
        elif len(value) > MAX_RECORD_BYTES:
            raise UserError(f"{file.name}:{row}: is over {MAX_RECORD_BYTES >> 20} MiB. Divide it.")
        else:
            try:
                yield Document(number, row, value.decode())
            except UnicodeDecodeError:
                yield _bad_record(number, row, f'"{key}" is not UTF-8', value)


def column_values(batches: Iterable[Any], key: str) -> Iterator[bytes | None]:
    """They are converted a few at a time, since a batch may be large."""
    for batch in batches:
        column = batch.column(key)
        words = column.dictionary.cast("large_binary") if hasattr(column, "dictionary") else None
        for at in range(0, len(column), _ROWS_AT_ONCE):
            some = column.slice(at, _ROWS_AT_ONCE)
            some = some.cast("large_binary") if words is None else words.take(some.indices)
            yield from some.to_pylist()


@contextmanager
def open_parquet(file: Input, stored: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    with _explained(file, "Parquet"):
        yield pyarrow.parquet.ParquetFile(
            stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )


@contextmanager
def open_arrow(file: Input, stored: IO[bytes], key: str) -> Iterator[tuple[Any, Iterable[Any]]]:
    """The schema and the values at `key`, of a Feather file or a stream as `datasets` saves."""
    import pyarrow.ipc

    with _explained(file, "Arrow"):
        is_feather = stored.read(len(ARROW_FILE)) == ARROW_FILE
        stored.seek(0)
        if is_feather:
            schema = pyarrow.ipc.open_file(stored).schema
            yield schema, _feather_values(stored, schema, key)
        else:
            reader = pyarrow.ipc.open_stream(stored)
            is_first_only = file.rules.first_arrow_stream_only
            batches = reader if is_first_only else _joined_streams(file, stored, reader)
            yield reader.schema, column_values(batches, key)


@contextmanager
def _explained(file: Input, format: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, ValueError, IndexError, struct.error, pyarrow.ArrowException) as error:
        if is_transient(error):
            raise
        raise UserError(f"{file.name}: is damaged, or is not {format}: {error}") from None


def _joined_streams(file: Input, stored: IO[bytes], reader: Any) -> Iterator[Any]:
    """The batches of each stream in a file. Arrow itself takes any end for the first one's."""
    import pyarrow.ipc

    schema = reader.schema
    while True:
        yield from reader
        stored.seek(stored.tell() - len(_END_OF_STREAM))
        if stored.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise UserError(f"{file.name}: is damaged: it is cut short. Copy or save it again.")
        if stored.tell() == file.size:
            return
        if (reader := pyarrow.ipc.open_stream(stored)).schema != schema:
            raise UserError(f"{file.name}: joins tables with other columns. Give each its file.")


def _feather_values(stored: IO[bytes], schema: Any, key: str) -> Iterator[bytes | None]:
    """pyarrow reads only whole batches, of 65,536 rows by default, so strings are streamed here.

    The numbers of the fields are those of File.fbs and Message.fbs, in Arrow's specification.
    """
    import pyarrow.ipc

    column, source = schema.get_field_index(key), pyarrow.PythonFile(stored, "r")
    footer_end = source.size() - 10  # Then come its size and "ARROW1".
    [size] = struct.unpack("<i", source.read_at(4, footer_end))
    footer = _FlatTable.root(source.read_at(size, footer_end - size))
    version, offset_type = footer.number(0, "h"), _OFFSETS.get(str(schema.field(key).type))
    if not offset_type or version != pyarrow.MetadataVersion.V5:
        only = pyarrow.ipc.IpcReadOptions(included_fields=[column])
        reader = pyarrow.ipc.open_file(source, options=only)
        yield from column_values(map(reader.get_batch, range(reader.num_record_batches)), key)
        return
    # An empty batch of the earlier columns shows how many buffers theirs are.
    arrays = [pyarrow.nulls(0, kind) for kind in schema.types[:column]]
    empty = pyarrow.record_batch(arrays, schema.names[:column])
    earlier = _BatchHeader.parse(empty.serialize().to_pybytes())
    for start, header_size, _ in footer.vector(3, "qi4xq"):  # Its batches.
        batch = _BatchHeader.parse(source.get_stream(start, header_size).read())
        first = len(earlier.buffers) - sum(earlier.extra_buffers)
        first += sum(batch.extra_buffers[: len(earlier.extra_buffers)])
        validity, offsets, text = (
            _open_buffer(source.get_stream(start + header_size + at, size), batch.codec)
            for at, size in batch.buffers[first : first + 3]
        )
        rows, nulls = batch.arrays[len(earlier.arrays)]
        if rows != batch.rows:
            raise ValueError(f"a batch of {batch.rows} rows has {rows} texts.")
        if rows:
            bits = validity.read() if nulls else None
            yield from _strings(bits, np.frombuffer(offsets.read(), offset_type, rows + 1), text)


def _open_buffer(stream: Any, codec: str | None) -> Any:
    """A compressed buffer starts with its plain size, or with -1 if it was left plain after all."""
    import pyarrow

    is_plain = not codec or stream.read(8) in (b"", struct.pack("<q", -1))
    return pyarrow.input_stream(stream, None if is_plain else codec, buffer_size=BLOCK_BYTES)


def _strings(validity: bytes | None, offsets: np.ndarray, text: Any) -> Iterator[bytes | None]:
    """One that is over the limit is cut just past it."""
    sizes = np.minimum(np.diff(offsets, prepend=0), MAX_RECORD_BYTES + 1)
    if sizes.min() < 0:
        raise ValueError("its text's offsets are out of order.")
    text.read(sizes[0])
    for row, size in enumerate(sizes[1:].data):
        if len(value := text.read(size)) < size:
            raise ValueError("its text is cut short.")
        is_valid = validity is None or validity[row // 8] >> row % 8 & 1
        yield value if is_valid else None


class _BatchHeader(NamedTuple):
    """What the message before a batch says of it."""

    rows: int
    arrays: list[Any]
    """The rows and the nulls of each column, and of each array within one."""
    buffers: list[Any]
    """The start in the batch's body and the size of each."""
    extra_buffers: list[int]
    """For each array of string views, how many buffers its text takes."""
    codec: str | None

    @classmethod
    def parse(cls, message: bytes) -> "_BatchHeader":
        if not (batch := _FlatTable.root(message[8:]).table(2)):
            raise ValueError("a batch has no header.")
        compression = batch.table(3)
        codec = ("lz4", "zstd")[compression.number(0, "B")] if compression else None
        extra_buffers = [count for [count] in batch.vector(4, "q")]
        arrays, buffers = batch.vector(1, "qq"), batch.vector(2, "qq")
        return cls(batch.number(0, "q"), arrays, buffers, extra_buffers, codec)


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer. A field that it lacks is 0, None or empty."""

    content: bytes
    start: int

    @classmethod
    def root(cls, content: bytes) -> "_FlatTable":
        return cls(content, struct.unpack_from("<I", content)[0])

    def number(self, field: int, code: str) -> int:
        return self._read(code, at) if (at := self._find(field)) else 0

    def table(self, field: int) -> "_FlatTable | None":
        at = self._find(field)
        return _FlatTable(self.content, at + self._read("I", at)) if at else None

    def vector(self, field: int, codes: str) -> list[Any]:
        if not (vector := self.table(field)):
            return []
        item, count = struct.Struct(f"<{codes}"), self._read("I", vector.start)
        first = vector.start + 4
        return [item.unpack_from(self.content, first + n * item.size) for n in range(count)]

    def _find(self, field: int) -> int | None:
        layout, entry = self.start - self._read("i", self.start), 4 + 2 * field
        offset = self._read("H", layout + entry) if entry < self._read("H", layout) else 0
        return self.start + offset if offset else None

    def _read(self, code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", self.content, at)[0]
