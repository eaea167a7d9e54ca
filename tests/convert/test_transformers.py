"""Exports and imports, against transformers 4 and 5."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxpt
from jaxpt.convert.export import export
from jaxpt.convert.hf_weights import read_model
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests.commands import public_data
from tests.convert.models import VARIANTS, random_model
from tests.convert.peers import ask_transformers, assert_logits_agree
from tests.tokenizer.samples import awkward_texts, llama_cpp_cases, trained

pytestmark = pytest.mark.peers

SENTENCE = "Gallia est omnis divisa in partes tres, quarum unam incolunt Belgae, aliam Aquitani."
PUBLISHED = ["openai-community/gpt2", "google-bert/bert-base-cased", "HuggingFaceTB/SmolLM2-135M"]
FAMILIES = ["llama", "qwen3", "gpt2", "bert"]  # test_families.py has the others.
MASKS = {"angled": "<mask>", "square": "[MASK]"}
TOKENIZERS = ["own", "own-masked", "mistral", "gpt2", "cased"]


def framed(model, text):
    tokenizer = model.tokenizer
    begin = [] if tokenizer.begin is None else [tokenizer.begin]
    return begin + tokenizer.encode(text) + ([] if model.config.causal else [tokenizer.end])


@pytest.fixture(scope="module")
def texts():
    return ["Rōma", *llama_cpp_cases()[0], *awkward_texts(300, extra=["▁"])]


@pytest.fixture(scope="module")
def models():
    mistral = load_tokenizer(str(public_data("tokenizers/mistral-v1.model")))
    untied = {name: random_model(tie_embeddings=False, **keys) for name, keys in VARIANTS.items()}
    return {f"random-{name}": model for name, model in untied.items()} | {
        "own": random_model(),
        "own-masked": random_model(family="bert"),
        "mistral": random_model(mistral),
        "gpt2": random_model(load_tokenizer(PUBLISHED[0]), family="gpt2"),
        "cased": random_model(load_tokenizer(PUBLISHED[1]), family="bert"),
    }


@pytest.fixture(scope="module")
def exports(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("exports")
    for name, model in models.items():
        export(model, "hf", locate(folder / name), "f32")
    return folder


@pytest.fixture(scope="module", params=[4, 5], ids="transformers{}".format)
def answers(request, exports, models, texts):
    jobs = {name: {"model": exports / name, "text": SENTENCE, "texts": texts} for name in models}
    for name, mask in MASKS.items():
        jobs[name] = {"model": exports / "own-masked", "text": "", "fill": f"return {mask}.name"}
    return ask_transformers(exports / f"answers{request.param}", jobs, request.param)


@pytest.mark.parametrize("name", [*(f"random-{name}" for name in VARIANTS), "own", "own-masked"])
def test_transformers_finds_every_weight_and_gives_our_logits(answers, exports, name):
    assert answers[name]["problems"] == []
    assert_logits_agree(jaxpt.load(str(exports / name)).logits(SENTENCE), answers[name]["logits"])


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_exported_tokenizer_gives_our_ids_framed_as_in_training(answers, models, texts, name):
    assert answers[name]["ids"] == [framed(models[name], text) for text in texts]
    assert answers[name]["texts"][0] == "Rōma"


def test_a_tokenizer_trained_here_is_lossless_in_transformers_too(answers, texts):
    assert answers["own"]["texts"] == texts


@pytest.mark.parametrize("spelling", MASKS)
def test_fill_mask_runs_with_a_tokenizer_trained_here(answers, exports, spelling):
    tokenizer = trained()
    before = [tokenizer.begin, *tokenizer.encode("return")]
    ids = [*before, tokenizer.mask, *tokenizer.encode(".name"), tokenizer.end]
    logits = jaxpt.load(str(exports / "own-masked")).logits(ids)[len(before)]

    fills = [fill["token"] for fill in answers[spelling]["fills"]]
    assert fills == logits.argsort()[::-1][:5].tolist()


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    jobs = {name: {"model": name, "text": SENTENCE} for name in PUBLISHED}
    for name in FAMILIES:
        trained().save(locate(folder / name))
        jobs[name] = {"model": str(folder / name), "ids": list(range(300, 340))}
        jobs[name]["create"] = name
    answers = ask_transformers(folder, jobs)
    return {name: job | answers[name] for name, job in jobs.items()}


@pytest.mark.parametrize("name", [*PUBLISHED, *FAMILIES])
def test_an_imported_model_gives_transformers_logits(imports, name):
    job = imports[name]
    model = jaxpt.load(job["model"])

    expected = job["logits"][:, : model.tokenizer.vocab_size]
    assert_logits_agree(model.logits(job.get("ids", SENTENCE)), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_tensor_that_transformers_saved_is_exported_under_its_name(imports, tmp_path, name):
    saved = {}
    for shard in Path(imports[name]["model"]).glob("*.safetensors"):
        saved |= load_file(shard)
    export(read_model(imports[name]["model"]), "hf", locate(tmp_path), "bf16")
    exported = load_file(tmp_path / "model.safetensors")

    # transformers 4 looks for this second name of BERT's output bias.
    assert exported.keys() - {"cls.predictions.decoder.bias"} == saved.keys()
    for key, array in saved.items():
        real = array[: trained().vocab_size] if len(array) == 512 else array
        np.testing.assert_array_equal(exported[key], real, key, strict=True)
