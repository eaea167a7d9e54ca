"""Users' code in a run: plug-ins, which are tried before step 1 and recorded, and callbacks."""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orjson
from flax import nnx
from jax import Array

from jaxpt.config import plugins
from jaxpt.config.model import ModelConfig
from jaxpt.config.run import Config
from jaxpt.config.training import GIVEN_OPTIMIZER, OptimizerConfig, ScheduleConfig
from jaxpt.data.pipeline import Batches
from jaxpt.errors import UserError
from jaxpt.infer import Model
from jaxpt.model.layers import shape_preserving
from jaxpt.model.network import Network, run_alone, with_pull_back
from jaxpt.model.transformer import make_part, params_of
from jaxpt.runs.folder import OWN_KEYS, RunDir
from jaxpt.runs.metrics import Line
from jaxpt.system.console import log
from jaxpt.training.loop import Observer
from jaxpt.training.step import State, TrainStep

_TRIAL_LENGTH = 512
_SHORT_TEXT = 32

Trial = Callable[[list[Array], Array], Array]
"""A plug-in's output for some inputs, each [B, T, ...], and their segments."""


def in_use(config: Config, network: Network, earlier: RunDir | None) -> dict[str, dict[str, str]]:
    """As run.json has them, by `KIND NAME`. They are compared with those that `earlier` used."""
    named = _named_in(config)
    if named and earlier:
        recorded = earlier.record().get("plugins", {})
        network.require_as_recorded(recorded)
        plugins.warn_of_changes(recorded, named)
    used = {f"{kind} {name}": plugins.fingerprint(kind, name) for kind, name in named}
    weights = network.plugin_weights
    for title in used.keys() & weights.keys():
        used[title]["weights"] = weights[title]
    return used


def _named_in(config: Config) -> list[tuple[str, str]]:
    named = [
        *config.model.plugins,
        ("loss", config.train.loss),
        ("objective", config.data.objective),
        ("optimizer", config.optimizer.name),
        *(("metric", name) for name in config.log.metrics),
    ]
    return [(kind, name) for kind, name in named if plugins.is_registered(kind, name)]


def try_out(config: Config, batches: Batches | None = None, step: TrainStep | None = None) -> None:
    if not _named_in(config):
        return
    if batches:
        batches.sequences([(name, 0) for name in batches.sources])
    if step:
        step.traced(max(step.compute.kernel.capacities, default=None))
    for kind, name in config.model.plugins:
        try:
            fault = _fault(kind, name, config, min(config.data.seq_len, _TRIAL_LENGTH))
        except UserError:  # It may work only at the run's own length.
            fault = _fault(kind, name, config, config.data.seq_len)
        if fault:
            raise plugins.mistake(kind, name, fault)


def _fault(kind: str, name: str, config: Config, length: int) -> str | None:
    """What is wrong with a plug-in of the model, when it is run by itself on two sequences."""
    model, rng = config.whole_model, np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return rng.standard_normal((2, length, *shape), np.float32)

    def of_function(inputs: list[Array], segments_BT: Array) -> Array:
        attend = [_simple_attention(segments_BT[0])] if kind == "attention" else []
        return shape_preserving(kind, name)(*inputs, *attend)

    if kind in ("activation", "attention") and not model.causal:
        return None
    if kind == "activation":
        return _leak(of_function, [noise(model.mlp_width)], config, "")
    if kind == "attention":
        inputs = [noise(n, model.head_size) for n in (model.heads, model.kv_heads, model.kv_heads)]
        return _leak(of_function, inputs, config, "Mix positions only through `attend`")

    def awake(weight: Array) -> Any:
        """A weight that starts at zero would hide what lies behind it."""
        return weight if weight.any() else rng.normal(0, 0.1, weight.shape).astype(weight.dtype)

    def of_part(inputs: list[Array], segments_BT: Array) -> Array:
        return run_alone(model, name, nnx.clone(part), inputs[0], segments_BT)[0]

    part = jax.jit(lambda: make_part(model, name, nnx.Rngs(config.seed)))()
    x_BTD = noise(model.width)
    if fault := _not_finite(model, name, part, x_BTD):
        return fault
    nnx.update(part, jax.tree.map(awake, nnx.state(part, nnx.Param)))
    advice = "Mix two positions only where their context.segments are equal"
    return _leak(of_part, [x_BTD], config, advice) or _wrong_sample(config, name, part, x_BTD)


def _not_finite(model: ModelConfig, name: str, part: nnx.Module, x_BTD: np.ndarray) -> str | None:
    @jax.jit
    def output_and_gradients(part: nnx.Module, x_BTD: Array, segments_BT: Array) -> Any:
        y_BTD, pull_back = with_pull_back(model, name, part, x_BTD, segments_BT)
        d_weights, dx_BTD = pull_back(x_BTD)
        return y_BTD, params_of(d_weights) | {"its input": dx_BTD}

    indices_T = np.arange(x_BTD.shape[1])
    segments_BT = np.stack([0 * indices_T, np.searchsorted([1, 3], indices_T, "right")])
    with plugins.blamed(model.kind_of(name), name):
        y_BTD, gradients = output_and_gradients(part, x_BTD, segments_BT.astype(np.int32))
    if not np.isfinite(y_BTD).all():
        return "gives values that are not finite."
    for of, gradient in gradients.items():
        if gradient.dtype != jax.dtypes.float0 and not np.isfinite(gradient).all():
            return f"has a gradient that is not finite, for {of}."
    return None


def _leak(trial: Trial, inputs: list[np.ndarray], config: Config, advice: str) -> str | None:
    """Change some of the inputs, and see whether outputs move that must not."""
    rng, length = np.random.default_rng(1), inputs[0].shape[1]
    outputs = jax.jit(lambda *arguments: jnp.nan_to_num(trial(*arguments)))

    def moves_others(changed_BT: np.ndarray, segments_T: np.ndarray) -> bool:
        changed = [x.copy() for x in inputs]
        for x in changed:
            x[changed_BT] = 3 + 2 * rng.standard_normal(x[changed_BT].shape)
        segments_BT = np.tile(segments_T, (2, 1)).astype(np.int32)
        before, after = (
            np.asarray(outputs(x, segments_BT))[~changed_BT] for x in (inputs, changed)
        )
        return bool(abs(after - before).max(initial=0) > 1e-4 * abs(before).max(initial=0))

    indices_T, advice = np.arange(length), advice or "Work on one token at a time"
    cuts = sorted({1, length // 2 | 1, length // 2, length - 1})
    for cut in cuts if config.model.causal else ():
        if moves_others(np.tile(indices_T >= cut, (2, 1)), 0 * indices_T):
            return (
                "lets a token see later ones, so a causal model would copy its targets. "
                "Mix positions only from earlier to later ones."
            )
    for cut in cuts if config.data.mask_documents else ():
        is_first_T, other_sequence_T = indices_T < cut, np.ones(length, bool)
        changes = [np.stack([each, other_sequence_T]) for each in (is_first_T, ~is_first_T)]
        if any(moves_others(changed_BT, ~is_first_T) for changed_BT in changes):
            return (
                "lets a token see other documents, which data.mask_documents keeps apart. "
                f"{advice}, or set data.mask_documents=false."
            )
    return None


def _wrong_sample(config: Config, name: str, part: Any, x_BTD: np.ndarray) -> str | None:
    """Sampling runs a part on short texts, and through its cache if it has one."""
    model, x_BTD = config.whole_model, x_BTD[:1, :_SHORT_TEXT]
    length, has_cache = x_BTD.shape[1], hasattr(part, "empty_cache")

    @jax.jit
    def run(part: Any, x_BTD: Array, start: Any, cache: Any) -> tuple[Array, Any]:
        segments_BT = jnp.zeros(x_BTD.shape[:2], jnp.int32)
        y_BTD, context = run_alone(model, name, part, x_BTD, segments_BT, start, cache)
        return y_BTD, context.cache

    if not model.causal or not (has_cache or config.eval.prompts):
        return None
    part.eval()
    whole_BTD, _ = run(part, x_BTD, 0, None)
    if not has_cache:
        return None
    window = model.all_layer_specs[model.layers_by_part[name][0]].window
    with plugins.blamed(model.kind_of(name), name):
        cache = part.empty_cache(min(length, window or length), "float32")
    for start, end in pairwise([0, *range(length // 2 or 1, length + 1)]):
        y_BTD, cache = run(part, x_BTD[:, start:end], start, cache)
        if not abs(y_BTD - whole_BTD[:, start:end]).max() <= 1e-2 * abs(whole_BTD).max():
            return "gives other values through its cache than over the whole text."
    return None


def _simple_attention(segments_T: Array) -> Callable[[Array, Array, Array], Array]:
    """Stands in for the kernel: a softmax over each token itself and its document's first token."""
    starts_T = jnp.searchsorted(segments_T, segments_T)

    def attend(q_BTHK: Array, k_BTGK: Array, v_BTGK: Array) -> Array:
        group = q_BTHK.shape[2] // k_BTGK.shape[2]
        k_BTHK, v_BTHK = (jnp.repeat(x, group, axis=2) for x in (k_BTGK, v_BTGK))
        lead_BTH1 = (q_BTHK * (k_BTHK[:, starts_T] - k_BTHK)).mean(-1, keepdims=True)
        share_BTH1 = jax.nn.sigmoid(lead_BTH1)
        return share_BTH1 * v_BTHK[:, starts_T] + (1 - share_BTH1) * v_BTHK

    return attend


@contextmanager
def with_optimizer(config: Config, optimizer: Any) -> Iterator[Config]:
    """The config with a whole Optax optimizer in place of its own, if one is given."""
    if optimizer is None:
        yield config
        return
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise UserError(
            f"optimizer: expected an Optax optimizer, such as optax.adamw(3e-4), "
            f"not a {type(optimizer).__name__}."
        )
    log.info("The given optimizer takes the place of the config's optimizer and schedule.")
    where = config.optimizer.model_dump(include={"state_dtype", "offload"}, exclude_unset=True)
    own = {
        "optimizer": OptimizerConfig(name=GIVEN_OPTIMIZER, **where),
        "schedule": ScheduleConfig(warmup_steps=0, decay="constant"),
    }
    transformation = optax.GradientTransformation(optimizer.init, optimizer.update)
    with plugins.given("optimizer", GIVEN_OPTIMIZER, transformation):
        yield config.model_copy(update=own)


def with_whole_paths(config: Config) -> Config:
    """So that the run's own config finds its plug-ins from any folder."""
    names = [
        str(Path(name).expanduser().absolute()) if plugins.is_file(name) else name
        for name in config.plugins
    ]
    return config.model_copy(update={"plugins": tuple(names)})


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
