"""Which files a user's paths stand for, and what their names say that they hold."""

import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from functools import lru_cache
from glob import has_magic
from posixpath import basename, splitext
from typing import Any, NamedTuple

from upath import UPath

from jaxpt.config.data import TextFormat
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.files import is_local, locate

MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
UNFINISHED = "unfinished.jaxpt"

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}
FORMATS: dict[str, TextFormat] = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".tex", ".raw"], "text"),
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "jsonl"),
    ".parquet": "parquet",
}
_NOT_CORPUS = re.compile(r"(readme|licen[cs]e|_success)(\.\w+)?|dataset_infos?\.json", re.I)
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class MissingSource(UserError):
    """A path matches no file."""


class Input(NamedTuple):
    """One file of a corpus."""

    name: str
    """As the user would write it."""
    path: UPath
    size: int
    chosen: bool
    """Whether a path or a glob named it, rather than a folder above it."""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(splitext(self.name)[1].lower())

    @property
    def suffix(self) -> str:
        """The extension before that of the compression, in lower case."""
        stem, suffix = splitext(self.name.lower())
        return splitext(stem)[1] if suffix in COMPRESSIONS else suffix


class Listing(NamedTuple):
    name: str
    files: list[Input]
    skipped: list[str]


def list_files(paths: Sequence[str]) -> Listing:
    """Each file once: path by path, and in order of name within a folder or a glob."""
    files: dict[str, Input] = {}
    skipped: list[str] = []
    for path in paths:
        found = _standard_library(path) if path.startswith("builtin:") else _matches(path, skipped)
        for file in found:
            files.setdefault(str(file.path), file)
    return Listing(", ".join(paths), list(files.values()), skipped)


def text_files(listing: Listing, format: str) -> list[Input]:
    """The files to read as text. Those that a folder holds for another purpose are named."""
    files, skipped = [], list(listing.skipped)
    for file in listing.files:
        if file.chosen or format != "auto" or file.suffix in FORMATS or not file.suffix:
            files.append(file)
        else:
            skipped.append(file.name)
    report_skipped(*skipped)
    if not files:
        raise UserError(
            f"{listing.name}: holds no text, JSON Lines or Parquet file. "
            "To read other files, name them with a glob or give their format."
        )
    return files


@lru_cache(maxsize=1)  # A source is listed for its tokenizer, and again for its tokens.
def report_skipped(*names: str) -> None:
    if names:
        more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
        log.info("Skipped %d in folders: %s%s.", len(names), ", ".join(sorted(names)[:20]), more)


def _matches(given: str, skipped: list[str]) -> Iterator[Input]:
    root = locate(given)
    try:
        names = [root.path] if root.exists() else []
        if not names and has_magic(given):
            names = sorted(root.fs.glob(root.path))
    except (ImportError, ValueError) as error:
        raise UserError(f"{given}: {error}") from None
    if not names:
        raise MissingSource(f"{given}: no such file or folder.")
    for name in names:
        path = root.with_segments(name).absolute() if is_local(root) else root.with_segments(name)
        relative = is_local(root) and not root.is_absolute()
        shown = os.path.relpath(path.path) if relative else str(path)
        if name != root.path and path.name.startswith("."):
            skipped.append(shown)
        elif path.is_dir():
            yield from _walk(path, shown.rstrip("/"), skipped, above=())
        elif path.is_file():
            yield Input(shown, path, path.fs.size(path.path), chosen=True)
        else:
            raise UserError(f"{shown}: is not a regular file. Save its content to one first.")


def _walk(folder: UPath, shown: str, skipped: list[str], above: tuple[str, ...]) -> Iterator[Input]:
    entries: dict[str, dict[str, Any]] = {
        basename(entry["name"].rstrip("/")): entry
        for entry in folder.fs.ls(folder.path, detail=True)
        if entry["name"].strip("/") != folder.path.strip("/")  # A bucket may list the folder too.
    }
    real = str(folder.resolve())
    prepared = UNFINISHED in entries or {MANIFEST, REJECTED} <= entries.keys()
    if prepared or real in above:
        skipped.append(f"{shown}/")
        return
    for name, entry in sorted(entries.items()):
        path = folder / name
        if name.startswith(".") or _NOT_CORPUS.fullmatch(name):
            skipped.append(f"{shown}/{name}")
        elif entry["type"] == "directory" or (entry.get("islink") and path.is_dir()):
            yield from _walk(path, f"{shown}/{name}", skipped, (*above, real))
        elif entry["type"] == "file" or path.is_file():
            yield Input(f"{shown}/{name}", path, entry["size"], chosen=False)
        else:
            skipped.append(f"{shown}/{name}")


def _standard_library(given: str) -> Iterator[Input]:
    if given != "builtin:python":
        raise UserError(f"{given}: the only embedded corpus is builtin:python.")
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)
        for name in sorted(names):
            if name.endswith(".py"):
                path = UPath(folder, name)
                yield Input(str(path), path, path.stat().st_size, chosen=True)
