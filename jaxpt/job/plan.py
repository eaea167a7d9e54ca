"""The checks in order: for `jaxpt check`, and for a run that is about to start."""

from contextlib import ExitStack

import jax

from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.convert.export import export_obstacles
from jaxpt.convert.pretrained import Pretrained
from jaxpt.corpus.sources import MissingSource
from jaxpt.devices import hosts
from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.search import does_not_fit, find_fit
from jaxpt.job import storage
from jaxpt.job.inputs import Inputs, given_tokenizer, open_inputs
from jaxpt.job.origin import find_past, open_start
from jaxpt.job.start import Job
from jaxpt.job.summary import Summary, describe, summarise
from jaxpt.model.network import Network
from jaxpt.runs.folder import Past, RunDir
from jaxpt.system.console import log
from jaxpt.system.files import locate


def check(
    config: Config, machine: Machine, *, here: bool, with_data: bool = True
) -> tuple[Summary, list[UserError]]:
    """What the run would be, and what would stop it that does not stop it from being sized.

    The run folder is looked at only if the run is to be `here`.
    """
    past, inputs = None, None
    problems: list[UserError] = []
    if here:
        storage.check_folder(RunDir(locate(config.run_dir)))
        past = find_past(config)
    try:
        inputs = open_inputs(config, past) if with_data else None
    except MissingSource as missing:
        problems.append(missing)
    tokenizer = inputs.tokenizer if inputs else given_tokenizer(config, past)
    if inputs:
        _origin(config, past, inputs)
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
            past = find_past(config)
            inputs = open_inputs(config, past)
    with hosts.together():
        if not hosts.is_first():
            past = find_past(config)
            inputs = open_inputs(config, past)
    hosts.require_agreement(_facts(run, past, inputs))
    origin = _origin(config, past, inputs)

    network = Network(config.whole_model, inputs.tokenizer.vocab_size)
    fit = find_fit(config, network, machine)
    summary = summarise(config, network, machine, fit, inputs)
    log.info("%s", describe(summary))
    hosts.require_agreement({key: summary[key] for key in ("fits", "micro_batch_size", "remat")})
    if not (fit.fits and fit.step):
        raise does_not_fit(config, network, machine, fit)
    with hosts.together():
        if not past or past.step < config.train.steps:
            storage.check_room(config, summary["checkpoint_bytes"])
    return Job(config, inputs.tokenizer, inputs.batches, fit.step, machine.chip, origin), summary


def _facts(run: RunDir, past: Past | None, inputs: Inputs) -> dict[str, object]:
    sources = inputs.batches.sources
    return {
        "whether they see the first host's run_dir": run.path.exists(),
        "the newest checkpoint": past and past.step,
        "the tokenizer": inputs.tokenizer.fingerprint,
        "the version of JAX": jax.__version__,
        **{f"the data of source {name}": rows.store.fingerprint for name, rows in sources.items()},
    }


def _origin(config: Config, past: Past | None, inputs: Inputs) -> Past | Pretrained | None:
    """What the weights start from. It also says now what could not be done with them at the end."""
    for format, obstacle in export_obstacles(config.whole_model, inputs.tokenizer).items():
        log.warning("this run cannot be exported as %s: %s", format, obstacle)
    if config.init_from and not past:
        return open_start(config.init_from, config.whole_model, inputs.tokenizer)
    return past
