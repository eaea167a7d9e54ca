"""A config's sources as tokens: text is tokenized once and cached, and tokens are read in place."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, get_args

import numpy as np
from upath import UPath

from jaxpt.config.data import ReadOptions, SourceConfig, TokenFormat
from jaxpt.corpus.documents import nothing_to_read, sample
from jaxpt.corpus.files import (
    DEFAULT_RULES,
    FORMATS,
    MANIFEST,
    TOKEN_SUFFIXES,
    UNFINISHED,
    Input,
    Listing,
    Rules,
)
from jaxpt.corpus.foreign import open_foreign
from jaxpt.corpus.hub import DataSet, find_data_set, is_data_set
from jaxpt.corpus.index import (
    Corpus,
    cached_index,
    digest_of,
    part_read,
    require_one_kind,
    starts_with_chat,
    text_files,
)
from jaxpt.corpus.listing import list_as_before, list_files
from jaxpt.corpus.prepare import (
    first_rejected,
    locked,
    prepare,
    reopen_if_damaged,
    report_left_out,
    report_rejected,
    template_of,
)
from jaxpt.corpus.shards import (
    FORMAT_VERSION,
    Prepared,
    counts_in,
    is_prepared,
    joined,
    open_prepared,
    read_manifest,
)
from jaxpt.corpus.store import SourceFile, TokenStore, prefetched
from jaxpt.corpus.where import Where
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.files import is_local, locate, read_json, write_json, write_whole
from jaxpt.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from jaxpt.tokenizer.chat import ChatTemplate
from jaxpt.tokenizer.extension import extended, learn_extension, require_extensible

# One unknown token often stands for a whole word or phrase.
_NOTABLY_UNKNOWN, _MOST_UNKNOWN = 0.01, 0.1
_LEAST_LOCAL_BYTES = 16 << 20  # Fewer are not worth a folder of their own.


class _Text(NamedTuple):
    """The files of a source of text or conversations. Those of a data set are yet to be fetched."""

    listing: Listing
    data_set: DataSet | None = None
    may_download: bool = True

    def files(self, source: SourceConfig) -> list[Input]:
        """Those that are read, in a form in which any run of them is read alike."""
        if self.data_set:
            return self.listing.files
        return [file._replace(chosen=True) for file in text_files(self.listing, source)]

    def at_hand(self, files: list[Input] | None = None) -> Listing:
        """Some of its `files`, or all."""
        listing = self.listing if files is None else Listing(self.listing.name, files, [])
        if not self.data_set:
            return listing
        fetched = self.data_set.fetched(listing.files, may_download=self.may_download)
        return listing._replace(files=fetched)


def open_source(
    source: SourceConfig,
    tokenizer: Tokenizer,
    cache: UPath,
    rules: Rules = DEFAULT_RULES,
    *,
    scored: bool = False,
    data_set: dict[str, Any] | None = None,
    may_download: bool = True,
) -> TokenStore:
    """A source's tokens: of a dataset, the training split, or the others if they are `scored`.

    A text's are kept in `cache`, by its content and the tokenizer's. `data_set` is what a run
    recorded of a source on the Hub.
    """
    found = _find(source, rules, scored, data_set)
    if isinstance(found, _Text):
        text = found._replace(may_download=may_download)
        store = _tokenized(source, text, tokenizer, cache, rules)
    elif isinstance(found, Listing):
        _refuse_options(source, used=("format",))
        store = open_foreign(found, source.format, tokenizer)
        if (most := source.max_tokens) and most < store.tokens:
            store.keep_first(most, digest_of((), source, store.fingerprint, most))
    else:
        _refuse_options(source, used=())
        store = open_prepared(found, tokenizer, source.max_tokens)
    check_unknown(source.path, store, tokenizer, rules)
    return store


def _find(
    source: SourceConfig,
    rules: Rules = DEFAULT_RULES,
    scored: bool = False,
    recorded: dict[str, Any] | None = None,
) -> _Text | Listing | UPath:
    """Its text, or the files of another tool's tokens, or its folder of prepared tokens."""
    if source.where:
        Where(source.where)  # A mistake in it is found before any file is fetched or read.
    if is_data_set(source.path) and not rules.plain_formats_only:
        data_set = DataSet(**recorded) if recorded else None
        if not data_set or (data_set.path, data_set.subset) != (source.path, source.subset):
            data_set = find_data_set(source.path, source.subset, scored)
        if data_set:
            return _Text(Listing(source.path, data_set.files, []), data_set)
    if source.subset:
        raise UserError(
            f"{source.path}: subset is for a data set of text on the Hub, as in "
            "hf://datasets/OWNER/NAME. Remove it."
        )
    if folder := prepared_folder(source):
        return folder
    listing = _listing(source, rules, scored)
    return listing if _holds_tokens(source, listing) else _Text(listing)


def _tokenized(
    source: SourceConfig, text: _Text, tokenizer: Tokenizer, cache: UPath, rules: Rules
) -> TokenStore:
    """With `max_tokens`, the files are taken a few at a time, until there are enough."""
    parts: list[Prepared] = []
    made_from: list[SourceFile] = []
    files, most = text.files(source), source.max_tokens
    done = tokens = 0
    while done < len(files) and not (most and tokens >= most):
        some = files[done:][: _next_count(files, done, tokens, most)]
        allowed = source.max_bad - sum(part.manifest["rejected"] for part in parts)
        options = source.model_copy(update={"max_bad": allowed})
        # Where the files surely have more than is wanted, they are not tokenized to their end.
        has_plenty = most and sum(file.size for file in some) > 16 * (most - tokens)
        enough = most - tokens if most and has_plenty else None
        path = _prepare_part(options, text, some, tokenizer, cache, rules, enough)
        manifest = read_manifest(path)
        manifest["files"] = [file.name for file in some]
        parts.append(Prepared(path, manifest))
        for file, digest in zip(some, manifest["file_digests"], strict=True):
            place = file.name if text.data_set else file.path
            made_from.append(SourceFile(place, part_read(source), digest))
        done, tokens = done + len(some), tokens + manifest["tokens"]
    counts = sum((Counter(counts_in(part.manifest)) for part in parts), Counter[str]())
    report_left_out(source.path, counts)
    if not tokens:
        raise nothing_to_read(source.path, source, first_rejected(parts[0].path))
    require_one_kind({"chat" in own: own["files"][0] for _, own in parts if own["tokens"]})
    if source.where:
        kept, left = counts["documents"], counts["filtered"]
        log.info("%s: where keeps %d records, and leaves out %d.", source.path, kept, left)
    store = joined(parts, tokenizer, most)
    store.made_from, store.data_set = made_from, text.data_set and text.data_set._asdict()
    return store


def _next_count(files: list[Input], done: int, tokens: int, most: int | None) -> int:
    """How many more files are needed almost for sure, when the `done` ones gave so many tokens."""
    if not most:
        return len(files)
    read = sum(file.size for file in files[:done])
    wanted = min(0.9 * (most - tokens) * read / max(tokens, 1), 4 * read)
    if is_local(files[0].path) and not is_data_set(files[0].name):
        wanted = max(wanted, _LEAST_LOCAL_BYTES)
    return _count_within(files[done:], wanted)


def _count_within(files: list[Input], size: float) -> int:
    """How many of the first files have at most so many bytes, but at least one."""
    return max(1, sum(total <= size for total in accumulate(file.size for file in files)))


def _prepare_part(
    source: SourceConfig,
    text: _Text,
    files: list[Input],
    tokenizer: Tokenizer,
    cache: UPath,
    rules: Rules,
    enough: int | None,
) -> UPath:
    """A commit stands for a data set's content, so its tokens are found without its files."""
    settings = (tokenizer.fingerprint, FORMAT_VERSION, list(rules), enough)
    if text.data_set:
        template = tokenizer.chat_day and ChatTemplate(tokenizer).digest
        content = [text.data_set.commit, source.format, template, *(file.name for file in files)]
        reopen_if_damaged(folder := cache / "tokens" / digest_of((), source, content, *settings))
        is_finished = (folder / MANIFEST).exists() and not (folder / UNFINISHED).exists()
        if is_finished and (manifest := read_manifest(folder))["rejected"] <= source.max_bad:
            report_rejected(folder, manifest["rejected"])
            return folder
    corpus = cached_index(text.at_hand(files), source, cache)
    if not text.data_set:
        content = [corpus.digest, template_of(corpus, tokenizer)]
        reopen_if_damaged(folder := cache / "tokens" / digest_of((), source, content, *settings))
    prepare(corpus, tokenizer, folder, in_cache=True, enough=enough)
    return folder


def text_of(source: SourceConfig, cache: UPath) -> Corpus | None:
    """None if the source holds tokens. With `max_tokens`, only the files that are surely read."""
    if not isinstance(text := _find(source), _Text):
        return None
    files = text.files(source)
    if source.max_tokens:
        files = files[: _count_within(files, source.max_tokens)]
    return cached_index(text.at_hand(files), source, cache)


def holds_conversations(source: SourceConfig, *, scored: bool = False) -> bool:
    if source.asks_for_chat:
        return True
    if isinstance(found := _find(source, scored=scored), _Text):
        files = found.listing.files[:1] if found.data_set else None
        return starts_with_chat(found.at_hand(files), source)
    return not isinstance(found, Listing) and "chat" in read_manifest(found)


def tokenizer_for(sources: Sequence[SourceConfig], vocab_size: int, cache: UPath) -> Tokenizer:
    """A tokenizer trained on an even sample of the sources, kept in `cache` by their content."""
    corpora = []
    for source in sources:
        if not (corpus := text_of(source, cache)):
            theirs = source.path if prepared_folder(source) else "the one that made them"
            raise UserError(
                f"{source.path}: holds tokens, so no tokenizer can be trained on it. "
                f"Use theirs: set tokenizer.path to {theirs}, in place of vocab_size."
            )
        corpora.append(corpus)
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


def extended_for(
    sources: Sequence[SourceConfig], tokenizer: Tokenizer, count: int, cache: UPath
) -> Tokenizer:
    """With `count` more tokens, learned on an even sample of the sources and kept in `cache`."""
    require_extensible(tokenizer)
    corpora = []
    for source in sources:
        if not (corpus := text_of(source, cache)):
            raise UserError(f"{source.path}: holds tokens, which teach no new ones. Give its text.")
        corpora.append(corpus)
    digests = [corpus.digest for corpus in corpora]
    key = digest_of((), ReadOptions(), digests, count, tokenizer.fingerprint)
    if not (path := cache / "tokenizers" / f"{key}.json").exists():
        log.info("Learning %d more tokens.", count)
        # The learner is Python, and holds its sample.
        extension = learn_extension(tokenizer, sample(corpora, min(count, 16_000)), count)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, extension)
    return extended(tokenizer, read_json(path))


def check_unknown(
    name: str, store: TokenStore, tokenizer: Tokenizer, rules: Rules = DEFAULT_RULES
) -> None:
    """Refuse a text if much of an even sample of its tokens is the unknown token."""
    if (unknown := _unknown_of(tokenizer)) is None:
        return
    spans = store.samples(16, 4096)
    with prefetched(each for span in spans for each in store.ranges(*span)):
        ids = np.concatenate([store.read(*span) for span in spans])
    if (share := float(np.mean(ids == unknown))) > _MOST_UNKNOWN and not rules.any_tokenizer:
        raise UserError(_about_unknown(name, share, tokenizer, unknown))
    report_unknown(name, share, tokenizer)


def report_unknown(name: str, share: float, tokenizer: Tokenizer) -> None:
    if share > _NOTABLY_UNKNOWN and (unknown := _unknown_of(tokenizer)) is not None:
        log.warning("%s", _about_unknown(name, share, tokenizer, unknown))


def _unknown_of(tokenizer: Tokenizer) -> int | None:
    unknown = tokenizer.vocabulary.unknown
    return None if unknown in (tokenizer.begin, tokenizer.end) else unknown


def _about_unknown(name: str, share: float, tokenizer: Tokenizer, unknown: int) -> str:
    return (
        f"{name}: {share:.0%} of its tokens are {tokenizer.vocabulary.pieces[unknown]}, which "
        f"stands for text that is unknown to {tokenizer.name} and is neither learned nor counted "
        "in bits per byte. Choose a tokenizer for this language, or train one with "
        "tokenizer.vocab_size."
    )


def prepared_folder(source: SourceConfig) -> UPath | None:
    if source.path.startswith("builtin:"):
        return None
    folder = locate(source.path)
    return folder if is_prepared(folder) else None


def _listing(source: SourceConfig, rules: Rules = DEFAULT_RULES, scored: bool = False) -> Listing:
    """The source's files. Megatron's users name a pair by its prefix or by its index."""
    path = source.path
    if not path.startswith("builtin:"):
        tokens = f"{path.removesuffix('.idx')}.bin"
        if (path.endswith(".idx") or not locate(path).exists()) and locate(tokens).exists():
            path = tokens
    if rules.lists_by_name:
        return list_as_before(path, rules)
    return list_files([path], scored=scored, rules=rules)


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
