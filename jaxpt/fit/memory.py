"""An estimate of the memory that a step needs on each device, without compiling it."""

import math
from collections.abc import Iterable
from dataclasses import replace

from jaxpt.devices.chips import Chip
from jaxpt.devices.mesh import MeshShape
from jaxpt.fit.layouts import Layout, Workload
from jaxpt.model.layers import Saved
from jaxpt.model.loss import chunk_size
from jaxpt.model.moe_dispatch import room
from jaxpt.model.network import Weight
from jaxpt.training.step import frozen_weights

_OVERHEAD = 1.08  # For the compiler's copies, padding and fragmentation.
_CUBLAS_WORKSPACE = 2**25
_USABLE = 0.95  # The rest is for the batches that wait on a device, and for fragmentation.


def usable_memory(chip: Chip) -> float:
    """The bytes that a step may take. Where a device does not tell, only running the step can."""
    return _USABLE * chip.memory or math.inf


def state_bytes(work: Workload, mesh: MeshShape) -> int:
    """What a checkpoint holds: the weights that are not frozen, and the optimizer's state."""
    frozen = work.rule.frozen
    changing = [weight for name, weight in work.network.weights.items() if name not in frozen]
    return _bytes(changing, mesh) + sum(size for size, _ in _optimizer_arrays(work, mesh))


def offloadable_bytes(work: Workload, mesh: MeshShape) -> int:
    return sum(size for size, is_bulk in _optimizer_arrays(work, mesh) if is_bulk)


def frozen_bytes(work: Workload, mesh: MeshShape, dtype: str) -> int:
    """With any teacher's."""
    return _bytes(frozen_weights(work.rule, work.teacher, dtype).values(), mesh)


def resident_bytes(work: Workload, layout: Layout) -> int:
    """What a device holds between two steps."""
    mesh = layout.mesh
    offloaded = offloadable_bytes(work, mesh) if layout.offload else 0
    return state_bytes(work, mesh) - offloaded + frozen_bytes(work, mesh, layout.compute.dtype)


def _optimizer_arrays(work: Workload, mesh: MeshShape) -> list[tuple[int, bool]]:
    """Each one's bytes on a device, and whether it can be offloaded."""
    return [
        (
            array.dtype.itemsize * array.size // mesh.shards(work.rule.axes_of(name, array.shape)),
            work.rule.is_bulk(name, array),
        )
        for arrays in work.optimizer_state.values()
        for name, array in arrays.items()
    ]


def _bytes(weights: Iterable[Weight], mesh: MeshShape) -> int:
    return sum(weight.dtype.itemsize * values_on_a_device(weight, mesh) for weight in weights)


def values_on_a_device(weight: Weight, mesh: MeshShape) -> int:
    return math.prod(weight.shape) // mesh.shards(weight.axes)


def estimate(work: Workload, layout: Layout) -> int:
    narrow = 4 if layout.compute.dtype == "float32" else 2
    passing = _weights_in_a_micro_batch(work, layout, narrow) + _activations(work, layout, narrow)
    # In the update: each gradient by layer, the same stacked, and Muon's three narrow arrays.
    own = [values_on_a_device(work.network.weights[name], layout.mesh) for name in work.rule.rates]
    updating = 8 * sum(own) + 3 * narrow * max(own)
    if layout.offload:
        updating = max(updating, 4 * sum(own) + offloadable_bytes(work, layout.mesh))
    if layout.compute.interleave > 1:  # A save puts a copy of the state in the layers' order.
        updating = max(updating, state_bytes(work, layout.mesh))
    working = int(_OVERHEAD * max(passing, updating)) + _CUBLAS_WORKSPACE
    return resident_bytes(work, layout) + working


def _weights_in_a_micro_batch(work: Workload, layout: Layout, narrow: int) -> int:
    """The trained ones' gradients and copies in the activations' type, and the gathered tables."""
    compute, mesh, weights = layout.compute, layout.mesh, work.network.weights
    accumulates, slices = layout.micro_batches > 1, compute.unroll and compute.remat != "none"
    # A table with new rows has a whole gradient, of which those rows are kept.
    learning = {*work.rule.rates, *(weight.adapts for weight in weights.values())}
    tables = {name: math.prod(w.shape) // mesh.tensor for name, w in weights.items() if w.is_table}
    learned = [size for name, size in tables.items() if name in learning]
    gathered = sum(learned) * (narrow + 4) + max(learned, default=0) * 4 * accumulates
    gathered += narrow * (
        sum(tables.values()) - sum(learned)
    )  # The loss lays a frozen one out anew.
    if work.teacher:
        gathered += narrow * math.prod(work.teacher.weights["embed.weight"].shape) // mesh.tensor
    rest = sum(
        values_on_a_device(weights[name], mesh) for name in work.rule.rates if name not in tables
    )
    # An accelerator multiplies by float32 weights where they lie. A CPU copies each layer's out.
    is_copied = compute.dtype != "float32" or compute.kernel.chip.platform == "cpu"
    is_plain_loop = not compute.unroll and len(work.network.config.layer_specs) == 1
    if compute.remat != "none":  # Otherwise the backward pass finds every layer's weights kept.
        copies = rest * (is_copied and not is_plain_loop)
    else:
        frozen = [weight for weight in work.rule.frozen.values() if weight.stack]
        copies = is_copied * (rest + sum(values_on_a_device(weight, mesh) for weight in frozen))
    if mesh.pipeline > 1:  # A run's gradients of one tick, beside their sum over the ticks.
        return gathered + rest * (4 + 4 * accumulates) + 4 * rest // compute.interleave
    return gathered + narrow * copies + rest * (4 + 4 * accumulates + 4 * slices)


def _activations(work: Workload, layout: Layout, narrow: int) -> int:
    """What the blocks keep, and on top of that the loss's logits or one block's backward pass."""
    network, compute, mesh = work.network, layout.compute, layout.mesh
    sequences, remat = layout.micro_batch_size, compute.remat
    heads, vocabulary = (
        network.config.heads // mesh.tensor,
        network.padded_vocab_size // mesh.tensor,
    )
    backward = max(_kept_by_block(work, layout, "none", narrow, as_gradients=True))
    # Under remat, what a block has not kept is recomputed first.
    all_of_it = _kept_by_block(work, layout, "none", narrow)
    by_block = all_of_it if remat == "none" else _kept_by_block(work, layout, remat, narrow)
    backward += max(whole - kept for whole, kept in zip(all_of_it, by_block, strict=True))
    backward += _experts_workspace(work, layout, narrow)
    backward += compute.kernel.module.workspace(compute.kernel, sequences, heads // mesh.context)
    scored = max(1, sequences * layout.in_flight // mesh.pipeline * work.scored // mesh.context)
    models = 2 if work.teacher else 1
    chunk = chunk_size(scored, vocabulary, compute.logits_at_once // models)
    logits = 2 * narrow * models * vocabulary * chunk
    if work.train.sampled_softmax:  # After them: the table's gradient again, and the targets' rows.
        logits = max(logits, 4 * network.config.width * (vocabulary + 2 * scored))
    if work.of_teacher and layout.teacher:  # One block at a time, and nothing kept.
        own = replace(layout, compute=layout.teacher)
        backward = max(backward, *_kept_by_block(work.of_teacher, own, "none", narrow))
    masks = len(network.attention_calls) * compute.kernel.mask_bytes(sequences)
    kept = sum(by_block)
    if mesh.pipeline > 1:  # Each tick keeps one run's share, of which only one layer's input.
        runs, model = mesh.pipeline * compute.interleave, network.config
        x = narrow * sequences * work.data.seq_len // mesh.context * model.width
        whole = sum(all_of_it)
        # Without remat, the products' results are kept. Their shares are by the GPU compiler.
        of_products = int(whole * (7 / 6 if model.experts or model.delta else 2 / 3))
        kept = of_products if remat == "none" else kept - model.layers * x
        kept = layout.ticks * (kept // runs + x) + 2 * layout.in_flight * x
        backward += whole // runs * (remat != "none")
    return kept + masks + max(backward, logits)


def _kept_by_block(
    work: Workload, layout: Layout, remat: str, narrow: int, *, as_gradients: bool = False
) -> list[int]:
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
    # By the GPU compiler, a two-sided window keeps about two more arrays like attention's output.
    is_two_sided = kernel.name == "cudnn" and not model.causal and remat == "none"

    def block(saved: Saved, window: int | None) -> int:
        copies = by_head + (2 * heads * model.head_size if is_two_sided and window else 0)
        routed = saved.routed and saved.routed * rows / choices
        recurrent = 0 if as_gradients else saved.recurrent
        split = (saved.split + saved.keys * key_copies + routed + recurrent) / mesh.tensor
        travelled = received * model.width if saved.routed and mesh.expert > 1 else 0
        return int(narrow * (tokens * (saved.whole + split + copies) + travelled) + statistics)

    windows = [layer.window for layer in model.all_layer_specs]
    return list(map(block, network.saved_activations(remat, work.data.seq_len), windows))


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
