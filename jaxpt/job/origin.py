"""What a run starts from: random weights, `init_from`, `branch_from`, or its own last checkpoint.

`last_step_before` finds the checkpoint, and `origin_of` settles the config against it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxpt.config import plugins
from jaxpt.config.data import Shape, Timeline
from jaxpt.config.errors import refuse_ineffective
from jaxpt.config.resume import continuing, rewrites, with_room_to_learn
from jaxpt.config.run import Config
from jaxpt.convert.hf_weights import Pretrained
from jaxpt.convert.stored import find_model
from jaxpt.devices import hosts
from jaxpt.errors import UserError
from jaxpt.job import wiring
from jaxpt.job.inputs import Inputs
from jaxpt.job.plugins import with_whole_paths
from jaxpt.job.source_records import rewritten_history
from jaxpt.job.teacher import Teacher
from jaxpt.model.lora import TrainedRows
from jaxpt.model.transformer import Params
from jaxpt.runs.checkpoints import Checkpoints, Tree
from jaxpt.runs.folder import RunDir, Snapshot, run_named, split_step
from jaxpt.runs.weights import frozen_file, read_weight, write_frozen
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer, huggingface, load_tokenizer
from jaxpt.tokenizer.extension import resized
from jaxpt.training.optimizer import BranchPoint, branch_point, learning_rate
from jaxpt.training.step import TEACHER, State, TrainStep

Read = Callable[[str], np.ndarray]
"""Gives a weight by its name, unrounded. Every host must ask for the same ones."""


class StoredStep(NamedTuple):
    run: RunDir
    step: int
    is_own: bool

    def shapes(self, config: Config) -> list[Shape]:
        """What a branch must record, once it has changed the batch size or the context."""
        if self.is_own:
            return self.run.inherited_shapes()
        old = self.run.config()
        size, seq_len = config.train.batch_size, config.data.seq_len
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
        return StoredStep(Snapshot.open(run.path), steps[-1], is_own=True)
    if not config.branch_from:
        return None
    folder, step = split_step(config.branch_from)
    parent = Snapshot.open(folder)
    if step not in (steps := Checkpoints(parent.checkpoints).steps()):
        raise UserError(
            f"branch_from: {config.branch_from} is not a kept checkpoint. Write "
            f"{parent.checkpoints}/STEP with one of these steps: "
            f"{', '.join(map(str, steps)) or 'none yet'}."
        )
    return StoredStep(parent, step, is_own=False)


def origin_of(config: Config, stored: StoredStep | None) -> "Origin":
    """A config that cannot start from there is refused. Its budget must be in steps by now."""
    if not stored:
        return FromWeights(config) if config.init_from else Origin(config)
    return (Resume if stored.is_own else Branch)(config, stored.run, stored.step)


class Origin:
    """A fresh start, from random weights. The other origins say how they differ from it."""

    run: RunDir | None = None
    """The run whose tokenizer, position in the data and metrics carry over, up to `step`."""
    step: int = 0
    keeps_folder = False
    """Whether the run folder has its tokenizer and its earlier starts already."""
    branch_point: BranchPoint | None = None
    _has_new_head = False

    def __init__(self, config: Config):
        self.config = with_room_to_learn(config, config.train.steps)
        """As the run is to have it."""
        if not config.branch_from:  # Sized for elsewhere, a branch is left to its hosts to judge.
            refuse_ineffective(self.config)
        if config.lora and config.starts_from_scratch:
            log.warning("with no init_from, the weights that lora freezes are random ones.")

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        return Teacher.of(self.config, self.run)

    @functools.cached_property
    def trained_rows(self) -> TrainedRows | None:
        """Under LoRA. Ask only after `require_compatible`, if there are inputs."""
        recorded = self.run.record().get("trained_rows") if self.run else None
        return TrainedRows(**recorded) if recorded else None

    def new_tokens(self, vocab_size: int) -> tuple[int, ...]:
        return self.trained_rows.ids(vocab_size) if self.trained_rows else ()

    @functools.cached_property
    def missed_updates(self) -> dict[str, int]:
        """How many updates were made before each weight thawed. Every host must ask."""
        return {}

    def require_compatible(self, inputs: Inputs) -> None:
        """Refuse weights that do not suit the model. Every host must call this."""

    def recorded(self) -> Config:
        """The config as the run folder is to hold it."""
        return with_whole_paths(self.config)

    def spare_weights(self) -> dict[str, np.ndarray]:
        """Those that the run does not train, and keeps for its exports."""
        return self.run.spare_weights() if self.run else {}

    def record(self) -> dict[str, Any]:
        """For run.json: what decides a later start's config and rates, and the Hub's commits."""
        config = self.config
        record: dict[str, Any] = {"given": without_secrets(self.recorded().given)}
        if self.branch_point:
            record["branch_point"] = self.branch_point._asdict()
        if self.trained_rows:
            record["trained_rows"] = self.trained_rows._asdict()
        if teacher := self.teacher:
            record["teacher"] = teacher.record
        names = [config.init_from, config.tokenizer.path, teacher.name if teacher else None]
        commits = huggingface.commits_of(names)
        if commits := commits | (self.run.record().get("commits", {}) if self.run else {}):
            record["commits"] = commits
        parent = self._parent()
        if parent and (base := parent.base_model()):
            record["base_model"] = base
        if self._has_new_head or (parent and parent.record().get("new_head")):
            record["new_head"] = True
        return record

    def _parent(self) -> RunDir | None:
        """The run whose weights this start takes."""
        return self.run

    def protect(self) -> None:
        """Before the run folder is written to, put by whatever this start would cost it."""
        run = RunDir(locate(self.config.run_dir))
        if (reached := max((line["step"] for line in run.metrics()), default=0)) > self.step:
            log.warning(
                "%s had reached step %d, but has no checkpoint, so it starts again from step %d. "
                "Its metrics and config so far are kept in %s.",
                run.path,
                reached,
                self.step,
                run.copy_history(),
            )

    def initial_state(self, train_step: TrainStep, folder: RunDir) -> tuple[int, State]:
        """How many steps are done, and the state after them. `folder` gets the frozen weights."""
        frozen = self._frozen_weights(train_step, folder, self._at_random(train_step))
        return 0, train_step.start(self.config.seed, frozen)

    def _at_random(self, train_step: TrainStep) -> Read:
        network, mesh = train_step.network, train_step.mesh

        def read(name: str) -> np.ndarray:
            sharding = network.shardings(mesh)[name]
            make = jax.jit(lambda key: network.init(key)[name], out_shardings=sharding)
            return multihost_utils.process_allgather(make(jax.random.key(self.config.seed)), True)

        return read

    def _frozen_weights(self, train_step: TrainStep, folder: RunDir, read: Read) -> Params:
        """One at a time: into the folder as it is, and onto the devices in their precision."""
        frozen = {}
        for name, weight in train_step.frozen.items():
            if self.teacher and name.startswith(TEACHER):
                values = self.teacher.weight(name)
            else:
                values = read(name)
            with hosts.together():
                is_there = self.keeps_folder and frozen_file(folder, name).exists()
                if hosts.is_first() and not is_there:
                    write_frozen(folder, name, values)
            frozen[name] = weight.place(values, train_step.mesh)
        return frozen


class FromWeights(Origin):
    """`init_from`: another model's weights, with a new optimizer."""

    _tokenizer: Tokenizer | None = None

    @functools.cached_property
    def _model(self) -> Pretrained:
        return find_model(str(self.config.init_from)).open()

    def require_compatible(self, inputs: Inputs) -> None:
        self._tokenizer = inputs.tokenizer
        pin = functools.partial(huggingface.pin, str(self.config.init_from))
        hosts.first_then_others(pin, lambda commit: commit)
        model = self._model  # Opening a run needs the devices, so it cannot be done `together`.
        with hosts.together():
            model.verify()
            if untrained := model.untrained():
                self._require_trained(untrained, inputs.tokenizer.vocab_size)
                self._has_new_head = True

    def _require_trained(self, names: list[str], vocab_size: int) -> None:
        if wiring.workload(self.config, vocab_size).rule.frozen.keys() & names:
            raise UserError(
                f"init_from: {self.config.init_from} gets a new head, which would stay random, "
                "since this run freezes it. Add optimizer.groups={'head.*': {lr_scale: 1}}."
            )

    def spare_weights(self) -> dict[str, np.ndarray]:
        return self._model.spare()

    def _parent(self) -> RunDir | None:
        return run_named(str(self.config.init_from))

    @functools.cached_property
    def trained_rows(self) -> TrainedRows | None:
        if not self.config.lora:
            return None
        old = load_tokenizer(find_model(str(self.config.init_from)).tokenizer_path)
        new = self._tokenizer
        return TrainedRows(old.vocab_size, sorted(new.special_ids) if new and new.chat_day else [])

    def initial_state(self, train_step: TrainStep, folder: RunDir) -> tuple[int, State]:
        network, at_random = train_step.network, self._at_random(train_step)

        def grown(name: str) -> np.ndarray:
            if name not in network.model_weights:
                return at_random(name)
            values, by_token = self._model.weight(name), network.weights[name].axes.startswith("V")
            return resized(values, self._tokenizer) if by_token and self._tokenizer else values

        given = self._frozen_weights(train_step, folder, grown)
        for name, weight in network.model_weights.items():
            if name not in given:
                given[name] = weight.place(grown(name), train_step.mesh)
        return 0, train_step.start(self.config.seed, given)


def _lengths_up_to(run: RunDir, step: int) -> list[dict[str, Any]]:
    """The `steps` that its schedule was laid over, each with the step `until` which that held."""
    record, steps = run.record(), run.config().train.steps
    latest = {"until": step, "steps": steps, "branch_point": record.get("branch_point")}
    lengths: list[dict[str, Any]] = [*record.get("earlier_lengths", []), latest]
    earlier = [each for each in lengths if each["until"] < step]
    return [*earlier, lengths[len(earlier)] | {"until": step}]


class Branch(Origin):
    """`branch_from`: a step of another run, with its optimizer state."""

    run: RunDir

    def __init__(self, config: Config, run: RunDir, step: int):
        """A config that contradicts what `run` did up to `step` is refused."""
        self.run, self.step = run, step
        self._old = old = run.config()
        self._given_then = run.given()
        self._lengths = _lengths_up_to(run, step)
        config = continuing(old, self._given_then, config)
        if old.schedule.warmup_steps == "auto":  # Any other is the warm-up that it has had.
            first_length = self._lengths[0]["steps"] if self.keeps_folder else config.train.steps
            config = with_room_to_learn(config, first_length)
        self.config = config
        if changes := rewrites(old, config, step, branching=not self.keeps_folder):
            raise rewritten_history(run, step, changes)
        if config.train.steps < (step if self.keeps_folder else step + 1):
            raise UserError(
                f"train.steps: {config.train.steps} is not past step {step}, which "
                f"{run.path} has reached. Raise it, or branch from an earlier step."
            )
        if not self.keeps_folder:
            refuse_ineffective(config, old)
        self.branch_point = self._join_schedules(config)

    @functools.cached_property
    def _frozen(self) -> set[str]:
        """The weights that the parent did not train. If they thaw, their state starts afresh."""
        if self.keeps_folder or not (self._old.optimizer.groups or self._old.lora):
            return set()
        size = self.run.load_tokenizer().vocab_size
        return set(wiring.workload(self._old, size, self.new_tokens(size)).rule.frozen)

    @functools.cached_property
    def missed_updates(self) -> dict[str, int]:
        missed = self.run.record().get("missed_updates", {})
        if not self._frozen:
            return missed
        like = {"progress": {"updates": jax.ShapeDtypeStruct((), np.int32)}}
        progress = Checkpoints(self.run.checkpoints).restore(self.step, like)["progress"]
        return missed | dict.fromkeys(sorted(self._frozen), int(progress["updates"]))

    def record(self) -> dict[str, Any]:
        missed = self.missed_updates
        return super().record() | ({"missed_updates": missed} if missed else {})

    def require_compatible(self, inputs: Inputs) -> None:
        config, size = self.config, inputs.batches.timeline.at(self.step + 1).batch_size
        is_staged = any(
            each.start_step == self.step + 1 and each.batch_size for each in config.data.stages
        )
        if not (self.keeps_folder or is_staged) and size != config.train.batch_size:
            log.warning(
                "the branch keeps the batch size of %d that a stage gave its parent. For "
                "train.batch_size to count again, give it to a stage at step %d.",
                size,
                self.step + 1,
            )

    def _join_schedules(self, config: Config) -> BranchPoint | None:
        """A branch's rate goes on from its parent's, and rises only by a warm-up."""
        old, (steps, inherited) = self._old, self._length_then()
        ratio, shape = config.optimizer.lr / old.optimizer.lr, config.schedule
        is_as_before = old.schedule.model_copy(update={"min_lr": shape.min_lr}) == shape
        if inherited and is_as_before and steps == config.train.steps and ratio <= 1:
            return inherited._replace(rate=inherited.rate * ratio)
        return self._from_its_rate(config, raised=ratio > 1)

    def _length_then(self) -> tuple[int, BranchPoint | None]:
        """What the schedule was laid over at `step`. The run may have had other lengths since."""
        steps, point = self._lengths[-1]["steps"], self._lengths[-1]["branch_point"]
        return steps, point and BranchPoint(**point)

    def _from_its_rate(self, config: Config, *, raised: bool) -> BranchPoint | None:
        old, step = self._old, self.step
        logged = (line.get("lr") for line in self.run.metrics() if line["step"] == step)
        if (rate := next(logged, None)) is None:
            rate = learning_rate(step, old.optimizer.lr, old.schedule, *self._length_then())
        point = branch_point(
            step, rate, config.optimizer.lr, config.schedule, config.train.steps, raised=raised
        )
        if point and point.warmup_steps:
            log.info(
                "The learning rate warms up from %.3g over %d steps.", rate, point.warmup_steps
            )
        elif point and not self.keeps_folder:
            log.info(
                "The learning rate decays from %.3g, where step %d left it. For a branch that "
                "warms up again, set schedule.warmup_steps to a later step.",
                rate,
                step,
            )
        return point

    def initial_state(self, train_step: TrainStep, folder: RunDir) -> tuple[int, State]:
        checkpoints, like = Checkpoints(self.run.checkpoints), train_step.state_like
        if plugins.is_registered("optimizer", name := train_step.optimizer.config.name):
            saved = checkpoints.fields(self.step, "optimizer")
            if saved is not None and saved != like.optimizer.keys():  # That is no damage.
                was = ", ".join(sorted(saved)) or "nothing"
                now = ", ".join(sorted(like.optimizer)) or "nothing"
                fault = f"keeps {now}, but step {self.step} has {was}. Undo the change to it."
                raise plugins.mistake("optimizer", name, fault)

        def restore(step: int) -> Tree:
            has_loss_scale = "loss_scale" in (checkpoints.fields(step, "progress") or ())
            return checkpoints.restore(step, train_step.stored_like(self._frozen, has_loss_scale))

        step, tree = self._restore(checkpoints, restore)
        weights = train_step.network.weights

        def read(name: str) -> np.ndarray:
            return read_weight(self.run, step, name, weights[name])

        others = self._frozen_weights(train_step, folder, read)
        for thawed in sorted(self._frozen - others.keys()):
            others[thawed] = weights[thawed].place(read(thawed), train_step.mesh)
        log.info("Continuing from step %d of %s.", step, self.run.path)
        return step, train_step.resumed(tree, others)

    def _restore(
        self, checkpoints: Checkpoints, restore: Callable[[int], Tree]
    ) -> tuple[int, Tree]:
        return self.step, restore(self.step)


class Resume(Branch):
    """The run's own newest step, or the newest that turns out to be undamaged."""

    keeps_folder = True

    def _join_schedules(self, config: Config) -> BranchPoint | None:
        """The schedule is laid over a new length, and the rate rises to it only by a warm-up."""
        steps, point = self._length_then()
        if steps == config.train.steps:
            return point
        log.info(
            "train.steps was %d and is now %d. The schedule is laid over the new length.",
            steps,
            config.train.steps,
        )
        return self._from_its_rate(config, raised=config.train.steps > steps)

    def record(self) -> dict[str, Any]:
        record = super().record()
        record["given"]["model"] = self._given_then.get("model", {})  # No resume changes it.
        is_same = self._lengths[-1]["steps"] == self.config.train.steps
        if earlier := self._lengths[:-1] if is_same else self._lengths:
            record["earlier_lengths"] = earlier
        return record

    def recorded(self) -> Config:
        """A resume need not repeat how the run began."""
        config = super().recorded()
        origin = {key: getattr(self._old, key) for key in ("init_from", "branch_from")}
        return config.model_copy(update={k: v for k, v in origin.items() if not getattr(config, k)})

    def protect(self) -> None:
        old, steps = self._old, self.config.train.steps
        if self.step == old.train.steps < steps and old.schedule.decay != "constant":
            Checkpoints(self.run.checkpoints).keep(self.step)
            log.info("Step %d ended the decay, so its checkpoint is kept for good.", self.step)

    def _restore(
        self, checkpoints: Checkpoints, restore: Callable[[int], Tree]
    ) -> tuple[int, Tree]:
        return checkpoints.newest(restore)
