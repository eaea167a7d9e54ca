import json
import math
from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxpt
from jaxpt.evaluate.scoring import score_texts
from jaxpt.infer.model import pick
from jaxpt.runs.checkpoints import Checkpoints
from tests import commands, toy


@pytest.fixture(scope="module")
def model(_finished):
    return jaxpt.load(_finished)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    config = toy.write_config(tmp_path_factory.mktemp("bert"))
    toy.train(config, "model.family=bert", "model.layers=1", 'eval.prompts=["arma [MASK] que"]')
    return config.with_name("run")


@pytest.mark.end_to_end
def test_greedy_text_with_the_cache_is_that_of_whole_forward_passes(model):
    tokenizer = model.tokenizer
    ids = [tokenizer.begin, *tokenizer.encode("arma virum")]
    for _ in range(10):
        logits = model.logits(ids + [0] * (32 - len(ids)))[len(ids) - 1]
        ids.append(int(logits.argmax()))
    assert model.generate("arma virum", tokens=10, temperature=0) == tokenizer.decode(ids[1:])


def test_a_prompt_and_a_text_may_both_outgrow_the_context(model):
    prompt = " ".join(toy.WORDS * 3)
    text = model.generate(prompt, tokens=70, temperature=0)
    assert text.startswith(prompt) and len(text) >= len(prompt) + 70


def test_the_seed_decides_the_sample(model):
    first, again, other = (model.generate("arma", tokens=20, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    logits, rng = np.log([0.1, 0.5, 0.3, 0.1, 0.9]), np.random.default_rng(0)
    counts = np.bincount([pick(1, 0.7, [4], rng, logits) for _ in range(4000)], minlength=5)
    np.testing.assert_allclose(counts / 4000, [0, 5 / 8, 3 / 8, 0, 0], atol=0.02)


@pytest.mark.parametrize("ids", [[300], [-1], [], [1] * 33, [[1]], [0.5]], ids=range(6))
def test_ids_that_the_model_cannot_take_are_refused(model, ids):
    with pytest.raises(jaxpt.UserError):
        model.logits(ids)


@pytest.mark.end_to_end
def test_eval_scores_every_token_once_as_the_logits_do(model, _finished, tmp_path):
    texts = [*toy.documents(count=6, seed=9), "é"]
    nats = []
    for text in texts:
        ids = [model.tokenizer.begin, *model.tokenizer.encode(text)]
        for at in range(0, len(ids) - 1, 32):
            window = ids[at : at + 33]
            scores = log_softmax(model.logits([*window[:-1], *[0] * (33 - len(window))]), axis=-1)
            nats += [-scores[n, target] for n, target in enumerate(window[1:])]

    corpus = toy.write_corpus(tmp_path / "test.jsonl", texts)
    corpus.write_text(corpus.read_text() + "not JSON\n")
    found = json.loads(commands.invoke("eval", _finished, corpus, "--max-bad", 1, "--json"))

    assert found == {
        "tokens": len(nats),
        "loss": pytest.approx(np.mean(nats), rel=1e-5),
        "perplexity": pytest.approx(np.exp(np.mean(nats)), rel=1e-4),
        "bits_per_byte": pytest.approx(sum(nats) / math.log(2) / len("".join(texts).encode())),
    }


@pytest.mark.end_to_end
def test_sample_prints_the_text_with_control_characters_spelt_out(model, _finished):
    printed = commands.invoke("sample", _finished, "--prompt", "\x1b[2J[b]", "--tokens", 0)
    assert printed == "\\x1b[2J[b]\n"


def test_a_masked_model_learns_and_fills_in_masks(bert):
    model, lines = jaxpt.load(bert), toy.metrics(bert)
    assert lines[-1]["eval_loss"] < lines[0]["loss"] - 1
    assert "mask" not in lines[-1]["samples"][0]["text"].lower()

    tokenizer = model.tokenizer
    ids = [tokenizer.begin, *tokenizer.encode("arma"), tokenizer.mask, tokenizer.end]
    likeliest = tokenizer.decode([model.logits(ids)[-2].argmax()])
    assert model.generate("arma [MASK]", temperature=0) == "arma" + likeliest
    with pytest.raises(jaxpt.UserError, match=r"Put \[MASK\] in the prompt"):
        model.generate("arma")


def test_a_masked_model_is_scored_on_every_token(bert):
    model, texts = jaxpt.load(bert), toy.documents(count=5)
    assert score_texts(model, texts).tokens == sum(len(model.tokenizer.encode(t)) for t in texts)


def test_opening_the_newest_step_reads_each_weight_once(_finished):
    with mock.patch.object(
        Checkpoints, "restore", autospec=True, side_effect=Checkpoints.restore
    ) as restore:
        model = jaxpt.load(_finished)
    read = [name for call in restore.call_args_list for name in call.args[2]["params"]]
    assert sorted(read) == sorted(model.params)
