"""The text column of a Parquet, Arrow, CSV or TSV file."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any, NamedTuple

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.files import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    OTHER_SUFFIXES,
    TABLES,
    Input,
    Listing,
    decompressed,
    open_stored,
    refuse_other_content,
)
from jaxpt.corpus.listing import report_skipped
from jaxpt.errors import UserError
from jaxpt.system.console import is_transient, log

# MERGED corpus.records
# What a reader finds in a file: documents, and the lines or rows that hold none.

_KEPT_BYTES = 4096  # Of a bad record, in rejected.jsonl.
_NOT_UTF8 = "is not UTF-8. If the file is Windows-1252, convert it with `iconv -f CP1252 -t UTF-8`"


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


def bad_record(file: int, line: int, cause: str, record: bytes) -> Bad:
    return Bad(file, line, cause, record[:_KEPT_BYTES].decode(errors="backslashreplace"))


def encoding_fault(record: bytes) -> str | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        return f"byte {record[error.start]:#04x} {_NOT_UTF8}"
    return None


def no_such_key(key: str, keys: list[str]) -> str:
    names = ", ".join(name[:60] for name in keys[:30]) or "none"
    return f'there is no "{key}" (choose with --text-key, or text_key, among: {names})'


# MERGED corpus.tables

ARROW_FILE, ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_END_OF_STREAM = ARROW_STREAM + bytes(4)
_ROWS_AT_ONCE = 64

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # A lone column's text may hold any of the others without quotes.
_PREAMBLE = re.compile(r'[\s,;|]*|"?sep=.?"?\s*')  # Empty rows, and Excel's hint.


@contextmanager
def open_parquet(file: Input, stored: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    with _explained(file, "Parquet"):
        yield pyarrow.parquet.ParquetFile(
            stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )


@contextmanager
def open_arrow(file: Input, stored: IO[bytes], key: str) -> Iterator[tuple[Any, Iterable[Any]]]:
    """The schema and the batches of a Feather file, or of a stream such as `datasets` saves."""
    import pyarrow.ipc

    with _explained(file, "Arrow"):
        is_file = stored.read(len(ARROW_FILE)) == ARROW_FILE
        stored.seek(0)
        if is_file:
            schema = pyarrow.ipc.open_file(stored).schema
            only = pyarrow.ipc.IpcReadOptions(included_fields=schema.get_all_field_indices(key))
            reader = pyarrow.ipc.open_file(stored, options=only)
            yield schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pyarrow.ipc.open_stream(stored)
            is_first_only = file.rules.first_arrow_stream_only
            yield reader.schema, reader if is_first_only else _joined_streams(file, stored, reader)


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


def column_records(
    file: Input, number: int, first_row: int, key: str, schema: Any, batches: Iterable[Any]
) -> Iterator[Record]:
    """The documents in Arrow's batches, which are read only once the schema has text at `key`."""
    if key not in schema.names:
        raise UserError(f"{file.name}: {no_such_key(key, schema.names)}.")
    if schema.names.count(key) > 1:
        raise UserError(f'{file.name}: more than one column is called "{key}". Rename the others.')
    kind = str(schema.field(key).type)
    if not re.match(r"(dictionary<values=)?(large_)?(string|binary)", kind):
        raise UserError(f'{file.name}: the column "{key}" holds {kind}, not text. Choose another.')
    columns = (_values(batch.column(key)) for batch in batches)
    for row, value in enumerate(chain.from_iterable(columns), first_row):
        if value is None:
            yield Bad(number, row, f'"{key}" is null', "")
        elif len(value) > MAX_RECORD_BYTES:
            raise UserError(f"{file.name}:{row}: is over {MAX_RECORD_BYTES >> 20} MiB. Divide it.")
        else:
            try:
                yield Document(number, row, value.decode())
            except UnicodeDecodeError:
                yield bad_record(number, row, f'"{key}" is not UTF-8', value)


def _values(column: Any) -> Iterator[bytes | None]:
    """A few at a time, since a batch may be large."""
    words = column.dictionary.cast("large_binary") if hasattr(column, "dictionary") else None
    for at in range(0, len(column), _ROWS_AT_ONCE):
        some = column.slice(at, _ROWS_AT_ONCE)
        some = some.cast("large_binary") if words is None else words.take(some.indices)
        yield from some.to_pylist()


def csv_records(
    file: Input, number: int, format: str, key: str, lines: Iterator[str]
) -> Iterator[Record]:
    """The documents under the heading `key`, each with the line on which its row starts."""
    above, heading = _heading(lines)
    delimiter, names = _columns(heading, key)
    if (column := _place_of(key, names)) is None:
        raise UserError(
            f"{file.name}:{above + 1}: {no_such_key(key, names)}. If this line does not name the "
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


def has_column(file: Input, key: str) -> bool:
    if file.named_format == "arrow":
        with open_stored(file) as stored, open_arrow(file, stored, key) as (schema, _):
            return key in schema.names
    with _text_of(file) as lines:
        return _place_of(key, _columns(_heading(lines)[1], key)[1]) is not None


@contextmanager
def _explained(file: Input, format: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        if is_transient(error):
            raise
        raise UserError(f"{file.name}: is damaged, or is not {format}: {error}") from None


@contextmanager
def _text_of(file: Input) -> Iterator[Iterator[str]]:
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        yield iter(lambda: text.readline(MAX_RECORD_BYTES), "")


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    return csv.reader(lines, strict=True, **dialect)


def _heading(lines: Iterator[str]) -> tuple[int, str]:
    """The line that names the columns, and how many come before it."""
    numbered = enumerate(lines)
    return next(((n, line) for n, line in numbered if not _PREAMBLE.fullmatch(line)), (0, ""))


def _columns(heading: str, key: str) -> tuple[str, list[str]]:
    """The delimiter that finds `key` in the heading, or else the most names; and the names."""
    choices = [
        (delimiter, next(csv.reader([heading[: 1 << 16]], delimiter=delimiter), []))
        for delimiter in _NO_DELIMITER + _DELIMITERS
    ]
    return max(choices, key=lambda each: (_place_of(key, each[1]) is not None, len(each[1])))


def _place_of(key: str, names: list[str]) -> int | None:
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


def _csv_record(
    number: int, line: int, row: list[str], column: int, columns: int, delimiter: str
) -> Record:
    if len(row) < columns or any(row[columns:]):
        cause = f"this row has {len(row)} fields, and the heading has {columns}"
        return bad_record(number, line, cause, _as_stored(delimiter.join(row)))
    if fault := encoding_fault(content := _as_stored(row[column])):
        return bad_record(number, line, fault, content)
    return Document(number, line, row[column])


def _as_stored(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


# MERGED corpus.formats
# Which of a listing's files hold text, and in what format; or what they hold instead.

_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*,')
_NOT_JSON_LINES = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")
_OTHER_FILES = (
    "To read such files, name them with a glob or set the format. An archive must be unpacked, "
    "and a PDF or a Word file converted to text."
)


def text_files(listing: Listing, options: ReadOptions) -> list[Input]:
    """The files to read as text. Those that a folder holds for another purpose are named."""
    files = listing.files
    if options.format == "auto":
        files = list(filter(_may_be_text, files))
        files = _without_side_tables(files, options.text_key)
    names = {file.name for file in files}
    others = [file for file in listing.files if file.name not in names]
    report_skipped(*listing.skipped, *(file.name for file in others))
    kinds = Counter[str]()
    for file in others:
        kinds[file.suffix] += file.size
    most = ", ".join(suffix for suffix, _ in kinds.most_common(3))
    if not files:
        only = f", only {most} files. {_OTHER_FILES}" if others else " to read. Name its files."
        raise UserError(f"{listing.name}: holds no text, JSON Lines or table{only}")
    if kinds.total() > sum(file.size for file in files):
        log.warning("most of %s is skipped: its %s files. %s", listing.name, most, _OTHER_FILES)
    return files


def format_of(file: Input, options: ReadOptions) -> str:
    """What a file holds, going by the options, its name and its first bytes."""
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        head = stream.read(1 << 16).removeprefix(codecs.BOM_UTF8)
    named = file.named_format if options.format == "auto" else options.format
    refuse_other_content(file, head)
    if head.startswith(b"PAR1\x15"):
        named = "parquet"
    elif head.startswith(ARROW_FILE) or (head.startswith(ARROW_STREAM) and b"\0" in head[:8]):
        named = "arrow"
    if named in ("parquet", "arrow"):
        if file.compression:
            raise UserError(f"{file.name}: this format is read only as it is. Decompress the file.")
        return named
    _require_utf8(file, head)
    if options.format == "auto" and _is_json(head):
        if named == "text":
            raise UserError(
                f"{file.name}: is named as plain text but holds JSON. "
                "Set the format to jsonl, or to text if the JSON itself is to be learned."
            )
        named = "jsonl"
    if named == "jsonl" and (found := _NOT_JSON_LINES.match(head)):
        strings = re.match(rb'\s*\[\s*"', head)
        program = "." if found[1] != b"[" else ".[] | {text: .}" if strings else ".[]"
        raise UserError(
            f"{file.name}: is not JSON Lines, which has one whole object on each line. Convert it "
            f"with `jq -c '{program}'`, or leave it out by naming the other files with a glob."
        )
    return named or "text"


def _may_be_text(file: Input) -> bool:
    """A title such as `Mrs. Dalloway` has no extension, though it seems to."""
    if file.chosen or file.named_format or not file.suffix:
        return True
    if file.suffix in OTHER_SUFFIXES or file.rules.lists_by_name:
        return False
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        head = stream.read(1 << 12)
    # Text in another encoding is refused later, with its cause.
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return is_wide or not re.search(rb"[\x00-\x08\x0e-\x19]", head)


def _without_side_tables(files: list[Input], key: str) -> list[Input]:
    """Among other text, a table counts only if it has the column and is not another file's twin."""
    stems = {file.stem for file in files if file.suffix not in TABLES}

    def counts(file: Input) -> bool:
        if file.chosen or file.suffix not in TABLES:
            return True
        return file.stem not in stems and has_column(file, key)

    return list(filter(counts, files)) or files  # With nothing else, the reader lists the columns.


def _require_utf8(file: Input, head: bytes) -> None:
    start = head[:128]
    marked = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not marked and b"\0" not in start:
        return
    for encoding in ("UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE"):
        text = start.decode(encoding, "replace")
        mostly_ascii = 2 * len(re.findall(r"[ -~\r\n]", text)) > len(text)
        if mostly_ascii or text.startswith("\ufeff"):
            raise UserError(
                f"{file.name}: is {encoding}. Save it as UTF-8, for example with "
                f"`iconv -f {encoding} -t UTF-8`, or leave it out."
            )
    line = start.count(b"\n", 0, start.index(b"\0")) + 1
    raise UserError(
        f"{file.name}:{line}: holds a NUL byte. If the file is UTF-8 text, take those out with "
        "`tr -d '\\0'`. If it is not text, leave it out."
    )


def _is_json(head: bytes) -> bool:
    """Whether a file starts as JSON does or, if its start is broken, half of its lines do."""
    return bool(_JSON.match(head)) or 0 < head.count(b"\n") <= 2 * head.count(b'\n{"')
