"""The training step: `train_step` is the whole update, jitted over the mesh.

It calls model/loss.py, which runs model/transformer.py with its attention.py and layers.py, and
then optimizer.py. progress.py says whether to skip it. fit/layouts.py makes the `TrainStep`, and
job/wiring.py each step's `Controls`.
"""

from collections.abc import Callable, Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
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
from jaxpt.devices.mesh import constrain, placed, shards, summed_over_copies
from jaxpt.model.layers import Compute, Stacks
from jaxpt.model.loss import TOTALS, Metrics, Teacher, cross_entropy, plugin_loss, total_weight
from jaxpt.model.network import Network, Weight
from jaxpt.model.pipeline import transposed_runs
from jaxpt.model.sampled_softmax import Sample, draw
from jaxpt.model.transformer import ByLayer, Params, Uncopied, bind, check_metrics, params_of
from jaxpt.system.console import log
from jaxpt.system.watchdog import watchdog
from jaxpt.training.optimizer import Optimizer, OptimizerState
from jaxpt.training.progress import (
    FIRST_LOSS_SCALE,
    Controls,
    Progress,
    SkipReason,
    check_step,
    no_progress,
    with_loss_scale,
)

TEACHER = "teacher."
"""Among the frozen weights, the names of a teacher's start with this."""


class State(NamedTuple):
    params: Params
    """The weights and other variables that a step changes."""
    optimizer: OptimizerState
    progress: Progress
    """The count of updates, the recent range that spikes are judged by, and any loss scale."""
    frozen: Params
    """The other weights, in the compute's precision."""

    def stored(self) -> dict[str, Any]:
        """All that a checkpoint holds. The run keeps its frozen weights once, unrounded."""
        return {"params": self.params, "optimizer": self.optimizer, "progress": self.progress}


class Distillation(NamedTuple):
    network: Network
    """The teacher's, as is `compute`."""
    compute: Compute
    weight: float
    temperature: float

    def teacher(self, frozen: Params, capacity: int | None) -> Teacher:
        kernel = self.compute.kernel
        kernel = replace(kernel, capacity=capacity if capacity in kernel.capacities else None)
        params = {name: frozen[TEACHER + name] for name in self.network.weights}
        model = self.network.bind(params, replace(self.compute, kernel=kernel))
        return Teacher(model, self.weight, self.temperature)


def frozen_weights(optimizer: Optimizer, teacher: Network | None, dtype: str) -> dict[str, Weight]:
    """Of `State.frozen`."""
    teachers = {TEACHER + name: each for name, each in teacher.weights.items()} if teacher else {}
    return {name: each.frozen_in(dtype) for name, each in (optimizer.frozen | teachers).items()}


@dataclass(frozen=True)
class TrainStep:
    network: Network
    optimizer: Optimizer
    compute: Compute
    mesh: Mesh
    batch_shape: tuple[int, int]
    max_targets: int
    """The most weighted targets in a sequence."""
    micro_batches: int = 1
    z_loss: float = 0.0
    softmax_sample: int | None = None
    """How many logits a token has in the steps that sample the softmax."""
    logs_norms: bool = False
    plugin_metrics: tuple[str, ...] = ()
    distillation: Distillation | None = None
    reduces_once: bool = False
    """Whether each copy of the model sums its own micro-batches, as a slow network asks for."""
    _programs: dict[int | None, Any] = field(default_factory=dict, init=False, compare=False)

    def train_step(
        self, state: State, batch: Batch[Array], controls: Controls
    ) -> tuple[State, Metrics]:
        """One update, unless the step is skipped. All of its metrics are scalars, but `norms`."""
        gradients, loss_scale = partial(self._gradients, state, batch, controls), Progress()
        if self._scales_loss:
            (metrics, totals, grads), loss_scale = with_loss_scale(gradients, state.progress)
            metrics["loss_scale"] = loss_scale["loss_scale"]
        else:
            metrics, totals, grads = gradients()
        if self.softmax_sample:
            metrics["loss_is_estimate"] = controls.samples_softmax
        metrics["grad_norm"] = optax.tree.norm(grads)

        weights, trained = state.params | state.frozen, self.optimizer.trained(state.params)
        old_opt_state = self.optimizer.fetched(state.optimizer, after=metrics["grad_norm"])
        updates, opt_state = self.optimizer.update(
            grads, old_opt_state, trained, lr=controls.lr, count=state.progress["updates"]
        )
        model = self.network.bind(weights | optax.apply_updates(trained, updates), self.compute)
        metrics |= model.after_step(totals)

        skip_reason, progress = check_step(
            state.progress, metrics["loss"], metrics["grad_norm"], controls
        )
        params = {name: each for name, each in params_of(model).items() if name in state.params}
        new, old = (params, opt_state), (state.params, old_opt_state)
        params, opt_state = optax.tree.where(skip_reason == SkipReason.NONE, new, old)

        metrics |= {"skip_reason": skip_reason, "skipped_in_a_row": progress["skipped_in_a_row"]}
        metrics |= self._optional_metrics(weights, grads, weights | params)
        return State(params, opt_state, progress | loss_scale, state.frozen), metrics

    def _loss(
        self, params: Params, batch: Batch[Array], keys_B: Array, sample: Sample | None
    ) -> tuple[Array, Metrics]:
        """One micro-batch's loss and metrics, with the weights bound into the model."""
        model = bind(self.network.skeleton, params, self.compute, dropout_keys_B=keys_B)
        model.z_loss, model.sample = self.z_loss, sample
        if self.distillation:
            model.teacher = self.distillation.teacher(params, self.compute.kernel.capacity)
        if self._has_plugin_loss:
            return plugin_loss(self.network.loss, model, batch)
        model.max_targets = self.max_targets
        return cross_entropy(model, batch)

    def _gradients(
        self, state: State, batch: Batch[Array], controls: Controls, scale: Array | None = None
    ) -> tuple[Metrics, Stacks, Params]:
        """The batch's metrics and totals, and the gradients of the weights that are trained.

        Each micro-batch counts by its share of the targets, however uneven the shares are. With
        a `scale`, the backward pass is of that many times the loss.
        """
        key = jax.random.fold_in(jax.random.key(~controls.seed), controls.step)  # Not init's key.
        layout = _GradientLayout(self.network.weights, self.compute, self._has_plugin_loss)
        is_whole = self.micro_batches == 1 and not self.reduces_once

        sample = None
        if size := self.softmax_sample:
            own_key = jax.random.fold_in(key, len(batch.inputs))  # Each sequence has one below it.
            sample = draw(own_key, batch, self.network.vocab_size, size, controls.samples_softmax)

        def gradients(
            sequences: Any, params: Params, key: Array, total: Array, scale: Any, sample: Any
        ) -> Any:
            trained = layout.gather_tables(self.optimizer.trained(params))
            params = params | layout.uncopied({name: params[name] for name in state.frozen})

            def share_of_loss(trained: Params, micro_batch: Batch[Array], indices_B: Array) -> Any:
                keys_B = jax.vmap(jax.random.fold_in, (None, 0))(key, indices_B)
                loss, metrics = self._loss(params | trained, micro_batch, keys_B, sample)
                totals = metrics.pop(TOTALS, {})
                share = 1.0 if is_whole else micro_batch.weights.sum() / total
                loss = share * loss if scale is None else scale * share * loss
                return loss, (optax.tree.scale(share, metrics), totals)

            @jax.jit
            def one_micro_batch(micro_batch: Batch[Array], indices_B: Array) -> Any:
                gradient_of = jax.grad(share_of_loss, has_aux=True)
                grads, (metrics, totals) = gradient_of(
                    layout.for_gradient(trained), micro_batch, indices_B
                )
                return metrics, totals, layout.constrain_grads(grads)

            metrics, totals, grads = accumulate(one_micro_batch, sequences, self.micro_batches)
            return metrics, totals, layout.reduce_and_restack(grads)

        summed = summed_over_copies(gradients) if self.reduces_once else gradients
        sequences, params = (batch, jnp.arange(len(batch.inputs))), state.params | state.frozen
        metrics, totals, grads = summed(sequences, params, key, total_weight(batch), scale, sample)
        return metrics, totals, grads if scale is None else optax.tree.scale(1 / scale, grads)

    @property
    def _scales_loss(self) -> bool:
        return self.compute.dtype == "float16"

    @property
    def _has_plugin_loss(self) -> bool:
        return self.network.loss != "cross_entropy"

    def _optional_metrics(self, old: Params, grads: Params, new: Params) -> Metrics:
        """The metrics of `log.metrics` and `log.norms`. A frozen weight's gradient is zero."""
        names = [name for name, weight in self.network.weights.items() if weight.kind]
        weights = {name: old[name].astype(jnp.float32) for name in names}
        grads = optax.tree.zeros_like(weights) | grads
        updates = {name: new[name] - weights[name] for name in weights}
        metrics: Metrics = {}
        for name in self.plugin_metrics:
            result = plugins.find("metric", name)(dict(weights), dict(grads), dict(updates))
            result = result if isinstance(result, dict) else {name: result}
            check_metrics("metric", name, result)
            metrics |= result
        if self.logs_norms:
            trees = {"weight": weights, "grad": grads, "update": updates}
            metrics["norms"] = {kind: self._norms(tree) for kind, tree in trees.items()}
        return metrics

    def _norms(self, tree: Params) -> Params:
        """Each array's norm. A block's weight has one for each layer."""
        norms = {}
        for name, array in tree.items():
            axes = range(1 if self.network.weights[name].stack else 0, array.ndim)
            norms[name] = jnp.sqrt(jnp.square(array).sum(tuple(axes)))
        return norms

    # Compiling and running it.

    def __call__(
        self, state: State, batch: Batch[Array], controls: Controls, capacity: int | None = None
    ) -> tuple[State, Metrics]:
        """Returns before the device has finished. `state` is used up."""
        return self.compiled(capacity)(state, batch, controls)

    @property
    def sequences_at_once(self) -> int:
        """In a micro-batch, over all the devices."""
        return self.batch_shape[0] // self.micro_batches

    def compiled(self, capacity: int | None = None) -> jax.stages.Compiled:
        """The program whose attention has room for `capacity` documents in a sequence, or any."""
        if capacity not in self._programs:
            self._programs[capacity] = self.traced(capacity).lower().compile()
        return self._programs[capacity]

    def compile(self) -> dict[int | None, jax.stages.Compiled]:
        """Every variant's program, by its capacity. They are compiled side by side."""
        capacities = (*self.compute.kernel.capacities, None)
        if missing := [each for each in capacities if each not in self._programs]:
            watchdog.expect("Compiling the step")
            log.info("Compiling the step, for %d sequences at a time.", self.sequences_at_once)
            first, *others = [self.traced(capacity).lower() for capacity in missing]
            with ThreadPoolExecutor() as threads:
                pending = threads.map(jax.stages.Lowered.compile, others)
                self._programs.update(zip(missing, [first.compile(), *pending], strict=True))
            release_freed_memory()
        return self._programs

    def traced(self, capacity: int | None = None) -> jax.stages.Traced:
        compute = replace(self.compute, kernel=replace(self.compute.kernel, capacity=capacity))
        whole = placed(self.mesh)
        ids = jax.ShapeDtypeStruct(self.batch_shape, np.int32)
        weights = jax.ShapeDtypeStruct(self.batch_shape, np.float32)
        return compute.jit(
            self.mesh,
            replace(self, compute=compute).train_step,
            in_shardings=(_shardings_of(self.state_like), placed(self.mesh, "BT"), whole),
            out_shardings=(_shardings_of(self.state_like), whole),
            donate_argnums=0,
        ).trace(self.state_like, Batch(ids, ids, weights, ids, ids), Controls())

    # Its state.

    def start(self, seed: int, given: Params | None = None) -> State:
        """The state before step 1, with new weights but for those given. It is made in shards."""
        return self._stowed(self._jitted_start(given or {}, seed))

    def _start(self, given: Params, seed: Any) -> State:
        weights = self.network.init(jax.random.key(seed))
        if self.distillation:  # A step that is only tried or timed is given no teacher.
            teachers = self.distillation.network.init(jax.random.key(seed))
            weights |= {TEACHER + name: each for name, each in teachers.items()}
        weights |= given
        frozen = {name: weights.pop(name).astype(w.dtype) for name, w in self.frozen.items()}
        return State(weights, self.optimizer.init(weights), self._no_progress(), frozen)

    def _no_progress(self) -> Progress:
        return no_progress() | (FIRST_LOSS_SCALE if self._scales_loss else {})

    @cached_property
    def _jitted_start(self) -> Any:
        return self._jitted(self._start)

    @cached_property
    def frozen(self) -> dict[str, Weight]:
        teacher = self.distillation.network if self.distillation else None
        return frozen_weights(self.optimizer, teacher, self.compute.dtype)

    def weights_in(self, state: State) -> Params:
        """The model's own, trained or frozen."""
        weights = state.params | state.frozen
        return self.in_layer_order({name: weights[name] for name in self.network.weights})

    def in_layer_order(self, tree: Any) -> Any:
        """Any part of the state as it is saved. Interleaved stages hold the layers in another."""
        return self._reordered(tree, self.mesh.shape["pipeline"], self.compute.interleave)

    def _reordered(self, tree: Any, rows: int, columns: int) -> Any:
        def reordered(path: Any, array: Array) -> Array:
            if not ((weight := self.network.weights.get(path[-1].key)) and weight.stack):
                return array
            move = jax.jit(transposed_runs, static_argnums=(1, 2), out_shardings=array.sharding)
            return jax.block_until_ready(move(array, rows, columns))

        return jax.tree.map_with_path(reordered, tree) if min(rows, columns) > 1 else tree

    @cached_property
    def _like_on_devices(self) -> State:
        """The state as it is made or read, before any of it is offloaded."""

        def sharded(path: Any, array: Any) -> jax.ShapeDtypeStruct:
            weight = self.frozen.get(name := path[-1].key)
            axes = weight.axes if weight else self.optimizer.axes_of(name, array.shape)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed(self.mesh, axes))

        return jax.tree.map_with_path(sharded, jax.eval_shape(self._start, {}, 0))

    @cached_property
    def state_like(self) -> State:
        """The state's shapes and shardings, between two steps."""
        like = self._like_on_devices
        return like._replace(optimizer=self.optimizer.placed_between_steps(like.optimizer))

    def stored_like(self, without: Container[str], has_loss_scale: bool) -> dict[str, Any]:
        """What to read of a checkpoint in which the weights `without` were frozen."""

        def but(arrays: Params, absent: Container[str]) -> Params:
            return {name: array for name, array in arrays.items() if name not in absent}

        like = self._like_on_devices
        optimizer = {key: but(arrays, without) for key, arrays in like.optimizer.items()}
        parts = {
            "params": but(like.params, without),
            "optimizer": {key: arrays for key, arrays in optimizer.items() if arrays},
            "progress": but(like.progress, () if has_loss_scale else FIRST_LOSS_SCALE),
        }
        return {part: tree for part, tree in parts.items() if tree}

    def resumed(self, stored: dict[str, Any], others: Params) -> State:
        """From what was read, and the other weights. One that thaws gets a new optimizer state."""
        like, weights = self._like_on_devices, stored.get("params", {}) | others
        frozen = {name: weights.pop(name) for name in self.frozen}
        state = State(weights, stored.get("optimizer", {}), stored["progress"], frozen)
        dtypes = {path: array.dtype for path, array in jax.tree.leaves_with_path(like)}
        state = jax.tree.map_with_path(lambda path, array: array.astype(dtypes[path]), state)

        def completed(state: State) -> State:
            fresh = self.optimizer.init(state.params)
            optimizer = {key: fresh[key] | state.optimizer.get(key, {}) for key in fresh}
            progress = self._no_progress() | state.progress
            return state._replace(optimizer=optimizer, progress=progress)

        is_whole = len(jax.tree.leaves(state)) == len(dtypes)
        return self._stowed(state if is_whole else self._jitted(completed)(state))

    def _jitted(self, function: Callable[..., State]) -> Any:
        shardings = _shardings_of(self._like_on_devices)
        return self.compute.jit(self.mesh, function, out_shardings=shardings, donate_argnums=0)

    def _stowed(self, state: State) -> State:
        state = self._reordered(state, self.compute.interleave, self.mesh.shape["pipeline"])
        if not self.optimizer.offloaded:
            return state
        shardings = _shardings_of(self.state_like.optimizer)
        return state._replace(optimizer=jax.device_put(state.optimizer, shardings))


def _shardings_of(like: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, like)


def accumulate(function: Callable[..., Any], sequences: tuple[Any, ...], count: int) -> Any:
    """The sum of `function` over `count` micro-batches of its arguments."""
    if count == 1:
        return function(*sequences)

    def dealt(array: Array) -> Array:
        # Every device's sequences are dealt out to the micro-batches, so that none has to move.
        return constrain(array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1), "ABT")

    def add(total: Any, micro_batch: Any) -> tuple[Any, None]:
        return optax.tree.add(total, function(*micro_batch)), None

    micro_batches = jax.tree.map(dealt, sequences)
    like = jax.eval_shape(function, *jax.tree.map(lambda array: array[0], micro_batches))
    total, _ = jax.lax.scan(add, optax.tree.zeros_like(like), micro_batches)
    return total


@dataclass(frozen=True)
class _GradientLayout:
    """Weights and gradients in the shapes in which the devices exchange least. Only for speed.

    An embedding or output table is all-gathered once a step, in the compute's dtype. Each device
    sums its own gradient for it over the micro-batches, and those are reduced once.
    Unrolled layers have a gradient each, which is reduced as soon as the backward pass has it.
    """

    weights: Mapping[str, Weight]
    compute: Compute
    keeps_shapes: bool
    """True for a user's loss, which may read the weights."""

    def gather_tables(self, params: Params) -> Params:
        """Each table with a copy for each device, [Z, V, D]."""
        gathered = dict(params)
        for name in filter(self._is_per_device, params):
            table_VD = constrain(params[name].astype(self.compute.dtype), "VD")
            gathered[name] = constrain(
                jnp.broadcast_to(table_VD, (shards("Z"), *table_VD.shape)), "ZV"
            )
        return gathered

    def uncopied(self, frozen: Params) -> dict[str, Any]:
        """The frozen weights, of which a loop or a recomputed block is to keep no slices."""
        is_sliced_in_place = self.compute.unroll and self.compute.remat == "none"
        if is_sliced_in_place or self.keeps_shapes or shards("L") > 1:
            return frozen
        stacked = [name for name, weight in self.weights.items() if weight.stack and name in frozen]
        return frozen | {name: Uncopied.of(frozen[name]) for name in stacked}

    def for_gradient(self, params: Params) -> dict[str, Any]:
        """What each micro-batch takes the gradient of."""
        split: dict[str, Any] = dict(params)
        for name, array in params.items():
            if self._is_per_device(name):  # So that its gradient is summed in float32.
                split[name] = array.astype(jnp.float32)
            elif self.weights[name].stack and self.compute.unroll and not self.keeps_shapes:
                split[name] = ByLayer(array)
        return split

    def constrain_grads(self, grads: dict[str, Any]) -> dict[str, Any]:
        """A micro-batch's gradients, split over the devices as their weights are."""

        def pin(name: str, grad: Any) -> Any:
            axes = "ZV" if self._is_per_device(name) else self.weights[name].axes
            if isinstance(grad, ByLayer):
                return ByLayer(constrain(each, axes[1:]) for each in grad)
            return constrain(grad, axes)

        return {name: pin(name, grad) for name, grad in grads.items()}

    def reduce_and_restack(self, grads: dict[str, Any]) -> Params:
        """The step's gradients, in their weights' own shapes."""

        def join(name: str, grad: Any) -> Array:
            whole = jnp.stack(grad) if isinstance(grad, ByLayer) else grad
            whole = whole.sum(0) if self._is_per_device(name) else whole
            return constrain(whole, self.weights[name].axes)

        return {name: join(name, grad) for name, grad in grads.items()}

    def _is_per_device(self, name: str) -> bool:
        return self.weights[name].is_table and not self.keeps_shapes
