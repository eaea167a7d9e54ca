"""Laws of the loss: in a model's size and tokens, and in a mixture's weights.

Each is fitted by least squares on the logarithm of the loss. Whatever follows from a fit has an
interval by the delta method, with Student's t.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxpt.errors import UserError
from jaxpt.system.console import count

CONFIDENCE = 0.9

Law = TypeVar("Law")

_STEP = 1e-4  # Of a coefficient, in a numerical derivative.
_LEAST_NOISE = 1e-6
_LARGEST_LOGARITHM = 100  # Far past any real amount, and short of an overflow.
_EXPONENTS = (0.05, 1.5)
# A short ladder cannot tell a low floor from small exponents, which would promise too much. So they
# have a prior around the published ones, with nine tenths of its weight from 0.17 to 0.64.
_USUAL_EXPONENT, _SPREAD_OF_LOG_EXPONENTS = 0.33, 0.4
_LEAST_TERM = 1e-3  # As a share of the loss. Below it, a term of the law does nothing.
_LEAST_AMOUNTS = 3
_LEAST_APART = 1.1  # Sizes or budgets that are closer than this ratio count as one.
_LEAST_RANGE_OF_RATIOS = 1.5
_SPARE_RUNS = 2  # Beyond a law's coefficients, to tell its noise from.

# Muennighoff et al. (2023), "Scaling Data-Constrained Language Models": repeated tokens, and
# parameters that the text cannot feed, count for less and less.
_USEFUL_REPEATS_OF_TOKENS, _USEFUL_REPEATS_OF_PARAMETERS = 15.387756, 5.309743
_LEAST_DISCOUNTED = 1e6  # Parameters. Our smaller models have gained from size even on scarce text.


class SizeLaw(NamedTuple):
    """floor + a / parameters^alpha + b / tokens^beta, as in Hoffmann et al. (2022)."""

    floor: float
    a: float
    alpha: float
    b: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.floor + self.a / parameters**self.alpha + self.b / tokens**self.beta

    @property
    def _balance(self) -> float:
        return math.log(self.alpha * self.a / (self.beta * self.b))

    def best_parameters(self, flops: float) -> float:
        """For so much compute, which is 6 × parameters × tokens."""
        return math.exp(
            (self._balance + self.beta * math.log(flops / 6)) / (self.alpha + self.beta)
        )

    def loss_at(self, flops: float, parameters: float | None = None) -> float:
        """Of the best size, unless another is given."""
        parameters = parameters or self.best_parameters(flops)
        return self.loss(parameters, flops / (6 * parameters))

    def parameters_fed_by(self, tokens: float) -> float:
        """The size for which a run of so many tokens is the best use of its compute."""
        logarithm = (self._balance + self.beta * math.log(tokens)) / self.alpha
        return math.exp(min(max(logarithm, 0), _LARGEST_LOGARITHM))

    def loss_with_repeats(self, parameters: float, tokens: float, unique_tokens: float) -> float:
        fed = max(self.parameters_fed_by(unique_tokens), _LEAST_DISCOUNTED)
        useful_parameters = _discounted(parameters, fed, _USEFUL_REPEATS_OF_PARAMETERS)
        return self.loss(useful_parameters, effective_tokens(tokens, unique_tokens))


PUBLISHED = SizeLaw(
    math.exp(0.6254804), math.exp(6.255414), 0.3526596, math.exp(7.3049974), 0.3526596
)
"""Muennighoff's, on English web text. Its best use of compute is about 20 tokens a parameter."""


def effective_tokens(tokens: float, unique_tokens: float) -> float:
    """How many fresh tokens would teach as much."""
    return _discounted(tokens, unique_tokens, _USEFUL_REPEATS_OF_TOKENS)


def _discounted(amount: float, fresh: float, useful_repeats: float) -> float:
    if amount <= fresh:
        return amount
    return fresh * (1 - useful_repeats * math.expm1((1 - amount / fresh) / useful_repeats))


class MixtureLaw(NamedTuple):
    """Each text's loss is floor + b / (worth · weights)^beta, which is the size law's last term
    where a token of each source is worth so many tokens for that text. It is convex."""

    floor: np.ndarray
    b: np.ndarray
    beta: np.ndarray
    worth: np.ndarray
    """A row for each text, and a column for each source."""

    def losses(self, weights: np.ndarray) -> np.ndarray:
        """A column for each text."""
        return self.floor + self.b / (weights @ self.worth.T) ** self.beta

    def best_weights(self, lowest: np.ndarray, highest: np.ndarray, texts: Any) -> np.ndarray:
        """For the mean loss on some of the texts."""
        from scipy.optimize import Bounds, LinearConstraint, minimize

        def gradient(weights: np.ndarray) -> np.ndarray:
            slopes = -self.beta * self.b / (self.worth @ weights) ** (self.beta + 1)
            return (slopes[:, None] * self.worth)[texts].mean(axis=0)

        room = highest - lowest
        return minimize(
            lambda weights: self.losses(weights)[texts].mean(),
            lowest + room * (1 - lowest.sum()) / room.sum(),
            jac=gradient,
            method="SLSQP",
            bounds=Bounds(lowest, highest),
            constraints=LinearConstraint(np.ones(len(room)), 1, 1),
            tol=1e-15,
        ).x


# Fitting


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2


@dataclass(frozen=True)
class Fitted(Generic[Law]):
    """A law, and how well the runs determine it. An interval is for the law, and not for one run,
    which also strays from that by the `noise`."""

    law_of: Callable[[np.ndarray], Law]
    coefficients: np.ndarray
    """A row for each text that the runs were scored on."""
    covariance: np.ndarray
    """Of all the coefficients, flattened."""
    residuals: np.ndarray
    """In the logarithm of the loss: a row for each run, and a column for each text."""
    freedom: int

    @property
    def law(self) -> Law:
        return self.law_of(self.coefficients)

    @property
    def noise(self) -> float:
        """The standard deviation of a run's loss about the law, as a share of it."""
        return math.sqrt((self.residuals**2).sum(axis=0).mean() / self.freedom)

    def estimates(self, quantities: Callable[[Law], Any]) -> list[Estimate]:
        from scipy.optimize import approx_fprime
        from scipy.special import stdtrit

        def at(flat: np.ndarray) -> np.ndarray:
            return np.atleast_1d(quantities(self.law_of(flat.reshape(self.coefficients.shape))))

        values = at(flat := self.coefficients.ravel())
        slopes = np.atleast_2d(approx_fprime(flat, at, _STEP))
        errors = np.sqrt(np.abs(np.diag(slopes @ self.covariance @ slopes.T)))
        margins = stdtrit(self.freedom, (1 + CONFIDENCE) / 2) * errors
        rows = np.column_stack([values, values - margins, values + margins])
        return [Estimate(*row) for row in rows.tolist()]

    def estimate(self, quantity: Callable[[Law], float]) -> Estimate:
        return self.estimates(quantity)[0]

    def estimate_of_positive(self, quantity: Callable[[Law], float]) -> Estimate:
        """Its interval reaches equally many times below it and above it."""
        logarithms = self.estimate(lambda law: math.log(quantity(law)))
        return Estimate(*(math.exp(min(each, _LARGEST_LOGARITHM)) for each in logarithms))


class _Coefficient(NamedTuple):
    start: float
    lowest: float
    highest: float
    spread: float = math.inf
    """The standard deviation of a normal prior around `start`."""


def _least_squares(
    law_of: Callable[[np.ndarray], Law],
    predict: Callable[[Law], np.ndarray],
    losses: np.ndarray,
    coefficients: Sequence[_Coefficient],
    freedom: int,
) -> Fitted[Law]:
    """Each column of `losses` has coefficients of its own. Their errors go together, since a
    lucky run is lucky on every text."""
    from scipy.optimize import least_squares  # It takes a moment to import.

    start, lowest, highest, spread = np.array(coefficients).T
    runs = len(losses)

    def misses(row: np.ndarray, column: np.ndarray, noise: float) -> np.ndarray:
        of_runs = np.log(predict(law_of(row[None])).ravel() / column)
        return np.concatenate([of_runs, noise * (row - start) / spread])

    def fit_column(column: np.ndarray) -> Any:
        """A prior counts in proportion to the runs' noise, which a fit without it measures."""
        free = least_squares(misses, start, bounds=(lowest, highest), args=(column, 0))
        if np.isinf(spread).all():
            return free
        noise = math.sqrt(2 * free.cost / freedom)
        return least_squares(misses, free.x, bounds=(lowest, highest), args=(column, noise))

    fits = [fit_column(column) for column in losses.T]
    residuals = np.column_stack([each.fun[:runs] for each in fits])
    noise = residuals.T @ residuals / freedom + _LEAST_NOISE**2 * np.eye(len(fits))
    # A coefficient that the runs leave open still lies within its bounds.
    prior = np.diag(1 / (highest - lowest) ** 2)
    own = [np.linalg.inv(f.jac.T @ f.jac / noise[n, n] + prior) for n, f in enumerate(fits)]
    effects = [own[n] @ each.jac[:runs].T / noise[n, n] for n, each in enumerate(fits)]
    texts = range(len(fits))
    blocks = [
        [own[m] if m == n else noise[m, n] * effects[m] @ effects[n].T for n in texts]
        for m in texts
    ]
    return Fitted(law_of, np.array([f.x for f in fits]), np.block(blocks), residuals, freedom)


def fit_sizes(parameters: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> Fitted[SizeLaw]:
    _require_a_ladder(parameters, tokens)
    loss, size, budget = (math.exp(np.log(each).mean()) for each in (losses, parameters, tokens))

    def law_of(coefficients: np.ndarray) -> SizeLaw:
        """Each term is a share of the loss amid the runs, which keeps the problem well scaled."""
        floor, a, log_alpha, b, log_beta = coefficients[0].tolist()
        alpha, beta = math.exp(log_alpha), math.exp(log_beta)
        return SizeLaw(floor * loss, a * loss * size**alpha, alpha, b * loss * budget**beta, beta)

    term = _Coefficient(0.2, _LEAST_TERM / 10, 1)
    lowest, highest = np.log(_EXPONENTS)
    exponent = _Coefficient(math.log(_USUAL_EXPONENT), lowest, highest, _SPREAD_OF_LOG_EXPONENTS)
    coefficients = [_Coefficient(0.6, 0, 1), term, exponent, term, exponent]
    fitted = _least_squares(
        law_of,
        lambda law: law.loss(parameters, tokens),
        losses[:, None],
        coefficients,
        len(losses) - len(coefficients),
    )
    _, of_size, _, of_budget, _ = fitted.coefficients[0]
    if of_size < _LEAST_TERM:
        raise UserError(
            "The larger models did no better, so no size is best. Sweep again with more "
            "--tokens-per-parameter, or with a lower optimizer.lr."
        )
    if of_budget < _LEAST_TERM:
        raise UserError(
            "The longer runs did no better, so no size is best. Sweep again with fewer "
            "--tokens-per-parameter, or with more text."
        )
    return fitted


def _require_a_ladder(parameters: np.ndarray, tokens: np.ndarray) -> None:
    def distinct(amounts: np.ndarray) -> int:
        found = [amounts.min()]
        for amount in np.sort(amounts):
            if amount >= _LEAST_APART * found[-1]:
                found.append(amount)
        return len(found)

    if (sizes := distinct(parameters)) < _LEAST_AMOUNTS:
        more = [count(parameters.max() * 2**n) for n in range(1, _LEAST_AMOUNTS - sizes + 1)]
        raise UserError(
            f"A law needs models of {_LEAST_AMOUNTS} sizes or more, and these have {sizes}. "
            f"Add some: jaxpt sweep CONFIG --sizes {','.join(more)}"
        )
    ratio = float(f"{np.median(tokens / parameters):.2g}")
    amounts = ",".join(count(each) for each in np.unique(parameters))
    fix = (
        f"jaxpt sweep CONFIG --sizes {amounts} --tokens-per-parameter {ratio / 3:.2g},{3 * ratio:g}"
    )
    trend = np.polynomial.Polynomial.fit(np.log(parameters), np.log(tokens), 1)
    if np.ptp(np.log(tokens) - trend(np.log(parameters))) < math.log(_LEAST_RANGE_OF_RATIOS):
        raise UserError(
            "Each size has had about one budget, so what parameters are worth cannot be told from "
            f"what tokens are. Add other budgets: {fix}"
        )
    least = len(SizeLaw._fields) + _SPARE_RUNS
    points = len(set(zip(parameters, tokens, strict=True)))
    if distinct(tokens) < _LEAST_AMOUNTS or points < least:
        raise UserError(
            f"A law needs {least} different runs, of {_LEAST_AMOUNTS} lengths or more, and these "
            f"are {points} of {distinct(tokens)}. Add other budgets: {fix}"
        )


def fit_mixtures(weights: np.ndarray, losses: np.ndarray) -> Fitted[MixtureLaw]:
    """Each has a row for each run. A row of `weights` sums to 1."""
    sources = weights.shape[1]
    unknowns = sources + 2  # Scaling every worth is the same as scaling b.
    if (mixtures := len(np.unique(weights, axis=0))) < unknowns + _SPARE_RUNS:
        raise UserError(
            f"A law of {sources} sources needs {unknowns + _SPARE_RUNS} mixtures or more, and "
            f"these are {mixtures}. Add some: jaxpt sweep CONFIG --mixtures {4 * sources}"
        )
    if np.linalg.matrix_rank(weights, tol=1e-3) < sources:
        raise UserError(
            "Some sources have kept their share or their proportion in every run, so their worth "
            f"is not known. Vary them all: jaxpt sweep CONFIG --mixtures {4 * sources}"
        )
    loss = float(losses.mean())

    def law_of(coefficients: np.ndarray) -> MixtureLaw:
        floor, b, beta, *worth = coefficients.T
        return MixtureLaw(floor * loss, b * loss, beta, np.column_stack(worth))

    highest = losses.max() / loss
    terms = [_Coefficient(0.7, 0, highest), _Coefficient(0.2, 0, highest)]
    worth = [_Coefficient(0.5, _LEAST_TERM, 1)] * sources
    coefficients = [*terms, _Coefficient(0.35, *_EXPONENTS), *worth]
    return _least_squares(
        law_of, lambda law: law.losses(weights), losses, coefficients, len(losses) - unknowns
    )
