"""What the checks found, as JSON and as lines for a person."""

from typing import Any

from jaxpt.config.run import Config
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.fit.memory import state_bytes
from jaxpt.fit.search import Fit, collectives, scored_per_row
from jaxpt.job.inputs import Inputs
from jaxpt.model.network import Network
from jaxpt.optim.optimizer import Optimizer
from jaxpt.system.console import duration, size

Summary = dict[str, Any]

ASSUMED_MFU = 0.4


def summarise(
    config: Config, network: Network, machine: Machine, fit: Fit, inputs: Inputs | None
) -> Summary:
    layout, chip = fit.layout, machine.chip
    optimizer = Optimizer(config.optimizer, network.weights)
    tokens_per_step = config.train.batch_size * config.data.seq_len
    per_token = network.flops_per_token(config.data.seq_len, scored_per_row(config))
    flops = per_token * tokens_per_step * config.train.steps
    compiled: Any = fit.program and fit.program.memory_analysis()
    return {
        "run_dir": config.run_dir,
        "parameters": network.parameters,
        "vocab_size": network.vocab_size,
        "tokens_per_step": tokens_per_step,
        "flops": flops,
        "seconds": flops / (ASSUMED_MFU * chip.flops * machine.count) if chip.flops else None,
        "assumed_mfu": ASSUMED_MFU,
        "sources": _sources(config, inputs),
        "chip": chip.name,
        "devices": machine.count,
        "mesh": layout.mesh._asdict(),
        "dtype": layout.compute.dtype,
        "attention": layout.compute.kernel.name,
        "attention_reason": layout.compute.kernel.reason,
        "remat": "full" if layout.compute.remat else "none",
        "micro_batch_size": layout.micro_batch_size,
        "passes": layout.passes,
        "bytes_per_device": fit.bytes_per_device,
        "state_bytes_per_device": state_bytes(optimizer, layout.mesh),
        "capacity_per_device": chip.memory,
        "memory_from": "compiler" if fit.program else "estimate",
        "fits": fit.fits,
        "compiled_argument_bytes": compiled.argument_size_in_bytes if compiled else None,
        "collectives": collectives(fit.program) if fit.program else None,
        "checkpoint_bytes": state_bytes(optimizer, MeshShape()),
        "config": config.model_dump(mode="json"),
    }


def _sources(config: Config, inputs: Inputs | None) -> dict[str, dict[str, Any]]:
    if not inputs:
        return {name: {"tokens": None, "epochs": None} for name in config.data.sources}
    used = inputs.batches.mixture.rows_used(config.train.steps)
    return {
        name: {
            "tokens": rows.store.tokens,
            "epochs": used[name] / rows.per_epoch,
            "held_out_tokens": rows.held_out,
            "tokens_left_over": rows.tokens - rows.per_epoch * rows.stride,
        }
        for name, rows in inputs.batches.sources.items()
    }


_LINES = """\
model     {config[model][family]}, {parameters:,} parameters, a vocabulary of {vocab_size:,}
{data}
run       {config[train][steps]:,} steps of {tokens_per_step:,} tokens, {flops:.2g} FLOPs{time}
devices   {devices} × {chip}: data {mesh[data]}, fsdp {mesh[fsdp]}, tensor {mesh[tensor]}{traffic}
compute   {dtype}, {passes} × {micro_batch_size} rows a device, remat {remat}
attention {attention} ({attention_reason})
memory    {needed} of {capacity} a device ({memory_from})
folder    {run_dir}, {checkpoint} a checkpoint"""


def describe(found: Summary) -> str:
    sources = (f"{name}: {_describe_source(each)}" for name, each in found["sources"].items())
    return _LINES.format(
        **found,
        data="\n".join(f"data      {source}" for source in sources),
        time=f", {duration(found['seconds'])} at {ASSUMED_MFU:.0%} MFU" if found["seconds"] else "",
        traffic="".join(f"; {n} {kind}" for kind, n in (found["collectives"] or {}).items()),
        needed=size(found["bytes_per_device"]),
        capacity=size(found["capacity_per_device"]),
        checkpoint=size(found["checkpoint_bytes"]),
    )


def _describe_source(source: dict[str, Any]) -> str:
    if source["tokens"] is None:
        return "not checked"
    return (
        f"{source['tokens']:,} tokens, {source['epochs']:,.2f} epochs; "
        f"{source['held_out_tokens']:,} held out, {source['tokens_left_over']} left over each epoch"
    )


def out_of_memory(found: Summary) -> str:
    """What to say when a run that was found to fit did not."""
    if (rows := found["micro_batch_size"]) > 1:
        smaller = max(n for n in range(1, rows) if rows % n == 0)
        fix = f"Set train.micro_batch_size={smaller}"
    else:
        fix = "Set compute.remat=full" if found["remat"] == "none" else "Use more devices"
    return (
        f"Out of memory: passes of {rows} rows were to take {size(found['bytes_per_device'])} of "
        f"each device's {size(found['capacity_per_device'])}, with "
        f"{size(found['state_bytes_per_device'])} of weights and optimizer state. "
        f"{fix}, or free the memory that other programs hold."
    )
