"""New special tokens for an existing tokenizer."""

from collections.abc import Sequence
from dataclasses import replace

from jaxpt.errors import UserError
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, Spec, special_token
from jaxpt.tokenizer.sentencepiece_vocabulary import Kind, ModelProto, SentencePieceVocabulary
from jaxpt.tokenizer.tokenizer import Tokenizer, Vocabulary
from jaxpt.tokenizer.transformers_files import SETTINGS, TransformersFiles


def with_tokens(tokenizer: Tokenizer, pieces: Sequence[str]) -> Tokenizer:
    """They get the next ids, so no text's ids change. One that was added before stays as it is."""
    old = tokenizer.vocabulary
    ids = {piece: token for token, piece in enumerate(old.pieces)} if pieces else {}
    for piece in pieces:
        if piece in ids and ids[piece] not in {*old.special_ids, *old.added}:
            raise UserError(
                f"{piece!r} is token {ids[piece]} of {tokenizer.name} already, and stands for "
                f"text. Spell the new one differently, as in <|{piece}|>."
            )
    new = [piece for piece in dict.fromkeys(pieces) if piece not in ids]
    if not (entries := [special_token(len(old.pieces) + n, each) for n, each in enumerate(new)]):
        return tokenizer
    source = _told(tokenizer.source, old, entries)
    return replace(tokenizer, vocabulary=_grown(old, entries), source=source)


def extends(tokenizer: Tokenizer, base: Tokenizer) -> bool:
    """Whether it is `base` with some tokens added, and so can read tokens that `base` made."""
    added = tokenizer.vocabulary.pieces[base.vocab_size :]
    if not added or not set(added).isdisjoint(base.vocabulary.pieces):
        return False
    if not tokenizer.special_ids >= set(range(base.vocab_size, tokenizer.vocab_size)):
        return False
    return with_tokens(base, added).fingerprint == tokenizer.fingerprint


def _grown(vocabulary: Vocabulary, entries: list[Spec]) -> Vocabulary:
    if isinstance(vocabulary, JsonVocabulary):
        added = [*vocabulary.spec.get("added_tokens", []), *entries]
        return JsonVocabulary(vocabulary.spec | {"added_tokens": added})
    model = ModelProto.FromString(vocabulary.content)
    for entry in entries:
        model.pieces.add(piece=entry["content"], score=0, type=Kind.CONTROL)
    return SentencePieceVocabulary(model.SerializeToString())


def _told(source: TransformersFiles, old: Vocabulary, entries: list[Spec]) -> TransformersFiles:
    """The files that an export gives back to transformers must have the tokens too."""
    if not source.contents:
        return source
    if JsonVocabulary.file_name in source.contents:
        added = source.parsed(JsonVocabulary.file_name).get("added_tokens", [])
        source = source.edited(JsonVocabulary.file_name, added_tokens=[*added, *entries])
    listed = source.parsed(SETTINGS).get("added_tokens_decoder")
    every = entries if listed else [*old.spec.get("added_tokens", []), *entries]
    flags = {str(each["id"]): {k: v for k, v in each.items() if k != "id"} for each in every}
    return source.edited(SETTINGS, added_tokens_decoder=(listed or {}) | flags)
