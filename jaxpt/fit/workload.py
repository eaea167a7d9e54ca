"""A training step to be fitted, and one way of fitting it."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpt.config.compute import ComputeConfig, MeshConfig
from jaxpt.config.data import DataConfig
from jaxpt.config.timeline import Timeline
from jaxpt.config.training import LogConfig, OptimizerConfig, TrainConfig
from jaxpt.data.objectives import masked_count
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network, Params
from jaxpt.optim.optimizer import Optimizer
from jaxpt.training.step import TrainStep


@dataclass(frozen=True)
class Layout:
    mesh: MeshShape
    compute: Compute
    micro_batch_size: int
    passes: int


@dataclass(frozen=True)
class Workload:
    network: Network
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    mesh: MeshConfig
    compute: ComputeConfig
    log: LogConfig = field(default_factory=LogConfig)
    missed_updates: dict[str, int] = field(default_factory=dict)

    @property
    def scored(self) -> int:
        """The most weighted targets in a row."""
        seq_len, rate = self.data.seq_len, self.data.mask_rate
        return masked_count(seq_len, rate) if rate else seq_len

    @property
    def flops_per_token(self) -> float:
        return self.network.flops_per_token(self.data.seq_len, self.scored)

    def total_flops(self, timeline: Timeline, steps: int) -> float:
        """Of a run's first `steps` steps, at the lengths that they had."""
        return sum(
            count * shape.tokens * self._flops_at(shape.seq_len)
            for shape, count in timeline.spans(steps)
        )

    def _flops_at(self, seq_len: int) -> float:
        return self.network.flops_per_token(seq_len, self.scored * seq_len // self.data.seq_len)

    @cached_property
    def state_shapes(self) -> list[Params]:
        """Of the weights, and of each field of the optimizer's state."""
        weights = self.network.weights
        params: Any = {
            name: jax.ShapeDtypeStruct(w.shape, "float32") for name, w in weights.items()
        }
        return [params, *jax.eval_shape(Optimizer(self.optimizer, weights).init, params).values()]

    def but(self, keys: dict[str, Any]) -> "Workload":
        """With other values for some keys, such as `mesh.tensor`."""
        for key, value in keys.items():
            section, name = key.split(".")
            self = replace(
                self, **{section: getattr(self, section).model_copy(update={name: value})}
            )
        return self

    def step(self, layout: Layout, machine: Machine) -> TrainStep:
        """An equal step that was asked for lately is shared, so that a sweep compiles it once."""
        optimizer = self.optimizer.model_copy(update={"lr": None})  # The step is told each rate.
        batch_tokens = self.train.batch_size * self.data.seq_len
        weights, dtype = self.network.weights, layout.compute.dtype
        step = TrainStep(
            self.network,
            Optimizer(optimizer, weights, dtype, batch_tokens, self.missed_updates),
            layout.compute,
            make_mesh(layout.mesh, machine.devices),
            batch_shape=(self.train.batch_size, self.data.seq_len),
            scored=self.scored,
            passes=layout.passes,
            z_loss=self.train.z_loss,
            logs_norms=self.log.norms,
            plugin_metrics=self.log.metrics,
        )
        return _shared(repr(step), step.mesh).setdefault("step", step)


@lru_cache(maxsize=32)
def _shared(description: str, mesh: Mesh) -> dict[str, TrainStep]:
    return {}
