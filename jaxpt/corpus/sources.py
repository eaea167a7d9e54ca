"""A config's sources as tokens: text is tokenized once and cached, and tokens are read in place."""

from collections.abc import Sequence
from typing import get_args

from upath import UPath

from jaxpt.config.data import ReadOptions, SourceConfig, TokenFormat
from jaxpt.corpus.foreign_checks import TOKEN_SUFFIXES, open_foreign
from jaxpt.corpus.inputs import FORMATS, Listing, MissingSource, list_files
from jaxpt.corpus.prepare import locked, prepare
from jaxpt.corpus.prepared import FORMAT_VERSION, is_prepared, open_prepared
from jaxpt.corpus.sampling import sample
from jaxpt.corpus.store import TokenStore
from jaxpt.corpus.survey import digest_of, survey
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.files import locate, write_whole
from jaxpt.tokenizer import Tokenizer, load_tokenizer, train_tokenizer

__all__ = ["MissingSource", "open_source", "tokenizer_for"]


def open_source(source: SourceConfig, tokenizer: Tokenizer, cache: UPath) -> TokenStore:
    """A source's tokens. A text's are kept in `cache`, by its content and the tokenizer's."""
    if folder := _prepared_folder(source):
        _refuse_options(source, used=())
        return open_prepared(folder, tokenizer)
    listing = _listing(source)
    if _holds_tokens(source, listing):
        _refuse_options(source, used=("format",))
        return open_foreign(listing, source.format, tokenizer)

    corpus = survey(listing, source)
    key = digest_of((), source, corpus.digest, tokenizer.fingerprint, FORMAT_VERSION)
    folder = cache / "tokens" / key
    prepare(corpus, tokenizer, folder)
    return open_prepared(folder, tokenizer, [file.name for file in corpus.files])


def tokenizer_for(sources: Sequence[SourceConfig], vocab_size: int, cache: UPath) -> Tokenizer:
    """A tokenizer trained on an even sample of the sources, kept in `cache` by their content."""
    corpora = []
    for source in sources:
        if _prepared_folder(source):
            raise UserError(
                f"{source.path}: holds prepared tokens, so no tokenizer can be trained on it. "
                f"Use theirs: set tokenizer.path to {source.path}."
            )
        listing = _listing(source)
        if _holds_tokens(source, listing):
            raise UserError(
                f"{source.path}: holds tokens, so no tokenizer can be trained on it. "
                "Set tokenizer.path to the one that made them."
            )
        corpora.append(survey(listing, source))
    key = digest_of((), ReadOptions(), [corpus.digest for corpus in corpora], vocab_size)
    folder = cache / "tokenizers" / key
    if not (folder / "finished").exists():
        with locked(folder):
            if not (folder / "finished").exists():
                log.info("Training a tokenizer of %d tokens.", vocab_size)
                train_tokenizer(sample(corpora, vocab_size), vocab_size).save(folder)
                write_whole(folder / "finished", b"")
    try:
        return load_tokenizer(folder)
    except UserError as error:
        raise UserError(f"{error} Delete {folder} to have it trained again.") from None


def _prepared_folder(source: SourceConfig) -> UPath | None:
    if source.path.startswith("builtin:"):
        return None
    folder = locate(source.path)
    return folder if is_prepared(folder) else None


def _listing(source: SourceConfig) -> Listing:
    """The source's files. Megatron's users name a pair by its prefix or by its index."""
    path = source.path
    if not path.startswith("builtin:"):
        tokens = f"{path.removesuffix('.idx')}.bin"
        if (path.endswith(".idx") or not locate(path).exists()) and locate(tokens).exists():
            path = tokens
    return list_files([path])


def _holds_tokens(source: SourceConfig, listing: Listing) -> bool:
    if source.format != "auto":
        return source.format in get_args(TokenFormat)
    suffixes = {file.suffix for file in listing.files}
    if suffixes & FORMATS.keys():  # Among text, a stray .bin proves nothing.
        return ".ds" in suffixes or {".bin", ".idx"} <= suffixes
    return not suffixes.isdisjoint(TOKEN_SUFFIXES)


def _refuse_options(source: SourceConfig, used: tuple[str, ...]) -> None:
    for key, field in ReadOptions.model_fields.items():
        if key not in used and getattr(source, key) != field.default:
            raise UserError(f"{source.path}: holds tokens, so {key} does not apply. Remove it.")
