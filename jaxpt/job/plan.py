"""Everything that a run will do, checked. `train` starts a plan, and `check` describes one."""

import functools
import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import jax

from jaxpt.config.data import Shape, Timeline
from jaxpt.config.errors import cut_short
from jaxpt.config.plugins import import_all
from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.convert.export import why_unexportable
from jaxpt.corpus.listing import MissingSource
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import RunError, UserError
from jaxpt.evaluate.scoring import samples
from jaxpt.fit.search import Fit, does_not_fit, fit_batch_sizes
from jaxpt.job import plugins, wiring
from jaxpt.job.inputs import (
    Inputs,
    given_tokenizer,
    is_declared_elsewhere,
    open_inputs,
    warnings_about_data,
    with_steps,
)
from jaxpt.job.origin import Origin, StoredStep, last_step_before, origin_of, timeline_of
from jaxpt.job.summary import Summary, summarise
from jaxpt.job.wiring import Evaluation, model_at, open_evaluations
from jaxpt.model.network import Network
from jaxpt.runs.checkpoints import Checkpoints, checksums
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import is_out_of_memory, log, size
from jaxpt.system.files import in_cloud_storage, locate
from jaxpt.system.watchdog import watchdog
from jaxpt.training.step import State, TrainStep


@dataclass(frozen=True)
class Plan:
    config: Config
    machine: Machine
    run: RunDir
    origin: Origin
    inherited_shapes: list[Shape]
    inputs: Inputs | None
    evaluations: list[Evaluation]
    fit: Fit
    """Of the next step."""
    fits: dict[int, Fit]
    """By batch size, for every stage."""
    plugins: dict[str, dict[str, str]]
    """As run.json is to have them."""
    summary: Summary
    problems: list[UserError]
    """What would stop the run, but did not stop it from being sized."""

    @property
    def evaluation_fit(self) -> Fit:
        """The smallest batch's, so that a score does not depend on where the process started."""
        return self.fits[min(self.fits)]


def plan(
    config: Config,
    machine: Machine,
    *,
    here: bool = True,
    with_data: bool = True,
    strict: bool = True,
) -> Plan:
    """Writes nothing to the run folder, and looks at it only if the run is to be `here`.

    Unless `strict`, a run is sized even if a source is missing.
    """
    run, problems = run_folder(config), list[UserError]()
    as_loaded = config
    hosts.require_agreement(flatten(config.model_dump(mode="json")))
    import_all(config.plugins)  # Another config, of the same sweep, may have been loaded since.
    with hosts.together():
        if here and hosts.is_first():
            check_folder(run)
        stored = last_step_before(config) if here else None
        shapes, timeline = timeline_of(config, stored)

    @functools.cache
    def data() -> Inputs | None:
        """It may take hours, so it comes after the config's checks unless the budget needs it."""
        try:
            is_wanted = with_data and (strict or not is_declared_elsewhere(config))
            return _agreed_inputs(config, stored, timeline) if is_wanted else None
        except MissingSource as missing:
            if strict:
                raise
            problems.append(missing)
            return None

    if config.branch_from and not (here or config.train.steps):
        log.warning("the steps are counted as if the parent run had this batch size and context.")
    config = with_steps(config, timeline, data)
    with hosts.together():
        origin = origin_of(config, stored)
        config = origin.config
        if here:
            _check_copies(run, range(origin.step + 1, config.train.steps + 1))
    for warning in cut_short(config):
        log.warning("%s", warning)
    if config.lora:  # Building the adapters refuses a target that matches nothing.
        _ = Network(config.whole_model, 1, config.train.loss, config.lora).weights
    if teacher := origin.teacher:
        with hosts.together():
            teacher.require_suits(config)
    if inputs := data():
        _check_inputs(config, origin, inputs)
    evaluations = open_evaluations(config, inputs) if inputs else []

    vocab_size = _vocab_size(config, origin, inputs)
    work = wiring.workload(
        config, vocab_size, origin.new_tokens(vocab_size), teacher.config if teacher else None
    )
    work = replace(work, missed_updates=origin.missed_updates)
    watchdog.expect("Compiling the step")
    own = timeline.shapes[max(0, len(shapes) - 1) :]  # A parent's earlier shapes are over.
    sizes = [shape.batch_size for shape in own if shape.start_step <= config.train.steps]
    rehearsal = functools.partial(_rehearse, config, evaluations, inputs) if inputs else None
    fits = fit_batch_sizes(work, machine, sizes, rehearsal)
    fit = fits[timeline.at(min(origin.step + 1, config.train.steps)).batch_size]
    if here and machine.chip.platform != "cpu":
        wiring.kernel_error(work.network, fit.layout.compute)
        if work.teacher and fit.layout.teacher:
            wiring.kernel_error(work.teacher, fit.layout.teacher)
    used = plugins.in_use(config, work.network, origin.run)
    plugins.try_out(config, inputs.batches if inputs else None, fit.step)
    summary = summarise(config, work, machine, fit, inputs, timeline)
    # Launchers hand these on, and the hosts may know better: they see the run's folder.
    summary["config"], summary["given"] = as_loaded.model_dump(mode="json"), as_loaded.given
    chosen = ("fits", "mesh", "micro_batch_size", "remat", "unroll", "offload", "interleave")
    hosts.require_agreement({key: value for key, value in summary.items() if key in chosen})
    problems += [does_not_fit(work, machine, each) for each in fits.values() if not each.fits]
    if here and fit.fits and origin.step < config.train.steps:
        with hosts.together():
            once = 0 if origin.keeps_folder else summary["frozen_bytes"]
            _check_room(config, run, origin.step, summary["checkpoint_bytes"], once)
    return Plan(
        config,
        machine,
        run,
        origin,
        shapes,
        inputs,
        evaluations,
        fit,
        fits,
        used,
        summary,
        problems,
    )


def _vocab_size(config: Config, origin: Origin, inputs: Inputs | None) -> int:
    if tokenizer := inputs.tokenizer if inputs else given_tokenizer(config, origin.run):
        is_complete = inputs or origin.run
        return tokenizer.vocab_size + (0 if is_complete else config.tokenizer.extend or 0)
    return (config.tokenizer.vocab_size or 0) + len(config.tokenizer.add_tokens)


def _agreed_inputs(config: Config, stored: StoredStep | None, timeline: Timeline) -> Inputs:
    """The first host makes the tokenizer and the tokens, once."""
    run, step, _ = stored or (None, 0, False)
    inputs = hosts.first_then_others(
        lambda shared: open_inputs(config, run, step, timeline=timeline, shared=shared),
        Inputs.shared,
    )
    sources = inputs.batches.sources
    hosts.require_agreement(
        {
            "the newest checkpoint": step,
            "the tokenizer": inputs.tokenizer.fingerprint,
            "the version of JAX": jax.__version__,
            **{f"the data of source {n}": each.store.fingerprint for n, each in sources.items()},
        }
    )
    return inputs


def _check_inputs(config: Config, origin: Origin, inputs: Inputs) -> None:
    for format, reason in why_unexportable(config.whole_model, inputs.tokenizer).items():
        log.warning("this run cannot be exported as %s: %s", format, reason)
    origin.require_compatible(inputs)
    if origin.teacher:
        origin.teacher.verify()
    is_scored = config.eval.sets or any(each.held_out for each in inputs.batches.sources.values())
    if config.train.patience and not is_scored:
        raise UserError(
            "train.patience needs a held-out loss, and no source has unseen text to hold out. "
            "Give eval.sets, or set train.patience=null."
        )
    for warning in warnings_about_data(config, inputs.batches):
        log.warning("%s", warning)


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


def check_folder(run: RunDir) -> None:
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


def _check_copies(run: RunDir, steps: range) -> None:
    """A checkpoint that was copied under another number is never used, pruned or overwritten."""
    for number, step in Checkpoints(run.checkpoints).copies().items():
        problem = f"{run.checkpoints / str(number)} holds step {step}"
        if number in steps:
            raise UserError(
                f"{problem}, and is in the way of step {number}. Give it back its number, or a "
                f"name that is none, such as copy-of-{step}."
            )
        log.warning("%s, so it is left alone.", problem)


def _check_room(
    config: Config, run: RunDir, done: int, checkpoint_bytes: int, frozen_bytes: int
) -> None:
    """A run that would fill its disk is refused now, since it would lose steps then."""
    keep, steps = config.checkpoint, config.train.steps
    if not (nearest := _nearest_existing(run)):
        return
    milestones = steps // keep.keep_every - done // keep.keep_every if keep.keep_every else 0
    has_best = keep.keep_best and config.eval.every < steps
    # One more than are kept, because the oldest goes only once the newest is complete.
    there = [path for path in run.checkpoints.glob("[0-9]*") if not (path / "keep").exists()]
    rotating = max(0, keep.keep + 1 + has_best - len(there))
    saves = math.ceil(steps / keep.every) - done // keep.every + 2 * has_best + milestones
    if keep.every_minutes:  # As if a step took a minute.
        saves += int((steps - done) / max(1, keep.every_minutes))
    needed = min(rotating + milestones, saves) * checkpoint_bytes + frozen_bytes
    if (free := shutil.disk_usage(nearest).free) < needed:
        raise RunError(
            f"run_dir: the disk of {run.path} has {size(free)} free, and the checkpoints will need "
            f"{size(needed)}, at {size(checkpoint_bytes)} each. Make room, or keep fewer by "
            "checkpoint.keep, keep_every and keep_best."
        )


def _nearest_existing(run: RunDir) -> Path | None:
    if not isinstance(run.path, Path):
        return None
    folder = run.checkpoints.absolute()  # It may be a link to another disk.
    return next(path for path in (folder, *folder.parents) if path.exists())


class _Launched(Exception):
    """An evaluation's first launch has finished. Its others need no more memory."""


def _rehearse(
    config: Config, evaluations: Sequence[Evaluation], inputs: Inputs, step: TrainStep, state: State
) -> None:
    """To see that they fit beside the step: each prompt, each score and a save's checksums."""
    model = model_at(state, step, inputs, between_launches=_stop)
    for prompt in config.eval.prompts:
        try:
            with suppress(_Launched):
                samples(model, prompts=[prompt], tokens=config.eval.sample_tokens)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(  # No other layout of the step would leave it more room.
                "eval.prompts: a sample does not fit on the devices beside the run's state. "
                "Lower eval.sample_tokens, or set eval.prompts=[] and use jaxpt sample."
            ) from None
    batch_size, last = step.sequences_at_once, config.train.steps
    for evaluation in evaluations:
        if evaluation.scored_on(last):  # Samples are no score.
            with suppress(_Launched):
                evaluation.run(model, last, batch_size=batch_size)
    jax.block_until_ready(checksums(step.in_layer_order(state.stored())))


def _stop(result: Any) -> None:
    jax.block_until_ready(result)
    raise _Launched
