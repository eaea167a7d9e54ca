"""A reader for each format: plain text, JSON, CSV and TSV, Parquet and Arrow.

Each yields a file's documents or rows in order, and a `Bad` for each line or row that holds none.
"""

import codecs
import csv
import io
import json
import re
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import orjson

from jaxpt.corpus.files import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    Block,
    Input,
    decompressed,
    field_names,
    open_stored,
    read_blocks,
    refusing,
)
from jaxpt.errors import UserError

_KEPT_BYTES = 4096  # Of a bad record, in rejected.jsonl.
_NOT_UTF8 = "is not UTF-8. If the file is Windows-1252, convert it with `iconv -f CP1252 -t UTF-8`"

_PARAGRAPH = re.compile(rb"^[ \t\r]*+[^\n].*(\n[ \t\r]*+[^\n].*)*+", re.MULTILINE)

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # A lone column's text may hold any of the others without quotes.
_PREAMBLE = re.compile(r'[\s,;|]*|"?sep=.?"?\s*')  # Empty rows, and Excel's hint.
_MOST_TITLES = 10

COLUMNAR = ("parquet", "arrow")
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
    origin: str | None = None
    """The name of the file in which `line` counts, if that is not `file`."""
    conversation: dict[str, Any] | None = None
    """Its `messages` and its `tools`, if it is one. `text` is then what they say."""
    fields: dict[str, Any] | None = None
    """The record's others, if they were asked for."""


class Filtered(NamedTuple):
    """A record that is left out."""

    document: Document
    reason: Literal["filtered", "false_label"] = "filtered"
    """`where` does so, or its label in preference data."""


class Bad(NamedTuple):
    """A line or a row that holds no document."""

    file: int
    line: int
    """0 stands for the whole file."""
    cause: str
    record: str


Record = Document | Filtered | Bad


class Row(NamedTuple):
    """A JSON object or a table's row, before its fields are looked at."""

    line: int
    fields: dict[str, Any]
    content: bytes = b""


def first_rows(file: Input, format: str, keys: list[str], count: int) -> list[dict[str, Any]]:
    """The fields of a file's first records."""
    rows = islice(all_rows(file, format, keys), count)
    return [row.fields for row in rows if isinstance(row, Row)]


def all_rows(file: Input, format: str, keys: list[str]) -> Iterator[Row | Bad]:
    """A whole file's. `keys` are the fields that are to be read."""
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        if format in COLUMNAR:
            yield from table_rows(file, stored, format)
        else:
            blocks = partial(read_blocks, file.name, stream, line=1, size=None)
            yield from text_rows(file, 0, format, blocks, keys)


def text_rows(
    file: Input, number: int, format: str, blocks: Callable[[str], Iterator[Block]], keys: list[str]
) -> Iterator[Row | Bad]:
    """Of JSON or a CSV. `blocks` cuts the bytes for a given `split`."""
    if format == "json":
        yield from _array_rows(file, number, blocks("file"), keys)
    elif format == "jsonl":
        for block in blocks("line"):
            yield from _json_rows(file, number, block, keys)
    else:
        yield from _csv_rows(file, number, blocks("line"), keys, format)


def bad_record(file: int, line: int, cause: str, record: bytes) -> Bad:
    return Bad(file, line, cause, record[:_KEPT_BYTES].decode(errors="backslashreplace"))


def encoding_fault(record: bytes) -> str | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        return f"byte {record[error.start]:#04x} {_NOT_UTF8}"
    return None


def no_such_key(key: str, keys: list[str]) -> str:
    names = field_names(keys)
    if key != "text":  # The user has named it, and knows by which option.
        return f'there is no "{key}" (choose among: {names})'
    pairs = "; or set prompt_key and completion_key" if len(keys) > 1 else ""
    return f'there is no "{key}" (choose with --text-key, or text_key, among: {names}{pairs})'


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
                yield bad_record(file, number, cause, record)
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


# JSON


def _json_rows(file: Input, number: int, block: Block, keys: list[str]) -> Iterator[Row | Bad]:
    """The object on each line of a block. What it has under `keys` is sound text."""
    content = _with_plain_newlines(block.content, first=block.line == 1)
    for line, record in enumerate(io.BytesIO(content), block.line):
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        if record := record.removeprefix(codecs.BOM_UTF8).rstrip():
            yield _json_row(file, number, line, record, keys)


def _json_row(file: Input, number: int, line: int, record: bytes, keys: list[str]) -> Row | Bad:
    try:
        value = orjson.loads(record)
    except orjson.JSONDecodeError as error:
        if file.rules.strict_json or not (value := _as_python_reads(record, keys)):
            fault = f"invalid JSON at column {error.colno}: {error.msg}"
            return bad_record(number, line, encoding_fault(record) or fault, record)
    if not isinstance(value, dict):
        return bad_record(number, line, "this is not a JSON object", record)
    return Row(line, value, record)


def _as_python_reads(record: bytes, keys: list[str]) -> Any:
    """The object, if its text is sound. Python writes NaN and lone surrogates; JSON has neither.

    Python's parser is several times as slow as orjson, so it gets only the lines that need it.
    """
    try:
        value = json.loads(record.decode())
        orjson.dumps([value.get(key) for key in keys])
    except (ValueError, RecursionError, TypeError, AttributeError):
        return None
    return value


def _array_rows(
    file: Input, number: int, blocks: Iterator[Block], keys: list[str]
) -> Iterator[Row | Bad]:
    """The objects of an array of any size. Each has the line on which it starts or, where they
    share lines, the number after that of the one before."""
    text, at, line, numbered, is_open = "", 0, 1, 0, False
    decode = json.JSONDecoder().raw_decode
    for block in blocks:
        text, at = text[at:] + block.content.decode(errors="surrogateescape"), 0
        while (start := _end_of(_BETWEEN_RECORDS, text, at)) < len(text):
            line, at = line + text.count("\n", at, start), start
            if text[at] == "[]"[is_open]:  # Joined files are one array after another.
                is_open, at = not is_open, at + 1
                continue
            try:
                _, end = decode(text, at)
            except (ValueError, RecursionError) as error:
                # A record that runs on into the next block looks broken too.
                if block.last or len(text) - at > MAX_RECORD_BYTES:
                    raise _broken_array(file, line, text, at, error) from None
                break
            numbered = max(line, numbered + 1)
            record = text[at:end].encode(errors="surrogateescape")
            yield _json_row(file, number, numbered, record, keys)
            line, at = line + record.count(b"\n"), end
    if is_open:
        raise UserError(f"{file.name}: is cut short: its array has no end. Copy or save it again.")


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    return found.end() if (found := pattern.match(text, at)) else at


def _broken_array(file: Input, line: int, text: str, at: int, error: Exception) -> UserError:
    """Where the record ends is unknown, so it cannot be set aside."""
    if not isinstance(error, json.JSONDecodeError):
        return UserError(f"{file.name}:{line}: this record cannot be read ({error}). Take it out.")
    line += text.count("\n", at, error.pos)
    return UserError(
        f"{file.name}:{line}: invalid JSON: {error.msg.removesuffix(' at')}. Mend the record, copy "
        f"the file again if it is cut short, or divide a record over {MAX_RECORD_BYTES >> 20} MiB."
    )


# CSV and TSV


def _csv_rows(
    file: Input, number: int, blocks: Iterable[Block], keys: list[str], format: str
) -> Iterator[Row | Bad]:
    """Each with the line on which it starts. The heading must have the first of any `keys`."""
    texts = (block.content.decode(errors="surrogateescape") for block in blocks)
    lines = (line.removeprefix("\ufeff") for t in texts for line in io.StringIO(t, newline=None))
    above, heading = _heading(file, key := keys[0] if keys else "text")
    if not heading:
        return
    delimiter, names = _columns(heading, key)
    if keys and _index_of(key, names) is None:
        raise UserError(
            f"{file.name}:{above + 1}: {no_such_key(key, names)}. If this line does not name the "
            "columns, start the file with one that does, or set the format to text."
        )
    dialect: dict[str, Any] = {"delimiter": delimiter}
    is_tsv = delimiter == "\t" or (format == "tsv" and len(names) == 1)
    if is_tsv and _is_unquoted(file, above, len(names)):
        dialect["quoting"] = csv.QUOTE_NONE
    if names[1:] and all(name.startswith(" ") for name in names[1:]):  # Typed as `id, text`.
        dialect["skipinitialspace"], names = True, [name.lstrip(" ") for name in names]
    reader, line = _reader(islice(lines, above + 1, None), **dialect), above + 2
    read = {key: column for key in keys if (column := _index_of(key, names)) is not None}
    headings = {column: key for key, column in read.items()}
    columns = {headings.get(n, name.strip(' "')): n for n, name in enumerate(names)} | read
    try:
        for row in reader:
            if row != names and any(map(str.strip, row)):  # Joined files repeat their heading.
                if cause := _csv_fault(row, len(names), read.values()):
                    content = delimiter.join(row).encode(errors="surrogateescape")
                    yield bad_record(number, line, cause, content)
                else:
                    yield Row(line, {name: row[column] for name, column in columns.items()})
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


def _csv_fault(row: list[str], columns: int, texts: Iterable[int]) -> str | None:
    if len(row) < columns or any(row[columns:]):
        return f"this row has {len(row)} fields, and the heading has {columns}"
    faults = (encoding_fault(row[column].encode(errors="surrogateescape")) for column in texts)
    return next(filter(None, faults), None)


def _heading(file: Input, key: str) -> tuple[int, str]:
    """How many lines come before the one that names the columns, and that one.

    It is the first, unless a later one has `key` and more filled cells than any title above it.
    """
    with _text_of(file) as lines:
        numbered = enumerate(line.removeprefix("\ufeff") for line in lines)
        filled = ((n, line) for n, line in numbered if not _PREAMBLE.fullmatch(line))
        above: list[tuple[int, str]] = []
        for number, line in islice(
            filled, 1 if file.rules.plain_formats_only else _MOST_TITLES + 1
        ):
            delimiter, names = _columns(line, key)
            if _index_of(key, names) is not None:
                widths = (_filled(_cells(title, delimiter)) for _, title in above)
                if max(widths, default=0) < _filled(names):
                    return number, line
            above.append((number, line))
    return above[0] if above else (0, "")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: 1 << 16]], delimiter=delimiter), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _columns(heading: str, key: str) -> tuple[str, list[str]]:
    """The delimiter that finds `key` in the heading, or else the most names; and the names.

    `csv.Sniffer` would go by the text, and take its apostrophes for quotes.
    """
    choices = [(each, _cells(heading, each)) for each in _NO_DELIMITER + _DELIMITERS]
    return max(choices, key=lambda each: (_index_of(key, each[1]) is not None, len(each[1])))


def _index_of(key: str, names: list[str]) -> int | None:
    """The column called `key` or, failing that, called so but for its spaces and letter case."""
    folded = [name.strip(' "').casefold() for name in names]
    for wanted, among in ((key, names), (key.casefold(), folded)):
        if wanted in among:
            return among.index(wanted)
    return None


def _is_unquoted(file: Input, above: int, columns: int) -> bool:
    """Whether quotes are plain text in a TSV: spreadsheets escape them, but most scripts do not."""
    joined = 0  # The first line that ends a row of several lines.
    with _text_of(file) as lines:
        reader, line = _reader(islice(lines, above, None), delimiter="\t"), 0
        try:
            for row in reader:
                if reader.line_num > line + 1 and not file.rules.tsv_quotes_join_rows:
                    joined = joined or above + reader.line_num
                    if columns > 1 and _is_whole_rows("\t".join(row), columns):
                        return True
                line = reader.line_num
        except csv.Error:
            with _text_of(file) as again:
                rows = filter(str.strip, islice(again, above, None))
                return len({row.count("\t") for row in rows}) == 1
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


def has_column(file: Input, key: str, format: str | None = None) -> bool:
    if (format := format or str(file.named_format)) in COLUMNAR:
        with open_stored(file) as stored, _open_table(file, stored, format) as (schema, _):
            return key in schema.names
    return _index_of(key, _columns(_heading(file, key)[1], key)[1]) is not None


# Parquet and Arrow


def column_records(
    file: Input, number: int, stored: IO[bytes], format: str, key: str, groups: slice, line: int
) -> Iterator[Record]:
    """The documents in one column, whose first row has the number `line`."""
    with _open_table(file, stored, format, [key], groups) as (schema, batches):
        _require_text_column(file, schema, key)
        streamed = _feather_strings(stored, schema, key) if format == "arrow" else None
        for row, value in enumerate(streamed or _column_values(batches, key), line):
            if value is None:
                yield Bad(number, row, f'"{key}" is null', "")
            elif len(value) > MAX_RECORD_BYTES:
                limit = f"{MAX_RECORD_BYTES >> 20} MiB"
                raise UserError(f"{file.name}:{row}: is over {limit}. Divide it.")
            else:
                try:
                    yield Document(number, row, value.decode())
                except UnicodeDecodeError:
                    yield bad_record(number, row, f'"{key}" is not UTF-8', value)


def _require_text_column(file: Input, schema: Any, key: str) -> None:
    if key not in schema.names:
        raise UserError(f"{file.name}: {no_such_key(key, schema.names)}.")
    if schema.names.count(key) > 1:
        raise UserError(f'{file.name}: more than one column is called "{key}". Rename the others.')
    kind = str(schema.field(key).type)
    if not re.match(r"(dictionary<values=)?(large_)?(string|binary)", kind):
        raise UserError(f'{file.name}: the column "{key}" holds {kind}, not text. Choose another.')


def _column_values(batches: Iterable[Any], key: str) -> Iterator[bytes | None]:
    for batch in batches:
        column = batch.column(key)
        words = column.dictionary.cast("large_binary") if hasattr(column, "dictionary") else None
        for some in _slices(column):
            values = some.cast("large_binary") if words is None else words.take(some.indices)
            yield from values.to_pylist()


def table_rows(
    file: Input,
    stored: IO[bytes],
    format: str,
    columns: Collection[str] = (),
    groups: slice = slice(None),
    line: int = 1,
) -> Iterator[Row]:
    with _open_table(file, stored, format, columns, groups) as (_, batches):
        rows = (row for batch in batches for some in _slices(batch) for row in some.to_pylist())
        yield from (Row(number, fields) for number, fields in enumerate(rows, line))


def _slices(batch: Any) -> Iterator[Any]:
    """A batch may be large, so its rows become Python's objects a few at a time."""
    return (batch.slice(at, _ROWS_AT_ONCE) for at in range(0, len(batch), _ROWS_AT_ONCE))


@contextmanager
def _open_table(
    file: Input,
    stored: IO[bytes],
    format: str,
    columns: Collection[str] = (),
    groups: slice = slice(None),
) -> Iterator[tuple[Any, Iterable[Any]]]:
    """Its schema, and batches with those of the `columns` that it has, or else with all.

    Parquet has row `groups`. Arrow is a Feather file, or a stream as `datasets` saves.
    """
    from pyarrow import ipc

    def wanted(schema: Any) -> list[int]:
        named = [number for number, name in enumerate(schema.names) if name in columns]
        return named or list(range(len(schema)))

    if format == "parquet":
        with open_parquet(file, stored) as parquet:
            schema, numbers = parquet.schema_arrow, range(parquet.num_row_groups)[groups]
            names = [schema.names[number] for number in wanted(schema)]
            yield schema, parquet.iter_batches(_ROWS_AT_ONCE, numbers, names, use_threads=False)
        return
    with _refusing_damage(file, "Arrow"):
        if _is_feather(stored):
            schema = ipc.open_file(stored).schema
            only = ipc.IpcReadOptions(included_fields=wanted(schema))
            reader = ipc.open_file(stored, options=only)
            yield schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = ipc.open_stream(stored)
            is_first_only = file.rules.first_arrow_stream_only
            batches = reader if is_first_only else _joined_streams(file, stored, reader)
            yield reader.schema, (batch.select(wanted(reader.schema)) for batch in batches)


def _is_feather(stored: IO[bytes]) -> bool:
    position = stored.tell()
    stored.seek(0)
    head = stored.read(len(ARROW_FILE))
    stored.seek(position)
    return head == ARROW_FILE


@contextmanager
def open_parquet(file: Input, stored: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    with _refusing_damage(file, "Parquet"):
        yield pyarrow.parquet.ParquetFile(
            stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )


def _refusing_damage(file: Input, format: str) -> AbstractContextManager[None]:
    import pyarrow

    kinds = (OSError, ValueError, IndexError, struct.error, pyarrow.ArrowException)
    return refusing(*kinds, why=lambda e: f"{file.name}: is damaged, or is not {format}: {e}")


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


# The strings of a Feather file. pyarrow reads only whole batches, and writes 65,536 rows in each,
# so books would fill the memory. Fields have their numbers in Arrow's File.fbs and Message.fbs.


def _feather_strings(stored: IO[bytes], schema: Any, key: str) -> Iterator[bytes | None] | None:
    """None for any other file or kind of column."""
    import pyarrow

    if str(schema.field(key).type) not in _OFFSETS or not _is_feather(stored):
        return None
    source = pyarrow.PythonFile(stored, "r")
    footer_end = source.size() - 10  # Then come its size and "ARROW1".
    [size] = struct.unpack("<i", source.read_at(4, footer_end))
    footer = _FlatTable.root(source.read_at(size, footer_end - size))
    is_current = footer.number(0, "h") == pyarrow.MetadataVersion.V5
    return _streamed(source, footer, schema, key) if is_current else None


def _streamed(source: Any, footer: "_FlatTable", schema: Any, key: str) -> Iterator[bytes | None]:
    import pyarrow

    column, offset_type = schema.get_field_index(key), _OFFSETS[str(schema.field(key).type)]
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
