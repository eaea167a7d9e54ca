"""A corpus's documents, each with its file and line: all of them, or an even sample."""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

import xxhash

from jaxpt.config.data import ReadOptions
from jaxpt.corpus import readers
from jaxpt.corpus.files import Block, decompressed, open_stored, read_blocks
from jaxpt.corpus.index import Corpus, Span, index_corpus
from jaxpt.corpus.listing import list_files
from jaxpt.corpus.readers import Document, Record
from jaxpt.corpus.workers import Advance, unwatched
from jaxpt.errors import UserError
from jaxpt.system.console import log

_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")  # Corpora spell these for any tokenizer.
_EXCERPT_CHARACTERS = 4096
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # The fractions of its multiples are as evenly spread as can be.
_MOST_READ_BYTES = 4 << 30


def read_texts(paths: Sequence[str], options: ReadOptions) -> Iterator[tuple[str, str]]:
    """The name of its file and the whole text, of each document to score that is not empty."""
    spans, fragments = index_corpus(list_files(paths, scored=True), options).spans, []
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
    file, number, key = span.file, span.number, options.text_key
    separators = [*_SEPARATORS, *filter(None, [end_token])]
    if options.special_tokens == "parse" or file.rules.separators_as_text:
        separators = []
    with open_stored(file) as stored:
        if span.format in ("parquet", "arrow"):
            yield from _column(span, stored, key)
            advance(span.size)
        elif span.format in ("csv", "tsv"):
            blocks = _blocks(span, stored, "line", advance)
            yield from readers.csv_records(file, number, blocks, key, span.format)
        elif span.format == "jsonl":
            for block in _blocks(span, stored, "line", advance):
                yield from readers.json_records(file, number, block, key)
        else:
            for n, block in enumerate(_blocks(span, stored, options.split, advance)):
                first, last = n == 0 and span.start == 0, block.last and not span.stop
                yield from readers.text_records(
                    number, block, options.split, separators, first=first, last=last
                )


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


def _column(span: Span, stored: IO[bytes], key: str) -> Iterator[Record]:
    records = partial(readers.column_records, span.file, span.number, span.line, key)
    if span.format == "arrow":
        with readers.open_arrow(span.file, stored, key) as (schema, values):
            yield from records(schema, values)
        return
    with readers.open_parquet(span.file, stored) as parquet:
        groups = range(span.start, span.stop or parquet.num_row_groups)
        batches = parquet.iter_batches(64, groups, [key], use_threads=False)
        yield from records(parquet.schema_arrow, readers.column_values(batches, key))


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
