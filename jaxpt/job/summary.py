"""What the checks found, as `check --json` and `bench --json` print it."""

import math
from typing import Any

from jaxpt.config.run import Config
from jaxpt.config.timeline import Timeline
from jaxpt.data.mixture import Mixture
from jaxpt.devices.machine import Machine
from jaxpt.devices.mesh import MeshShape
from jaxpt.errors import UserError
from jaxpt.fit.memory import state_bytes
from jaxpt.fit.search import Fit, collectives
from jaxpt.fit.workload import Workload
from jaxpt.job.budget import declared_sizes
from jaxpt.job.inputs import Inputs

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
