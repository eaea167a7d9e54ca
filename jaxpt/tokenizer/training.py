"""Training a sentencepiece model that gives back any text exactly."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import sentencepiece

from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.library_errors import least_vocabulary
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary
from jaxpt.tokenizer.tokenizer import Tokenizer

MIN_SIZE = 256 + 5  # The bytes, then <unk>, <s>, </s>, <pad> and <mask>.
MAX_SIZE = 1_000_000
CHARACTER_COVERAGE = 0.9999  # The rarer characters get no token, and are stored as bytes.

# The trainer skips a long input, and aborts on a word of over 65,535 characters.
_PASSAGE = re.compile(r".{1,8192}(?= |\Z)|.{1,8192}", re.DOTALL)

_OPTIONS: dict[str, Any] = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
    "character_coverage": CHARACTER_COVERAGE,
    "max_sentence_length": 1 << 20,
    "hard_vocab_limit": False,
    "pad_id": 3,
    "control_symbols": ["<mask>"],
    "minloglevel": 2,
}


def train_tokenizer(documents: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn at most `vocab_size` tokens. The same documents give the same tokenizer."""
    if not MIN_SIZE < vocab_size <= MAX_SIZE:
        raise UserError(
            f"A vocabulary of {vocab_size:,} cannot be trained: the 256 bytes and 5 special tokens "
            f"take {MIN_SIZE}. Choose a size above that, up to {MAX_SIZE:,}."
        )
    # Read first: the trainer would turn a reader's error, or Ctrl-C, into one of its own.
    passages = list(_passages(documents))
    if not any(passage.strip() for passage in passages):
        raise UserError("There is no text to train a tokenizer on.")
    try:
        vocabulary = _train(passages, vocab_size)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"A vocabulary of {vocab_size:,} cannot be trained: {error}.") from None
    if (size := len(vocabulary.pieces)) < vocab_size:
        log.warning("The text fills only %d of the %d tokens asked for.", size, vocab_size)
    begin, end, mask = map(vocabulary.pieces.index, ("<s>", "</s>", "<mask>"))
    return Tokenizer(f"trained, {size} tokens", vocabulary, begin, end, mask)


def _train(passages: list[str], vocab_size: int) -> SentencePieceVocabulary:
    def learn(texts: Iterator[str]) -> SentencePieceVocabulary:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=model, vocab_size=vocab_size, **_OPTIONS
        )
        return SentencePieceVocabulary(model.getvalue())

    try:
        return learn(iter(passages))
    except (RuntimeError, ValueError) as error:
        if not least_vocabulary(error):
            raise
    # The characters alone would overfill it, so the commonest get half and merges get the rest.
    # The trainer takes no character_coverage under 0.98, so it is not shown the others.
    room = max(1, (vocab_size - MIN_SIZE) // 2)
    common = [character for character, _ in Counter(chain(*passages)).most_common(room)]
    stretch = re.compile(f"[{re.escape(''.join(common))}]+")
    return learn(chain.from_iterable(map(stretch.findall, passages)))


def _passages(documents: Iterable[str]) -> Iterator[str]:
    for document in documents:
        # The trainer keeps U+2585 for itself, and would skip a passage that holds one.
        yield from _PASSAGE.findall(document.replace("▅", " "))
