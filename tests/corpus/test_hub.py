"""A data set by its name on the Hub, and `max_tokens` on any source."""

import io
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

import jaxpt
from jaxpt.config.data import SourceConfig
from jaxpt.corpus import hub as hub_module
from jaxpt.corpus import sources
from jaxpt.errors import UserError
from jaxpt.job.inputs import open_inputs
from jaxpt.runs.folder import RunDir
from jaxpt.system.files import locate
from tests.commands import invoke
from tests.corpus.stand_in_hub import Hub
from tests.corpus.stores import byte_ids, everything, jsonl, prose, write

pytestmark = pytest.mark.usefixtures("here")

NAME = "hf://datasets/lab/web-edu"
CARD = b"""---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/*/*
- config_name: sample-10BT
  data_files:
  - split: train
    path: sample/10BT/*
  - split: test
    path: sample/test.jsonl
---
# Web
"""
SHARDS = [prose(40, 30, seed) for seed in range(5)]
TEXTS = [text for shard in SHARDS for text in shard]
SAMPLE = [f"sample/10BT/00{n}_00000.parquet" for n in range(5)]


def parquet(texts):
    pq.write_table(
        pa.table({"text": texts, "score": [2.5, 3.5] * (len(texts) // 2)}), out := io.BytesIO()
    )
    return out.getvalue()


FILES = {
    ".gitattributes": b"*",
    "README.md": CARD,
    "data/CC-MAIN-2013-20/train-00000-of-00001.parquet": parquet(["a", "b"]),
    "data/CC-MAIN-2024-10/000_00000.parquet": parquet(["c", "d"]),
    "sample/100BT/000_00000.parquet": parquet(["e", "f"]),
    "sample/test.jsonl": jsonl(["g"]),
    **{name: parquet(texts) for name, texts in zip(SAMPLE, SHARDS, strict=True)},
}


@pytest.fixture
def hub(monkeypatch, here):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.commit("lab/web-edu", FILES)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(here / "downloads"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(here / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        forget()
        yield server
        server.shutdown()


def forget():
    """As a new process has."""
    hub_module.find_data_set.cache_clear()
    hub_module._tree.cache_clear()


@pytest.fixture
def tokens(bytewise, cache):
    def of(path=NAME, scored=False, **keys):
        source = SourceConfig(path=path, **keys)
        return everything(sources.open_source(source, bytewise, cache, scored=scored))

    return of


def test_only_the_shards_that_the_budget_needs_are_downloaded_and_only_once(hub, tokens):
    hub.busy_once = {"cursor=2", "001_00000"}
    good = byte_ids(TEXTS[1::2]).tolist()
    most = len(byte_ids(TEXTS[1:80:2])) + 10
    keys = {"subset": "sample-10BT", "where": "score >= 3"}

    assert tokens(**keys, max_tokens=most) == good[:most]
    assert hub.downloads == ["README.md", *SAMPLE[:3]] and not hub.busy_once
    forget()
    assert tokens(**keys) == tokens(**keys, max_tokens="1B") == good
    assert hub.downloads == ["README.md", *SAMPLE]


def test_prepare_and_clean_read_one_subset_as_a_source_does(hub, tokens, bytewise):
    invoke("prepare", NAME, "--tokenizer", bytewise.name, "--out", "default")
    invoke("prepare", NAME, "--subset", "sample-10BT", "--tokenizer", bytewise.name, "--out", "ten")
    invoke("clean", f"{NAME}/sample/100BT", write("a.txt", b"h"), "--out", "cleaned")

    assert tokens("default") == byte_ids("abcd").tolist()
    assert tokens("ten") == byte_ids(TEXTS).tolist()
    assert tokens("cleaned") == byte_ids("efh").tolist()


def test_clean_removes_what_quotes_the_test_split_of_a_data_set(hub, tokens):
    trained, tested, other = prose(3, 40, seed=9)
    hub.commit("lab/quiz", {"train.jsonl": jsonl([trained]), "test.jsonl": jsonl([tested])})
    text = write("text.jsonl", jsonl([trained, tested, other]))

    invoke("clean", text, "--against", "hf://datasets/lab/quiz", "--keep=quality", "--out", "left")
    assert tokens("left") == byte_ids([trained, other]).tolist()


def test_eval_scores_the_split_that_the_card_holds_out(hub, _finished):
    found = json.loads(invoke("eval", _finished, NAME, "--subset", "sample-10BT", "--json"))
    assert list(found["files"]) == [f"{NAME}/sample/test.jsonl"]


def test_the_card_or_else_the_names_say_which_files_are_meant(hub, tokens):
    bare = {
        "train/a.jsonl": jsonl("a"),
        "test/a.jsonl": jsonl("b"),
        "x.py": b"c",
        "LICENSE.txt": b"d",
    }
    first = hub.commit("lab/bare", bare)
    hub.commit("lab/bare", bare | {"train/b.jsonl": jsonl("e")})

    for texts, path, keys in [
        ("abcd", NAME, {}),
        ("g", NAME, {"subset": "sample-10BT", "scored": True}),
        ("cd", f"{NAME}/data/*2024*/*.parquet", {}),
        ("ef", f"{NAME}/sample/100BT", {}),
        ("g", f"{NAME}/sample/test.jsonl", {}),
        ("ae", "hf://datasets/lab/bare", {}),
        ("a", f"hf://datasets/lab/bare@{first}", {}),
        ("b", "hf://datasets/lab/bare", {"scored": True}),
    ]:
        assert tokens(path, **keys) == byte_ids(texts).tolist(), (path, keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"subset": "sample"}, "has no subset sample. Set subset to one of: default, sample-10BT"),
        ({"path": "hf://datasets/lab/web"}, "has no such data set"),
        ({"path": f"{NAME}@v9"}, "has no such revision"),
        ({"path": f"{NAME}/nothing"}, "has no text, JSON or table under nothing"),
        ({"where": "scor > 1"}, f'{NAME}/data/CC-MAIN-2013-20/.*: where names "scor".*text, score'),
        ({"path": "a.txt", "subset": "a"}, "subset is for a data set"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named(hub, tokens, keys, message):
    with pytest.raises(UserError, match=message):
        tokens(**keys)


def test_a_gated_one_says_what_to_do_and_that_works(hub, tokens, monkeypatch):
    hub.gated.add("lab/web-edu")
    with pytest.raises(UserError, match=r"is gated\. Accept its terms.*HF_TOKEN"):
        tokens()

    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert tokens() == byte_ids("abcd").tolist()


def test_a_run_keeps_its_commit_and_only_its_first_host_asks_the_hub(hub):
    source = {"path": NAME, "subset": "sample-10BT", "max_tokens": 12000}
    keys = {
        "run_dir": "run",
        "tokenizer": {"vocab_size": 300},
        "train": {"steps": 8, "batch_size": 4},
    }
    keys |= {"data": {"seq_len": 32, "sources": {"web": source}, "cache_dir": "cache"}}
    write(
        "run/config.yaml",
        json.dumps(keys | {"model": {"layers": 1, "width": 8, "heads": 2}}).encode(),
    )
    config = jaxpt.load_config("run/config.yaml")
    first, commit = open_inputs(config), hub.heads["lab/web-edu"]
    (run := RunDir(locate("run"))).save_tokenizer(first.tokenizer)
    write("run/run.json", json.dumps({"format_version": 3, **first.record()}).encode())
    hub.commit("lab/web-edu", FILES | {SAMPLE[0]: parquet(["new", "text"])})
    assert first.sources["web"]["data_set"]["commit"] == commit

    forget()
    shutil.rmtree("downloads")
    hub.requests.clear()
    assert open_inputs(config, shared=first.shared()).record() == first.record()
    assert open_inputs(config, run, 4).record() == first.record()
    assert not hub.requests

    shutil.rmtree("cache")
    with pytest.raises(UserError, match="only the first host downloads"):
        open_inputs(config, shared=first.shared())
    assert open_inputs(config, run, 4).record() == first.record()
    assert hub.requests and all(commit in each for each in hub.requests)


def test_max_tokens_gives_the_same_first_tokens_of_any_source(bytewise, cache, monkeypatch):
    monkeypatch.setattr(sources, "_LEAST_LOCAL_BYTES", 0)
    for number, texts in enumerate([[""], *SHARDS]):
        write(f"d/{number}.jsonl", jsonl(texts))
    invoke("prepare", "d", "--tokenizer", bytewise.name, "--out", "prepared")
    write("d/9.jsonl", b"{ It is never read.")
    write("train.bin", byte_ids(TEXTS).astype("<u2").tobytes())

    def first(path, most=20_000):
        return sources.open_source(SourceConfig(path=path, max_tokens=most), bytewise, cache)

    text, prepared, foreign = map(first, ("d", "prepared", "train.bin"))

    for store in (text, prepared, foreign):
        assert everything(store) == byte_ids(TEXTS)[:20_000].tolist()
    assert text.fingerprint == prepared.fingerprint != first("prepared", 19_999).fingerprint
    assert foreign.fingerprint != first("train.bin", 19_999).fingerprint
    assert np.array_equal(
        stretches := text.stretches.below(1 << 52), prepared.stretches.below(1 << 52)
    )
    assert (stretches["stop"] - stretches["start"]).sum() == 20_000
    assert text.locations(19_999, 20_000) == prepared.locations(19_999, 20_000)


def test_a_large_file_is_not_tokenized_to_its_end(tokens, cache):
    texts = [f"{n} " + "word " * 2000 for n in range(800)]

    assert tokens(write("a.jsonl", jsonl(texts)), max_tokens=100) == byte_ids(texts)[:100].tolist()
    [manifest] = Path(cache).glob("tokens/*/manifest.json")
    assert json.loads(manifest.read_text())["documents"] < 400


@pytest.mark.parametrize(
    "given",
    [
        "lab/web-edu",
        "https://huggingface.co/datasets/lab/web-edu",
        "https://huggingface.co/datasets/lab/web-edu/viewer/sample-10BT",
    ],
)
def test_a_bare_name_or_a_pasted_address_is_told_its_path(tokens, given):
    with pytest.raises(UserError, match=f"is {NAME}\\.$"):
        tokens(given)


def test_a_plan_takes_a_subset_for_the_paths_on_the_hub():
    sizes = ["--corpus-tokens", "10B", "--corpus-tokens", "1B"]
    plan = ["plan", "--subset", "sample-10BT", "--tokens", "1B", "--target", "h100-8"]

    invoke(*plan, NAME, "books", *sizes)

    planned = jaxpt.load_config("run.yaml").data.sources
    assert [each.subset for each in planned.values()] == ["sample-10BT", None]
    with pytest.raises(UserError, match="--subset is for"):
        invoke(*plan, "books", "--out", "other.yaml")
