"""A file's bytes, decompressed and cut into blocks that hold whole records."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from jaxpt.corpus.inputs import Input
from jaxpt.corpus.signatures import refuse_misnamed
from jaxpt.errors import UserError
from jaxpt.system.library_errors import is_transient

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
