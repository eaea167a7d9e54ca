"""Whether the run folder can be written, and has room for the checkpoints."""

import os
import shutil
from pathlib import Path
from typing import Any, cast

import jax

from jaxpt.config.run import Config
from jaxpt.errors import RunError, UserError
from jaxpt.runs.checkpoints import Checkpoints
from jaxpt.runs.folder import RunDir
from jaxpt.runs.lock import require_unused
from jaxpt.system.console import log, size
from jaxpt.system.exits import is_restarted_on_failure
from jaxpt.system.files import in_cloud_storage, locate


def run_folder(config: Config) -> RunDir:
    """It touches nothing, so it also serves for a run that is to be elsewhere."""
    for key, name in (("run_dir", config.run_dir), ("branch_from", config.branch_from or "")):
        protocol, is_url, rest = name.partition("://")
        if is_url and protocol != "gs":
            fix = {"gcs": f"Write gs://{rest}.", "file": f"Write {rest}."}.get(protocol.lower())
            raise UserError(
                f"{key}: checkpoints can be kept in a local folder or under gs://, but not under "
                f"{protocol}://. {fix or 'Use one of those, or mount the storage as a folder.'}"
            )
    return RunDir(locate(config.run_dir))


def keep_compiled_programs_in(run: RunDir) -> None:
    """On a cluster, unless the user has chosen a place. Call it before anything is compiled.

    Only the first host writes JAX's cache. If the others could not read it, they alone would
    compile after a restart, and on GPUs wait for ever for the first to share its autotuning.
    """
    is_shared = is_restarted_on_failure() or in_cloud_storage(run.path)
    if is_shared and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(run.cache.absolute() / "compiled"))
        if in_cloud_storage(run.path):  # XLA's own caches need a local folder.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def state_of(run: RunDir) -> object:
    """It changes whenever a process starts to train in the folder, or saves there."""
    return run.started and (run.record(), Checkpoints(run.checkpoints).steps())


def check_folder(run: RunDir, *, unused: bool) -> None:
    """Without making or changing anything."""
    if in_cloud_storage(run.path):
        cast(Any, run.path.fs).require_bucket(run.path.path)
    if not run.started:
        ours = ("config.yaml", "metrics.jsonl", "tokenizer")
        found = [name for name in ours if (run.path / name).exists()]
        found += [f"checkpoints/{step}" for step in Checkpoints(run.checkpoints).steps()]
        if found:
            raise UserError(
                f"run_dir: {run.path} has no run.json, so it is not a run, and its {found[0]} "
                "would be overwritten. Choose another folder."
            )
    if nearest := _nearest_existing(run):
        if not nearest.is_dir():
            raise UserError(f"run_dir: {nearest} is a file, not a folder. Choose another place.")
        if not os.access(nearest, os.W_OK):
            raise RunError(f"run_dir: cannot write to {nearest}. Fix that, or choose another.")
    if unused:
        require_unused(run)


def check_copies(run: RunDir, steps: range) -> None:
    """A checkpoint that was copied under another number is never used, pruned or overwritten."""
    for number, step in Checkpoints(run.checkpoints).copies().items():
        problem = f"{run.checkpoints / str(number)} holds step {step}"
        if number in steps:
            raise UserError(
                f"{problem}, and is in the way of step {number}. Give it back its number, or a "
                f"name that is none, such as copy-of-{step}."
            )
        log.warning("%s, so it is left alone.", problem)


def check_room(config: Config, checkpoint_bytes: int) -> None:
    run, keep = RunDir(locate(config.run_dir)), config.checkpoint
    if not (nearest := _nearest_existing(run)):
        return
    free, there = shutil.disk_usage(nearest).free, len(Checkpoints(run.checkpoints).steps())
    # One more than are kept, because the oldest goes only once the newest is complete.
    saves = config.train.steps if keep.every_minutes else -(-config.train.steps // keep.every)
    kept = min(keep.keep + 1, saves)
    milestones = config.train.steps // keep.keep_every if keep.keep_every else 0
    best = keep.keep_best and config.eval.every < config.train.steps
    if free < (needed := max(1, kept + best + milestones - there) * checkpoint_bytes):
        problem = (
            f"run_dir: the disk of {run.path} has {size(free)} free, and the checkpoints will need "
            f"{size(needed)}, at {size(checkpoint_bytes)} each. Make room, or keep fewer."
        )
        if free < checkpoint_bytes:
            raise RunError(problem)
        log.warning("%s", problem)


def _nearest_existing(run: RunDir) -> Path | None:
    if not isinstance(run.path, Path):
        return None
    return next(path for path in (run.path, *run.path.absolute().parents) if path.exists())
