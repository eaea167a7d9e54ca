"""The one transformer: embeddings, a stack of blocks, and the head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxpt.config.model import LayerSpec, ModelConfig
from jaxpt.devices.mesh import as_sequences, as_tokens, shards
from jaxpt.model.attention import Attention, Cache, Context, attention_call, rotation_at
from jaxpt.model.layers import (
    Compute,
    Embedding,
    Linear,
    Mlp,
    Norm,
    Sizes,
    activate,
    cache_name,
    dropout,
    filled,
    has_part,
    layers_with,
    normal,
    scaled,
)
from jaxpt.model.loss import IMPOSSIBLE
from jaxpt.model.moe import Experts

# MERGED model.block
# One layer: attention and a feed-forward, each with its norms and residual connection.


class Block(nnx.Module):
    """It has each kind of feed-forward that the pattern has. A layer's spec says which it uses."""

    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config

        def norm(unless: str) -> Norm | None:
            return None if config.branch_norm == unless else Norm("D", sizes, config)

        self.attention_norm, self.attention_output_norm = norm("after"), norm("before")
        self.mlp_norm, self.mlp_output_norm = norm("after"), norm("before")
        self.attention = Attention(sizes, config, rngs)
        if not all(spec.experts for spec in config.layer_specs):
            self.mlp = Mlp("F", sizes, config, rngs)
        if config.experts:
            self.experts = Experts(sizes, config, rngs)

    def __call__(
        self,
        x: Array,
        context: Context,
        compute: Compute,
        drop: Callable[[Array, int], Array],
        cache: Cache | None,
    ) -> tuple[Array, Cache | None, dict[str, Array]]:
        """Each metric is a scalar, or has one for each row. Its mean over the layers is logged."""

        def residual(x: Array, site: int, norm: Any, output_norm: Any, branch: Any) -> Any:
            y, extra = branch(norm(x) if norm and not self.config.post_norm else x)
            x = _add(x, drop(output_norm(y) if output_norm else y, site))
            return norm(x) if self.config.post_norm else x, extra

        def attend(x: Array) -> Any:
            return self.attention(x, context, compute, cache)

        def feed_forward(x: Array) -> Any:
            if context.spec.experts:
                return self.experts(x, context.is_real_BT, compute)
            return self.mlp(x, compute.fp8)

        x, new_cache = residual(x, 1, self.attention_norm, self.attention_output_norm, attend)
        x, metrics = residual(x, 2, self.mlp_norm, self.mlp_output_norm, feed_forward)
        return x, new_cache, metrics

    def flops(self, seq_len: int, spec: LayerSpec) -> float:
        feed_forward = self.experts if spec.experts else self.mlp
        return self.attention.flops(seq_len, spec.window) + feed_forward.flops()

    def saved_activations(self, remat: str, spec: LayerSpec) -> list[str]:
        norms = 4 if self.config.branch_norm == "both" else 2
        return [
            *"E" * (norms if remat == "none" else 1),  # Each norm's input, or else the block's.
            *self.attention.saved_activations(remat),
            *(self.experts if spec.experts else self.mlp).saved_activations(remat),
        ]


def _add(x: Array, y: Array) -> Array:
    # On a list of tokens, like the product that gave y, which can then add x as it writes.
    return as_sequences(as_tokens(x) + as_tokens(y), len(x))


# MERGED model.depth
# Going through the layers: unrolled, or in a loop.
#
# `contexts` repeats through
# the depth. `stacked` holds each layer's `own`. Where layers differ, a stack has an entry only for
# those that have the part: the others get None for it. Each extra is stacked in the same way.

Stacks = dict[str, Any]
Layer = Callable[[Array, Context, Any], tuple[Array, Stacks]]


def unrolled(
    layer: Layer, x: Array, contexts: Sequence[Context], stacked: Any, periods: int
) -> tuple[Array, Stacks]:
    """A weight may come as a list with an array for each layer, and then so does its gradient."""
    contexts = list(contexts) * periods
    owns = _unstacked(stacked, contexts)
    extras: dict[str, list[Any]] = {}
    for n, context in enumerate(contexts):
        if n + 1 < len(owns) and shards("Z") > 1:
            x, owns[n + 1] = _gradients_together((x, owns[n + 1]))
        x, extra = layer(x, context, owns[n])
        for name, value in extra.items():
            extras.setdefault(name, []).append(value)
    return x, {name: jax.tree.map(lambda *a: jnp.stack(a), *each) for name, each in extras.items()}


def scanned(
    layer: Layer, x: Array, contexts: Sequence[Context], stacked: Any, periods: int
) -> tuple[Array, Stacks]:
    """The loop's body is one period of the pattern."""
    by_period = jax.tree.map(lambda each: each.reshape(periods, -1, *each.shape[1:]), stacked)
    x, extras = jax.lax.scan(lambda x, own: unrolled(layer, x, contexts, own, 1), x, by_period)
    return x, jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), extras)


def _unstacked(stacked: Any, contexts: Sequence[Context]) -> list[Any]:
    leaves, structure = jax.tree.flatten_with_path(stacked, lambda node: type(node) is list)
    stacks = [
        (jax.tree_util.keystr(path, simple=True, separator="."), iter(stack))
        for path, stack in leaves
    ]
    layers = ([next(s) if has_part(c.spec, name) else None for name, s in stacks] for c in contexts)
    return [jax.tree.unflatten(structure, own) for own in layers]


@jax.custom_vjp
def _gradients_together(arrays: Any) -> Any:
    """The same arrays. In the backward pass, nothing goes on until all of their gradients are in.

    That gives a layer's gradients one more layer's time to be reduced over the devices. The
    compiler would leave every reduction for the end, where no work is left to hide it behind.
    """
    return arrays


_gradients_together.defvjp(
    lambda arrays: (arrays, None), lambda _, grads: (jax.lax.optimization_barrier(grads),)
)


# MERGED model.transformer

Caches = dict[str, Cache]
"""Each is stacked over the layers that have its `cache_name`."""


class Extras(NamedTuple):
    """What the blocks give beside their output, stacked over the layers that give it."""

    cache: Caches
    metrics: dict[str, Array]


class Head(nnx.Module):
    """What stands between the last block and the logits, beyond a tied table."""

    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        if not config.tie_embeddings:
            self.weight = normal("VD", sizes, 0 if config.init == "mup" else config.init_std, rngs)
        if config.head_transform:
            self.transform = Linear("D->E", sizes, config, rngs)
            self.norm = Norm("D", sizes, config)
            self.bias = filled("V", sizes, 0)

    def __call__(self, x_BTD: Array) -> Array:
        if not self.config.head_transform:
            return x_BTD
        return self.norm(activate(self.config.activation, self.transform(x_BTD), None))

    def flops(self) -> int:
        return self.transform.flops if self.config.head_transform else 0


class Transformer(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.embed = Embedding("V", sizes, config, rngs)
        if config.positions == "learned":
            self.position = Embedding("P", sizes, config, rngs)
        if config.token_types:
            self.token_type = Embedding("Y", sizes, config, rngs)
        if config.post_norm:
            self.embed_norm = Norm("D", sizes, config)
        else:
            self.final_norm = Norm("D", sizes, config)
        self.blocks = _stacked_blocks(sizes, config, rngs())
        self.head = Head(sizes, config, rngs)

    def __call__(
        self,
        ids_BT: Array,
        positions_BT: Array,
        segments_BT: Array,
        compute: Compute,
        dropout_keys_B: Array | None = None,
        cache: Caches | None = None,
        is_real_BT: Array | None = None,
    ) -> tuple[Array, Extras]:
        """The last hidden state of each token, and the blocks' extras."""
        config, caches = self.config, cache or {}
        places_T = positions_BT[0] if caches else jnp.arange(ids_BT.shape[1])
        is_real_BT = jnp.ones(ids_BT.shape, bool) if is_real_BT is None else is_real_BT
        contexts = _contexts(config, places_T, segments_BT, is_real_BT)

        def layer(x_BTD: Array, context: Context, own: tuple[Block, Array, Caches]) -> Any:
            (block, index, caches), name = own, cache_name(context.spec)

            def drop(y: Array, branch: int) -> Array:
                return dropout(y, config.dropout, dropout_keys_B, 2 * index + branch)

            x_BTD, cache, metrics = block(x_BTD, context, compute, drop, caches.get(name))
            return x_BTD, metrics | ({name: cache} if cache else {})

        x_BTD = self._embed(ids_BT, positions_BT, compute)
        x_BTD = dropout(x_BTD, config.dropout, dropout_keys_B, 0)
        stacked = (self.blocks, jnp.arange(config.layers), caches)
        periods = config.layers // len(contexts)
        in_a_loop = periods > 1 and not compute.unroll
        layer = jax.jit(compute.checkpointed(layer, in_a_loop))  # Traced once for each kind.
        x_BTD, extras = (scanned if in_a_loop else unrolled)(
            layer, x_BTD, contexts, stacked, periods
        )
        caches = {name: extras.pop(name) for name in caches}
        return x_BTD if config.post_norm else self.final_norm(x_BTD), Extras(caches, extras)

    def _embed(self, ids_BT: Array, positions_BT: Array, compute: Compute) -> Array:
        x_BTD = self.embed(ids_BT, compute)
        if self.config.scale_embeddings:
            x_BTD = scaled(x_BTD, self.config.width**0.5)
        if self.config.positions == "learned":
            x_BTD += self.position(positions_BT, compute)
        if self.config.token_types:
            x_BTD += self.token_type.weight[0].astype(x_BTD.dtype)
        return self.embed_norm(x_BTD) if self.config.post_norm else x_BTD

    def output_layer(self, vocab_size: int) -> tuple[Array, Array | None]:
        """The output matrix and its bias. Rows that only pad the table get no probability."""
        table = (self.embed if self.config.tie_embeddings else self.head).weight[...]
        bias_V = self.head.bias[...] if self.config.head_transform else None
        if vocab_size < table.shape[-2]:
            is_real_V = jnp.arange(table.shape[-2]) < vocab_size
            bias_V = jnp.where(is_real_V, 0.0 if bias_V is None else bias_V, IMPOSSIBLE)
        return table, bias_V


def _stacked_blocks(sizes: Sizes, config: ModelConfig, key: Array) -> Block:
    """Each weight is stacked over the layers that have it."""
    keys = jax.random.split(key, config.layers)
    stack = jax.vmap(lambda key: Block(sizes, config, nnx.Rngs(key)))
    blocks = stack(keys)
    for part in ("mlp", "experts"):
        if 0 < len(layers := layers_with(config, part)) < config.layers:
            setattr(blocks, part, getattr(stack(keys[np.array(layers)]), part))
    return blocks


def _contexts(
    config: ModelConfig, places_T: Array, segments_BT: Array, is_real_BT: Array
) -> list[Context]:
    """One for each layer of the pattern."""
    kinds = {
        spec: Context(
            spec,
            places_T,
            rotation_at(places_T, spec, config.head_size),
            replace(attention_call(config, spec), segments=segments_BT),
            is_real_BT,
        )
        for spec in dict.fromkeys(config.layer_specs)
    }
    return [kinds[spec] for spec in config.layer_specs]
