"""A corpus's documents, each with its file and line: all of them, or an even sample."""

import heapq
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import xxhash

from jaxpt.config.data import ReadOptions
from jaxpt.corpus import readers
from jaxpt.corpus.conversations import LABEL, conversation_in, is_to_avoid, text_of
from jaxpt.corpus.extract import extracted
from jaxpt.corpus.files import (
    CLEANED_FROM,
    BadRecord,
    Block,
    decompressed,
    open_stored,
    read_blocks,
)
from jaxpt.corpus.hub import list_named
from jaxpt.corpus.index import Corpus, Span, evenly_spread, index_corpus, keys_read
from jaxpt.corpus.readers import Bad, Document, Filtered, Record, Row
from jaxpt.corpus.where import Where
from jaxpt.corpus.workers import Advance, unwatched
from jaxpt.errors import UserError
from jaxpt.system.console import log

_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")  # Corpora spell these for any tokenizer.
_EXCERPT_CHARACTERS = 4096
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # The fractions of its multiples are as evenly spread as can be.
_MOST_READ_BYTES = 4 << 30


def read_texts(
    paths: Sequence[str],
    options: ReadOptions,
    subset: str | None = None,
    end_token: str | None = None,
) -> Iterator[tuple[str, str]]:
    """The name of its file and the whole text, of each document to score that is not empty."""
    corpus = index_corpus(list_named(paths, subset, scored=True, in_place=True), options)
    if corpus.is_chat:
        raise UserError(
            f"{corpus.name}: holds conversations, and text is needed here. A run scores their "
            "answers, if they are among its eval.sets."
        )
    parts = []
    for document in read_documents(corpus.spans, options, end_token):
        parts.append(document.text)
        if document.last:
            if text := "".join(parts):
                yield corpus.files[document.file].name, text
            parts = []


def read_documents(
    spans: Iterable[Span], options: ReadOptions, end_token: str | None = None
) -> Iterator[Document]:
    """The documents, passing over as many bad records as are allowed."""
    bad = 0
    for span in spans:
        for record in read_records(span, options, end_token=end_token):
            if isinstance(record, Document):
                yield record
            elif isinstance(record, Bad) and (bad := bad + 1) > options.max_bad:
                raise too_many_bad(span.file.name, record.line, record.cause, options.max_bad)
    if bad:
        log.warning("bad records passed over: %d.", bad)


def too_many_bad(file: str, line: int, cause: str, allowed: int) -> UserError:
    place = f"{file}:{line}" if line else file
    fix = "Fix the line" if line else "To go on without this file, take it out"
    kind = "bad lines" if line else "bad records"
    more = f"more than {allowed} {kind}" if allowed else kind
    return UserError(
        f"{place}: {cause}. {fix}, or allow {more} with --max-bad (max_bad in a config's source)."
    )


def nothing_to_read(name: str, options: ReadOptions, detail: str = "") -> UserError:
    where = f", or fails where: {options.where}" if options.where else ""
    return UserError(f"{name}: every document is empty or bad{where}.{detail}")


def read_records(
    span: Span,
    options: ReadOptions,
    advance: Advance = unwatched,
    end_token: str | None = None,
    *,
    all_fields: bool = False,
) -> Iterator[Record]:
    """All that a span holds. In plain text, a line that only spells an end token is no text."""
    file, number = span.file, span.number
    separators = [*_SEPARATORS, *filter(None, [end_token])]
    if options.special_tokens == "parse" or file.rules.separators_as_text:
        separators = []
    needs_text_only = not (options.where or span.is_chat or all_fields)
    with open_stored(file) as stored:
        if span.is_typeset:
            yield extracted(file, number, stored, span.format)
            advance(span.size)
        elif span.format in readers.COLUMNAR and needs_text_only:
            yield from readers.column_records(
                file, number, stored, span.format, options.text_key, span.row_groups, span.line
            )
            advance(span.size)
        elif span.format != "text":
            yield from _RowReader(span, options, all_fields).records(stored, advance)
        else:
            for n, block in enumerate(_blocks(span, stored, options.split, advance)):
                first, last = n == 0 and span.start == 0, block.last and not span.stop
                yield from readers.text_records(
                    number, block, options.split, separators, first=first, last=last
                )


class _RowReader:
    """Turns the objects of a JSON file, or the rows of a table, into documents."""

    def __init__(self, span: Span, options: ReadOptions, all_fields: bool):
        self.span, self.options, self.all_fields = span, options, all_fields
        self.where = Where(options.where) if options.where else None
        self.keys = keys_read(options, is_chat=span.is_chat)
        # Whoever names the label has decided, and whoever takes all fields hands it on.
        self.heeds_label = span.is_chat and LABEL not in self.keys and not all_fields
        if self.heeds_label:
            self.keys.append(LABEL)

    def records(self, stored: IO[bytes], advance: Advance) -> Iterator[Record]:
        for row in self._rows(stored, advance):
            if isinstance(row, Bad):
                yield row
                continue
            try:
                yield self._record(row)
            except BadRecord as cause:
                yield readers.bad_record(self.span.number, row.line, str(cause), row.content)

    def _rows(self, stored: IO[bytes], advance: Advance) -> Iterator[Row | Bad]:
        span, keys = self.span, self.keys
        if span.format not in readers.COLUMNAR:
            blocks = partial(_blocks, span, stored, advance=advance)
            yield from readers.text_rows(span.file, span.number, span.format, blocks, keys)
            return
        columns = () if self.all_fields else {*keys, *(name.partition(".")[0] for name in keys)}
        yield from readers.table_rows(
            span.file, stored, span.format, columns, span.row_groups, span.line
        )
        advance(span.size)

    def _record(self, row: Row) -> Document | Filtered:
        """A row that is left out need not be sound."""
        fields, options = row.fields, self.options
        passes = not self.where or self.where.accepts(fields)
        is_wanted = passes and not (self.heeds_label and is_to_avoid(fields))
        origin, line = None, row.line
        match fields.pop(CLEANED_FROM, None):
            case {"file": str() as name, "line": int() as first} if 0 <= first < 1 << 62:
                origin, line = name, first
        text, conversation = "", None
        try:
            if self.span.is_chat:
                conversation = conversation_in(fields, options.prompt_key, options.completion_key)
                text = text_of(conversation)
            else:
                text = _text_in(fields, options.text_key)
                del fields[options.text_key]
        except BadRecord:
            if is_wanted:
                raise
        others = fields if self.all_fields else None
        document = Document(self.span.number, line, text, True, True, origin, conversation, others)
        if is_wanted:
            return document
        return Filtered(document, "false_label" if passes else "filtered")


def _text_in(fields: dict[str, Any], key: str) -> str:
    if isinstance(text := fields.get(key), str):
        return text
    if key not in fields:
        raise BadRecord(readers.no_such_key(key, list(fields)))
    if not isinstance(text, bytes):
        shown = "null" if text is None else reprlib.repr(text)
        raise BadRecord(f'"{key}" is {shown}, not a string')
    if readers.encoding_fault(text):
        raise BadRecord(f'"{key}" is not UTF-8')
    return text.decode()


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
        raise UserError(
            f"{file.name}: changed while it was being read. Run the command again. If its own "
            "output goes to this file, end the name in .log, or put it elsewhere."
        )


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
        raise nothing_to_read(corpus.name, corpus.options)
    whole, part = (sum(span.size for span in each) for each in (corpus.spans, spans))
    texts = [text for _, _, text in sorted(kept, key=lambda item: item[1])]
    return Sample(texts, read * whole // part)


def _spans_to_read(corpus: Corpus) -> list[Span]:
    slowness = max(1, sum(s.work for s in corpus.spans) // max(1, corpus.text_size))
    count = max(_MOST_READ_BYTES // slowness // corpus.piece_bytes, 32)
    return [span for piece in evenly_spread(corpus.pieces, count) for span in piece]


def _excerpts(spans: list[Span], options: ReadOptions) -> Iterator[str]:
    rest = ""
    for document in read_documents(spans, options):
        # With the rest carried over, the excerpts do not depend on how a file was cut into blocks.
        texts = list(fragments(rest + document.text, _EXCERPT_CHARACTERS))
        rest = "" if document.last else texts.pop()
        yield from filter(None, texts)
