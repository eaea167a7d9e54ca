"""A run from its config to its last step, and a sweep of runs.

`train` is `start(plan(config))`, within the folder's lock, the log and the watchdog. `start` is
where the run is first written to its folder.
"""

import functools
import math
import shlex
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jax

from jaxpt.config.plugins import settled
from jaxpt.config.resume import typed
from jaxpt.config.run import Config
from jaxpt.config.training import GIVEN_OPTIMIZER, OptimizerConfig, WatchdogConfig
from jaxpt.data.pipeline import train_batches
from jaxpt.data.sequences import derive
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import Diverged, RunError, Stop, TransientError, UserError, under
from jaxpt.fit.layouts import make_room_for_programs
from jaxpt.job import wiring
from jaxpt.job.inputs import Inputs
from jaxpt.job.plan import Plan, check_folder, plan, run_folder
from jaxpt.job.plugins import IN_A_CALLBACK, Callback, as_observer
from jaxpt.job.summary import describe, out_of_memory
from jaxpt.job.sweep import Point
from jaxpt.runs.checkpoints import Checkpoints, Saver
from jaxpt.runs.folder import EVALUATION_KEYS, HeldFolder, RunDir, is_in_use, locked, shows_a_lock
from jaxpt.runs.metrics import (
    HeldOutLoss,
    Line,
    MetricsFile,
    RunLog,
    best_checkpoint,
    held_out_loss,
    held_out_losses,
    latest_values,
    own_evaluations,
    replace_line,
    starts_of,
    stopped_early_at,
)
from jaxpt.runs.status import status_of
from jaxpt.system.console import (
    gist,
    is_lost_host,
    is_out_of_memory,
    is_transient,
    log,
    optional,
    without_repeats,
    without_secrets,
)
from jaxpt.system.files import in_cloud_storage
from jaxpt.system.watchdog import is_restarted_on_failure, watchdog
from jaxpt.training import metrics
from jaxpt.training.loop import (
    Checkpointer,
    Observer,
    StepFunction,
    add_results,
    observe,
    train_loop,
)
from jaxpt.training.metrics import MetricsLogger, Sink, Trend, display, profiled
from jaxpt.training.step import State, TrainStep

_PACKAGES = ("jaxpt", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def train(config: Config, callbacks: Sequence[Callback] = ()) -> Line:
    """Train to the last step. Returns each metric's latest value, and `run_dir` if that moved."""
    make_room_for_programs()
    machine, run = _open_machine(config), run_folder(config)
    with _supervised(run, config.watchdog) as run_log, _claimed(run) as folder:
        run_log.run = folder.now
        latest = start(plan(config, machine), folder, run_log, callbacks)
        return latest if (now := folder.now()) == run else latest | {"run_dir": str(now.path)}


@settled()
def run_sweep(configs: Mapping[Point, Config]) -> list[dict[str, Any]]:
    """Check them all, then train all that have not diverged. The first host gets their statuses.

    They run one after another in this process, so that they share compiled programs.
    """
    with without_repeats():
        for point, config in configs.items():
            machine = _open_machine(config)
            with under(f"With {' '.join(point)}"), _statuses_for_launchers():
                if problems := plan(config, machine).problems:
                    raise problems[0]
    for number, (point, config) in enumerate(configs.items(), start=1):
        log.info("\nRun %d of %d: %s", number, len(configs), " ".join(point))
        run = run_folder(config)
        if hosts.broadcast(hosts.is_first() and run.started and "diverged" in run.record()):
            log.info("It has diverged. To try it again, delete %s.", config.run_dir)
            continue
        try:
            train(config)
        except Diverged as error:
            log.warning("%s", error)
    return [
        status_of(RunDir.open(config.run_dir)) | {"overrides": without_secrets(list(point))}
        for point, config in (configs.items() if hosts.is_first() else ())
    ]


def _open_machine(config: Config) -> Machine:
    """Join the cluster, if there is one, and open the devices."""
    _keep_compiled_programs_in(run_folder(config))
    with _statuses_for_launchers():
        hosts.join()
        return Machine.at_hand()


def _keep_compiled_programs_in(run: RunDir) -> None:
    """On a cluster, unless the user has chosen a place. Call it before anything is compiled.

    Only the first host writes JAX's cache. If the others could not read it, they alone would
    compile after a restart, and on GPUs wait for ever for the first to share its autotuning.
    """
    is_shared = is_restarted_on_failure() or in_cloud_storage(run.path)
    if is_shared and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(run.cache.absolute() / "compiled"))
        if in_cloud_storage(run.path):  # XLA's own caches need a local folder.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@contextmanager
def _claimed(run: RunDir) -> Iterator[HeldFolder]:
    """From before the text is tokenized, so that `status` sees the run and no other one starts."""
    with ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                check_folder(run)
                stack.enter_context(locked(run))  # It may wait for an earlier job to end.
        hosts.require_agreement({"whether they see the first host's run_dir": shows_a_lock(run)})
        yield stack.enter_context(closing(HeldFolder(run)))


def start(
    plan: Plan, folder: HeldFolder, run_log: RunLog, callbacks: Sequence[Callback] = ()
) -> Line:
    """Carry a plan out, in the folder that is held for it."""
    log.info("%s", describe(plan.summary))
    if plan.problems:
        raise plan.problems[0]
    with hosts.together():
        if folder.now() != plan.run:  # The plan may have read the folder that took its name.
            raise UserError(f"{plan.run.path} was moved as the run got ready. Start it again.")
    try:
        with ExitStack() as stack, _logged_at_once(run_log), _memory_explained(plan):
            return _train(plan, folder, run_log, callbacks, stack)
    except Diverged as diverged:
        run = folder.now()
        if hosts.is_first():
            with optional("Recording the divergence"):
                run.write_record(run.record() | {"diverged": True})
        diverged.args = (f"{diverged} {_way_back(plan, run, diverged.last_good_step)}",)
        raise


def _train(
    plan: Plan, folder: HeldFolder, run_log: RunLog, callbacks: Sequence[Callback], stack: ExitStack
) -> Line:
    config, last = plan.config, plan.config.train.steps
    inputs, step, evaluated = plan.inputs, plan.fit.step, plan.evaluation_fit.step
    assert inputs and step and evaluated, "only a plan with data, for these devices, can start"
    watchdog.expect("Loading the weights")
    if plan.origin.run:
        log.info("Loading the weights of step %d.", plan.origin.step)
    elif not config.init_from:
        log.info("Making the initial weights.")
    done, state = plan.origin.initial_state(step, folder.now())
    file, best, scores, is_over, sinks = None, None, [], False, []
    with hosts.together():
        if hosts.is_first():
            is_over = done == last or _has_stopped_early(plan, done)
            _write_folder(plan, run := folder.now(), inputs, done, is_over=is_over)
            history = run if plan.origin.keeps_folder else plan.origin.run or run
            file = stack.enter_context(closing(MetricsFile(folder.now, history, done)))
            sinks = [file.append, *map(stack.enter_context, _trackers(config, run, done))]
            evaluations = own_evaluations(run, run.metrics())
            best, scores = best_checkpoint(run, evaluations), held_out_losses(evaluations)
            if is_over and not file.unfinished:
                _prune_after_a_kill(plan, run, best)
    run_log.start(done, f"on {plan.summary['devices']} × {plan.machine.chip.name}")
    unfinished = file.unfinished if file else None
    unfinished, best, scores, is_over = hosts.broadcast((unfinished, best, scores, is_over))
    if is_over and not unfinished:
        if file:
            file.close()
        latest = _scores_as_configured(plan, folder, inputs, evaluated, state, done)
        return _compared_with_best(plan, latest | {"step": done}, best)

    saver = Saver(lambda: folder.now().checkpoints, config.checkpoint)
    steps = range(done + 1, last + 1)
    checkpointer = Checkpointer(saver, file, steps, step, best)
    stack.enter_context(checkpointer.running())
    train_step = _compiled_step(plan)
    tokens, causal = plan.summary["total_tokens"], config.model.causal
    sinks.append(stack.enter_context(display(done, last, tokens, causal=causal)))
    trend = Trend(scores, config.train.patience, last)
    logger = _logger(plan, inputs, step, done, [*sinks, trend.remark])
    observers = _evaluations(plan, inputs, evaluated, checkpointer.leave_if_signalled)
    observers.append(Observer(observers[0].steps, trend.observe))
    model_at = functools.partial(
        wiring.model_at, step=evaluated, inputs=inputs, between_launches=lambda _: None
    )
    observers += [as_observer(each, logger.steps, model_at) for each in callbacks]
    if done == 0 and config.eval.at_start:
        unfinished = {"step": 0}
    if unfinished:
        with checkpointer.observing(state, unfinished, logger.unlogged, save=False):
            observe(state, unfinished, logger, observers)

    packed = any(fit.layout.compute.kernel.capacities for fit in plan.fits.values())
    batches = train_batches(
        inputs.batches, steps, step.mesh, count_segments=packed, blank_on_error=not hosts.is_alone()
    )
    if not hosts.is_alone():
        batches = checkpointer.until_unreadable(batches)
    if window := config.log.profile_steps:
        batches = profiled(batches, *window, str(folder.now().path / "profile"))
    train_loop(state, batches, train_step, logger, observers, checkpointer)
    return _compared_with_best(plan, logger.latest, checkpointer.best)


def _has_stopped_early(plan: Plan, done: int) -> bool:
    if not plan.origin.keeps_folder:
        return False
    evaluations = own_evaluations(plan.run, plan.run.metrics())
    return stopped_early_at(evaluations, plan.config.train.patience) == done


def _prune_after_a_kill(plan: Plan, run: RunDir, best: HeldOutLoss | None) -> None:
    """A start that saved the last step may not have lived to prune. That step must be sound."""
    if any(start.status is None for start in starts_of(run)[-1:]):
        settings, loss = plan.config.checkpoint, latest_values(run.metrics()).get("loss")
        if loss is not None and loss <= metrics.BLOWN_UP * math.log(plan.summary["vocab_size"]):
            with optional("Pruning old checkpoints"):
                kept = best.step if best and settings.keep_best else None
                Checkpoints(run.checkpoints).prune(settings, kept)


def _write_folder(plan: Plan, run: RunDir, inputs: Inputs, done: int, *, is_over: bool) -> None:
    """Bring the folder to step `done`."""
    devices = {"chip": plan.machine.chip.name, "hosts": jax.process_count()}
    starts = run.record()["starts"] if plan.origin.keeps_folder else []
    if not is_over:
        starts.append(
            {
                "step": done,
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "versions": {name: version(name) for name in _PACKAGES},
                "devices": devices | plan.summary["mesh"],
            }
        )
    record = {**inputs.record(), **plan.origin.record(), "starts": starts}
    if plan.inherited_shapes:
        record["shapes"] = [shape._asdict() for shape in plan.inherited_shapes]
    # With no step left to take, the weights stay those of the plug-ins as they were.
    if used := run.record().get("plugins") if is_over else plan.plugins:
        record["plugins"] = used
    plan.origin.protect()
    run.write(plan.origin.recorded().model_dump(mode="json"), record)
    if not plan.origin.keeps_folder:
        run.save_tokenizer(inputs.tokenizer)
        run.save_spare_weights(plan.origin.spare_weights())
    elif inputs.tokenizer.chat_day and not run.load_tokenizer().chat_day:
        inputs.tokenizer.save(run.tokenizer)  # A later stage has brought conversations.
    run.checkpoints.mkdir(exist_ok=True)
    Checkpoints(run.checkpoints).set_aside_after(done)


def _trackers(config: Config, run: RunDir, done: int) -> Iterator[AbstractContextManager[Sink]]:
    if config.log.tensorboard:
        yield metrics.guarded("TensorBoard", metrics.tensorboard(run.path, done))
    if project := config.log.wandb:
        run_id = f"{derive(run.record()['starts'][0]['time'], run.path.name):x}"
        wandb = metrics.weights_and_biases(
            run.path, project, run_id, config.model_dump(mode="json")
        )
        yield metrics.guarded("Weights & Biases", wandb)


def _compiled_step(plan: Plan) -> StepFunction:
    """Every stage's, so that no compile is taken for training."""
    steps = [fit.step for fit in plan.fits.values() if fit.step]
    for step in steps:
        step.compile()
    return wiring.step_function(plan.config, steps, plan.origin.branch_point)


def _logger(
    plan: Plan, inputs: Inputs, step: TrainStep, done: int, sinks: list[Sink]
) -> MetricsLogger:
    timeline, origin = inputs.batches.timeline, plan.origin
    logger = wiring.metrics_logger(
        plan.config, timeline, step, plan.machine.chip, sinks, origin.branch_point
    )
    if origin.run and hosts.is_first():
        notes = Checkpoints(origin.run.checkpoints).notes(done)
        logger.unlogged = tuple(notes.get("unlogged_losses", (0, 0)))
    return logger


def _evaluations(
    plan: Plan, inputs: Inputs, step: TrainStep, between_launches: Callable[[Any], None]
) -> list[Observer]:
    """The first one says that it has begun, since it has to compile."""
    observers = wiring.observers(plan.config, plan.evaluations, step, inputs, between_launches)
    settings = plan.config.eval
    is_silent = not (settings.holdout or settings.sets or settings.tasks or settings.prompts)

    def announce(_: State, line: Line) -> Line:
        nonlocal is_silent
        if not is_silent:
            log.info("Evaluating step %d.", line["step"])
        is_silent = True
        return {}

    return [Observer(observers[0].steps, announce), *observers]


def _scores_as_configured(
    plan: Plan, folder: HeldFolder, inputs: Inputs, step: TrainStep, state: State, last: int
) -> Line:
    """A finished run's latest metrics. It is evaluated again if the config asks for other texts."""
    config = plan.config
    lines = list(folder.now().metrics()) if hosts.is_first() else []
    line, latest = hosts.broadcast((lines[-1] if lines else {}, latest_values(lines)))
    has = line.get("scored_on", {}).items()
    if line.get("step") != last or all(e.scored_on(last).items() <= has for e in plan.evaluations):
        return latest
    log.info("Step %d has not been scored on the texts that are now asked for.", last)
    line.pop("evaluation_failed", None)
    observers = _evaluations(plan, inputs, step, lambda _: watchdog.expect("An evaluation"))
    add_results(state, line, [each._replace(steps={last}) for each in observers])
    with hosts.together():
        if hosts.is_first():
            replace_line(folder.now(), line)
    with display(last, last, 0, causal=config.model.causal) as show:
        show({key: line[key] for key in line if key == "step" or key in EVALUATION_KEYS})
    return latest_values([latest, line])


def _compared_with_best(plan: Plan, latest: Line, best: HeldOutLoss | None) -> Line:
    """`latest`, with the best step. A model that had learned and ends at guessing has diverged."""
    final, guessing = held_out_loss(latest), math.log(plan.summary["vocab_size"])
    if not (final and best and final.basis == best.basis and plan.config.checkpoint.keep_best):
        return latest
    latest = latest | {"best_step": best.step, "best_loss": best.loss}
    if final.loss <= 1.01 * best.loss:
        return latest
    figures = f"a held-out loss of {best.loss:.4f} against {final.loss:.4f}"
    least = min(final.loss, latest.get("mean_loss") or 0)
    if best.loss < 0.9 * guessing and least > 0.98 * guessing:
        sign = f"it ends no better than guessing, though step {best.step} had {figures}"
        raise Diverged(sign, last_good_step=best.step + 1)
    log.warning(
        "step %d did better than the last, with %s. It is kept: give --step best to sample, eval "
        "and export.",
        best.step,
        figures,
    )
    return latest


def _way_back(plan: Plan, run: RunDir, last_good_step: int) -> str:
    """The command that takes a diverged run up again, with a lower rate."""
    config, kept = plan.config, Checkpoints(run.checkpoints).steps()
    good = [step for step in kept if step < last_good_step]
    # If no step since the resume was good, the oldest checkpoint is the best hope.
    good = good or [step for step in kept[:1] if step <= plan.origin.step]
    scores = filter(None, map(held_out_loss, run.metrics()))
    so_far = [score.loss for score in scores if good and score.step <= good[-1]]
    best = best_checkpoint(run)
    if best and so_far and best.step in good and so_far[-1] > 1.1 * best.loss:
        good = [best.step]  # It had begun to fail before that checkpoint.
    if config.optimizer.name == GIVEN_OPTIMIZER:
        start = f"branch from step {good[-1]}" if good else "start again"
        return f"Its checkpoints are kept. Lower the given optimizer's rate, and {start}."
    lr = float(f"{min(config.optimizer.lr / 10, OptimizerConfig().lr):.3g}")
    settings: dict[str, object] = {"run_dir": f"{run.path}-lower", "optimizer.lr": lr}
    if floor := config.schedule.min_lr:
        settings["schedule.min_lr"] = float(f"{floor * lr / config.optimizer.lr:.3g}")
    if good:
        settings["branch_from"] = str(run.checkpoints / str(good[-1]))
    aim = f"go on from step {good[-1]}" if good else "start again"
    command = f"jaxpt train {shlex.quote(str(run.path))} {typed(settings)}"
    spikes = " If the skipped steps were sound, resume with spikes.threshold=null."
    kept_note = f"Its checkpoints are kept.{spikes if config.spikes.threshold else ''}"
    if plan.summary["dtype"] == "float16":
        kept_note += " If the model overflows float16, resume with compute.dtype=float32."
    return f"{kept_note} To {aim} with a lower rate: {command}"


@contextmanager
def _memory_explained(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(out_of_memory(plan.summary)) from None
        raise


@contextmanager
def _supervised(run: RunDir, config: WatchdogConfig) -> Iterator[RunLog]:
    """What surrounds a run's whole life: its log, its watchdog, and the status it ends with."""
    run_log = RunLog(run, hosts.index())
    limits = (minutes and 60 * minutes for minutes in (config.step_minutes, config.other_minutes))
    with run_log.listening(), watchdog.watching(*limits):
        try:
            with _statuses_for_launchers():
                yield run_log
        except BaseException as error:
            _log_failure(error, run, run_log)
            raise
        if hosts.is_first():
            run_log.end(0, "Finished.")


@contextmanager
def _logged_at_once(run_log: RunLog) -> Iterator[None]:
    """Write one host's failure down before it cleans up, since JAX may abort it meanwhile."""
    try:
        with _statuses_for_launchers():
            yield
    except Stop as stop:
        if run_log.has_started and not (hosts.is_alone() or stop.on_every_host):
            run_log.end(stop.status, str(stop))
            run_log.finish()
        raise


@contextmanager
def _statuses_for_launchers() -> Iterator[None]:
    """Whatever a restart may mend becomes a TransientError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Stop) or IN_A_CALLBACK in getattr(error, "__notes__", ()):
            raise
        if is_lost_host(error) and jax.distributed.is_initialized():
            raise TransientError(f"Lost contact with another host: {gist(error)}") from None
        if is_transient(error):
            message = f"The run stopped: {gist(error)}. Run the same command again."
            raise TransientError(message) from None
        if isinstance(error, OSError):
            raise RunError(
                f"The run stopped: {error}. Its checkpoints are intact. "
                "Make room or fix the folder, then run the same command."
            ) from None
        if isinstance(error, jax.errors.JaxRuntimeError) or is_restarted_on_failure():
            raise TransientError(_with_traceback(error)) from None
        raise


def _with_traceback(error: BaseException) -> str:
    return f"Unexpected {error!r}\n{''.join(traceback.format_exception(error)).rstrip()}"


def _log_failure(error: BaseException, run: RunDir, run_log: RunLog) -> None:
    if getattr(error, "on_every_host", False) and not hosts.is_first():
        return
    if not run_log.has_started:
        if isinstance(error, UserError | KeyboardInterrupt):
            return
        with suppress(Stop, OSError):  # A start that fails so early is a start all the same.
            if run.started and not (hosts.is_first() and is_in_use(run)):
                run_log.start(run.newest_checkpoint() or 0)
    if isinstance(error, Stop):
        run_log.end(error.status, str(error))
    elif isinstance(error, KeyboardInterrupt):
        run_log.end(130, "Stopped by SIGINT.")
    else:
        run_log.end(1, _with_traceback(error))
