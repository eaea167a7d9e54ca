"""Corpora as people have them: a source, its files, and the documents that its owner means."""

import struct
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


class Layout(NamedTuple):
    source: dict
    files: dict
    """Bytes are a file's content, and a string is a link's target."""
    meant: list | None
    """None where the corpus should be refused."""

    def write(self):
        for name, content in self.files.items():
            (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(content) if isinstance(content, str) else path.write_bytes(content)


def _line(text):
    return b'{"text": "%s"}\n' % text


def arrow_stream(texts):
    table, sink = pa.table({"id": range(len(texts)), "text": texts}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


_NAN = _line(b"a") + b'{"text": "b", "score": NaN}\n'

MISREAD = {
    "csv": Layout({"path": "a.csv"}, {"a.csv": b"id,text\r\n1,a\r\n"}, ["a"]),
    "csv in a folder": Layout({"path": "d"}, {"d/a.txt": b"a", "d/b.csv": b"text\nb"}, ["a", "b"]),
    "splits": Layout(
        {"path": "d"}, {"d/train.jsonl": _line(b"a"), "d/test.jsonl": _line(b"b")}, ["a"]
    ),
    "notes": Layout(
        {"path": "d"}, {"d/a.txt": b"a", "d/README_zh.md": b"b", "d/README.md": b"c"}, ["a"]
    ),
    "links": Layout({"path": "d"}, {"d/a/a.txt": b"a", "d/b": "a", "d/c.txt": "a/a.txt"}, ["a"]),
    "hub cache": Layout(
        {"path": "d"},
        {"d/blobs/0": b"a", "d/refs/main": b"1", "d/snapshots/1/a.txt": "../../blobs/0"},
        ["a"],
    ),
    "hidden": Layout(
        {"path": "d/**/*.py"}, {"d/a.py": b"a", "d/.venv/b.py": b"b", "d/.c.py": b"c"}, ["a"]
    ),
    "nan": Layout({"path": "a.jsonl", "max_bad": 1}, {"a.jsonl": _NAN}, ["a", "b"]),
    "pointer": Layout({"path": "d"}, {"d/a.txt": b"a", "d/b.txt": POINTER}, None),
    "wide ids": Layout({"path": "d"}, {"d/train.bin": struct.pack("<2I", 97, 256)}, ["a"]),
}
_SPLITS = {"d/train.jsonl": _line(b"a"), "d/test.jsonl": _line(b"b")}
_BOOKS = {"d/Mrs. Dalloway": b"a", "d/a.x1": b"\0", "d/testing.md": b"b", "d/training.md": b"c"}
_SAVED_AGAIN = {
    "d/data-00000-of-00001.arrow": arrow_stream(["a"]),
    "d/data-00000-of-00002.arrow": arrow_stream(["b"]),
    "d/state.json": b'{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}',
    "d/dataset_info.json": b"{}",
}
_STORIES = "a\n<|endoftext|>\nb <|endoftext|>\n<|endoftext|>\n"
# Each with the documents that format 2 reads.
MISREAD_BY_BOTH = {
    "splits by a glob": (Layout({"path": "d/*.jsonl"}, _SPLITS, ["a"]), ["b", "a"]),
    "a test split with no train": (
        Layout({"path": "d"}, {"d/all.jsonl": _line(b"a"), "d/test.jsonl": _line(b"b")}, ["a"]),
        ["a", "b"],
    ),
    "books": (Layout({"path": "d"}, _BOOKS, ["a", "b", "c"]), ["c"]),
    "saved again": (Layout({"path": "d"}, _SAVED_AGAIN, ["a"]), ["a", "b"]),
    "joined streams": (
        Layout({"path": "a"}, {"a": arrow_stream(["a"]) + arrow_stream(["b"])}, ["a", "b"]),
        ["a"],
    ),
    "a speech over rows": (
        Layout({"path": "a.tsv"}, {"a.tsv": b'id\ttext\n1\t"a\n2\tb\n3\tc"'}, ['"a', "b", 'c"']),
        ["a\n2\tb\n3\tc"],
    ),
    "stories": (
        Layout({"path": "a.txt"}, {"a.txt": _STORIES.encode()}, ["a\n", "b <|endoftext|>\n"]),
        [_STORIES],
    ),
}
READ_RIGHTLY = {
    "folder": Layout(
        {"path": "d"},
        {"d/b.txt": b"b", "d/a/z": _line(b"a"), "d/labels.csv": b"id,author", "d/LICENSE": b"c"},
        ["a", "b"],
    ),
    "glob": Layout(
        {"path": "d/**/*"},
        {"d/a-b.txt": b"b", "d/a/z.md": b"a", "d/a/photo.jpg": b"\0", "d/c.py": b"c"},
        ["a", "b", "c"],
    ),
    "lines": Layout({"path": "a.txt", "split": "line"}, {"a.txt": b"a\r\nb"}, ["a", "b"]),
    "bad line": Layout({"path": "a.jsonl", "max_bad": 1}, {"a.jsonl": _line(b"a") + b"{"}, ["a"]),
    "raw csv": Layout({"path": "a.csv", "format": "text"}, {"a.csv": b"text\na"}, ["text\na"]),
    "test split": Layout({"path": "d"}, {"d/test.jsonl": _line(b"a")}, ["a"]),
    "ids": Layout({"path": "d"}, {"d/train.bin": b"a\0\0\1", "d/val.bin": b"b\0\0\1"}, ["a"]),
}
