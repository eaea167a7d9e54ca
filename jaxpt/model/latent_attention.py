"""Multi-head latent attention: all heads' keys and values come from one narrow latent, C wide.

A query or a key has a plain part and then a rotated one. The rotated part of a key is shared by
the heads, and comes straight from the input. Sampling keeps only that and the latent.
"""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxpt.config.model import LayerSpec, ModelConfig
from jaxpt.kernels.attention import KEPT_FOR_BACKWARD, AttentionCall, plain_attention
from jaxpt.model.attention import Cache, call_in, keys_seen, projection_flops, rotate, with_cache
from jaxpt.model.layers import Context, Linear, Norm, Saved

LATENT_EPS = 1e-6  # transformers has this in the latents' norms, whatever the model's own is.


class LatentAttention(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs):
        assert config.latent
        self.config, self.sizes = config, config.latent
        rank, query_rank, value_size = self.sizes.rank, self.sizes.query_rank, self.sizes.value_size
        self.plain_size = config.head_size - self.sizes.rope_size
        own = config.model_copy(update={"bias": False, "norm": "rms", "norm_eps": LATENT_EPS})
        if query_rank:
            self.query_latent = Linear("D->C", own, rngs, C=query_rank)
            self.query_latent_norm = Norm("C", own, C=query_rank)
            self.query_from_latent = Linear("C->HK", own, rngs, C=query_rank)
        else:
            self.query = Linear("D->HK", own, rngs)
        self.latent = Linear("D->C", own, rngs, C=rank)
        self.latent_norm = Norm("C", own, C=rank)
        self.rotary_key = Linear("D->K", own, rngs, K=self.sizes.rope_size)
        self.key = Linear("C->HK", own, rngs, C=rank, K=self.plain_size)
        self.value = Linear("C->HK", own, rngs, C=rank, K=value_size)
        self.output = Linear("HK->D", own, rngs, K=value_size)

    def __call__(self, x_BTD: Array, context: Context) -> Array:
        in_fp8 = context.compute.fp8
        q_plain, q_rotary = jnp.split(self._queries(x_BTD, in_fp8), [self.plain_size], -1)
        q_rotary = self._rotate(q_rotary, context)
        k_rotary = self._rotate(self.rotary_key(x_BTD, in_fp8)[:, :, None], context)
        latent_BTC = self.latent_norm(self.latent(x_BTD, in_fp8))
        attend = self._attend_by_head if context.cache is None else self._attend_to_latents
        y_BTHK = attend(q_plain, q_rotary, latent_BTC, k_rotary, context)
        return checkpoint_name(self.output(y_BTHK, in_fp8), KEPT_FOR_BACKWARD)

    def _queries(self, x_BTD: Array, in_fp8: bool) -> Array:
        if not self.sizes.query_rank:
            return self.query(x_BTD, in_fp8)
        latent_BTC = self.query_latent_norm(self.query_latent(x_BTD, in_fp8))
        return self.query_from_latent(latent_BTC, in_fp8)

    def _rotate(self, x_BTHK: Array, context: Context) -> Array:
        if not context.rotation:
            return x_BTHK
        if self.sizes.interleaved:  # Queries and keys are reordered alike, so no score changes.
            x_BTHK = x_BTHK.reshape(*x_BTHK.shape[:-1], -1, 2).mT.reshape(x_BTHK.shape)
        return rotate(x_BTHK, context.rotation, context.compute.fuses)

    def _attend_by_head(
        self, q_plain: Array, q_rotary: Array, latent_BTC: Array, k_rotary: Array, context: Context
    ) -> Array:
        """In training, each head gets its own keys and values, as any kernel takes them."""
        compute = context.compute
        q = jnp.concatenate([q_plain, q_rotary], -1)
        k_plain, v = self.key(latent_BTC, compute.fp8), self.value(latent_BTC, compute.fp8)
        k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rotary, q_rotary.shape)], -1)
        q, k, v = (checkpoint_name(each, KEPT_FOR_BACKWARD) for each in (q, k, v))
        call = replace(self.kernel_call(context.layer), segments=context.segments)
        return compute.kernel(q, k, v, call)

    def _attend_to_latents(
        self, q_plain: Array, q_rotary: Array, latent_BTC: Array, k_rotary: Array, context: Context
    ) -> Array:
        """In sampling, the keys' matrix goes on the queries, and the values' on the result."""
        call = self.kernel_call(context.layer)
        call = replace(call, scale=call.scale or self.config.head_size**-0.5)
        k_rotary, latent_BS1C, visible = with_cache(k_rotary, latent_BTC[:, :, None], call, context)
        key_CHK, value_CHK = (_matrix(each, latent_BTC.dtype) for each in (self.key, self.value))
        q = jnp.concatenate([jnp.einsum("BTHK,CHK->BTHC", q_plain, key_CHK), q_rotary], -1)
        k = jnp.concatenate([latent_BS1C, k_rotary], -1)
        y_BTHC = plain_attention(q, k, latent_BS1C, call, visible)
        return jnp.einsum("BTHC,CHK->BTHK", y_BTHC, value_CHK)

    def kernel_call(self, layer: LayerSpec) -> AttentionCall:
        size = self.sizes.value_size
        call = call_in(layer, self.config)
        return call if size == self.config.head_size else replace(call, value_size=size)

    def flops(self, seq_len: int, window: int | None) -> float:
        config = self.config
        widths = config.heads * (config.head_size + self.sizes.value_size)
        return projection_flops(self) + 6 * widths * keys_seen(config, seq_len, window)

    def saved_activations(self, remat: str) -> Saved:
        """As attention's, and each latent before its norm and after."""
        if remat == "full":
            return Saved()
        config, sizes = self.config, self.sizes
        latents = 2 * (sizes.rank + (sizes.query_rank or 0)) if remat == "none" else 0
        widest = max(config.head_size, sizes.value_size)  # A kernel may pad the values.
        return Saved(whole=config.width + latents, split=config.heads * (4 * widest))

    def empty_cache(self, length: int, dtype: str) -> Cache:
        """Its keys are the rotated parts, and its values are the latents."""
        sizes = (self.sizes.rope_size, self.sizes.rank)
        keys, latents = (jnp.zeros((1, length, 1, size), dtype) for size in sizes)
        return Cache(keys, latents, jnp.full((1, length), -1, jnp.int32))


def _matrix(linear: Linear, dtype: jnp.dtype) -> Array:
    """What a projection with no bias multiplies by, its adapter included."""
    weight = linear.weight[...].astype(dtype)
    return linear(jnp.eye(len(weight), dtype=dtype)[None])[0] if linear.lora else weight
