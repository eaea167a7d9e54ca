"""A batch size that changes by stage, and a context that changes in a branch."""

from itertools import pairwise

import numpy as np
import pytest

from jaxpt.config.data import Shape, Timeline
from jaxpt.data.mixture import Mixture
from tests.data.stores import BEGIN, END, batches_of, steps


def test_a_longer_context_starts_an_epoch_of_whole_sequences():
    timeline = Timeline((Shape(1, 4, 8), Shape(15, 2, 32)))
    batches = batches_of({"main": [np.arange(961)]}, seq_len=32, timeline=timeline)
    rows = batches.sources["main"]
    epoch = [rows[index].tokens for index in range(14 * 4, 14 * 4 + 30)]

    assert all((np.diff(tokens) % 961 == 1).all() and len(tokens) == 33 for tokens in epoch)
    assert len(np.unique([tokens[:-1] for tokens in epoch])) == 960
    assert rows.epochs(14 * 4 + 30) == pytest.approx(14 * 4 * 8 / 960 + 1)


def test_a_sequence_that_jumps_over_held_out_text_predicts_nothing_across_the_jump():
    documents = [[BEGIN, *range(10 + 9 * n, 17 + 9 * n), END] for n in range(100)]
    batches = batches_of({"main": documents}, seq_len=32, held_out={"windows": 29, "tokens": 87})
    pairs, jumps = set(pairwise(np.concatenate(documents).tolist())), 0
    for batch in steps(batches, 1, 7):
        scored = batch.weights > 0
        assert set(zip(batch.inputs[scored], batch.targets[scored], strict=True)) <= pairs
        jumps += (~scored & (batch.inputs != END)).sum()
    assert jumps > 10


def test_a_masked_sequence_keeps_all_its_text_however_often_it_jumps():
    sources, held_out = {"main": [[BEGIN, *range(10, 990), END]]}, {"windows": 33, "tokens": 66}
    batches = batches_of(sources, seq_len=64, batch_size=15, objective="masked", held_out=held_out)
    [batch] = steps(batches, 1, 1)
    ordinary = batch.targets[batch.targets >= 10]
    assert batch.targets.shape == (15, 64)
    assert len(np.unique(ordinary)) == len(ordinary) >= 15 * 61 - 2


def test_many_stages_add_up_as_their_steps_do():
    timeline = Timeline(tuple(Shape(1 + 3 * n, 1 + n % 4, 8) for n in range(600)))
    mixture = Mixture({1 + 3 * n: {"a": 600 - n, "b": n + 1} for n in range(600)}, timeline)
    draws = mixture.steps_from(1)
    names = [name for _ in range(1700) for name, _ in next(draws)]

    assert mixture.tokens_used(1700) == {name: 8 * names.count(name) for name in "ab"}
    assert timeline.tokens(1700) == 8 * len(names) == 8 * sum(1 + n // 3 % 4 for n in range(1700))


def test_a_larger_batch_takes_the_same_sequences_in_the_same_order():
    sources = {"a": [np.arange(500)], "b": [np.arange(500, 900)]}
    timeline = Timeline((Shape(1, 2, 16), Shape(4, 6, 16)))
    staged = batches_of(sources, weights={"a": 3}, timeline=timeline)
    even = steps(batches_of(sources, weights={"a": 3}, batch_size=2), 1, 12)

    assert [len(batch.inputs) for batch in steps(staged, 1, 6)] == [2, 2, 2, 6, 6, 6]
    found = np.concatenate([batch.inputs for batch in steps(staged, 1, 6)])
    np.testing.assert_equal(found, np.concatenate([batch.inputs for batch in even]))
    np.testing.assert_equal(steps(staged, 6, 1)[0].inputs, found[-6:])
