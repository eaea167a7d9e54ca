"""The parts that the loop is given, made from the config. None of them needs a run folder."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxpt.config.run import Config
from jaxpt.config.timeline import Timeline
from jaxpt.data.pipeline import StepBatch
from jaxpt.devices.chips import Chip
from jaxpt.fit.workload import Workload
from jaxpt.kernels.grouped.self_test import self_test as grouped_self_test
from jaxpt.kernels.kernel import Mask
from jaxpt.kernels.self_test import self_test
from jaxpt.model.compute import Compute
from jaxpt.model.network import Network
from jaxpt.optim.groups import rates_of
from jaxpt.optim.schedule import BranchPoint, learning_rate
from jaxpt.system.console import log
from jaxpt.training.loop import StepFunction
from jaxpt.training.metrics import Every, MetricsLogger, Sink
from jaxpt.training.step import Controls, State, TrainStep


def workload(config: Config, vocab_size: int) -> Workload:
    network = Network(config.whole_model, vocab_size)
    rates_of(config.optimizer, network.weights)  # It refuses a group that matches no weight.
    return _workload_of(config, network)


def _workload_of(config: Config, network: Network) -> Workload:
    sections = (config.data, config.train, config.optimizer, config.mesh, config.compute)
    return Workload(network, *sections, config.log)


def step_function(
    config: Config, steps: Sequence[TrainStep], branch: BranchPoint | None = None
) -> StepFunction:
    """The compiled step for each batch's shape, with the settings for each step's number."""
    by_shape = {step.batch_shape: step for step in steps}

    def run(state: State, batch: StepBatch) -> tuple[State, dict[str, jax.Array]]:
        controls = Controls(
            step=np.int32(batch.step),
            seed=np.int32(config.seed),
            lr=np.float32(scheduled_rate(config, batch.step, branch)),
            spike_threshold=np.float32(config.spikes.threshold or np.inf),
            skip=np.bool_(batch.step in config.train.skip_steps),
            new_mix=np.bool_(any(stage.start_step == batch.step for stage in config.data.stages)),
        )
        step = by_shape[cast(Any, batch.batch.inputs.shape)]
        capacity = step.compute.kernel.capacity_for(batch.most_segments or 0)
        return step(state, batch.batch, controls, capacity)

    return run


def kernel_error(network: Network, compute: Compute) -> float:
    """How far the kernels are from their definitions. It raises if that is too far."""
    log.info("Testing the kernels.")
    model, windows = network.config, {spec.window for spec in network.config.layer_specs}
    grouped, options = model.kv_heads < model.heads, dict(compute.compiler_options)
    errors = [
        self_test(compute.kernel, Mask(model.causal, window), grouped=grouped, options=options)
        for window in windows
    ]
    if model.experts:
        widths = (model.width, model.expert_width)
        errors.append(grouped_self_test(compute.grouped, widths, compute.dtype, options))
    return max(errors)


def scheduled_rate(config: Config, step: int, branch: BranchPoint | None = None) -> float:
    return learning_rate(step, config.optimizer.lr, config.schedule, config.train.steps, branch)


def metrics_logger(
    config: Config,
    timeline: Timeline,
    step: TrainStep,
    chip: Chip,
    sinks: list[Sink],
    branch: BranchPoint | None = None,
) -> MetricsLogger:
    work = _workload_of(config, step.network)
    return MetricsLogger(
        steps=Every((config.log.every,), config.train.steps),
        last_step=config.train.steps,
        run_dir=config.run_dir,
        learning_rate=functools.partial(scheduled_rate, config, branch=branch),
        tokens_after=timeline.tokens,
        flops_after=functools.partial(work.total_flops, timeline),
        peak_flops=chip.flops and chip.flops * step.mesh.size,
        max_skipped_in_a_row=config.spikes.max_in_a_row,
        sinks=sinks,
        guessing_loss=math.log(step.network.vocab_size),
    )
