"""Each how-to's commands, as written but at a small size. What a page shows must be printed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download

from jaxpt.tokenizer import load_tokenizer
from tests import commands, toy
from tests.commands import public_data
from tests.corpus import typeset
from tests.corpus.stand_in_hub import Hub
from tests.docs.console import HOW_TOS, steps_of

pytestmark = pytest.mark.release

SMALL = "train.steps=3 train.batch_size=2 model.layers=1"
C4 = "parquet/c4-train-00000-of-01637.parquet"
OFFLINE = ["unshare", "--map-root-user", "--net"]


def nanotron(folder):
    # The tokenizer is taken from the model that was trained with it, which other tests fetch too.
    model, file = "HuggingFaceTB/SmolLM2-135M", "config_smollm1_135M.yaml"
    config = public_data(f"nanotron-configs/{file}").read_text()
    (folder / file).write_text(config.replace("HuggingFaceTB/cosmo2-tokenizer", model))
    tokenizer = load_tokenizer(model)
    names = ["fineweb-edu-dedup", "cosmopedia-v2", "python-edu", "open-web-math", "stackoverflow"]
    for number, name in enumerate(names, start=1):
        ids = [*tokenizer.encode(public_data(f"latin/vergil/aen{number}.txt").read_text()), 0]
        (folder / "datasets" / name).mkdir(parents=True)
        np.array(ids, "<u2").tofile(folder / "datasets" / name / "0.ds")
        np.array([len(ids)], "<u8").tofile(folder / "datasets" / name / "0.ds.index")
    return "model.layers=1"


def megatron(folder):
    shutil.copytree(
        public_data("jsonl/wikiextractor_en"), folder / "wiki", copy_function=shutil.copyfile
    )
    lines = (folder / "wiki/AA/wiki_01").read_bytes().splitlines(keepends=True)
    lines[19] = lines[19][:60] + lines[20]  # Two writers at once.
    (folder / "wiki/AA/wiki_01").write_bytes(b"".join(lines))
    for name in ("vocab.json", "merges.txt"):
        hf_hub_download("openai-community/gpt2", name, local_dir=folder / "gpt2")
    return f"{SMALL} model.width=48 data.seq_len=64"


def llama_cpp(folder):
    shutil.copy(public_data("shakespeare/input.txt"), folder / "shakespeare.txt")
    shutil.copy(public_data("gguf/ggml-vocab-llama-spm.gguf"), folder)
    return f"{SMALL} eval.max_tokens=64"


def gpt2_latin(folder):
    (folder / "latin").symlink_to(public_data("latin"))
    return f"{SMALL} eval.max_tokens=64"


def bert(folder):
    (folder / "corpus").symlink_to(public_data("multilingual"))
    model = "google-bert/bert-base-multilingual-cased"
    shutil.copytree(commands.hub_tokenizer(model), folder / model)
    return f"{SMALL} model.width=32 eval.max_tokens=64"


def ablation(folder):
    (folder / "latin").symlink_to(public_data("latin/vergil"))
    shutil.copy(public_data("latin/caesar/gall1.txt"), folder / "test.txt")
    return "model.layers=1 model.width=16 model.heads=1 eval.max_tokens=2048"


def scaling_law(folder):
    (folder / "latin").symlink_to(public_data("latin/ovid"))
    shutil.copy(public_data("shakespeare/input.txt"), folder / "english.txt")
    return "eval.max_tokens=4096"


def new_tokens(folder):
    sums = [f"What is {a} + {a}? <think>Double it.</think> {2 * a}" for a in range(300)]
    toy.write_corpus(folder / "thoughts.jsonl", sums)
    shutil.copy(public_data("latin/caesar/gall1.txt"), folder / "prose.txt")
    return "train.steps=1 train.batch_size=2 data.seq_len=32 eval.max_tokens=64"


def own_idea(folder):
    return f"{SMALL} data.sources={public_data('latin/vergil')} eval.max_tokens=64"


def clean(folder):
    def latin(name):
        return public_data(f"latin/{name}.txt").read_text()

    def paragraphs(name):
        return "".join(f"<p>{line}</p>" for line in latin(name).splitlines())

    lines = textwrap.wrap(re.sub("[^A-Za-z,.]+", " ", latin("caesar/gall2")), 80)
    files = {
        **{f"texts/aen{n}.txt": latin(f"vergil/aen{n}") for n in range(1, 13)},
        **{f"texts/aen1 ({n}).txt": latin("vergil/aen1") for n in range(12)},
        "texts/revised aen2.txt": latin("vergil/aen2").replace(" et ", " ac ", 30),
        "texts/spam.txt": "eme nunc vile " * 500,
        "texts/extract.txt": latin("caesar/gall1")[5000:7000],
        "texts/berlin.txt": public_data("multilingual/xquad_de.txt").read_text()[:30_000],
        "pages/ecloga.html": f"<html><body>{paragraphs('vergil/ec1')}</body></html>",
        "books/gallia.pdf": typeset.pdf([lines[at : at + 40] for at in range(0, len(lines), 40)]),
        "books/georgica.epub": typeset.epub([paragraphs(f"vergil/geo{n}") for n in (1, 2)]),
        "scans/codex.pdf": typeset.pdf([[]]),
    }
    for name, content in files.items():
        (path := folder / "library" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    (folder / "test.txt").write_text(latin("caesar/gall1"))
    return "train.tokens=1024 train.batch_size=2 model.layers=1 eval.max_tokens=64"


def chat(folder):
    """At its own size, since the model must learn to answer."""
    (folder / "books").symlink_to(public_data("latin/vergil"))
    return ""


def new_language(folder):
    (folder / "latin").symlink_to(public_data("latin/caesar"))
    (folder / "english.txt").write_text(public_data("wikitext2/test.txt").read_text()[:1000])
    return "train.steps=2 train.batch_size=1 data.seq_len=64 eval.max_tokens=64"


def own_mixer(folder):
    (folder / "latin").symlink_to(public_data("latin/caesar"))
    return "eval.max_tokens=4096"


def hub_data_set(folder):
    texts = pq.read_table(public_data(C4))["text"]
    (folder / "test.txt").write_text(texts[1].as_py())
    return f"{SMALL} eval.max_tokens=64"


@pytest.fixture
def fineweb(tmp_path, monkeypatch):
    """A stand-in for it: one shard of real web pages, with made-up scores."""
    pages = pq.read_table(public_data(C4))
    scores = [2.5 + number % 4 for number in range(len(pages))]
    pq.write_table(pages.append_column("score", [scores]), shard := tmp_path / "shard")
    card = b"---\nconfigs:\n- {config_name: sample-10BT, data_files: sample/10BT/*}\n---\n"
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        files = {"README.md": card, "sample/10BT/000_00000.parquet": shard.read_bytes()}
        hub.commit("HuggingFaceFW/fineweb-edu", files)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield
        hub.shutdown()


def cluster(folder):
    text = public_data("latin/vergil")
    return (
        f"train.steps=2 train.batch_size=2 data.sources={text} eval.max_tokens=64 eval.prompts=[]"
    )


PAGES = {
    each.__name__.replace("_", "-"): each
    for each in (
        nanotron,
        megatron,
        llama_cpp,
        gpt2_latin,
        bert,
        ablation,
        scaling_law,
        new_tokens,
        own_idea,
        clean,
        chat,
        new_language,
        own_mixer,
        hub_data_set,
        cluster,
    )
}


@pytest.mark.parametrize("page", HOW_TOS, ids=lambda page: page.stem)
def test_a_how_to_works_as_written(page, tmp_path, request):
    if "hf://datasets/" in page.read_text():
        request.getfixturevalue("fineweb")
    text, smaller = page.read_text(), PAGES[page.stem](tmp_path)
    for name, content in re.findall(r"Save this as `(.+?)`:\s+```\w+\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content)
    setup = f"""
        jaxpt() {{
            {shlex.quote(sys.executable)} -m jaxpt "$@" $([[ $1 =~ train|sweep ]] && echo {smaller})
        }}
        python() {{ {shlex.quote(str(commands.PEERS / "torch/bin/python"))} "$@"; }}
    """
    programs = [commands.llama_cpp("llama-completion"), Path(sys.executable)]
    path = ":".join([*(str(each.parent) for each in programs), os.environ["PATH"]])

    for command, shown in steps_of(page):
        result = subprocess.run(
            [*(OFFLINE if "gs://" in text else []), "bash", "-c", setup + command],
            cwd=tmp_path,
            env=commands.environment(PATH=path, CHECKOUT=str(commands.ROOT)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        printed = (result.stdout + result.stderr).decode(errors="replace")
        assert result.returncode == (2 if "# a mistake" in command else 0), command + printed
        for line in shown:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(pattern, printed), f"{command}\n{line}\n{printed}"
