"""A larger vocabulary for a trained model: more merges for its BPE, and rows for the new tokens.

The new merges come after all the old ones. So a text is first encoded as it was, and then some of
its neighbouring tokens are joined: every old id keeps its meaning, and no text gets longer.
"""

import heapq
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np
import orjson

from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.tokenizer.huggingface import PLAIN_CLASS, SETTINGS, VOCABULARIES, TransformersFiles
from jaxpt.tokenizer.json import BYTE_PIECE, JsonVocabulary, Spec, framing
from jaxpt.tokenizer.sentencepiece import SPACE, Kind, ModelProto, SentencePieceVocabulary
from jaxpt.tokenizer.tokenizer import Tokenizer, Vocabulary

Word = tuple[str, ...]
"""Pieces that merges may join. A character that is stored as bytes counts as one."""
Merge = tuple[str, ...]
"""The two pieces of a new token, or the one character that has had no token."""
Extension = dict[str, Any]
"""As JSON: the `merges`, and how many `tokens` their text takes without and with them."""


def require_extensible(tokenizer: Tokenizer) -> None:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, SentencePieceVocabulary):
        if found := vocabulary.peculiarities():
            raise UserError(f"{tokenizer.name} cannot be extended, since it has {found[0]}.")
        return
    model = vocabulary.spec["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    has_bytes = vocabulary.byte_level or model.get("byte_fallback")
    if "merges" not in model or has_affixes or not has_bytes:
        raise UserError(
            f"{tokenizer.name} cannot be extended, since it is neither a byte-level BPE nor one "
            "with byte fallback. Remove the key."
        )


def learn_extension(tokenizer: Tokenizer, texts: list[str], count: int) -> Extension:
    """The `count` merges that shorten the texts most, one after another."""
    vocabulary = tokenizer.as_json
    words_in = _byte_level_words if vocabulary.byte_level else _lettered_words
    learner = _Learner(Counter(words_in(vocabulary, texts)), set(vocabulary.pieces))
    if len(merges := list(islice(learner.merges(), count))) < count:
        raise UserError(
            f"the text fills only {len(merges):,} of the {count:,} new tokens. Ask for no more "
            "than that, or add text. A new token cannot span a place where the tokenizer splits "
            "text, and some split at each vowel sign."
        )
    both = (vocabulary, _with_merges(tokenizer, merges).as_json)
    return {"merges": merges, "tokens": [sum(map(len, _encoded(each, texts))) for each in both]}


def extended(tokenizer: Tokenizer, extension: Extension) -> Tokenizer:
    """The new tokens get the next ids."""
    before, after = extension["tokens"]
    log.info(
        "With %s new tokens, a sample of the sources takes %s tokens in place of %s: %.0f%% fewer.",
        f"{len(extension['merges']):,}",
        f"{after:,}",
        f"{before:,}",
        100 - 100 * after / before,
    )
    return _with_merges(tokenizer, extension["merges"])


def _encoded(vocabulary: JsonVocabulary, texts: list[str]) -> Iterator[np.ndarray]:
    for start in range(0, len(texts), 256):
        for ids in vocabulary.encode_batch(texts[start : start + 256]):
            yield np.asarray(ids, np.int64)


def _byte_level_words(vocabulary: JsonVocabulary, texts: list[str]) -> Iterator[Word]:
    """As its pre-tokenizer splits them, which the library shows only through a model.

    So the texts also go through one that has a token for each byte, and another for that byte
    within a word.
    """
    pieces, added = vocabulary.pieces, vocabulary.added
    alphabet = [p for token, p in enumerate(pieces) if len(p) == 1 and token not in added]
    vocab = {p: token for token, p in enumerate([*alphabet, *(f"##{p}" for p in alphabet)])}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "continuing_subword_prefix": "##"}
    changes: Spec = {"model": model, "added_tokens": [], "post_processor": None}
    bytewise = JsonVocabulary(vocabulary.spec | changes)
    in_text = "|".join(re.escape(pieces[token]) for token in added.keys() - vocabulary.special_ids)
    texts = [part for text in texts for part in re.split(in_text or "(?!)", text)]
    lengths = np.array(vocabulary.byte_lengths())
    for ids, bytes_ in zip(_encoded(vocabulary, texts), _encoded(bytewise, texts), strict=True):
        offsets = lengths[ids].cumsum() - lengths[ids]
        starts = np.flatnonzero(np.isin(offsets, np.flatnonzero(bytes_ < len(alphabet))))
        spelt = [pieces[token] for token in ids.tolist()]
        for start, end in pairwise([*starts.tolist(), len(ids)]):
            if end - start > 1:
                yield tuple(spelt[start:end])


def _lettered_words(vocabulary: JsonVocabulary, texts: list[str]) -> Iterator[Word]:
    """As sentencepiece learns them: letters, perhaps after a space. Anything else stands alone."""
    pieces = vocabulary.pieces
    added = {pieces[token] for token in vocabulary.added}
    bytes_ = {t: int(p[3:5], 16) for t, p in enumerate(pieces) if BYTE_PIECE.fullmatch(p)}

    @cache
    def are_letters(piece: str) -> bool:
        return piece not in added and all(unicodedata.category(each)[0] in "LM" for each in piece)

    for ids in _encoded(vocabulary, texts):
        spelt: list[str] = []
        for are_bytes, run in groupby(ids.tolist(), bytes_.__contains__):
            if are_bytes:
                spelt += bytes(bytes_[token] for token in run).decode()
            else:
                spelt += (pieces[token] for token in run)
        word: list[str] = []
        for piece in spelt:
            if word and not are_letters(piece):
                yield tuple(word)
                word = []
            if are_letters(piece[1:] if piece[0] in (" ", SPACE) else piece):
                word.append(piece)
            else:
                yield (piece,)
        yield tuple(word)


class _Learner:
    """BPE's training, going on from words that the old merges have encoded.

    The words lie in one linked list, with an empty piece between them. So a merge costs as much as
    it has occurrences, even in a script whose words run on.
    """

    def __init__(self, words: Counter[Word], vocabulary: set[str]):
        self._vocabulary = vocabulary - {""}
        self._pieces = ["", *(piece for word in words for piece in (*word, ""))]
        self._counts = [0, *(count for word, count in words.items() for _ in (*word, ""))]
        size = len(self._pieces)
        self._before, self._after = array("q", range(-1, size)), array("q", range(1, size + 1))
        self._merge_at: list[Merge] = [()] * size
        self._positions = defaultdict[Merge, list[int]](list)  # Some may be out of date.
        self._savings = Counter[Merge]()
        self._uses = Counter[str]()  # Of each new token.
        for position in range(size):
            self._recount(position)

    def merges(self) -> Iterator[Merge]:
        queue = [(-saving, merge) for merge, saving in self._savings.items()]
        heapq.heapify(queue)
        while queue and queue[0][0] <= -2:
            saving, merge = heapq.heappop(queue)
            if -saving == self._savings[merge] and (changed := self._apply(merge)):
                yield merge
                for each in changed:
                    heapq.heappush(queue, (-self._savings[each], each))

    def _apply(self, merge: Merge) -> set[Merge]:
        """Returns the merges whose savings that changes, or none if it is not to be made.

        One that would use up an earlier new token is not: training would never reach that row.
        """
        piece, positions = "".join(merge), self._occurrences(merge)
        uses = sum(self._counts[position] for position in positions)
        used = {part: uses * merge.count(part) for part in merge if part in self._uses}
        is_taken = piece in self._vocabulary or piece in (" ", SPACE)
        if is_taken or any(used[part] >= self._uses[part] for part in used):
            return set()
        self._vocabulary.add(piece)
        self._uses.subtract(used)
        self._uses[piece] = uses
        changed = set()
        for position in positions:
            if len(merge) == 2:
                gone = self._after[position]
                self._pieces[position], self._pieces[gone] = piece, ""
                self._after[position] = self._after[gone]
                self._before[self._after[gone]] = position
                changed |= self._recount(gone)
            changed |= self._recount(self._before[position]) | self._recount(position)
        return changed

    def _occurrences(self, merge: Merge) -> list[int]:
        """From the left, without those that overlap, as the middle pair of `aaaa` does."""
        positions: list[int] = []
        for position in sorted(set(self._positions[merge])):
            overlaps = len(merge) == 2 and positions[-1:] == [self._before[position]]
            if self._merge_at[position] == merge and not overlaps:
                positions.append(position)
        return positions

    def _recount(self, position: int) -> set[Merge]:
        """Count the merge that starts here now, in place of the one that did. Returns both."""
        old, piece = self._merge_at[position], self._pieces[position]
        new: Merge = (piece,) if piece else ()
        if piece in self._vocabulary:
            following = self._pieces[self._after[position]]
            new = (piece, following) if following in self._vocabulary else ()
        self._merge_at[position] = new
        if old:
            self._savings[old] -= _tokens_saved(old) * self._counts[position]
        if new:
            self._savings[new] += _tokens_saved(new) * self._counts[position]
            self._positions[new].append(position)
        return {old, new}


def _tokens_saved(merge: Merge) -> int:
    return 1 if len(merge) == 2 else len(merge[0].encode()) - 1


def _with_merges(tokenizer: Tokenizer, merges: Sequence[Sequence[str]]) -> Tokenizer:
    old, pieces = tokenizer.vocabulary, ["".join(merge) for merge in merges]
    vocabulary: Vocabulary
    if isinstance(old, SentencePieceVocabulary):
        model = ModelProto.FromString(old.content)
        lowest = np.float32(min(old.scores))
        step = max(1.0, 2 * float(np.spacing(-lowest)))  # A score is a float32, and may be -1e9.
        for rank, piece in enumerate(pieces, start=1):
            score = float(lowest) - rank * step
            model.pieces.add(piece=piece.replace(" ", SPACE), score=score, type=Kind.NORMAL)
        vocabulary = SentencePieceVocabulary(model.SerializeToString())
    else:
        # The added tokens go in too. The library would give them other ids, after the new ones.
        vocab = {piece: token for token, piece in enumerate([*old.pieces, *pieces]) if piece}
        pairs = [*old.merges, *(list(merge) for merge in merges if len(merge) == 2)]
        model = old.spec["model"] | {"vocab": vocab, "merges": pairs}
        vocabulary = JsonVocabulary(old.spec | {"model": model})
    return replace(tokenizer, vocabulary=vocabulary, source=_files_of(tokenizer, vocabulary))


def _files_of(tokenizer: Tokenizer, vocabulary: Vocabulary) -> TransformersFiles:
    """A model's files with this vocabulary in place of its own, for a class that runs it as is."""
    if not (source := tokenizer.source).config:
        return source.without(*VOCABULARIES)
    frame = source.parsed(JsonVocabulary.file_name).get("post_processor")
    frame = frame or framing(vocabulary.pieces, tokenizer.begin, None)
    spec = orjson.dumps(vocabulary.spec | {"post_processor": frame})
    forms = {vocabulary.file_name: vocabulary.content, JsonVocabulary.file_name: spec}
    source = TransformersFiles(source.without(*VOCABULARIES).contents | forms)
    settings = tokenizer.template_tokens | {"model_input_names": ["input_ids", "attention_mask"]}
    absent = {key: value for key, value in settings.items() if key not in source.settings}
    return source.edited(SETTINGS, tokenizer_class=PLAIN_CLASS, **absent)


def resized(table: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """With a row for each token. A new one starts as the mean of its pieces' rows.

    A special token has no pieces, and starts as the mean of all, which barely moves the loss.
    """
    known, size = len(table), tokenizer.vocab_size
    if size <= known:
        return table[:size]
    rows = table.mean(0, keepdims=True).repeat(size - known, 0)
    for token, pieces in _old_pieces(tokenizer, known).items():
        rows[token - known] = table[pieces].mean(0)
    return np.concatenate([table, rows])


def _old_pieces(tokenizer: Tokenizer, known: int) -> dict[int, list[int]]:
    """For each learned token from the id `known` on, the ids that its text had before."""
    added = {*tokenizer.special_ids, *tokenizer.vocabulary.added}
    if not (learned := [t for t in range(known, tokenizer.vocab_size) if t not in added]):
        return {}
    vocabulary = tokenizer.as_json
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
    made_of = {first + second: (first, second) for first, second in vocabulary.merges}

    def old_ids(piece: str) -> list[int]:
        if ids[piece] < known:
            return [ids[piece]]
        if piece in made_of:
            return [token for part in made_of[piece] for token in old_ids(part)]
        return [ids[f"<0x{byte:02X}>"] for byte in piece.encode()]

    return {token: old_ids(vocabulary.pieces[token]) for token in learned}
