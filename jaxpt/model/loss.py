"""The loss: cross-entropy, a chunk of tokens at a time, so that no device holds all logits.

In the chunks, Z has one entry for each device, and T runs over that device's tokens.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.config import plugins
from jaxpt.data.objectives import Batch
from jaxpt.devices.mesh import (
    as_sequences,
    as_tokens,
    ceil_div,
    constrain,
    power_of_two_below,
    round_up,
    shards,
)
from jaxpt.kernels.matmul import transposed_matmul
from jaxpt.model.layers import Stacks, per_device
from jaxpt.model.sampled_softmax import Sample
from jaxpt.model.transformer import Transformer, biased_and_capped, check_metrics
from jaxpt.runs.folder import PARTS_KEYS

Metrics = dict[str, Any]
TOTALS = "totals"
"""Among a loss's metrics: what the parts' `after_step` needs, if any has one. It is not logged."""


def cross_entropy(model: Transformer, batch: Batch[Array]) -> tuple[Array, Metrics]:
    """The mean over the targets, in nats, plus the z-loss and the losses that the parts add.

    A teacher's divergence takes its share of it. Among the metrics, `loss` is the cross-entropy
    alone. With a sample of the vocabulary in use, both are estimates.
    """
    batch = Batch(*map(jnp.asarray, batch))
    # Padding is a last segment with no targets.
    last_B1 = jnp.where(batch.weights > 0, batch.segments, -1).max(1, keepdims=True)
    x_BTD, extras = model.hidden_states(
        batch.inputs, batch.positions, batch.segments, is_real_BT=batch.segments <= last_B1
    )
    scored = _scored_only(model.max_targets, batch.weights)
    targets_BT, weights_BT = scored(batch.targets), scored(batch.weights) / total_weight(batch)
    cap, z_loss, teacher = model.config.logit_cap, model.z_loss, model.teacher

    def of_chunk(products_ZTV: Array, bias_V: Any, own_ZT: Any, per_token: Any, whole: Any) -> Any:
        targets_ZT, weights_ZT, teachers_x_ZTD = per_token
        # The ids past `model.vocab_size` only pad the table, and have a logit of -1e30.
        logits_ZTV = biased_and_capped(products_ZTV, bias_V, cap)
        if isinstance(whole, Sample):
            own_ZT = biased_and_capped(own_ZT, None, cap)
            logits_ZTV, targets_ZT = whole.corrected(logits_ZTV, own_ZT, targets_ZT)
        nll_ZT, log_z_ZT = _nll_and_log_z(logits_ZTV, targets_ZT)
        loss_ZT, metrics = nll_ZT, {"loss": nll_ZT}
        if teacher:
            kl_ZT = metrics["distill_loss"] = teacher.divergence(logits_ZTV, teachers_x_ZTD, *whole)
            loss_ZT = (1 - teacher.weight) * nll_ZT + teacher.weight * kl_ZT
        if z_loss:
            loss_ZT += z_loss * log_z_ZT**2
        return jax.tree.map(lambda each_ZT: (weights_ZT * each_ZT).sum(-1), (loss_ZT, metrics))

    # The logits' gradients are formed before any loss scale reaches them, so they need their own.
    gain = 256 / jnp.maximum(weights_BT.max(), 1e-30) if x_BTD.dtype == jnp.float16 else 1
    teachers_x_BTD = teachers_output = None
    if teacher:
        teachers_x_BTD, teachers_output = teacher.read(batch, scored, after_BTD=x_BTD)
    summed = functools.partial(
        sum_in_chunks,
        of_chunk,
        model.compute.logits_at_once // (2 if teacher else 1),  # A chunk has its logits too.
        per_token=(targets_BT, gain * weights_BT, teachers_x_BTD),
    )

    def exact(x_BTD: Array, table_ZVD: Array, bias_V: Array | None) -> Any:
        return summed(x_BTD, table_ZVD, bias_V, None, whole=teachers_output)

    def sampled(x_BTD: Array, table_ZVD: Array, bias_V: Array | None) -> Any:
        rows_ZSD, bias_S, own_BT = model.sample.output_layer(table_ZVD, bias_V, x_BTD, targets_BT)
        return summed(x_BTD, rows_ZSD, bias_S, own_BT, whole=model.sample)

    table, bias_V = model.output_layer()
    x_BTD, table_ZVD = model.head(scored(x_BTD)), per_device(table, *targets_BT.shape)
    if model.sample:
        x_BTD = constrain(x_BTD, "BTD")  # Or the compiler lays the blocks' gradients out anew.
        sums = jax.lax.cond(model.sample.is_used, sampled, exact, x_BTD, table_ZVD, bias_V)
    else:
        sums = exact(x_BTD, table_ZVD, bias_V)
    loss, metrics = jax.tree.map(lambda total: total / gain, sums)
    if _what_needs_it(model, extras):  # So that `plugin_loss` sees that it was called.
        metrics[TOTALS] = {}
    shares_B = weights_BT.sum(1)  # A sequence counts by its targets.
    logged = defaultdict(list)  # Two parts may log under one name.
    for id_, by_layer in extras.items():
        if id_.kind == "loss":
            loss += (by_layer.mean(0) * shares_B).sum()
        elif id_.kind == "metric":
            logged[id_.name].append(by_layer)
        else:
            metrics.setdefault(TOTALS, {})[id_] = by_layer
    for name, stacks in logged.items():
        metrics[name] = (jnp.concatenate(stacks).mean(0) * shares_B).sum()
    return loss, metrics


def total_weight(batch: Batch[Array]) -> Array:
    """What a mean over the targets is divided by. A batch may have none."""
    total = batch.weights.sum()
    return jnp.where(total > 0, total, 1)


def _scored_only(most: int | None, weights_BT: Array) -> Callable[[Array], Array]:
    """What picks the positions that need logits. A masked model has few targets."""
    if not most or (count := round_up(most, shards("T"))) >= weights_BT.shape[1]:
        return lambda array_BT: array_BT
    return functools.partial(_at, indices_BT=jnp.argsort(-weights_BT, axis=1)[:, :count])


def _at(array_BT: Array, indices_BT: Array) -> Array:
    return jax.vmap(lambda sequence, indices: sequence[indices])(array_BT, indices_BT)


@dataclass(frozen=True, eq=False)
class Teacher:
    """A model to learn from. It reads the student's batch, with the same document masks."""

    model: Transformer
    weight: float
    temperature: float

    def read(
        self, batch: Batch[Array], scored: Callable[[Array], Array], after_BTD: Array
    ) -> tuple[Array, Any]:
        """Its last hidden states, and the output layer that makes logits of them.

        On a CPU it waits for the student's: two loops with collectives may hang side by side.
        """
        ids_BT = batch.inputs
        if self.model.compute.kernel.chip.platform == "cpu":
            ids_BT = jnp.where(jnp.isnan(after_BTD[..., 0]), 0, ids_BT)  # A NaN is lost anyway.
        x_BTD, _ = self.model.hidden_states(ids_BT, batch.positions, batch.segments)
        x_BTD = self.model.head(scored(x_BTD))
        table, bias_V = self.model.output_layer()
        return x_BTD, (per_device(table, *x_BTD.shape[:2]), bias_V)

    def divergence(self, logits_ZTV: Array, x_ZTD: Array, table_ZVD: Array, bias_V: Any) -> Array:
        """Each token's KL(teacher ‖ student), times the temperature squared."""
        cap = self.model.config.logit_cap
        own_ZTV = biased_and_capped(_products(x_ZTD, table_ZVD), bias_V, cap)
        log_p_ZTV = jax.nn.log_softmax(own_ZTV / self.temperature)
        log_q_ZTV = jax.nn.log_softmax(logits_ZTV / self.temperature)
        return self.temperature**2 * (jnp.exp(log_p_ZTV) * (log_p_ZTV - log_q_ZTV)).sum(-1)


def plugin_loss(name: str, model: Transformer, batch: Batch[Array]) -> tuple[Array, Metrics]:
    """A user's loss, checked as it is traced. A module has its weights in `model.loss`."""
    with plugins.blamed("loss", name):
        result = getattr(model, "loss", plugins.find("loss", name))(model, batch)
    match result:
        case (Array(shape=()) as loss, dict() as metrics):
            pass
        case _:
            raise plugins.mistake("loss", name, "must return a scalar and a dict of metrics.")
    passed_on = {"loss", "distill_loss", TOTALS, *PARTS_KEYS}
    check_metrics("loss", name, {key: metrics[key] for key in metrics.keys() - passed_on})
    if TOTALS not in metrics:
        extras: Stacks = {}
        if model.config.plugins:  # What a built-in part adds is known from the keys.
            tokens = (batch.inputs, batch.positions, batch.segments)
            _, extras = jax.eval_shape(model.hidden_states, *tokens)
        if needs := _what_needs_it(model, extras):
            fault = f"must return the metrics of jaxpt.cross_entropy with its own, for {needs[0]}."
            raise plugins.mistake("loss", name, fault)
    return loss, {"loss": loss, "total_loss": loss} | metrics


def _what_needs_it(model: Transformer, extras: Stacks) -> list[str]:
    """The run's keys, and its parts' extras, that a loss ignores unless it has `cross_entropy`."""
    values = {
        "model.experts": model.config.experts,
        "distill.teacher": model.teacher,
        "train.z_loss": model.z_loss,
        "train.sampled_softmax": model.sample,
    }
    keys = [key for key, value in values.items() if value]
    added = [id_ for id_ in extras if id_.kind in ("loss", "total")]
    return keys + [f"the {id_.kind} {id_.name} of {id_.part}" for id_ in added]


@jax.custom_vjp
def _nll_and_log_z(logits_ZTV: Array, targets_ZT: Array) -> tuple[Array, Array]:
    """Each target's negative log-likelihood, and the logsumexp. Autodiff would scatter, slowly."""
    log_z_ZT = jax.lax.platform_dependent(
        logits_ZTV, cuda=online_logsumexp, default=functools.partial(jax.nn.logsumexp, axis=-1)
    )
    target_ZT = jnp.take_along_axis(logits_ZTV, targets_ZT[..., None], -1)[..., 0]
    return log_z_ZT - target_ZT, log_z_ZT


def _nll_forward(logits_ZTV: Array, targets_ZT: Array) -> Any:
    nll_ZT, log_z_ZT = _nll_and_log_z(logits_ZTV, targets_ZT)
    return (nll_ZT, log_z_ZT), (logits_ZTV, targets_ZT, log_z_ZT)


def _nll_backward(kept: tuple[Array, ...], gradients: tuple[Array, Array]) -> Any:
    logits_ZTV, targets_ZT, log_z_ZT = kept
    d_nll_ZT1, d_log_z_ZT1 = (each[..., None] for each in gradients)
    softmax_ZTV = jnp.exp(logits_ZTV - log_z_ZT[..., None])
    is_target_ZTV = targets_ZT[..., None] == jnp.arange(logits_ZTV.shape[-1])
    return softmax_ZTV * (d_nll_ZT1 + d_log_z_ZT1) - is_target_ZTV * d_nll_ZT1, None


_nll_and_log_z.defvjp(_nll_forward, _nll_backward)


def online_logsumexp(logits_ZTV: Array) -> Array:
    """In one pass over the logits, with a running maximum. Only a GPU does that quickly."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (top_a, sum_a), (top_b, sum_b) = a, b
        ratio = jnp.exp(-jnp.abs(top_a - top_b))
        total = jnp.where(top_a > top_b, sum_a + sum_b * ratio, sum_a * ratio + sum_b)
        return jnp.maximum(top_a, top_b), total

    # Each device reduces its own part of the vocabulary, and the few results are merged as usual.
    parts = logits_ZTV.reshape(*logits_ZTV.shape[:2], shards("V"), -1)
    nothing = (jnp.finfo(jnp.float32).min, jnp.float32(0))
    top, total = jax.lax.reduce((parts, jnp.ones_like(parts)), nothing, merge, (3,))
    return jax.nn.logsumexp(top + jnp.log(total), axis=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_in_chunks(
    of_chunk: Callable[..., tuple[Array, Metrics]],
    logits_at_once: int,
    x_BTD: Array,
    table_ZVD: Array,
    bias_V: Array | None,
    own_BT: Array | None,
    per_token: Any,
    whole: Any,
) -> tuple[Array, Metrics]:
    """The sums over the chunks of a loss, and of metrics that have no gradient.

    `of_chunk(products_ZTV, bias_V, own_ZT, per_token, whole)` gives both for each device, from the
    products of a chunk of x with the table. `own_BT` has any logits that were worked out apart. It
    and `per_token` are cut into chunks too, and padded with zeros, which must count for nothing.
    Neither `per_token` nor `whole` gets a gradient.
    """
    arrays = (x_BTD, table_ZVD, bias_V, own_BT, per_token, whole)
    # The compiler drops the gradients when only the value is asked for.
    return _chunks_forward(of_chunk, logits_at_once, *arrays)[0]


def _chunks_forward(
    of_chunk: Callable[..., tuple[Array, Metrics]],
    logits_at_once: int,
    x_BTD: Array,
    table_ZVD: Array,
    bias_V: Array | None,
    own_BT: Array | None,
    per_token: Any,
    whole: Any,
) -> Any:
    """The sums, and the gradients too: they are formed while each chunk's logits are at hand."""
    devices, vocabulary, width = table_ZVD.shape
    tokens = x_BTD.size // width // devices
    size = chunk_size(tokens, vocabulary // shards("V"), logits_at_once)
    table_ZVD = table_ZVD.astype(x_BTD.dtype)

    def in_chunks(array: Array) -> Array:
        array = as_tokens(array).reshape(devices, tokens, *array.shape[2:])
        array = jnp.pad(array, [(0, 0), (0, -tokens % size), (0, 0)][: array.ndim])
        return constrain(array.reshape(devices, -1, size, *array.shape[2:]).swapaxes(0, 1), "AZ")

    def from_chunks(array: Array) -> Array:
        rest = array.shape[3:]
        array = array.swapaxes(0, 1).reshape(devices, -1, *rest)[:, :tokens]
        return as_sequences(array.reshape(-1, *rest), len(x_BTD))

    def add_chunk(sums: dict[str, Array], chunk: tuple[Array, Any, Any]) -> Any:
        x_ZTD, own_ZT, others = chunk
        loss_Z, pull_back, metrics = jax.vjp(
            lambda *learned: of_chunk(*learned, others, whole),
            _products(x_ZTD, table_ZVD),
            None if bias_V is None else jnp.broadcast_to(bias_V, (devices, 1, vocabulary)),
            own_ZT,
            has_aux=True,
        )
        d_products_ZTV, d_bias_Z1V, d_own_ZT = pull_back(jnp.ones_like(loss_Z))
        terms = {
            "loss": loss_Z,
            "d_table": constrain(transposed_matmul(d_products_ZTV, x_ZTD), "ZVD"),
            "d_bias": 0 if bias_V is None else d_bias_Z1V[:, 0],
        }
        dx_ZTD = jnp.einsum("ZTV,ZVD->ZTD", d_products_ZTV, table_ZVD)
        return {name: sums[name] + terms[name] for name in sums}, ((dx_ZTD, d_own_ZT), metrics)

    axes = {"loss": "Z", "d_bias": "ZV", "d_table": "ZVE"}
    zeros = {name: constrain(jnp.zeros(table_ZVD.shape[: len(a)]), a) for name, a in axes.items()}
    chunks = jax.tree.map(in_chunks, (x_BTD, own_BT, per_token))
    sums, (by_token, metrics) = jax.lax.scan(add_chunk, zeros, chunks)
    dx_BTD, d_own_BT = jax.tree.map(from_chunks, by_token)
    d_bias_V = None if bias_V is None else sums["d_bias"].sum(0)
    gradients = (dx_BTD, sums["d_table"], d_bias_V, d_own_BT)
    return jax.tree.map(jnp.sum, (sums["loss"], metrics)), gradients


def _chunks_backward(of_chunk: Any, logits_at_once: int, gradients: Any, d_sums: Any) -> Any:
    d_loss, _ = d_sums
    return *jax.tree.map(lambda each: (each * d_loss).astype(each.dtype), gradients), None, None


sum_in_chunks.defvjp(_chunks_forward, _chunks_backward)


def _products(x_ZTD: Array, table_ZVD: Array) -> Array:
    return constrain(jnp.einsum("ZTD,ZVD->ZTV", x_ZTD, table_ZVD), "ZTV")


def chunk_size(tokens: int, vocabulary: int, logits_at_once: int) -> int:
    """Even chunks, in multiples of 128 tokens, which the compiler need not pad."""
    most = power_of_two_below(logits_at_once // vocabulary)
    chunks = ceil_div(tokens, most)
    return round_up(ceil_div(tokens, chunks), min(128, most, tokens))


def log_probabilities(
    model: Transformer, batch: Batch[Array], indices_BT: Array
) -> tuple[Array, Array]:
    """For scoring: of each target, as predicted at its index; and whether it is the likeliest.

    A sequence's weighted targets come first, and several may have the same index. For the rest,
    next to no logits are computed.
    """
    x_BTD, _ = model.hidden_states(batch.inputs, batch.positions, batch.segments)
    x_BTD = constrain(model.head(_at(x_BTD, indices_BT)), "B")  # Each chunk is split.
    targets_BT = constrain(jnp.where(batch.weights > 0, batch.targets, -1), "B")
    sequences, length, width = x_BTD.shape
    table, bias_V = model.output_layer()
    table_ZVD = per_device(table, sequences, length).astype(x_BTD.dtype)
    devices, vocabulary, _ = table_ZVD.shape
    at_once = model.compute.logits_at_once
    tokens = chunk_size(targets_BT.size // devices, vocabulary // shards("V"), at_once)
    size = min(length, max(1, tokens * devices // sequences // shards("T")) * shards("T"))

    def add_chunk(number: Array, results: Any) -> Any:
        start = jnp.minimum(number * size, length - size)
        x = as_tokens(jax.lax.dynamic_slice_in_dim(x_BTD, start, size, 1))
        targets = as_tokens(jax.lax.dynamic_slice_in_dim(targets_BT, start, size, 1))
        products_ZTV = _products(x.reshape(devices, -1, width), table_ZVD)
        logits_ZTV = biased_and_capped(products_ZTV, bias_V, model.config.logit_cap)
        own_ZT = jnp.take_along_axis(logits_ZTV, targets.reshape(devices, -1, 1), -1)[..., 0]
        chunk = own_ZT - jax.nn.logsumexp(logits_ZTV, -1), own_ZT == logits_ZTV.max(-1)
        return tuple(
            jax.lax.dynamic_update_slice_in_dim(old, as_sequences(new.ravel(), sequences), start, 1)
            for old, new in zip(results, chunk, strict=True)
        )

    chunks = ceil_div((targets_BT >= 0).sum(1).max(), size)
    nothing = jnp.zeros((sequences, length)), jnp.zeros((sequences, length), bool)
    return jax.lax.fori_loop(0, chunks, add_chunk, nothing)
