"""A softmax over each token's own target and a sample of the vocabulary, which stands for the rest.

A step draws one sample from its whole batch, so neither the mesh nor accumulation changes it.
Axes are as in loss.py, with S for the sample.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpt.data.objectives import Batch
from jaxpt.devices.mesh import as_sequences, as_tokens, constrain
from jaxpt.model.transformer import IMPOSSIBLE


class Sample(NamedTuple):
    is_used: Array
    """False in the steps that take the exact softmax."""
    ids_S: Array
    """The last is no candidate. Its column is for each token's own target."""
    log_chances_S: Array
    """Of being drawn. A candidate stands for as many ids as the inverse of its chance."""

    def output_layer(
        self, table_ZVD: Array, bias_V: Array | None, x_BTD: Array, targets_BT: Array
    ) -> tuple[Array, Array | None, Array]:
        """The candidates' rows and biases, and each token's logit for its target, uncapped."""
        devices, size = len(table_ZVD), len(self.ids_S)
        targets_ZT = as_tokens(targets_BT).reshape(devices, -1)
        # In one look-up, so that the table gets one gradient.
        ids = jnp.concatenate([jnp.broadcast_to(self.ids_S, (devices, size)), targets_ZT], 1)
        rows = jax.vmap(lambda table_VD, own_ids: table_VD[own_ids])(table_ZVD, ids)
        rows_ZSD, rows_ZTD = jnp.split(constrain(rows, "Z"), [size], axis=1)
        rows_BTD = as_sequences(rows_ZTD.reshape(targets_BT.size, -1), len(targets_BT))
        own_BT = constrain(x_BTD.astype(jnp.float32) * rows_BTD, "BTD").sum(-1)
        if bias_V is None:
            return constrain(rows_ZSD, "ZV"), None, own_BT
        return constrain(rows_ZSD, "ZV"), bias_V[self.ids_S], own_BT + bias_V[targets_BT]

    def corrected(self, logits_ZTS: Array, own_ZT: Array, targets_ZT: Array) -> tuple[Array, Array]:
        """Logits whose exponentials sum to the whole softmax's, on average; and their targets."""
        last = len(self.ids_S) - 1
        is_target_ZTS = self.ids_S == targets_ZT[..., None]
        logits_ZTS = jnp.where(is_target_ZTS, IMPOSSIBLE, logits_ZTS - self.log_chances_S)
        logits_ZTS = jnp.where(jnp.arange(last + 1) == last, own_ZT[..., None], logits_ZTS)
        return logits_ZTS, jnp.full_like(targets_ZT, last)


def draw(key: Array, batch: Batch[Array], vocab_size: int, size: int, is_used: Array) -> Sample:
    """By priority sampling, which takes no id twice and gives each one's chance.

    Half of the weight goes by the batch's targets, which are the ids that a model finds likely, and
    half is even. So a sample of twice the batch's tokens has about every one of its targets.
    """
    counts_V = jnp.zeros(vocab_size, jnp.int32).at[batch.targets].add(batch.weights > 0)
    weights_V = counts_V + jnp.maximum(counts_V.sum(), 1) / vocab_size
    priorities_V = weights_V / (1 - jax.random.uniform(key, (vocab_size,)))
    priorities_S, ids_S = jax.lax.top_k(constrain(priorities_V, "E"), size)
    chances_S = jnp.minimum(1, weights_V[ids_S] / priorities_S.min())
    return Sample(is_used, ids_S, jnp.log(chances_S))
