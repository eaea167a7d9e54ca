"""What a step sends between nodes, and the time that this and a pipeline's bubble add to it.

The links inside a node count as free. What several devices of a node need crosses to it only once.
"""

from functools import cache

from jaxpt.devices.machine import Machine
from jaxpt.fit.layouts import Layout, Workload
from jaxpt.fit.memory import values_on_a_device
from jaxpt.training.step import frozen_weights

ASSUMED_MFU = 0.4
_FLOPS_OF_AN_UNKNOWN_CHIP = 100e12
_WORK_WITH_REMAT = {"none": 1, "selective": 1.25, "full": 4 / 3}
_WORK_OF_A_LAP = 0.005  # Every tick adds to the gradients of all of a stage's layers.


def bytes_between_nodes(work: Workload, machine: Machine, layout: Layout) -> int:
    """In one step, summed over all the devices."""
    if machine.count <= machine.node_size:
        return 0
    mesh, compute, model = layout.mesh, layout.compute, work.network.config
    nodes = cache(lambda *axes: mesh.nodes_along(axes, machine.node_size))
    narrow = 4 if compute.dtype == "float32" else 2
    passes = layout.micro_batches * layout.ticks / compute.interleave  # Through each layer.
    other_copies = (nodes("data") - 1) / mesh.data
    sent = 0.0
    frozen = frozen_weights(work.rule, work.teacher, compute.dtype)
    for name, weight in (work.network.weights | frozen).items():
        axes = ["fsdp", "context", *["expert"] * ("N" not in weight.stack)]
        spanned = nodes(*axes) if weight.stack else nodes(*axes, "pipeline")
        shard, is_trained = values_on_a_device(weight, mesh), name in work.rule.rates
        # A layer is gathered for each direction, and a table once a step. Gradients are float32.
        moved = passes * (2 * narrow + 4 * is_trained) if weight.stack else narrow + 4 * is_trained
        sent += shard * (moved * (spanned - 1) + is_trained * 2 * 4 * other_copies)
        if is_trained and work.rule.is_muons(name):
            sent += shard * narrow * (2 * (1 - 1 / spanned) + other_copies)

    x = narrow * layout.micro_batch_size * work.data.seq_len // mesh.context * model.width
    in_a_layer = 8 * (nodes("tensor") - 1) / mesh.tensor + 8 * (1 - 1 / nodes("context"))
    in_a_layer += 4 * (model.experts.active if model.experts else 0) * (1 - 1 / nodes("expert"))
    sent += x * in_a_layer * passes * model.layers / mesh.pipeline
    if (spanned := nodes("pipeline")) > 1:  # Round the ring, and to and from its two ends.
        hops = layout.ticks * spanned + 2 * layout.in_flight * (spanned - 1)
        sent += 2 * x * layout.micro_batches * hops / mesh.pipeline
    return int(sent * machine.count)


def seconds_on_links(work: Workload, machine: Machine, layout: Layout) -> float:
    """Of a step, as if no work went on meanwhile. A TPU slice has a host for every four devices."""
    hosts = machine.count / (4 if machine.chip.platform == "tpu" else machine.node_size)
    return 8 * bytes_between_nodes(work, machine, layout) / hosts / (1e9 * work.mesh.link_gbps)


def step_seconds(work: Workload, machine: Machine, layout: Layout) -> float:
    """Good enough to rank layouts by."""
    flops = work.flops_per_token * work.train.batch_size * work.data.seq_len
    flops *= _WORK_WITH_REMAT[layout.compute.remat] + _WORK_OF_A_LAP * layout.compute.interleave
    computing = flops / guessed_flops(machine) / (1 - layout.bubble)
    return computing + seconds_on_links(work, machine, layout)


def guessed_flops(machine: Machine) -> float:
    """A second, for all the devices."""
    return ASSUMED_MFU * (machine.chip.flops or _FLOPS_OF_AN_UNKNOWN_CHIP) * machine.count
