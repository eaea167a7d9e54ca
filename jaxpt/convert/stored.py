"""Any MODEL that a user names. Finding it takes no JAX; opening it does."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import psutil

from jaxpt.config.model import ModelConfig
from jaxpt.config.plugins import is_registered, warn_of_changes
from jaxpt.convert.hf_config import read_config
from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.runs.metrics import require_best_step
from jaxpt.system.console import log
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxpt.convert.hf_weights import Pretrained


class StoredModel(NamedTuple):
    config: ModelConfig
    tokenizer_path: str
    open: Callable[[], "Pretrained"]
    run: RunDir | None = None

    @property
    def predicts_first_token(self) -> bool:
        """Other trainers frame documents as new runs do."""
        return self.run.record()["predicts_first_token"] if self.run else True


def opening_token(tokenizer: Tokenizer, predicts_first_token: bool) -> int | None:
    """The token from which training predicted a document's first, if there was one."""
    return tokenizer.end if tokenizer.begin is None and predicts_first_token else tokenizer.begin


def find_model(
    name: str, step: int | Literal["best"] | None = None, average: int = 1
) -> StoredModel:
    """A run folder, one of its `checkpoints/STEP`, a Hugging Face folder or a Hub name."""
    folder, named_step = split_step(name)
    if RunDir(locate(folder)).started:
        run = RunDir.open(folder)
        number = require_best_step(run) if step == "best" else step
        if None not in (number, named_step) and number != named_step:
            raise UserError(f"{name} is step {named_step}, but --step asks for {number}.")
        number = named_step if number is None else number
        config = run.config().whole_model
        for kind, plugin in config.plugins:
            if not is_registered(kind, plugin):
                raise UserError(
                    f"{name}: its {kind}, {plugin}, is a plug-in, and opening a model runs no "
                    "code. Give its file with --plugin or in `plugins`, or import it first."
                )
        warn_of_changes(run.record().get("plugins", {}), config.plugins)
        return StoredModel(config, folder, lambda: _open_average(run, config, number, average), run)
    if step is not None or average > 1:
        flag = "--average" if step is None else "--step"
        raise UserError(f"{name} is not a run folder, so it has no steps. Leave out {flag}.")
    return StoredModel(read_config(name)[0], folder, lambda: _open_huggingface(name))


def open_model(
    name: str, step: int | Literal["best"] | None = None, average: int = 1
) -> "Pretrained":
    """For use elsewhere, where a text with no begin token is taken to follow an end token."""
    model = (found := find_model(name, step, average)).open()
    if opening_token(model.tokenizer, found.predicts_first_token) is None:
        log.warning(
            "%s has no begin token, and never learned how a document starts. "
            "An empty prompt, and lm-eval's perplexity, start from a token that is new to it.",
            name,
        )
    return model


def _open_huggingface(name: str) -> "Pretrained":
    from jaxpt.convert.hf_weights import read_model

    return read_model(name)


def _open_average(run: RunDir, config: ModelConfig, step: int | None, count: int) -> "Pretrained":
    from jaxpt.runs.checkpoints import Checkpoints

    if count == 1:
        return _open_run(run, config, step)
    steps = Checkpoints(run.checkpoints).steps()
    if step is not None:
        steps = [*(each for each in steps if each < step), step]
    steps = steps[-count:]
    if len(steps) < count:
        raise UserError(
            f"--average {count}: {run.path} has only the steps {', '.join(map(str, steps))}. "
            "Average fewer, or raise checkpoint.keep in the next run."
        )
    models = [_open_run(run, config, each) for each in steps]

    def mean(name: str) -> np.ndarray:
        arrays = (model.weight(name) for model in models)
        first = next(arrays)
        return (sum(arrays, first.astype(np.float64)) / count).astype(first.dtype)

    name = f"{run.path} averaged over steps {', '.join(map(str, steps))}"
    return replace(models[-1], name=name, weight=mean, averaged=tuple(steps))


def _open_run(run: RunDir, config: ModelConfig, step: int | None) -> "Pretrained":
    """Any LoRA adapters are merged in."""
    from jaxpt.convert.hf_weights import Pretrained
    from jaxpt.devices import hosts
    from jaxpt.model.lora import TrainedRows, merged
    from jaxpt.model.network import Network
    from jaxpt.runs.checkpoints import Checkpoints
    from jaxpt.runs.weights import read_weight

    tokenizer, record = run.load_tokenizer(), run.record()
    size = tokenizer.vocab_size
    network = adapted = Network(config, size)
    network.require_as_recorded(record.get("plugins", {}))
    if lora := run.config().lora:
        rows = TrainedRows(**record.get("trained_rows", {"first_new": size}))
        adapted = replace(network, lora=lora, new_tokens=rows.ids(size))

    def stored(step: int, name: str) -> np.ndarray:
        return read_weight(run, step, name, adapted.weights[name])[: adapted.real_shape(name)[0]]

    def read(step: int, name: str) -> np.ndarray:
        adapters = [stored(step, own) for own, w in adapted.weights.items() if w.adapts == name]
        values = stored(step, name)
        return merged(values, adapters, lora, adapted.new_tokens) if lora and adapters else values

    def verify(step: int) -> dict[str, np.ndarray]:
        """Read every weight. They are kept until asked for, if every host has room to spare."""
        keep = 4 * network.parameters < min(hosts.gather(psutil.virtual_memory().available)) / 4
        weights = ((name, read(step, name)) for name in network.weights)
        return {name: values for name, values in weights if keep}

    chosen, kept = Checkpoints(run.checkpoints).newest(verify) if step is None else (step, {})

    def weight(name: str) -> np.ndarray:
        return kept.pop(name) if name in kept else read(chosen, name)

    name = f"{run.path} at step {chosen}"
    return Pretrained(name, config, tokenizer, weight, chosen, spare=run.spare_weights, run=run)
