import re
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.evaluate.tasks import Request, encode, likelihoods
from jaxpt.kernels.attention import Kernel
from jaxpt.model.layers import Compute
from tests import toy
from tests.evaluate.items import items, log_probabilities

LONG = " ".join(toy.WORDS * 5)
REQUESTS = [Request(i["query"], f" {choice}") for i in items(40) for choice in i["choices"]]


@pytest.fixture(scope="module")
def model(_finished):
    return jaxpt.load(_finished)


def scores(model, requests, batch_size=32):
    return likelihoods(model, encode(requests, model.tokenizer, 32), (batch_size, 32))


def test_likelihoods_are_those_of_whole_forward_passes(model):
    tokenizer = model.tokenizer
    context = [tokenizer.begin, *tokenizer.encode("arma")]
    likeliest = model.generate("arma", tokens=2, temperature=0).removeprefix("arma")
    requests = [Request("arma", answer) for answer in (likeliest, " que", " cano", " qui oris")]
    found = scores(model, requests)
    for request, (total, is_greedy) in zip(requests, found, strict=True):
        answer = tokenizer.encode("arma" + request.answer)[len(context) - 1 :]
        each, expected = log_probabilities(model, context, answer)
        assert (total, is_greedy) == (pytest.approx(each.sum(), abs=1e-4), expected)
    assert {each.is_greedy for each in found} == {True, False}


def test_scores_depend_on_neither_the_batch_nor_the_mesh_nor_the_runs_document_mask(model):
    alone = [scores(model, [request])[0].log_probability for request in REQUESTS]
    mesh = make_mesh(MeshShape(2, 2, 2), jax.devices())
    compute = Compute(kernel=Kernel(masks_documents=False), logits_at_once=2**11)
    params = jax.device_put(model.params, model.network.shardings(mesh))
    sharded = replace(model, mesh=mesh, params=params, compute=compute)
    for packed in (scores(model, REQUESTS), scores(sharded, REQUESTS, batch_size=4)):
        np.testing.assert_allclose([each.log_probability for each in packed], alone, atol=1e-4)


def test_a_batch_may_have_any_number_of_tokens(model):
    odd, usual = (scores(model, REQUESTS, batch_size) for batch_size in (5, 32))
    np.testing.assert_allclose(np.array(odd), np.array(usual), atol=1e-4)


@jaxpt.register("attention", "with_the_token_before")
def with_the_token_before(q, k, v, attend):
    """Causal, but blind to where a document starts."""
    return attend(q, k, v) + jax.numpy.pad(q, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1]


def test_a_plug_in_that_mixes_across_documents_sees_no_other_request(model):
    config = model.network.config.model_copy(update={"attention": "with_the_token_before"})
    mixing = replace(model, network=replace(model.network, config=config))
    alone = [scores(mixing, [request])[0].log_probability for request in REQUESTS[:8]]
    together = [each.log_probability for each in scores(mixing, REQUESTS[:8])]
    np.testing.assert_allclose(together, alone, atol=1e-4)


@pytest.mark.parametrize(
    "context", ["arma", "", " ", LONG], ids=["normal", "empty", "space", "cut"]
)
@pytest.mark.parametrize("answer", [" cano", f" {LONG}"], ids=["word", "several windows"])
def test_every_sequence_has_exactly_one_begin_token_and_every_answer_token_one_score(
    model, context, answer
):
    tokenizer = model.tokenizer
    pieces = encode([Request(context, answer)], tokenizer, 32).pieces
    for piece in pieces:
        assert np.flatnonzero(piece.inputs == tokenizer.begin).tolist() == [0]
        assert len(piece.inputs) <= 32 and piece.positions.min() >= 0
        assert list(piece.inputs[piece.positions[1:]]) == list(piece.targets[:-1])
    targets = np.concatenate([piece.targets for piece in pieces])
    assert tokenizer.decode(targets).strip() == answer.strip()


def test_a_long_context_loses_its_start(model):
    *context, last = model.tokenizer.encode(f"{LONG} que")
    answer = model.tokenizer.encode(f"{LONG} que")[len(model.tokenizer.encode(LONG)) :]
    kept = [model.tokenizer.begin, *context[-31:]]
    expected, _ = log_probabilities(model, kept[: 33 - len(answer)], answer)
    assert answer[-1] == last
    found = scores(model, [Request(LONG, " que")])[0]
    assert found.log_probability == pytest.approx(expected.sum(), abs=1e-4)


def test_answers_of_one_token_share_a_forward_pass(model):
    requests = [Request("arma ", letter) for letter in "123"]
    (piece,) = encode(requests, model.tokenizer, 32).pieces
    assert "".join(model.tokenizer.decode(piece.targets).split()) == "123"


def test_an_answer_that_merges_into_the_contexts_last_token_is_still_scored(model):
    tokenizer = model.tokenizer
    word = next(w for w in toy.WORDS if len(tokenizer.encode(w)) <= len(tokenizer.encode(w[:-1])))
    (piece,) = encode([Request(word[:-1], word[-1])], tokenizer, 32).pieces
    assert [*piece.inputs, *piece.targets] == [tokenizer.begin, *tokenizer.encode(word)]


def test_a_ruined_model_gets_no_score(model):
    ruined = replace(model, params=jax.tree.map(lambda weight: weight * np.nan, model.params))
    with pytest.raises(jaxpt.UserError, match="not finite"):
        scores(ruined, REQUESTS[:2])


def test_where_a_token_spans_the_join_every_choice_is_scored_from_the_same_position():
    vocabulary = {"a": 1, ":": 2, " ": 3, ": C": 4, "t": 5, "d": 6}

    def encode_batch(texts):
        return [[vocabulary[piece] for piece in re.findall(": C|.", text)] for text in texts]

    tokenizer = SimpleNamespace(encode_batch=encode_batch, begin=0)
    requests = [Request("a:", " dat"), Request("a:", " Cat"), Request("t:", " dat")]
    targets = [list(piece.targets) for piece in encode(requests, tokenizer, 32).pieces]
    assert targets == [[2, 3, 6, 1, 5], [4, 1, 5], [3, 6, 1, 5]]
