import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxpt import UserError
from jaxpt.data.objectives import MaskedTokens, NextToken
from jaxpt.data.pipeline import eval_batches, train_batches
from jaxpt.data.sequences import TokenSequence, shuffled
from jaxpt.devices.mesh import MeshShape, make_mesh
from tests import commands
from tests.data.stores import BEGIN, END, IDS, MASK, batches_of, interleaved_documents, steps


def counting(tokens):
    return {"main": [np.arange(tokens)]}


def framed(seed, count):
    rng = np.random.default_rng(seed)
    return [[BEGIN, *rng.integers(4, 1000, rng.integers(1, 150)), END] for _ in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(n, count, seed=5) for n in range(count)) == list(range(count))


def test_the_data_order_never_changes():
    """Stored runs continue by these values. They may not be updated."""
    sources = {"a": [np.arange(100)], "b": [np.arange(500, 700)]}
    batches = batches_of(sources, weights={"a": 3}, seed=7)
    expected = [[18, 34, 50, 508], [2, 66, 82, 644], [5, 57, 89, 572]]
    assert [batch.inputs[:, 0].tolist() for batch in steps(batches, 1, 3)] == expected
    assert steps(batches, 1_000_000, 1)[0].inputs[:, 0].tolist() == [79, 63, 31, 628]

    masked = batches_of({"a": [[BEGIN, *range(10, 90), END]]}, objective="masked", mask_rate=0.4)
    expected = [1, 3, 11, 12, 994, 14, 15, 3, 3, 18, 19, 20, 21, 412, 2, 0]
    assert steps(masked, 2, 1)[0].inputs[0].tolist() == expected


def test_an_epoch_reads_each_token_once_and_the_next_one_differs():
    batches = batches_of(counting(12 * 16 + 1), batch_size=3)
    first, second = (np.concatenate([b.targets for b in steps(batches, n, 4)]) for n in (1, 5))

    assert len(np.unique(first)) == len(np.unique(second)) == 12 * 16
    assert sorted(first[:, 0]) != sorted(second[:, 0])
    assert first[:, 0].tolist() != sorted(first[:, 0])


@pytest.mark.parametrize("first", [5, 7])
def test_starting_late_gives_the_batches_of_an_unbroken_run(first):
    batches = batches_of(counting(12 * 16 + 1), batch_size=3)
    np.testing.assert_equal(steps(batches, first, 13 - first), steps(batches, 1, 12)[first - 1 :])


def test_every_token_of_a_long_document_is_reached():
    batches = batches_of({"main": [np.arange(6), np.arange(6, 107)]})
    assert set(np.concatenate([b.inputs for b in steps(batches, 1, 12)]).ravel()) == set(range(107))


@pytest.mark.parametrize(("tokens", "rows"), [(17, 1), (40, 2)])
def test_a_short_corpus_gives_whole_sequences(tokens, rows):
    batches = batches_of(counting(tokens))
    assert batches.sources["main"].per_epoch == rows
    assert {array.shape for batch in steps(batches, 1, 3) for array in batch} == {(4, 16)}


def test_a_corpus_too_small_for_a_sequence_is_refused_with_both_numbers():
    with pytest.raises(UserError, match="has 16 tokens to train on, but one sequence needs 17"):
        batches_of(counting(16))


def test_held_out_tokens_are_never_trained_on_and_a_short_sequence_is_padded():
    batches = batches_of(counting(100), held_out={"end": 10})
    rows, mesh = (
        batches.held_out("main", max_tokens=1000),
        make_mesh(MeshShape(), jax.devices()[:1]),
    )
    (held_out,) = jax.device_get(list(eval_batches(rows, 2, 16, mesh)))

    assert max(batch.targets.max() for batch in steps(batches, 1, 20)) == 89
    assert held_out.inputs.shape == (2, 16)
    assert held_out.targets[held_out.weights > 0].tolist() == list(range(91, 100))


def test_positions_and_segments_restart_and_only_a_first_token_goes_unscored():
    end = 0  # As in SmolLM. It is a target like any other, though padding is 0 too.
    row = TokenSequence(np.array([5, 6, 7, end, 8, 9, 10, 11, end]), np.array([4]), seed=0)
    batch = NextToken(10, mask_documents=True)(row)

    assert batch.positions[:8].tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
    assert batch.segments.tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert batch.weights.tolist() == [1, 1, 1, 0, 1, 1, 1, 1, 0, 0]
    assert NextToken(8, mask_documents=False)(row).positions.tolist() == list(range(8))


def test_masked_sequences_are_framed_and_masked_80_10_10():
    batches = batches_of({"main": framed(0, 40)}, seq_len=128, batch_size=600, objective="masked")
    (batch,) = steps(batches, 1, 1)
    chosen = batch.weights > 0
    inputs, targets = batch.inputs[chosen], batch.targets[chosen]

    assert (targets > MASK).all() and (batch.inputs == batch.targets)[~chosen].all()
    assert chosen.sum() / (batch.targets > MASK).sum() == pytest.approx(0.15, abs=0.005)
    assert (inputs == MASK).mean() == pytest.approx(0.8, abs=0.015)
    assert (inputs == targets).mean() == pytest.approx(0.1, abs=0.015)
    assert (inputs >= MASK).all() and chosen.sum(1).max() <= round(128 * 0.15)
    for row, segments in zip(batch.targets, batch.segments, strict=True):
        for piece in np.split(row, np.flatnonzero(np.diff(segments)) + 1):
            assert not piece.any() or (piece[0], piece[-1]) == (BEGIN, END)


def test_masks_are_fresh_each_epoch_and_a_short_text_always_has_one():
    rows = batches_of({"main": framed(0, 3)}, objective="masked").sources["main"]
    objective = MaskedTokens(16, True, 0.15, IDS)
    short = np.array([BEGIN, 7, 8, 9, END])
    seeds = [rows[epoch * rows.per_epoch].seed for epoch in range(20)]
    masks = [objective(TokenSequence(short, short[:0], seed)).weights for seed in seeds]

    assert {mask.sum() for mask in masks} == {1}
    assert {mask.argmax() for mask in masks} == {1, 2, 3}


@pytest.mark.parametrize("shape", [MeshShape(), MeshShape(2, 2, 2)], ids=str)
def test_the_pipeline_gives_the_same_batches_on_any_mesh(shape):
    batches = batches_of(counting(900))
    mesh = make_mesh(shape, jax.devices()[: np.prod(shape)])
    loaded = list(train_batches(batches, range(3, 103), mesh))

    assert [each.step for each in loaded] == list(range(3, 103))
    np.testing.assert_equal(jax.device_get([each.batch for each in loaded]), steps(batches, 3, 100))


def test_a_host_reads_the_sequences_of_its_devices_wherever_they_lie_and_no_others():
    script = [sys.executable, "-m", "tests.data.interleaved_host"]
    environments = commands.cluster_environments(2, devices=4)
    hosts = [
        subprocess.Popen(script, stdout=subprocess.PIPE, env=env, cwd=commands.ROOT)
        for env in environments
    ]
    found = [json.loads(re.search(rb"{.*}", host.communicate(timeout=300)[0])[0]) for host in hosts]

    whole = steps(batches_of({"main": interleaved_documents()}, batch_size=8), 1, 12)
    most = [int(batch.segments.max()) + 1 for batch in whole]
    assert len(set(most)) > 1
    for each, own in zip(found, [[0, 1, 6, 7], [2, 3, 4, 5]], strict=True):
        assert each["read"] == [8 * step + row for step in range(12) for row in own]
        assert each["targets"] == [batch.targets.tolist() for batch in whole]
        assert each["most_segments"] == most
