"""Saving checkpoints in the background, and pruning old ones once that is safe."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jax
import orbax.checkpoint as ocp
from upath import UPath

from jaxpt.config.training import CheckpointConfig
from jaxpt.devices import hosts
from jaxpt.errors import RunError, TransientError
from jaxpt.runs.checkpoints import Checkpoints, Tree, checksums
from jaxpt.system.console import optional
from jaxpt.system.files import is_local
from jaxpt.system.library_errors import disk_fault, gist, is_transient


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
        self._step = self._pruned_for = 0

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
