"""Checkpoints: plain named arrays in Orbax's format, each with a checksum that is verified."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax import Array
from upath import UPath

from jaxpt.config.training import CheckpointConfig
from jaxpt.devices import hosts
from jaxpt.errors import RunError, UserError
from jaxpt.system.console import log
from jaxpt.system.files import is_local, remove_folder
from jaxpt.system.library_errors import gist

Tree = dict[str, Any]
T = TypeVar("T")


class Damaged(UserError):
    """A checkpoint cannot be read back as it was written."""


@jax.jit
def _checksums(tree: Tree) -> dict[str, Array]:
    """By name. Any changed value changes one, and none depends on how an array is sharded."""

    def checksum(array: Array) -> Array:
        bits = array.astype(jnp.uint8) if array.dtype == bool else array
        bits = jax.lax.bitcast_convert_type(bits, f"uint{min(32, 8 * bits.dtype.itemsize)}")
        place = jnp.zeros(bits.shape, jnp.uint32)
        for axis in range(bits.ndim):
            place = (place + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)) * 1_000_003
        bits = bits.astype(jnp.uint32) + place
        for shift, odd in ((16, 0x7FEB352D), (15, 0x2C1B3C6D)):
            bits = (bits ^ (bits >> shift)) * odd
        return (bits ^ (bits >> 16)).sum(dtype=jnp.uint32)

    leaves = jax.tree.leaves_with_path(tree)
    return {"/".join(part.key for part in path): checksum(array) for path, array in leaves}


@dataclass(frozen=True)
class Checkpoints:
    folder: UPath

    def path(self, step: int) -> UPath:
        return (self.folder / str(step)).absolute()

    def steps(self) -> list[int]:
        """Those that were saved to the end, oldest first. One may yet turn out to be damaged."""
        self.folder.fs.invalidate_cache()  # Orbax writes behind the back of a bucket's listing.
        found = ocp.step.standard_name_format().find_all(str(self.folder.absolute()))
        return sorted(each.step for each in found)

    def restore(self, step: int, like: Tree) -> Tree:
        """The arrays that `like` describes: on its devices, or in NumPy if it names none."""
        if step not in (steps := self.steps()):
            kept = ", ".join(map(str, steps)) or "none"
            raise UserError(f"{self.folder} has no step {step}. The steps there: {kept}.")
        problem = None
        try:
            tree, recorded = self._read(step, like)
        except Exception as error:  # Orbax raises a bare Exception for a cut file.
            if isinstance(error, MemoryError | PermissionError | jax.errors.JaxRuntimeError):
                raise
            problem = gist(error)
        if not (problem := next(filter(None, hosts.gather(problem)), None)):
            found = jax.device_get(_checksums(tree))
            wrong = [name for name in found if found[name] != recorded.get(name)]
            problem = f"the checksum of {wrong[0]} is wrong" if wrong else None
        if problem:
            raise Damaged(f"{self.folder / str(step)} is damaged or incomplete: {problem}.")
        return tree

    def _read(self, step: int, like: Tree) -> tuple[Tree, dict[str, int]]:
        def how(array: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
            if array.sharding is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=array.sharding, global_shape=array.shape)

        reader, path = ocp.PyTreeCheckpointer(), str(self.path(step))
        wanted = ocp.args.PyTreeRestore(like, jax.tree.map(how, like), partial_restore=True)
        return reader.restore(path, args=wanted), reader.metadata(path).custom_metadata["checksums"]

    def newest(self, read: Callable[[int], T]) -> tuple[int, T]:
        """The newest step that `read` finds undamaged, and what it read."""
        for step in reversed(self.steps()):
            try:
                return step, read(step)
            except Damaged as damage:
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
                self.folder.fs.mv(self.path(later).path, aside.absolute().path, recursive=True)
                log.warning("Moved it to %s; continuing from step %d.", aside, step)
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        """What is left of saves and prunes that were cut short."""
        for unfinished in ocp.step.all_temporary_paths(str(self.folder.absolute())):
            # In a bucket, Orbax takes any folder that it did not finish for one of its own.
            if (name := unfinished.get().name).partition(".")[0].isdecimal():
                remove_folder(self.folder / name)

    def prune(self, config: CheckpointConfig) -> None:
        steps = self.steps()
        for step in steps:
            path = self.path(step)
            if config.keep_every and step % config.keep_every == 0:
                (path / "keep").touch()  # It stays even if keep_every is changed later.
            elif step not in steps[-config.keep :] and not (path / "keep").exists():
                if is_local(path):  # Renamed first, so that a kill leaves no half of a step.
                    path = path.rename(path.with_name(f"{step}{ocp.step.TMP_DIR_SUFFIX}"))
                remove_folder(path)


class Saver:
    """Writes in the background. Old checkpoints go only once the newest is complete and a later
    step has shown its weights to be sound, so a diverged run never evicts a good one."""

    def __init__(self, checkpoints: Checkpoints, config: CheckpointConfig):
        self._checkpoints, self.config = checkpoints, config
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)  # Floats barely compress.
        self._writer = ocp.AsyncCheckpointer(handler, timeout_secs=3600)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._step = self._pruned_for = 0

    def save(self, step: int, tree: Tree) -> None:
        """Returns once the arrays are copied, so that the next step may overwrite them."""
        self.wait()
        self._step = step
        checksums = {name: int(value) for name, value in jax.device_get(_checksums(tree)).items()}
        path = str(self._checkpoints.path(step))
        try:
            self._writer.save(path, tree, custom_metadata={"checksums": checksums})
        except (OSError, ValueError) as error:
            raise self._failure(error) from None
        self._pending = self._thread.submit(self._writer.wait_until_finished)

    def prune(self, last_applied: int) -> None:
        """Raise if a save has failed, and prune once a later step is applied. It does not wait."""
        if self._pending and self._pending.done():
            self.wait()
        if self._pruned_for < self._step < last_applied and hosts.is_first():
            self._pruned_for = self._step
            self._pending = self._thread.submit(self._prune, self._pending)

    def _prune(self, saving: Future[None] | None) -> None:
        if saving:
            saving.result()
        self._checkpoints.prune(self.config)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending and isinstance(error := pending.exception(), Exception):
            raise self._failure(error) from None

    def close(self) -> None:
        with self._thread:
            self.wait()
        self._writer.close()

    def _failure(self, error: Exception) -> RunError:
        folder = self._checkpoints.folder
        with suppress(OSError):
            self._checkpoints.remove_unfinished()
        earlier = [step for step in self._checkpoints.steps() if step < self._step]
        intact = f"Step {earlier[-1]} is intact. " if earlier else ""
        return RunError(
            f"Could not save step {self._step} in {folder}: {gist(error)}. {intact}"
            "Make room or fix the folder, then run the same command."
        )
