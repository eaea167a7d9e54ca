"""One jitted, donated training step over the mesh."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxpt.data.batch import Batch
from jaxpt.devices.mesh import placed
from jaxpt.devices.runtime import release_freed_memory
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network, Params
from jaxpt.optim.optimizer import Optimizer, OptimizerState
from jaxpt.system.console import log
from jaxpt.system.watchdog import watchdog
from jaxpt.training.diagnostics import layer_norms, plugin_metrics
from jaxpt.training.gradients import accumulate
from jaxpt.training.spikes import Progress, SkipReason, check_step, no_progress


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
    _programs: dict[int | None, Any] = field(default_factory=dict, init=False)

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
        options = {"out_shardings": self._shardings, "donate_argnums": 0}
        return self.compute.jit(self.mesh, self._start, **options)

    @cached_property
    def state_like(self) -> State:
        """The state's shapes and shardings. What is shaped as its weight is split as that is."""
        weights = self.network.weights

        def sharded(path: Any, array: Any) -> jax.ShapeDtypeStruct:
            weight = weights.get(path[-1].key)
            axes = weight.axes if weight and weight.shape == array.shape else ""
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed(self.mesh, axes))

        params = {name: jax.ShapeDtypeStruct(w.shape, np.float32) for name, w in weights.items()}
        return jax.tree.map_with_path(sharded, jax.eval_shape(self._start, params))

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
        norm = optax.tree.norm({name: grads[name] for name in self.optimizer.trained})
        skip_reason, progress = check_step(
            state.progress,
            loss,
            norm,
            threshold=controls.spike_threshold,
            listed=controls.skip,
            new_mix=controls.new_mix,
        )
        old = (state.params, state.optimizer)
        new = self.optimizer.update(*old, grads, norm, state.progress["updates"], controls.lr)
        params, optimizer = optax.tree.where(skip_reason == SkipReason.NONE, new, old)
        metrics |= {"loss": loss, "grad_norm": norm, "skip_reason": skip_reason}
        metrics["skipped_in_a_row"] = progress["skipped_in_a_row"]
        updates = optax.tree.sub(params, state.params)
        metrics |= plugin_metrics(self.plugin_metrics, state.params, grads, updates)
        if self.logs_norms:
            trees = {"weight": state.params, "grad": grads, "update": updates}
            metrics["norms"] = layer_norms(self.network.weights, **trees)
        return State(params, optimizer, progress), metrics

    def _gradients(
        self, params: Params, batch: Batch[Array], key: Array, compute: Compute
    ) -> tuple[tuple[Array, Metrics], Params]:
        """Of the mean over all of the batch's targets, however unevenly the passes share them."""

        def share(params: Params, micro_batch: tuple[Batch[Array], Array]) -> tuple[Array, Metrics]:
            rows, numbers_B = micro_batch
            keys_B = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers_B)
            return self.network.loss(
                params, rows, compute, scored=self.scored, dropout_keys_B=keys_B, z_loss=self.z_loss
            )

        batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1))
        rows = (batch, jnp.arange(len(batch.inputs)))
        weights = self.network.weights
        (loss, sums), grads = accumulate(
            share, params, rows, passes=self.passes, weights=weights, compute=compute
        )
        return (loss, self.network.metrics(sums)), grads
