"""Documents from plain text, JSON Lines and Parquet, each with its file and line."""

import codecs
import io
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import orjson
import xxhash

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.blocks import MAX_RECORD_BYTES, Block, decompressed, open_stored, read_blocks
from jaxpt.corpus.inputs import list_files
from jaxpt.corpus.survey import Span, open_parquet, survey
from jaxpt.corpus.workers import Advance, unwatched
from jaxpt.errors import UserError
from jaxpt.system.console import log

_KEPT_BYTES = 4096  # Of a bad record, in rejected.jsonl.
_PARAGRAPH = re.compile(rb"^[ \t\r]*+[^\n].*(\n[ \t\r]*+[^\n].*)*+", re.MULTILINE)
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


def read_texts(paths: Sequence[str], options: ReadOptions) -> Iterator[str]:
    """The whole text of every document that is not empty."""
    fragments = []
    for document in read_documents(survey(list_files(paths), options).spans, options):
        fragments.append(document.text)
        if document.last:
            if text := "".join(fragments):
                yield text
            fragments = []


def read_documents(spans: Iterable[Span], options: ReadOptions) -> Iterator[Document]:
    """The documents, passing over as many bad records as are allowed."""
    bad = 0
    for span in spans:
        for record in read_records(span, options):
            if isinstance(record, Document):
                yield record
            elif (bad := bad + 1) > options.max_bad:
                raise too_many_bad(span.file.name, record.line, record.cause, options.max_bad)
    if bad:
        log.warning("bad records passed over: %d.", bad)


def too_many_bad(file: str, line: int, cause: str, allowed: int) -> UserError:
    more = f"more than {allowed} bad lines" if allowed else "bad lines"
    return UserError(
        f"{file}:{line}: {cause}. Fix the line, or allow {more} with --max-bad "
        "(max_bad in a config's source)."
    )


def read_records(
    span: Span, options: ReadOptions, advance: Advance = unwatched
) -> Iterator[Record]:
    """All that a span holds."""
    with open_stored(span.file) as stored:
        if span.format == "parquet":
            yield from _rows(span, stored, options.text_key)
            advance(span.size)
            return
        split = options.split if span.format == "text" else "line"
        first = span.start == 0
        for content, line, last in _blocks(span, stored, split, advance):
            content = _with_plain_newlines(content, first)
            if span.format == "jsonl":
                yield from _objects(span.number, line, content, options.text_key)
            elif split == "file":
                yield from _text(span.number, line, content, first, last and not span.stop)
            else:
                yield from _parts(span.number, line, content, split)
            first = False


def _blocks(span: Span, stored: IO[bytes], split: str, advance: Advance) -> Iterator[Block]:
    file, position, digest = span.file, stored.seek(span.start), xxhash.xxh3_128()
    with decompressed(file, stored) as stream:
        size = None if file.compression else span.size
        for block in read_blocks(file.name, stream, split, span.line, size):
            digest.update(block.content)
            yield block
            advance(stored.tell() - position)
            position = stored.tell()
    if not file.compression and digest.hexdigest() != span.digest:
        raise UserError(f"{file.name}: changed while it was being read. Run the command again.")


def fragments(text: str, limit: int) -> Iterator[str]:
    """Cut a text into parts of at most `limit` characters, if possible where tokenizers cut."""
    start = 0
    while len(text) - start > limit:
        window = text[start : start + limit]
        found = re.match(r".*\S(?= \S)|.*\S(?=\n)|.*", window, re.DOTALL)
        size = found.end() if found else limit
        yield window[:size]
        start += size
    yield text[start:]


def _with_plain_newlines(content: bytes, first: bool) -> bytes:
    if b"\r" in content:
        content = content.replace(b"\r\n" if b"\n" in content else b"\r", b"\n")
    return content.removeprefix(codecs.BOM_UTF8) if first else content


def _bad(file: int, line: int, cause: str, record: bytes) -> Bad:
    return Bad(file, line, cause, record[:_KEPT_BYTES].decode(errors="backslashreplace"))


def _encoding_fault(record: bytes) -> str | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        return f"byte {record[error.start]:#04x} {_NOT_UTF8}"
    return None


def _text(file: int, line: int, content: bytes, first: bool, last: bool) -> Iterator[Record]:
    """One document or fragment. A line that is not UTF-8 is taken out, and the rest is kept."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        good = []
        for number, record in enumerate(re.findall(rb".*\n|.+", content), line):
            if cause := _encoding_fault(record):
                yield _bad(file, number, cause, record)
            else:
                good.append(record)
        if not good and first and last:
            return
        text = b"".join(good).decode()
    blank = first and last and text.isspace()
    yield Document(file, line if first else 1, "" if blank else text, first, last)


def _parts(file: int, line: int, content: bytes, split: str) -> Iterator[Record]:
    if split == "line":
        for number, record in enumerate(content.split(b"\n"), line):
            if record.strip():
                yield from _text(file, number, record, True, True)
        return
    counted = 0
    for paragraph in _PARAGRAPH.finditer(content):
        line += content.count(b"\n", counted, paragraph.start())
        counted = paragraph.start()
        yield from _text(file, line, paragraph[0], True, True)


def _objects(file: int, first_line: int, content: bytes, key: str) -> Iterator[Record]:
    for line, record in enumerate(io.BytesIO(content), first_line):
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        if not (record := record.removeprefix(codecs.BOM_UTF8).rstrip()):
            continue
        try:
            value = orjson.loads(record)
        except orjson.JSONDecodeError as error:
            cause = _encoding_fault(record) or f"invalid JSON at column {error.colno}: {error.msg}"
            yield _bad(file, line, cause, record)
            continue
        if not isinstance(value, dict):
            yield _bad(file, line, "this is not a JSON object", record)
        elif key not in value:
            yield _bad(file, line, _no_such_key(key, list(value)), record)
        elif not isinstance(value[key], str):
            found = "null" if value[key] is None else reprlib.repr(value[key])
            yield _bad(file, line, f'"{key}" is {found}, not a string', record)
        else:
            yield Document(file, line, value[key])


def _no_such_key(key: str, keys: list[str]) -> str:
    names = ", ".join(name[:60] for name in keys[:30]) or "none"
    return f'there is no "{key}" (choose with --text-key, or text_key, among: {names})'


def _rows(span: Span, stored: IO[bytes], key: str) -> Iterator[Record]:
    name = span.file.name
    with open_parquet(span.file, stored) as parquet:
        if key not in parquet.schema_arrow.names:
            raise UserError(f"{name}: {_no_such_key(key, parquet.schema_arrow.names)}.")
        kind = str(parquet.schema_arrow.field(key).type)
        if not re.match(r"(dictionary<values=)?(large_)?(string|binary)", kind):
            raise UserError(f'{name}: the column "{key}" holds {kind}, not text. Choose another.')
        groups = range(span.start, span.stop or parquet.num_row_groups)
        batches = parquet.iter_batches(64, groups, [key], use_threads=False)
        for row, value in enumerate(_values(batches), span.line):
            if value is None:
                yield Bad(span.number, row, f'"{key}" is null', "")
            elif len(value) > MAX_RECORD_BYTES:
                raise UserError(f"{name}:{row}: is over {MAX_RECORD_BYTES >> 20} MiB. Divide it.")
            else:
                try:
                    yield Document(span.number, row, value.decode())
                except UnicodeDecodeError:
                    yield _bad(span.number, row, f'"{key}" is not UTF-8', value)


def _values(batches: Iterable[Any]) -> Iterator[bytes | None]:
    for batch in batches:
        yield from batch.column(0).cast("large_binary").to_pylist()
