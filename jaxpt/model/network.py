"""The transformer as pure functions of a flat dictionary of named weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxpt.config import plugins
from jaxpt.config.model import ModelConfig
from jaxpt.config.training import WeightKind
from jaxpt.data.objectives import Batch
from jaxpt.devices.mesh import placed, shards
from jaxpt.kernels.attention import AttentionCall
from jaxpt.model import moe
from jaxpt.model.attention import Cache, attention_call
from jaxpt.model.layers import Compute, Sizes, axis_sizes, cache_name, layers_with, per_device
from jaxpt.model.loss import cross_entropy, log_probabilities, logits_of
from jaxpt.model.transformer import Caches, Transformer

Params = dict[str, Array]

VOCAB_MULTIPLE = 128  # Suits the matrix units and any usual mesh. Checkpoints depend on it.


class Weight(NamedTuple):
    """What there is to know about a weight without making it."""

    shape: tuple[int, ...]
    stack: str
    """The leading axes along which it holds one such weight after another: "L" in a block, and
    "LN" for its experts."""
    own: str
    """The other axes. A projection's have an arrow between inputs and outputs: "D->HK"."""

    @property
    def axes(self) -> str:
        return self.stack + self.own.replace("->", "")

    @property
    def is_table(self) -> bool:
        """Whether it has a vector for each token: the embeddings, or the output matrix."""
        return self.axes == "VD"

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """A projection's inputs and outputs."""
        own, split = self.shape[len(self.stack) :], self.own.index("->")
        return math.prod(own[:split]), math.prod(own[split:])

    @property
    def kind(self) -> WeightKind:
        if "->" in self.own:
            return "matrices"
        return "embeddings" if len(self.own) == 2 and self.own[1] == "D" else "vectors"


@dataclass(frozen=True)
class Network:
    config: ModelConfig
    """Its `max_positions` must be set."""
    vocab_size: int
    plugins_version: int = field(default_factory=plugins.version)

    @property
    def context(self) -> int:
        return self.sizes["P"]

    @property
    def longest_text(self) -> int:
        """Rotary angles go on past the context that they were trained on. A table does not."""
        return self.context if self.config.positions == "learned" else 2**24

    @cached_property
    def sizes(self) -> Sizes:
        return axis_sizes(self.config, -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)

    @cached_property
    def _skeleton(self) -> Transformer:
        return jax.eval_shape(lambda: Transformer(self.sizes, self.config, nnx.Rngs(0)))

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {
            name: Weight(
                param.shape, "LN"[: param.ndim - len(param.axes.replace("->", ""))], param.axes
            )
            for name, param in _named(self._skeleton).items()
        }

    def real_shape(self, name: str) -> tuple[int, ...]:
        """A weight's shape without the rows that pad the vocabulary."""
        weight = self.weights[name]
        sizes = zip(weight.axes, weight.shape, strict=True)
        return tuple(self.vocab_size if axis == "V" else size for axis, size in sizes)

    @property
    def attention_calls(self) -> list[AttentionCall]:
        specs = self.config.layer_specs
        return list(dict.fromkeys(attention_call(self.config, spec) for spec in specs))

    @property
    def parameters(self) -> int:
        return sum(math.prod(self.real_shape(name)) for name in self.weights)

    @property
    def active_parameters(self) -> int:
        """Those that one token meets: all but the experts that it does not go to."""
        if not (experts := self.config.experts):
            return self.parameters
        one = sum(math.prod(w.shape) for w in self.weights.values() if "N" in w.stack)
        return self.parameters - one // experts.count * (experts.count - experts.active)

    def flops_per_token(self, seq_len: int, scored: int) -> float:
        """Forward and backward, with causal attention at half and nothing recomputed."""
        config, model, pattern = self.config, self._skeleton, self.config.layer_specs
        block = sum(model.blocks.flops(seq_len, spec) for spec in pattern) / len(pattern)
        logits = 6 * self.vocab_size * config.width * scored / seq_len
        return config.layers * block + model.head.flops() + logits

    def saved_activations(self, remat: str) -> list[list[str]]:
        """For each block, the axes of each array that it keeps for a token's backward pass."""
        blocks = self._skeleton.blocks
        return [blocks.saved_activations(remat, spec) for spec in self.config.all_layer_specs]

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

    def loss(
        self,
        params: Params,
        batch: Batch[Array],
        compute: Compute,
        *,
        scored: int,
        dropout_keys_B: Array | None = None,
        z_loss: float = 0.0,
    ) -> tuple[Array, dict[str, Array]]:
        """The weighted sum of the targets' losses, and the sums that `metrics` takes.

        The routers' losses and the z-loss are in its gradient, and not in its value. No row may
        have more than `scored` weighted targets.
        """
        model, config = self.bind(params), self.config
        # Padding is a last segment with no targets.
        last_B1 = jnp.where(batch.weights > 0, batch.segments, -1).max(1, keepdims=True)
        inputs = (batch.inputs, batch.positions, batch.segments)
        x_BTD, extras = model(*inputs, compute, dropout_keys_B, None, batch.segments <= last_B1)
        targets_BT, weights_BT = batch.targets, batch.weights
        scored += -scored % shards("T")
        if scored < targets_BT.shape[1]:
            chosen_BT = jnp.argsort(-weights_BT, axis=1)[:, :scored]
            take = jax.vmap(lambda row, chosen: row[chosen])
            x_BTD, targets_BT, weights_BT = (take(a, chosen_BT) for a in (x_BTD, *batch[1:3]))
        table, bias_V = model.output_layer(self.vocab_size)
        output = (model.head(x_BTD), per_device(table, *targets_BT.shape), bias_V)
        options = (z_loss, compute.logits_at_once, config.logit_cap)
        loss = cross_entropy(*output, targets_BT, weights_BT, *options)
        sums = {
            name: each if name == moe.LOADS else (each.mean(0) * weights_BT.sum(1)).sum()
            for name, each in extras.metrics.items()
        }
        if config.experts:
            penalty = moe.penalty(sums, config.experts)
            loss += penalty - jax.lax.stop_gradient(penalty)
        return loss, sums

    def log_probabilities(
        self, params: Params, batch: Batch[Array], places_BT: Array, compute: Compute
    ) -> tuple[Array, Array]:
        """Of each target, as predicted at its place in the row; and whether it is the likeliest.

        A row's weighted targets come first. Several may have the same place.
        """
        model = self.bind(params)
        x_BTD, _ = model(batch.inputs, batch.positions, batch.segments, compute)
        x_BTD = model.head(jax.vmap(lambda row, places: row[places])(x_BTD, places_BT))
        table, bias_V = model.output_layer(self.vocab_size)
        targets_BT = jnp.where(batch.weights > 0, batch.targets, -1)
        options = (compute.logits_at_once, self.config.logit_cap)
        table = per_device(table, *targets_BT.shape)
        return log_probabilities(x_BTD, table, bias_V, targets_BT, *options)

    def metrics(self, sums: dict[str, Array]) -> dict[str, Array]:
        """Scalars to log, from the sums of `loss` over a batch whose weights add up to 1."""
        means = {name: each for name, each in sums.items() if name != moe.LOADS}
        return means | (moe.extreme_loads(sums[moe.LOADS]) if self.config.experts else {})

    def logits(
        self, params: Params, ids_T: Array, start: Array, cache: Caches | None, compute: Compute
    ) -> tuple[Array, Caches]:
        """The logits of one text, or of its tokens from `start` on if `cache` has those before."""
        model = self.bind(params)
        positions_BT = start + jnp.arange(len(ids_T))[None]
        segments_BT = jnp.zeros_like(positions_BT)
        x_BTD, extras = model(ids_T[None], positions_BT, segments_BT, compute, cache=cache)
        table_VD, bias_V = model.output_layer(self.vocab_size)
        logits_BTV = logits_of(model.head(x_BTD), table_VD[None], bias_V, self.config.logit_cap)
        return logits_BTV[0, :, : self.vocab_size], extras.cache

    def empty_cache(self, length: int, dtype: str) -> Caches:
        config, caches = self.config, {}
        for spec in config.layer_specs:
            name, room = cache_name(spec), min(length, spec.window or length)
            shape = (len(layers_with(config, name)), 1, room, config.kv_heads, config.head_size)
            zeros: Any = np.zeros(shape, jnp.dtype(dtype))
            caches[name] = Cache(zeros, zeros)
        return caches


def _named(model: Transformer) -> dict[str, Any]:
    return {".".join(map(str, path)): param for path, param in nnx.to_flat_state(nnx.state(model))}
