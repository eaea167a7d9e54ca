"""What a run starts from, and whether this config may start from it."""

import functools
from dataclasses import dataclass

from jaxpt.config.load import load
from jaxpt.config.resume import rewrites
from jaxpt.config.run import Config
from jaxpt.convert.pretrained import Pretrained
from jaxpt.errors import UserError
from jaxpt.infer.stored import open_model
from jaxpt.job.inputs import rewritten_history
from jaxpt.job.wiring import scheduled_rate
from jaxpt.runs.checkpoints import Checkpoints, Tree
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.system.console import log
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer
from jaxpt.training.step import State, TrainStep

# These give no weight another shape or meaning. The rotary ones are how a context is extended.
_FREE_AFTER_INIT = {"dropout", "init_std", "rope_theta", "rope_scaling"}


class Origin:
    """A fresh start, from random weights. The other origins say how they differ from it."""

    run: RunDir | None = None
    """The run whose tokenizer, place in the data and metrics carry over, up to `step`."""
    step: int = 0
    keeps_folder = False
    """Whether the run folder has its tokenizer and its earlier starts already."""

    def require_compatible(self, config: Config, tokenizer: Tokenizer) -> None:
        """Refuse weights that do not suit the model. Every host must call this."""

    def initial_state(self, train_step: TrainStep, seed: int) -> tuple[int, State]:
        """How many steps are done, and the state after them."""
        return 0, train_step.start(seed)


@dataclass
class FromWeights(Origin):
    """`init_from`: another model's weights, with a new optimizer and at the start of the data."""

    name: str

    @functools.cached_property
    def _model(self) -> Pretrained:
        return open_model(self.name)

    def require_compatible(self, config: Config, tokenizer: Tokenizer) -> None:
        name, model = self.name, config.whole_model
        free = _FREE_AFTER_INIT | ({"max_positions"} if model.positions == "rope" else set())
        theirs, ours = self._model.config.model_dump(exclude=free), model.model_dump(exclude=free)
        mistakes = [
            f"model.{key}: is {ours[key]}, but {name} has {theirs[key]}. Remove the key."
            for key in ours
            if ours[key] != theirs[key]
        ]
        if tokenizer.fingerprint != self._model.tokenizer.fingerprint:
            mistakes.append(
                f"tokenizer: {tokenizer.name} is not the one of {name}. Remove the key."
            )
        if mistakes:
            raise UserError("\n".join(mistakes))

    def initial_state(self, train_step: TrainStep, seed: int) -> tuple[int, State]:
        weights = train_step.network.place(self._model.weight, train_step.mesh)
        return 0, train_step.start(seed, weights)


class Branch(Origin):
    """`branch_from`: a step of another run, with its optimizer state."""

    run: RunDir

    def __init__(self, config: Config, run: RunDir, step: int):
        """A config that contradicts what `run` did up to `step` is refused."""
        self.run, self.step = run, step
        old = load(str(run.config_file))
        if changes := rewrites(old, config, step, branching=not self.keeps_folder):
            raise rewritten_history(run, step, changes)
        if config.train.steps < (step if self.keeps_folder else step + 1):
            raise UserError(
                f"train.steps: {config.train.steps} is not past step {step}, which "
                f"{run.path} has reached. Raise it, or branch from an earlier step."
            )
        if old.train.steps != config.train.steps:
            log.info(
                "train.steps was %d and is now %d. The schedule is laid over the new length: "
                "step %d has a learning rate of %.3g rather than %.3g.",
                *(old.train.steps, config.train.steps, step + 1),
                *(scheduled_rate(config, step + 1), scheduled_rate(old, step + 1)),
            )

    def initial_state(self, train_step: TrainStep, seed: int) -> tuple[int, State]:
        step, tree = self._restore(
            Checkpoints(self.run.checkpoints), train_step.state_like._asdict()
        )
        log.info("Continuing from step %d of %s.", step, self.run.path)
        return step, State(**tree)

    def _restore(self, checkpoints: Checkpoints, like: Tree) -> tuple[int, Tree]:
        return self.step, checkpoints.restore(self.step, like)


class Resume(Branch):
    """The run's own newest step, or the newest that turns out to be undamaged."""

    keeps_folder = True

    def _restore(self, checkpoints: Checkpoints, like: Tree) -> tuple[int, Tree]:
        return checkpoints.newest(lambda step: checkpoints.restore(step, like))


def origin_of(config: Config, *, here: bool = True) -> Origin:
    """A run that is not to be `here` has its folder, and any that it branches from, elsewhere."""
    run = RunDir(locate(config.run_dir))
    if here and run.started and (steps := Checkpoints(run.checkpoints).steps()):
        return Resume(config, RunDir.open(run.path), steps[-1])
    if not (here and config.branch_from):
        return FromWeights(config.init_from) if config.init_from else Origin()
    folder, step = split_step(config.branch_from)
    parent = RunDir.open(folder)
    if step not in (steps := Checkpoints(parent.checkpoints).steps()):
        raise UserError(
            f"branch_from: {config.branch_from} is not a kept checkpoint. Write "
            f"{parent.checkpoints}/STEP with one of these steps: "
            f"{', '.join(map(str, steps)) or 'none yet'}."
        )
    return Branch(config, parent, step)
