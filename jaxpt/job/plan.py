"""Everything that a run will do, checked. `train` starts a plan, and `check` describes one."""

from dataclasses import dataclass

import jax

from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.convert.export import export_obstacles
from jaxpt.corpus.sources import MissingSource
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.search import Fit, does_not_fit, find_fit
from jaxpt.job import storage, wiring
from jaxpt.job.doubts import doubts_about_data
from jaxpt.job.evaluation import Evaluation, open_evaluations
from jaxpt.job.inputs import Inputs, given_tokenizer, open_inputs
from jaxpt.job.origin import Origin, origin_of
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
    inputs: Inputs | None
    evaluations: list[Evaluation]
    fit: Fit
    summary: Summary
    problems: list[UserError]
    """What would stop the run, but did not stop it from being sized."""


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
    run, inputs = storage.run_folder(config), None
    problems: list[UserError] = []
    hosts.require_agreement(flatten(config.model_dump(mode="json")))
    with hosts.together():
        if here and hosts.is_first():
            storage.check_folder(run, unused=strict)
        folder_state = here and storage.state_of(run)
        origin = origin_of(config, here=here)
        if here:
            storage.check_copies(run, range(origin.step + 1, config.train.steps + 1))
    try:
        inputs = _agreed_inputs(config, origin) if with_data else None
    except MissingSource as missing:
        if strict:
            raise
        problems.append(missing)

    evaluations = open_evaluations(config, inputs) if inputs else []
    tokenizer = inputs.tokenizer if inputs else given_tokenizer(config, origin.run)
    vocab_size = tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size
    work = wiring.workload(config, vocab_size or 0)
    watchdog.expect("Compiling the step")
    fit = find_fit(work, machine)
    if here and machine.chip.platform != "cpu":
        error = wiring.kernel_error(work.network, fit.layout.compute)
        log.info("The attention kernel passed its self-test, with an error of %.1e.", error)
    summary = summarise(config, work, machine, fit, inputs)
    hosts.require_agreement({key: summary[key] for key in ("fits", "micro_batch_size", "remat")})
    if not fit.fits:
        problems.append(does_not_fit(work, machine, fit))
    elif here:
        with hosts.together():
            if origin.step < config.train.steps:
                storage.check_room(config, summary["checkpoint_bytes"])
    return Plan(
        config, machine, run, folder_state, origin, inputs, evaluations, fit, summary, problems
    )


def _agreed_inputs(config: Config, origin: Origin) -> Inputs:
    shared = None
    with hosts.together():  # The first host makes the tokenizer and the tokens, once.
        if hosts.is_first():
            inputs = open_inputs(config, origin.run, origin.step)
            shared = inputs.shared()
    shared = hosts.broadcast(shared)
    with hosts.together():
        if not hosts.is_first():
            inputs = open_inputs(config, origin.run, origin.step, shared=shared)
    sources = inputs.batches.sources
    hosts.require_agreement(
        {
            "the newest checkpoint": origin.step,
            "the tokenizer": inputs.tokenizer.fingerprint,
            "the version of JAX": jax.__version__,
            **{f"the data of source {n}": rows.store.fingerprint for n, rows in sources.items()},
        }
    )
    for format, obstacle in export_obstacles(config.whole_model, inputs.tokenizer).items():
        log.warning("this run cannot be exported as %s: %s", format, obstacle)
    origin.require_compatible(config, inputs)
    for doubt in doubts_about_data(config, inputs.batches):
        log.warning("%s", doubt)
    return inputs
