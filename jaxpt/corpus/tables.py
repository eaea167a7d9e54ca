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
def open_arrow(file: Input, stored: IO[bytes]) -> Iterator[tuple[Any, Iterable[Any]]]:
    """The schema and the batches of a Feather file, or of a stream such as `datasets` saves."""
    import pyarrow.ipc

    with _explained(file, "Arrow"):
        is_file = stored.read(len(ARROW_FILE)) == ARROW_FILE
        stored.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(stored)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield reader.schema, batches


def column_records(
    file: Input, number: int, first_row: int, key: str, schema: Any, batches: Iterable[Any]
) -> Iterator[Record]:
    """The documents in Arrow's batches, which are read only once the schema has text at `key`."""
    if key not in schema.names:
        raise UserError(f"{file.name}: {no_such_key(key, schema.names)}.")
    kind = str(schema.field(key).type)
    if not re.match(r"(dictionary<values=)?(large_)?(string|binary)", kind):
        raise UserError(f'{file.name}: the column "{key}" holds {kind}, not text. Choose another.')
    columns = (batch.column(key).cast("large_binary").to_pylist() for batch in batches)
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


def csv_records(file: Input, number: int, key: str, lines: Iterator[str]) -> Iterator[Record]:
    """The documents under the heading `key`, each with the line on which its row starts."""
    above, heading = _heading(lines)
    delimiter, names = _columns(heading, key)
    if (column := _place_of(key, names)) is None:
        raise UserError(
            f"{file.name}:{above + 1}: {no_such_key(key, names)}. If this line does not name the "
            "columns, start the file with one that does, or set the format to text."
        )
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t" and _is_unquoted(file):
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
        raise UserError(
            f"{file.name}:{line}: this row's quotes do not pair up ({error}). Put its text in "
            'quotes, and write each " within it twice.'
        ) from None


def has_column(file: Input, key: str) -> bool:
    if file.named_format == "arrow":
        with open_stored(file) as stored, open_arrow(file, stored) as (schema, _):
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


def _is_unquoted(file: Input) -> bool:
    """Whether quotes are plain text in a TSV: spreadsheets escape them, but most scripts do not."""
    with _text_of(file) as lines:
        try:
            for _ in _reader(lines, delimiter="\t"):
                pass
        except csv.Error:
            with _text_of(file) as again:
                return len({line.count("\t") for line in again if line.strip()}) == 1
    return False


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
