"""A tokenizer of any size, and documents of random ids, for benchmarks that only need a shape."""

import json
from pathlib import Path

import numpy as np

from jaxpt.data.synthetic import documents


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
