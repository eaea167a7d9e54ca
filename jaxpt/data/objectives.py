"""What is predicted. An objective turns a row of tokens into one row of a Batch."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from upath import UPath

from jaxpt.config import plugins
from jaxpt.corpus.store import Folder, Shard, TokenStore
from jaxpt.data.sequences import Cut, Row, uniform

# MERGED data.batch
# What the data pipeline hands to the model.

ArrayT = TypeVar("ArrayT")


class Batch(NamedTuple, Generic[ArrayT]):
    """Rows of packed documents. Every field is [rows, seq_len]."""

    inputs: ArrayT
    targets: ArrayT
    weights: ArrayT
    """What each target counts for in the loss: 1 or 0."""
    positions: ArrayT
    segments: ArrayT
    """Counts up from 0 along a row. A token attends only within its own segment."""


# MERGED data.objectives


class TokenIds(NamedTuple):
    """All that an objective needs of a tokenizer."""

    vocab_size: int
    begin: int | None
    end: int
    mask: int | None
    special_ids: frozenset[int]


def lay_out(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, starts: np.ndarray, seq_len: int
) -> Batch[np.ndarray]:
    """A full row, with a new segment at each of `starts`. Padding is a last, unscored segment."""
    edges = np.concatenate([[0], starts[starts < len(inputs)], [len(inputs), seq_len]])
    lengths = edges[1:] - edges[:-1]
    segments = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    positions = np.arange(seq_len, dtype=np.int32) - np.repeat(edges[:-1].astype(np.int32), lengths)
    if padding := seq_len - len(inputs):
        inputs, targets, weights = (np.pad(a, (0, padding)) for a in (inputs, targets, weights))
    return Batch(inputs, targets, weights.astype(np.float32), positions, segments)


def stack(rows: Sequence[Batch[np.ndarray]]) -> Batch[np.ndarray]:
    return Batch(*map(np.stack, zip(*rows, strict=True)))


def blank(seq_len: int) -> Batch[np.ndarray]:
    """A row that counts for nothing, to fill a batch."""
    zeros = np.zeros(seq_len, np.int32)
    return lay_out(zeros, zeros, zeros, zeros[:0], seq_len)


def cut_of(seq_len: int, *, masked: bool) -> Cut:
    if masked:  # A document that the window cuts gets its frame back: at both ends, and at a jump.
        return Cut(window=seq_len - 3, stride=seq_len - 3, jump_tokens=2)
    return Cut(window=seq_len + 1, stride=seq_len)


class NextToken:
    """Predict each token from those before it, in its own document.

    Given `ids`, a document is predicted from its opening token up to its end token. Where the
    stream has just one token between two documents, that one serves as both: it is the end token
    as a target, and the opening token as an input. With no `ids`, that joint goes unscored.
    """

    def __init__(self, seq_len: int, mask_documents: bool, ids: TokenIds | None = None):
        self.seq_len, self.cut = seq_len, cut_of(seq_len, masked=False)
        self.mask_documents, self.ids = mask_documents, ids

    def __call__(self, row: Row) -> Batch[np.ndarray]:
        inputs, targets, starts = row.tokens[:-1].copy(), row.tokens[1:].copy(), row.starts
        weights, joints = np.ones(len(inputs), np.float32), row.starts - 1
        weights[joints] = 0
        if ids := self.ids:
            opening = ids.end if ids.begin is None else ids.begin
            ended = inputs[joints] == ids.end
            only_end = ended & (targets[joints] != ids.begin)
            only_opening = ~ended & (targets[joints] == opening)
            if row.jumps:
                only_opening[starts.searchsorted(row.jumps)] = False
            if row.midway:
                only_end[starts.searchsorted(row.midway)] = False
            inputs[joints[only_end]], targets[joints[only_opening]] = opening, ids.end
            weights[joints] = only_end | only_opening
            starts = starts - only_end
            starts = starts[starts > np.append(0, starts[:-1])]  # None twice, and none at 0.
        starts = starts if self.mask_documents else starts[:0]
        return lay_out(inputs, targets, weights, starts, self.seq_len)


class MaskedTokens:
    """Predict chosen tokens: 80% are masked, 10% replaced at random and 10% left as they are."""

    def __init__(self, seq_len: int, mask_documents: bool, rate: float, ids: TokenIds):
        self.seq_len, self.mask_documents, self.rate = seq_len, mask_documents, rate
        self.cut, self.ids = cut_of(seq_len, masked=True), ids
        self._is_ordinary = ~np.isin(np.arange(ids.vocab_size), list(ids.special_ids))
        self._ordinary = np.flatnonzero(self._is_ordinary)

    def __call__(self, row: Row) -> Batch[np.ndarray]:
        pieces, room = [], self.seq_len - len(row.tokens)
        for piece in np.split(row.tokens, row.starts):
            pieces.append(self._framed(piece, room))
            room -= len(pieces[-1]) - len(piece)
        targets = np.concatenate(pieces, dtype=np.int32)
        starts = np.cumsum([len(piece) for piece in pieces])[:-1]

        candidates = np.flatnonzero(self._is_ordinary[targets])
        rank, action, random_token = uniform((3, len(candidates)), row.seed)
        picks = np.argsort(rank, kind="stable")[: masked_count(len(candidates), self.rate)]
        chosen, action = candidates[picks], action[picks]
        random_ids = self._ordinary[(random_token[picks] * len(self._ordinary)).astype(int)]

        inputs, weights = targets.copy(), np.zeros(len(targets))
        inputs[chosen] = np.where(action < 0.9, random_ids, targets[chosen])
        inputs[chosen[action < 0.8]] = cast(int, self.ids.mask)
        weights[chosen] = 1
        starts = starts if self.mask_documents else starts[:0]
        return lay_out(inputs, targets, weights, starts, self.seq_len)

    def _framed(self, piece: np.ndarray, room: int) -> np.ndarray:
        """A row that jumps over held-out text may lack the room, and then keeps its text whole."""
        begin, end = self.ids.begin, self.ids.end
        before = np.array([] if piece[0] == begin else [begin], np.int32)[:room]
        after = np.array([] if piece[-1] == end else [end], np.int32)[: room - len(before)]
        return np.concatenate([before, piece, after])


class PluginObjective(NamedTuple):
    """A user's change to each causal row that is trained on."""

    name: str
    vocab_size: int

    def __call__(self, row: Batch[np.ndarray], seed: int) -> Batch[np.ndarray]:
        changed = plugins.find("objective", self.name)(row, np.random.default_rng(seed))
        if not isinstance(changed, Batch) or any(np.shape(a) != row.inputs.shape for a in changed):
            fault = "must return a row whose arrays keep their length, as `row._replace` does."
        elif not all(np.min(ids) >= 0 and np.max(ids) < self.vocab_size for ids in changed[:2]):
            fault = f"gives ids outside 0 to {self.vocab_size - 1}."
        elif changed.segments[0] or not np.isin(np.diff(changed.segments), (0, 1)).all():
            fault = "must give segments that count up from 0."
        else:
            return Batch(
                *(np.asarray(new, old.dtype) for new, old in zip(changed, row, strict=True))
            )
        raise plugins.mistake("objective", self.name, fault)


def masked_count(tokens: int, rate: float) -> int:
    return max(1, round(tokens * rate))


Objective = NextToken | MaskedTokens


# MERGED data.synthetic
# Made-up documents, for measuring speed without a corpus or a tokenizer.


_BEGIN, _END, _MASK = 2, 3, 4  # As in a BERT vocabulary.


def documents(tokens: int, vocab_size: int, mean_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Ids by Zipf's law in documents of log-normal length, and where each document starts."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(mean_length) - 0.5, 1, int(2 * tokens / mean_length) + 9)
    starts = np.append(0, np.cumsum(lengths.astype(np.int64) + 2))
    starts = starts[starts < tokens - 2]
    ids = _MASK + ((vocab_size - _MASK) ** rng.random(tokens)).astype(np.uint32)
    ids[starts - 1], ids[starts] = _END, _BEGIN
    return ids, starts


def synthetic_source(
    folder: UPath, tokens: int, vocab_size: int, mean_length: float
) -> tuple[TokenStore, TokenIds]:
    """Written to `folder`, so that it is read as any source is."""
    ids, _ = documents(tokens, vocab_size, mean_length)
    (folder / "ids").write_bytes(ids.tobytes())
    shard = Shard(Folder(folder), "ids", tokens, ids.dtype, _END)
    special = TokenIds(vocab_size, _BEGIN, _END, _MASK, frozenset(range(_MASK + 1)))
    return TokenStore([shard], vocab_size, "synthetic", framed=True), special
