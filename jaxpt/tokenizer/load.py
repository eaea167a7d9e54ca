"""Loading a tokenizer: finding its files, applying their settings, and choosing its roles."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from posixpath import basename

from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.system.console import is_transient, log
from jaxpt.tokenizer import huggingface, json
from jaxpt.tokenizer.gguf import read_gguf
from jaxpt.tokenizer.huggingface import (
    ADDED_TOKENS,
    NAMES,
    PLAIN_CLASS,
    SETTINGS,
    TEMPLATES,
    TransformersFiles,
    read_bytes,
    spelling,
)
from jaxpt.tokenizer.json import JsonVocabulary, Spec, special_token
from jaxpt.tokenizer.sentencepiece import SentencePieceVocabulary, first_difference
from jaxpt.tokenizer.tokenizer import (
    FORMAT_VERSION,
    ROLES_FILE,
    SOURCE_FOLDER,
    Tokenizer,
    Vocabulary,
)

# What a folder may hold, the most complete first.
_VOCABULARIES = ["tokenizer.json", "*.model", "*vocab.json", "*vocab.txt", "*.gguf"]
_ON_THE_HUB = [*NAMES, f"{TEMPLATES}/*.jinja", "*.model", ROLES_FILE]

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_USUAL_MASKS = ("[MASK]", "<mask>")
# These run a tokenizer.json as it is. Every other class rebuilds it from the settings.
_PLAIN_CLASSES = (PLAIN_CLASS, "TokenizersBackend")

Roles = tuple[int | None, ...]  # The begin and end tokens, and then perhaps the mask.


def load_tokenizer(name: str | UPath, end_token: str | None = None) -> Tokenizer:
    """Load from a file, a folder, a run or a Hub name. `end_token` replaces its own end token."""
    path = huggingface.fetch(name, _ON_THE_HUB)
    if (path / "tokenizer" / ROLES_FILE).exists():
        path = path / "tokenizer"
    saved = _saved_roles(path if path.is_dir() else path.parent)
    if path.is_dir():
        path = path / saved["file"] if saved else _vocabulary_in(path)
    is_saved = saved.get("file") == path.name
    try:
        if is_saved:
            vocabulary, source, roles = _read_saved(path, saved)
        else:
            vocabulary, source, frame = _read(path)
            roles = _roles(str(name), vocabulary, source, frame, end_token)
    except (ValueError, OSError) as error:
        if is_transient(error):
            raise
        raise UserError(f"{path}: cannot be used as a tokenizer: {str(error)[:300]}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: is damaged, or not a tokenizer ({error!r:.100}).") from None
    begin, end, mask = roles
    if end_token is not None:
        chosen = _id_of(end_token, vocabulary, f"{name}: the end token")
        if source.contents and chosen != end:
            source = source.ending_with(end_token, chosen)
        end = chosen
    if end is None:
        specials = sorted(vocabulary.pieces[token] for token in vocabulary.special_ids)
        raise UserError(
            f"{name}: does not say which token ends a document. Set tokenizer.end_token "
            f"(--end-token). Its special tokens: {', '.join(specials[:10]) or 'none'}."
        )
    chat_day = saved.get("chat_day") if is_saved and source.contents else None
    return Tokenizer(str(name), vocabulary, begin, end, mask, source, chat_day)


def _saved_roles(folder: UPath) -> Spec:
    # Where transformers has its files, they decide: it may have changed them since an export.
    if not (path := folder / ROLES_FILE).exists() or (folder / SETTINGS).exists():
        return {}
    saved = files.read_json(path)
    files.require_format(path, saved.get("format_version"), FORMAT_VERSION)
    if saved.get("file") not in (JsonVocabulary.file_name, SentencePieceVocabulary.file_name):
        raise UserError(f"{path}: is damaged: it names no tokenizer file.")
    return saved


def _vocabulary_in(folder: UPath) -> UPath:
    for pattern in _VOCABULARIES:
        found = _matching(folder, pattern)
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise UserError(f"{folder}: holds several tokenizers ({names}). Give one's path.")
        if found:
            return found[0]
    raise UserError(
        f"{folder}: holds no tokenizer. Expected a tokenizer.json, a sentencepiece .model, "
        "vocab.json and merges.txt, vocab.txt or a .gguf file."
    )


def _matching(folder: UPath, pattern: str) -> list[UPath]:
    paths = sorted(folder.iterdir(), key=str)
    return [p for p in paths if fnmatchcase(p.name.lower(), pattern) and p.name[0] != "."]


def _read_saved(path: UPath, saved: Spec) -> tuple[Vocabulary, TransformersFiles, Roles]:
    vocabulary = _read_vocabulary(path, {})
    begin, end, mask = saved.get("begin"), saved.get("end", -1), saved.get("mask")
    if any(token not in range(len(vocabulary.pieces)) for token in (begin or 0, end, mask or 0)):
        raise UserError(f"{path.with_name(ROLES_FILE)}: names a token that {path.name} lacks.")
    source, folder = TransformersFiles(), path.with_name(SOURCE_FOLDER)
    if saved.get("has_source") and folder.is_dir():
        source = TransformersFiles.read(folder)
    elif saved.get("has_source"):
        log.warning("%s is gone, so an export has no chat template or generation config.", folder)
    return vocabulary, source, (begin, end, mask)


def _read(path: UPath) -> tuple[Vocabulary, TransformersFiles, Roles]:
    """The vocabulary, its settings, and the tokens that its own file puts around a text."""
    source = TransformersFiles()
    if path.suffix.lower() == ".gguf":
        vocabulary, settings = read_gguf(path)
        return vocabulary, source.edited(SETTINGS, **settings), vocabulary.frame()
    # Settings lying beside a file of any other name may well be another tokenizer's.
    if path.name.lower() in NAMES:
        source = TransformersFiles.read(path.parent)
    own = _read_vocabulary(path, source.settings)
    vocabulary, frame = _with_settings(own, source), own.frame()
    if isinstance(vocabulary, JsonVocabulary) and path.suffix.lower() == ".json":
        with suppress(OSError, ValueError):
            original = SentencePieceVocabulary(read_bytes(path.with_suffix(".model")))
            if original.underlies(vocabulary):
                begin, end = original.frame()
                frame = frame[0] if vocabulary.spec.get("post_processor") else begin, end
            encode = vocabulary.encode_batch
            if original.equals(vocabulary) and not first_difference(original, encode):
                vocabulary = original
    return vocabulary, source, frame


def _read_vocabulary(path: UPath, settings: Spec) -> Vocabulary:
    name, content = basename(files.without_query(str(path))).lower(), read_bytes(path)
    if name.endswith("vocab.json"):
        merges = _matching(path.parent, glob.escape(name.removesuffix("vocab.json")) + "merges.txt")
        if not merges:
            raise ValueError("its merges.txt is not beside it")
        return json.read_byte_pairs(path, merges[0], settings)
    if name.endswith(".json"):
        spec = files.read_json(path)
        if spec.get("normalizer") == json.mask_alias(spelling(settings.get("mask_token"))):
            spec["normalizer"] = None  # An export adds it for prompts. In a corpus, [MASK] is text.
        return JsonVocabulary(spec)
    if name.endswith(".txt"):
        return json.read_word_pieces(path, settings)
    return SentencePieceVocabulary(content)


def _roles(
    name: str,
    vocabulary: Vocabulary,
    source: TransformersFiles,
    frame: Roles,
    end_token: str | None,
) -> Roles:
    """The settings have the first word, then the vocabulary's own file, then the usual names."""
    specials = {vocabulary.pieces[token]: token for token in vocabulary.special_ids}
    named, (begin, end) = source.special_tokens(), frame

    def role(keys: list[str], own: int | None, usual: tuple[str, ...] = ()) -> int | None:
        for key in keys:
            if key in named:
                return _id_of(named[key], vocabulary, f"{name}: the {key}")
        return own if own is not None else next((specials[p] for p in usual if p in specials), None)

    if (adds := source.settings.get("add_bos_token")) is not None:
        begin = role(["bos_token"], begin) if adds else None
    try:
        end = role(["eos_token", "sep_token"], end, _USUAL_ENDS)
    except UserError:
        if end_token is None:  # Otherwise it is replaced anyway.
            raise
    return begin, end, role(["mask_token"], None, _USUAL_MASKS)


def _id_of(piece: str, vocabulary: Vocabulary, what: str) -> int:
    if not piece or piece not in vocabulary.pieces:
        raise UserError(f"{what} {piece!r} is not in the vocabulary.")
    return vocabulary.pieces.index(piece)


# What a Hugging Face folder's settings change in its vocabulary: tokens, casing and spaces


def _with_settings(vocabulary: Vocabulary, source: TransformersFiles) -> Vocabulary:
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
    keys = {
        "lowercase": "do_lower_case",
        "strip_accents": "strip_accents",
        "handle_chinese_chars": "tokenize_chinese_chars",
    }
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
