"""The checks in order: for `jaxpt check`, and for a run that is about to start."""

from contextlib import ExitStack

import jax

from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.convert.export import export_obstacles
from jaxpt.corpus.sources import MissingSource
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.search import does_not_fit, find_fit
from jaxpt.job import storage
from jaxpt.job.inputs import Inputs, given_tokenizer, open_inputs
from jaxpt.job.origin import FromWeights, Origin, origin_of
from jaxpt.job.start import Job
from jaxpt.job.summary import Summary, describe, summarise
from jaxpt.model.network import Network
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log
from jaxpt.system.files import locate


def check(
    config: Config, machine: Machine, *, here: bool, with_data: bool = True
) -> tuple[Summary, list[UserError]]:
    """What the run would be, and what would stop it that does not stop it from being sized.

    The run folder is looked at only if the run is to be `here`.
    """
    origin, inputs = Origin(), None
    problems: list[UserError] = []
    if here:
        storage.check_folder(RunDir(locate(config.run_dir)))
        origin = origin_of(config)
    elif config.init_from:
        origin = FromWeights(config.init_from)
    try:
        inputs = open_inputs(config, origin.run, origin.step) if with_data else None
    except MissingSource as missing:
        problems.append(missing)
    tokenizer = inputs.tokenizer if inputs else given_tokenizer(config, origin.run)
    if inputs:
        _check_weights(config, origin, inputs)
    vocab_size = tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size
    network = Network(config.whole_model, vocab_size or 0)
    fit = find_fit(config, network, machine)
    if not fit.fits:
        problems.append(does_not_fit(config, network, machine, fit))
    summary = summarise(config, network, machine, fit, inputs)
    if here and fit.fits:
        storage.check_room(config, summary["checkpoint_bytes"])
    return summary, problems


def make_job(config: Config, stack: ExitStack) -> tuple[Job, Summary]:
    """Check the run on the devices at hand, and hold its folder until `stack` closes."""
    machine, run = Machine.at_hand(), RunDir(locate(config.run_dir))
    hosts.require_agreement(flatten(config.model_dump(mode="json")))
    with hosts.together():  # The first host makes the tokenizer and the tokens, once.
        if hosts.is_first():
            storage.check_folder(run)
            stack.enter_context(run.locked())
            origin = origin_of(config)
            inputs = open_inputs(config, origin.run, origin.step)
    with hosts.together():
        if not hosts.is_first():
            origin = origin_of(config)
            inputs = open_inputs(config, origin.run, origin.step)
    hosts.require_agreement(_facts(run, origin, inputs))
    _check_weights(config, origin, inputs)

    network = Network(config.whole_model, inputs.tokenizer.vocab_size)
    fit = find_fit(config, network, machine)
    summary = summarise(config, network, machine, fit, inputs)
    log.info("%s", describe(summary))
    hosts.require_agreement({key: summary[key] for key in ("fits", "micro_batch_size", "remat")})
    if not (fit.fits and fit.step):
        raise does_not_fit(config, network, machine, fit)
    with hosts.together():
        if origin.step < config.train.steps:
            storage.check_room(config, summary["checkpoint_bytes"])
    return Job(config, inputs.tokenizer, inputs.batches, fit.step, machine.chip, origin), summary


def _facts(run: RunDir, origin: Origin, inputs: Inputs) -> dict[str, object]:
    sources = inputs.batches.sources
    return {
        "whether they see the first host's run_dir": run.path.exists(),
        "the newest checkpoint": origin.step,
        "the tokenizer": inputs.tokenizer.fingerprint,
        "the version of JAX": jax.__version__,
        **{f"the data of source {name}": rows.store.fingerprint for name, rows in sources.items()},
    }


def _check_weights(config: Config, origin: Origin, inputs: Inputs) -> None:
    for format, obstacle in export_obstacles(config.whole_model, inputs.tokenizer).items():
        log.warning("this run cannot be exported as %s: %s", format, obstacle)
    origin.require_compatible(config, inputs.tokenizer)
