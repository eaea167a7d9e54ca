"""An estimate of the memory that a step needs on each device, without compiling it."""

import math

from jaxpt.devices.mesh import MeshShape, partition
from jaxpt.fit.workload import Layout, Workload
from jaxpt.model.loss import chunk_size

_OVERHEAD = 1.05  # For the compiler's copies, padding and fragmentation.
_CUBLAS_WORKSPACE = 2**25


def state_bytes(work: Workload, mesh: MeshShape) -> int:
    """The weights and the optimizer's state."""
    weights = work.network.weights
    return sum(
        array.dtype.itemsize * array.size // _shards(weights[name].axes, mesh)
        for arrays in work.state_shapes
        for name, array in arrays.items()
    )


def estimate(work: Workload, layout: Layout) -> int:
    narrow = 2 if layout.compute.dtype == "bfloat16" else 4
    passing = _weights_in_a_pass(work, layout, narrow) + _activations(work, layout, narrow)
    # In the update: each gradient by layer, the same stacked, and Muon's three narrow arrays.
    own = [
        math.prod(w.shape) // _shards(w.axes, layout.mesh) for w in work.network.weights.values()
    ]
    updating = 8 * sum(own) + 3 * narrow * max(own)
    working = int(_OVERHEAD * max(passing, updating)) + _CUBLAS_WORKSPACE
    return state_bytes(work, layout.mesh) + working


def _weights_in_a_pass(work: Workload, layout: Layout, narrow: int) -> int:
    """Their gradients, and their copies in the activations' type."""
    compute, weights = layout.compute, work.network.weights.values()
    accumulates, slices = layout.passes > 1, compute.unroll and compute.remat != "none"
    tables = [math.prod(w.shape) // layout.mesh.tensor for w in weights if w.is_table]
    rest = sum(
        math.prod(w.shape) // _shards(w.axes, layout.mesh) for w in weights if not w.is_table
    )
    gathered = sum(tables) * (narrow + 4) + max(tables) * 4 * accumulates
    return gathered + rest * (narrow + 4 + 4 * accumulates + 4 * slices)


def _activations(work: Workload, layout: Layout, narrow: int) -> int:
    """What the blocks keep, and on top of that the loss's logits or one block's backward pass."""
    network, compute, rows = work.network, layout.compute, layout.micro_batch_size

    def kept_by_block(remat: str) -> list[int]:
        def values(axes: str) -> int:
            return math.prod(network.sizes[letter] for letter in axes) // _shards(axes, layout.mesh)

        tokens = rows * work.data.seq_len
        return [tokens * narrow * sum(map(values, b)) for b in network.saved_activations(remat)]

    heads, vocabulary = (network.sizes[letter] // layout.mesh.tensor for letter in "HV")
    backward = max(kept_by_block("none")) * (1 if compute.remat == "none" else 2)
    backward += _gathered_experts(work, layout.mesh, narrow)
    backward += compute.kernel.module.workspace(compute.kernel, rows, heads)
    logits = (
        2 * narrow * vocabulary * chunk_size(rows * work.scored, vocabulary, compute.logits_at_once)
    )
    return sum(kept_by_block(compute.remat)) + max(backward, logits)


def _gathered_experts(work: Workload, mesh: MeshShape, narrow: int) -> int:
    """Under FSDP, one layer's experts are whole on each device, and so are their gradients."""
    layer = sum(math.prod(w.shape[1:]) for w in work.network.weights.values() if "N" in w.stack)
    return (mesh.fsdp > 1) * layer // mesh.tensor * (narrow + 4)


def _shards(axes: str, mesh: MeshShape) -> int:
    spec = [(names,) if isinstance(names, str) else names or () for names in partition(axes)]
    return math.prod(getattr(mesh, name) for names in spec for name in names)
