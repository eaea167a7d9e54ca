"""The transformer as pure functions of a flat dictionary of named weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxpt.config.model import ModelConfig
from jaxpt.config.training import WeightKind
from jaxpt.data.batch import Batch
from jaxpt.devices.mesh import placed
from jaxpt.model.attention import Cache
from jaxpt.model.compute import Compute
from jaxpt.model.geometry import Sizes, axis_sizes
from jaxpt.model.loss import cross_entropy, logits_of
from jaxpt.model.transformer import Transformer

Params = dict[str, Array]

VOCAB_MULTIPLE = 128  # Suits the matrix units and any usual mesh. Checkpoints depend on it.


class Weight(NamedTuple):
    """What there is to know about a weight without making it."""

    shape: tuple[int, ...]
    signature: str
    """Its axes. A projection's has an arrow between inputs and outputs: "LD->HK"."""

    @property
    def axes(self) -> str:
        return self.signature.replace("->", "")

    @property
    def kind(self) -> WeightKind:
        if "->" in self.signature:
            return "matrices"
        return "embeddings" if self.signature in ("VD", "PD", "YD") else "vectors"


@dataclass(frozen=True)
class Network:
    config: ModelConfig
    """Its `max_positions` must be set."""
    vocab_size: int

    @property
    def context(self) -> int:
        return self.sizes["P"]

    @cached_property
    def sizes(self) -> Sizes:
        return axis_sizes(self.config, -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)

    @cached_property
    def _skeleton(self) -> Transformer:
        return jax.eval_shape(lambda: Transformer(self.sizes, self.config, nnx.Rngs(0)))

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {
            name: Weight(param.shape, ("L" if name.startswith("blocks.") else "") + param.axes)
            for name, param in _named(self._skeleton).items()
        }

    def real_shape(self, name: str) -> tuple[int, ...]:
        """A weight's shape without the rows that pad the vocabulary."""
        shape, signature = self.weights[name]
        return (self.vocab_size, *shape[1:]) if signature.startswith("V") else shape

    @property
    def parameters(self) -> int:
        return sum(math.prod(self.real_shape(name)) for name in self.weights)

    def flops_per_token(self, seq_len: int, scored: int) -> float:
        """Forward and backward, with causal attention at half and nothing recomputed."""
        config = self.config
        matrices = sum(math.prod(w.shape) for w in self.weights.values() if w.kind == "matrices")
        head = self.vocab_size * config.width * scored / seq_len
        attention = config.layers * config.heads * config.head_size * seq_len
        return 6 * (matrices + head + attention * (1 if config.causal else 2))

    def init(self, key: Array) -> Params:
        model = Transformer(self.sizes, self.config, nnx.Rngs(key))
        return {name: param[...] for name, param in _named(model).items()}

    def shardings(self, mesh: Mesh) -> dict[str, NamedSharding]:
        return {name: placed(mesh, weight.axes) for name, weight in self.weights.items()}

    def place(self, read: Callable[[str], np.ndarray], mesh: Mesh) -> Params:
        """Put existing weights on the mesh, one at a time."""

        def placed_weight(name: str, weight: Weight) -> Array:
            values = read(name)
            if missing := weight.shape[0] - len(values):
                values = np.pad(values, [(0, missing), (0, 0)][: values.ndim])
            sharding = placed(mesh, weight.axes)
            return jax.make_array_from_callback(weight.shape, sharding, values.__getitem__)

        return {name: placed_weight(name, weight) for name, weight in self.weights.items()}

    def bind(self, params: Params) -> Transformer:
        graph, state = nnx.split(self._skeleton)
        return nnx.merge(graph, nnx.map_state(lambda path, _: params[".".join(path)], state))

    def nats(
        self,
        params: Params,
        batch: Batch[Array],
        compute: Compute,
        *,
        scored: int,
        dropout_keys_B: Array | None = None,
        z_loss: float = 0.0,
    ) -> Array:
        """The summed loss of a batch in which no row has more than `scored` weighted targets."""
        model = self.bind(params)
        x_BTD, _ = model(batch.inputs, batch.positions, batch.segments, compute, dropout_keys_B)
        targets_BT, weights_BT = batch.targets, batch.weights
        if scored < targets_BT.shape[1]:
            chosen_BT = jnp.argsort(-weights_BT, axis=1)[:, :scored]
            take = jax.vmap(lambda row, chosen: row[chosen])
            x_BTD, targets_BT, weights_BT = (take(a, chosen_BT) for a in (x_BTD, *batch[1:3]))
        output = model.output_layer(self.vocab_size)
        return cross_entropy(
            model.head(x_BTD), *output, targets_BT, weights_BT, z_loss, compute.logits_at_once
        )

    def logits(
        self, params: Params, ids_T: Array, start: Array, cache: Cache | None, compute: Compute
    ) -> tuple[Array, Cache | None]:
        """The logits of one text, or of its tokens from `start` on if `cache` has those before."""
        model = self.bind(params)
        positions_BT = start + jnp.arange(len(ids_T))[None]
        segments_BT = jnp.zeros_like(positions_BT)
        x_BTD, cache = model(ids_T[None], positions_BT, segments_BT, compute, cache=cache)
        logits_BTV = logits_of(model.head(x_BTD), *model.output_layer(self.vocab_size))
        return logits_BTV[0, :, : self.vocab_size], cache

    def empty_cache(self, length: int, dtype: str) -> Cache:
        shape = (self.config.layers, 1, length, self.config.kv_heads, self.config.head_size)
        zeros: Any = np.zeros(shape, jnp.dtype(dtype))
        return Cache(zeros, zeros)


def _named(model: Transformer) -> dict[str, Any]:
    return {".".join(map(str, path)): param for path, param in nnx.to_flat_state(nnx.state(model))}
