"""From a checked config to a running loop. This is the one part of training that sees it all."""

from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jax

from jaxpt.config.run import Config
from jaxpt.data.batches import Batches
from jaxpt.data.order import derive
from jaxpt.data.pipeline import StepBatch, train_batches
from jaxpt.devices import hosts
from jaxpt.devices.chips import Chip
from jaxpt.job import wiring
from jaxpt.job.inputs import Inputs
from jaxpt.job.origin import Origin
from jaxpt.runs.checkpoints import Checkpoints, Saver
from jaxpt.runs.folder import RunDir
from jaxpt.runs.metrics import Line, MetricsFile
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer
from jaxpt.training import trackers
from jaxpt.training.checkpointer import Checkpointer
from jaxpt.training.display import display
from jaxpt.training.loop import observe, train
from jaxpt.training.metrics import Sink
from jaxpt.training.profiler import profiled
from jaxpt.training.step import TrainStep

_PACKAGES = ("jaxpt", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclass(frozen=True)
class Job:
    """A run that has passed its checks."""

    config: Config
    tokenizer: Tokenizer
    batches: Batches
    step: TrainStep
    chip: Chip
    origin: Origin

    @property
    def run(self) -> RunDir:
        return RunDir(locate(self.config.run_dir))


def run_job(job: Job) -> Line:
    """Train to the last step. Returns the latest value of each metric."""
    config, step, last = job.config, job.step, job.config.train.steps
    done, state = job.origin.initial_state(step, config.seed)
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
        wiring.compile_step(step, job.batches, done + 1)
        sinks.append(
            stack.enter_context(display(done, last, config.train.batch_size * config.data.seq_len))
        )
        logger = wiring.metrics_logger(config, step, job.chip, sinks)
        observers = wiring.observers(config, step, Inputs(job.tokenizer, job.batches))
        if unfinished:
            with file.holding(unfinished) if file else nullcontext():
                observe(state, unfinished, logger, observers)
        batches = _batches(job, done + 1)
        train(state, batches, wiring.step_function(config, step), logger, observers, checkpointer)
    return logger.latest


def _open_run_folder(job: Job, done: int, stack: ExitStack) -> tuple[MetricsFile, list[Sink]]:
    """Bring the folder to step `done`. Returns its metrics file, and where else lines go."""
    config, run = job.config, job.run
    starts = run.record()["starts"] if job.origin.keeps_folder else []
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
    if not job.origin.keeps_folder:
        run.save_tokenizer(job.tokenizer)
    checkpoints = Checkpoints(run.checkpoints)
    checkpoints.folder.mkdir(exist_ok=True)
    checkpoints.set_aside_after(done)

    metrics = stack.enter_context(closing(MetricsFile(run, job.origin.run or run, done)))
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


def _batches(job: Job, first: int) -> Iterable[StepBatch]:
    steps, ladder = range(first, job.config.train.steps + 1), job.step.compute.kernel.ladder
    batches = train_batches(job.batches, steps, job.step.mesh, count_segments=bool(ladder))
    if window := job.config.log.profile_steps:
        return profiled(batches, *window, str(job.run.path / "profile"))
    return batches
