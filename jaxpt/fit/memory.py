"""An estimate of the memory that a step needs on each device, without compiling it."""

import math

from jaxpt.devices.mesh import MeshShape, partition
from jaxpt.fit.layouts import Layout
from jaxpt.model.network import Network, Weight
from jaxpt.optim.optimizer import Optimizer

_OVERHEAD = 1.2  # For the compiler's copies, padding and fragmentation of the activations.


def state_bytes(optimizer: Optimizer, mesh: MeshShape) -> int:
    """The weights and the optimizer's slots."""
    names = [*optimizer.weights, *(n for slot in optimizer.slot_names().values() for n in slot)]
    return 4 * sum(_values_on_a_device(optimizer.weights[name], mesh) for name in names)


def estimate(network: Network, optimizer: Optimizer, layout: Layout, seq_len: int) -> int:
    config, compute, mesh = network.config, layout.compute, layout.mesh
    narrow = 2 if compute.dtype == "bfloat16" else 4
    tokens = layout.micro_batch_size * seq_len
    own = [_values_on_a_device(weight, mesh) for weight in network.weights.values()]
    # The gradients, their running sum over the passes, and the weights in the narrow type.
    copies = sum(own) * (4 + 4 * (layout.passes > 1) + 2 * (narrow == 2))

    layer = tokens * _layer_bytes_per_token(network, layout, seq_len, narrow)
    kept = config.layers * (tokens * config.width * narrow if compute.remat else layer)
    heads = config.heads * config.head_size // mesh.tensor
    workspace = max(compute.kernel.ladder, default=0) * tokens * heads * 8
    vocabulary = network.sizes["V"] // mesh.tensor
    logits = min(tokens * vocabulary, compute.logits_at_once) * (4 + narrow)
    table = vocabulary * config.width * (4 + narrow)  # Gathered whole, with its gradient.
    update = 4 * 4 * max(own) if optimizer.config.name == "muon" else 0

    working = max(kept + max(layer + workspace, logits) + table, update)
    return state_bytes(optimizer, mesh) + copies + int(_OVERHEAD * working)


def _layer_bytes_per_token(network: Network, layout: Layout, seq_len: int, narrow: int) -> int:
    """What one block keeps for its backward pass."""
    config, kernel = network.config, layout.compute.kernel
    heads = 2 * (config.heads + config.kv_heads) * config.head_size
    split = narrow * (heads + (3 if config.gated else 2) * config.mlp_width)
    if kernel.name == "xla":
        split += config.heads * seq_len * (4 + narrow)
    return split // layout.mesh.tensor + 4 * config.width * narrow


def _values_on_a_device(weight: Weight, mesh: MeshShape) -> int:
    spec = [(names,) if isinstance(names, str) else names or () for names in partition(weight.axes)]
    return math.prod(weight.shape) // math.prod(getattr(mesh, n) for names in spec for n in names)
