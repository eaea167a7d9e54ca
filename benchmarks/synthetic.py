"""A tokenizer of any size, and documents of random ids, for benchmarks that only need a shape."""

import json
from pathlib import Path

import numpy as np

from jaxpt.corpus.shards import FORMAT_VERSION, fingerprint_of, write_shard
from jaxpt.data.objectives import documents
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer


def write_tokenizer(folder: Path, vocab_size: int) -> Path:
    """BERT's kind, because its file is only a list. [SEP], id 3, ends each document."""
    folder.mkdir(parents=True)
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [f"w{n}" for n in range(vocab_size - len(specials))]
    (folder / "vocab.txt").write_text("\n".join(specials + words))
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    return folder


def write_tokens(folder: Path, tokens: int, vocab_size: int, mean_length: float) -> Path:
    """In datatrove's format."""
    folder.mkdir(parents=True)
    ids, starts = documents(tokens, vocab_size, mean_length)
    ids.astype("<u4").tofile(folder / "0.ds")
    np.append(starts[1:], tokens).astype("<u8").tofile(folder / "0.ds.index")
    return folder


def write_corpus(work: Path, shards: int, tokens: int) -> dict:
    """Writes `tokenizer/` and one shard. Returns the manifest of many shards that equal it."""
    tokenizer = load_tokenizer(str(write_tokenizer(work / "tokenizer", 49_152)))
    ids, _ = documents(tokens // 20, 49_152, mean_length=900)
    ids = np.tile(ids.astype("<u2"), 20)
    starts = np.flatnonzero(ids == tokenizer.begin)
    places = np.stack([starts, 0 * starts, 1 + np.arange(len(starts))], axis=1)
    entry = write_shard(locate(work), "shard", ids, places) | {"continues": False}
    entries = [entry | {"name": f"{n:05}-000"} for n in range(shards)]
    return {
        "format_version": FORMAT_VERSION,
        "dtype": "<u2",
        "corpus": "simulated",
        "files": ["simulated"],
        "documents": shards * len(starts),
        "tokens": shards * len(ids),
        "empty": 0,
        "rejected": 0,
        "fingerprint": fingerprint_of(entries),
        "tokenizer": {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint},
        "shards": entries,
    }
