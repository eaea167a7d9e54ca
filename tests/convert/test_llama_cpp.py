"""GGUF exports of random models, against llama.cpp."""

import json
from pathlib import Path

import pytest

import jaxpt
from jaxpt.convert.export import export
from jaxpt.families import FAMILIES
from jaxpt.infer import Model
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from jaxpt.tokenizer.gguf import PRE_TOKENIZERS
from tests.commands import peer_python, public_data
from tests.convert.models import VARIANTS, random_model
from tests.convert.peers import assert_logits_agree, llama_cpp_ids, llama_cpp_logits, run_llama_cpp
from tests.tokenizer.samples import llama_cpp_cases

pytestmark = pytest.mark.peers

PROMPT = "the quick brown fox jumps over the lazy dog and the parser of the arguments"

# Even in f32, llama.cpp looks GELU up in a table of halves.
TOLERANCES = {"f32": 5e-4, "f16": 2e-3, "bf16": 2e-2, "q8_0": 5e-2}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "bert"])
def test_llama_cpp_gives_our_logits_in_every_precision(tmp_path, variant, tied):
    model = random_model(tie_embeddings=tied, **VARIANTS[variant])
    export(model, "hf", locate(tmp_path / "hf"), "f32")
    expected = jaxpt.load(str(tmp_path / "hf")).logits(PROMPT)[-1]

    for dtype, tolerance in TOLERANCES.items():
        export(model, "gguf", locate(path := tmp_path / f"{dtype}.gguf"), dtype)
        assert_logits_agree(llama_cpp_logits(path, PROMPT), expected, tolerance)


@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].gguf])
def test_llama_cpp_runs_each_family_with_the_tying_that_its_preset_does_not_have(tmp_path, family):
    tied = not FAMILIES[family].preset.get("tie_embeddings", True)
    model = random_model(family=family, layers=4, tie_embeddings=tied)
    export(model, "gguf", locate(path := tmp_path / "model.gguf"), "f32")

    assert_logits_agree(llama_cpp_logits(path, PROMPT), Model.of(model).logits(PROMPT)[-1], 1e-3)


def test_llama_cpp_computes_a_mistral_exactly_or_not_at_all(tmp_path):
    model = random_model(family="mistral", window=300, max_positions=1024)
    export(model, "gguf", locate(path := tmp_path / "model.gguf"), "f32")
    words = (PROMPT.split() * 30)[:200]
    texts = (" ".join(words[:n]) for n in range(len(words), 0, -1))
    within = next(text for text in texts if len(model.tokenizer.encode(text)) < 250)

    assert_logits_agree(llama_cpp_logits(path, within), Model.of(model).logits(within)[-1], 5e-4)
    assert len(model.tokenizer.encode(" ".join(words))) in range(301, 1024)
    run_llama_cpp("llama-completion", path, "-p", within, "-n", 1)
    with pytest.raises(AssertionError):  # It may exit before its log has said why.
        run_llama_cpp("llama-completion", path, "-p", " ".join(words), "-n", 1)


def assert_llama_cpp_gives_our_ids(tmp_path, tokenizer):
    export(random_model(tokenizer), "gguf", locate(path := tmp_path / "model.gguf"), "q8_0")
    texts, _ = llama_cpp_cases()
    begin = [] if tokenizer.begin is None else [tokenizer.begin]

    assert [llama_cpp_ids(path, text) for text in texts] == [
        begin + tokenizer.encode(text) for text in texts
    ]


def test_llama_cpp_gives_our_ids_for_mistrals_tokenizer(tmp_path):
    mistral = load_tokenizer(str(public_data("tokenizers/mistral-v1.model")))

    assert_llama_cpp_gives_our_ids(tmp_path, mistral)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_llama_cpp_splits_text_as_a_newly_trained_bpe_does(tmp_path, pre):
    """Trained on the strings themselves, so that a merge shows wherever a split is missed."""
    (tmp_path / "text").write_text("\n".join(llama_cpp_cases()[0] * 2), encoding="utf-8")
    path = tmp_path / "tokenizer.json"
    peer_python(Path(__file__).with_name("train_byte_pairs.py"), tmp_path / "text", path)
    spec = json.loads(path.read_bytes()) | {"pre_tokenizer": PRE_TOKENIZERS[pre]}
    spec["model"]["ignore_merges"] = pre == "llama-bpe"
    path.write_text(json.dumps(spec))

    assert_llama_cpp_gives_our_ids(tmp_path, load_tokenizer(str(path)))
