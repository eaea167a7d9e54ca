"""From a checked config to a running loop. This is the one part of training that sees it all."""

import functools
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from jaxpt.config.run import Config
from jaxpt.convert.pretrained import Pretrained
from jaxpt.data.batches import Batches
from jaxpt.data.order import derive
from jaxpt.data.pipeline import StepBatch, train_batches
from jaxpt.devices import hosts
from jaxpt.devices.chips import Chip
from jaxpt.evaluate.evaluations import held_out_loss, samples
from jaxpt.infer.model import Model
from jaxpt.job.inputs import Inputs
from jaxpt.optim.schedule import learning_rate
from jaxpt.runs.checkpoints import Checkpoints, Saver
from jaxpt.runs.folder import MetricsFile, Past, RunDir
from jaxpt.system.console import log
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer
from jaxpt.training import trackers
from jaxpt.training.display import display
from jaxpt.training.journal import Every, Journal, Line
from jaxpt.training.loop import Observer, train
from jaxpt.training.preemption import Watch
from jaxpt.training.profiler import profiled
from jaxpt.training.step import Controls, Metrics, State, TrainStep

_PACKAGES = ("jaxpt", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclass(frozen=True)
class Job:
    """A run that has passed its checks."""

    config: Config
    tokenizer: Tokenizer
    batches: Batches
    step: TrainStep
    chip: Chip
    origin: Past | Pretrained | None

    @property
    def run(self) -> RunDir:
        return RunDir(locate(self.config.run_dir))

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.data.seq_len

    def learning_rate(self, step: int) -> float:
        config = self.config
        return learning_rate(step, config.optimizer.lr, config.schedule, config.train.steps)

    def advance(self, state: State, loaded: StepBatch) -> tuple[State, Metrics]:
        config, step = self.config, loaded.step
        controls = Controls(
            step=np.int32(step),
            seed=np.int32(config.seed),
            lr=np.float32(self.learning_rate(step)),
            spike_threshold=np.float32(config.spikes.threshold or np.inf),
            skip=np.bool_(step in config.train.skip_steps),
            new_mix=np.bool_(any(stage.start_step == step for stage in config.data.stages)),
        )
        return self.step(state, loaded.batch, controls, self.slots(loaded.most_segments))

    def slots(self, most_segments: int | None) -> int | None:
        return self.step.compute.kernel.slots_for(most_segments) if most_segments else None


def run_job(job: Job) -> Line:
    """Train to the last step. Returns the latest value of each metric."""
    config, last = job.config, job.config.train.steps
    done, state = _starting_state(job)
    with ExitStack() as stack:
        with hosts.together():
            readers, sync = (
                _open_run_folder(job, done, stack) if hosts.is_first() else ([], _no_file)
            )
        if done == last:
            return {key: value for line in job.run.metrics() for key, value in line.items()}
        watch = Watch(job.step.mesh, config.checkpoint.every_minutes)
        stack.enter_context(watch.catching_signals())
        _compile(job, done + 1)
        saver = Saver(Checkpoints(job.run.checkpoints), config.checkpoint)
        stack.enter_context(closing(saver))
        readers.append(stack.enter_context(display(done, last, job.tokens_per_step)))
        journal = _journal(job, readers, sync)
        train(
            state,
            _batches(job, done + 1),
            job.advance,
            journal=journal,
            observers=_observers(config, job.step, Inputs(job.tokenizer, job.batches)),
            saver=saver,
            saves=Every((config.checkpoint.every, config.checkpoint.keep_every), last),
            watch=watch,
        )
    return journal.latest


def _observers(config: Config, step: TrainStep, inputs: Inputs) -> list[Observer]:
    def observer(evaluation: Callable[..., Line], **settings: Any) -> Observer:
        def run(state: State) -> Line:
            model = Model(step.network, inputs.tokenizer, state.params, step.mesh, step.compute)
            return evaluation(model, **settings)

        return Observer(Every((config.eval.every,), config.train.steps), run)

    return [
        observer(
            held_out_loss,
            batches=inputs.batches,
            max_tokens=config.eval.max_tokens,
            batch_size=config.train.batch_size // step.passes,
            scored=step.scored,
        ),
        observer(samples, prompts=config.eval.prompts, tokens=config.eval.sample_tokens),
    ]


def _no_file() -> None:
    """What the hosts that write no metrics do to make them last."""


def _starting_state(job: Job) -> tuple[int, State]:
    origin, step = job.origin, job.step
    if not isinstance(origin, Past):
        weights = step.network.place(origin.weight, step.mesh) if origin else None
        return 0, step.start(job.config.seed, weights)
    checkpoints = Checkpoints(origin.run.checkpoints)
    restore = functools.partial(checkpoints.restore, like=step.state_like._asdict())
    done, tree = (
        (origin.step, restore(origin.step)) if origin.is_branch else checkpoints.newest(restore)
    )
    log.info("Continuing from step %d of %s.", done, origin.run.path)
    return done, State(**tree)


def _open_run_folder(
    job: Job, done: int, stack: ExitStack
) -> tuple[list[Callable[[Line], None]], Callable[[], None]]:
    """Bring the folder to step `done`. Returns who reads the metrics, and how to make them last."""
    config, run = job.config, job.run
    past = job.origin if isinstance(job.origin, Past) else None
    resuming = past is not None and not past.is_branch
    starts = run.record()["starts"] if resuming else []
    if done < config.train.steps:
        starts.append(_start_record(job, done))
    sources = {
        name: {"fingerprint": rows.store.fingerprint, "tokens": rows.store.tokens}
        for name, rows in job.batches.sources.items()
    }
    run.write(
        config.model_dump(mode="json"),
        {"tokenizer": job.tokenizer.fingerprint, "sources": sources, "starts": starts},
    )
    if not resuming:
        run.save_tokenizer(job.tokenizer)
    checkpoints = Checkpoints(run.checkpoints)
    checkpoints.folder.mkdir(exist_ok=True)
    checkpoints.set_aside_after(done)

    metrics = stack.enter_context(closing(MetricsFile(run, past.run if past else run, done)))
    chosen = {}
    if config.log.tensorboard:
        chosen["TensorBoard"] = trackers.tensorboard(run.path, done)
    if project := config.log.wandb:
        run_id = f"{derive(starts[0]['time'], run.path.name):x}"
        keys = config.model_dump(mode="json")
        chosen["Weights & Biases"] = trackers.weights_and_biases(run.path, project, run_id, keys)
    readers = [stack.enter_context(trackers.guarded(*each)) for each in chosen.items()]
    return [metrics.append, *readers], metrics.sync


def _start_record(job: Job, done: int) -> dict[str, Any]:
    return {
        "step": done,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {name: version(name) for name in _PACKAGES},
        "devices": {"chip": job.chip.name, "hosts": jax.process_count(), **job.step.mesh.shape},
    }


def _compile(job: Job, first: int) -> None:
    """Ahead of the first step, so that its time is not taken for training."""
    started = time.perf_counter()
    draws = job.batches.mixture.draws(first)
    job.step.compiled(job.slots(job.batches.most_segments(draws)))
    log.info("Compiled the step in %.1f s.", time.perf_counter() - started)


def _batches(job: Job, first: int) -> Iterable[StepBatch]:
    steps, ladder = range(first, job.config.train.steps + 1), job.step.compute.kernel.ladder
    batches = train_batches(job.batches, steps, job.step.mesh, count_segments=bool(ladder))
    if window := job.config.log.profile_steps:
        return profiled(batches, *window, str(job.run.path / "profile"))
    return batches


def _journal(job: Job, readers: list[Callable[[Line], None]], sync: Callable[[], None]) -> Journal:
    config, peak = job.config, job.chip.flops
    flops = job.step.network.flops_per_token(config.data.seq_len, job.step.scored)
    return Journal(
        steps=Every((config.log.every,), config.train.steps),
        last_step=config.train.steps,
        run_dir=config.run_dir,
        learning_rate=job.learning_rate,
        tokens_per_step=job.tokens_per_step,
        peak_tokens_per_second=peak * job.step.mesh.size / flops if peak else None,
        max_skipped_in_a_row=config.spikes.max_in_a_row,
        readers=readers,
        sync=sync,
    )
