"""Any MODEL that a user names, as a Pretrained."""

import functools

import jax
import numpy as np

from jaxpt.convert.huggingface import read_model
from jaxpt.convert.pretrained import Pretrained
from jaxpt.errors import UserError
from jaxpt.model.network import Network
from jaxpt.runs.checkpoints import Checkpoints
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.system.files import locate


def open_model(name: str, step: int | None = None) -> Pretrained:
    """A run folder, one of its `checkpoints/STEP`, a Hugging Face folder or a Hub name."""
    folder, named_step = split_step(name)
    if RunDir(locate(folder)).started:
        if None not in (step, named_step) and step != named_step:
            raise UserError(f"{name} is step {named_step}, but --step asks for {step}.")
        return _from_run(RunDir.open(folder), named_step if step is None else step)
    if step is not None:
        raise UserError(f"{name} is not a run folder, so it has no steps. Leave out --step.")
    return read_model(name)


def _from_run(run: RunDir, step: int | None) -> Pretrained:
    config, tokenizer = run.model_config(), run.load_tokenizer()
    network, checkpoints = Network(config, tokenizer.vocab_size), Checkpoints(run.checkpoints)

    def read(step: int, name: str) -> np.ndarray:
        like = jax.ShapeDtypeStruct(network.weights[name].shape, np.float32)
        stored = checkpoints.restore(step, {"params": {name: like}})["params"][name]
        return stored[: network.real_shape(name)[0]]

    def verify(step: int) -> None:
        for name in network.weights:
            read(step, name)

    if step is None:
        step, _ = checkpoints.newest(verify)
    name = f"{run.path} at step {step}"
    return Pretrained(name, config, tokenizer, functools.partial(read, step))
