"""Files that may be local or in a bucket: finding them, writing them whole, and retrying."""

import glob
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import orjson
import platformdirs
from fsspec.implementations.local import LocalFileSystem
from upath import UPath, registry
from upath.implementations.cloud import S3Path

from jaxpt.errors import TransientError, UserError
from jaxpt.system.console import duration, gist, is_redacted, is_transient, log

_QUIET_SECONDS = 10  # A single failed request is routine.


class _S3Path(S3Path):
    def mkdir(self, *arguments: Any, **options: Any) -> None:
        """A folder needs no making. s3fs would make a bucket of a misspelt name."""


for _protocol in ("gs", "gcs"):
    fsspec.register_implementation(_protocol, "jaxpt.system.gcs.CloudStorage", clobber=True)
for _protocol in ("s3", "s3a"):
    registry.register_implementation(_protocol, _S3Path, clobber=True)


def locate(name: str | os.PathLike[str] | UPath) -> UPath:
    """The path that a user means by `name`: a local one, `~` expanded, or an fsspec URL."""
    if is_redacted(str(name)):
        raise UserError(f"{name}: a URL's password or query is never stored. Give the whole URL.")
    try:
        path = UPath(name)
        with suppress(RuntimeError):  # As in a shell, ~notes is a name unless it is a user's.
            path = path.expanduser()
        fsspec.get_filesystem_class(path.protocol)  # Says what to install for s3://, say.
        return path
    except (ImportError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None


def without_query(name: str) -> str:
    """A web address up to its query, so that it ends in the file's extension. Any other is kept."""
    return name.partition("?")[0] if name[:8].lower().startswith(("http://", "https://")) else name


def is_local(path: UPath) -> bool:
    return isinstance(path, Path)


def in_cloud_storage(path: UPath) -> bool:
    return path.protocol in ("gs", "gcs")


def user_cache() -> UPath:
    """Where tokenizers, tokens and compiled programs are kept between runs."""
    return locate(os.environ.get("JAXPT_CACHE") or platformdirs.user_cache_dir("jaxpt"))


def read_text(path: UPath) -> str:
    """A small UTF-8 file, without its byte-order mark and with plain newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        if is_transient(error):
            raise
        raise UserError(f"{path}: cannot be read: {error.strerror or 'no such file'}.") from None


def read_json(path: UPath) -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        value = orjson.loads(read_text(path))
    except orjson.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: invalid JSON at column {error.colno}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object, found a {type(value).__name__}.")
    return value


def require_format(path: UPath, found: object, newest: int) -> None:
    """Refuse stored data that a later release wrote."""
    if not isinstance(found, int):
        raise UserError(f"{path}: has no format version, so it was not written by jaxpt.")
    if found > newest:
        raise UserError(
            f"{path}: has format version {found}, but this jaxpt reads up to {newest}. "
            "Upgrade jaxpt."
        )


def write_whole(path: UPath, content: bytes) -> None:
    """Replace a file so that a reader, even after a crash, finds the old content or the new."""
    if not isinstance(path, Path):
        path.write_bytes(content)  # An object appears only once its upload is complete.
        return
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: UPath, value: Any) -> None:
    write_whole(path, orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def append(path: UPath, content: bytes) -> None:
    """Add to a file that other processes add to as well. In a bucket, that means rewriting it."""
    if not in_cloud_storage(path):
        with path.open("ab") as file:
            file.write(content)
        return
    bucket: Any = path.fs
    while True:
        found = bucket.fresh_info(path.path)
        old, generation = (bucket.cat_file(path.path), found["generation"]) if found else (b"", 0)
        if content in old or bucket.replace_if(path.path, int(generation), old + content):
            return  # It is there already if only the reply to an earlier try was lost.
        time.sleep(random.random())


def remove_file(path: UPath) -> None:
    """Remove a file if it is there. In a bucket, `unlink` would take its name for a glob."""
    with suppress(FileNotFoundError):
        path.fs.rm_file(path.path)


def remove_folder(folder: UPath) -> None:
    if folder.exists():  # Every file system but the local one expands globs here.
        local = isinstance(folder.fs, LocalFileSystem)
        folder.fs.rm(folder.path if local else glob.escape(folder.path), recursive=True)


def move_folder(folder: UPath, to: UPath) -> None:
    if is_local(folder):
        folder.rename(to)
        return
    for name in folder.fs.find(folder.path):  # A bucket's `mv` would take the names for globs.
        folder.fs.cp_file(name, to.path + name.removeprefix(folder.path))
    remove_folder(folder)


def retrying(service: str, may_pass: Callable[[BaseException], bool]) -> Any:
    """A decorator, for plain and async functions. When time is up it raises TransientError."""
    import tenacity

    seconds, warned_at = seconds_from("JAXPT_RETRY_SECONDS", 300), float("-inf")

    def cause(state: Any) -> str:
        error = gist(state.outcome.exception())
        return f"{service} has failed for {duration(state.seconds_since_start)}: {error}"

    def warn(state: Any) -> None:
        nonlocal warned_at  # Hundreds of requests fail at once, and one line says it all.
        now = state.outcome_timestamp
        if state.seconds_since_start > _QUIET_SECONDS and now > warned_at + 60:
            warned_at = now
            log.warning("%s. Trying again.", cause(state))

    def give_up(state: Any) -> None:
        raise TransientError(f"{cause(state)}. Run the same command again.")

    return tenacity.retry(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_random_exponential(multiplier=0.5, max=10),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=warn,
        retry_error_callback=give_up,
    )


def seconds_from(variable: str, default: float) -> float:
    """A length of time that the environment may set."""
    given = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]*)?|\.[0-9]+", given):
        raise UserError(f"{variable} is {given!r}. Set it to a number of seconds, or unset it.")
    return float(given)
