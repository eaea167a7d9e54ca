"""A batch size that changes by stage, and a context that changes in a branch."""

from itertools import pairwise

import numpy as np
import pytest

from jaxpt.config.timeline import Shape, Timeline
from jaxpt.data.order import places_in_shuffle, shuffled
from jaxpt.data.rows import Cut, Rows
from tests.data.stores import BEGIN, END, Store, batches_of, steps


@pytest.mark.parametrize("count", [1, 5, 16, 17, 5000])
def test_the_places_in_a_shuffle_undo_it(count):
    places = np.concatenate(list(places_in_shuffle(count, seed=3, at_once=64)))
    assert [shuffled(int(place), count, seed=3) for place in places] == list(range(count))


@pytest.mark.parametrize("seed", range(12))
def test_however_the_length_changes_an_epoch_reads_each_token_once_and_misses_less_than_a_row(seed):
    rng, tokens = np.random.default_rng(seed), 30_000 if seed else 100_000
    store, cuts, row, read = Store([np.arange(tokens)]), {}, 0, []
    for _ in range(3):
        length = int(rng.choice([4, 7, 16, 50])) if seed else 4 << len(cuts)
        cuts[row] = Cut(length + 1, length)
        rows, left = Rows(store, seed, 0, cuts), tokens - sum(map(len, read))
        count = (
            (left - 1) // length if len(cuts) == 3 else int(rng.integers(1, left // length // 2))
        )
        read += [rows[index].tokens[:-1] for index in range(row, row + count)]
        row += count
    inputs = np.concatenate(read)

    assert len(np.unique(inputs)) == len(inputs) >= tokens - length
    assert rows.epochs(row) == 1
    assert len(rows.spans(row)) <= 2 and rows[row].tokens[0] in inputs


def test_a_row_that_jumps_over_read_text_predicts_nothing_across_the_jump():
    documents = [[BEGIN, *range(10 + 9 * n, 17 + 9 * n), END] for n in range(100)]
    timeline = Timeline((Shape(1, 4, 8), Shape(15, 2, 32)))
    batches = batches_of({"main": documents}, seq_len=32, timeline=timeline)
    text = np.concatenate(documents).tolist()
    pairs, jumps = set(pairwise(text)), 0
    for batch in steps(batches, 15, 7):
        scored = batch.weights > 0
        assert set(zip(batch.inputs[scored], batch.targets[scored], strict=True)) <= pairs
        jumps += (~scored & (batch.inputs != END)).sum()
    assert jumps > 10


def test_masked_rows_leave_room_to_frame_each_jump():
    timeline = Timeline((Shape(1, 4, 12), Shape(10, 2, 64)))
    document = [BEGIN, *range(10, 990), END]
    batches = batches_of({"main": [document]}, seq_len=64, objective="masked", timeline=timeline)
    rows = np.concatenate([batch.targets for batch in steps(batches, 10, 5)])
    ordinary = rows[rows >= 10]
    assert rows.shape == (10, 64) and len(np.unique(ordinary)) == len(ordinary) > 300


def test_a_larger_batch_takes_the_same_rows_in_the_same_order():
    sources = {"a": [np.arange(500)], "b": [np.arange(500, 900)]}
    timeline = Timeline((Shape(1, 2, 16), Shape(4, 6, 16)))
    staged = batches_of(sources, weights={"a": 3}, timeline=timeline)
    even = steps(batches_of(sources, weights={"a": 3}, batch_size=2), 1, 12)

    assert [len(batch.inputs) for batch in steps(staged, 1, 6)] == [2, 2, 2, 6, 6, 6]
    found = np.concatenate([batch.inputs for batch in steps(staged, 1, 6)])
    np.testing.assert_equal(found, np.concatenate([batch.inputs for batch in even]))
    np.testing.assert_equal(steps(staged, 6, 1)[0].inputs, found[-6:])
