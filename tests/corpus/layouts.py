"""Corpora as people have them: a source, its files, and the documents that its owner means."""

import struct
from pathlib import Path
from typing import NamedTuple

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
