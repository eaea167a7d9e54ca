"""The files of a corpus, and what their names say that they hold."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from posixpath import splitext
from typing import IO, Any, NamedTuple

import numpy as np
from upath import UPath

from jaxpt.config.data import TextFormat
from jaxpt.errors import UserError
from jaxpt.system.console import is_transient

# MERGED corpus.inputs

MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
UNFINISHED = "unfinished.jaxpt"

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}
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
TOKEN_SUFFIXES = (".bin", ".ds")
# Notes and books: a chapter may be called testing.md.
PROSE_SUFFIXES = (".md", ".rst", ".tex")
_OTHER = """
    py pyi pyx ipynb c h cc cpp cxx hpp cu cs java kt scala go rs rb php pl lua swift m r jl hs js
    mjs jsx ts tsx vue css scss sh bash zsh bat cmd ps1 sql mk cmake gradle proto patch diff
    html htm xhtml xml svg rtf ps eps bib sty cls aux toc srt vtt
    yaml yml toml ini cfg conf env properties plist lock dvc url lnk desktop pem key crt
    log out err bak old orig rej swp tmp temp part partial incomplete crdownload aria2 torrent
    md5 sha1 sha256 sha512 sum crc sig asc metadata index idx map vocab model tiktoken
    pdf doc docx odt ppt pptx xls xlsx ods epub mobi azw3 djvu
    zip tar tgz 7z rar lz4 jar whl iso db sqlite sqlite3 orc avro tfrecord mds h5 hdf5
    bin ds dat npy npz pkl pickle pt pth ckpt safetensors onnx pyc so o a dll exe class
    jpg jpeg png gif bmp tif tiff webp ico mp3 wav flac ogg mp4 mov avi mkv ttf otf woff woff2
"""
OTHER_SUFFIXES = frozenset(f".{name}" for name in _OTHER.split())
"""Of files that a folder holds for another purpose. They are read only if a path names them."""


class Rules(NamedTuple):
    """How a source is read. A stored run may have some of these set, to keep its batches."""

    lists_every_file: bool = False
    """Every split of a dataset, a file once for each link, and a glob's finds in hidden folders."""
    lists_by_name: bool = False
    """No unknown extension, every split that a glob matches, and shards that are left over."""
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

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(splitext(self.name)[1].lower())

    @property
    def stem(self) -> str:
        """The name without the extensions of its format and its compression."""
        return splitext(splitext(self.name)[0] if self.compression else self.name)[0]

    @property
    def suffix(self) -> str:
        """The extension before that of the compression, in lower case."""
        stem, suffix = splitext(self.name.lower())
        return splitext(stem)[1] if suffix in COMPRESSIONS else suffix

    @property
    def named_format(self) -> TextFormat | None:
        table = None if self.rules.tables_as_text else TABLES.get(self.suffix)
        return FORMATS.get(self.suffix, table)


class Listing(NamedTuple):
    name: str
    files: list[Input]
    skipped: list[str]


# MERGED corpus.signatures
# Files that are not what their names say, known by their first bytes.

_COMPRESSED = {
    rb"\x1f\x8b\x08": ("gzip", ".gz"),
    rb"\x28\xb5\x2f\xfd": ("zstd", ".zst"),
    rb"\xfd7zXZ\0": ("xz", ".xz"),
    rb"BZh\d1AY&SY": ("bzip2", ".bz2"),
}
_OTHER_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/": (
        "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`"
    ),
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|word/|mimetype)|\xd0\xcf\x11\xe0": (
        "an office document or an e-book. Save it as plain text, or as CSV, in UTF-8"
    ),
    rb"PK\x03\x04": "a zip archive. Unpack it with `unzip`, and give the folder",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it with `tar -xf`, and give the folder",
    rb"7z\xbc\xaf|Rar!\x1a\x07|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 file. Unpack it first",
    rb"%PDF-\d": "a PDF. Extract its text, for example with `pdftotext`",
    rb"SQLite format 3\0": "an SQLite database. Export its text as CSV or JSON Lines",
    rb"\x93NUMPY": "a NumPy array. If it holds ids, write them to a train.bin with `tofile`",
}


def refuse_other_content(file: Input, head: bytes) -> None:
    """Stop at a file whose content, which starts with `head`, no reader here is meant for."""
    if file.rules.any_content_as_text:
        return
    for signature, cause in _OTHER_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise UserError(f"{file.name}: is {cause}.")
    for signature, (compression, suffix) in _COMPRESSED.items():
        if re.match(signature, head):
            fix = "Decompress it once" if file.compression else f"Add {suffix} to its name"
            raise UserError(f"{file.name}: holds {compression} data. {fix}.")


def refuse_misnamed(file: Input, head: bytes) -> None:
    """Stop at a file that failed to decompress because it is not compressed as its name says."""
    for signature, (compression, suffix) in _COMPRESSED.items():
        if re.match(signature, head):
            if compression == file.compression:
                return
            raise UserError(f"{file.name}: holds {compression} data. End its name in {suffix}.")
    refuse_other_content(file, head)
    if head.startswith(b"PAR1") or re.fullmatch(rb"[^\x00-\x08\x0e-\x1f]+", head):
        raise UserError(
            f"{file.name}: is not compressed; a browser may have unpacked it. "
            "Take the last extension off its name."
        )


# MERGED corpus.blocks
# A file's bytes, decompressed and cut into blocks that hold whole records.

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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


class Block(NamedTuple):
    content: bytes
    line: int
    """The line of the file on which it starts."""
    last: bool
    """Whether it ends the bytes that were asked for."""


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
    if not file.compression:
        yield stored
        return
    openers: dict[str, Any] = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open, "zstd": _zstd}
    try:
        if not file.size:
            raise EOFError("it is empty")
        yield openers[file.compression](stored)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if is_transient(error):
            raise
        stored.seek(0)
        refuse_misnamed(file, stored.read(512))
        raise UserError(
            f"{file.name}: this {file.compression} file is damaged or cut short ({error}). "
            "Copy or download it again."
        ) from None


def _zstd(stored: IO[bytes]) -> Any:
    window = zstd.DecompressionParameter.window_log_max  # `zstd --long` needs the largest.
    return zstd.open(stored, options={window: window.bounds()[1]})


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
