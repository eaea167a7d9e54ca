"""What a Hugging Face folder's settings change in its vocabulary: tokens, casing and spaces."""

from collections.abc import Iterator

from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, Spec, special_token
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary
from jaxpt.tokenizer.tokenizer import Vocabulary
from jaxpt.tokenizer.transformers_files import ADDED_TOKENS, SETTINGS, TransformersFiles

# These run a tokenizer.json as it is. Every other class rebuilds it from the settings.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def amended(vocabulary: Vocabulary, source: TransformersFiles) -> Vocabulary:
    """The vocabulary as transformers completes it: the same object, if nothing changes."""
    added = list(_missing_tokens(vocabulary, source))
    settings = {} if source.settings.get("tokenizer_class") in _PLAIN_CLASSES else source.settings
    if isinstance(vocabulary, SentencePieceVocabulary):
        if not added and not (vocabulary.adds_space and settings.get("add_prefix_space") is False):
            return vocabulary
        if found := vocabulary.peculiarities():
            raise ValueError(
                f"{SETTINGS} or {ADDED_TOKENS} changes it, and it has {found[0]}. "
                "Save the tokenizer from transformers, to get a complete tokenizer.json"
            )
    spec = vocabulary.spec
    changes = _casing(spec, settings) | _prefix_space(spec, settings)
    if added:
        changes["added_tokens"] = [*spec.get("added_tokens", []), *added]
    return JsonVocabulary(spec | changes) if changes else vocabulary


def _missing_tokens(vocabulary: Vocabulary, source: TransformersFiles) -> Iterator[Spec]:
    """The added tokens that the vocabulary's own file lacks, and that the model has a row for."""
    special = [*source.special_tokens().values(), *source.extra_special_tokens()]
    if listed := source.settings.get("added_tokens_decoder"):
        file, entries = SETTINGS, [flags | {"id": int(token)} for token, flags in listed.items()]
    else:
        file, entries = ADDED_TOKENS, []
        for piece, token in source.parsed(ADDED_TOKENS).items():
            if not isinstance(token, int | float):
                raise ValueError(f"{file} gives {piece!r} the id {token!r:.40}, not a number")
            flags = {"special": piece in special, "normalized": piece not in special}
            entries.append({"id": token, "content": piece, **flags})
    entries.sort(key=lambda entry: entry["id"])
    if rows := source.config.get("vocab_size"):
        entries += [{"content": piece, "special": True} for piece in special]
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
    known = {*vocabulary.special_ids, *vocabulary.added}
    size = len(vocabulary.pieces)
    for entry in entries:
        token = ids.get(piece := entry["content"], size)
        if token in known or (token < size and entry.get("special")) or (rows and token >= rows):
            continue
        if entry.get("id", token) != token:
            raise ValueError(f"{file} makes {piece!r} token {entry['id']}, but it would be {token}")
        ids[piece], size = token, max(size, token + 1)
        known.add(token)
        usual = special_token(token, piece, special=False)
        yield {key: entry.get(key, value) for key, value in usual.items()} | {"id": token}


def _casing(spec: Spec, settings: Spec) -> Spec:
    own = spec.get("normalizer") or {}
    if own.get("type") != "BertNormalizer":
        return {}
    keys = {"lowercase": "do_lower_case", "strip_accents": "strip_accents"}
    keys["handle_chinese_chars"] = "tokenize_chinese_chars"
    changes = {key: settings[name] for key, name in keys.items() if name in settings}
    return {"normalizer": own | changes} if own | changes != own else {}


def _prefix_space(spec: Spec, settings: Spec) -> Spec:
    wanted, splitter = settings.get("add_prefix_space"), spec.get("pre_tokenizer") or {}
    if wanted is None:
        return {}
    if splitter.get("type") == "ByteLevel" and splitter["add_prefix_space"] != wanted:
        return {"pre_tokenizer": splitter | {"add_prefix_space": wanted}}
    if wanted:
        return {}
    if splitter.get("type") == "Metaspace" and splitter.get("prepend_scheme") != "never":
        return {"pre_tokenizer": splitter | {"prepend_scheme": "never"}} | _unstripped(spec)
    first, *others = (spec.get("normalizer") or {}).get("normalizers") or [{}]
    if first.get("type") == "Prepend":
        return {"normalizer": spec["normalizer"] | {"normalizers": others}} | _unstripped(spec)
    return {}


def _unstripped(spec: Spec) -> Spec:
    """The decoder, without the step that takes the space in front off again."""
    steps = (spec.get("decoder") or {}).get("decoders", [])
    kept = [step for step in steps if step["type"] != "Strip"]
    return {"decoder": {"type": "Sequence", "decoders": kept}} if kept else {}
