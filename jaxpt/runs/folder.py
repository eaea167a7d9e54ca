"""What a run folder holds, and where."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Self

import orjson
from filelock import FileLock, Timeout
from upath import UPath

from jaxpt.config.load import load
from jaxpt.config.model import ModelConfig
from jaxpt.config.yaml_file import to_yaml
from jaxpt.corpus.inputs import RUN_FORMAT
from jaxpt.errors import RunError, UserError
from jaxpt.system.files import (
    is_local,
    locate,
    read_json,
    remove_file,
    remove_folder,
    require_format,
    write_json,
    write_whole,
)
from jaxpt.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = RUN_FORMAT
"""Of new runs. A run keeps the format that it began with, because that decides its batches."""


@dataclass(frozen=True)
class RunDir:
    path: UPath

    @classmethod
    def open(cls, name: str | os.PathLike[str] | UPath) -> Self:
        """A folder that holds a run which this release can read."""
        run = cls(locate(name))
        if not run.started:
            raise UserError(f"{name}: not a run folder: it has no run.json.")
        run.record()
        return run

    @property
    def started(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def tokenizer(self) -> UPath:
        return self.path / "tokenizer"

    @property
    def checkpoints(self) -> UPath:
        return self.path / "checkpoints"

    @property
    def config_file(self) -> UPath:
        return self.path / "config.yaml"

    @property
    def format_version(self) -> int:
        return self.record()["format_version"]

    def model_config(self) -> ModelConfig:
        return load(str(self.config_file)).whole_model

    def load_tokenizer(self) -> Tokenizer:
        """The run's own copy, checked against the fingerprint that it was trained with."""
        tokenizer, recorded = load_tokenizer(self.tokenizer), self.record()["tokenizer"]
        if tokenizer.fingerprint != recorded:
            raise UserError(
                f"{self.tokenizer} is tokenizer {tokenizer.fingerprint[:6]}, but the run was "
                f"trained with {recorded[:6]}. Put the original back."
            )
        return tokenizer

    def save_tokenizer(self, tokenizer: Tokenizer) -> None:
        remove_folder(self.tokenizer)  # A start that saved no checkpoint may have left another.
        tokenizer.save(self.tokenizer)

    def record(self) -> dict[str, Any]:
        """run.json: the fingerprints, and each start with its versions and devices."""
        record = read_json(self.path / "run.json")
        require_format(self.path / "run.json", record.get("format_version"), FORMAT_VERSION)
        return record

    def write(self, config: dict[str, Any], record: dict[str, Any]) -> None:
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **record})
        write_whole(self.config_file, to_yaml(config).encode())

    def metrics(self) -> Iterator[dict[str, Any]]:
        """The lines of metrics.jsonl, but for a last one that is still being written."""
        path = self.path / "metrics.jsonl"
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.strip():
                    continue
                try:
                    yield orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
                except orjson.JSONDecodeError:
                    if line.endswith(b"\n"):
                        raise UserError(f"{path}:{number}: invalid JSON. Remove it.") from None

    def require_unused(self) -> None:
        if (self.path / ".lock").exists():
            with self._lock():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other processes out. If no run starts in it, it goes again."""
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_whole(self.path / ".writable", b"ok")
            remove_file(self.path / ".writable")
        except OSError as error:
            raise RunError(f"run_dir: cannot write to {self.path}: {error}") from None
        with self._lock():
            try:
                yield
            finally:
                if is_new and is_local(self.path) and not self.started:
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def _lock(self) -> AbstractContextManager[object]:
        if not is_local(self.path):
            return nullcontext()  # A bucket has no locks.
        try:
            return FileLock(str(self.path / ".lock")).acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"{self.path} is in use by another jaxpt process. Stop it, or change run_dir."
            ) from None


def split_step(name: str) -> tuple[str, int | None]:
    """`RUN/checkpoints/STEP` as the run and the step. Any other name has no step."""
    found = re.fullmatch(r"(?:(.*)/)?checkpoints/(\d+)/?", name)
    return (found[1] or ".", int(found[2])) if found else (name, None)
