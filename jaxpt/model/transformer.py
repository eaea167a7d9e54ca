"""The one transformer: embeddings, a stack of blocks, and the head."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.devices.mesh import shards
from jaxpt.model.attention import Attention, Cache, Places, rotation_at
from jaxpt.model.compute import Compute
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import ACTIVATIONS, Linear, Norm, Table, dropout, filled, normal, recomputed


class Mlp(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.activation = config.activation
        self.gate = Linear("D->F", sizes, config, rngs) if config.gated else None
        self.up = Linear("D->F", sizes, config, rngs)
        self.down = Linear("F->D", sizes, config, rngs)

    def __call__(self, x_BTD: Array, compute: Compute) -> Array:
        activate = ACTIVATIONS[self.activation]
        up, gate = self.up(x_BTD), self.gate(x_BTD) if self.gate else None

        def hidden(up: Array, gate: Array | None) -> Array:
            return activate(up) if gate is None else activate(gate) * up

        if shards("B") * shards("F") > 1:
            return self.down(recomputed(hidden)(up, gate))
        # A lone device keeps no input for `down` either. Several would gather its weight twice.
        return compute.recomputed(lambda down, *parts: down(hidden(*parts)))(self.down, up, gate)


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.attention_norm = Norm("D", sizes, config)
        self.attention = Attention(sizes, config, rngs)
        self.mlp_norm = Norm("D", sizes, config)
        self.mlp = Mlp(sizes, config, rngs)

    def __call__(
        self,
        x: Array,
        places: Places,
        compute: Compute,
        drop: Callable[[Array, int], Array],
        cache: Cache | None,
    ) -> tuple[Array, Cache | None]:
        if self.config.post_norm:
            y, cache = self.attention(x, places, compute.kernel, cache)
            x = self.attention_norm(x + drop(y, 1))
            return self.mlp_norm(x + drop(self.mlp(x, compute), 2)), cache
        y, cache = self.attention(self.attention_norm(x), places, compute.kernel, cache)
        x += drop(y, 1)
        return x + drop(self.mlp(self.mlp_norm(x), compute), 2), cache


class Head(nnx.Module):
    """What stands between the last block and the logits, beyond a tied table."""

    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        if not config.tie_embeddings:
            self.weight = normal("VD", sizes, config.init_std, rngs)
        if config.head_transform:
            self.transform = Linear("D->E", sizes, config, rngs)
            self.norm = Norm("D", sizes, config)
            self.bias = filled("V", sizes, 0)

    def __call__(self, x_BTD: Array) -> Array:
        if not self.config.head_transform:
            return x_BTD
        return self.norm(ACTIVATIONS[self.config.activation](self.transform(x_BTD)))


class Transformer(nnx.Module):
    def __init__(self, sizes: Sizes, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.embed = Table("V", sizes, config, rngs)
        if config.positions == "learned":
            self.position = Table("P", sizes, config, rngs)
        if config.token_types:
            self.token_type = Table("Y", sizes, config, rngs)
        if config.post_norm:
            self.embed_norm = Norm("D", sizes, config)
        else:
            self.final_norm = Norm("D", sizes, config)
        keys = jax.random.split(rngs(), config.layers)
        self.blocks = jax.vmap(lambda key: Block(sizes, config, nnx.Rngs(key)))(keys)
        self.head = Head(sizes, config, rngs)

    def __call__(
        self,
        ids_BT: Array,
        positions_BT: Array,
        segments_BT: Array,
        compute: Compute,
        dropout_keys_B: Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[Array, Cache | None]:
        """The last hidden state of each token, and the cache with these tokens added."""
        config = self.config
        places = Places(positions_BT, segments_BT, rotation_at(positions_BT, config))

        def layer(x_BTD: Array, own: tuple[Block, Array, Cache | None]) -> Any:
            block, index, cache = own

            def drop(y: Array, branch: int) -> Array:
                return dropout(y, config.dropout, dropout_keys_B, 2 * index + branch)

            return block(x_BTD, places, compute, drop, cache)

        x_BTD = self._embed(ids_BT, positions_BT).astype(compute.dtype)
        x_BTD = dropout(x_BTD, config.dropout, dropout_keys_B, 0)
        scan = _unrolled_scan if compute.unroll and cache is None else jax.lax.scan
        x_BTD, cache = scan(
            compute.recomputed(layer) if compute.remat else layer,
            x_BTD,
            (self.blocks, jnp.arange(config.layers), cache),
        )
        return x_BTD if config.post_norm else self.final_norm(x_BTD), cache

    def _embed(self, ids_BT: Array, positions_BT: Array) -> Array:
        x_BTD = self.embed(ids_BT)
        if self.config.positions == "learned":
            x_BTD += self.position(positions_BT)
        if self.config.token_types:
            x_BTD += self.token_type.weight[0]
        return self.embed_norm(x_BTD) if self.config.post_norm else x_BTD

    def output_layer(self, vocab_size: int) -> tuple[Array, Array | None]:
        """The output matrix and its bias. Rows that only pad the table get no probability."""
        table_VD = (self.embed if self.config.tie_embeddings else self.head).weight[...]
        bias_V = self.head.bias[...] if self.config.head_transform else None
        if vocab_size < len(table_VD):
            is_real_V = jnp.arange(len(table_VD)) < vocab_size
            bias_V = jnp.where(is_real_V, 0.0 if bias_V is None else bias_V, -1e30)
        return table_VD, bias_V


def _unrolled_scan(layer: Callable[..., Any], x: Array, stacked: Any) -> tuple[Array, None]:
    """Unlike `scan(unroll=True)`, this never stacks the activations kept for the backward pass."""
    leaves, structure = jax.tree.flatten(stacked)
    traced_once = jax.jit(layer)
    for own in zip(*map(jnp.unstack, leaves), strict=True):
        x, _ = traced_once(x, jax.tree.unflatten(structure, own))
    return x, None
