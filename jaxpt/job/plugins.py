"""The plug-ins that a run uses: tried before step 1, and recorded."""

import copy
from collections.abc import Callable, Container
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orjson
from jax import Array

from jaxpt.config import plugins
from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.data.pipeline import Batches
from jaxpt.errors import UserError
from jaxpt.infer.model import Model
from jaxpt.model.layers import shape_preserving
from jaxpt.runs.folder import OWN_KEYS, RunDir
from jaxpt.runs.metrics import Line
from jaxpt.training.loop import Observer
from jaxpt.training.step import State, TrainStep

# MERGED job.plugins

_TRIAL_LENGTH = 512


def in_use(config: Config) -> dict[str, dict[str, str]]:
    """As run.json has them, by `KIND NAME`."""
    values = flatten(config.model_dump())
    return {
        f"{kind} {name}": plugins.fingerprint(kind, name)
        for kind, key in plugins.KEYS.items()
        for name in (values[key] if isinstance(values[key], tuple) else [values[key]])
        if plugins.is_registered(kind, name)
    }


def try_out(
    config: Config, earlier: RunDir | None, batches: Batches | None, step: TrainStep | None
) -> None:
    if not (used := in_use(config)):
        return
    recorded = earlier.record().get("plugins", {}) if earlier else {}
    plugins.warn_of_changes({title: then for title, then in recorded.items() if title in used})
    if batches:
        batches.rows([(name, 0) for name in batches.sources])
    if step:
        step.traced(max(step.compute.kernel.capacities, default=None))
    for kind, name in config.model.plugins.items() if config.model.causal else ():
        try:
            leak = _leak(kind, name, config, min(config.data.seq_len, _TRIAL_LENGTH))
        except UserError:  # It may work only at the run's own length.
            leak = _leak(kind, name, config, config.data.seq_len)
        if leak:
            raise plugins.mistake(kind, name, leak)


def _leak(kind: str, name: str, config: Config, length: int) -> str | None:
    """Change some of two sequences' inputs, and see whether outputs move that must not."""
    model, plugin = config.model, shape_preserving(kind, name)
    shapes: list[tuple[int, ...]]
    if kind == "attention":
        heads = (model.heads, model.kv_heads, model.kv_heads)
        shapes = [(2, length, count, model.head_size) for count in heads]
    else:
        shapes = [(2, length, model.mlp_width)]
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]

    @jax.jit
    def outputs(inputs: list[Array], starts_T: Array) -> Array:
        attend = [_simple_attention(starts_T)] if kind == "attention" else []
        return jnp.nan_to_num(plugin(*inputs, *attend))

    def moves_others(changed_BT: np.ndarray, starts_T: np.ndarray) -> bool:
        changed = [x.copy() for x in inputs]
        for x in changed:
            x[changed_BT] = 3 + 2 * rng.standard_normal(x[changed_BT].shape)
        before, after = (np.asarray(outputs(x, starts_T))[~changed_BT] for x in (inputs, changed))
        return bool(abs(after - before).max(initial=0) > 1e-4 * abs(before).max(initial=0))

    positions_T = np.arange(length)
    cuts = sorted({1, length // 2 | 1, length // 2, length - 1})
    for cut in cuts:
        if moves_others(np.tile(positions_T >= cut, (2, 1)), np.zeros_like(positions_T)):
            return (
                "lets a token see later ones, so a causal model would copy its targets. Mix "
                "positions only through `attend`, or from earlier to later ones."
            )
    for cut in cuts if config.data.mask_documents else ():
        others_BT = np.stack([positions_T < cut, np.ones(length, bool)])
        if moves_others(others_BT, np.where(positions_T < cut, 0, cut)):
            return (
                "lets a token see other documents, which data.mask_documents keeps apart. Mix "
                "positions only through `attend`, or set data.mask_documents=false."
            )
    return None


def _simple_attention(starts_T: Array) -> Callable[[Array, Array, Array], Array]:
    """Stands in for the kernel: a softmax over each token itself and its document's first token."""

    def attend(q_BTHK: Array, k_BTGK: Array, v_BTGK: Array) -> Array:
        group = q_BTHK.shape[2] // k_BTGK.shape[2]
        k_BTHK, v_BTHK = (jnp.repeat(x, group, axis=2) for x in (k_BTGK, v_BTGK))
        lead_BTH1 = (q_BTHK * (k_BTHK[:, starts_T] - k_BTHK)).mean(-1, keepdims=True)
        share_BTH1 = jax.nn.sigmoid(lead_BTH1)
        return share_BTH1 * v_BTHK[:, starts_T] + (1 - share_BTH1) * v_BTHK

    return attend


def with_whole_paths(config: Config) -> Config:
    """So that the run's own config finds its plug-ins from any folder."""
    names = [
        str(Path(name).expanduser().absolute()) if plugins.is_file(name) else name
        for name in config.plugins
    ]
    return config.model_copy(update={"plugins": tuple(names)})


# MERGED job.callbacks
# Users' functions that are called at each logged step.

IN_A_CALLBACK = "It was raised in a callback of jaxpt.train."

Callback = Callable[[int, Line, Model], Line | None]


def as_observer(
    callback: Callback, steps: Container[int], model_at: Callable[[State], Model]
) -> Observer:
    def run(state: State, line: Line) -> Line:
        if line["step"] == 0:  # The evaluation at the start, before any step is logged.
            return {}
        try:
            result = callback(line["step"], copy.deepcopy(line), model_at(state))
        except Exception as error:
            error.add_note(IN_A_CALLBACK)
            raise
        if not isinstance(result, dict):
            return {}
        name = getattr(callback, "__name__", callback)
        logged = {}
        for key, value in result.items():
            if (key := str(key)) in line and _is_same(value, line[key]):
                continue  # It may return the metrics that it was given.
            if key in line or key in OWN_KEYS:
                raise UserError(f"The callback {name} returns {key}, as jaxpt does. Rename it.")
            try:
                orjson.dumps(plain := _plain(value))
            except TypeError as error:
                raise UserError(
                    f"The callback {name} returns {key}, which JSON cannot hold: {error}. "
                    "Give numbers, strings, arrays, lists or dicts."
                ) from None
            logged[key] = plain
        return logged

    return Observer(steps, run, may_fail=False)


def _is_same(value: object, logged: object) -> bool:
    """Two NaNs count as the same."""
    return (plain := _plain(value)) == logged or repr(plain) == repr(logged)


def _plain(value: object) -> object:
    """Arrays as the numbers and lists that JSON has. All else stays as it is."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner) for inner in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
