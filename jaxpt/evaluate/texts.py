"""Scoring every token of a text once."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from jaxpt.corpus.sources import report_unknown
from jaxpt.errors import UserError
from jaxpt.evaluate.pieces import Piece, scored
from jaxpt.evaluate.scoring import Score, TextBytes
from jaxpt.infer.model import Model

MASKED_PASSES = 7  # A masked model sees each text this often, with every seventh token masked.
_TOKENS_AT_ONCE = 4096


def check_window(model: Model, seq_len: int) -> None:
    longest = model.network.longest_text
    if not 4 <= seq_len <= longest:
        raise UserError(f"--seq-len {seq_len}: this model takes from 4 to {longest} tokens.")
    model.warn_if_past_context(seq_len)


def score_files(
    model: Model, texts: Iterable[tuple[str, str]], seq_len: int | None = None, parses: bool = False
) -> dict[str, Score]:
    """Each text follows its file's name. A long one is cut into windows that share no context.

    If it `parses`, text that spells a special token is that token.
    """
    seq_len = min(model.network.context, 2048) if seq_len is None else seq_len
    tokenizer, causal, unknown, lost = model.tokenizer, model.network.config.causal, 0, 0
    encode = tokenizer.parse_batch if parses else tokenizer.encode_batch
    owners: deque[str] = deque()

    def pieces() -> Iterator[Piece]:
        nonlocal unknown, lost
        for file, text in texts:
            lost += tokenizer.count_lost(text)
            ids = np.asarray(encode([text])[0], np.int32)
            unknown += int(np.count_nonzero(ids == tokenizer.vocabulary.unknown))
            for piece in (_next_token_pieces if causal else _masked_pieces)(ids, model, seq_len):
                owners.append(file)
                yield piece

    bytes_of, shape = TextBytes(model), (max(1, _TOKENS_AT_ONCE // seq_len), seq_len)
    scores: dict[str, Score] = defaultdict(Score)
    for (inputs, places, targets), log_probabilities, _ in scored(model, pieces(), shape):
        losses = -log_probabilities.astype(np.float64)
        of_text = float(losses[bytes_of.lengths_V[targets] > 0].sum())
        text_bytes = bytes_of(targets, inputs[places if causal else places - 1])
        scores[owners.popleft()] += Score(float(losses.sum()), len(targets), of_text, text_bytes)
    if not scores:
        raise UserError("There is no text to score.")
    tokenizer.report_lost(lost)
    report_unknown("the text", unknown / sum(each.tokens for each in scores.values()), tokenizer)
    return dict(scores)


def _next_token_pieces(ids: np.ndarray, model: Model, seq_len: int) -> Iterator[Piece]:
    """Each window has the begin token, if there is one.

    With no opening token, nothing predicts the first, as in training.
    """
    ids = ids if model.opening is None else np.insert(ids, 0, model.opening)
    at, begin = 0, model.tokenizer.begin
    while at < len(ids) - 1:
        head = np.array([begin] if at and begin is not None else [], np.int32)
        window = ids[at : at + seq_len + 1 - len(head)]
        places = len(head) + np.arange(len(window) - 1)
        yield Piece(np.concatenate([head, window[:-1]]), places, window[1:])
        at += len(places)


def _masked_pieces(ids: np.ndarray, model: Model, seq_len: int) -> Iterator[Piece]:
    tokenizer = model.tokenizer
    for at in range(0, len(ids), seq_len - 2):
        text = np.array([tokenizer.begin, *ids[at : at + seq_len - 2], tokenizer.end], np.int32)
        for first in range(1, min(MASKED_PASSES + 1, len(text) - 1)):
            inputs, places = text.copy(), np.arange(first, len(text) - 1, MASKED_PASSES)
            inputs[places] = cast(int, tokenizer.mask)
            yield Piece(inputs, places, text[places])
