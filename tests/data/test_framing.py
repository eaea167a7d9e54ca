"""From a source's files to the loss weights: how each document is opened and ended."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from jaxpt import load_config
from jaxpt.job.inputs import open_inputs
from tests import toy
from tests.corpus.stores import END, write_byte_tokenizer
from tests.corpus.test_foreign import datatrove, flat, llmc, megatron, write

# No letter occurs twice, so each says what must come before and after it.
TEXTS = ["abc", "d", "efghijklm", "no", "pqrstu", "vwxyz", "ABCD", "EFGHIJKLMNOP", "QRSTUVWXYZ"]
BEGIN = 256  # In the vocabulary that has one, where the end token is 257.


def ended(end):
    return [[*text.encode(), end] for text in TEXTS]


WRITERS = {
    "text": lambda *_: toy.write_corpus(Path("a.jsonl"), TEXTS),
    "llm.c": lambda opening, _: llmc([[opening, *text.encode()] for text in TEXTS]),
    "nanoGPT": lambda _, end: write("train.bin", flat(ended(end), "<u2")),
    "Megatron": lambda _, end: megatron(ended(end)),
    "datatrove": lambda _, end: datatrove(ended(end)),
}


@pytest.mark.parametrize("has_begin", [False, True], ids=["no begin token", "a begin token"])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_document_is_learned_from_its_opening_token_to_its_end_token(
    kind, has_begin, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    opening, end = (BEGIN, END + 1) if has_begin else (END, END)
    settings = {"bos_token": "unused0", "add_bos_token": True} if has_begin else None
    tokenizer = write_byte_tokenizer(tmp_path / "bytes", int(has_begin), settings)
    keys = [f"tokenizer={tokenizer}", f"data.sources={WRITERS[kind](opening, end)}"]
    batches = open_inputs(
        load_config("tiny", [*keys, "data.seq_len=8", "eval.holdout=0.1"])
    ).batches

    learned = set()
    for row in batches.sequences([("main", index) for index in range(200)]):
        scored = row.weights > 0
        learned |= set(zip(row.inputs[scored].tolist(), row.targets[scored].tolist(), strict=True))
        assert not row.positions[scored & (row.inputs == opening)].any()
        assert row.segments[0] == 0 and set(np.diff(row.segments)) <= {0, 1}

    pairs = [list(pairwise([opening, *text.encode(), end])) for text in TEXTS]
    rows = batches.sources["main"]
    spans = rows.division.held_out.spans(0, rows.held_out)
    held = {id_ for span in spans for id_ in rows.store.read(*span).tolist() if id_ < END}
    around = [rows.store.read(start, min(stop + 1, rows.store.tokens)) for start, stop in spans]
    near = {id_ for id_ in np.concatenate(around).tolist() if id_ < END}
    # Other tools' held-out windows cut documents, and no cut may be taken for an ending.
    whole = [each for each in pairs[1:-1] if near.isdisjoint(first for first, _ in each)]
    assert len(whole) >= 4 and held and held.isdisjoint(id_ for pair in learned for id_ in pair)
    assert {pair for each in whole for pair in each} <= learned
    assert learned <= {pair for each in pairs for pair in each}
