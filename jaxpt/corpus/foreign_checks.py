"""Tokens made elsewhere do not say which tokenizer made them. This checks what can be checked."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import xxhash

from jaxpt.corpus.foreign import IndexedShard, LlmcShard, open_shard
from jaxpt.corpus.inputs import TOKEN_SUFFIXES, Listing
from jaxpt.corpus.listing import report_skipped
from jaxpt.corpus.prepared import is_prepared
from jaxpt.corpus.ranges import Folder
from jaxpt.corpus.store import Shard, SourceFile, TokenStore
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.files import is_local
from jaxpt.tokenizer import Tokenizer, load_tokenizer

_WINDOWS, _WINDOW_TOKENS = 64, 1 << 16
_EXCERPTS, _EXCERPT_TOKENS = 64, 64
# Of the ids, when their text is encoded again: with and without the separator as another sign.
_LEAST_KEPT, _LEAST_KEPT_ALONE = 0.9, 0.97
_COMPANION = re.compile(r".*\.(idx|ds\.index|ds\.metadata)")
_VALIDATION = re.compile(r"(.*_)?val(_\d+)?\.bin")
_FIX = "Set tokenizer.path to the tokenizer that made them"


def open_foreign(listing: Listing, format: str, tokenizer: Tokenizer) -> TokenStore:
    """The token files in a listing as one stream, once samples of it suit the tokenizer."""
    name, shards = listing.name, _open_shards(listing, format, tokenizer)
    store = TokenStore(shards, tokenizer.vocab_size, fingerprint="")
    store.made_from = [SourceFile(shard.path) for shard in shards if shard.tokens]
    if not store.tokens:
        raise UserError(f"{name}: holds no tokens. Expected .bin or .ds files.")
    for made_by in {shard.tokenizer_name for shard in shards if isinstance(shard, IndexedShard)}:
        if made_by and made_by != tokenizer.name:
            _compare_tokenizers(name, made_by, tokenizer)

    stride = max(_WINDOW_TOKENS, store.tokens // _WINDOWS)
    windows = [
        (at, min(at + _WINDOW_TOKENS, store.tokens)) for at in range(0, store.tokens, stride)
    ]
    with ThreadPoolExecutor(16) as pool:
        samples = list(pool.map(lambda window: store.read(*window), windows))
        starts = list(pool.map(lambda window: store.starts(*window) - window[0], windows))
    pairs = list(zip(samples, starts, strict=True))
    firsts = np.concatenate([ids[at] for ids, at in pairs])
    lasts = np.concatenate([ids[at[at > 0] - 1] for ids, at in pairs])
    lasts = np.append(lasts, store.read(store.tokens - 1, store.tokens))
    ids = np.concatenate(samples)
    _check_separator(name, shards[0], ids, lasts, tokenizer)
    if not listing.files[0].rules.any_tokenizer:
        least = _LEAST_KEPT if shards[0].separator in ids else _LEAST_KEPT_ALONE
        _check_spelling(name, ids, tokenizer, least)

    sizes = np.array([shard.tokens for shard in shards], "<i8")
    store.fingerprint = xxhash.xxh3_128_hexdigest(sizes.tobytes() + ids.astype("<i4").tobytes())
    store.framed = bool((firsts == tokenizer.begin).all() and (lasts == tokenizer.end).all())
    excerpt = tokenizer.decode(ids[:64].tolist())
    log.info("%s was tokenized elsewhere. Check that this reads well: %r", name, excerpt)
    return store


def _open_shards(listing: Listing, format: str, tokenizer: Tokenizer) -> list[Shard]:
    files, skipped = [], list(listing.skipped)
    shards = [file for file in listing.files if file.suffix in TOKEN_SUFFIXES]
    has_training = not all(_VALIDATION.fullmatch(file.path.name) for file in shards)
    for file in listing.files:
        held_out = has_training and not file.chosen and _VALIDATION.fullmatch(file.path.name)
        if _COMPANION.fullmatch(file.name):
            continue
        if (file.suffix in TOKEN_SUFFIXES and not held_out) or (file.chosen and format != "auto"):
            files.append(file)
        else:
            skipped.append(file.name)
    report_skipped(*skipped)
    parents = [file.path.parent for file in files]
    folders = {parent: Folder(parent) for parent in parents}
    if ours := next(filter(is_prepared, folders), None):
        raise UserError(f"{listing.name}: is a part of prepared tokens. Give the folder, {ours}.")
    opener = partial(open_shard, format=format, tokenizer=tokenizer)
    # Threads hide a bucket's latency, but on a disk they only get in each other's way.
    with ThreadPoolExecutor(1 if all(map(is_local, folders)) else 32) as pool:
        return list(pool.map(opener, files, map(folders.get, parents)))


def _compare_tokenizers(name: str, made_by: str, tokenizer: Tokenizer) -> None:
    try:
        original = load_tokenizer(made_by)
    except UserError:
        log.warning(
            "%s was made with the tokenizer %s, which could not be compared with %s.",
            *(name, made_by, tokenizer.name),
        )
        return
    if not np.array_equal(original.token_bytes, tokenizer.token_bytes):
        raise UserError(f"{name}: was made with {made_by}, not {tokenizer.name}. {_FIX}.")


def _check_spelling(name: str, ids: np.ndarray, tokenizer: Tokenizer, least: float) -> None:
    """A tokenizer's own ids come back when their text is encoded. Another's are cut otherwise."""
    kept = total = 0
    for at in range(0, len(ids), max(_EXCERPT_TOKENS, len(ids) // _EXCERPTS)):
        excerpt = ids[at : at + _EXCERPT_TOKENS]
        for part in np.split(excerpt, np.flatnonzero(tokenizer.token_bytes[excerpt] == 0)):
            inner = Counter(part[4:-4].tolist())  # Its ends may be parts of words or characters.
            text = tokenizer.decode(part[1:].tolist())
            kept += (inner & Counter(tokenizer.encode(text))).total()
            total += inner.total()
    is_tiny = ids.max() < tokenizer.vocab_size // 100  # Characters' ids may pass for bytes'.
    if total >= 4 * _EXCERPT_TOKENS and (is_tiny or kept < least * total):
        raise UserError(
            f"{name}: these ids are not as {tokenizer.name} would give them. With it, they start "
            f"{tokenizer.decode(ids[:24].tolist())!r}. {_FIX}, or train on the text."
        )


def _check_separator(
    name: str, shard: Shard, ids: np.ndarray, lasts: np.ndarray, tokenizer: Tokenizer
) -> None:
    """`lasts` holds the last id of each document that ends within the sampled `ids`."""
    if shard.separator in ids:
        return
    missing = f"{tokenizer.name}'s separator (id {shard.separator}) is not among these tokens"
    if isinstance(shard, LlmcShard):
        raise UserError(f"{name}: {missing}. {_FIX}.")
    # An id that ends every document and occurs nowhere else is a separator, not a full stop.
    if len(lasts) > 2 and (lasts == lasts[0]).all() and (ids == lasts[0]).sum() <= len(lasts):
        raise UserError(
            f"{name}: {missing}; their documents end with id {lasts[0]}. {_FIX}, "
            "and tokenizer.end_token if they used another end token."
        )
    log.warning("%s: %s, so the model will not learn to end a text.", name, missing)
