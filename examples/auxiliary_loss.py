"""A loss of your own: keep each hidden state near the next one, as far as a learned scalar says.

python examples/auxiliary_loss.py [CONFIG] [KEY=VALUE ...]
"""

import sys

import jax.numpy as jnp
from flax import nnx

import jaxpt


@jaxpt.register("loss", "smooth")
class Smooth(nnx.Module):
    """A plain function of `(model, batch)` would do, but for the weight of its own."""

    def __init__(self, config, *, rngs):
        self.log_variance = nnx.Param(jnp.zeros(()))

    def __call__(self, model, batch):
        loss, metrics = jaxpt.cross_entropy(model, batch)
        x_BTD, _ = model.hidden_states(batch.inputs, batch.positions, batch.segments)
        drift_BT = jnp.square(x_BTD - jnp.roll(x_BTD, 1, axis=1)).mean(-1) * (batch.positions > 0)
        drift = (drift_BT * batch.weights).sum() / batch.weights.sum()
        # A Gaussian's negative log-likelihood: its variance settles at the drift.
        log_variance = self.log_variance[...]
        auxiliary = drift * jnp.exp(-log_variance) + log_variance
        return loss + 0.01 * auxiliary, metrics | {"drift": drift, "log_variance": log_variance}


if __name__ == "__main__":
    name, *overrides = sys.argv[1:] or ["tiny", "run_dir=runs/auxiliary-loss"]
    last = jaxpt.train(jaxpt.load_config(name, ["train.loss=smooth", *overrides]))
    print(f"drift {last['drift']:.3f}, log variance {last['log_variance']:.3f}")
