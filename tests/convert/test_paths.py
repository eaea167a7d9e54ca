"""A path is only ever a name: never a pattern, a URL or a format string."""

import json
import random

import numpy as np
import pytest

from jaxpt.convert.export import export
from jaxpt.convert.hf_weights import read_model
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests.convert import folders
from tests.tokenizer.samples import trained, write_byte_pairs

PARTS = [
    "[1]",
    "[",
    "]",
    " ",
    "*",
    "?",
    "%",
    "%s",
    "%20",
    "{}",
    "é",
    "e\u0301",
    "玫",
    "#",
    "'",
    "$",
]


def awkward_names(seed):
    draw = random.Random(seed)
    while True:
        yield "a" + "".join(draw.sample(PARTS, 5)) + "z"


@pytest.mark.parametrize("seed", range(10))
def test_a_tokenizer_is_found_under_any_name(tmp_path, seed):
    names = awkward_names(seed)
    folder = write_byte_pairs(tmp_path / next(names))
    expected, stem = load_tokenizer(str(folder)).fingerprint, next(names)
    for file in ("vocab.json", "merges.txt"):
        (folder / file).rename(folder / f"{stem}-{file}")
    (model := tmp_path / f"{next(names)}.model").write_bytes(trained().vocabulary.content)
    load_tokenizer(str(folder)).save(locate(saved := tmp_path / next(names)))

    for path in (folder, folder / f"{stem}-vocab.json", saved):
        assert load_tokenizer(str(path)).fingerprint == expected
    assert load_tokenizer(str(model)).fingerprint == trained().fingerprint


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_model_is_read_from_any_name_and_exported_to_any(tmp_path, seed, in_bucket):
    names = awkward_names(seed)
    folder, shard = folders.chat(tmp_path / next(names)), f"{next(names)}.safetensors"
    (folder / "model.safetensors").rename(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"": shard}}))
    model = read_model(str(folder))
    root = f"memory://{tmp_path.name}" if in_bucket else tmp_path
    out, file = f"{root}/{next(names)}/{next(names)}", f"{root}/{next(names)}.gguf"
    for _ in range(2):  # The second replaces the first.
        export(model, "hf", locate(out), "f32")
        export(model, "gguf", locate(file), "f32")

    np.testing.assert_array_equal(
        read_model(out).weight("embed.weight"), model.weight("embed.weight")
    )
    assert load_tokenizer(file).fingerprint == model.tokenizer.fingerprint
    assert not [path for path in locate(out).iterdir() if ".bak" in path.name]
