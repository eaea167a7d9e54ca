"""From a plan to a running loop. This is where the run folder is first written to."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from datetime import UTC, datetime
from importlib.metadata import version

import jax

from jaxpt.config.run import Config
from jaxpt.data.order import derive
from jaxpt.data.pipeline import train_batches
from jaxpt.devices import hosts
from jaxpt.errors import HostLost, RunError, UserError
from jaxpt.job import storage, wiring
from jaxpt.job.inputs import Inputs
from jaxpt.job.plan import Plan
from jaxpt.job.summary import describe, out_of_memory
from jaxpt.runs.checkpoints import Checkpoints, Saver
from jaxpt.runs.folder import RunDir
from jaxpt.runs.metrics import Line, MetricsFile
from jaxpt.system.console import log
from jaxpt.system.library_errors import is_lost_host, is_out_of_memory
from jaxpt.training import trackers
from jaxpt.training.checkpointer import Checkpointer
from jaxpt.training.display import display
from jaxpt.training.loop import observe, train
from jaxpt.training.metrics import Sink
from jaxpt.training.profiler import profiled
from jaxpt.training.step import TrainStep

_PACKAGES = ("jaxpt", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def start(plan: Plan) -> Line:
    """Train to the last step. Returns the latest value of each metric."""
    log.info("%s", describe(plan.summary))
    if plan.problems:
        raise plan.problems[0]
    assert plan.inputs and plan.fit.step, (
        "only a plan with data, for the devices at hand, can start"
    )
    try:
        with ExitStack() as stack:
            _claim_folder(plan, stack)
            return _train(plan, plan.inputs, plan.fit.step, stack)
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(out_of_memory(plan.summary)) from None
        if jax.process_count() > 1 and is_lost_host(error):
            raise HostLost(f"Lost contact with another host: {error}"[:300]) from None
        raise
    except OSError as error:
        raise RunError(
            f"The run in {plan.config.run_dir} stopped: {error}. Its checkpoints are intact. "
            "Make room or fix the folder, then run the same command."
        ) from None


def _claim_folder(plan: Plan, stack: ExitStack) -> None:
    with hosts.together():
        if hosts.is_first():
            stack.enter_context(plan.run.locked())
            if storage.state_of(plan.run) != plan.folder_state:
                raise UserError(
                    f"Another jaxpt process trained in {plan.run.path} while this one was getting "
                    "ready. Run the same command again, or change run_dir."
                )
    hosts.require_agreement({"whether they see the first host's run_dir": plan.run.path.exists()})


def _train(plan: Plan, inputs: Inputs, step: TrainStep, stack: ExitStack) -> Line:
    config, run, last = plan.config, plan.run, plan.config.train.steps
    done, state = plan.origin.initial_state(step, config.seed)
    file, sinks = None, []
    with hosts.together():
        if hosts.is_first():
            _write_folder(plan, inputs, done)
            file = stack.enter_context(closing(MetricsFile(run, plan.origin.run or run, done)))
            sinks = [file.append, *map(stack.enter_context, _trackers(config, run, done))]
    unfinished = hosts.gather(file and file.unfinished)[0]
    if done == last and not unfinished:
        return {key: value for line in run.metrics() for key, value in line.items()}

    saver = stack.enter_context(closing(Saver(Checkpoints(run.checkpoints), config.checkpoint)))
    checkpointer = Checkpointer(saver, file, last, step.mesh)
    stack.enter_context(checkpointer.catching_signals())
    wiring.compile_step(step, inputs.batches, done + 1)
    sinks.append(stack.enter_context(display(done, last, plan.summary["tokens_per_step"])))
    logger = wiring.metrics_logger(config, step, plan.machine.chip, sinks)
    observers = wiring.observers(config, step, inputs)
    if unfinished:
        with file.holding(unfinished) if file else nullcontext():
            observe(state, unfinished, logger, observers)

    steps, ladder = range(done + 1, last + 1), step.compute.kernel.ladder
    batches = train_batches(inputs.batches, steps, step.mesh, count_segments=bool(ladder))
    if window := config.log.profile_steps:
        batches = profiled(batches, *window, str(run.path / "profile"))
    train(state, batches, wiring.step_function(config, step), logger, observers, checkpointer)
    return logger.latest


def _write_folder(plan: Plan, inputs: Inputs, done: int) -> None:
    """Bring the folder to step `done`."""
    run, devices = plan.run, {"chip": plan.machine.chip.name, "hosts": jax.process_count()}
    starts = run.record()["starts"] if plan.origin.keeps_folder else []
    if done < plan.config.train.steps:
        starts.append(
            {
                "step": done,
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "versions": {name: version(name) for name in _PACKAGES},
                "devices": devices | plan.summary["mesh"],
            }
        )
    sources = {
        name: {"fingerprint": rows.store.fingerprint, "tokens": rows.store.tokens}
        for name, rows in inputs.batches.sources.items()
    }
    record = {
        "format_version": inputs.run_format,
        "tokenizer": inputs.tokenizer.fingerprint,
        "sources": sources,
        "starts": starts,
    }
    run.write(plan.config.model_dump(mode="json"), record)
    if not plan.origin.keeps_folder:
        run.save_tokenizer(inputs.tokenizer)
    run.checkpoints.mkdir(exist_ok=True)
    Checkpoints(run.checkpoints).set_aside_after(done)


def _trackers(config: Config, run: RunDir, done: int) -> Iterator[AbstractContextManager[Sink]]:
    if config.log.tensorboard:
        yield trackers.guarded("TensorBoard", trackers.tensorboard(run.path, done))
    if project := config.log.wandb:
        run_id = f"{derive(run.record()['starts'][0]['time'], run.path.name):x}"
        wandb = trackers.weights_and_biases(
            run.path, project, run_id, config.model_dump(mode="json")
        )
        yield trackers.guarded("Weights & Biases", wandb)
