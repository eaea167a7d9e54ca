"""A real model with a pattern of layers, against transformers."""

import psutil
import pytest

import jaxpt
from tests.convert.peers import ask_transformers, assert_logits_agree

pytestmark = pytest.mark.release

MODEL, PROMPT = "HuggingFaceTB/SmolLM3-3B", "Gallia est omnis divisa in partes tres,"


def test_smollm3_writes_what_it_writes_in_transformers(tmp_path):
    if psutil.virtual_memory().available < 16 * 2**30:
        pytest.skip("3B weights in float32 need 16 GiB")
    job = {"model": MODEL, "text": PROMPT, "greedy": 16}
    theirs = ask_transformers(tmp_path, {"job": job})["job"]
    model = jaxpt.load(MODEL)

    assert_logits_agree(model.logits(PROMPT), theirs["logits"])
    assert model.generate(PROMPT, tokens=16, temperature=0) == theirs["greedy"]
