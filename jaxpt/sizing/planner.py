"""Weighs the compute against the amount of text, and settles on a design."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.fit.search import find_fit
from jaxpt.job import wiring
from jaxpt.sizing import laws
from jaxpt.sizing.design import Design, holdout, rows_for
from jaxpt.sizing.shapes import WIDTHS, ModelShape, shape_of
from jaxpt.sizing.speed import Speed, guessed_speed, timed_speed
from jaxpt.sizing.text import Text
from jaxpt.system.console import count, duration, log

LEAST_STEPS = 100
_MOST_TRIALS = 4
_LEAST_SEQUENCES = 4


@dataclass(frozen=True)
class Budget:
    """All that a design is chosen by. It has either `seconds` or `tokens`."""

    seconds: float | None
    tokens: int | None
    unique_tokens: float
    speed: Speed
    machine: Machine
    vocab_sizes: list[int]
    widths: list[int]

    def best(self) -> Design:
        designs = [each for each in map(self.design, self._shapes()) if each.steps >= LEAST_STEPS]
        if not designs:
            raise UserError(self._shortage())
        if not self.tokens:
            return min(designs, key=self.loss)
        useful = laws.effective_tokens(self.tokens, self.unique_tokens)
        wanted = useful / laws.TOKENS_PER_PARAMETER
        return min(designs, key=lambda each: abs(math.log(each.shape.parameters / wanted)))

    def design(self, shape: ModelShape, batch_size: int | None = None) -> Design:
        """The longest run of this shape that the budget allows."""
        tokens = self.tokens or min(self._affordable(shape), self.most_tokens)
        design = Design(shape, batch_size or rows_for(shape, max(tokens, 1), self.machine), 1)
        rounded = math.ceil if self.tokens else math.floor
        return replace(design, steps=rounded(tokens / design.batch_tokens))

    @property
    def most_tokens(self) -> float:
        return laws.MOST_EPOCHS * self.unique_tokens

    def loss(self, design: Design) -> float:
        return laws.loss(design.shape.parameters, design.tokens, self.unique_tokens)

    def seconds_for(self, design: Design) -> float:
        return self.speed.overhead + design.work * design.shape.flops_per_token / self.speed.flops

    def _affordable(self, shape: ModelShape) -> float:
        flops = ((self.seconds or 0) - self.speed.overhead) * self.speed.flops
        work = flops / shape.flops_per_token
        whole = Design(shape, 1, int(work / shape.seq_len))
        return work - (whole.work - whole.tokens)

    def _shapes(self) -> Iterator[ModelShape]:
        """From the smallest up, until the text or the budget is clearly too small for them."""
        for width in self.widths:
            shape = shape_of(width, self.vocab_sizes)
            if shape.parameters > laws.MOST_PARAMETERS_PER_UNIQUE_TOKEN * self.unique_tokens:
                return
            yield shape
            if self.design(shape).tokens < shape.parameters:
                return

    def _shortage(self) -> str:
        smallest = shape_of(WIDTHS[0], self.vocab_sizes)
        model = f"the smallest model, of {count(smallest.parameters)} parameters,"
        least = Design(smallest, self.design(smallest).batch_size, LEAST_STEPS)
        needed = smallest.parameters / laws.MOST_PARAMETERS_PER_UNIQUE_TOKEN
        needed = max(needed, least.tokens / laws.MOST_EPOCHS)
        if self.unique_tokens < needed:
            return (
                f"Too little text: there are about {count(self.unique_tokens)} tokens to train on, "
                f"and {model} needs {count(needed)} here. Add text, or continue a trained model "
                "with init_from."
            )
        if self.tokens:
            return (
                f"Too few tokens: {model} needs {count(least.tokens)} for {LEAST_STEPS} steps. "
                "Raise --tokens."
            )
        return (
            f"Too little time: {model} needs about {duration(self.seconds_for(least))} to start "
            f"and take {LEAST_STEPS} steps. Raise --hours."
        )


def settle(
    text: Text, machine: Machine, speed: Speed | None, seconds: float | None, tokens: int | None
) -> tuple[Design, Budget]:
    """The speed and the text's tokens depend on the design, so each is tried until one recurs.

    Without a `speed`, the machine is timed.
    """
    known = (_unique(text), speed or guessed_speed(machine), machine, text.vocab_sizes, WIDTHS)
    budget, tried = Budget(seconds, tokens, *known), dict[tuple[ModelShape, int], Budget]()
    while (key := _key(design := budget.best())) not in tried and len(tried) < _MOST_TRIALS:
        if not _fits(design, text, machine):
            if not (narrower := [width for width in WIDTHS if width < design.shape.width]):
                raise UserError(f"Not even the smallest model fits in a {machine.chip.name}.")
            budget = replace(budget, widths=narrower)
            continue
        text.tokenize_sample(design.shape.vocab_size)
        found = speed or _time(design, text, budget)
        budget = tried[key] = replace(budget, unique_tokens=_unique(text), speed=found)
    key = key if key in tried else list(tried)[-1]
    _refuse_scraps(text, design := tried[key].design(*key))
    return design, tried[key]


def _refuse_scraps(text: Text, design: Design) -> None:
    """Each path is a source, which must give whole sequences beside those that it holds out."""
    for name, tokens in text.sizes.items():
        if tokens < _LEAST_SEQUENCES * design.shape.seq_len:
            raise UserError(
                f"{text.sources[name].path}: has about {tokens:,} tokens, too few for a source of "
                "its own. Leave it out, or give a folder that holds it and the other text."
            )


def _key(design: Design) -> tuple[ModelShape, int]:
    return design.shape, design.batch_size


def _unique(text: Text) -> float:
    return text.tokens * (1 - holdout(text.tokens))


def _fits(design: Design, text: Text, machine: Machine) -> bool:
    """By estimate, so that a design that is passed over costs no compiling."""
    work = wiring.workload(design.config(text), design.shape.vocab_size)
    return find_fit(work, replace(machine, devices=(), cores=())).fits


def _time(design: Design, text: Text, budget: Budget) -> Speed:
    shape = design.shape
    log.info("Timing %d layers of width %d.", shape.keys["layers"], shape.width)
    seconds = min(max(budget.seconds_for(design) / 30, 3), 30)
    return timed_speed(design.config(text), shape.vocab_size, budget.machine, seconds)
