"""What a run will do, as `check` and `show` print it: its figures, and the text of any step."""

import math
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NotRequired, TypedDict

import numpy as np

from jaxpt.config.data import Timeline
from jaxpt.config.run import Config
from jaxpt.data.mixture import Mixture
from jaxpt.data.objectives import Batch, stack
from jaxpt.data.packing import PackedSequences
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.errors import UserError
from jaxpt.fit.layouts import Workload
from jaxpt.fit.memory import frozen_bytes, resident_bytes, state_bytes
from jaxpt.fit.search import Fit, collectives, in_words, leaner_ways
from jaxpt.fit.traffic import ASSUMED_MFU, bytes_between_nodes, seconds_on_links
from jaxpt.job.inputs import Inputs, declared_sizes, open_inputs, with_steps
from jaxpt.job.origin import last_step_before, timeline_of
from jaxpt.model.gated_delta import HOW_COMPUTED
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.system.console import duration, size
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer


class SourceSummary(TypedDict):
    """Of a source that was not opened, only what the config declares is known."""

    tokens: int | None
    tokens_read: int
    epochs: float | None
    held_out_tokens: NotRequired[int]
    tokens_left_over: NotRequired[int]
    conversations: NotRequired[int]
    conversations_too_long: NotRequired[int]


class Summary(TypedDict):
    """The keys of `check --json`."""

    run_dir: str
    parameters: int
    active_parameters: int
    trained_parameters: int
    teacher_parameters: int | None
    vocab_size: int
    steps: int
    tokens_per_step: int
    total_tokens: int
    flops: float
    seconds: float | None
    assumed_mfu: float
    sources: dict[str, SourceSummary]
    chip: str
    devices: int
    devices_are_cores: bool
    mesh: dict[str, int]
    dtype: str
    matmul: str
    experts: str | None
    experts_reason: str | None
    attention: str
    attention_reason: str
    recurrence: str | None
    remat: str
    unroll: bool
    offload: bool
    instead_of_offload: dict[str, int]
    micro_batch_size: int
    passes: int
    interleave: int
    bubble: float
    bytes_between_nodes: int
    network_seconds: float
    bytes_per_device: int
    state_bytes_per_device: int
    capacity_per_device: int
    memory_from: str
    fits: bool
    compiled_argument_bytes: int | None
    collectives: dict[str, int] | None
    checkpoint_bytes: int
    frozen_bytes: int
    config: dict[str, Any]
    given: dict[str, Any]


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
    is_last_resort = fit.fits and layout.offload and work.optimizer.offload == "auto"
    speed = ASSUMED_MFU * (chip.flops or 0) * machine.count * (1 - layout.bubble)
    on_links = steps * seconds_on_links(work, machine, layout)
    return {
        "run_dir": config.run_dir,
        "parameters": network.parameters,
        "active_parameters": network.active_parameters,
        "trained_parameters": sum(math.prod(network.real_shape(name)) for name in work.rule.rates),
        "teacher_parameters": work.teacher.parameters if work.teacher else None,
        "vocab_size": network.vocab_size,
        "steps": steps,
        "tokens_per_step": max(shape.tokens for shape, _ in timeline.spans(steps)),
        "total_tokens": timeline.tokens(steps),
        "flops": flops,
        "seconds": flops / speed + on_links if speed else None,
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
        "recurrence": HOW_COMPUTED if network.config.delta else None,
        "remat": layout.compute.remat,
        "unroll": layout.compute.unroll,
        "offload": layout.offload,
        "instead_of_offload": leaner_ways(work, machine) if is_last_resort else {},
        "micro_batch_size": layout.micro_batch_size,
        "passes": layout.micro_batches * layout.in_flight,
        "interleave": layout.compute.interleave,
        "bubble": layout.bubble,
        "bytes_between_nodes": bytes_between_nodes(work, machine, layout),
        "network_seconds": on_links,
        "bytes_per_device": fit.bytes_per_device,
        "state_bytes_per_device": resident_bytes(work, layout),
        "capacity_per_device": chip.memory,
        "memory_from": "compiler" if fit.program else "estimate",
        "fits": fit.fits,
        "compiled_argument_bytes": compiled.argument_size_in_bytes if compiled else None,
        "collectives": collectives(fit.program) if fit.program else None,
        "checkpoint_bytes": state_bytes(work, MeshShape()),
        "frozen_bytes": frozen_bytes(work, MeshShape(), "float32"),
        "config": config.model_dump(mode="json"),
        "given": config.given,
    }


def _sources(config: Config, inputs: Inputs | None, timeline: Timeline) -> dict[str, SourceSummary]:
    mixture, steps = Mixture(config.data.weights_by_stage(), timeline), config.train.steps
    used, read = mixture.sequences_used(steps), mixture.tokens_used(steps)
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
    found: dict[str, SourceSummary] = {
        name: {
            "tokens": sequences.store.tokens,
            "tokens_read": read[name],
            "epochs": sequences.epochs(used[name]),
            "held_out_tokens": sequences.held_out,
            "tokens_left_over": sequences.left_over,
        }
        for name, sequences in inputs.batches.sources.items()
    }
    for name, sequences in inputs.batches.sources.items():
        if isinstance(sequences, PackedSequences):
            found[name]["conversations"] = sequences.packing.conversations
            found[name]["conversations_too_long"] = sequences.packing.too_long
    return found


def at_mfu(found: Summary, mfu: float) -> Summary:
    """With the run's time at a measured MFU."""
    if not (seconds := found["seconds"]):
        raise UserError(f"--mfu: the peak speed of a {found['chip']} is not known. Leave it out.")
    working = (seconds - found["network_seconds"]) * found["assumed_mfu"] / mfu
    return {**found, "seconds": working + found["network_seconds"], "assumed_mfu": mfu}


def describe(found: Summary) -> str:
    steps, tokens, total = found["steps"], found["tokens_per_step"], found["total_tokens"]
    length = f"{steps:,} steps of {'up to ' if total != steps * tokens else ''}{tokens:,} tokens"
    seconds, capacity = found["seconds"], found["capacity_per_device"]
    time = f", {duration(seconds)} at {found['assumed_mfu']:.0%} MFU" if seconds else ""
    if time and (found["bubble"] or found["network_seconds"]):
        time += " while the devices work"
    room = size(capacity) if capacity else "an unknown amount"
    once = f", and up to {size(frozen)} once" if (frozen := found["frozen_bytes"]) else ""
    lines = [
        describe_model(found),
        *(f"data      {name}: {_describe_source(each)}" for name, each in found["sources"].items()),
        f"run       {length}, {total:,} in all, {found['flops']:.2g} FLOPs{time}",
        *describe_layout(found),
        f"memory    {size(found['bytes_per_device'])} of {room} a device ({found['memory_from']})",
        *_describe_offload(found),
        f"folder    {found['run_dir']}, {size(found['checkpoint_bytes'])} a checkpoint{once}",
    ]
    return "\n".join(lines)


def describe_model(found: Summary) -> str:
    total, config = found["parameters"], found["config"]
    active, trained = found["active_parameters"], found["trained_parameters"]
    parts = [f"{active:,} active"] if active < total else []
    if trained < total or config["lora"]:
        parts.append(f"{trained:,} trained")
    of_them = f" ({', '.join(parts)})" if parts else ""
    line = (
        f"model     {config['model']['family']}, {total:,} parameters{of_them}, "
        f"a vocabulary of {found['vocab_size']:,}"
    )
    if teachers := found["teacher_parameters"]:
        line += f"\nteacher   {config['distill']['teacher']}, {teachers:,} parameters"
    return line


def _describe_offload(found: Summary) -> Iterator[str]:
    if found["offload"]:
        is_asked = found["config"]["optimizer"]["offload"] is True
        why = "as asked" if is_asked else "since nothing else fits"
        yield f"offload   the optimizer's state waits on the host between updates, {why}"
    if ways := found["instead_of_offload"]:
        yield f"          without that, a step would take {in_words(ways)}"


def describe_layout(found: Summary) -> Iterator[str]:
    chip = f"{found['chip']} core" if found["devices_are_cores"] else found["chip"]
    mesh = found["mesh"].items()
    axes = [f"{axis} {n}" for axis, n in mesh if n > 1 or axis in ("data", "fsdp", "tensor")]
    traffic = "".join(f"; {n} {kind}" for kind, n in (found["collectives"] or {}).items())
    yield f"devices   {found['devices']} × {chip}: {', '.join(axes)}{traffic}"
    if found["bubble"]:
        yield f"pipeline  interleave {found['interleave']}, a bubble of {found['bubble']:.0%}"
    if sent := found["bytes_between_nodes"]:
        each = f"{found['network_seconds'] / found['steps']:.3g} s"
        link = f"mesh.link_gbps={found['config']['mesh']['link_gbps']:g}"
        yield f"network   {size(sent)} between nodes a step, which takes {each} at {link}"
    emulated = " (emulated, so no faster)" if found["chip"] == "cpu" else ""
    fp8 = f" with fp8 products{emulated}" if found["matmul"] == "fp8" else ""
    batch = f"{found['passes']} × {found['micro_batch_size']} sequences a device"
    yield f"compute   {found['dtype']}{fp8}, {batch}, remat {found['remat']}"
    yield f"attention {found['attention']} ({found['attention_reason']})"
    if found["recurrence"]:
        yield f"delta     {found['recurrence']}"
    if found["experts"]:
        yield f"experts   {found['experts']} ({found['experts_reason']})"


def _describe_source(source: SourceSummary) -> str:
    if source["epochs"] is None:
        return f"not checked; {source['tokens_read']:,} tokens will be read"
    if "held_out_tokens" not in source:
        return f"{source['tokens']:,} tokens as declared, {source['epochs']:,.2f} epochs"
    left = f"{source['tokens_left_over']} left over each epoch"
    if conversations := source.get("conversations"):
        left = f"{source['conversations_too_long']:,} of {conversations:,} conversations too long"
    return (
        f"{source['tokens']:,} tokens, {source['epochs']:,.2f} epochs; "
        f"{source['held_out_tokens']:,} held out, {left}"
    )


def out_of_memory(found: Summary) -> str:
    """What to say when a run that was found to fit did not."""
    if (sequences := found["micro_batch_size"]) > 1:
        smaller = max(n for n in range(1, sequences) if sequences % n == 0)
        fix = f"Set train.micro_batch_size={smaller}"
    else:
        leaner = {"none": "selective", "selective": "full"}.get(found["remat"])
        fix = f"Set compute.remat={leaner}" if leaner else "Use more devices"
    return (
        f"Out of memory: micro-batches of {sequences} were to take "
        f"{size(found['bytes_per_device'])} of each device's {size(found['capacity_per_device'])}, "
        f"with {size(found['state_bytes_per_device'])} of weights and optimizer state. "
        f"{fix}, or free the memory that other programs hold."
    )


def _inputs_and_steps(config: Config, step: int | None = None) -> tuple[Inputs, int]:
    """A run's text is given only if, up to `step` or its newest, it is still what the run saw."""
    run, stored = RunDir(locate(config.run_dir)), last_step_before(config)
    if not run.started and config.branch_from:
        run = RunDir.open(split_step(config.branch_from)[0])
    saved, earlier, is_same = run.config() if run.started else None, None, False
    if saved and saved.seed == config.seed and saved.eval.holdout == config.eval.holdout:
        earlier = run
        is_same = saved.data.sources == config.data.sources and saved.tokenizer == config.tokenizer
    else:  # Its record would overrule those two keys, so the text is that of a new run.
        stored = None
    _, timeline = timeline_of(config, stored)
    done = stored.step if stored else 0
    inputs = open_inputs(
        config, earlier, step or done + 1, compare=is_same, timeline=timeline, trained_to=done
    )
    return inputs, with_steps(config, timeline, lambda: inputs).train.steps


def all_batches(config: Config) -> Iterator[Batch[np.ndarray]]:
    inputs, steps = _inputs_and_steps(config)
    draws = map(inputs.batches.mixture.draws, range(1, steps + 1))
    return (stack(inputs.batches.sequences(each)) for each in draws)


def sequences_of_step(config: Config, step: int) -> list[dict[str, Any]]:
    """Each sequence of the step's batch, and where its documents came from. It opens no device."""
    inputs, steps = _inputs_and_steps(config, step)
    if step > steps:
        raise UserError(f"--step {step}: the run has only {steps} steps.")
    shown = []
    for name, index in inputs.batches.mixture.draws(step):
        source = inputs.batches.sources[name]
        sequence = source[index]
        places = [place for span in source.spans(index) for place in source.store.locations(*span)]
        tokens, starts = sequence.tokens, sequence.starts
        [seen] = inputs.batches.sequences([(name, index)], inputs.batches.timeline.at(step).seq_len)
        plain = inputs.batches.objective(sequence) if inputs.batches.plugin else seen
        if not np.array_equal(seen.inputs, plain.inputs):
            tokens = np.append(seen.inputs, seen.targets[-1])
            starts = np.flatnonzero(np.diff(seen.segments)) + 1
            if len(places) != len(starts) + 1:  # Its segments are no longer those documents.
                places, starts = places[:1], starts[:0]
        documents = [
            {"file": place.file, "line": place.line, "text": inputs.tokenizer.decode(part)}
            for place, part in zip(places, np.split(tokens, starts), strict=True)
        ]
        weights = seen.weights[: len(tokens) - 1] if config.model.causal else seen.weights
        if source.store.is_chat:
            counts = np.split(np.append(0, weights) > 0, starts)
            for document, *own in zip(documents, np.split(tokens, starts), counts, strict=True):
                document["marked"] = _marked(inputs.tokenizer, *own)
        row = {"tokens": tokens.tolist(), "weights": weights.tolist(), "documents": documents}
        shown.append({"source": name, **row})
    return shown


def _marked(tokenizer: Tokenizer, ids: np.ndarray, is_weighted: np.ndarray) -> str:
    """The text, with what is in the loss between ⟦ and ⟧."""
    edges = np.flatnonzero(np.diff(is_weighted, prepend=False, append=False))
    text, cuts = tokenizer.decode(ids), [len(tokenizer.decode(ids[:edge])) for edge in edges]
    parts = (text[start:stop] for start, stop in pairwise([0, *cuts, len(text)]))
    return "".join(f"⟦{part}⟧" if number % 2 else part for number, part in enumerate(parts))


def describe_sequences(sequences: list[dict[str, Any]]) -> str:
    lines = []
    for number, sequence in enumerate(sequences, start=1):
        for document in sequence["documents"]:
            place = document["file"] + (f":{document['line']}" if document["line"] else "")
            lines.append(f"sequence {number}, source {sequence['source']}, {place}")
            lines.append(
                textwrap.indent(document.get("marked", document["text"]), "  | ", lambda _: True)
            )
    return "\n".join(lines)
