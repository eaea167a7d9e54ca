"""The one transformer: embeddings, a stack of blocks, and the head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ModelConfig
from jaxpt.kernels.kernel import Mask
from jaxpt.model.attention import Cache, Context
from jaxpt.model.block import Block, Extras, layer_pattern
from jaxpt.model.compute import Compute
from jaxpt.model.depth import scanned, unrolled
from jaxpt.model.geometry import Sizes
from jaxpt.model.layers import Embedding, Linear, Norm, dropout, filled, normal
from jaxpt.model.mlp import ACTIVATIONS
from jaxpt.model.rotary import rotation_at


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
    ) -> tuple[Array, Extras]:
        """The last hidden state of each token, and the blocks' extras, stacked by layer."""
        config = self.config
        places_T = jnp.arange(ids_BT.shape[1]) if cache is None else positions_BT[0]
        rotation = rotation_at(places_T, config)
        contexts = [
            Context(
                places_T,
                rotation if spec.rotary else None,
                Mask(config.causal, spec.window, segments_BT),
            )
            for spec in layer_pattern(config)
        ]

        def layer(x_BTD: Array, context: Context, own: tuple[Block, Array, Cache | None]) -> Any:
            block, index, cache = own

            def drop(y: Array, branch: int) -> Array:
                return dropout(y, config.dropout, dropout_keys_B, 2 * index + branch)

            return block(x_BTD, context, compute.kernel, drop, cache)

        x_BTD = self._embed(ids_BT, positions_BT, compute)
        x_BTD = dropout(x_BTD, config.dropout, dropout_keys_B, 0)
        stacked = (self.blocks, jnp.arange(config.layers), cache)
        layer = jax.jit(compute.checkpointed(layer))  # Traced once, however often it is called.
        x_BTD, extras = (unrolled if compute.unroll else scanned)(layer, x_BTD, contexts, stacked)
        return x_BTD if config.post_norm else self.final_norm(x_BTD), extras

    def _embed(self, ids_BT: Array, positions_BT: Array, compute: Compute) -> Array:
        x_BTD = self.embed(ids_BT, compute)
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
            bias_V = jnp.where(is_real_V, 0.0 if bias_V is None else bias_V, -1e30)
        return table, bias_V
