"""From a checked config to a running loop. This is the one part of training that sees it all."""

import functools
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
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
from jaxpt.runs.folder import Past, RunDir
from jaxpt.runs.metrics import Line, MetricsFile
from jaxpt.system.console import log
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer
from jaxpt.training import trackers
from jaxpt.training.checkpointer import Checkpointer
from jaxpt.training.display import display
from jaxpt.training.loop import Observer, StepFunction, observe, train
from jaxpt.training.metrics import Every, MetricsLogger, Sink
from jaxpt.training.profiler import profiled
from jaxpt.training.step import Controls, State, TrainStep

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


def run_job(job: Job) -> Line:
    """Train to the last step. Returns the latest value of each metric."""
    config, step, last = job.config, job.step, job.config.train.steps
    done, state = _starting_state(job)
    with ExitStack() as stack:
        with hosts.together():
            file, sinks = _open_run_folder(job, done, stack) if hosts.is_first() else (None, [])
        unfinished = hosts.gather(file and file.unfinished)[0]
        if done == last and not unfinished:
            return {key: value for line in job.run.metrics() for key, value in line.items()}
        saver = stack.enter_context(
            closing(Saver(Checkpoints(job.run.checkpoints), config.checkpoint))
        )
        checkpointer = Checkpointer(saver, file, last, step.mesh)
        stack.enter_context(checkpointer.catching_signals())
        _compile(job, done + 1)
        sinks.append(
            stack.enter_context(display(done, last, config.train.batch_size * config.data.seq_len))
        )
        logger = metrics_logger(config, step, job.chip, sinks)
        observers = _observers(config, step, Inputs(job.tokenizer, job.batches))
        if unfinished:
            with file.holding(unfinished) if file else nullcontext():
                observe(state, unfinished, logger, observers)
        batches = _batches(job, done + 1)
        train(state, batches, step_function(config, step), logger, observers, checkpointer)
    return logger.latest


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


def _open_run_folder(job: Job, done: int, stack: ExitStack) -> tuple[MetricsFile, list[Sink]]:
    """Bring the folder to step `done`. Returns its metrics file, and where else lines go."""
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
    sinks = [stack.enter_context(trackers.guarded(*each)) for each in chosen.items()]
    return metrics, [metrics.append, *sinks]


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
    job.step.compiled(_slots(job.step, job.batches.most_segments(draws)))
    log.info("Compiled the step in %.1f s.", time.perf_counter() - started)


def _batches(job: Job, first: int) -> Iterable[StepBatch]:
    steps, ladder = range(first, job.config.train.steps + 1), job.step.compute.kernel.ladder
    batches = train_batches(job.batches, steps, job.step.mesh, count_segments=bool(ladder))
    if window := job.config.log.profile_steps:
        return profiled(batches, *window, str(job.run.path / "profile"))
    return batches


def step_function(config: Config, step: TrainStep) -> StepFunction:
    """The compiled step, with the config's settings for each step's number."""

    def run(state: State, batch: StepBatch) -> tuple[State, dict[str, jax.Array]]:
        controls = Controls(
            step=np.int32(batch.step),
            seed=np.int32(config.seed),
            lr=np.float32(scheduled_rate(config, batch.step)),
            spike_threshold=np.float32(config.spikes.threshold or np.inf),
            skip=np.bool_(batch.step in config.train.skip_steps),
            new_mix=np.bool_(any(stage.start_step == batch.step for stage in config.data.stages)),
        )
        state, metrics = step(state, batch.batch, controls, _slots(step, batch.most_segments))
        return state, metrics._asdict()

    return run


def _slots(step: TrainStep, most_segments: int | None) -> int | None:
    return step.compute.kernel.slots_for(most_segments) if most_segments else None


def scheduled_rate(config: Config, step: int) -> float:
    return learning_rate(step, config.optimizer.lr, config.schedule, config.train.steps)


def metrics_logger(config: Config, step: TrainStep, chip: Chip, sinks: list[Sink]) -> MetricsLogger:
    flops = step.network.flops_per_token(config.data.seq_len, step.scored)
    return MetricsLogger(
        steps=Every((config.log.every,), config.train.steps),
        last_step=config.train.steps,
        run_dir=config.run_dir,
        learning_rate=functools.partial(scheduled_rate, config),
        tokens_per_step=config.train.batch_size * config.data.seq_len,
        peak_tokens_per_second=chip.flops * step.mesh.size / flops if chip.flops else None,
        max_skipped_in_a_row=config.spikes.max_in_a_row,
        sinks=sinks,
    )
