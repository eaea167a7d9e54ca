"""A run folder: what it holds and where, and its lock.

One process at a time trains in a folder: by a file lock, or in a bucket by a lease.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import orjson
import psutil
import safetensors.numpy
from filelock import FileLock, Timeout
from upath import UPath

from jaxpt.config import plugins
from jaxpt.config.data import Shape, Timeline
from jaxpt.config.load import load
from jaxpt.config.run import Config, valid_config
from jaxpt.config.yaml_file import to_yaml
from jaxpt.errors import RunError, UserError
from jaxpt.runs.migrate import FORMAT_VERSION, infer_given, migrated
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import (
    in_cloud_storage,
    is_local,
    locate,
    read_json,
    remove_file,
    remove_folder,
    write_json,
    write_whole,
)
from jaxpt.system.heartbeat import Heartbeat, beating_in
from jaxpt.system.lease import Lease
from jaxpt.tokenizer import Tokenizer, load_tokenizer

COMMIT_FILE = "commit_success.txt"
"""Orbax writes it last. Only a checkpoint that has it was saved to the end."""

EVALUATION_KEYS = frozenset(
    {"eval_loss", "eval_bits_per_byte", "eval_sources", "eval_sets", "eval_tasks"}
    | {"scored_on", "samples", "evaluation_failed", "stopped_early"}
)
PARTS_KEYS = frozenset({"balance_loss", "router_z_loss", "expert_load_max", "expert_load_min"})
"""What the built-in mixers and feed-forwards log."""
OWN_KEYS = frozenset(
    {"step", "loss", "mean_loss", "grad_norm", "lr", "tokens", "time", "flops", "mfu", "norms"}
    | {"skipped", "skip_reason", "skipped_in_a_row", "tokens_per_second"}
    | {"distill_loss", "loss_scale", "loss_is_estimate"}
    | PARTS_KEYS
    | EVALUATION_KEYS
)
"""Of the metrics, on any line. A callback or a plug-in may not give one."""
_METRICS = frozenset({"loss", "lr", "skipped", *EVALUATION_KEYS})
"""Each line that jaxpt writes has one of these."""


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
    def frozen(self) -> UPath:
        """The weights that no step changes, and any teacher's. No checkpoint has them."""
        return self.path / "frozen"

    @property
    def config_file(self) -> UPath:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> UPath:
        return self.path / "metrics.jsonl"

    @property
    def spare_file(self) -> UPath:
        return self.path / "spare.safetensors"

    @property
    def log_file(self) -> UPath:
        return self.path / "log.txt"

    @property
    def cache(self) -> UPath:
        """Tokens and compiled programs, for hosts that share nothing but this folder."""
        return self.path / "cache"

    def newest_checkpoint(self) -> int | None:
        return self.first_checkpoint_of(sorted(self._numbered(), reverse=True))

    def first_checkpoint_of(self, steps: Iterable[int]) -> int | None:
        """Going by the files' names alone, which takes no JAX."""
        there = filter(self._numbered().__contains__, steps)
        return next((n for n in there if (self.checkpoints / str(n) / COMMIT_FILE).exists()), None)

    def _numbered(self) -> set[int]:
        paths = self.checkpoints.iterdir() if self.checkpoints.exists() else ()
        return {int(path.name) for path in paths if path.name.isdecimal()}

    def config(self) -> Config:
        """That of the latest start, whatever was edited since. No code that it names is run."""
        recorded = self.record().get("config", {}) | {"run_dir": str(self.path)}
        if config := valid_config(recorded):
            return config
        with plugins.unchecked():  # An older run has it only in this file.
            return load(str(self.config_file))

    def given(self) -> dict[str, Any]:
        """The keys that were chosen for it, of all those that its config.yaml spells out."""
        return self.record().get("given") or infer_given(self.config().model_dump(mode="json"))

    def base_model(self) -> str | None:
        """The Hub model that its weights came from, perhaps by way of other runs."""
        record, name = self.record(), self.config().init_from
        return name if name in record.get("commits", {}) else record.get("base_model")

    def timeline(self) -> Timeline:
        config = self.config()
        return Timeline.of(config.data, config.train.batch_size, self.inherited_shapes())

    def inherited_shapes(self) -> list[Shape]:
        return [Shape(**each) for each in self.record().get("shapes", [])]

    def load_tokenizer(self) -> Tokenizer:
        """The run's own copy, checked against the fingerprint that it was trained with."""
        tokenizer, recorded = load_tokenizer(self.tokenizer), self.record()["tokenizer"]
        if tokenizer.fingerprint != recorded:
            raise UserError(
                f"{self.tokenizer} is tokenizer {tokenizer.fingerprint[:6]}, but the run was "
                f"trained with {recorded[:6]}. Put the original back."
            )
        # An older run's folder also holds the settings of the model that lent the tokenizer.
        is_lent = tokenizer.source.contents and self.config().starts_from_scratch
        return tokenizer.borrowed() if is_lent else tokenizer

    def save_tokenizer(self, tokenizer: Tokenizer) -> None:
        remove_folder(self.tokenizer)  # A start that saved no checkpoint may have left another.
        tokenizer.save(self.tokenizer)

    def spare_weights(self) -> dict[str, np.ndarray]:
        """Those that came with `init_from` and are not trained, such as BERT's pooler."""
        if not self.spare_file.exists():
            return {}
        try:
            return safetensors.numpy.load(self.spare_file.read_bytes())
        except safetensors.SafetensorError as error:
            raise UserError(f"{self.spare_file}: is damaged ({error}). Copy it again.") from None

    def save_spare_weights(self, weights: dict[str, np.ndarray]) -> None:
        if weights:
            write_whole(self.spare_file, safetensors.numpy.save(weights))
        elif self.spare_file.exists():  # A start that saved no checkpoint may have left another's.
            remove_file(self.spare_file)

    def record(self) -> dict[str, Any]:
        """run.json: the given keys, the fingerprints, and each start."""
        return migrated(read_json(self.path / "run.json"), self.path)

    def write(self, config: dict[str, Any], record: dict[str, Any]) -> None:
        self.write_record(record | {"config": without_secrets(config)})
        write_whole(self.config_file, to_yaml(without_secrets(config)).encode())

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **record})

    def metrics(self) -> Iterator[dict[str, Any]]:
        """The lines of metrics.jsonl that jaxpt wrote."""
        return (line for _, line in self.metrics_as_written() if line)

    def metrics_as_written(self) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
        """Each line, and its metrics unless it is a user's own. A half-written end is left out."""
        if not self.metrics_file.exists():
            return
        with self.metrics_file.open("rb") as file:
            for written in filter(bytes.strip, file):
                try:
                    line = orjson.loads(written := written.removeprefix(b"\xef\xbb\xbf"))
                except orjson.JSONDecodeError:
                    if not written.endswith(b"\n") and b'{"step"'.startswith(written[:7]):
                        return
                    line = None
                has_step = isinstance(line, dict) and type(line.get("step")) is int
                is_ours = has_step and not _METRICS.isdisjoint(line)
                yield written.rstrip() + b"\n", line if is_ours else None

    def copy_history(self) -> UPath:
        """Copy the config, the record and the metrics to a new folder, which is returned."""
        folder = self.checkpoints / f"restarted-{time.strftime('%Y%m%d-%H%M%S')}"
        folder.mkdir(parents=True, exist_ok=True)
        for path in (self.config_file, self.path / "run.json", self.metrics_file):
            if path.exists():
                write_whole(folder / path.name, path.read_bytes())
        return folder


class Snapshot(RunDir):
    """A run whose record and config are read once, for work that asks for them often.

    It does not see a later write, so nothing writes the record through it.
    """

    def record(self) -> dict[str, Any]:
        return self._record

    def config(self) -> Config:
        return self._config

    @cached_property
    def _record(self) -> dict[str, Any]:
        return super().record()

    @cached_property
    def _config(self) -> Config:
        return super().config()


def given_in(folder: UPath) -> dict[str, Any]:
    return Snapshot(folder).given()


def run_named(name: str) -> Snapshot | None:
    """The run that a model's name is, or is a checkpoint of."""
    run = Snapshot(locate(split_step(name)[0]))
    return run if run.started else None


def split_step(name: str) -> tuple[str, int | None]:
    """`RUN/checkpoints/STEP` as the run and the step. Any other name has no step."""
    found = re.fullmatch(r"(?:(.*)/)?checkpoints/(\d+)/?", name)
    return (found[1] or ".", int(found[2])) if found else (name, None)


def is_in_use(run: RunDir) -> bool:
    """Whether a process trains here. A killed one's lease takes a minute to lapse."""
    if in_cloud_storage(run.path):
        return Lease(run.path).is_held()
    try:
        with (run.path / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def heartbeat_of(run: RunDir) -> Heartbeat | None:
    """It means something only while the folder is in use: a killed process leaves its last one."""
    if in_cloud_storage(run.path):
        return Lease(run.path).heartbeat()
    return Heartbeat.read(Path(str(run.path)))


def shows_a_lock(run: RunDir) -> bool:
    """The folder itself proves nothing: JAX makes one on each host, for its cache."""
    return not is_local(run.path) or (run.path / ".lock").exists()


@contextmanager
def locked(run: RunDir) -> Iterator[None]:
    """Make the folder and keep other processes out. If no run starts in it, it goes again."""
    above = run.path.absolute().parents if is_local(run.path) else ()
    new = [folder for folder in (run.path, *above) if not folder.exists()]
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        write_whole(run.path / ".writable", b"ok")
        remove_file(run.path / ".writable")
    except OSError as error:
        raise RunError(f"run_dir: cannot write to {run.path}: {error}") from None
    with _lock(run):
        try:
            with beating_in(Path(str(run.path))) if is_local(run.path) else nullcontext():
                yield
        finally:
            if is_local(run.path) and not run.started:
                with suppress(OSError):
                    (run.path / ".lock").unlink()
                    for folder in new:
                        folder.rmdir()


class HeldFolder:
    """The folder that was locked, wherever it is moved to and whatever takes its name.

    Every host makes one, once the first has the lock. A bucket's folder cannot move.
    """

    def __init__(self, run: RunDir):
        self._run = run
        self._identity = Path(str(run.path)).stat() if is_local(run.path) else None
        self._anchor = (run.path / ".lock").open("rb") if self._identity else None

    def now(self) -> RunDir:
        """Ask before each write."""
        if not self._is_at(str(self._run.path)):
            was, self._run = self._run, self._find()
            log.warning("%s is now %s, and the run goes on there.", was.path, self._run.path)
        return self._run

    def close(self) -> None:
        if self._anchor:
            self._anchor.close()

    def _is_at(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return not self._identity or os.path.samestat(Path(name).stat(), self._identity)
        return False

    def _find(self) -> RunDir:
        """The system knows the present name of an open file."""
        for file in psutil.Process().open_files():
            if self._is_at(folder := str(Path(file.path).parent)):
                return RunDir(locate(folder))
        raise RunError(
            f"{self._run.path} was deleted, or moved to another disk, so the run has stopped. "
            "If there is a copy, `jaxpt train COPY` continues from its last checkpoint."
        )


def _lock(run: RunDir) -> AbstractContextManager[object]:
    def refuse(holder: str = "") -> NoReturn:
        raise UserError(
            f"{run.path} is in use by another jaxpt process{holder and ' on '}{holder}. "
            "Stop it, or change run_dir."
        ) from None

    if in_cloud_storage(run.path):
        return Lease(run.path).held(when_in_use=refuse)
    try:  # `is_in_use` holds it for an instant.
        return FileLock(str(run.path / ".lock")).acquire(timeout=0.2)
    except Timeout:
        refuse()
