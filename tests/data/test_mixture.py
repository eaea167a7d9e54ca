import random
from collections import Counter
from fractions import Fraction
from itertools import islice

import pytest

from jaxpt.config.data import Timeline
from jaxpt.data.mixture import Mixture, Quota


def names(weights, rows):
    return [name for name, _ in islice(Quota(weights).draws(Counter()), rows)]


def random_weights(seed):
    rng = random.Random(seed)
    return {f"s{n}": round(rng.random() ** 4 + 0.002, 3) for n in range(rng.randint(2, 30))}


@pytest.mark.parametrize("seed", range(8))
def test_every_prefix_is_within_one_sequence_of_exact_and_can_be_sought(seed):
    weights = random_weights(seed)
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    shares = {name: float(weight / sum(exact.values())) for name, weight in exact.items()}
    counts = Counter()
    for rows, name in enumerate(names(weights, 9000), start=1):
        counts[name] += 1
        assert all(abs(counts[name] - rows * share) < 1 for name, share in shares.items())
        if rows % 701 == 0:
            assert +Quota(weights).counts(rows) == counts


@pytest.mark.parametrize(
    ("weights", "rows", "expected"),
    [
        ({"a": 3, "b": 1}, 400, {"a": 300, "b": 100}),
        ({"a": 1, "b": 9999}, 10_000, {"a": 1, "b": 9999}),
        ({"a": 0.499, "b": 0.501}, 1000, {"a": 499, "b": 501}),
        ({"a": 0, "b": 1}, 50, {"b": 50}),
        ({"a": 1e-12, "b": 1}, 50, {"b": 50}),
    ],
)
def test_close_tiny_and_zero_weights_are_kept(weights, rows, expected):
    assert Counter(names(weights, rows)) == expected == +Quota(weights).counts(rows)


def test_a_far_step_is_reached_without_replaying_the_run():
    used = Mixture(
        {1: {"a": 0.7, "b": 0.29, "c": 0.01}}, Timeline.constant(1000, 8)
    ).sequences_used(10**9)
    assert used == {"a": 7 * 10**11, "b": 29 * 10**10, "c": 10**10}


def test_each_source_carries_on_across_stages_from_any_starting_step():
    mixture = Mixture(
        {1: {"a": 3, "b": 1}, 4: {"b": 1}, 6: {"a": 1, "b": 1}}, Timeline.constant(4, 8)
    )
    steps = list(islice(mixture.steps_from(1), 8))

    assert [sum(name == "a" for name, _ in step) for step in steps] == [3, 3, 3, 0, 0, 2, 2, 2]
    for source, rows in (("a", 15), ("b", 17)):
        assert [n for step in steps for name, n in step if name == source] == list(range(rows))
    for first in range(1, 9):
        assert list(islice(mixture.steps_from(first), 9 - first)) == steps[first - 1 :]
    assert mixture.sequences_used(5) == {"a": 9, "b": 11}


def test_the_order_in_which_sources_are_written_does_not_matter():
    assert names({"a": 1, "b": 1, "c": 2}, 20) == names({"c": 2, "b": 1, "a": 1}, 20)


def test_steps_asked_for_in_any_order_have_the_sequences_of_an_unbroken_run():
    mixture = Mixture({1: {"a": 0.7, "b": 0.3}, 150: {"a": 1, "b": 50}}, Timeline.constant(3, 8))
    unbroken = dict(zip(range(1, 400), mixture.steps_from(1), strict=False))
    for step in [*range(1, 100), 36, 35, 98, 399, 398, 140, 160, 141, 203, 139, 1]:
        assert mixture.draws(step) == unbroken[step]
