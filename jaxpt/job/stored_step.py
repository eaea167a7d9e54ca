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
        old, timeline = self.run.config(), self.run.timeline()
        shape = last = timeline.at(self.step)._replace(start_step=self.step + 1)
        if config.train.batch_size != old.train.batch_size:
            shape = shape._replace(batch_size=config.train.batch_size)
        shape = shape._replace(seq_len=config.data.seq_len)
        if shape == last and config.train.batch_size == old.train.batch_size:
            return self.run.inherited_shapes()
        return [*(each for each, _ in timeline.spans(self.step)), shape]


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
