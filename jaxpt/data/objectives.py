"""What is predicted. An objective turns a sequence of tokens into one sequence of a Batch."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from upath import UPath

from jaxpt.config import plugins
from jaxpt.corpus.store import Folder, Shard, TokenStore
from jaxpt.data.sequences import Cut, TokenSequence, uniform

ArrayT = TypeVar("ArrayT")

_BEGIN, _END, _MASK = 2, 3, 4  # Of made-up documents, as in a BERT vocabulary.


class Batch(NamedTuple, Generic[ArrayT]):
    """What the model is given: packed documents. Every field is [batch_size, seq_len]."""

    inputs: ArrayT
    targets: ArrayT
    weights: ArrayT
    """What each target counts for in the loss: 1 or 0."""
    positions: ArrayT
    segments: ArrayT
    """Counts up from 0 along a sequence. A token attends only within its own segment."""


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
    """A full sequence, with a segment from each of `starts`. Padding is a last, unscored one."""
    edges = np.concatenate([[0], starts[starts < len(inputs)], [len(inputs), seq_len]])
    lengths = edges[1:] - edges[:-1]
    segments = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    positions = np.arange(seq_len, dtype=np.int32) - np.repeat(edges[:-1].astype(np.int32), lengths)
    if padding := seq_len - len(inputs):
        inputs, targets, weights = (np.pad(a, (0, padding)) for a in (inputs, targets, weights))
    return Batch(inputs, targets, weights.astype(np.float32), positions, segments)


def stack(sequences: Sequence[Batch[np.ndarray]]) -> Batch[np.ndarray]:
    return Batch(*map(np.stack, zip(*sequences, strict=True)))


def blank(seq_len: int) -> Batch[np.ndarray]:
    """A sequence that counts for nothing, to fill a batch."""
    zeros = np.zeros(seq_len, np.int32)
    return lay_out(zeros, zeros, zeros, zeros[:0], seq_len)


def cut_of(seq_len: int, *, masked: bool) -> Cut:
    if masked:  # A document that the window cuts gets its frame back: at both ends, and at a jump.
        return Cut(window=seq_len - 3, stride=seq_len - 3, jump_tokens=2)
    return Cut(window=seq_len + 1, stride=seq_len)


class NextToken:
    """Predict each token from those before it, in its own document. Of a conversation, only the
    assistant's tokens count."""

    def __init__(self, seq_len: int, mask_documents: bool, ids: TokenIds | None = None):
        """Without `ids`, a token that two documents share is not made to serve both."""
        self.seq_len, self.cut = seq_len, cut_of(seq_len, masked=False)
        self.mask_documents, self.ids = mask_documents, ids

    def __call__(self, sequence: TokenSequence) -> Batch[np.ndarray]:
        inputs, targets = sequence.tokens[:-1].copy(), sequence.tokens[1:].copy()
        starts = sequence.starts
        weights = np.ones(len(inputs), np.float32)
        weights[starts - 1] = 0  # A document's last token does not predict the next one's first.
        if sequence.answers is not None:
            weights *= sequence.answers[1:]
        elif self.ids:
            starts = _share_separators(sequence, self.ids, inputs, targets, weights)
        starts = starts if self.mask_documents else starts[:0]
        return lay_out(inputs, targets, weights, starts, self.seq_len)


def _share_separators(
    sequence: TokenSequence,
    ids: TokenIds,
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Repair, in place, each joint that has just one token between two documents, as other tools
    and tokenizers with no begin token leave it. That one serves as both: the end token as a target,
    and the opening token as an input. Returns where the documents then start."""
    opening, joints = ids.end if ids.begin is None else ids.begin, sequence.starts - 1
    is_ended = inputs[joints] == ids.end
    lacks_opening = is_ended & (targets[joints] != ids.begin)
    lacks_end = ~is_ended & (targets[joints] == opening)
    if sequence.jumps:  # A document that a jump cuts neither ends nor opens there.
        lacks_end[sequence.starts.searchsorted(sequence.jumps)] = False
        lacks_opening[sequence.starts.searchsorted(sequence.midway)] = False
    inputs[joints[lacks_opening]] = opening
    targets[joints[lacks_end]] = ids.end
    weights[joints] = lacks_opening | lacks_end
    starts = sequence.starts - lacks_opening
    return starts[starts > np.append(0, starts[:-1])]  # None twice, and none at 0.


class MaskedTokens:
    """Predict chosen tokens: 80% are masked, 10% replaced at random and 10% left as they are."""

    def __init__(self, seq_len: int, mask_documents: bool, rate: float, ids: TokenIds):
        self.seq_len, self.mask_documents, self.rate = seq_len, mask_documents, rate
        self.cut, self.ids = cut_of(seq_len, masked=True), ids
        self._is_ordinary = ~np.isin(np.arange(ids.vocab_size), list(ids.special_ids))
        self._ordinary = np.flatnonzero(self._is_ordinary)

    def __call__(self, sequence: TokenSequence) -> Batch[np.ndarray]:
        pieces, room = [], self.seq_len - len(sequence.tokens)
        for piece in np.split(sequence.tokens, sequence.starts):
            pieces.append(self._framed(piece, room))
            room -= len(pieces[-1]) - len(piece)
        targets = np.concatenate(pieces, dtype=np.int32)
        starts = np.cumsum([len(piece) for piece in pieces])[:-1]

        candidates = np.flatnonzero(self._is_ordinary[targets])
        rank, action, random_token = uniform((3, len(candidates)), sequence.seed)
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
        """A sequence that jumps over held-out text may lack the room, and then keeps its text."""
        begin, end = self.ids.begin, self.ids.end
        before = np.array([] if piece[0] == begin else [begin], np.int32)[:room]
        after = np.array([] if piece[-1] == end else [end], np.int32)[: room - len(before)]
        return np.concatenate([before, piece, after])


class PluginObjective(NamedTuple):
    """A user's change to each causal sequence that is trained on."""

    name: str
    vocab_size: int

    def __call__(self, sequence: Batch[np.ndarray], seed: int) -> Batch[np.ndarray]:
        changed = plugins.find("objective", self.name)(sequence, np.random.default_rng(seed))
        if not isinstance(changed, Batch) or set(map(np.shape, changed)) != {sequence.inputs.shape}:
            fault = "must return a sequence whose arrays keep their length, as `_replace` does."
        elif not all(np.min(ids) >= 0 and np.max(ids) < self.vocab_size for ids in changed[:2]):
            fault = f"gives ids outside 0 to {self.vocab_size - 1}."
        elif changed.segments[0] or not np.isin(np.diff(changed.segments), (0, 1)).all():
            fault = "must give segments that count up from 0."
        else:
            pairs = zip(changed, sequence, strict=True)
            return Batch(*(np.asarray(new, old.dtype) for new, old in pairs))
        raise plugins.mistake("objective", self.name, fault)


def masked_count(tokens: int, rate: float) -> int:
    return max(1, round(tokens * rate))


Objective = NextToken | MaskedTokens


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
    """Made-up documents, for measuring speed. They are written, to be read as any source is."""
    ids, _ = documents(tokens, vocab_size, mean_length)
    (folder / "ids").write_bytes(ids.tobytes())
    shard = Shard(Folder(folder), "ids", tokens, ids.dtype, _END)
    special = TokenIds(vocab_size, _BEGIN, _END, _MASK, frozenset(range(_MASK + 1)))
    return TokenStore([shard], vocab_size, "synthetic", framed=True), special
