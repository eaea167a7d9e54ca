import pytest

from jaxpt.sizing import design


def test_the_loss_is_that_of_the_papers_two_runs_on_25b_unique_tokens():
    # The worked example in the README of huggingface/datablations.
    assert design.predicted_loss(6.34e9, 242e9, 25e9) == pytest.approx(2.2256440889984477)
    assert design.predicted_loss(8.67e9, 178e9, 25e9) == pytest.approx(2.2269634075087867)


def test_four_epochs_are_nearly_as_good_as_fresh_text_and_sixteen_are_not():
    assert design.effective_tokens(0.5, 1) == 0.5
    assert design.effective_tokens(4, 1) == pytest.approx(3.73, abs=0.01)
    assert design.effective_tokens(16, 1) == pytest.approx(10.58, abs=0.01)


def test_the_vocabulary_is_near_the_published_optimum_for_llama_2_70b():
    assert design.best_vocab_size(70e9) == pytest.approx(216_000, rel=0.05)
