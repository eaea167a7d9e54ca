"""A worker's task: one piece of a corpus becomes shards, each with a receipt that it is whole."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from upath import UPath

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.documents import fragments, read_records
from jaxpt.corpus.inputs import UNFINISHED, Rules
from jaxpt.corpus.prepared import (
    FORMAT_VERSION,
    dtype_for,
    file_sizes,
    write_shard,
    write_stretches,
)
from jaxpt.corpus.records import Bad, Document, Record
from jaxpt.corpus.survey import Span, digest_of, grouped
from jaxpt.corpus.workers import Advance
from jaxpt.errors import UserError
from jaxpt.system.files import read_json, remove_file, write_json
from jaxpt.tokenizer import Tokenizer, load_tokenizer

_BATCH_CHARACTERS = 1 << 20

Receipt = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What all pieces share."""

    out: UPath
    tokenizer: str
    """The fingerprint of the one in `out`."""
    options: ReadOptions
    piece_bytes: int
    rules: Rules

    def run_elsewhere(self, advance: Advance, piece: tuple[int, list[Span]]) -> list[Receipt]:
        """`run`, in a process that loads the tokenizer once for all of its pieces."""
        return self.run(_load(self.out, self.tokenizer), advance, piece)

    def run(
        self, tokenizer: Tokenizer, advance: Advance, piece: tuple[int, list[Span]]
    ) -> list[Receipt]:
        """Write the shards of a piece that are not there yet. Stops at one bad record too many."""
        number, spans = piece
        settings = (self.piece_bytes, self.tokenizer, FORMAT_VERSION, list(self.rules))
        key, end = digest_of(spans, self.options, *settings), tokenizer.decode([tokenizer.end])
        records = chain.from_iterable(
            read_records(span, self.options, advance, end) for span in spans
        )
        batches = grouped(_shortened(records), _weight, _BATCH_CHARACTERS)
        receipts, allowed = [], self.options.max_bad
        for part, first in enumerate(batches):
            # A compressed file cannot be divided beforehand, so a piece may fill many shards.
            own = chain([first], islice(batches, 3 * self.piece_bytes // (2 * _BATCH_CHARACTERS)))
            receipts.append(self._shard(f"{number:05}-{part:03}", key, own, tokenizer, allowed))
            if (allowed := allowed - len(receipts[-1]["rejected"])) < 0:
                break
        return receipts

    def _shard(
        self,
        name: str,
        key: str,
        batches: Iterator[list[Record]],
        tokenizer: Tokenizer,
        allowed: int,
    ) -> Receipt:
        path = self.out / UNFINISHED / f"{name}.json"
        draft = _Draft(tokenizer, parses=self.options.special_tokens == "parse")
        if path.exists():
            if (receipt := read_json(path))["key"] == key and self._holds(receipt, draft.dtype):
                for _ in batches:
                    pass  # The next shard starts after them.
                return receipt
            remove_file(path)
        for batch in batches:
            draft.add(batch)
            if len(draft.rejected) > allowed:
                return {"rejected": draft.rejected}
        receipt = {"key": key, **draft.write(self.out, name)}
        write_json(path, receipt)
        return receipt

    def _holds(self, receipt: Receipt, dtype: np.dtype) -> bool:
        sizes = file_sizes(receipt["shard"], dtype) if receipt["shard"] else {}
        paths = {self.out / name: size for name, size in sizes.items()}
        return all(path.exists() and path.stat().st_size == size for path, size in paths.items())


@lru_cache(maxsize=1)
def _load(out: UPath, fingerprint: str) -> Tokenizer:
    if not (out / UNFINISHED).exists():
        raise UserError(f"{out}: a worker cannot see this folder. Use one that all machines share.")
    tokenizer = load_tokenizer(out / "tokenizer")
    if tokenizer.fingerprint != fingerprint:
        raise UserError(f"{out}: another job is using this folder, with another tokenizer.")
    return tokenizer


def _weight(record: Record) -> int:
    """Characters, and an allowance for the memory that even an empty record takes."""
    return 32 + len(record.text if isinstance(record, Document) else record.record)


def _shortened(records: Iterable[Record]) -> Iterator[Record]:
    """Long documents in fragments, since an encoder needs many times a text's size in memory."""
    for record in records:
        if isinstance(record, Bad) or len(record.text) <= _BATCH_CHARACTERS:
            yield record
            continue
        texts = list(fragments(record.text, _BATCH_CHARACTERS))
        for number, text in enumerate(texts, 1):
            first, last = record.first and number == 1, record.last and number == len(texts)
            yield record._replace(text=text, first=first, last=last)


class _Draft:
    """A shard in memory."""

    def __init__(self, tokenizer: Tokenizer, *, parses: bool):
        self.tokenizer, self.parses = tokenizer, parses
        self.dtype = dtype_for(tokenizer.vocab_size)
        self.ids = array(self.dtype.char)
        self.places = array("q")
        self.rejected: list[list[Any]] = []
        self.documents = self.empty = self.ends = self.spelt_ends = self.lost = 0
        self.spelling = tokenizer.decode([tokenizer.end])
        self.continues = self.runs_on = False

    def add(self, records: list[Record]) -> None:
        self.rejected += [list(record) for record in records if isinstance(record, Bad)]
        documents = [record for record in records if isinstance(record, Document)]
        self.spelt_ends += sum(document.text.count(self.spelling) for document in documents)
        self.lost += sum(self.tokenizer.count_lost(document.text) for document in documents)
        encoded = zip(documents, self._encode(documents), strict=True)
        for document, ids in self._divided(encoded) if self.parses else encoded:
            if document.first and document.last and not len(ids):
                self.empty += 1
                continue
            if document.first or not self.places:
                self.places.extend((len(self.ids), document.file, document.line))
                self.continues |= not document.first
            if document.first:
                self.documents += 1
                if self.tokenizer.begin is not None:
                    self.ids.append(self.tokenizer.begin)
            if isinstance(ids, list):
                self.ids.fromlist(ids)
            else:
                self.ids.frombytes(np.asarray(ids, self.dtype).tobytes())
            self.runs_on = not document.last
            if document.last:
                self.ends += 1
                self.ids.append(self.tokenizer.end)

    def _encode(self, documents: list[Document]) -> Iterator[Sequence[int] | np.ndarray]:
        # Some tokenizers put a space before a text. A later fragment must not get one, so it is
        # encoded behind a digit, whose ids are then dropped.
        texts = [document.text if document.first else f"0{document.text}" for document in documents]
        encode = self.tokenizer.parse_batch if self.parses else self.tokenizer.encode_batch
        for document, ids in zip(documents, encode(texts), strict=True):
            if not document.first:
                digit = self.tokenizer.encode("0")
                apart = list(ids[: len(digit)]) == digit
                ids = ids[len(digit) :] if apart else encode([document.text])[0]
            yield ids

    def _divided(self, encoded: Iterable[tuple[Document, Any]]) -> Iterator[tuple[Document, Any]]:
        """A parsed end token ends a document. The frame that a text spells is not doubled."""
        begin, end = self.tokenizer.begin, self.tokenizer.end
        for document, ids in encoded:
            edges = [-1, *(at for at, token in enumerate(ids) if token == end), len(ids)]
            for low, high in pairwise(edges):
                first, last = document.first or low >= 0, document.last or high < len(ids)
                part = ids[low + 1 : high]
                part = part[1:] if first and part[:1] == [begin] else part
                if part or len(edges) == 2 or not (first and last):
                    yield document._replace(first=first, last=last), part
            self.spelt_ends -= len(edges) > 2 and edges[-2] == len(ids) - 1

    def write(self, out: UPath, name: str) -> Receipt:
        ids, shard = np.frombuffer(self.ids, self.dtype), None
        begins = self.documents if self.tokenizer.begin == self.tokenizer.end else 0
        if np.count_nonzero(ids == self.tokenizer.end) != self.ends + begins:
            raise UserError(
                f"The end token {self.spelling!r} also stands for "
                "text in the documents. Set --end-token (tokenizer.end_token) to a special one."
            )
        if len(ids):
            places = np.frombuffer(self.places, np.int64).reshape(-1, 3)
            shard = {**write_shard(out, name, ids, places), "continues": self.continues}
            shard |= write_stretches(out, name, ids, places[:, 0], self.continues, self.runs_on)
        counts = {"documents": self.documents, "empty": self.empty, "spelt_ends": self.spelt_ends}
        return {"shard": shard, **counts, "lost_bytes": self.lost, "rejected": self.rejected}
