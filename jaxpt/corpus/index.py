"""One quick pass over a corpus: what each file holds, its hash, and where it can be divided.

The division depends on the corpus alone, so any number of workers writes the same bytes.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, TypeVar, get_args

import orjson
import xxhash
from upath import UPath

from jaxpt.config.data import ReadOptions, TextFormat
from jaxpt.corpus.files import BLOCK_BYTES, Input, Listing, Rules, open_stored, read_blocks
from jaxpt.corpus.readers import format_of, open_parquet, text_files
from jaxpt.corpus.workers import Advance, in_order, threads
from jaxpt.errors import UserError
from jaxpt.system.files import is_local, write_whole

# MERGED corpus.survey

T = TypeVar("T")


class Span(NamedTuple):
    """A part of a file that can be read alone: bytes, or row groups of a Parquet file."""

    number: int
    """The file's place in the corpus."""
    file: Input
    format: str
    start: int
    stop: int | None
    """None stands for the end of the file."""
    line: int
    size: int
    """Its share of the file's stored bytes."""
    digest: str
    file_digest: str = ""
    """Of the whole file, where that is not `digest`. A file's last span has it."""

    @property
    def text_size(self) -> int:
        """A rough guess at the bytes of text."""
        return self.size * (3 if self.file.compression or self.format == "parquet" else 1)


@dataclass(frozen=True)
class Corpus:
    name: str
    files: list[Input]
    spans: list[Span]
    options: ReadOptions
    piece_bytes: int
    """About how much text goes into one shard."""

    @property
    def pieces(self) -> list[list[Span]]:
        """The units of work."""
        return list(grouped(self.spans, lambda span: span.text_size, self.piece_bytes))

    @property
    def rules(self) -> Rules:
        return self.files[0].rules

    @property
    def file_digests(self) -> list[str | None]:
        """Of each file's whole content. An empty file has none."""
        last = {span.number: span.file_digest or span.digest for span in self.spans}
        return [last.get(number) if file.size else None for number, file in enumerate(self.files)]

    @property
    def digest(self) -> str:
        return digest_of(self.spans, self.options, self.piece_bytes)


def digest_of(spans: Iterable[Span], options: ReadOptions, *more: object) -> str:
    """Stands for the documents that are read from some spans, whatever the files are called."""
    places = [(span.number, span.format, span.line, not span.stop, span.digest) for span in spans]
    more += ("parse",) * (options.special_tokens == "parse")
    return xxhash.xxh3_128_hexdigest(orjson.dumps([places, options.text_key, options.split, more]))


def survey(listing: Listing, options: ReadOptions, cluster: Executor | None = None) -> Corpus:
    """Find and hash the text in a listing, in threads or on a cluster."""
    name = listing.name
    if options.format not in ("auto", *get_args(TextFormat)):
        raise UserError(f"{name}: {options.format} files hold tokens, and text is needed here.")
    return survey_files(name, text_files(listing, options), options, cluster)


def survey_files(
    name: str, files: list[Input], options: ReadOptions, cluster: Executor | None = None
) -> Corpus:
    total = sum(file.size for file in files)
    # Both the size and the number of pieces grow as the root of the corpus's size. As a power of
    # two, the size outlasts small repairs to the files, and so does the work that was done.
    piece_bytes = min(max(1 << (total.bit_length() + 18) // 2, BLOCK_BYTES), 128 << 20)
    groups = list(grouped(enumerate(files), lambda item: item[1].size + 4096, piece_bytes))
    sizes = [sum(file.size for _, file in group) for group in groups]
    task = partial(_spans_of, options, piece_bytes)
    with nullcontext(cluster) if cluster else threads(8) as pool:
        spans = list(chain.from_iterable(in_order("Reading", task, groups, sizes, pool)))
    _require_use(name, options, {span.format for span in spans})
    return Corpus(name, files, spans, options, piece_bytes)


def grouped(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of items, each closed as soon as its sizes reach `limit`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= limit:
            yield group
            group, total = [], 0
    if group:
        yield group


def _require_use(name: str, options: ReadOptions, formats: set[str]) -> None:
    if options.split != "file" and "text" not in formats:
        raise UserError(
            f"{name}: split divides plain text, and there is none here. "
            "Remove it, or set the format to text."
        )
    if options.text_key != "text" and formats == {"text"}:
        raise UserError(f"{name}: is plain text, which has no text key. Remove it, or set format.")


def _spans_of(
    options: ReadOptions, limit: int, advance: Advance, files: list[tuple[int, Input]]
) -> list[Span]:
    spans: list[Span] = []
    for number, file in files:
        with open_stored(file) as stored:
            whole = Span(number, file, format_of(file, options), 0, None, 1, file.size, "")
            if whole.format == "parquet":
                spans += _row_groups(whole._replace(digest=_hash(stored, advance)), stored, limit)
            elif file.compression or file.size <= limit or whole.format not in ("text", "jsonl"):
                spans.append(whole._replace(digest=_hash(stored, advance)))
            else:
                split = options.split if whole.format == "text" else "line"
                spans += _byte_ranges(whole, stored, split, limit, advance)
    return spans


def _hash(stored: IO[bytes], advance: Advance) -> str:
    digest = xxhash.xxh3_128()
    while content := stored.read(BLOCK_BYTES):
        digest.update(content)
        advance(len(content))
    return digest.hexdigest()


def _byte_ranges(
    span: Span, stored: IO[bytes], split: str, limit: int, advance: Advance
) -> Iterator[Span]:
    whole, digest, size = xxhash.xxh3_128(), xxhash.xxh3_128(), 0
    for block in read_blocks(span.file.name, stored, split, 1, span.file.size):
        if size >= limit:
            yield span._replace(stop=span.start + size, size=size, digest=digest.hexdigest())
            span = span._replace(start=span.start + size, line=block.line)
            digest, size = xxhash.xxh3_128(), 0
        digest.update(block.content)
        whole.update(block.content)
        size += len(block.content)
        advance(len(block.content))
    yield span._replace(size=size, digest=digest.hexdigest(), file_digest=whole.hexdigest())


def _row_groups(whole: Span, stored: IO[bytes], limit: int) -> Iterator[Span]:
    row = 1
    with open_parquet(whole.file, stored) as parquet:
        groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
    for run in grouped(range(len(groups)), lambda n: groups[n].total_byte_size, limit):
        size = whole.size * len(run) // len(groups)
        yield whole._replace(start=run[0], stop=run[-1] + 1, line=row, size=size)
        row += sum(groups[n].num_rows for n in run)


# MERGED corpus.remembered
# A survey is kept, so that text that has not changed since is not read again to hash it.

# A file that changed so lately might change again with no new time to show for it.
_SETTLED_SECONDS = 2


def remembered_survey(listing: Listing, options: ReadOptions, cache: UPath) -> Corpus:
    files = text_files(listing, options)
    versions = [_version(file) for file in files]
    if None in versions:
        return survey_files(listing.name, files, options)
    places = [ascii(str(file.path.absolute())) for file in files]
    settings = (options.format, list(files[0].rules), Span._fields)
    path = cache / "surveys" / f"{digest_of((), options, settings, ascii(listing.name), places[0])}"
    state = digest_of((), options, places, versions, [file.size for file in files])
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError, LookupError):
        content, _, checksum = path.read_bytes().rpartition(b"\n")
        if checksum.decode() == digest_of((), options, state, content.decode()):
            piece_bytes, rows = orjson.loads(content)
            spans = [Span(number, files[number], *rest) for number, *rest in rows]
            return Corpus(listing.name, files, spans, options, piece_bytes)
    corpus = survey_files(listing.name, files, options)
    rows = [(span.number, *span[2:]) for span in corpus.spans]
    content = orjson.dumps([corpus.piece_bytes, rows])
    with suppress(OSError):  # A cache that is only read still serves.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content + f"\n{digest_of((), options, state, content.decode())}".encode())
    return corpus


def _version(file: Input) -> str | None:
    """It changes whenever the content does. None if there is no such thing."""
    if not is_local(file.path):
        return file.version
    found = Path(file.path.path).stat()
    # Unlike the time of modification, the time of change cannot be set back.
    is_settled = time.time() - found.st_ctime > _SETTLED_SECONDS
    return f"{found.st_mtime_ns} {found.st_ctime_ns}" if is_settled else None
