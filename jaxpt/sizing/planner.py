"""Weighs the machine's speed against the amount of text, settles on a design, and says why."""

import math
import shlex
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jaxpt.clean.job import Forecast
from jaxpt.config.data import ReadOptions, SourceConfig
from jaxpt.config.yaml_file import to_yaml
from jaxpt.devices.machine import Machine, usable_cores
from jaxpt.errors import UserError
from jaxpt.fit.search import does_not_fit, find_fit
from jaxpt.fit.traffic import ASSUMED_MFU, guessed_flops
from jaxpt.job import wiring
from jaxpt.job.bench import Loop, open_bench
from jaxpt.sizing.design import (
    DECAY_TIMESCALE,
    FITTED_TOKENS_FOR_BATCH,
    LARGEST_TRIED,
    MOST_EPOCHS,
    RECIPE,
    WIDTHS,
    Design,
    Evidence,
    ModelShape,
    Text,
    batch_size_for,
    best_batch_tokens,
    holdout,
    network_of,
    recipe,
    shape_of,
)
from jaxpt.sizing.laws import effective_tokens
from jaxpt.system.console import count, duration, log

_LEAST_STEPS = 100
_MOST_TRIALS = 4
_LEAST_SEQUENCES = 4
_FLOPS_OF_A_CORE = 48e9  # Only to choose the first model to time.
_DOCUMENT_LENGTH = 900
# A run also compiles its evaluation, and saves its last step.
_START_OVER_COMPILE, _IMPORTS_AND_SAVING_SECONDS = 1.3, 5
# The most that benchmarks/learning has tried the recipe's rates at.
_TESTED_WIDTH, _TESTED_TOKENS = 512, 20e6
_WORTH_CLEANING = 0.05


class Speed(NamedTuple):
    flops: float
    """A second, as `ModelShape.cost` counts them."""
    overhead: float = 0.0
    """The seconds that a run spends before its first step and after its last."""
    mfu: float | None = None
    """If the speed is assumed."""
    on_cpu: bool = False

    def tokens_per_second(self, shape: ModelShape) -> float:
        return self.flops / shape.cost(self.on_cpu)


def assumed_speed(machine: Machine, mfu: float | None) -> Speed:
    if not machine.chip.flops:
        raise UserError(
            f"The peak speed of a {machine.chip.name} is not known. Run jaxpt plan on that "
            "machine, without --target and --mfu, and it is timed."
        )
    mfu = mfu or ASSUMED_MFU
    return Speed(mfu * machine.chip.flops * machine.count, mfu=mfu)


@dataclass(frozen=True)
class Budget:
    """All that a design is chosen by. It has either `seconds` or `tokens`."""

    seconds: float | None
    tokens: int | None
    unique_tokens: float
    speed: Speed
    machine: Machine
    lengths: dict[int, float]
    """See `Text.lengths`."""
    widths: list[int]
    evidence: Evidence = Evidence()  # noqa: RUF009

    def best(self) -> Design:
        designs = [each for each in map(self.design, self._shapes()) if each.steps >= _LEAST_STEPS]
        if not designs:
            raise UserError(self._shortage())
        if not self.tokens:
            return min(designs, key=self.loss)
        useful = effective_tokens(self.tokens, self.unique_tokens)
        wanted, size_of = self.evidence.law.parameters_fed_by(useful), self.evidence.parameters_of
        return min(designs, key=lambda each: abs(math.log(size_of(each.shape) / wanted)))

    def design(self, shape: ModelShape, batch_size: int | None = None) -> Design:
        """The longest run of this shape that the budget allows."""
        tokens = self.tokens or min(self._affordable(shape), self.most_tokens)
        design = Design(shape, batch_size or batch_size_for(shape, max(tokens, 1), self.machine), 1)
        rounded = math.ceil if self.tokens else math.floor
        return replace(design, steps=rounded(tokens / design.batch_tokens))

    @property
    def most_tokens(self) -> float:
        return MOST_EPOCHS * self.unique_tokens

    def loss(self, design: Design) -> float:
        parameters = self.evidence.parameters_of(design.shape)
        return self.evidence.law.loss_with_repeats(parameters, design.tokens, self.unique_tokens)

    def least_loss(self) -> float:
        """Of any design, even one with too few steps to be chosen."""
        return min(self.loss(each) for each in map(self.design, self._shapes()) if each.steps)

    def seconds_for(self, design: Design) -> float:
        return self.speed.overhead + design.work / self.speed.tokens_per_second(design.shape)

    def _affordable(self, shape: ModelShape) -> float:
        work = ((self.seconds or 0) - self.speed.overhead) * self.speed.tokens_per_second(shape)
        whole = Design(shape, 1, int(work / shape.seq_len))
        return work - (whole.work - whole.tokens)

    def _shapes(self) -> Iterator[ModelShape]:
        """From the smallest up, until the text or the budget is clearly too small for them."""
        for width in self.widths:
            shape = shape_of(width, self.lengths, self.speed.on_cpu)
            if shape.parameters > self.unique_tokens:  # The law does not model overfitting.
                return
            yield shape
            if self.design(shape).tokens < shape.parameters:
                return

    def _shortage(self) -> str:
        smallest = shape_of(WIDTHS[0], self.lengths, self.speed.on_cpu)
        model = f"the smallest model, of {count(smallest.parameters)} parameters,"
        least = Design(smallest, self.design(smallest).batch_size, _LEAST_STEPS)
        needed = max(smallest.parameters, least.tokens / MOST_EPOCHS)
        if self.unique_tokens < needed:
            return (
                f"Too little text: there are about {count(self.unique_tokens)} tokens to train on, "
                f"and {model} needs {count(needed)} here. Add text, or continue a trained model "
                "with init_from."
            )
        if self.tokens:
            return (
                f"Too few tokens: {model} needs {count(least.tokens)} for {_LEAST_STEPS} steps. "
                "Raise --tokens."
            )
        seconds = self.seconds_for(least)
        return (
            f"Too little time: {model} needs about {duration(seconds)} to start and take "
            f"{_LEAST_STEPS} steps. Raise --hours to {math.ceil(seconds / 36) / 100:g} or more."
        )


def settle(
    text: Text,
    machine: Machine,
    speed: Speed | None,
    seconds: float | None,
    tokens: int | None,
    evidence: Evidence,
) -> tuple[Design, Budget]:
    """The speed and the text's tokens depend on the design, so each is tried until one recurs.

    Without a `speed`, the machine is timed.
    """
    first_speed = speed or _guessed_speed(machine)
    of_ladder = None if text.tokenizer_path else evidence.tokenizer
    lengths = {of_ladder.vocab_size: 1.0} if of_ladder and of_ladder.vocab_size else text.lengths()
    unique = _unique(text)
    budget = Budget(seconds, tokens, unique, first_speed, machine, lengths, WIDTHS, evidence)
    tried: dict[tuple[ModelShape, int], Budget] = {}
    while True:
        design = budget.best()
        choice = (design.shape, design.batch_size)
        if choice in tried or len(tried) == _MOST_TRIALS:
            break
        if _fits(design, text, machine):
            text.tokenize_sample(design.shape.vocab_size)
            found = speed or _timed_speed(design, text, budget)
            budget = tried[choice] = replace(budget, unique_tokens=_unique(text), speed=found)
        elif narrower := [width for width in WIDTHS if width < design.shape.width]:
            budget = replace(budget, widths=narrower)
        else:
            raise UserError(f"Not even the smallest model fits in a {machine.chip.name}.")
    choice = choice if choice in tried else list(tried)[-1]
    design = tried[choice].design(*choice)
    _refuse_scraps(text, design)
    return design, tried[choice]


def _refuse_scraps(text: Text, design: Design) -> None:
    """Each path is a source, which must give whole sequences beside those that it holds out."""
    for name, tokens in text.sizes.items():
        if tokens < _LEAST_SEQUENCES * design.shape.seq_len:
            raise UserError(
                f"{text.sources[name].path}: has about {tokens:,} tokens, too few for a source of "
                "its own. Leave it out, or give a folder that holds it and the other text."
            )


def _unique(text: Text) -> float:
    return text.tokens * (1 - holdout(text.tokens))


def _fits(design: Design, text: Text, machine: Machine) -> bool:
    """By estimate, so that a design that is passed over costs no compiling."""
    work = wiring.workload(design.config(text), design.shape.vocab_size)
    return find_fit(work, replace(machine, devices=(), cores=())).fits


def _guessed_speed(machine: Machine) -> Speed:
    if machine.chip.platform != "cpu":
        return Speed(guessed_flops(machine))
    return Speed(_FLOPS_OF_A_CORE * usable_cores(), on_cpu=True)


def _timed_speed(design: Design, text: Text, budget: Budget) -> Speed:
    """Of the real training loop, on made-up documents."""
    shape, machine = design.shape, budget.machine
    log.info("Timing %d layers of width %d.", shape.keys["layers"], shape.width)
    seconds = min(max(budget.seconds_for(design) / 30, 3), 30)
    config = design.config(text)
    with open_bench(config, machine, shape.vocab_size, _DOCUMENT_LENGTH, seconds) as bench:
        started = time.perf_counter()
        with _nothing_cached():
            if not (fit := find_fit(bench.work, machine)).fits:
                raise does_not_fit(bench.work, machine, fit)
            loop = Loop(bench.config, machine, fit, bench.batches)
            loop.run(2)
        compiling = time.perf_counter() - started
        overhead = _START_OVER_COMPILE * compiling + _IMPORTS_AND_SAVING_SECONDS
        rate, on_cpu = design.batch_tokens / loop.seconds_per_step(seconds), budget.speed.on_cpu
        return Speed(rate * shape.cost(on_cpu), overhead, on_cpu=on_cpu)


@contextmanager
def _nothing_cached() -> Iterator[None]:
    """So that the run has as much to compile as was timed here."""
    key = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[key]
    jax.config.update(key, float("inf"))
    try:
        yield
    finally:
        jax.config.update(key, usual)


class Reason(NamedTuple):
    key: str
    """The section of the config that it explains."""
    text: str
    extrapolated: str | None = None
    """How far its evidence reaches, if the plan lies beyond that."""

    def __str__(self) -> str:
        return self.text + (f" Extrapolated: {self.extrapolated}." if self.extrapolated else "")


def reasons(design: Design, budget: Budget, text: Text) -> list[Reason]:
    shape, tokens, base = design.shape, design.tokens, recipe().optimizer
    epochs, evidence = tokens / budget.unique_tokens, budget.evidence
    is_declared = any(source.tokens for source in text.sources.values())
    is_tested = shape.width <= _TESTED_WIDTH and tokens <= _TESTED_TOKENS
    return [
        _vocabulary(design, text, evidence),
        Reason(
            "data",
            f"About {count(text.tokens)} tokens{' as declared' * is_declared}, read {epochs:.2g} "
            f"times. A context of {shape.seq_len:,} keeps attention cheap at this width.",
        ),
        Reason(
            "model",
            f"{count(network_of(shape).parameters)} parameters, at {tokens / shape.parameters:.0f} "
            "tokens for each outside the input embeddings: the best size for this compute and "
            f"this much text, by {evidence.name}.",
            _outside(evidence.parameters_of(shape), evidence.fitted_parameters, "parameters"),
        ),
        Reason(
            "train",
            f"{count(tokens)} tokens in {design.steps:,} steps of {design.batch_tokens:,}. The "
            f"Step Law (Li et al., 2025) asks for batches of {count(best_batch_tokens(tokens))}.",
            _outside(tokens, FITTED_TOKENS_FOR_BATCH, "tokens"),
        ),
        Reason(
            "optimizer",
            f"The rate of the {RECIPE} recipe, for this length of run. It is given for a width of "
            f"{base.base_width} and {base.base_batch_tokens:,} tokens a step, and muP scales it. "
            f"Weight decay has a timescale of at least {DECAY_TIMESCALE:.0%} of the run.",
            None
            if is_tested
            else f"tested up to a width of {_TESTED_WIDTH} and {count(_TESTED_TOKENS)} tokens",
        ),
        _duration(design, budget),
        Reason("advice", _advice(design, budget)),
        *(
            _cleaning(text.sources[name], found)
            for name, found in text.forecasts().items()
            if sum(found.removed.values()) + found.unseen >= _WORTH_CLEANING
        ),
    ]


def _cleaning(source: SourceConfig, found: Forecast) -> Reason:
    seen, words = sum(found.removed.values()), ["jaxpt", "clean", source.path]
    shares = ", ".join(f"{reason} {share:.1%}" for reason, share in found.removed.items())
    looked_at = source.path if found.sampled == 1 else f"a sample of {source.path}"
    text = f"Cleaning would remove {seen:.1%} of {looked_at} ({shares})."
    if found.unseen >= 0.01:
        text += f" Copies seldom meet in a sample: of the whole, {seen + found.unseen:.0%} may go."
    for key, value in source.model_dump(exclude_defaults=True).items():
        if key in (*ReadOptions.model_fields, "subset"):
            words += [f"--{key}".replace("_", "-"), str(value)]
    return Reason("cleaning", f"{text} Training cleans nothing: see `{shlex.join(words)}`.")


def _outside(amount: float, fitted: tuple[float, float], unit: str) -> str | None:
    low, high = fitted
    return None if low <= amount <= high else f"fitted on {count(low)} to {count(high)} {unit}"


def _vocabulary(design: Design, text: Text, evidence: Evidence) -> Reason:
    size = f"A vocabulary of {design.shape.vocab_size:,}"
    if text.tokenizer_path:
        return Reason("tokenizer", f"{size}, from the tokenizer that was given.")
    if evidence.tokenizer:
        return Reason("tokenizer", f"{size}, as in the runs that gave {evidence.name}.")
    if design.shape.vocab_size > LARGEST_TRIED:
        return Reason("tokenizer", f"{size}: it grows with the model, as in Tao et al. (2024).")
    whose = "usual text" if all(source.tokens for source in text.sources.values()) else "this text"
    return Reason(
        "tokenizer",
        f"{size}: a larger one would not shorten {whose} enough to repay its time.",
        _outside(design.shape.parameters, evidence.fitted_parameters, "parameters"),
    )


def _duration(design: Design, budget: Budget) -> Reason:
    speed, machine = budget.speed, budget.machine
    rate = f"{speed.tokens_per_second(design.shape):,.0f} tokens/s"
    basis = f"an assumed MFU of {speed.mfu:.0%}" if speed.mfu else "as timed just now"
    return Reason(
        "time",
        f"About {duration(budget.seconds_for(design))} on {machine.count} × {machine.chip.name}, "
        f"at {rate} ({basis}). Tokenizing the text, once, comes on top.",
        "not timed. Run jaxpt bench there, and give its --mfu" if speed.mfu else None,
    )


def _more_text_helps_more(design: Design, budget: Budget) -> bool:
    """Whether twice the text would lower the loss by more than twice the time."""
    seconds = budget.seconds or budget.seconds_for(design)
    timed = replace(budget, seconds=seconds, tokens=None)
    longer = replace(timed, seconds=2 * seconds)
    larger = replace(timed, unique_tokens=2 * budget.unique_tokens)
    return larger.least_loss() < longer.least_loss()


def _advice(design: Design, budget: Budget) -> str:
    if budget.tokens and design.tokens > budget.most_tokens:
        return f"More text is needed: past {MOST_EPOCHS} epochs, a model learns it by heart."
    if budget.seconds and budget.seconds_for(design) < 0.85 * budget.seconds:
        return (
            "The text runs out before the time: a longer run or a larger model would learn it by "
            "heart. More text would help more than more hours."
        )
    if _more_text_helps_more(design, budget):
        return "More text would help more than more hours."
    return "More hours would help more than more text."


def figures(design: Design, budget: Budget, text: Text, found: list[Reason]) -> dict[str, Any]:
    return {
        "parameters": network_of(design.shape).parameters,
        "steps": design.steps,
        "total_tokens": design.tokens,
        "corpus_tokens": text.tokens,
        "epochs": design.tokens / budget.unique_tokens,
        "tokens_per_second": budget.speed.tokens_per_second(design.shape),
        "seconds": budget.seconds_for(design),
        "reasons": [each._asdict() for each in found],
    }


def as_lines(found: list[Reason]) -> str:
    return "\n".join(
        textwrap.fill(str(each), 100, initial_indent=f"{each.key:<10}", subsequent_indent=" " * 10)
        for each in found
    )


def as_config(keys: dict[str, Any], found: list[Reason]) -> str:
    def comment(*names: str) -> list[str]:
        text = " ".join(str(each) for each in found if each.key in names)
        return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")

    lines = comment("time", "advice", "cleaning")
    for key, value in keys.items():
        lines += [*comment(key), to_yaml({key: value}, one_line=True).strip()[1:-1]]
    return "\n".join(lines) + "\n"
