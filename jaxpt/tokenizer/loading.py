"""Finding a tokenizer's files, and which of its tokens begin, end and mask."""

import glob
from contextlib import suppress
from fnmatch import fnmatchcase

from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer import hub, vocab_files
from jaxpt.tokenizer.amendments import amended
from jaxpt.tokenizer.gguf_vocabulary import read_gguf
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, Spec
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary, first_difference
from jaxpt.tokenizer.tokenizer import (
    FORMAT_VERSION,
    ROLES_FILE,
    SOURCE_FOLDER,
    Tokenizer,
    Vocabulary,
)
from jaxpt.tokenizer.transformers_files import (
    NAMES,
    SETTINGS,
    TEMPLATES,
    TransformersFiles,
    read_bytes,
    spelling,
)

# What a folder may hold, the most complete first.
_VOCABULARIES = ["tokenizer.json", "*.model", "*vocab.json", "*vocab.txt", "*.gguf"]
_ON_THE_HUB = [*NAMES, f"{TEMPLATES}/*.jinja", "*.model", ROLES_FILE]

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_USUAL_MASKS = ("[MASK]", "<mask>")

Roles = tuple[int | None, ...]  # The begin and end tokens, and then perhaps the mask.


def load_tokenizer(name: str | UPath, end_token: str | None = None) -> Tokenizer:
    """Load from a file, a folder, a run or a Hub name. `end_token` replaces its own end token."""
    path = hub.fetch(name, _ON_THE_HUB)
    if (path / "tokenizer" / ROLES_FILE).exists():
        path = path / "tokenizer"
    saved = _saved_roles(path if path.is_dir() else path.parent)
    if path.is_dir():
        path = path / saved["file"] if saved else _vocabulary_in(path)
    try:
        if saved.get("file") == path.name:
            vocabulary, source, roles = _read_saved(path, saved)
        else:
            vocabulary, source, frame = _read(path)
            roles = _roles(str(name), vocabulary, source, frame, end_token)
    except (ValueError, OSError) as error:
        raise UserError(f"{path}: cannot be used as a tokenizer: {str(error)[:300]}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: is damaged, or not a tokenizer ({error!r:.100}).") from None
    begin, end, mask = roles
    if end_token is not None:
        own, end = end, _id_of(end_token, vocabulary, f"{name}: the end token")
        source = source.ending_with(end_token, end) if source.contents and end != own else source
    if end is None:
        specials = sorted(vocabulary.pieces[token] for token in vocabulary.special_ids)
        raise UserError(
            f"{name}: does not say which token ends a document. Set tokenizer.end_token "
            f"(--end-token). Its special tokens: {', '.join(specials[:10]) or 'none'}."
        )
    return Tokenizer(str(name), vocabulary, begin, end, mask, source)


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
    vocabulary, frame = amended(own, source), own.frame()
    if isinstance(vocabulary, JsonVocabulary) and path.suffix.lower() == ".json":
        with suppress(OSError, ValueError):
            original = SentencePieceVocabulary(read_bytes(path.with_suffix(".model")))
            if original.underlies(vocabulary):
                begin, end = original.frame()
                frame = frame[0] if vocabulary.spec.get("post_processor") else begin, end
            if original.equals(vocabulary) and not first_difference(
                original, vocabulary.encode_batch
            ):
                vocabulary = original
    return vocabulary, source, frame


def _read_vocabulary(path: UPath, settings: Spec) -> Vocabulary:
    name, content = path.name.lower(), read_bytes(path)
    if name.endswith("vocab.json"):
        merges = _matching(path.parent, glob.escape(name.removesuffix("vocab.json")) + "merges.txt")
        if not merges:
            raise ValueError("its merges.txt is not beside it")
        return vocab_files.read_byte_pairs(path, merges[0], settings)
    if name.endswith(".json"):
        spec = files.read_json(path)
        if spec.get("normalizer") == vocab_files.mask_alias(spelling(settings.get("mask_token"))):
            spec["normalizer"] = None  # An export adds it for prompts. In a corpus, [MASK] is text.
        return JsonVocabulary(spec)
    if name.endswith(".txt"):
        return vocab_files.read_word_pieces(path, settings)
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
        for key in filter(named.get, keys):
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
