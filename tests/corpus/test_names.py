"""No character in any path changes what is read or written."""

import random

import numpy as np
import pytest

from jaxpt.config.data import SourceConfig
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.system.files import locate, remove_file, remove_folder
from jaxpt.tokenizer import load_tokenizer
from tests.commands import invoke
from tests.corpus.stores import END, byte_ids, everything, jsonl, prose, write

PARTS = ["[1]", "[", "]", "[!a]", " ", "*", "**", "?", "%", "%s", "%20", "#", "é", "e\u0301", "玫"]
PARTS += ["'", '"', "{a,b}", "$HOME", "&", ";", ":", "\\", "(", "+", "=", "~"]


def names(seed):
    draw = random.Random(seed)
    for number, part in enumerate(draw.sample(PARTS, len(PARTS))):
        yield f"{draw.choice(PARTS)}{number}{part}x"


@pytest.mark.parametrize("place", ["relative", "absolute", "bucket"])
@pytest.mark.parametrize("seed", range(6))
def test_awkward_names_serve_for_every_path(seed, place, tmp_path, monkeypatch, bytewise):
    name = names(seed).__next__
    (working := tmp_path / name()).mkdir()
    monkeypatch.chdir(working)
    root = {"relative": "", "absolute": f"{working}/", "bucket": f"memory://{tmp_path.name}/"}[
        place
    ]
    folder, foreign, out, cache, trained = (root + name() for _ in range(5))
    inner, texts = name(), prose(30, 20)
    one = write(f"{folder}/{inner}/{name()}.jsonl", jsonl(texts))
    ids = write(f"{foreign}/{name()}.bin", np.array([97, END], "<u2").tobytes())
    expected = byte_ids(texts).tolist()

    def tokens(path, **options):
        return everything(open_source(SourceConfig(path=path, **options), bytewise, locate(cache)))

    for path in (one, folder, f"{folder}/**/*.jsonl", f"{folder}/{inner}/*", f"{root}*/{inner}"):
        assert tokens(path) == expected
    for path in (ids, foreign, f"{foreign}/*.bin"):
        assert tokens(path, format="nanogpt") == [97, END]
    invoke("prepare", folder, "--tokenizer", bytewise.name, "--out", out)
    assert tokens(out) == expected
    assert not (locate(out) / "unfinished.jaxpt").exists()
    [entry] = (locate(cache) / "tokens").iterdir()
    (entry / "00000-000.bin").write_bytes(b"")
    assert tokens(one) == expected
    if seed == 0:
        invoke("tokenizer", folder, "--vocab-size", 300, "--out", trained)
        cached = tokenizer_for([SourceConfig(path=folder)], 300, locate(cache))
        assert load_tokenizer(trained).fingerprint == cached.fingerprint


@pytest.mark.parametrize("name", ["a[1]", "a*", "a?"])
@pytest.mark.parametrize("protocol", ["", "memory://", "file://"])
def test_removing_takes_no_name_for_a_glob(name, protocol, tmp_path):
    root = locate(f"{protocol}{tmp_path}")
    for each in (name, "a1"):
        write(root / each / "inner" / name, b"")
        write(root / f"{each}.txt", b"")

    remove_folder(root / name)
    remove_file(root / f"{name}.txt")

    assert sorted(path.name for path in root.iterdir()) == ["a1", "a1.txt"]
    assert (root / "a1" / "inner" / name).exists()
