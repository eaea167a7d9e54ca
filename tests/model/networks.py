"""Small networks, and steps over them."""

import functools

import jax
import numpy as np

from jaxpt.config.model import ModelConfig
from jaxpt.config.training import OptimizerConfig
from jaxpt.data.objectives import NextToken, stack
from jaxpt.data.sequences import TokenSequence
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.infer import logits_from
from jaxpt.model.layers import Compute
from jaxpt.model.network import Network
from jaxpt.training.optimizer import Optimizer
from jaxpt.training.step import TrainStep

VOCAB = 100


def network(**keys):
    sizes = {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "mlp_width": 48}
    return Network(ModelConfig(**sizes | {"max_positions": 16} | keys), VOCAB)


def large_weights(net):
    """Large enough that attention is far from uniform, and with no bias at zero."""
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(name.endswith("scale"), 0.3, weight.shape).astype(weight.dtype)
        for name, weight in net.weights.items()
    }


def states_of(net, params, batch, compute=None):
    model = net.bind(params, compute or Compute())
    return model.hidden_states(batch.inputs, batch.positions, batch.segments)[0]


def logits_of(net):
    """A function of some ids, the index of the first, and the caches."""
    forward = jax.jit(lambda params, *text: logits_from(net.bind(params, Compute()), *text))
    return functools.partial(forward, large_weights(net))


def packed(rows, seq_len=16):
    """A batch from rows of documents."""
    starts = [np.cumsum([len(document) for document in row])[:-1] for row in rows]
    objective = NextToken(seq_len, mask_documents=True)
    tokens = [np.concatenate(row, dtype=np.int32) for row in rows]
    return stack(
        [objective(TokenSequence(*each, seed=0)) for each in zip(tokens, starts, strict=True)]
    )


def random_batch(seed, rows=8):
    """Its rows hold very different numbers of targets."""
    rng = np.random.default_rng(seed)
    return packed(
        [[rng.integers(VOCAB, size=n) for n in (2, 1 + 2 * (r % 8))] for r in range(rows)]
    )


def train_step(net, mesh=(1, 1, 1), compute=None, optimizer=(), rows=8, **keys):
    return TrainStep(
        net,
        Optimizer(OptimizerConfig(**dict(optimizer)), net.weights, (compute or Compute()).dtype),
        compute or Compute(),
        make_mesh(MeshShape(*mesh), jax.devices()[: np.prod(mesh)]),
        **{"batch_shape": (rows, 16), "max_targets": 16} | keys,
    )
