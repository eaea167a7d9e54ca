"""A corpus's files: what their names say that they hold, and their bytes in blocks of records."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from posixpath import splitext
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
from upath import UPath

from jaxpt.config.data import TextFormat
from jaxpt.errors import UserError
from jaxpt.system.console import is_transient
from jaxpt.system.files import without_query

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
UNFINISHED = "unfinished.jaxpt"
# In a folder that `jaxpt clean` writes.
CLEANED = "cleaned.json"
CLEANING = "cleaning.jaxpt"
CLEANED_FROM = "cleaned_from"
"""The key under which a record names the `file` and the `line` that it was first read from."""

FORMATS: dict[str, TextFormat] = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".tex", ".raw"], "text"),
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "jsonl"),
    ".parquet": "parquet",
}
# These often hold labels or statistics beside a corpus, so in a folder the name proves less.
TABLES: dict[str, TextFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
    ".feather": "arrow",
}
# Their text has to be extracted.
TYPESET: dict[str, TextFormat] = {
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    ".pdf": "pdf",
    ".epub": "epub",
}
TOKEN_SUFFIXES = (".bin", ".ds")
# Notes and books: a chapter may be called testing.md.
PROSE_SUFFIXES = (".md", ".rst", ".tex")
_CODE = """
    py pyi pyx ipynb c h cc cpp cxx hpp cu cs java kt scala go rs rb php pl lua swift m r jl hs js
    mjs jsx ts tsx vue css scss sh bash zsh bat cmd ps1 sql
"""
_DOCUMENTS = "html htm xhtml xml rtf srt vtt pdf doc docx odt epub mobi azw3 djvu"
_OTHERS = """
    mk cmake gradle proto patch diff svg ps eps bib sty cls aux toc ppt pptx xls xlsx ods
    yaml yml toml ini cfg conf env properties plist lock dvc url lnk desktop pem key crt
    log out err bak old orig rej swp tmp temp part partial incomplete crdownload aria2 torrent
    md5 sha1 sha256 sha512 sum crc sig asc metadata index idx map vocab model tiktoken
    zip tar tgz 7z rar lz4 jar whl iso db sqlite sqlite3 orc avro tfrecord mds h5 hdf5
    bin ds dat npy npz pkl pickle pt pth ckpt safetensors onnx pyc so o a dll exe class
    jpg jpeg png gif bmp tif tiff webp ico mp3 wav flac ogg mp4 mov avi mkv ttf otf woff woff2
"""
CODE_SUFFIXES = frozenset(f".{name}" for name in _CODE.split())
DOCUMENT_SUFFIXES = CODE_SUFFIXES | {f".{name}" for name in _DOCUMENTS.split()}
"""Of code, markup and books that are not plain text."""
OTHER_SUFFIXES = DOCUMENT_SUFFIXES | {f".{name}" for name in _OTHERS.split()}
"""Of files that a folder holds for another purpose. Unless they are `TYPESET`, they are read only
if a path names them."""

# fsspec's own opener for zstd refuses the long windows of `zstd --long`.
_WINDOW = zstd.DecompressionParameter.window_log_max
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": partial(zstd.open, options={_WINDOW: _WINDOW.bounds()[1]}),
}
_DECOMPRESSORS[".zstd"] = _DECOMPRESSORS[".zst"]
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 64 << 20

# Each pattern matches up to the last place where a block may end; the first that matches counts.
# A whole file is one document, cut before a lone space, where tokenizers cut too. Failing that,
# it is cut at the end of a line or between any two characters.
_CUTS = {
    "line": [rb".*\n"],
    "blank_line": [rb".*\n[ \t\r]*\n"],
    "file": [rb".*\S(?= \S)", rb".*\S(?=\r?\n)", rb".+(?=[^\x80-\xbf\n])", rb".+(?=.)"],
}


class Rules(NamedTuple):
    """How an earlier release read a source. That finds what a stored run saw and held out."""

    lists_every_file: bool = False
    """Every split of a dataset, a file once for each link, and a glob's finds in hidden folders."""
    lists_by_name: bool = False
    """No unknown extension, a URL's query as part of it, a glob's every split, and stale shards."""
    tables_as_text: bool = False
    any_content_as_text: bool = False
    """Also a Git LFS pointer, for example."""
    strict_json: bool = False
    """A line with NaN in any field is a bad record."""
    narrow_ids: bool = False
    """Bare ids have 16 bits."""
    tsv_quotes_join_rows: bool = False
    first_arrow_stream_only: bool = False
    separators_as_text: bool = False
    any_tokenizer: bool = False
    """Also one that does not suit the text or the ids."""
    plain_formats_only: bool = False
    """A folder's pages, PDFs, e-books and tables under a title are skipped, and its `log.txt` is
    not. A page that a path names is read as markup, no record is a conversation, and a data set on
    the Hub is a folder like any other."""

    def lasting(self) -> "Rules":
        """Those that were no mistake, and so hold for as long as a run goes on."""
        return Rules(plain_formats_only=self.plain_formats_only)

    def names(self) -> list[str]:
        return [name for name in self._fields if getattr(self, name)]

    @classmethod
    def named(cls, names: Iterable[str]) -> "Rules":
        return cls(**dict.fromkeys(names, True))


DEFAULT_RULES = Rules()


class Input(NamedTuple):
    """One file of a corpus."""

    name: str
    """As the user would write it."""
    path: UPath
    size: int
    chosen: bool
    """Whether a path or a glob named it, rather than a folder above it."""
    rules: Rules = DEFAULT_RULES
    version: str | None = None
    """A remote file's generation, ETag or hash, if its listing has one."""
    named: bool = False
    """Whether a path named this very file."""
    is_code: bool = False
    """Whether it is a page among code, and so is learned with its markup."""

    @property
    def compression(self) -> str | None:
        """The last extension in lower case, if it is a compression's."""
        extension = splitext(self._bare_name)[1].lower()
        return extension if extension in _DECOMPRESSORS else None

    @property
    def stem(self) -> str:
        """The name without the extensions of its format and its compression."""
        return self._split_name()[0]

    @property
    def suffix(self) -> str:
        """The extension before that of the compression, in lower case."""
        return self._split_name()[1].lower()

    @property
    def named_format(self) -> TextFormat | None:
        table = None if self.rules.tables_as_text else TABLES.get(self.suffix)
        typeset = (
            None if self.rules.plain_formats_only or self.is_code else TYPESET.get(self.suffix)
        )
        return FORMATS.get(self.suffix, table or typeset)

    @property
    def is_typeset(self) -> bool:
        return self.named_format in TYPESET.values()

    @property
    def _bare_name(self) -> str:
        return self.name if self.rules.lists_by_name else without_query(self.name)

    def _split_name(self) -> tuple[str, str]:
        stem, extension = splitext(self._bare_name)
        return splitext(stem) if extension.lower() in _DECOMPRESSORS else (stem, extension)


class Listing(NamedTuple):
    name: str
    files: list[Input]
    skipped: list[str]


class Block(NamedTuple):
    content: bytes
    line: int
    """The line of the file on which it starts."""
    last: bool
    """Whether it ends the bytes that were asked for."""


class BadRecord(Exception):
    """Why a record, or a file that is one document, has nothing to train on."""


def field_names(names: Iterable[str]) -> str:
    """For a message."""
    return ", ".join(name[:60] for name in islice(names, 40)) or "none"


def json_lines(rows: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)


@contextmanager
def refusing(*kinds: type[Exception], why: Callable[[Exception], str]) -> Iterator[None]:
    """Lay such errors to the user's files, unless the disk or the network may yet recover."""
    try:
        yield
    except kinds as error:
        if is_transient(error):
            raise
        raise UserError(why(error)) from None


@contextmanager
def open_stored(file: Input) -> Iterator[IO[bytes]]:
    """The file's bytes as they are stored."""
    try:
        stored = file.path.open("rb")
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"{file.name}: cannot be read: {error.strerror or error}.") from None
    with stored:  # Readers of one memory:// file would share its position.
        yield io.BytesIO(stored.getvalue()) if isinstance(stored, io.BytesIO) else stored


@contextmanager
def decompressed(file: Input, stored: IO[bytes]) -> Iterator[Any]:
    """The file's content. Damage to a compressed file is an error wherever it is met."""
    if not (extension := file.compression):
        yield stored
        return

    def why(error: Exception) -> str:
        return (
            f"{file.name}: cannot be decompressed ({error}). If it is damaged or cut short, copy "
            f"it again. If it is no {extension} file, as when a browser has unpacked it, rename it."
        )

    with refusing(OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, why=why):
        if not file.size:
            raise EOFError("it is empty")
        yield _DECOMPRESSORS[extension](stored)


def read_head(file: Input, size: int) -> bytes:
    """The start of the file's content, without a byte-order mark."""
    with open_stored(file) as stored:
        refuse_lfs_pointer(file, stored.read(len(_LFS_POINTER)))
        stored.seek(0)
        with decompressed(file, stored) as stream:
            return stream.read(size).removeprefix(codecs.BOM_UTF8)


def refuse_lfs_pointer(file: Input, head: bytes) -> None:
    """A pointer is sound text, so no reader would fail on it."""
    if head.startswith(_LFS_POINTER) and not file.rules.any_content_as_text:
        raise UserError(
            f"{file.name}: is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
        )


def read_blocks(name: str, stream: Any, split: str, line: int, size: int | None) -> Iterator[Block]:
    """Cut the next `size` bytes of a stream, or all of it, into at least one block."""
    left = 1 << 62 if size is None else size
    content = b""
    while True:
        # Doubling keeps the search for the end of a long record linear.
        wanted = min(max(BLOCK_BYTES, len(content)), MAX_RECORD_BYTES + 1 - len(content), left)
        more = stream.read(wanted)
        content += more
        left -= len(more)
        if not more or (len(content) < BLOCK_BYTES and not left):
            break
        if len(content) >= BLOCK_BYTES and (cut := _last_cut(content, split)):
            if cut == len(content) and not left:
                break
            yield Block(content[:cut], line, last=False)
            line += int(np.count_nonzero(np.frombuffer(content, np.uint8, cut) == ord("\n")))
            content = content[cut:]
        elif len(content) > MAX_RECORD_BYTES:
            raise UserError(
                f"{name}:{line}: this record is over {MAX_RECORD_BYTES >> 20} MiB. Divide it, or "
                "read it as plain text with `--format text --split file`, which takes any size."
            )
    yield Block(content, line, last=True)


def _last_cut(content: bytes, split: str) -> int:
    matches = (re.match(pattern, content, re.DOTALL) for pattern in _CUTS[split])
    return next((match.end() for match in matches if match), 0)
