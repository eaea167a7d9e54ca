"""One jitted, donated training step over the mesh."""

import dataclasses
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
from jaxpt.devices.mesh import constrain, placed
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network, Params
from jaxpt.optim.optimizer import Optimizer, Slots
from jaxpt.training.spikes import Progress, SkipReason, check_step, no_progress


class State(NamedTuple):
    params: Params
    optimizer: Slots
    progress: Progress


class Controls(NamedTuple):
    """What the host tells each step. They are arguments, so a change needs no new compile."""

    step: Any = np.int32(1)
    seed: Any = np.int32(0)
    lr: Any = np.float32(0)
    spike_threshold: Any = np.float32(np.inf)
    skip: Any = np.False_
    new_mix: Any = np.False_


class Metrics(NamedTuple):
    loss: Array
    grad_norm: Array
    verdict: Array
    skipped_in_a_row: Array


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
    _programs: dict[int | None, Any] = field(default_factory=dict, init=False)

    def __call__(
        self, state: State, batch: Batch[Array], controls: Controls, slots: int | None = None
    ) -> tuple[State, Metrics]:
        """Returns before the device has finished. `state` is used up."""
        return self.compiled(slots)(state, batch, controls)

    def compiled(self, slots: int | None = None) -> jax.stages.Compiled:
        """The program for one variant of the attention kernel. Each is compiled once."""
        if slots not in self._programs:
            self._programs[slots] = self.traced(slots).lower().compile()
        return self._programs[slots]

    def traced(self, slots: int | None = None) -> jax.stages.Traced:
        kernel = dataclasses.replace(self.compute.kernel, slots=slots)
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
        start = self.compute.jit(
            self.mesh, self._start, out_shardings=self._shardings, donate_argnums=0
        )
        return start(params, seed)

    @cached_property
    def state_like(self) -> State:
        """The state's shapes and shardings."""
        weights = self.network.weights
        params = {name: jax.ShapeDtypeStruct(w.shape, np.float32) for name, w in weights.items()}
        return jax.tree.map(
            lambda array, on: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on),
            jax.eval_shape(self._start, params),
            self._shardings,
        )

    @cached_property
    def _shardings(self) -> Any:
        params = self.network.shardings(self.mesh)
        progress = dict.fromkeys(jax.eval_shape(no_progress), placed(self.mesh))
        return State(params, self._in_slots(params), progress)  # type: ignore[arg-type]

    def _in_slots(self, by_name: dict[str, Any]) -> Slots:
        slots = self.optimizer.slot_names()
        return {slot: {name: by_name[name] for name in names} for slot, names in slots.items()}

    def _start(self, params: Params | None, seed: Any = None) -> State:
        params = params or self.network.init(jax.random.key(seed))
        return State(params, self._in_slots(optax.tree.zeros_like(params)), no_progress())

    def _advance(
        self, state: State, batch: Batch[Array], controls: Controls, compute: Compute
    ) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(~controls.seed), controls.step)  # Not init's key.
        loss, grads = self._gradients(state.params, batch, key, compute)
        norm = optax.tree.norm(grads)
        verdict, progress = check_step(
            state.progress,
            loss,
            norm,
            threshold=controls.spike_threshold,
            listed=controls.skip,
            new_mix=controls.new_mix,
        )
        old = (state.params, state.optimizer)
        new = self.optimizer.update(*old, grads, norm, state.progress["updates"], controls.lr)
        params, slots = optax.tree.where(verdict == SkipReason.NONE, new, old)
        metrics = Metrics(loss, norm, verdict, progress["skipped_in_a_row"])
        return State(params, slots, progress), metrics

    def _gradients(
        self, params: Params, batch: Batch[Array], key: Array, compute: Compute
    ) -> tuple[Array, Params]:
        """Of the mean over all of the batch's targets, however unevenly the passes share them."""
        targets = jnp.maximum(batch.weights.sum(), 1)

        @jax.value_and_grad
        def share(params: Params, rows: Batch[Array], numbers_B: Array) -> Array:
            keys_B = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers_B)
            nats = self.network.nats(
                params, rows, compute, scored=self.scored, dropout_keys_B=keys_B, z_loss=self.z_loss
            )
            return nats / targets

        def add_pass(total: Any, part: Any) -> tuple[Any, None]:
            loss, grads = optax.tree.add(total, share(params, *part))
            weights = self.network.weights
            return (
                loss,
                {name: constrain(grads[name], weights[name].axes) for name in grads},
            ), None

        def by_pass(array: Array) -> Array:
            # Every device's rows are dealt out to the passes, so that none has to move.
            return constrain(array.reshape(-1, self.passes, *array.shape[1:]).swapaxes(0, 1), "AB")

        parts = jax.tree.map(by_pass, (batch, jnp.arange(len(batch.inputs))))
        zero = (jnp.zeros(()), optax.tree.zeros_like(params))
        return jax.lax.scan(add_pass, zero, parts, unroll=self.passes == 1)[0]
