"""Token stores, tokenizers and files whose ids a test or a benchmark can work out for itself."""

import json
import random
import uuid
from pathlib import Path

import numpy as np

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.documents import read_documents
from jaxpt.corpus.files import Rules
from jaxpt.corpus.index import index_corpus
from jaxpt.corpus.listing import list_files
from jaxpt.corpus.store import Folder, Shard, TokenStore
from jaxpt.runs.migrate import migrated
from jaxpt.system.files import locate

END = 256


def store_of(documents, vocab_size, end, framed=False):
    """A store in memory. Each document is a list of ids whose last, and no other, is `end`."""
    ids = np.concatenate(documents).astype("<i4")
    folder = locate(f"memory://{uuid.uuid4().hex}")
    (folder / "ids.bin").write_bytes(ids.tobytes())
    shard = Shard(Folder(folder), "ids.bin", len(ids), ids.dtype, end)
    return TokenStore([shard], vocab_size, folder.name, framed)


def write_byte_tokenizer(folder, unused=0, settings=None):
    """GPT-2's files with no merges: ids are bytes, then `unused` others, then the end token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte): byte for byte in visible}
    vocab |= {chr(256 + number): byte for number, byte in enumerate(hidden)}
    vocab |= {f"unused{number}": 256 + number for number in range(unused)}
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({**vocab, "<|endoftext|>": END + unused}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def byte_ids(texts):
    """What the byte tokenizer must make of some documents."""
    return np.concatenate([np.append(np.frombuffer(text.encode(), "u1"), END) for text in texts])


def jsonl(texts, key="text"):
    return "".join(json.dumps({key: text}) + "\n" for text in texts).encode()


def prose(documents, words, seed=0):
    """Documents that all differ, with `words` words each on average."""
    draw = random.Random(seed)
    known = ["".join(draw.choices("abcdefghiklmnorstué", k=draw.randint(2, 9))) for _ in range(500)]
    texts = (draw.choices(known, k=draw.randint(1, 2 * words)) for _ in range(documents))
    return [f"{number} {' '.join(text)}" for number, text in enumerate(texts)]


def write(name, content):
    locate(name).parent.mkdir(parents=True, exist_ok=True)
    locate(name).write_bytes(content)
    return name


def read(*paths, **options):
    """The documents that would be trained on."""
    options, texts = ReadOptions(**options), []
    for document in read_documents(index_corpus(list_files(paths), options).spans, options):
        texts.append(document.text if document.first else texts.pop() + document.text)
    return list(filter(None, texts))


def rules_of(version):
    """Those by which a run of this format reads the sources that it has."""
    record = migrated({"format_version": version, "sources": {"a": {"rules": []}}}, locate("run"))
    return Rules(**dict.fromkeys(record["sources"]["a"]["rules"], True))


def everything(store):
    return store.read(0, store.tokens).tolist()


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
