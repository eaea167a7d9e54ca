"""What the checks found, as `check --json` and `bench --json` print it."""

import math
from typing import Any

from jaxpt.config.data import Timeline
from jaxpt.config.run import Config
from jaxpt.data.mixture import Mixture
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.errors import UserError
from jaxpt.fit.layouts import Workload
from jaxpt.fit.memory import state_bytes
from jaxpt.fit.search import Fit, collectives
from jaxpt.job.inputs import Inputs, declared_sizes
from jaxpt.system.console import duration, size

# MERGED job.summary

Summary = dict[str, Any]

ASSUMED_MFU = 0.4


def summarise(
    config: Config,
    work: Workload,
    machine: Machine,
    fit: Fit,
    inputs: Inputs | None,
    timeline: Timeline,
) -> Summary:
    network, layout, chip = work.network, fit.layout, machine.chip
    steps, flops = config.train.steps, work.total_flops(timeline, config.train.steps)
    compiled: Any = fit.program and fit.program.memory_analysis()
    return {
        "run_dir": config.run_dir,
        "parameters": network.parameters,
        "active_parameters": network.active_parameters,
        "vocab_size": network.vocab_size,
        "steps": steps,
        "tokens_per_step": max(shape.tokens for shape, _ in timeline.spans(steps)),
        "total_tokens": timeline.tokens(steps),
        "flops": flops,
        "seconds": flops / (ASSUMED_MFU * chip.flops * machine.count) if chip.flops else None,
        "assumed_mfu": ASSUMED_MFU,
        "sources": _sources(config, inputs, timeline),
        "chip": chip.name,
        "devices": math.prod(layout.mesh),
        "devices_are_cores": math.prod(layout.mesh) > machine.count,
        "mesh": layout.mesh._asdict(),
        "dtype": layout.compute.dtype,
        "matmul": "fp8" if layout.compute.fp8 else layout.compute.dtype,
        "experts": layout.compute.grouped.name if network.config.experts else None,
        "experts_reason": layout.compute.grouped.reason if network.config.experts else None,
        "attention": layout.compute.kernel.name,
        "attention_reason": layout.compute.kernel.reason,
        "remat": layout.compute.remat,
        "unroll": layout.compute.unroll,
        "micro_batch_size": layout.micro_batch_size,
        "passes": layout.passes,
        "bytes_per_device": fit.bytes_per_device,
        "state_bytes_per_device": state_bytes(work, layout.mesh),
        "capacity_per_device": chip.memory,
        "memory_from": "compiler" if fit.program else "estimate",
        "fits": fit.fits,
        "compiled_argument_bytes": compiled.argument_size_in_bytes if compiled else None,
        "collectives": collectives(fit.program) if fit.program else None,
        "checkpoint_bytes": state_bytes(work, MeshShape()),
        "config": config.model_dump(mode="json"),
    }


def _sources(config: Config, inputs: Inputs | None, timeline: Timeline) -> dict[str, Summary]:
    mixture, steps = Mixture(config.data.weights_by_stage(), timeline), config.train.steps
    used, read = mixture.rows_used(steps), mixture.tokens_used(steps)
    if not inputs:
        sizes = declared_sizes(config)
        return {
            name: {
                "tokens": source.tokens,
                "tokens_read": read[name],
                "epochs": read[name] / sizes[name] if sizes.get(name) else None,
            }
            for name, source in config.data.sources.items()
        }
    return {
        name: {
            "tokens": rows.store.tokens,
            "tokens_read": read[name],
            "epochs": rows.epochs(used[name]),
            "held_out_tokens": rows.held_out,
            "tokens_left_over": rows.tokens - rows.per_epoch * rows.stride,
        }
        for name, rows in inputs.batches.sources.items()
    }


def at_mfu(found: Summary, mfu: float) -> Summary:
    """With the run's time at a measured MFU."""
    if not found["seconds"]:
        raise UserError(f"--mfu: the peak speed of a {found['chip']} is not known. Leave it out.")
    return found | {"seconds": found["seconds"] * found["assumed_mfu"] / mfu, "assumed_mfu": mfu}


# MERGED job.describe
# A run's summary, as lines for a person.

_LAYOUT = """\
devices   {devices} × {chip}{core}: {axes}{traffic}
compute   {dtype}{fp8}, {passes} × {micro_batch_size} sequences a device, remat {remat}
attention {attention} ({attention_reason})"""
_RUN = """\
{data}
run       {steps:,} steps of {up_to}{tokens_per_step:,} tokens, {total_tokens:,} in all, \
{flops:.2g} FLOPs{time}
{layout}
memory    {needed} of {capacity} a device ({memory_from})
folder    {run_dir}, {checkpoint} a checkpoint"""


def describe(found: Summary) -> str:
    sources = (f"{name}: {_describe_source(each)}" for name, each in found["sources"].items())
    seconds, mfu = found["seconds"], found["assumed_mfu"]
    return f"{_describe_model(found)}\n{_RUN}".format(
        **found,
        data="\n".join(f"data      {source}" for source in sources),
        time=f", {duration(seconds)} at {mfu:.0%} MFU" if seconds else "",
        up_to="up to " * (found["total_tokens"] != found["steps"] * found["tokens_per_step"]),
        layout=_describe_layout(found),
        needed=size(found["bytes_per_device"]),
        capacity=size(capacity)
        if (capacity := found["capacity_per_device"])
        else "an unknown amount",
        checkpoint=size(found["checkpoint_bytes"]),
    )


def _describe_model(found: Summary) -> str:
    total, active = found["parameters"], found["active_parameters"]
    return (
        f"model     {found['config']['model']['family']}, {total:,} parameters"
        f"{f' ({active:,} active)' * (active < total)}, a vocabulary of {found['vocab_size']:,}"
    )


def _describe_layout(found: Summary) -> str:
    traffic = "".join(f"; {n} {kind}" for kind, n in (found["collectives"] or {}).items())
    mesh = found["mesh"].items()
    axes = ", ".join(
        f"{axis} {n}" for axis, n in mesh if n > 1 or axis not in ("expert", "context")
    )
    emulated = " (emulated, so no faster)" * (found["chip"] == "cpu")
    fp8 = f" with fp8 products{emulated}" * (found["matmul"] == "fp8")
    layout = _LAYOUT + "\nexperts   {experts} ({experts_reason})" * bool(found["experts"])
    core = " core" * found["devices_are_cores"]
    return layout.format(**found, core=core, axes=axes, traffic=traffic, fp8=fp8)


_BENCH = """\
machine   {device_kind}; jaxpt {versions[jaxpt]}, jax {versions[jax]}
{layout}
batch     {config[train][batch_size]} × {config[data][seq_len]:,} tokens, {config[optimizer][name]}
speed     {tokens_per_second:,.0f} tokens/s{utilisation}
memory    {peak} at the peak
start     {seconds_to_first_step:.1f} s to the end of the first step
kernel    off by {kernel_error:.1e} of the largest value at most"""


def describe_bench(found: Summary) -> str:
    lines = [
        f"{_describe_model(found)}\n{_BENCH}".format(
            **found,
            layout=_describe_layout(found),
            utilisation=f", {found['mfu']:.1%} MFU" if found["mfu"] else "",
            peak=size(found["peak_bytes"]),
        )
    ]
    for each in found.get("candidates", []):
        rate = each["tokens_per_second"]
        changes = " ".join(key for key in each["overrides"] if key not in found["best"])
        outcome = f"{rate:,.0f} tokens/s" if rate else "out of memory"
        lines.append(f"tried     {outcome}: {changes or 'the best'}")
    return "\n".join([*lines, f"best      {' '.join(found['best'])}"] if "best" in found else lines)


def _describe_source(source: dict[str, Any]) -> str:
    if source["epochs"] is None:
        return f"not checked; {source['tokens_read']:,} tokens will be read"
    if "held_out_tokens" not in source:
        return f"{source['tokens']:,} tokens as declared, {source['epochs']:,.2f} epochs"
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
        leaner = {"none": "selective", "selective": "full"}.get(found["remat"])
        fix = f"Set compute.remat={leaner}" if leaner else "Use more devices"
    return (
        f"Out of memory: micro-batches of {rows} were to take {size(found['bytes_per_device'])} of "
        f"each device's {size(found['capacity_per_device'])}, with "
        f"{size(found['state_bytes_per_device'])} of weights and optimizer state. "
        f"{fix}, or free the memory that other programs hold."
    )
