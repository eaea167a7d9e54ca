"""Everything that a run will do, checked. `train` starts a plan, and `check` describes one."""

import functools
from dataclasses import dataclass, replace

import jax

from jaxpt.config.plugins import import_all
from jaxpt.config.run import Config
from jaxpt.config.timeline import Shape, Timeline
from jaxpt.config.yaml_file import flatten
from jaxpt.convert.export import export_obstacles
from jaxpt.corpus.listing import MissingSource
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.search import Fit, does_not_fit
from jaxpt.fit.stages import fit_batch_sizes
from jaxpt.job import budget, plugins, storage, wiring
from jaxpt.job.evaluation import Evaluation, open_evaluations
from jaxpt.job.inputs import Inputs, given_tokenizer, open_inputs
from jaxpt.job.origin import Origin, origin_of
from jaxpt.job.rehearsal import rehearse
from jaxpt.job.sanity_checks import warnings_about_data
from jaxpt.job.stored_step import StoredStep, last_step_before, timeline_of
from jaxpt.job.summary import Summary, summarise
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log
from jaxpt.system.watchdog import watchdog


@dataclass(frozen=True)
class Plan:
    config: Config
    machine: Machine
    run: RunDir
    folder_state: object
    """The run folder as the plan found it."""
    origin: Origin
    inherited_shapes: list[Shape]
    inputs: Inputs | None
    evaluations: list[Evaluation]
    fit: Fit
    """Of the next step."""
    fits: dict[int, Fit]
    """By batch size, for every stage."""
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

    Unless `strict`, a run is sized even if a source is missing or its folder is in use.
    """
    run, problems = storage.run_folder(config), list[UserError]()
    hosts.require_agreement(flatten(as_given := config.model_dump(mode="json")))
    import_all(config.plugins)  # Another config, of the same sweep, may have been loaded since.
    with hosts.together():
        if here and hosts.is_first():
            storage.check_folder(run, unused=strict)  # It may wait for an earlier job to end.
    with hosts.together():
        folder_state = here and storage.state_of(run)
        stored = last_step_before(config) if here else None
        shapes, timeline = timeline_of(config, stored)

    @functools.cache
    def data() -> Inputs | None:
        """It may take hours, so it comes after the config's checks unless the budget needs it."""
        try:
            is_wanted = with_data and (strict or not budget.is_declared_elsewhere(config))
            return _agreed_inputs(config, stored, timeline) if is_wanted else None
        except MissingSource as missing:
            if strict:
                raise
            problems.append(missing)
            return None

    if config.branch_from and not (here or config.train.steps):
        log.warning("the steps are counted as if the parent run had this batch size and context.")
    config = budget.with_steps(config, timeline, data)
    with hosts.together():
        origin = origin_of(config, stored)
        if here:
            storage.check_copies(run, range(origin.step + 1, config.train.steps + 1))
    if inputs := data():
        _check_inputs(config, origin, inputs)
    evaluations = open_evaluations(config, inputs) if inputs else []

    work = replace(
        wiring.workload(config, _vocab_size(config, origin, inputs)),
        missed_updates=origin.missed_updates,
    )
    watchdog.expect("Compiling the step")
    own = timeline.shapes[max(0, len(shapes) - 1) :]  # A parent's earlier shapes are over.
    sizes = [shape.batch_size for shape in own if shape.start_step <= config.train.steps]
    rehearsal = functools.partial(rehearse, config, evaluations, inputs) if inputs else None
    fits = fit_batch_sizes(work, machine, sizes, rehearsal)
    fit = fits[timeline.at(min(origin.step + 1, config.train.steps)).batch_size]
    if here and machine.chip.platform != "cpu":
        wiring.kernel_error(work.network, fit.layout.compute)
    plugins.try_out(config, origin.run, inputs.batches if inputs else None, fit.step)
    summary = summarise(config, work, machine, fit, inputs, timeline)
    summary["config"] = as_given  # Launchers hand it on, and the hosts may know better.
    chosen = ("fits", "mesh", "micro_batch_size", "remat")
    hosts.require_agreement({key: summary[key] for key in chosen})
    problems += [does_not_fit(work, machine, each) for each in fits.values() if not each.fits]
    if here and fit.fits:
        with hosts.together():
            if origin.step < config.train.steps:
                storage.check_room(config, summary["checkpoint_bytes"])
    parts = (origin, shapes, inputs, evaluations, fit, fits)
    return Plan(config, machine, run, folder_state, *parts, summary, problems)


def _vocab_size(config: Config, origin: Origin, inputs: Inputs | None) -> int:
    if tokenizer := inputs.tokenizer if inputs else given_tokenizer(config, origin.run):
        return tokenizer.vocab_size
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
            **{f"the data of source {n}": rows.store.fingerprint for n, rows in sources.items()},
        }
    )
    return inputs


def _check_inputs(config: Config, origin: Origin, inputs: Inputs) -> None:
    for format, obstacle in export_obstacles(config.whole_model, inputs.tokenizer).items():
        log.warning("this run cannot be exported as %s: %s", format, obstacle)
    origin.require_compatible(config, inputs)
    for warning in warnings_about_data(config, inputs.batches):
        log.warning("%s", warning)
