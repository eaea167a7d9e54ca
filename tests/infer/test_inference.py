import dataclasses
import json
import math
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxpt
from jaxpt.data.objectives import NextToken
from jaxpt.data.sequences import TokenSequence
from jaxpt.errors import RunError
from jaxpt.evaluate.scoring import score_files, score_sequences
from jaxpt.infer import Model, pick
from jaxpt.job.inputs import open_inputs
from jaxpt.runs.checkpoints import Checkpoints
from jaxpt.runs.folder import RunDir
from jaxpt.tokenizer import load_tokenizer
from jaxpt.training.metrics import display
from tests import commands, toy
from tests.convert.models import random_model


def score_texts(model, texts, seq_len=None):
    return score_files(model, [("file", text) for text in texts], seq_len)["file"]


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


def test_a_text_that_outgrows_the_context_keeps_exactly_one_begin_token(model):
    with mock.patch.object(Model, "_run", autospec=True, side_effect=Model._run) as run:
        model.generate(" ".join(toy.WORDS * 3), tokens=40, temperature=0)
    fed = [(c.args[3] + n, id_) for c in run.call_args_list for n, id_ in enumerate(c.args[2])]
    assert all((place == 0) == (id_ == model.tokenizer.begin) for place, id_ in fed)
    assert sum(place == 0 for place, _ in fed) > 2


def test_the_seed_decides_the_sample(model):
    first, again, other = (model.generate("arma", tokens=20, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_prompt_comes_back_whole_and_a_cut_one_is_said_to_be(model, messages):
    spelt = f"arma{model.tokenizer.decode([model.tokenizer.end])}cano"
    assert model.generate(spelt, tokens=0, special_tokens="parse").replace(" ", "") == spelt
    with pytest.raises(jaxpt.UserError, match="not UTF-8, at character 2"):
        model.generate("a\udcff", special_tokens="parse")
    assert model.generate("arma " * 40, tokens=1).startswith("arma " * 40)
    assert "sees only the last 32 of" in messages.text


@pytest.mark.parametrize(
    "option", [{"tokens": 1e3}, {"temperature": np.inf}, {"special_tokens": "yes"}], ids=str
)
def test_a_setting_that_sampling_cannot_honour_is_refused(model, option):
    with pytest.raises(jaxpt.UserError, match=next(iter(option))):
        model.generate("arma", **option)


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    logits, rng = np.log([0.1, 0.5, 0.3, 0.1, 0.9]), np.random.default_rng(0)
    counts = np.bincount([pick(1, 0.7, [4], rng, logits) for _ in range(4000)], minlength=5)
    np.testing.assert_allclose(counts / 4000, [0, 5 / 8, 3 / 8, 0, 0], atol=0.02)


@pytest.mark.parametrize("ids", [[300], [-1], [], [[1]], [0.5]], ids=range(5))
def test_ids_that_the_model_cannot_take_are_refused(model, ids):
    with pytest.raises(jaxpt.UserError):
        model.logits(ids)


def test_rotary_positions_go_past_the_trained_length_and_learned_ones_do_not(model, messages):
    text = "arma virum que cano " * 12
    ids = [model.opening, *model.tokenizer.encode(text)]
    logits = model.logits(ids)[:-1].astype(np.float64)
    losses = np.logaddexp.reduce(logits, -1) - logits[np.arange(len(logits)), ids[1:]]

    assert len(ids) > 32 and "more than the 32 that this model is for" in messages.text
    assert score_texts(model, [text], len(ids)).loss == pytest.approx(losses.mean(), rel=1e-4)
    with pytest.raises(jaxpt.UserError, match="1 to 128 token ids"):
        Model.of(random_model(family="gpt2")).logits([1] * 129)


@pytest.mark.end_to_end
def test_eval_scores_every_token_once_as_the_logits_do(model, _finished, tmp_path):
    texts = [*toy.documents(count=6, seed=9), "é"]
    texts.append(" ".join(toy.WORDS * 6))
    nats, begin = [], model.tokenizer.begin
    for text in texts:
        seen = [begin]
        for target in model.tokenizer.encode(text):
            if len(seen) > 32:  # The next window has the begin token too.
                seen = [begin, seen[-1]]
            logits = model.logits([*seen, *[0] * (32 - len(seen))])[len(seen) - 1]
            nats.append(-log_softmax(logits)[target])
            seen.append(target)

    corpus = toy.write_corpus(tmp_path / "test.jsonl", texts)
    corpus.write_text(corpus.read_text() + "not JSON\n")
    found = json.loads(commands.invoke("eval", _finished, corpus, "--max-bad", 1, "--json"))

    figures = {
        "tokens": len(nats),
        "loss": pytest.approx(np.mean(nats), rel=1e-5),
        "perplexity": pytest.approx(np.exp(np.mean(nats)), rel=1e-4),
        "bits_per_byte": pytest.approx(sum(nats) / math.log(2) / len("".join(texts).encode())),
    }
    assert found == figures | {"step": 12, "files": {str(corpus): figures}}


def test_eval_ends_a_document_at_a_line_that_spells_the_end_token(model, _finished, tmp_path):
    (text := tmp_path / "stories.txt").write_text("arma que\n</s>\ncano\n")
    found = json.loads(commands.invoke("eval", _finished, text, "--json"))
    apart = score_texts(model, ["arma que\n", "cano\n"])
    assert (found["tokens"], found["loss"]) == (apart.tokens, pytest.approx(apart.loss))


def test_a_parsed_text_is_divided_and_framed_as_in_training(model):
    parsed = score_files(model, [("file", "<s>arma que</s><s>cano</s>oris</s>")], parses=True)
    apart = score_texts(model, ["arma que", "cano", "oris"])
    assert dataclasses.astuple(parsed["file"]) == pytest.approx(dataclasses.astuple(apart))


def test_eval_parses_special_tokens_only_if_asked(model, _finished, tmp_path):
    tokenizer = model.tokenizer
    (text := tmp_path / "text.txt").write_text("arma" + tokenizer.decode([tokenizer.mask]))
    plain, parsed = (
        json.loads(commands.invoke("eval", _finished, text, "--special-tokens", how, "--json"))
        for how in ("text", "parse")
    )
    assert plain["tokens"] > parsed["tokens"] == len(tokenizer.encode("arma")) + 1


def test_eval_gives_each_file_the_figures_that_it_has_alone(_finished, tmp_path, messages):
    for seed in (1, 2):
        toy.write_corpus(tmp_path / f"{seed}.jsonl", toy.documents(count=3 * seed, seed=seed))
    files = sorted(map(str, tmp_path.iterdir()))
    both, *alone = (
        json.loads(commands.invoke("eval", _finished, path, "--step", 8, "--json"))
        for path in (tmp_path, *files)
    )
    assert both["step"] == 8 and f"Scoring step 8 of {_finished}." in messages.text
    assert both["tokens"] == sum(each["tokens"] for each in alone)
    for file, each in zip(files, alone, strict=True):
        assert both["files"][file] == pytest.approx(each["files"][file], rel=1e-5)
        assert f"  {file}: {each['tokens']} tokens" in commands.invoke("eval", _finished, tmp_path)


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
    framed = model.generate("<s>arma [MASK]</s>", temperature=0, special_tokens="parse")
    assert framed == "arma" + likeliest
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


def test_a_masked_models_bits_per_byte_are_marked_wherever_they_are_printed(bert, messages):
    corpus = bert.with_name("corpus.jsonl")
    assert "not comparable" in commands.invoke("eval", bert, corpus)
    assert json.loads(commands.invoke("eval", bert, corpus, "--json"))["masked"]
    with display(0, 12, 1, causal=False) as show:
        show(toy.metrics(bert)[-1] | {"tokens_per_second": 1, "mfu": None})
    assert "bits per byte (masked: not comparable" in messages.text


def test_a_run_and_eval_give_the_same_bits_per_byte_for_the_same_documents(model):
    tokenizer, texts = model.tokenizer, ["arma virum.", "cano"]
    documents = [[tokenizer.begin, *tokenizer.encode(text), tokenizer.end] for text in texts]
    row = TokenSequence(np.concatenate(documents), np.array([len(documents[0])]), seed=0)
    in_a_run = score_sequences(model, [NextToken(32, mask_documents=True)(row)], (128, 32))
    by_eval = score_texts(model, texts)

    assert in_a_run.tokens == by_eval.tokens + 2
    assert in_a_run.text_bytes == by_eval.text_bytes == len("".join(texts))
    assert in_a_run.bits_per_byte == pytest.approx(by_eval.bits_per_byte, rel=1e-5)


def test_unknown_text_is_reported_and_earns_no_bytes(model, tmp_path, messages):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "arma", "cano"]
    (tmp_path / "vocab.txt").write_text("\n".join(words + [f"w{n}" for n in range(293)]))
    tokenizer = load_tokenizer(str(tmp_path))
    model = dataclasses.replace(model, tokenizer=tokenizer, opening=tokenizer.begin)

    known, mixed = (score_texts(model, [text]) for text in ("arma cano", "arma cano สวัสดีครับ"))
    assert (known.text_bytes, mixed.text_bytes, mixed.tokens) == (9, 9, 3)
    assert mixed.bits_per_byte == pytest.approx(known.bits_per_byte, rel=1e-5)
    assert messages.text.count("33% of its tokens are [UNK]") == 1


@pytest.mark.parametrize(
    "stored", ["format-1-gpt2-adamw-no-begin-token", "format-2-llama-no-begin-token"]
)
def test_with_no_begin_token_a_text_is_scored_and_begun_as_it_was_trained_on(
    stored, tmp_path, monkeypatch, messages
):
    monkeypatch.chdir(shutil.copytree(commands.ROOT / "tests/stored" / stored, tmp_path / "run"))
    model, run = jaxpt.load("run"), RunDir.open("run")
    batches, end = open_inputs(jaxpt.load_config("run"), run).batches, model.tokenizer.end
    rows = batches.sequences([("text", index) for index in range(500)])
    # A segment between two others is a whole document.
    row = next(row for row in rows if row.segments.max() > 1)
    inputs, targets, weights = (field[row.segments == 1] for field in row[:3])
    text = model.tokenizer.decode(inputs[inputs != end])
    logits = model.logits([*inputs, *[0] * (32 - len(inputs))])[: len(inputs)]
    losses = -log_softmax(logits, axis=-1)[np.arange(len(inputs)), targets]
    trained = losses[(weights > 0) & (targets != end)]

    score = score_texts(model, [text])
    assert (score.tokens, score.loss) == (len(trained), pytest.approx(trained.mean(), rel=1e-5))

    begun = model.generate("", tokens=1, temperature=0)
    commands.invoke("export", "run", "--format", "hf", "--out", "hf")
    if stored.startswith("format-1"):
        assert messages.text.count("never learned how a document starts") == 2
    else:
        assert begun == model.tokenizer.decode([logits[0].argmax()])
        assert json.loads(Path("hf/config.json").read_text())["bos_token_id"] == inputs[0]


def test_the_best_step_is_the_checkpoint_with_the_lowest_held_out_loss(finished):
    lines = jaxpt.metrics(finished)
    lines[7] = lines[11] | lines[7]
    lines[7] |= {"eval_loss": 0.1, "eval_bits_per_byte": 0.1}
    assert jaxpt.load(finished, step="best").step == 12
    (finished / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert jaxpt.load(finished, step="best").step == 8


def test_no_token_is_drawn_from_logits_that_are_not_numbers():
    with pytest.raises(RunError, match="logits are not numbers"):
        pick(0.8, 0.95, [], np.random.default_rng(0), np.array([1.0, np.nan, 3.0]))
