"""Finding a tokenizer's files, and which of its tokens begin, end and mask."""

from contextlib import suppress

from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.tokenizer import hub, vocab_files
from jaxpt.tokenizer.gguf_vocabulary import read_gguf
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, Spec
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary
from jaxpt.tokenizer.tokenizer import FORMAT_VERSION, ROLES_FILE, Tokenizer, Vocabulary

MAX_BYTES = 256 * 2**20

# What a folder may hold, the most complete first.
_VOCABULARIES = ["tokenizer.json", "*.model", "*vocab.json", "*vocab.txt", "*.gguf"]
_SETTINGS = ["special_tokens_map.json", "tokenizer_config.json"]
_ON_THE_HUB = ["tokenizer.json", "*.model", "vocab.*", "merges.txt", ROLES_FILE, *_SETTINGS]

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_USUAL_MASKS = ("[MASK]", "<mask>")


def load_tokenizer(name: str | UPath, end_token: str | None = None) -> Tokenizer:
    """Load from a file, a folder, a run or a Hub name. `end_token` replaces its own end token."""
    path = hub.fetch(name, _ON_THE_HUB)
    if (path / "tokenizer" / ROLES_FILE).exists():
        path = path / "tokenizer"
    saved = _saved_roles(path if path.is_dir() else path.parent)
    if path.is_dir():
        path = path / saved["file"] if saved else _vocabulary_in(path)
    vocabulary, settings = _read(path)
    if saved.get("file") != path.name:
        return _with_roles(str(name), vocabulary, settings, end_token)
    begin, end, mask = saved.get("begin"), saved.get("end", -1), saved.get("mask")
    if any(token not in range(len(vocabulary.pieces)) for token in (begin or 0, end, mask or 0)):
        raise UserError(f"{path.with_name(ROLES_FILE)}: names a token that {path.name} lacks.")
    if end_token is not None:
        end = _id_of(end_token, vocabulary, f"{name}: the end token")
    return Tokenizer(str(name), vocabulary, begin, end, mask)


def _saved_roles(folder: UPath) -> Spec:
    if not (path := folder / ROLES_FILE).exists():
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
    return [p for p in paths if UPath(p.name.lower()).match(pattern) and p.name[0] != "."]


def _read(path: UPath) -> tuple[Vocabulary, Spec]:
    """A vocabulary, and its settings in the keys of `tokenizer_config.json`."""
    try:
        if path.suffix.lower() == ".gguf":
            return read_gguf(path)
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
        settings: Spec = {}
        # Settings lying beside a file of any other name may well be another tokenizer's.
        if path.stem.lower() in ("tokenizer", "vocab", "spiece", "sentencepiece.bpe"):
            for beside in filter(lambda file: file.exists(), map(path.with_name, _SETTINGS)):
                settings |= files.read_json(beside)
        return _read_vocabulary(path, settings), settings
    except (ValueError, OSError) as error:
        raise UserError(f"{path}: cannot be used as a tokenizer: {str(error)[:300]}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: is damaged, or not a tokenizer ({error!r:.100}).") from None


def _read_vocabulary(path: UPath, settings: Spec) -> Vocabulary:
    name = path.name.lower()
    if name.endswith("vocab.json"):
        merges = _matching(path.parent, name.removesuffix("vocab.json") + "merges.txt")
        if not merges:
            raise ValueError("its merges.txt is not beside it")
        return vocab_files.read_byte_pairs(path, merges[0], settings)
    if name.endswith(".json"):
        converted = JsonVocabulary(files.read_json(path))
        return _original(path.with_suffix(".model"), converted) or converted
    if name.endswith(".txt"):
        return vocab_files.read_word_pieces(path, settings)
    return SentencePieceVocabulary(path.read_bytes())


def _original(path: UPath, converted: Vocabulary) -> Vocabulary | None:
    """The sentencepiece model that a `tokenizer.json` was made from. Only it has GGUF's scores."""
    with suppress(OSError, ValueError):
        original = SentencePieceVocabulary(path.read_bytes())
        if original.pieces == converted.pieces and not original.peculiarities():
            return original
    return None


def _with_roles(name: str, vocabulary: Vocabulary, settings: Spec, ending: str | None) -> Tokenizer:
    """The settings have the first word, then the vocabulary's own file, then the usual names."""
    specials = {vocabulary.pieces[token]: token for token in vocabulary.special_ids}

    def role(keys: list[str], own: int | None, usual: tuple[str, ...] = ()) -> int | None:
        for key in filter(settings.get, keys):
            piece = settings[key]["content"] if isinstance(settings[key], dict) else settings[key]
            return _id_of(piece, vocabulary, f"{name}: the {key}")
        return own if own is not None else next((specials[p] for p in usual if p in specials), None)

    for token in settings.get("added_tokens_decoder", {}):
        if int(token) >= len(vocabulary.pieces):
            raise UserError(
                f"{name}: tokenizer_config.json adds token {token}, which the vocabulary lacks. "
                "Save the tokenizer from transformers, to get a complete tokenizer.json."
            )
    begin, end = vocabulary.frame()
    if settings.get("add_bos_token") is not None:
        begin = role(["bos_token"], begin) if settings["add_bos_token"] else None
    if ending is not None:
        end = _id_of(ending, vocabulary, f"{name}: the end token")
    elif (end := role(["eos_token", "sep_token"], end, _USUAL_ENDS)) is None:
        raise UserError(
            f"{name}: does not say which token ends a document. Set tokenizer.end_token "
            f"(--end-token). Its special tokens: {', '.join(sorted(specials)[:10]) or 'none'}."
        )
    return Tokenizer(name, vocabulary, begin, end, role(["mask_token"], None, _USUAL_MASKS))


def _id_of(piece: str, vocabulary: Vocabulary, what: str) -> int:
    if not piece or piece not in vocabulary.pieces:
        raise UserError(f"{what} {piece!r} is not in the vocabulary.")
    return vocabulary.pieces.index(piece)
