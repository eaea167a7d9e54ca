"""Checkpoints: plain named arrays in Orbax's format, each with a checksum that is verified.

`Checkpoints` reads and prunes a folder of them, and `Saver` writes them in the background.
"""

import functools
import glob
import re
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import orjson
from etils import epath
from etils.epath.backend import fsspec_backend
from jax import Array
from upath import UPath

from jaxpt.config.training import CheckpointConfig
from jaxpt.devices import hosts
from jaxpt.errors import RunError, TransientError, UserError
from jaxpt.runs.folder import COMMIT_FILE
from jaxpt.system.console import disk_fault, gist, is_transient, is_unreachable, log, optional
from jaxpt.system.files import is_local, move_folder, remove_file, remove_folder

Tree = dict[str, Any]
T = TypeVar("T")


class DamagedCheckpoint(UserError):
    """A checkpoint cannot be read back as it was written."""


class _LiteralPath(epath.gpath.PosixGPath):
    """Orbax finds a checkpoint's parts by a glob, in which the folder's own name is no pattern."""

    def glob(self, pattern: str) -> Iterator[Any]:
        return epath.Path(glob.escape(str(self))).glob(pattern)


def scrambled(bits: Array) -> Array:
    """A hash of each uint32, in which every bit depends on all of its bits."""
    for shift, odd in ((16, 0x7FEB352D), (15, 0x2C1B3C6D)):
        bits = (bits ^ (bits >> shift)) * odd
    return bits ^ (bits >> 16)


def checksums(tree: Tree) -> dict[str, Array]:
    """By name. Any changed value changes one, and none depends on how an array is sharded."""
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {"/".join(part.key for part in path): array for path, array in leaves}
    if _is_too_small_to_compile_for(arrays.values()):
        return {
            name: _checksum(np.atleast_1d(array).view(f"u{array.dtype.itemsize}"), np)
            for name, array in jax.device_get(arrays).items()
        }
    sums = {}
    for name, array in list(arrays.items()):
        if isinstance(array, Array) and array.sharding.memory_kind == "pinned_host":
            # The devices may have room for only one such array at a time.
            fetched = jax.device_put(arrays.pop(name), array.sharding.with_memory_kind("device"))
            sums[name] = jax.block_until_ready(_checksums(fetched))
    return sums | _checksums(arrays)


def _is_too_small_to_compile_for(arrays: Collection[Any]) -> bool:
    """NumPy is done with a million values before XLA has compiled."""
    return sum(array.size for array in arrays) < 2**20 and all(
        array.dtype.itemsize <= 4 and getattr(array, "is_fully_addressable", True)
        for array in arrays
    )


@jax.jit
def _checksums(arrays: Any) -> Any:
    def bits_of(array: Array) -> Array:
        bits = array.astype(jnp.uint8) if array.dtype == bool else array
        return jax.lax.bitcast_convert_type(bits, f"uint{min(32, 8 * bits.dtype.itemsize)}")

    return jax.tree.map(lambda array: _checksum(bits_of(array), jnp), arrays)


def _checksum(bits: Any, xp: ModuleType) -> Any:
    index = np.uint32(0)
    for along_an_axis in xp.indices(bits.shape, np.uint32, sparse=True):
        index = (index + along_an_axis) * 1_000_003
    return scrambled(bits.astype(np.uint32) + index).sum(dtype=np.uint32)


@functools.lru_cache(maxsize=16)
def _saved_dtypes(path: epath.Path, _checksums: tuple[Any, ...]) -> dict[Any, Any]:
    """It opens every array, and weights are read one by one. Checksums tell a later save apart."""
    saved = ocp.PyTreeCheckpointer().metadata(path).item_metadata.tree
    return {key: array.dtype for key, array in jax.tree.leaves_with_path(saved)}


@dataclass(frozen=True)
class Checkpoints:
    folder: UPath

    def __post_init__(self) -> None:
        if "\\" in (whole := self.folder.absolute().as_posix()):
            raise UserError(
                f"{whole}: checkpoints cannot be kept under a name with a backslash, which "
                "TensorStore takes for a slash. Rename that folder, or choose another run_dir."
            )
        # A host waits for a folder that the first one makes. In a cached listing it never appears.
        fsspec_backend.fs(str(self.folder)).dircache.use_listings_cache = False

    def path(self, step: int) -> UPath:
        return (self.folder / str(step)).absolute()

    def for_orbax(self, step: int) -> epath.Path:
        name = str(self.path(step))
        return _LiteralPath(name) if glob.escape(name) != name else epath.Path(name)

    def steps(self) -> list[int]:
        """Those that were saved to the end, oldest first. One may yet turn out to be damaged."""
        return [step for step in self._numbers() if self._saved_as(step) in (step, None)]

    def copies(self) -> dict[int, int]:
        """The folders that hold another step than their name says, and that step."""
        found = {number: self._saved_as(number) for number in self._numbers()}
        return {number: step for number, step in found.items() if step and step != number}

    def _numbers(self) -> list[int]:
        self.folder.fs.invalidate_cache()  # Orbax writes behind the back of a bucket's listing.
        found = ocp.step.standard_name_format().find_all(str(self.folder.absolute()))
        return sorted(each.step for each in found)

    def notes(self, step: int) -> dict[str, Any]:
        """What was saved beside the arrays."""
        metadata = self.path(step) / "_CHECKPOINT_METADATA"
        return orjson.loads(metadata.read_bytes())["custom_metadata"]

    def fields(self, step: int, part: str) -> set[str] | None:
        """The names right below a part, such as `optimizer`. None if they cannot be read."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            paths = (name.split("/") for name in self.notes(step)["checksums"])
            return {path[1] for path in paths if path[0] == part}
        return None

    def _saved_as(self, number: int) -> int | None:
        """The step that jaxpt saved in a folder. None if it is damaged, or somebody else's."""
        path = self.path(number)
        with suppress(OSError, ValueError, LookupError, TypeError):
            own = self.notes(number)
            if "step" in own or "checksums" not in own:
                return own.get("step")
            # Release 0.1 did not record it, but Orbax notes where it wrote the folder.
            noted = re.search(r"/(\d+)$", (path / COMMIT_FILE).read_text())
            return int(noted[1]) if noted else number
        return None

    def restore(self, step: int, like: Tree) -> Tree:
        """The arrays that `like` describes: on its devices, or in NumPy if it names none.

        Each has the dtype that it was saved in.
        """
        if step not in self._numbers() or self._saved_as(step) not in (step, None):
            kept = ", ".join(map(str, self.steps())) or "none"
            raise UserError(f"{self.folder} has no step {step}. The steps there: {kept}.")
        with suppress(DamagedCheckpoint, RunError):  # Only a fault that repeats is believed.
            return self._verified(step, like)
        return self._verified(step, like)

    def _verified(self, step: int, like: Tree) -> Tree:
        failure, name = None, self.folder / str(step)
        try:
            tree, recorded = self._read(step, like)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for a cut file.
            failure = (is_transient(error), is_unreachable(error), gist(error))
        if failures := list(filter(None, hosts.gather(failure))):
            passing, unreachable, problem = max(failures)  # One host's outage is no damage.
            if unreachable:
                raise (TransientError if passing else RunError)(
                    f"{name} could not be read: {problem}. It is left as it is: run the same "
                    f"command again. If it stays unreadable, move it out of {self.folder}."
                )
            raise DamagedCheckpoint(f"{name} is damaged or incomplete: {problem}.")
        found = jax.device_get(checksums(tree))
        if wrong := [array for array in found if found[array] != recorded.get(array)]:
            raise DamagedCheckpoint(
                f"{name} is damaged or incomplete: the checksum of {wrong[0]} is wrong."
            )
        return tree

    def _read(self, step: int, like: Tree) -> tuple[Tree, dict[str, int]]:
        def how(array: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
            if array.sharding is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=array.sharding, global_shape=array.shape)

        path, recorded = self.for_orbax(step), self.notes(step)["checksums"]
        dtypes = _saved_dtypes(path, tuple(recorded.items()))
        like = jax.tree.map_with_path(lambda key, array: array.update(dtype=dtypes[key]), like)
        wanted = ocp.args.PyTreeRestore(like, jax.tree.map(how, like), partial_restore=True)
        return ocp.PyTreeCheckpointer().restore(path, args=wanted), recorded

    def newest(self, read: Callable[[int], T]) -> tuple[int, T]:
        """The newest step that `read` finds undamaged, and what it read."""
        for step in reversed(self.steps()):
            try:
                return step, read(step)
            except DamagedCheckpoint as damage:
                log.warning("%s", damage)
        raise UserError(
            f"{self.folder} holds no usable checkpoint. Train until one is saved; "
            "to start again from step 0, first move any damaged ones out of that folder."
        )

    def set_aside_after(self, step: int) -> None:
        """Clear the way to save later steps again. Damaged ones are kept, under another name."""
        for later in self.steps():
            if later > step:
                aside = self.folder / f"damaged-{later}-{time.strftime('%Y%m%d-%H%M%S')}"
                move_folder(self.path(later), aside.absolute())
                log.warning("Moved it to %s; continuing from step %d.", aside, step)
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        """What is left of saves and prunes that were cut short."""
        for unfinished in ocp.step.all_temporary_paths(str(self.folder.absolute())):
            # In a bucket, Orbax takes any folder that it did not finish for one of its own.
            name = unfinished.get().name
            if re.fullmatch(rf"\d+({re.escape(ocp.step.TMP_DIR_SUFFIX)}[-\d]*)?", name):
                remove_folder(self.folder / name)

    def keep(self, step: int) -> None:
        """Spare a step from all pruning, whatever the config says later."""
        (self.path(step) / "keep").touch()

    def prune(self, config: CheckpointConfig, best: int | None = None) -> None:
        """Only what jaxpt saved here counts, and only that is removed.

        A step that was saved only for being the best takes the place of none of the newest.
        """
        steps = [number for number in self._numbers() if self._saved_as(number) == number]
        regular = [step for step in steps if not self.notes(step).get("only_as_best")]
        spared = {*regular[-config.keep :], *steps[-1:], best}
        for step in steps:
            path = self.path(step)
            if config.keep_every and step % config.keep_every == 0:
                self.keep(step)
            elif not (step in spared or (path / "keep").exists() or path.is_symlink()):
                # It stops being a checkpoint first, so that a kill leaves no half of one.
                if is_local(path):
                    path = path.rename(path.with_name(f"{step}{ocp.step.TMP_DIR_SUFFIX}"))
                else:
                    remove_file(path / COMMIT_FILE)
                remove_folder(path)


class Saver:
    """Old checkpoints go only once the newest is complete, has been opened, and a later step has
    shown its weights to be sound. So a failed save or a diverged run never evicts a good one."""

    def __init__(self, folder: Callable[[], UPath], config: CheckpointConfig):
        """`folder` says where the checkpoints are now."""
        self._folder, self.config = folder, config
        self._checkpoints = Checkpoints(folder())
        self._failed_in: UPath | None = None
        handler = ocp.PyTreeCheckpointHandler(
            use_compression=False,  # Floats barely compress.
            enable_pinned_host_transfer=False,  # XLA caps a GPU host's pinned memory at 64 GiB.
        )
        self._writer = ocp.AsyncCheckpointer(handler, timeout_secs=3600)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        # An earlier start may have saved on a signal, and ended before it could prune.
        self._step = max(self._checkpoints.steps(), default=0) if hosts.is_first() else 0
        self._pruned_for = 0

    def save(self, step: int, tree: Tree, **notes: Any) -> None:
        """Returns once the arrays are copied, so that the next step may overwrite them."""
        self.wait()
        self._step, self._checkpoints = step, Checkpoints(self._folder())
        sums = {name: int(value) for name, value in jax.device_get(checksums(tree)).items()}
        path = self._checkpoints.for_orbax(step)
        try:
            self._writer.save(
                path, tree, custom_metadata={"step": step, "checksums": sums, **notes}
            )
        except (OSError, ValueError) as error:
            raise self._failure(error) from None
        self._pending = self._thread.submit(self._finish, step, len(sums))

    def _finish(self, step: int, arrays: int) -> None:
        self._writer.wait_until_finished()
        if hosts.is_first():
            # This opens each array. A checkpointer's `restore` would wait for the other hosts.
            opened = ocp.PyTreeCheckpointHandler().metadata(self._checkpoints.for_orbax(step))
            if (found := len(jax.tree.leaves(opened.tree))) != arrays:
                raise ValueError(f"it opens with {found} of its {arrays} arrays")

    def prune(self, last_good_step: int, best: int | None = None) -> None:
        """Raise if a save has failed, and prune once a later step is sound. It does not wait."""
        if self._pending and self._pending.done():
            self.wait()
        self._folder()  # It raises if the folder is gone, and then no more steps are wasted.
        if self._pruned_for < self._step < last_good_step and hosts.is_first():
            self._pruned_for = self._step
            self._pending = self._thread.submit(self._prune, self._pending, best)

    def _prune(self, saving: Future[None] | None, best: int | None) -> None:
        if saving:
            saving.result()
        with optional("Pruning old checkpoints"):
            Checkpoints(self._folder()).prune(self.config, best)

    @property
    def has_failed(self) -> bool:
        """A save that failed because the folder was moved under it does not count."""
        return self._failed_in == self._folder()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending and isinstance(error := pending.exception(), Exception):
            raise self._failure(error) from None

    def close(self) -> None:
        with self._thread:
            self.wait()
        self._writer.close()

    def _failure(self, error: Exception) -> RunError:
        self._failed_in = self._checkpoints.folder
        checkpoints = Checkpoints(folder := self._folder())
        failed = f"Could not save step {self._step} in {folder}: {gist(error).rstrip('.')}."
        if isinstance(error, TransientError):
            return TransientError(failed)
        is_simple = is_local(folder) and hosts.is_alone()
        if is_transient(error) or not (is_simple or disk_fault(error)):
            return TransientError(f"{failed} Run the same command again.")
        if hosts.is_alone():  # Otherwise the next start does it, once no host writes any more.
            with suppress(OSError):
                checkpoints.remove_unfinished()
        earlier = [step for step in checkpoints.steps() if step < self._step]
        intact = f"Step {earlier[-1]} is intact. " if earlier else ""
        return RunError(f"{failed} {intact}Make room or fix the folder, then run the same command.")
