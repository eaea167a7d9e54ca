"""A folder of text as one JSONL of shuffled pieces, as the learning figures were measured on.

python benchmarks/learning/corpus.py latin/ latin.jsonl
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

CHARACTERS = 4000


def pieces(text: str) -> Iterator[str]:
    piece = ""
    for line in text.splitlines(keepends=True):
        piece += line
        if len(piece) >= CHARACTERS:
            yield piece
            piece = ""
    if piece.strip():
        yield piece


if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    texts = [path.read_text("utf-8") for path in sorted(folder.rglob("*.txt"))]
    documents = [piece for text in texts for piece in pieces(text)]
    random.Random(0).shuffle(documents)
    out.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents), "utf-8")
