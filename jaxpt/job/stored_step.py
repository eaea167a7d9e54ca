"""The checkpoint that a run resumes or branches from."""

from typing import NamedTuple

from jaxpt.config.run import Config
from jaxpt.config.timeline import Shape, Timeline
from jaxpt.errors import UserError
from jaxpt.runs.checkpoints import Checkpoints
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.system.files import locate


class StoredStep(NamedTuple):
    run: RunDir
    step: int
    is_own: bool

    def shapes(self, config: Config) -> list[Shape]:
        """What a branch must remember, once it has changed the batch size or the context."""
        if self.is_own:
            return self.run.inherited_shapes()
        old, size, seq_len = self.run.config(), config.train.batch_size, config.data.seq_len
        is_same_size = size == old.train.batch_size
        if is_same_size and seq_len == old.data.seq_len:
            return self.run.inherited_shapes()
        earlier = [shape for shape, _ in self.run.timeline().spans(self.step)]
        size = earlier[-1].batch_size if is_same_size else size  # A stage may have changed it.
        return [*earlier, Shape(self.step + 1, size, seq_len)]


def timeline_of(config: Config, stored: StoredStep | None) -> tuple[list[Shape], Timeline]:
    """The shapes that the run inherits, and all of its shapes."""
    shapes = stored.shapes(config) if stored else []
    return shapes, Timeline.of(config.data, config.train.batch_size, shapes)


def last_step_before(config: Config) -> StoredStep | None:
    run = RunDir(locate(config.run_dir))
    if run.started and (steps := Checkpoints(run.checkpoints).steps()):
        return StoredStep(RunDir.open(run.path), steps[-1], is_own=True)
    if not config.branch_from:
        return None
    folder, step = split_step(config.branch_from)
    parent = RunDir.open(folder)
    if step not in (steps := Checkpoints(parent.checkpoints).steps()):
        raise UserError(
            f"branch_from: {config.branch_from} is not a kept checkpoint. Write "
            f"{parent.checkpoints}/STEP with one of these steps: "
            f"{', '.join(map(str, steps)) or 'none yet'}."
        )
    return StoredStep(parent, step, is_own=False)
