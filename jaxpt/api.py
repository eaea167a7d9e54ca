"""The public Python API. Each function imports what it needs, so `import jaxpt` is instant."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxpt.config.run import Config
    from jaxpt.infer.model import Model


def load_config(path_or_name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "Config":
    """A YAML file or a recipe, with `KEY=VALUE` overrides. Raises UserError with every mistake."""
    from jaxpt.config.load import load

    return load(path_or_name, overrides, _sections_of)


def train(config: "Config") -> dict[str, Any]:
    """Check, prepare and train to the last step, or continue the run that `run_dir` holds.

    Returns the last value of each metric, such as `loss` and `eval_bits_per_byte`.
    """
    from jaxpt.config.load import validated
    from jaxpt.devices import chips, cluster
    from jaxpt.devices.machine import Machine
    from jaxpt.job import storage
    from jaxpt.job.plan import plan
    from jaxpt.job.start import start
    from jaxpt.job.supervise import statuses_for_launchers, supervised

    config = validated(config)
    run = storage.run_folder(config)
    storage.keep_compiled_programs_in(run)
    chips.prepare_runtime()
    with statuses_for_launchers():
        cluster.join()
        machine = Machine.at_hand()
    with supervised(run, config.watchdog) as run_log:
        return start(plan(config, machine), run_log)


def load(model: str | os.PathLike[str], *, step: int | None = None) -> "Model":
    """A run folder, a Hugging Face folder or a Hub name, with `.generate()` and `.logits()`."""
    from jaxpt.devices import chips
    from jaxpt.infer.model import Model
    from jaxpt.infer.stored import find_model

    chips.prepare_runtime()
    found = find_model(str(model), step)
    return Model.of(found.open(), found.run_format)


def _sections_of(name: str) -> dict[str, Any]:
    from jaxpt.infer.stored import find_model

    found = find_model(name)
    return {"model": found.config.model_dump(), "tokenizer": {"path": found.tokenizer_path}}
