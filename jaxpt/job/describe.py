"""A run's summary, as lines for a person."""

from typing import Any

from jaxpt.job.summary import Summary
from jaxpt.system.console import duration, size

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
