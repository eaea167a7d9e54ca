"""A plug-in of each kind that the examples have none of. Each has state, or draws at random."""

import jax.numpy as jnp
import optax
from flax import nnx

import jaxpt


@jaxpt.register("feed_forward", "centred")
class Centred(nnx.Module):
    def __init__(self, config, *, rngs, rate=0.1):
        self.linear = nnx.Linear(config.width, config.width, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.centre = nnx.Variable(jnp.zeros(config.width))

    def __call__(self, x_BTD, context):
        y_BTD = jnp.tanh(self.linear(x_BTD)) - self.centre[...]
        context.add_to_total("sum", y_BTD.sum((0, 1)))
        context.add_loss("size", jnp.square(y_BTD).mean((1, 2)), 0.01)
        return self.dropout(y_BTD)

    def after_step(self, totals):
        self.centre[...] += 0.01 * jnp.tanh(totals["sum"])
        return {"centre_max": self.centre[...].max()}


@jaxpt.register("activation", "softsign")
def softsign(x):
    return x / (1 + jnp.abs(x))


@jaxpt.register("attention", "sharper")
def sharper(q, k, v, attend):
    return attend(2 * q, k, v)


@jaxpt.register("optimizer", "noisy_lion")
def noisy_lion(b1=0.9):
    return optax.chain(optax.scale_by_lion(b1), optax.add_noise(0.01, 0.5, key=0))


@jaxpt.register("objective", "reweighted")
def reweighted(row, rng):
    return row._replace(weights=row.weights * rng.integers(1, 3, row.weights.shape))


@jaxpt.register("metric", "moved")
def moved(params, grads, updates):
    return optax.tree.norm(updates)
