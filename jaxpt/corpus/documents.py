"""Documents from plain text, JSON Lines and tables, each with its file and line."""

import codecs
import heapq
import io
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import orjson
import xxhash

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.files import Block, decompressed, open_stored, read_blocks
from jaxpt.corpus.index import Corpus, Span, survey
from jaxpt.corpus.listing import list_files
from jaxpt.corpus.readers import (
    Document,
    Record,
    bad_record,
    column_records,
    csv_records,
    encoding_fault,
    no_such_key,
    open_arrow,
    open_parquet,
)
from jaxpt.corpus.workers import Advance, unwatched
from jaxpt.errors import UserError
from jaxpt.system.console import log

# MERGED corpus.documents

_PARAGRAPH = re.compile(rb"^[ \t\r]*+[^\n].*(\n[ \t\r]*+[^\n].*)*+", re.MULTILINE)
_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")  # Corpora spell these for any tokenizer.


def read_texts(paths: Sequence[str], options: ReadOptions) -> Iterator[tuple[str, str]]:
    """The name of its file and the whole text, of each document to score that is not empty."""
    spans, fragments = survey(list_files(paths, scored=True), options).spans, []
    names = {span.number: span.file.name for span in spans}
    for document in read_documents(spans, options):
        fragments.append(document.text)
        if document.last:
            if text := "".join(fragments):
                yield names[document.file], text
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
    span: Span, options: ReadOptions, advance: Advance = unwatched, end_token: str | None = None
) -> Iterator[Record]:
    """All that a span holds. In plain text, a line that only spells an end token is no text."""
    separators = [*_SEPARATORS, *filter(None, [end_token])]
    if options.special_tokens == "parse" or span.file.rules.separators_as_text:
        separators = []
    with open_stored(span.file) as stored:
        if span.format in ("parquet", "arrow"):
            yield from _rows(span, stored, options.text_key)
            advance(span.size)
            return
        if span.format in ("csv", "tsv"):
            lines = _lines(_blocks(span, stored, "line", advance))
            yield from csv_records(span.file, span.number, span.format, options.text_key, lines)
            return
        split = options.split if span.format == "text" else "line"
        first = span.start == 0
        for content, line, last in _blocks(span, stored, split, advance):
            content = _with_plain_newlines(content, first)
            if span.format == "jsonl":
                records = _objects(span, line, content, options.text_key)
            elif split == "file":
                records = _text(span.number, line, content, first, last and not span.stop)
            else:
                records = _parts(span.number, line, content, split)
            if span.format == "text" and any(each.encode() in content for each in separators):
                records = _divided(records, line, separators)
            yield from records
            first = False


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


def _text(file: int, line: int, content: bytes, first: bool, last: bool) -> Iterator[Record]:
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


def _objects(span: Span, first_line: int, content: bytes, key: str) -> Iterator[Record]:
    file = span.number
    for line, record in enumerate(io.BytesIO(content), first_line):
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        if not (record := record.removeprefix(codecs.BOM_UTF8).rstrip()):
            continue
        try:
            value = orjson.loads(record)
        except orjson.JSONDecodeError as error:
            if span.file.rules.strict_json or not (value := _as_python_reads(record, key)):
                fault = f"invalid JSON at column {error.colno}: {error.msg}"
                yield bad_record(file, line, encoding_fault(record) or fault, record)
                continue
        if not isinstance(value, dict):
            yield bad_record(file, line, "this is not a JSON object", record)
        elif key not in value:
            yield bad_record(file, line, no_such_key(key, list(value)), record)
        elif not isinstance(value[key], str):
            found = "null" if value[key] is None else reprlib.repr(value[key])
            yield bad_record(file, line, f'"{key}" is {found}, not a string', record)
        else:
            yield Document(file, line, value[key])


def _as_python_reads(record: bytes, key: str) -> Any:
    """The object, if its text is sound. Python writes NaN and lone surrogates; JSON has neither."""
    try:
        value = json.loads(record.decode())
        value[key].encode()
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return None
    return value


def _lines(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        for line in io.StringIO(block.content.decode(errors="surrogateescape"), newline=None):
            yield line.removeprefix("\ufeff")


def _rows(span: Span, stored: IO[bytes], key: str) -> Iterator[Record]:
    records = partial(column_records, span.file, span.number, span.line, key)
    if span.format == "arrow":
        with open_arrow(span.file, stored, key) as (schema, batches):
            yield from records(schema, batches)
        return
    with open_parquet(span.file, stored) as parquet:
        groups = range(span.start, span.stop or parquet.num_row_groups)
        batches = parquet.iter_batches(64, groups, [key], use_threads=False)
        yield from records(parquet.schema_arrow, batches)


# MERGED corpus.sampling
# An even sample of a corpus of any size, to train a tokenizer on or to size a run by.

_EXCERPT_CHARACTERS = 4096
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # The fractions of its multiples are as evenly spread as can be.
_MOST_READ_BYTES = 4 << 30


class Sample(NamedTuple):
    texts: list[str]
    corpus_characters: int
    """Of the whole corpus. It is an estimate if that is too large to be read through."""


def sample(corpora: Sequence[Corpus], vocab_size: int) -> list[str]:
    """A thousand characters for each token to be learned, shared equally between the corpora."""
    characters = min(max(1000 * vocab_size, 2_000_000), 64_000_000)
    return [text for each in corpora for text in draw(each, characters // len(corpora)).texts]


def draw(corpus: Corpus, characters: int) -> Sample:
    """Excerpts from all over the corpus, in its order, chosen in one pass."""
    kept: list[tuple[float, int, str]] = []
    spans, read = _spans_to_read(corpus), 0
    for number, text in enumerate(_excerpts(spans, corpus.options)):
        heapq.heappush(kept, (number * _GOLDEN_RATIO % 1, number, text))
        read += len(text)
        characters -= len(text)
        while characters < 0 and len(kept) > 1:
            characters += len(heapq.heappop(kept)[2])
    if not kept:
        raise UserError(f"{corpus.name}: every document is empty or bad.")
    whole, part = (sum(span.size for span in each) for each in (corpus.spans, spans))
    texts = [text for _, _, text in sorted(kept, key=lambda item: item[1])]
    return Sample(texts, read * whole // part)


def _spans_to_read(corpus: Corpus) -> list[Span]:
    pieces = corpus.pieces
    count = min(len(pieces), max(_MOST_READ_BYTES // corpus.piece_bytes, 32))
    chosen = (pieces[(2 * n + 1) * len(pieces) // (2 * count)] for n in range(count))
    return [span for piece in chosen for span in piece]


def _excerpts(spans: list[Span], options: ReadOptions) -> Iterator[str]:
    rest = ""
    for document in read_documents(spans, options):
        # With the rest carried over, the excerpts do not depend on how a file was cut into blocks.
        texts = list(fragments(rest + document.text, _EXCERPT_CHARACTERS))
        rest = "" if document.last else texts.pop()
        yield from filter(None, texts)
