"""A corpus's index, from one quick pass: each file's format, its hash, and where it can be divided.

The division depends on the corpus alone, so any number of workers writes the same bytes.
"""

import codecs
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from posixpath import basename
from typing import IO, NamedTuple, TypeVar, get_args

import orjson
import xxhash
from upath import UPath

from jaxpt.config.data import ReadOptions, TextFormat
from jaxpt.corpus import conversations
from jaxpt.corpus.files import (
    BLOCK_BYTES,
    CODE_SUFFIXES,
    DOCUMENT_SUFFIXES,
    OTHER_SUFFIXES,
    TABLES,
    TYPESET,
    Input,
    Listing,
    Rules,
    open_stored,
    read_blocks,
    read_head,
)
from jaxpt.corpus.listing import report, report_skipped
from jaxpt.corpus.readers import (
    ARROW_FILE,
    ARROW_STREAM,
    COLUMNAR,
    first_rows,
    has_column,
    open_parquet,
)
from jaxpt.corpus.where import Where
from jaxpt.corpus.workers import Advance, in_order, threads
from jaxpt.errors import UserError
from jaxpt.system.console import for_sharing, log
from jaxpt.system.files import is_local, write_whole

T = TypeVar("T")

# A file that changed so lately might change again with no new time to show for it.
_SETTLED_SECONDS = 2
# Binary, compressed or UTF-16. Some of its lines may pass for UTF-8, so decoding is not enough.
_NOT_TEXT = re.compile(rb"[^\0]{0,127}\0|%PDF-\d|\x1f\x8b|\(\xb5/\xfd|BZh\d1AY|\xff\xfe|\xfe\xff")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*,')
_ARRAY = re.compile(rb"\s*\[\s*[{\]]")
_NOT_JSON_LINES = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")
_TYPESET_HEADS = {
    "pdf": re.compile(rb"%PDF-\d"),
    "epub": re.compile(rb"PK.{28}mimetypeapplication/epub", re.DOTALL),
    "html": re.compile(rb"\s*<(!doctype )?html\b", re.IGNORECASE),
}
_OWN_PAGE = re.compile("<title>[^<]* · jaxpt</title>".encode())
# As `tee` and `>` are given them. A captains_log.txt is a book.
_LOG = re.compile(
    r"(?i)(((jaxpt|run|train|training)[-_.]?)?logs?|.*\.log|stdout|stderr)\.txt|log|stdout|stderr"
)
_PAGE_ASSETS = (".js", ".mjs", ".css")
_SAVED_WITH_PAGE = re.compile(r"(.*?)_files/")
_RECORDS_LOOKED_AT = 1000  # Of each file, for the fields that `where` names.
_OTHER_FILES = (
    "To read such files, name them with a glob or set the format. An archive must be unpacked, "
    "and a Word file saved as text, HTML or PDF."
)


class Span(NamedTuple):
    """A part of a file that can be read alone: bytes, or row groups of a Parquet file."""

    number: int
    """The file's index in the corpus."""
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
    is_chat: bool = False
    """Whether its records are conversations."""

    @property
    def is_typeset(self) -> bool:
        return self.format in TYPESET.values()

    @property
    def row_groups(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def text_size(self) -> int:
        """A rough guess at the bytes of text."""
        return self.size * (3 if self.file.compression or self.format == "parquet" else 1)

    @property
    def work(self) -> int:
        """The bytes of plain text that take about as long to read and encode."""
        return self.text_size * (16 if self.format == "pdf" else 4 if self.is_chat else 1)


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
    def text_size(self) -> int:
        return sum(span.text_size for span in self.spans)

    @property
    def is_chat(self) -> bool:
        return any(span.is_chat for span in self.spans)

    @property
    def rules(self) -> Rules:
        return self.files[0].rules

    @property
    def shared_names(self) -> list[str]:
        """Its files', as a folder that may be handed on has them."""
        names = [file.name.encode(errors="backslashreplace").decode() for file in self.files]
        return for_sharing(names)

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
    parts = [
        (span.number, span.format, span.line, not span.stop, span.digest, *["chat"] * span.is_chat)
        for span in spans
    ]
    more += ("parse",) * (options.special_tokens == "parse")
    if options.where or options.prompt_key:
        more += (options.where, options.prompt_key, options.completion_key)
    return xxhash.xxh3_128_hexdigest(orjson.dumps([parts, options.text_key, options.split, more]))


def keys_read(options: ReadOptions, *, is_chat: bool) -> list[str]:
    """The fields of a record that its document is made of, and then those that `where` reads."""
    compared = Where(options.where).fields if options.where else []
    if not is_chat:
        return [options.text_key, *compared]
    return [*conversations.keys_read(options.prompt_key, options.completion_key), *compared]


def part_read(options: ReadOptions) -> str:
    """Tells apart the texts that different sources take from one file."""
    key = options.completion_key or options.text_key
    return f"{key} where {options.where}" if options.where else key


def index_corpus(listing: Listing, options: ReadOptions, cluster: Executor | None = None) -> Corpus:
    """Find and hash the text in a listing, in threads or on a cluster."""
    name = listing.name
    if options.format not in ("auto", *get_args(TextFormat)):
        raise UserError(f"{name}: {options.format} files hold tokens, and text is needed here.")
    if options.where:
        Where(options.where)  # A mistake in it is found before any file is read.
    return _index_files(name, text_files(listing, options), options, cluster)


def cached_index(listing: Listing, options: ReadOptions, cache: UPath) -> Corpus:
    """The index is kept in `cache`, so that text that has not changed is not hashed again."""
    files = text_files(listing, options)
    versions = [_version(file) for file in files]
    if None in versions:
        return _index_files(listing.name, files, options)
    digest = partial(digest_of, (), options)
    paths = [ascii(str(file.path.absolute())) for file in files]
    settings = (options.format, list(files[0].rules), Span._fields)
    entry = cache / "surveys" / digest(settings, ascii(listing.name), paths[0])
    state = digest(paths, versions, [file.size for file in files])
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        content, _, checksum = entry.read_bytes().decode().rpartition("\n")
        if checksum == digest(state, content):
            piece_bytes, stored = orjson.loads(content)
            spans = [Span(number, files[number], *rest) for number, *rest in stored]
            return Corpus(listing.name, files, spans, options, piece_bytes)
    corpus = _index_files(listing.name, files, options)
    stored = [(span.number, *span[2:]) for span in corpus.spans]
    content = orjson.dumps([corpus.piece_bytes, stored]).decode()
    with suppress(OSError):  # A cache that is only read still serves.
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_whole(entry, f"{content}\n{digest(state, content)}".encode())
    return corpus


def _version(file: Input) -> str | None:
    """It changes whenever the content does. None if there is no such thing."""
    if not is_local(file.path):
        return file.version
    found = Path(file.path.path).stat()
    # Unlike the time of modification, the time of change cannot be set back.
    is_settled = time.time() - found.st_ctime > _SETTLED_SECONDS
    return f"{found.st_mtime_ns} {found.st_ctime_ns}" if is_settled else None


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


def evenly_spread(items: list[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


# Which files hold text, and in what format


def text_files(listing: Listing, options: ReadOptions) -> list[Input]:
    """The files to read as text. Those that a folder holds for another purpose are named."""
    files = _chosen_files(listing, options)
    if code := sorted(file.name for file in files if file.is_code):
        report("Reading %d among the code with their markup", *code)
    names = {file.name for file in files}
    others = [file for file in listing.files if file.name not in names]
    report_skipped(*listing.skipped, *(file.name for file in others))
    if not files:
        only = f", only {_kinds(others)} files. {_OTHER_FILES}" if others else ". Name its files."
        raise UserError(f"{listing.name}: holds no text, JSON Lines or table{only}")
    others = [file for file in others if not file.is_typeset]  # Their text is read, or is none.
    if pages := [file for file in files if file.named_format == "html"]:
        others = [file for file in others if file.suffix not in _PAGE_ASSETS]
    # A few notes among code are hardly the corpus, and nor are a program's templates.
    documents = [file for file in others if file.suffix in DOCUMENT_SUFFIXES]
    are_templates = len(pages) < 4 * (len(documents) - 1)
    texts = [file for file in files if not (are_templates and file.named_format == "html")]
    is_outweighed = len(documents) > len(texts) and _size(documents) > _size(texts)
    if is_outweighed and not files[0].rules.plain_formats_only:
        raise UserError(
            f"{listing.name}: is mostly {_kinds(documents)} files, which would be skipped. "
            f"{_OTHER_FILES} To read only the text, such as {files[0].name}, name that with a glob."
        )
    if _size(others) > _size(files):
        log.warning(
            "most of %s is skipped: its %s files. %s", listing.name, _kinds(others), _OTHER_FILES
        )
    return files


def _chosen_files(listing: Listing, options: ReadOptions) -> list[Input]:
    if options.format not in ("auto", "chat"):
        return listing.files
    files = _without_side_tables(list(filter(_may_be_text, listing.files)), options)
    return _with_pages_as_meant(files)


def starts_with_chat(listing: Listing, options: ReadOptions) -> bool:
    """Whether it holds conversations, going by its first file. Nothing is hashed for this."""
    first = next((file for file in _chosen_files(listing, options) if file.size), None)
    return first is not None and _is_chat(first, _format_of(first, options), options)


def _size(files: Iterable[Input]) -> int:
    return sum(file.size for file in files)


def _kinds(files: list[Input]) -> str:
    """The extensions that take the most bytes."""
    sizes = Counter[str]()
    for file in files:
        sizes[file.suffix] += file.size
    return ", ".join(suffix for suffix, _ in sizes.most_common(3))


def _may_be_text(file: Input) -> bool:
    """A title such as `Mrs. Dalloway` has no extension, though it seems to."""
    if not (file.chosen or file.rules.plain_formats_only) and _LOG.fullmatch(basename(file.name)):
        return False
    if file.chosen or file.named_format or not file.suffix:
        return True
    if file.suffix in OTHER_SUFFIXES or file.rules.lists_by_name:
        return False
    head = read_head(file, 1 << 12)
    # Text in another encoding is refused later, with its cause.
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return is_wide or bool(_typeset_as(file, head)) or not re.search(rb"[\x00-\x08\x0e-\x19]", head)


def _typeset_as(file: Input, head: bytes) -> str | None:
    """The format of a page, a PDF or an e-book whose name says nothing."""
    if file.rules.plain_formats_only or file.suffix in OTHER_SUFFIXES:
        return None
    return next((name for name, sign in _TYPESET_HEADS.items() if sign.match(head)), None)


def _with_pages_as_meant(files: list[Input]) -> list[Input]:
    """Among code, a page is code. A folder's PDF, e-book or page is not read if it lies beside its
    plain text, came with a saved page, or is one of jaxpt's reports."""
    if any(file.suffix in CODE_SUFFIXES for file in files):
        pages = {file.name for file in files if file.named_format == "html"}
        files = [f._replace(is_code=True, chosen=True) if f.name in pages else f for f in files]
    plain = {file.stem for file in files if file.named_format == "text"}
    saved = {file.stem for file in files if file.named_format == "html"}

    def counts(file: Input) -> bool:
        if file.chosen:
            return True
        if any(file.name[: each.end(1)] in saved for each in _SAVED_WITH_PAGE.finditer(file.name)):
            return False
        is_own = file.named_format == "html" and _OWN_PAGE.search(read_head(file, 1 << 12))
        return not (is_own or (file.is_typeset and file.stem in plain))

    return list(filter(counts, files))


def _without_side_tables(files: list[Input], options: ReadOptions) -> list[Input]:
    """Among other text, a table counts only if it has the column and is not another file's twin."""
    stems = {file.stem for file in files if file.suffix not in TABLES and not file.is_typeset}
    key = keys_read(options, is_chat=bool(options.prompt_key))[0]

    def counts(file: Input) -> bool:
        if file.chosen or file.suffix not in TABLES:
            return True
        if file.stem in stems:
            return False
        is_arrow = file.named_format == "arrow"
        return has_column(file, key) or (is_arrow and _is_chat(file, "arrow", ReadOptions()))

    return list(filter(counts, files)) or files  # With nothing else, the reader lists the columns.


def _format_of(file: Input, options: ReadOptions) -> str:
    """What a file holds, going by the options, its name and its first bytes."""
    head = read_head(file, 1 << 16)
    is_detected = options.format in ("auto", "chat")
    named = (file.named_format or _typeset_as(file, head)) if is_detected else options.format
    if named in ("pdf", "epub"):
        return named
    if head.startswith(b"PAR1\x15"):
        named = "parquet"
    elif head.startswith(ARROW_FILE) or (head.startswith(ARROW_STREAM) and b"\0" in head[:8]):
        named = "arrow"
    if named in COLUMNAR:
        if file.compression:
            raise UserError(f"{file.name}: this format is read only as it is. Decompress the file.")
        return named
    if (found := _NOT_TEXT.match(head)) and not file.rules.any_content_as_text:
        line, sign = found[0].count(b"\n") + 1, "a NUL byte" if b"\0" in found[0] else found[0]
        raise UserError(
            f"{file.name}:{line}: is not UTF-8 text: it holds {sign!s}. If it is compressed, end "
            "its name in .gz, .zst, .xz or .bz2. End a PDF's name in .pdf, unpack an archive, and "
            "save an office document or UTF-16 as plain text in UTF-8."
        )
    if is_detected and named != "html" and _is_json(head):
        if named == "text":
            raise UserError(
                f"{file.name}: is named as plain text but holds JSON. "
                "Set the format to jsonl, or to text if the JSON itself is to be learned."
            )
        named = "jsonl"
    if named not in ("json", "jsonl"):
        return named or "text"
    if _ARRAY.match(head):
        return "json"
    if found := _NOT_JSON_LINES.match(head):
        program = "." if found[1] != b"[" else ".[] | {text: .}"
        raise UserError(
            f"{file.name}: is neither an array of objects nor JSON Lines, with an object on each "
            f"line. Convert it with `jq -c '{program}'`, or leave it out by naming the other files "
            "with a glob."
        )
    return "jsonl"


def _is_chat(file: Input, format: str, options: ReadOptions) -> bool:
    """Whether its records are conversations. Unless the options say so, one with text is text."""
    is_asked = options.asks_for_chat
    if format == "text" or format in TYPESET.values():
        if (is_asked or options.where) and file.size:
            what = "conversations" if is_asked else "fields for where to compare"
            raise UserError(
                f"{file.name}: is not JSON or a table, so it has no {what}. Name the other files "
                "with a glob, and make this one a source of its own."
            )
        return False
    if is_asked or options.text_key != "text" or file.rules.plain_formats_only:
        return is_asked
    if format in ("json", "jsonl"):
        may_be = bool(conversations.SIGN.search(read_head(file, 1 << 16)))
    else:
        may_be = format in COLUMNAR and not has_column(file, "text", format)
    rows = first_rows(file, format, [], 16) if may_be else []
    return any(map(conversations.has_one, rows)) and not any("text" in row for row in rows)


def _is_json(head: bytes) -> bool:
    """Whether a file starts as JSON does or, if its start is broken, half of its lines do."""
    return bool(_JSON.match(head)) or 0 < head.count(b"\n") <= 2 * head.count(b'\n{"')


# Hashing and dividing them


def _index_files(
    name: str, files: list[Input], options: ReadOptions, cluster: Executor | None = None
) -> Corpus:
    # Both the size and the number of pieces grow as the root of the corpus's size. As a power of
    # two, the size outlasts small repairs to the files, and so does the work that was done.
    piece_bytes = min(max(1 << (_size(files).bit_length() + 18) // 2, BLOCK_BYTES), 128 << 20)
    groups = list(grouped(enumerate(files), lambda item: item[1].size + 4096, piece_bytes))
    sizes = [sum(file.size for _, file in group) for group in groups]
    task = partial(_spans_of, options, piece_bytes)
    with nullcontext(cluster) if cluster else threads(8) as pool:
        spans = list(chain.from_iterable(in_order("Reading", task, groups, sizes, pool)))
    _require_use(name, options, {span.format for span in spans})
    require_one_kind({span.is_chat: span.file.name for span in reversed(spans) if span.size})
    return Corpus(name, files, spans, options, piece_bytes)


def _require_use(name: str, options: ReadOptions, formats: set[str]) -> None:
    if options.split != "file" and "text" not in formats:
        raise UserError(
            f"{name}: split divides plain text, and there is none here. "
            "Remove it, or set the format to text."
        )
    if options.text_key != "text" and formats <= {"text", *TYPESET.values()}:
        raise UserError(f"{name}: is plain text, which has no text key. Remove it, or set format.")


def require_one_kind(names: dict[bool, str]) -> None:
    """`names` has a file of conversations under True, and one of text under False."""
    if len(names) > 1:
        raise UserError(
            f"{names[True]} holds conversations and {names[False]} holds text, and a source has "
            "one kind. Make each kind a source of its own, with its weight."
        )


def _spans_of(
    options: ReadOptions, limit: int, advance: Advance, files: list[tuple[int, Input]]
) -> list[Span]:
    spans: list[Span] = []
    for number, file in files:
        with open_stored(file) as stored:
            whole = Span(number, file, _format_of(file, options), 0, None, 1, file.size, "")
            whole = whole._replace(is_chat=_is_chat(file, whole.format, options))
            if file.size and options.where:
                keys = keys_read(options, is_chat=whole.is_chat)
                rows = first_rows(file, whole.format, keys, _RECORDS_LOOKED_AT)
                Where(options.where).require_fields(file.name, rows)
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
