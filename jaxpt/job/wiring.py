"""The parts that the loop is given, made from the config. None of them needs a run folder."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxpt.config.data import SourceConfig, Timeline
from jaxpt.config.model import ModelConfig
from jaxpt.config.run import Config
from jaxpt.config.training import GIVEN_OPTIMIZER
from jaxpt.convert.stored import opening_token
from jaxpt.corpus.sources import open_source
from jaxpt.corpus.store import TokenStore, copied_share, shared_files
from jaxpt.data.held_out import HeldOutSequences
from jaxpt.data.pipeline import StepBatch
from jaxpt.devices import hosts
from jaxpt.devices.chips import Chip
from jaxpt.errors import UserError, under
from jaxpt.evaluate.scoring import held_out_loss, samples, set_losses
from jaxpt.evaluate.tasks import NEEDS_CAUSAL, Benchmarks, open_tasks
from jaxpt.fit.layouts import Workload
from jaxpt.infer import Model
from jaxpt.job.inputs import Inputs, remote_only
from jaxpt.job.source_records import token_cache
from jaxpt.kernels.self_test import attention_error, grouped_error
from jaxpt.model.layers import Compute
from jaxpt.model.network import Network
from jaxpt.runs.metrics import Line, basis_of
from jaxpt.system.console import log
from jaxpt.training.loop import Observer, StepFunction
from jaxpt.training.metrics import Every, MetricsLogger, Sink
from jaxpt.training.optimizer import BranchPoint, learning_rate
from jaxpt.training.progress import Controls
from jaxpt.training.step import State, TrainStep


def workload(
    config: Config,
    vocab_size: int,
    new_tokens: tuple[int, ...] = (),
    teacher: ModelConfig | None = None,
) -> Workload:
    network = Network(config.whole_model, vocab_size, config.train.loss, config.lora, new_tokens)
    return _workload_of(config, network, Network(teacher, vocab_size) if teacher else None)


def _workload_of(config: Config, network: Network, teacher: Network | None) -> Workload:
    return Workload(
        network,
        config.data,
        config.train,
        config.optimizer,
        config.mesh,
        config.compute,
        config.log,
        distill=config.distill,
        teacher=teacher,
    )


def step_function(
    config: Config, steps: Sequence[TrainStep], branch: BranchPoint | None = None
) -> StepFunction:
    """The compiled step for each batch's shape, with the settings for each step's number."""
    by_shape = {step.batch_shape: step for step in steps}
    sampled_steps = config.train.sampled_steps
    stage_starts = {stage.start_step for stage in config.data.stages}
    if sampled_steps:  # The first exact loss is no spike, if it is above the estimates.
        stage_starts.add(sampled_steps + 1)

    def run(state: State, batch: StepBatch) -> tuple[State, dict[str, jax.Array]]:
        controls = Controls(
            step=np.int32(batch.step),
            seed=np.int32(config.seed),
            lr=np.float32(scheduled_rate(config, batch.step, branch)),
            spike_threshold=np.float32(config.spikes.threshold or np.inf),
            skip=np.bool_(batch.step in config.train.skip_steps),
            new_stage=np.bool_(batch.step in stage_starts),
            samples_softmax=np.bool_(batch.step <= sampled_steps),
        )
        step = by_shape[cast(Any, batch.batch.inputs.shape)]
        capacity = step.compute.kernel.capacity_for(batch.most_segments or 0)
        return step(state, batch.batch, controls, capacity)

    return run


def kernel_error(network: Network, compute: Compute) -> float:
    """How far the kernels are from their definitions. It raises if that is too far."""
    log.info("Testing the kernels.")
    model, options = network.config, dict(compute.compiler_options)
    errors = [
        attention_error(compute.kernel, call, grouped=model.kv_heads < model.heads, options=options)
        for call in network.attention_calls
    ]
    if model.experts:
        widths = (model.width, model.expert_width)
        errors.append(grouped_error(compute.grouped, widths, compute.dtype, options))
    return max(errors, default=0)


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
    work = _workload_of(
        config, step.network, step.distillation.network if step.distillation else None
    )
    rate = functools.partial(scheduled_rate, config, branch=branch)
    is_given = config.optimizer.name == GIVEN_OPTIMIZER  # Then only Optax knows the rate.
    return MetricsLogger(
        steps=Every((config.log.every,), config.train.steps),
        last_step=config.train.steps,
        run_dir=config.run_dir,
        learning_rate=(lambda _: None) if is_given else rate,
        tokens_after=timeline.tokens,
        flops_after=functools.partial(work.total_flops, timeline),
        peak_flops=chip.flops and chip.flops * step.mesh.size,
        max_skipped_in_a_row=config.spikes.max_in_a_row,
        sinks=sinks,
        guessing_loss=math.log(step.network.vocab_size),
    )


# A run's evaluations: opened and checked before step 1, then given to the loop as observers.


class Evaluation(NamedTuple):
    run: Callable[..., Line]
    """Takes a model and its step, and as a keyword the `batch_size` that fits."""
    scored_on: Callable[[int], dict[str, str]] = lambda _: {}
    """The basis of each score that it gives at a step."""


def open_evaluations(config: Config, inputs: Inputs) -> list[Evaluation]:
    """Every host must call this."""
    settings = config.eval

    def sample(model: Model, step: int, **_: int) -> Line:
        return samples(model, prompts=settings.prompts, tokens=settings.sample_tokens)

    return [
        _of_held_out_text(config, inputs),
        *([_of_sets(config, inputs)] if settings.sets else []),
        *([_of_tasks(config, inputs)] if settings.tasks else []),
        Evaluation(sample),
    ]


def _of_held_out_text(config: Config, inputs: Inputs) -> Evaluation:
    batches, most = inputs.batches, config.eval.max_tokens

    def shares(step: int) -> dict[str, float]:
        stages = config.data.weights_by_stage()
        weights = stages[max(start for start in stages if start <= max(step, 1))]
        return {name: each / sum(weights.values()) for name, each in weights.items() if each}

    def run(model: Model, step: int, **sizes: int) -> Line:
        return held_out_loss(model, batches=batches, weights=shares(step), max_tokens=most, **sizes)

    def scored_on(step: int) -> dict[str, str]:
        texts = []
        for name, share in shares(step).items():
            sequences = batches.sources[name]
            text = _basis_of_text(sequences.store, config)
            texts.append((text, sequences.held_out_mark, round(share, 9)))
        holdout = config.eval.holdout
        return {"eval_loss": basis_of(sorted(texts), holdout)} if holdout else {}

    return Evaluation(run, scored_on)


def _basis_of_text(store: TokenStore, config: Config) -> str:
    """A causal model has no mask rate."""
    text = store.corpus or store.fingerprint
    return basis_of(text, config.eval.max_tokens, config.data.mask_rate)


def _of_tasks(config: Config, inputs: Inputs) -> Evaluation:
    with hosts.together(), under("eval.tasks"):
        if not config.model.causal:
            raise UserError(NEEDS_CAUSAL)
        tasks = open_tasks(config.eval.tasks, config.eval.task_limit) if hosts.is_first() else []
    benchmarks = Benchmarks(tasks, inputs.tokenizer, config.data.seq_len)
    return Evaluation(
        lambda model, step, batch_size, **_: {"eval_tasks": benchmarks(model, batch_size)},
        lambda _: {f"eval_tasks.{name}": basis for name, basis in benchmarks.bases.items()},
    )


def _of_sets(config: Config, inputs: Inputs) -> Evaluation:
    """The first host makes the tokens, once."""
    stores = hosts.first_then_others(functools.partial(_open_sets, config, inputs), remote_only)
    hosts.require_agreement({f"eval.sets.{n}": store.fingerprint for n, store in stores.items()})
    objective, most = inputs.batches.objective, config.eval.max_tokens
    sets = {name: HeldOutSequences(store, objective, most) for name, store in stores.items()}
    bases = {f"eval_sets.{name}": _basis_of_text(store, config) for name, store in stores.items()}
    losses = functools.partial(set_losses, sets=sets, seq_len=objective.seq_len)
    return Evaluation(lambda model, step, **sizes: losses(model, **sizes), lambda _: bases)


def _open_sets(
    config: Config, inputs: Inputs, shared: dict[str, TokenStore] | None
) -> dict[str, TokenStore]:
    stores, cache = {}, token_cache(config)
    for name, own in config.eval.sets.items():
        with under(f"eval.sets.{name}"):
            stores[name] = (shared or {}).get(name) or open_source(
                SourceConfig(**dict(own)), inputs.tokenizer, cache, scored=True
            )
    if hosts.is_first():
        _refuse_trained_on(config, inputs, stores)
    return stores


_MOST_COPIED = 0.25  # Of a set. A dataset's splits often have a few percent in common.


def _refuse_trained_on(config: Config, inputs: Inputs, sets: dict[str, TokenStore]) -> None:
    stages = config.data.weights_by_stage().values()
    for source, sequences in inputs.batches.sources.items():
        for name, store in sets.items() if any(weights.get(source) for weights in stages) else ():
            if shared := shared_files({"set": store, "source": sequences.store}):
                raise UserError(
                    f"eval.sets.{name}: its text would be trained on, since data.sources.{source} "
                    f"reads {shared['set', 'source']}. Move that file out of the source, or "
                    "narrow the source's path with a glob."
                )
            if (share := copied_share(store, sequences.store)) > _MOST_COPIED:
                raise UserError(
                    f"eval.sets.{name}: {share:.0%} of its text would be trained on, since "
                    f"data.sources.{source} has it too. Take that text out of the set, or the "
                    "set out of eval.sets."
                )


def model_at(
    state: State, step: TrainStep, inputs: Inputs, between_launches: Callable[[Any], None]
) -> Model:
    """On the run's own mesh. The next step uses its weights up."""
    compute = replace(step.compute, interleave=1)  # The weights are given in the layers' order.
    tokenizer, weights = inputs.tokenizer, step.weights_in(state)
    opening = opening_token(tokenizer, inputs.predicts_first_token)
    return Model(step.network, tokenizer, weights, step.mesh, compute, opening, between_launches)


def observers(
    config: Config,
    evaluations: list[Evaluation],
    step: TrainStep,
    inputs: Inputs,
    between_launches: Callable[[Any], None],
) -> list[Observer]:
    def run(evaluation: Evaluation, state: State, line: Line) -> Line:
        between_launches(state.progress)
        model = model_at(state, step, inputs, between_launches)
        size = step.sequences_at_once
        results = evaluation.run(model, line["step"], batch_size=size)
        if bases := evaluation.scored_on(line["step"]):
            results["scored_on"] = line.get("scored_on", {}) | bases
        return results

    steps = Every((config.eval.every,), config.train.steps)
    return [Observer(steps, functools.partial(run, each)) for each in evaluations]
