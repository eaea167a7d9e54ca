"""Tokenizing a corpus into a folder, so that a job killed at any moment continues."""

import re
import tempfile
from array import array
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, cast

import filelock
import loky
import numpy as np
import orjson
from upath import UPath

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.documents import fragments, nothing_to_read, read_records, too_many_bad
from jaxpt.corpus.files import MANIFEST, REJECTED, UNFINISHED, Rules, json_lines
from jaxpt.corpus.index import Corpus, Span, digest_of, grouped, index_corpus, part_read
from jaxpt.corpus.listing import list_files
from jaxpt.corpus.readers import Bad, Document, Filtered, Record, bad_record
from jaxpt.corpus.shards import (
    ANSWER,
    FORMAT_VERSION,
    LEFT_OUT,
    LooseEnd,
    StretchFinder,
    damage_in,
    dtype_for,
    edges_in,
    file_sizes,
    fingerprint_of,
    hash_of,
    is_prepared,
    read_manifest,
    seams_of,
    write_shard,
    write_stretches,
)
from jaxpt.corpus.store import STRETCH
from jaxpt.corpus.workers import Advance, in_order, processes, threads
from jaxpt.errors import RunError, TransientError, UserError
from jaxpt.system.console import for_sharing, is_transient, log
from jaxpt.system.files import (
    in_cloud_storage,
    is_local,
    read_json,
    remove_file,
    remove_folder,
    write_json,
    write_whole,
)
from jaxpt.system.lease import Lease
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.chat import ChatTemplate, Conversation
from jaxpt.tokenizer.json import JsonVocabulary

_IN_MEMORY = "<texts>"
_BATCH_CHARACTERS = 1 << 20
# With less text, threads are done before processes make up their start.
_WORTH_PROCESSES = 128 << 20
_SHARD_FILE = re.compile(r"\.?\d{5,}-\d{3,}\.(bin|idx|sum|src|hsh)(\.partial)?")

Receipt = dict[str, Any]
"""Says that a shard is whole, and what was counted in it."""


def prepare(
    corpus: Corpus,
    tokenizer: Tokenizer,
    out: UPath,
    workers: int | None = None,
    cluster: Executor | None = None,
    *,
    in_cache: bool = False,
    enough: int | None = None,
) -> dict[str, Any]:
    """Make `out` hold the corpus's tokens, unless it does already. Returns its manifest.

    A folder `in_cache` may be only a part of a source, and so may be empty. It is not handed on, so
    it keeps the whole names of a cleaned text's origins. The work may stop at `enough` tokens.
    """
    if not (out / MANIFEST).exists() or (out / UNFINISHED).exists():
        if holds_files(out) and not is_prepared(out):
            raise UserError(f"{out}: holds other files. Choose a new or empty folder.")
        with locked(out):
            if not (out / MANIFEST).exists():
                mark_unfinished(out / UNFINISHED)
                remove_folder(out / "tokenizer")  # An earlier attempt's may be of another kind.
                tokenizer.save(out / "tokenizer")
                job = _Job.of(corpus, tokenizer, out, enough)
                with closing(_receipts(corpus, tokenizer, job, workers, cluster)) as receipts:
                    whole = _gathered(corpus, receipts, enough)
                _finish(corpus, tokenizer, out, whole, in_cache=in_cache)
            remove_folder(out / UNFINISHED)
    manifest = read_manifest(out)
    made_from = manifest["corpus"], manifest["tokenizer"]["fingerprint"], manifest.get("chat")
    if made_from != (corpus.digest, tokenizer.fingerprint, template_of(corpus, tokenizer)):
        raise UserError(
            f"{out}: holds finished tokens of another text, tokenizer or setting. "
            "Choose another folder, or delete this one."
        )
    if manifest["rejected"] > (allowed := corpus.options.max_bad):
        bad = orjson.loads((out / REJECTED).read_bytes().splitlines()[allowed])
        name = corpus.files[manifest["files"].index(bad["file"])].name
        raise too_many_bad(name, bad["line"], bad["cause"], allowed)
    report_rejected(out, manifest["rejected"])
    return manifest


def report_rejected(out: UPath, count: int) -> None:
    if count:
        log.warning("bad records set aside in %s: %d.", out / REJECTED, count)


def report_left_out(name: str, counts: Counter[str]) -> None:
    """What some conversations have that is not among their tokens."""
    if false := counts["false_label"]:
        log.info(
            "%s: leaving out %s conversations with a false label, which marks an answer to avoid. "
            "To keep them, set where to 'label or not label'.",
            *(name, f"{false:,}"),
        )
    if dropped := counts["dropped_reasoning_bytes"]:
        log.warning(
            "%s: the chat template drops %s bytes of earlier turns' reasoning, as it will in use. "
            "To train on that, give each beginning of a conversation as a record too.",
            *(name, f"{dropped:,}"),
        )


def first_rejected(out: UPath) -> str:
    """A sentence about a finished folder's first bad record, if it has one."""
    lines = (out / REJECTED).read_bytes().splitlines()
    return _about_first([orjson.loads(line) for line in lines[:1]])


def _about_first(rejected: list[dict[str, Any]]) -> str:
    if not rejected:
        return ""
    form = " The first: {file}:{line}: {cause}." if rejected[0]["line"] else " {file}: {cause}."
    return form.format(**rejected[0])


def template_of(corpus: Corpus, tokenizer: Tokenizer) -> str | None:
    """Stands for what decides the ids of conversations, beside the tokenizer's fingerprint."""
    return ChatTemplate(tokenizer).digest if corpus.is_chat else None


def prepare_texts(
    texts: Iterable[str], tokenizer: Tokenizer, out: UPath, options: ReadOptions
) -> dict[str, Any]:
    """They pass through a temporary file, beside `out` if that is local. Returns the manifest."""
    if isinstance(texts, str | bytes):
        raise UserError("prepare takes documents, and this is one string. Put it in a list.")
    if beside := Path(out.absolute().parent.path) if is_local(out) else None:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxpt-", dir=beside) as folder:
        with (path := Path(folder, "texts.jsonl")).open("wb") as file:
            for number, text in enumerate(texts, start=1):
                file.write(_json_line(number, text))
        listing = list_files([str(path)])
        named = [each._replace(name=_IN_MEMORY) for each in listing.files]
        corpus = index_corpus(listing._replace(name=_IN_MEMORY, files=named), options)
        return prepare(corpus, tokenizer, out)


def _json_line(number: int, text: object) -> bytes:
    if not isinstance(text, str):
        raise UserError(f"{_IN_MEMORY}:{number}: is a {type(text).__name__}. Give each as a str.")
    try:
        return orjson.dumps({"text": text}, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        raise UserError(f"{_IN_MEMORY}:{number}: has a lone surrogate, which is no text.") from None


def reopen_if_damaged(out: UPath) -> None:
    """Read all of a folder that only jaxpt looks after, and mark it unfinished if it is damaged."""

    def damage() -> str | None:
        finished = holds_files(out) and not (out / UNFINISHED).exists()
        return damage_in(out) if finished else None

    if damage():
        with locked(out):
            if found := damage():  # Another process may have mended it meanwhile.
                log.warning("%s, so its text is tokenized again.", found)
                remove_file(out / MANIFEST)
                mark_unfinished(out / UNFINISHED)


@contextmanager
def locked(folder: UPath) -> Iterator[None]:
    """Make a folder, and wait until no other process works in it. Only gs:// has remote locks."""
    with ExitStack() as stack:
        if in_cloud_storage(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(Lease(folder).held(when_in_use=lambda _: None))
            folder.fs.invalidate_cache()  # Whoever had the lease may have done the work.
        elif is_local(folder):
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError, PermissionError) as error:
                raise UserError(f"{folder}: cannot be made a folder: {error.strerror}.") from None
            lock = filelock.FileLock(str(folder / ".lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                log.info("Waiting for another process to finish with %s.", folder)
                stack.enter_context(lock)
        try:
            yield
        except OSError as error:
            kind = TransientError if is_transient(error) else RunError
            raise kind(f"{folder}: is not finished: {error}. Run again to continue.") from None


def holds_files(out: UPath) -> bool:
    return out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir())


def mark_unfinished(work: UPath) -> None:
    """`work` is the folder for a job's own files, whose presence says that it has not ended."""
    work.mkdir(parents=True, exist_ok=True)
    write_whole(work / "README", b"Run the same command again to finish this folder.\n")


def _receipts(
    corpus: Corpus, tokenizer: Tokenizer, job: "_Job", workers: int | None, cluster: Executor | None
) -> Generator[Receipt, None, None]:
    """The receipts of all shards, in the corpus's order."""
    pieces, cores = corpus.pieces, workers or loky.cpu_count()
    sizes = [sum(span.size for span in piece) for piece in pieces]
    log.info("Tokenizing %s (%.1f MB).", corpus.name, sum(sizes) / 1e6)
    large = len(pieces) > 1 and sum(span.work for span in corpus.spans) > _WORTH_PROCESSES
    task = job.run_elsewhere if cluster or large else partial(job.run, tokenizer)
    local = processes(cores, len(pieces)) if large else threads(cores)
    with nullcontext(cluster) if cluster else local as pool:
        for receipts in in_order("Tokenizing", task, list(enumerate(pieces)), sizes, pool):
            yield from receipts


def _gathered(corpus: Corpus, receipts: Iterator[Receipt], enough: int | None) -> list[Receipt]:
    """Up to one bad record too many, or to `enough` tokens."""
    whole, tokens, allowed = [], 0, corpus.options.max_bad
    for receipt in receipts:
        for bad in map(Bad._make, receipt["rejected"]):
            if (allowed := allowed - 1) < 0:
                name = corpus.files[bad.file].name
                raise too_many_bad(name, bad.line, bad.cause, corpus.options.max_bad)
        whole.append(receipt)
        if enough and (tokens := tokens + _tokens_in(receipt)) >= enough:
            break
    return whole


def _tokens_in(receipt: Receipt) -> int:
    return receipt["shard"]["tokens"] if receipt["shard"] else 0


def _finish(
    corpus: Corpus, tokenizer: Tokenizer, out: UPath, whole: list[Receipt], *, in_cache: bool
) -> None:
    """Gather the receipts into a manifest, which is the last file to be written."""
    shared_names = corpus.shared_names
    bads = (Bad._make(each) for receipt in whole for each in receipt["rejected"])
    rejected = [{**bad._asdict(), "file": shared_names[bad.file]} for bad in bads]
    shards = [receipt["shard"] for receipt in whole if receipt["shard"]]
    if not (shards or in_cache):
        raise nothing_to_read(corpus.name, corpus.options, _about_first(rejected))
    if not in_cache:
        origins = for_sharing([shard.get("origins") for shard in shards])
        shards = [s | {"origins": o} if o else s for s, o in zip(shards, origins, strict=True)]

    counts = Counter[str]()
    for receipt in whole:
        counts.update(receipt["counts"])
    tokenizer.report_lost(counts["lost_bytes"])
    if spelt := counts["spelt_ends"]:
        effect = "That stays text, and does not end a document."
        if corpus.options.special_tokens == "parse":
            effect = "Each ends a document. To keep them whole, set another tokenizer.end_token."
        log.warning(
            "The text spells %s %d times. %s", tokenizer.decode([tokenizer.end]), spelt, effect
        )
    dtype = dtype_for(tokenizer.vocab_size, is_chat=corpus.is_chat)
    listed = {name for shard in shards for name in file_sizes(shard, dtype)}
    for path in list(out.iterdir()):
        if _SHARD_FILE.fullmatch(path.name) and path.name not in listed:
            remove_file(path)  # Left by an attempt on other text.
    write_whole(out / REJECTED, json_lines(rejected))
    manifest = {
        "format_version": FORMAT_VERSION,
        "documents": counts["documents"],
        "tokens": sum(shard["tokens"] for shard in shards),
        "empty": counts["empty"],
        "rejected": len(rejected),
        **{key: counts[key] for key in (*LEFT_OUT, "lost_bytes")},
        "fingerprint": fingerprint_of(shards),
        "tokenizer": {"name": for_sharing(tokenizer.name), "fingerprint": tokenizer.fingerprint},
        "corpus": corpus.digest,
        "dtype": dtype.str,
        "files": shared_names,
        "file_digests": corpus.file_digests,
        "text_key": part_read(corpus.options),
        "shards": shards,
    }
    if corpus.is_chat:
        manifest["chat"] = template_of(corpus, tokenizer)
    loose, offset = [], 0
    for receipt in whole:
        for text, start, stop, opens in receipt["loose_ends"]:
            loose.append(LooseEnd(text, offset + start, offset + stop, opens))
        offset += _tokens_in(receipt)
    parses = corpus.options.special_tokens == "parse"
    manifest["seams"] = seams_of(out, manifest, loose, tokenizer, parses)
    write_json(out / MANIFEST, manifest)


@dataclass(frozen=True)
class _Job:
    """A worker's task: one piece of the corpus becomes shards, each with its receipt."""

    out: UPath
    tokenizer: str
    """The fingerprint of the one in `out`."""
    options: ReadOptions
    piece_bytes: int
    rules: Rules
    template: str | None
    """Stands for the chat template, if the corpus has conversations."""
    enough: int | None

    @classmethod
    def of(cls, corpus: Corpus, tokenizer: Tokenizer, out: UPath, enough: int | None) -> "_Job":
        settings = (corpus.options, corpus.piece_bytes, corpus.rules)
        template = template_of(corpus, tokenizer)
        return cls(out.absolute(), tokenizer.fingerprint, *settings, template, enough)

    def run_elsewhere(self, advance: Advance, piece: tuple[int, list[Span]]) -> list[Receipt]:
        """`run`, in a process that loads the tokenizer once for all of its pieces."""
        return self.run(_load(self.out, self.tokenizer, self.template), advance, piece)

    def run(
        self, tokenizer: Tokenizer, advance: Advance, piece: tuple[int, list[Span]]
    ) -> list[Receipt]:
        """Write the shards of a piece that are not there yet. Stops at one bad record too many."""
        number, spans = piece
        settings = (self.piece_bytes, self.tokenizer, self.template, list(self.rules))
        key = digest_of(spans, self.options, FORMAT_VERSION, *settings)
        end = tokenizer.decode([tokenizer.end])
        records = chain.from_iterable(
            read_records(span, self.options, advance, end) for span in spans
        )
        batches = grouped(_shortened(records), _weight, _BATCH_CHARACTERS)
        receipts, allowed = [], self.options.max_bad
        for part, first in enumerate(batches):
            # A compressed file cannot be divided beforehand, so a piece may fill many shards.
            own = chain([first], islice(batches, 3 * self.piece_bytes // (2 * _BATCH_CHARACTERS)))
            receipts.append(self._shard(f"{number:05}-{part:03}", key, own, tokenizer, allowed))
            if (allowed := allowed - len(receipts[-1]["rejected"])) < 0:
                break
            if self.enough and sum(map(_tokens_in, receipts)) >= self.enough:
                break
        return receipts

    def _shard(
        self,
        name: str,
        key: str,
        batches: Iterator[list[Record]],
        tokenizer: Tokenizer,
        allowed: int,
    ) -> Receipt:
        path = self.out / UNFINISHED / f"{name}.json"
        kind = _ChatShardBuilder if self.template else _ShardBuilder
        builder = kind(tokenizer, parses=self.options.special_tokens == "parse")
        if path.exists():
            if (receipt := read_json(path))["key"] == key and self._holds(receipt, builder.dtype):
                for _ in batches:
                    pass  # The next shard starts after them.
                return receipt
            remove_file(path)
        for batch in batches:
            builder.add(batch)
            if len(builder.rejected) > allowed:
                return {"rejected": builder.rejected}
        receipt = {"key": key, **builder.write(self.out, name)}
        write_json(path, receipt)
        return receipt

    def _holds(self, receipt: Receipt, dtype: np.dtype) -> bool:
        sizes = file_sizes(receipt["shard"], dtype) if receipt["shard"] else {}
        paths = {self.out / name: size for name, size in sizes.items()}
        return all(path.exists() and path.stat().st_size == size for path, size in paths.items())


@lru_cache(maxsize=1)
def _load(out: UPath, fingerprint: str, template: str | None) -> Tokenizer:
    """A cluster's worker outlives a job, and the next one may differ only in its `template`."""
    if not (out / UNFINISHED).exists():
        raise UserError(f"{out}: a worker cannot see this folder. Use one that all machines share.")
    tokenizer = load_tokenizer(out / "tokenizer")
    if tokenizer.fingerprint != fingerprint:
        raise UserError(f"{out}: another job is using this folder, with another tokenizer.")
    return tokenizer


def _weight(record: Record) -> int:
    """Characters, and an allowance for the memory that even an empty record takes."""
    if isinstance(record, Filtered):
        record = record.document
    return 32 + len(record.text if isinstance(record, Document) else record.record)


def _shortened(records: Iterable[Record]) -> Iterator[Record]:
    """Long documents in fragments, since an encoder needs many times a text's size in memory."""
    for record in records:
        match record:
            case Document(text=text, conversation=None) if len(text) > _BATCH_CHARACTERS:
                yield from _as_fragments(record, list(fragments(text, _BATCH_CHARACTERS)))
            case _:
                yield record


def _as_fragments(document: Document, texts: list[str]) -> Iterator[Document]:
    for number, text in enumerate(texts, 1):
        first, last = document.first and number == 1, document.last and number == len(texts)
        yield Document(document.file, document.line, text, first, last, document.origin)


class _ShardBuilder:
    """A shard in memory."""

    def __init__(self, tokenizer: Tokenizer, *, parses: bool):
        self.tokenizer, self.parses = tokenizer, parses
        self.dtype = dtype_for(tokenizer.vocab_size)
        self.ids = array(self.dtype.char)
        self.origins = array("q")
        self.cleaned_from: dict[str, int] = {}
        self.rejected: list[list[Any]] = []
        self.stretches = StretchFinder(tokenizer, parses=parses)
        self.counts = Counter[str]()
        self.documents = self.ends = 0
        self.spelling = tokenizer.decode([tokenizer.end])
        self.continues = self.runs_on = False

    def add(self, records: list[Record]) -> None:
        self.rejected += [list(record) for record in records if isinstance(record, Bad)]
        self.counts.update(record.reason for record in records if isinstance(record, Filtered))
        self._add([record for record in records if isinstance(record, Document)])

    def _add(self, documents: list[Document]) -> None:
        # One character is found far faster than several.
        suspects = [each.text for each in documents if self.spelling[:1] in each.text]
        self.counts["spelt_ends"] += sum(text.count(self.spelling) for text in suspects)
        self.counts["lost_bytes"] += sum(self.tokenizer.count_lost(each.text) for each in documents)
        if not self.parses and _is_word_piece(self.tokenizer):
            documents = list(_in_stretches(documents))
        encoded = zip(documents, self._encode(documents), strict=True)
        self._append(self._divided(encoded) if self.parses else encoded)
        self.stretches.cut(np.frombuffer(self.ids, self.dtype), runs_on=self.runs_on)

    def _append(self, encoded: Iterable[tuple[Document, Any]]) -> None:
        """Each document's ids, between the begin token, if there is one, and the end token."""
        begin, end = self.tokenizer.begin, np.array([self.tokenizer.end])
        opening = np.array([] if begin is None else [begin], int)
        parts, at = [end[:0]], len(self.ids)
        for document, ids in encoded:
            _, _, text, first, last, *_ = document
            if first and last and not len(ids):
                self.counts["empty"] += 1
                continue
            self.stretches.pending.append((text.encode(), at, first))
            if first or not self.origins:
                self._note_origin(at, document)
                self.continues |= not first
            if first and begin is not None:
                parts.append(opening)
                at += 1
            parts += (ids, end) if last else (ids,)
            at += len(ids) + last
            self.documents += first
            self.ends += last
            self.runs_on = not last
        joined = np.concatenate(parts, dtype=self.dtype, casting="unsafe")
        self.ids.frombytes(joined.view(np.uint8).data)

    def _note_origin(self, at: int, document: Document) -> None:
        """The files that a cleaned text came from count down from -1."""
        file = document.file
        if document.origin is not None:
            file = self.cleaned_from.setdefault(document.origin, ~len(self.cleaned_from))
        self.origins.extend((at, file, document.line))

    def _encode(self, documents: list[Document]) -> Iterator[Sequence[int] | np.ndarray]:
        # Some tokenizers put a space before a text. A later fragment must not get one, so it is
        # encoded behind a digit, whose ids are then dropped.
        texts = [document.text if document.first else f"0{document.text}" for document in documents]
        encode = self.tokenizer.parse_batch if self.parses else self.tokenizer.encode_batch
        digit = self.tokenizer.encode("0")
        for document, ids in zip(documents, encode(texts), strict=True):
            if not document.first:
                apart = list(ids[: len(digit)]) == digit
                ids = ids[len(digit) :] if apart else encode([document.text])[0]
            yield ids

    def _divided(self, encoded: Iterable[tuple[Document, Any]]) -> Iterator[tuple[Document, Any]]:
        """A parsed end token ends a document. The frame that a text spells is not doubled."""
        begin, end = self.tokenizer.begin, self.tokenizer.end
        for document, ids in encoded:
            edges = [-1, *(at for at, token in enumerate(ids) if token == end), len(ids)]
            texts = iter(document.text.split(self.spelling, len(edges) - 2))
            for low, high in pairwise(edges):
                first, last = document.first or low >= 0, document.last or high < len(ids)
                part, text = ids[low + 1 : high], next(texts, "")
                part = part[1:] if first and part[:1] == [begin] else part
                if part or len(edges) == 2 or not (first and last):
                    yield document._replace(text=text, first=first, last=last), part
            self.counts["spelt_ends"] -= len(edges) > 2 and edges[-2] == len(ids) - 1

    def _check_ends(self, ids: np.ndarray) -> None:
        begins = self.documents if self.tokenizer.begin == self.tokenizer.end else 0
        if np.count_nonzero(ids == self.tokenizer.end) != self.ends + begins:
            raise UserError(
                f"The end token {self.spelling!r} also stands for "
                "text in the documents. Set --end-token (tokenizer.end_token) to a special one."
            )

    def write(self, out: UPath, name: str) -> Receipt:
        ids, shard = np.frombuffer(self.ids, self.dtype), None
        self._check_ends(ids)
        if len(ids):
            origins = np.frombuffer(self.origins, np.int64).reshape(-1, 3)
            shard = {**write_shard(out, name, ids, origins), "continues": self.continues}
            shard |= write_stretches(out, name, np.concatenate(self.stretches.found))
            shard |= {"origins": list(self.cleaned_from)} if self.cleaned_from else {}
        tails = [(text.decode(), at, len(ids), opens) for text, at, opens in self.stretches.pending]
        return {
            "shard": shard,
            "loose_ends": [*map(tuple, self.stretches.loose), *tails],
            "counts": {**self.counts, "documents": self.documents},
            "rejected": self.rejected,
        }


class _ChatShardBuilder(_ShardBuilder):
    """Each conversation has the ids that the template gives it, and is one stretch."""

    def __init__(self, tokenizer: Tokenizer, *, parses: bool):
        super().__init__(tokenizer, parses=parses)
        self.dtype = dtype_for(tokenizer.vocab_size, is_chat=True)
        self.ids = array(self.dtype.char)
        self.template = ChatTemplate(tokenizer)

    def _add(self, documents: list[Document]) -> None:
        conversations = [Conversation(**cast(Any, each.conversation)) for each in documents]
        outcomes = self.template.encode_batch(conversations, parses=self.parses)
        kept, stretches, at = [], [], len(self.ids)
        for document, conversation, encoded in zip(documents, conversations, outcomes, strict=True):
            content = document.text.encode()
            if isinstance(encoded, str):
                whose = f" (the line is that of {document.origin})" if document.origin else ""
                bad = bad_record(document.file, document.line, encoded + whose, content)
                self.rejected.append(list(bad))
                continue
            kept.append(encoded)
            self._note_origin(at, document)
            self.counts["lost_bytes"] += self.tokenizer.count_lost(document.text)
            dropped = self.template.dropped_reasoning(conversation, parses=self.parses)
            self.counts["dropped_reasoning_bytes"] += dropped
            stretches.append((hash_of(content), at, at := at + len(encoded.ids), len(content)))
        if kept:
            ids, is_answer = map(np.concatenate, zip(*kept, strict=True))
            self.ids.frombytes((ids + ANSWER * is_answer).astype(self.dtype).view(np.uint8).data)
            self.stretches.found.append(np.array(stretches, STRETCH))
            self.documents += len(kept)

    def _check_ends(self, ids: np.ndarray) -> None:
        """The template decides where the end token stands."""


def _is_word_piece(tokenizer: Tokenizer) -> bool:
    """Whether it is like BERT's, which encodes each word alone and keeps no white space."""
    if not isinstance(vocabulary := tokenizer.vocabulary, JsonVocabulary):
        return False
    has_phrases = any(" " in vocabulary.pieces[token] for token in vocabulary.added)
    return vocabulary.spec.get("pre_tokenizer") == {"type": "BertPreTokenizer"} and not has_phrases


def _in_stretches(documents: list[Document]) -> Iterator[Document]:
    """In fragments that end where stretches do. That spares encoding them again to count them."""
    texts = [document.text.encode() for document in documents]
    content, bounds = b"".join(texts), np.cumsum([0, *map(len, texts)])
    edges = edges_in(content, bounds)
    numbers, offsets = edges.searchsorted(bounds).tolist(), edges.tolist()
    for document, (first, last) in zip(documents, pairwise(numbers), strict=True):
        spans = pairwise(offsets[first : last + 1])
        if last - first > 1:
            yield from _as_fragments(document, [content[a:b].decode() for a, b in spans])
        else:
            yield document
