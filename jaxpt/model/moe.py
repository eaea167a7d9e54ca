"""The feed-forward that is a mixture of experts, and its router. No token is dropped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpt.config.model import ExpertsConfig, ModelConfig
from jaxpt.devices.mesh import (
    as_sequences,
    as_tokens,
    constrain,
    on_each_device,
    partition,
    token_shards,
)
from jaxpt.model.layers import Context, Mlp, Saved, filled, normal, project, recomputed, scaled
from jaxpt.model.moe_dispatch import AXES, FeedForward, Tokens, Weights, mix


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs):
        assert config.experts
        self.config, self.activation = config.experts, config.activation
        self.router = Router(config, rngs)
        keys_N = jax.random.split(rngs(), self.config.count)
        self.routed = jax.vmap(lambda key: Mlp(config, rngs=nnx.Rngs(key), axis="U"))(keys_N)
        for _, weight in nnx.to_flat_state(nnx.state(self.routed)):
            weight.set_metadata(stack="N")
        self.shared = Mlp(config, rngs=rngs, axis="W") if config.shared_width else None
        self.shared_gate = filled("D", [config.width], 0) if self.config.shared_gate else None

    def __call__(self, x_BTD: Array, context: Context) -> Array:
        logits_BTN = self.router(x_BTD)
        y_BTD, chosen_BTC, gates_BTC = self._on_each_device(x_BTD, logits_BTN, context)
        self._add_router_losses(logits_BTN, chosen_BTC, context)
        if self.routed.down.bias is not None:  # No token need travel for this.
            is_chosen_BTCN = jax.nn.one_hot(chosen_BTC, self.config.count)
            gates_BTN = (gates_BTC[..., None] * is_chosen_BTCN).sum(2)
            y_BTD += project(gates_BTN.astype(y_BTD.dtype), self.routed.down.bias[...], False)
        if self.shared is None:
            return y_BTD
        shared_BTD = self.shared(x_BTD, context)
        if self.shared_gate is not None:
            gate_BT1 = jax.nn.sigmoid((x_BTD * self.shared_gate[...]).sum(-1, keepdims=True))
            shared_BTD *= gate_BT1.astype(shared_BTD.dtype)
        return y_BTD + shared_BTD

    def _on_each_device(self, x_BTD: Array, logits_BTN: Array, context: Context) -> Any:
        """The compiler cannot split a sort. Devices that split U each give a part of the sum."""
        parts = {name: getattr(self.routed, name) for name in ("gate", "up", "down")}
        weights = {name: part.weight[...] for name, part in parts.items() if part}
        if self.routed.up.bias is not None:
            weights |= {f"{name}_bias": parts[name].bias[...] for name in weights if name != "down"}
        balance_N = None if self.router.balance is None else self.router.balance[...]
        layer = FeedForward(self.activation, context.compute.grouped)
        mixed: Any = functools.partial(self._mix, layer)
        if jax.sharding.get_abstract_mesh().size > 1:
            tokens = "BT" if token_shards(*x_BTD.shape[:2]) > 1 else ""  # One text is not split.
            specs = {name: partition(AXES[name]) for name in weights}
            mixed = on_each_device(
                mixed,
                in_specs=(partition(tokens), partition(tokens), partition(""), specs),
                out_specs=(partition(f"U{tokens}"), partition(tokens), partition(tokens)),
            )
        y_UBTD, chosen_BTC, gates_BTC = mixed(x_BTD, logits_BTN, balance_N, weights)
        return constrain(y_UBTD.sum(0), "BTD"), chosen_BTC, gates_BTC

    def _mix(
        self, layer: FeedForward, x_BTD: Array, logits_BTN: Array, balance_N: Any, weights: Weights
    ) -> Any:
        choices = choose(logits_BTN.reshape(-1, self.config.count), self.config, balance_N)
        y_TD = mix(layer, weights, Tokens(x_BTD.reshape(-1, x_BTD.shape[-1]), *choices))
        return y_TD.reshape(1, *x_BTD.shape), *(x.reshape(*x_BTD.shape[:2], -1) for x in choices)

    def _add_router_losses(self, logits_BTN: Array, chosen_BTC: Array, context: Context) -> None:
        """Each is a sequence's own, so that micro-batches do not change it. Padding is left out."""
        config, is_real_BT = self.config, context.is_real
        share_BT = is_real_BT / jnp.maximum(is_real_BT.sum(1, keepdims=True), 1)
        is_chosen_BTN = (chosen_BTC[..., None] == jnp.arange(config.count)).any(2)
        goes_BTN = is_chosen_BTN & is_real_BT[..., None]
        load_BN = (share_BT[..., None] * goes_BTN).sum(1) / config.active
        probability_BTN = jax.nn.softmax(_log_scores(logits_BTN, config))
        probability_BN = (share_BT[..., None] * probability_BTN).sum(1)
        balance_B = config.count * (load_BN * probability_BN).sum(-1)
        z_B = (share_BT * jax.nn.logsumexp(logits_BTN, -1) ** 2).sum(1)
        context.add_loss("balance_loss", balance_B, config.balance)
        context.add_loss("router_z_loss", z_B, config.z_loss)
        context.add_to_total("tokens", goes_BTN.sum((0, 1), dtype=jnp.float32))

    def after_step(self, totals: dict[str, Array]) -> dict[str, Array]:
        """Moves the balancing bias by the whole batch's loads. A load of 1 is an even share."""
        tokens_N = totals["tokens"]
        loads_N = tokens_N * self.config.count / jnp.maximum(tokens_N.sum(), 1)
        if (bias := self.router.balance) is not None and (rate := self.config.bias_rate):
            # The least is the published rate, which alone leaves a short run's loads uneven.
            rate_N = jnp.clip(0.02 * abs(loads_N - 1), 0.001, 0.01) if rate == "auto" else rate
            too_few_N = jnp.sign(tokens_N.sum() - self.config.count * tokens_N)
            bias[...] += rate_N * too_few_N
        return {"expert_load_max": loads_N.max(), "expert_load_min": loads_N.min()}

    def flops(self, seq_len: int, window: int | None) -> float:
        shared = self.shared.flops(seq_len, window) if self.shared else 0
        return self.router.flops + self.config.active * self.routed.flops(seq_len, window) + shared

    def saved_activations(self, remat: str) -> Saved:
        if remat != "none":
            return Saved()
        shared = self.shared.saved_activations(remat) if self.shared else Saved()
        router = 4 * self.config.count  # Two float32 arrays, counted as four narrow ones.
        projections = 2 if self.routed.gate else 1
        return Saved(
            whole=self.routed.width + router + shared.whole,
            split=shared.split,
            routed=self.config.active * projections * self.routed.hidden_width,
        )

    def empty_cache(self, length: int, dtype: str) -> None:
        """It looks at one token at a time, so it keeps nothing."""


class Router(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        count = config.axis_sizes["R"]
        self.weight = normal("D->R", [config.width, count], config.init_std, rngs)
        self.bias = filled("R", [count], 0) if config.bias is True else None
        is_sigmoid = config.experts and config.experts.router == "sigmoid"
        self.balance = nnx.Variable(jnp.zeros(count), axes="R") if is_sigmoid else None
        """Added to the scores that experts are chosen by. No gradient trains it."""
        self.flops = 6 * config.width * count

    @recomputed
    def __call__(self, x_BTD: Array) -> Array:
        """A logit for each expert, in float32. In bfloat16, close ones would tie."""
        x = as_tokens(x_BTD).astype(jnp.float32)
        logits = jnp.matmul(x, self.weight[...], precision="highest")
        if self.bias is not None:
            logits += self.bias[...]
        return constrain(as_sequences(logits, len(x_BTD)), "BTR")


def choose(
    logits_TN: Array, config: ExpertsConfig, balance_N: Array | None = None
) -> tuple[Array, Array]:
    """Each token's C active experts, and the weight of each."""
    ranks_TN = logits_TN if balance_N is None else jax.nn.sigmoid(logits_TN) + balance_N
    ranks_TN = _in_best_groups(jax.lax.stop_gradient(ranks_TN), config)
    _, chosen_TC = jax.lax.top_k(ranks_TN, config.active)
    # A masked sum and not a gather, whose gradient would be a scatter.
    is_chosen_TCN = chosen_TC[..., None] == jnp.arange(config.count)
    logs_TC = _log_scores(jnp.where(is_chosen_TCN, logits_TN[:, None], 0).sum(-1), config)
    if config.renormalize or config.router == "softmax":
        logs_TC -= jax.nn.logsumexp(logs_TC if config.renormalize else logits_TN, -1, keepdims=True)
    return chosen_TC, scaled(jnp.exp(logs_TC), config.scale)


def _log_scores(logits: Array, config: ExpertsConfig) -> Array:
    """Before any are scaled to sum to 1."""
    return jax.nn.log_sigmoid(logits) if config.router == "sigmoid" else logits


def _in_best_groups(ranks_TN: Array, config: ExpertsConfig) -> Array:
    """With each expert outside a token's best groups ranked last."""
    if config.active_groups == config.groups:
        return ranks_TN
    ranks_TGN = ranks_TN.reshape(len(ranks_TN), config.groups, -1)
    _, best = jax.lax.top_k(jax.lax.top_k(ranks_TGN, 2)[0].sum(-1), config.active_groups)
    is_best_TG = (best[..., None] == jnp.arange(config.groups)).any(1)
    return jnp.where(is_best_TG[..., None], ranks_TGN, -jnp.inf).reshape(ranks_TN.shape)
