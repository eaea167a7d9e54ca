"""The text column of a Parquet, Arrow, CSV or TSV file."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

from jaxpt.corpus.blocks import BLOCK_BYTES, MAX_RECORD_BYTES, decompressed, open_stored
from jaxpt.corpus.inputs import Input
from jaxpt.corpus.records import Bad, Document, Record, bad_record, encoding_fault, no_such_key
from jaxpt.errors import UserError
from jaxpt.system.library_errors import is_transient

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
