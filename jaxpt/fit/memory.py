"""An estimate of the memory that a step needs on each device, without compiling it."""

import math

from jaxpt.devices.chips import Chip
from jaxpt.devices.mesh import MeshShape, partition
from jaxpt.fit.layouts import Layout, Workload
from jaxpt.model.layers import Saved
from jaxpt.model.loss import chunk_size
from jaxpt.model.moe_dispatch import room
from jaxpt.training.optimizer import Optimizer

_OVERHEAD = 1.08  # For the compiler's copies, padding and fragmentation.
_CUBLAS_WORKSPACE = 2**25
_USABLE = 0.95  # The rest is for the batches that wait on a device, and for fragmentation.


def usable_memory(chip: Chip) -> float:
    """The bytes that a step may take. Where a device does not tell, only running the step can."""
    return _USABLE * chip.memory or math.inf


def state_bytes(work: Workload, mesh: MeshShape) -> int:
    """The weights and the optimizer's state."""
    optimizer = Optimizer(work.optimizer, work.network.weights)
    return sum(
        array.dtype.itemsize * array.size // _shards(optimizer.axes_of(name, array.shape), mesh)
        for arrays in work.state_shapes
        for name, array in arrays.items()
    )


def estimate(work: Workload, layout: Layout) -> int:
    narrow = 2 if layout.compute.dtype == "bfloat16" else 4
    passing = _weights_in_a_micro_batch(work, layout, narrow) + _activations(work, layout, narrow)
    # In the update: each gradient by layer, the same stacked, and Muon's three narrow arrays.
    own = [
        math.prod(w.shape) // _shards(w.axes, layout.mesh) for w in work.network.weights.values()
    ]
    updating = 8 * sum(own) + 3 * narrow * max(own)
    working = int(_OVERHEAD * max(passing, updating)) + _CUBLAS_WORKSPACE
    return state_bytes(work, layout.mesh) + working


def _weights_in_a_micro_batch(work: Workload, layout: Layout, narrow: int) -> int:
    """Their gradients, and their copies in the activations' type."""
    compute, weights = layout.compute, work.network.weights.values()
    accumulates, slices = layout.micro_batches > 1, compute.unroll and compute.remat != "none"
    tables = [math.prod(w.shape) // layout.mesh.tensor for w in weights if w.is_table]
    rest = sum(
        math.prod(w.shape) // _shards(w.axes, layout.mesh) for w in weights if not w.is_table
    )
    gathered = sum(tables) * (narrow + 4) + max(tables) * 4 * accumulates
    # An accelerator multiplies by float32 weights where they lie. A CPU copies each layer's out.
    is_copied = compute.dtype != "float32" or compute.kernel.chip.platform == "cpu"
    return gathered + rest * (narrow * is_copied + 4 + 4 * accumulates + 4 * slices)


def _activations(work: Workload, layout: Layout, narrow: int) -> int:
    """What the blocks keep, and on top of that the loss's logits or one block's backward pass."""
    network, compute, mesh = work.network, layout.compute, layout.mesh
    sequences, remat = layout.micro_batch_size, compute.remat
    heads, vocabulary = (
        network.config.heads // mesh.tensor,
        network.padded_vocab_size // mesh.tensor,
    )
    backward = max(_kept_by_block(work, layout, "none", narrow)) * (1 if remat == "none" else 2)
    backward += _experts_workspace(work, layout, narrow)
    backward += compute.kernel.module.workspace(compute.kernel, sequences, heads // mesh.context)
    scored = max(1, sequences * work.scored // mesh.context)
    logits = 2 * narrow * vocabulary * chunk_size(scored, vocabulary, compute.logits_at_once)
    masks = len(network.attention_calls) * compute.kernel.mask_bytes(sequences)
    return sum(_kept_by_block(work, layout, remat, narrow)) + masks + max(backward, logits)


def _kept_by_block(work: Workload, layout: Layout, remat: str, narrow: int) -> list[int]:
    network, mesh, kernel = work.network, layout.mesh, layout.compute.kernel
    tokens = layout.micro_batch_size * work.data.seq_len // mesh.context
    choices, received, rows = _expert_rows(work, layout)

    model = network.config
    heads = model.heads // mesh.tensor
    # Under mesh.context, each device attends with at least one key/value head.
    key_copies = mesh.context // math.gcd(mesh.context, model.kv_heads // mesh.tensor)
    # Attention's output is then kept twice: by head, and by position.
    by_head = heads * model.head_size if mesh.context > 1 and remat == "none" else 0
    # A float32 statistic for each head and each document that a packed sequence has room for.
    documents = 0 if remat == "full" else max(kernel.capacities, default=0)
    statistics = 4 * documents * tokens * heads

    def block(saved: Saved) -> int:
        routed = saved.routed and saved.routed * rows / choices
        split = (saved.split + saved.keys * key_copies + routed) / mesh.tensor
        travelled = received * model.width if saved.routed and mesh.expert > 1 else 0
        return int(narrow * (tokens * (saved.whole + split + by_head) + travelled) + statistics)

    return [block(saved) for saved in network.saved_activations(remat, work.data.seq_len)]


def _expert_rows(work: Workload, layout: Layout) -> tuple[int, int, int]:
    """A device's choices, the rows that it receives at once, and those when padded to tiles."""
    if not (experts := work.network.config.experts):
        return 0, 0, 0
    mesh = layout.mesh
    choices = layout.micro_batch_size * work.data.seq_len // mesh.context * experts.active
    received = mesh.expert * room(choices, mesh.expert)[0] if mesh.expert > 1 else choices
    tiling = layout.compute.grouped.kernel.tiling
    return choices, received, tiling(received, experts.count // mesh.expert, mesh.expert > 1)[1]


def _experts_workspace(work: Workload, layout: Layout, narrow: int) -> int:
    """One layer's rows and their gradients. Under FSDP, its own experts are whole on a device."""
    network, mesh, (_, received, rows) = work.network, layout.mesh, _expert_rows(work, layout)
    if not (experts := network.config.experts):
        return 0
    layer = sum(math.prod(w.shape[1:]) for w in network.weights.values() if "N" in w.stack)
    held = layer // mesh.tensor // mesh.expert
    gathered = (mesh.fsdp * mesh.context > 1) * held * (narrow + 4)
    later_round = (mesh.expert > 1) * held * 4  # Its gradients, beside the sum so far.
    kernel, width = layout.compute.grouped.kernel, network.config.width
    tile, _ = kernel.tiling(received, experts.count // mesh.expert, mesh.expert > 1)
    copies = kernel.whole_tiles * rows // tile * width * network.config.expert_width // mesh.tensor
    return gathered + later_round + 2 * rows * width * narrow + copies * 4


def _shards(axes: str, mesh: MeshShape) -> int:
    spec = [(names,) if isinstance(names, str) else names or () for names in partition(axes)]
    return math.prod(getattr(mesh, name) for names in spec for name in names)
