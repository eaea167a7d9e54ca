"""One jitted, donated training step over the mesh."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxpt.config import plugins
from jaxpt.data.objectives import Batch
from jaxpt.devices.machine import release_freed_memory
from jaxpt.devices.mesh import constrain, placed, shards
from jaxpt.model.layers import Compute, per_device
from jaxpt.model.network import Network, Params, Weight
from jaxpt.runs.folder import OWN_KEYS
from jaxpt.system.console import log
from jaxpt.system.watchdog import watchdog
from jaxpt.training.optimizer import Optimizer, OptimizerState

# MERGED training.spikes
# Decides on the device whether a step is applied, so every host and every resume agrees.

Progress = dict[str, Array]

_STEPS_TO_LEARN = 30  # The recent range is not trusted before this many steps.
# In steps. The mean's memory is short, so that a falling curve does not pass for a noisy one.
_MEAN_MEMORY, _VARIANCE_MEMORY = 5, 50
_NARROWEST = 0.01  # A range is at least about 1% wide, so that a flat curve has no false spikes.


class SkipReason(IntEnum):
    NONE = 0
    LISTED = 1
    NOT_FINITE = 2
    SPIKE = 3


def no_progress() -> Progress:
    counts = ("updates", "skipped_in_a_row", "recent_steps")
    # The two entries are for the logarithms of the loss and of the gradient norm.
    ranges = {"recent_mean": jnp.zeros(2), "recent_variance": jnp.zeros(2)}
    return {name: jnp.zeros((), jnp.int32) for name in counts} | ranges


def check_step(
    progress: Progress, loss: Array, norm: Array, *, threshold: Array, listed: Array, new_mix: Array
) -> tuple[Array, Progress]:
    """Why to skip the step, and the progress after it. A new mixture has a range of its own."""
    seen = jnp.where(new_mix, 0, progress["recent_steps"])
    mean, variance = progress["recent_mean"], progress["recent_variance"]
    offset = jnp.log(jnp.stack([loss, norm]) + 1e-9) - mean
    is_high = (offset > threshold * jnp.maximum(jnp.sqrt(variance), _NARROWEST)).any()
    reason = jnp.select(
        [listed, ~jnp.isfinite(loss + norm), is_high & (seen >= _STEPS_TO_LEARN)],
        [SkipReason.LISTED, SkipReason.NOT_FINITE, SkipReason.SPIKE],
        SkipReason.NONE,
    )
    applied = reason == SkipReason.NONE
    surprise = jnp.where(seen > 0, offset**2, 0) - variance
    return reason, {
        "updates": progress["updates"] + applied,
        "skipped_in_a_row": jnp.where(applied, 0, progress["skipped_in_a_row"] + ~listed),
        "recent_steps": seen + applied,
        "recent_mean": jnp.where(
            applied, mean + offset / jnp.minimum(seen + 1, _MEAN_MEMORY), mean
        ),
        "recent_variance": jnp.where(
            applied, variance + surprise / jnp.minimum(seen + 1, _VARIANCE_MEMORY), variance
        ),
    }


# MERGED training.gradients
# Gradient accumulation, laid out so that the devices exchange as little as they can.


def accumulate(
    loss: Callable[[Params, Any], Any],
    params: Params,
    rows: Any,
    *,
    passes: int,
    weights: dict[str, Weight],
    compute: Compute,
) -> tuple[Any, Params]:
    """The sums, over `passes` micro-batches of `rows`, of what `loss` returns and its gradient.

    A table is gathered once a step, each device sums its own gradient for it, and those meet once.
    Unrolled layers have a gradient each, which is reduced as soon as the backward pass has it.
    """
    split_in = shards("B"), shards("T")
    tables = {
        name: per_device(constrain(params[name].astype(compute.dtype), weight.axes), *split_in)
        for name, weight in weights.items()
        if weight.is_table
    }

    def split(name: str, weight: Weight) -> Any:
        if name in tables:  # Only for its gradient's sake: the compiler never widens the values.
            return tables[name].astype(jnp.float32)
        return list(params[name]) if weight.stack and compute.unroll else params[name]

    def pinned(name: str, grad: Any) -> Any:
        axes = "ZV" if name in tables else weights[name].axes
        if type(grad) is list:
            return [constrain(each, axes[1:]) for each in grad]
        return constrain(grad, axes)

    def joined(name: str, grad: Any) -> Array:
        whole = grad.sum(0) if name in tables else jnp.asarray(grad)
        return constrain(whole, weights[name].axes)

    @jax.jit
    def one_pass(micro_batch: Any) -> Any:
        parts = {name: split(name, weight) for name, weight in weights.items()}
        value, grads = jax.value_and_grad(loss, has_aux=True)(parts, micro_batch)
        return value, {name: pinned(name, grad) for name, grad in grads.items()}

    def by_pass(array: Array) -> Array:
        # Every device's rows are dealt out to the passes, so that none has to move.
        return constrain(array.reshape(-1, passes, *array.shape[1:]).swapaxes(0, 1), "ABT")

    if passes == 1:
        value, grads = one_pass(rows)
    else:
        dealt = jax.tree.map(by_pass, rows)
        like = jax.eval_shape(one_pass, jax.tree.map(lambda array: array[0], dealt))
        (value, grads), _ = jax.lax.scan(
            lambda total, micro_batch: (optax.tree.add(total, one_pass(micro_batch)), None),
            optax.tree.zeros_like(like),
            dealt,
        )
    return value, {name: joined(name, grad) for name, grad in grads.items()}


# MERGED training.diagnostics
# Optional metrics that are worked out inside the step: each layer's norms, and users' own.


def layer_norms(weights: Mapping[str, Weight], **trees: Params) -> dict[str, dict[str, Array]]:
    """By tree, then by weight. A block's weight has one norm for each layer."""

    def norm(name: str, array: Array) -> Array:
        axes = range(1 if weights[name].stack else 0, array.ndim)
        return jnp.sqrt(jnp.square(array).sum(tuple(axes)))

    return {kind: {name: norm(name, tree[name]) for name in tree} for kind, tree in trees.items()}


def plugin_metrics(names: Sequence[str], *trees: Params) -> dict[str, Any]:
    metrics = {}
    for name in names:
        result = plugins.find("metric", name)(*map(dict, trees))
        for key, value in (result if isinstance(result, dict) else {name: result}).items():
            if not isinstance(value, Array | float | int) or jnp.ndim(value):
                raise plugins.mistake("metric", name, "must return a scalar, or a dict of them.")
            if key in OWN_KEYS:
                raise plugins.mistake("metric", name, f"gives {key}, as jaxpt does. Rename it.")
            metrics[key] = jnp.asarray(value)
    return metrics


# MERGED training.step


class State(NamedTuple):
    params: Params
    optimizer: OptimizerState
    progress: Progress


class Controls(NamedTuple):
    """What the host tells each step. They are arguments, so a change needs no new compile."""

    step: Any = np.int32(1)
    seed: Any = np.int32(0)
    lr: Any = np.float32(0)
    spike_threshold: Any = np.float32(np.inf)
    skip: Any = np.False_
    new_mix: Any = np.False_


Metrics = dict[str, Any]
"""`loss`, `grad_norm`, `skip_reason`, `skipped_in_a_row`, and any of the blocks or of `log`."""


@dataclass(frozen=True)
class TrainStep:
    network: Network
    optimizer: Optimizer
    compute: Compute
    mesh: Mesh
    batch_shape: tuple[int, int]
    scored: int
    """The most weighted targets in a row."""
    passes: int = 1
    z_loss: float = 0.0
    logs_norms: bool = False
    plugin_metrics: tuple[str, ...] = ()
    _programs: dict[int | None, Any] = field(default_factory=dict, init=False, compare=False)

    def __call__(
        self, state: State, batch: Batch[Array], controls: Controls, capacity: int | None = None
    ) -> tuple[State, Metrics]:
        """Returns before the device has finished. `state` is used up."""
        return self.compiled(capacity)(state, batch, controls)

    def compiled(self, capacity: int | None = None) -> jax.stages.Compiled:
        """The program for one variant of the attention kernel. Each is compiled once."""
        if capacity not in self._programs:
            self._programs[capacity] = self.traced(capacity).lower().compile()
        return self._programs[capacity]

    def compile(self) -> dict[int | None, jax.stages.Compiled]:
        """Every variant's program, by its capacity. They are compiled side by side."""
        capacities = (*self.compute.kernel.capacities, None)
        if missing := [each for each in capacities if each not in self._programs]:
            watchdog.expect("Compiling the step")
            rows = self.batch_shape[0] // self.passes
            log.info("Compiling the step, for %d sequences at a time.", rows)
            first, *others = [self.traced(capacity).lower() for capacity in missing]
            with ThreadPoolExecutor() as threads:
                pending = threads.map(jax.stages.Lowered.compile, others)
                self._programs.update(zip(missing, [first.compile(), *pending], strict=True))
            release_freed_memory()
        return self._programs

    def traced(self, capacity: int | None = None) -> jax.stages.Traced:
        kernel = dataclasses.replace(self.compute.kernel, capacity=capacity)
        compute = dataclasses.replace(self.compute, kernel=kernel)

        def train_step(state: State, batch: Batch[Array], controls: Controls) -> Any:
            return self._advance(state, batch, controls, compute)

        whole = placed(self.mesh)
        ids, weights = (jax.ShapeDtypeStruct(self.batch_shape, t) for t in (np.int32, np.float32))
        return compute.jit(
            self.mesh,
            train_step,
            in_shardings=(self._shardings, placed(self.mesh, "BT"), whole),
            out_shardings=(self._shardings, whole),
            donate_argnums=0,
        ).trace(self.state_like, Batch(ids, ids, weights, ids, ids), Controls())

    def start(self, seed: int, params: Params | None = None) -> State:
        """The state before step 1, with new weights unless given some. It is made in shards."""
        return self._jitted_start(params, seed)

    @cached_property
    def _jitted_start(self) -> Any:
        return self._jitted(self._start)

    @cached_property
    def state_like(self) -> State:
        """The state's shapes and shardings. What is shaped as its weight is split as that is."""
        weights = self.network.weights

        def sharded(path: Any, array: Any) -> jax.ShapeDtypeStruct:
            axes = self.optimizer.axes_of(path[-1].key, array.shape)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed(self.mesh, axes))

        params = {name: jax.ShapeDtypeStruct(w.shape, np.float32) for name, w in weights.items()}
        return jax.tree.map_with_path(sharded, jax.eval_shape(self._start, params))

    def stored_like(self, without: Container[str]) -> dict[str, Any]:
        """What to read of a checkpoint in which the weights `without` were frozen."""
        optimizer = {
            key: kept
            for key, arrays in self.state_like.optimizer.items()
            if (kept := {name: array for name, array in arrays.items() if name not in without})
        }
        like = self.state_like._replace(optimizer=optimizer)
        return {part: tree for part, tree in like._asdict().items() if tree}

    def resumed(self, stored: dict[str, Any]) -> State:
        """The state that was read. A weight that has thawed gets a new optimizer state."""
        state = State(stored["params"], stored.get("optimizer", {}), stored["progress"])
        if len(jax.tree.leaves(state)) == len(jax.tree.leaves(self.state_like)):
            return state

        def completed(state: State) -> State:
            fresh = self.optimizer.init(state.params)
            optimizer = {key: fresh[key] | state.optimizer.get(key, {}) for key in fresh}
            return state._replace(optimizer=optimizer)

        return self._jitted(completed)(state)

    def _jitted(self, function: Callable[..., State]) -> Any:
        return self.compute.jit(
            self.mesh, function, out_shardings=self._shardings, donate_argnums=0
        )

    @property
    def _shardings(self) -> Any:
        return jax.tree.map(lambda array: array.sharding, self.state_like)

    def _start(self, params: Params | None, seed: Any = None) -> State:
        params = params or self.network.init(jax.random.key(seed))
        return State(params, self.optimizer.init(params), no_progress())

    def _advance(
        self, state: State, batch: Batch[Array], controls: Controls, compute: Compute
    ) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(~controls.seed), controls.step)  # Not init's key.
        (loss, metrics), grads = self._gradients(state.params, batch, key, compute)
        norm = optax.tree.norm(grads)
        skip_reason, progress = check_step(
            state.progress,
            loss,
            norm,
            threshold=controls.spike_threshold,
            listed=controls.skip,
            new_mix=controls.new_mix,
        )
        trained = self.optimizer.trained(state.params)
        updates, optimizer = self.optimizer.update(
            grads, state.optimizer, trained, lr=controls.lr, count=state.progress["updates"]
        )
        old, new = (trained, state.optimizer), (optax.apply_updates(trained, updates), optimizer)
        params, optimizer = optax.tree.where(skip_reason == SkipReason.NONE, new, old)
        params, grads = state.params | params, optax.tree.zeros_like(state.params) | grads
        metrics |= {"loss": loss, "grad_norm": norm, "skip_reason": skip_reason}
        metrics["skipped_in_a_row"] = progress["skipped_in_a_row"]
        updates = optax.tree.sub(params, state.params)
        metrics |= plugin_metrics(self.plugin_metrics, state.params, grads, updates)
        if self.logs_norms:
            trees = {"weight": state.params, "grad": grads, "update": updates}
            metrics["norms"] = layer_norms(self.network.weights, **trees)
        return State(params, optimizer, progress), metrics

    def _gradients(
        self, all_params: Params, batch: Batch[Array], key: Array, compute: Compute
    ) -> tuple[tuple[Array, Metrics], Params]:
        """Of the mean over all of the batch's targets, however unevenly the passes share them."""

        def share(params: Params, micro_batch: tuple[Batch[Array], Array]) -> tuple[Array, Metrics]:
            rows, numbers_B = micro_batch
            keys_B = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers_B)
            return self.network.loss(
                all_params | params,
                rows,
                compute,
                scored=self.scored,
                dropout_keys_B=keys_B,
                z_loss=self.z_loss,
            )

        batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1))
        rows = (batch, jnp.arange(len(batch.inputs)))
        params = self.optimizer.trained(all_params)
        weights = {name: self.network.weights[name] for name in params}
        (loss, sums), grads = accumulate(
            share, params, rows, passes=self.passes, weights=weights, compute=compute
        )
        return (loss, self.network.metrics(sums)), grads
