"""A training loop of your own, over a run's model and its batches.

python examples/own_loop.py RUN
"""

import itertools
import sys

import optax
from flax import nnx

import jaxpt

(run,) = sys.argv[1:]
model = jaxpt.load(run)
optimizer = nnx.Optimizer(model.module, optax.adamw(1e-3), wrt=nnx.Param)


def loss_of(module, batch):
    logits_BTV = module(batch.inputs, batch.positions, batch.segments)
    losses_BT = optax.softmax_cross_entropy_with_integer_labels(logits_BTV, batch.targets)
    return (losses_BT * batch.weights).sum() / batch.weights.sum()


@nnx.jit
def train_step(module, optimizer, batch):
    loss, grads = nnx.value_and_grad(loss_of)(module, batch)
    optimizer.update(module, grads)
    return loss


for step, batch in enumerate(itertools.islice(jaxpt.batches(run), 20), start=1):
    print(f"step {step}: loss {train_step(model.module, optimizer, batch):.4f}")
print(model.generate(tokens=30))
