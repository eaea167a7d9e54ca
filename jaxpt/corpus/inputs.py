"""The files of a corpus, and what their names say that they hold."""

from posixpath import splitext
from typing import NamedTuple

from upath import UPath

from jaxpt.config.data import TextFormat

MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
UNFINISHED = "unfinished.jaxpt"

RUN_FORMAT = 2
"""The format of new runs. `format1.py` says how older ones read their sources."""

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


class Input(NamedTuple):
    """One file of a corpus."""

    name: str
    """As the user would write it."""
    path: UPath
    size: int
    chosen: bool
    """Whether a path or a glob named it, rather than a folder above it."""
    run_format: int = RUN_FORMAT
    """The format of the run that reads it."""
    version: str | None = None
    """A remote file's generation, ETag or hash, if its listing has one."""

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
        table = TABLES.get(self.suffix) if self.run_format > 1 else None
        return FORMATS.get(self.suffix, table)


class Listing(NamedTuple):
    name: str
    files: list[Input]
    skipped: list[str]
