"""Tokenizing a corpus into a folder, so that a job killed at any moment continues."""

import re
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import filelock
import loky
import orjson
from upath import UPath

from jaxpt.corpus.documents import too_many_bad
from jaxpt.corpus.inputs import MANIFEST, REJECTED, UNFINISHED
from jaxpt.corpus.pieces import Job, Receipt
from jaxpt.corpus.prepared import (
    FORMAT_VERSION,
    damage_in,
    dtype_for,
    file_sizes,
    fingerprint_of,
    is_prepared,
    read_manifest,
    seams_of,
)
from jaxpt.corpus.records import Bad
from jaxpt.corpus.survey import Corpus
from jaxpt.corpus.workers import in_order, processes, threads
from jaxpt.errors import RunError, TransientError, UserError
from jaxpt.system.console import log
from jaxpt.system.files import (
    in_cloud_storage,
    is_local,
    remove_file,
    remove_folder,
    write_json,
    write_whole,
)
from jaxpt.system.lease import Lease
from jaxpt.system.library_errors import is_transient
from jaxpt.system.redaction import for_sharing
from jaxpt.tokenizer import Tokenizer

# With less text, threads are done before processes make up their start.
_WORTH_PROCESSES = 128 << 20
_SHARD_FILE = re.compile(r"\.?\d{5,}-\d{3,}\.(bin|idx|sum|src|hsh)(\.partial)?")


def prepare(
    corpus: Corpus,
    tokenizer: Tokenizer,
    out: UPath,
    workers: int | None = None,
    cluster: Executor | None = None,
) -> dict[str, Any]:
    """Make `out` hold the corpus's tokens, unless it does already. Returns its manifest."""
    if not (out / MANIFEST).exists() or (out / UNFINISHED).exists():
        _require_own(out)
        with locked(out):
            if not (out / MANIFEST).exists():
                _start(out, tokenizer)
                with closing(_receipts(corpus, tokenizer, out, workers, cluster)) as receipts:
                    _finish(corpus, tokenizer, out, receipts)
            remove_folder(out / UNFINISHED)
    manifest = read_manifest(out)
    made_from = manifest["corpus"], manifest["tokenizer"]["fingerprint"]
    if made_from != (corpus.digest, tokenizer.fingerprint):
        raise UserError(
            f"{out}: holds finished tokens of another text, tokenizer or setting. "
            "Choose another folder, or delete this one."
        )
    if manifest["rejected"] > (allowed := corpus.options.max_bad):
        bad = orjson.loads((out / REJECTED).read_bytes().splitlines()[allowed])
        name = corpus.files[manifest["files"].index(bad["file"])].name
        raise too_many_bad(name, bad["line"], bad["cause"], allowed)
    if manifest["rejected"]:
        log.warning("bad records set aside in %s: %d.", out / REJECTED, manifest["rejected"])
    return manifest


def reopen_if_damaged(out: UPath) -> None:
    """Read all of a folder that only jaxpt looks after, and mark it unfinished if it is damaged."""

    def damage() -> str | None:
        finished = _holds_files(out) and not (out / UNFINISHED).exists()
        return damage_in(out) if finished else None

    if damage():
        with locked(out):
            if found := damage():  # Another process may have mended it meanwhile.
                log.warning("%s, so its text is tokenized again.", found)
                remove_file(out / MANIFEST)
                _mark_unfinished(out)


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


def _holds_files(out: UPath) -> bool:
    return out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir())


def _require_own(out: UPath) -> None:
    if _holds_files(out) and not is_prepared(out):
        raise UserError(f"{out}: holds other files. Choose a new or empty folder.")


def _mark_unfinished(out: UPath) -> None:
    (out / UNFINISHED).mkdir(parents=True, exist_ok=True)
    write_whole(out / UNFINISHED / "README", b"Run the same command again to finish this folder.\n")


def _start(out: UPath, tokenizer: Tokenizer) -> None:
    _mark_unfinished(out)
    remove_folder(out / "tokenizer")  # An earlier attempt may have used one of another kind.
    tokenizer.save(out / "tokenizer")


def _receipts(
    corpus: Corpus, tokenizer: Tokenizer, out: UPath, workers: int | None, cluster: Executor | None
) -> Generator[Receipt, None, None]:
    """The receipts of all shards, in the corpus's order."""
    pieces, cores = corpus.pieces, workers or loky.cpu_count()
    sizes = [sum(span.size for span in piece) for piece in pieces]
    log.info("Tokenizing %s (%.1f MB).", corpus.name, sum(sizes) / 1e6)
    job = Job(
        out.absolute(), tokenizer.fingerprint, corpus.options, corpus.piece_bytes, corpus.rules
    )
    large = len(pieces) > 1 and sum(span.text_size for span in corpus.spans) > _WORTH_PROCESSES
    task = job.run_elsewhere if cluster or large else partial(job.run, tokenizer)
    local = processes(cores, len(pieces)) if large else threads(cores)
    with nullcontext(cluster) if cluster else local as pool:
        for receipts in in_order("Tokenizing", task, list(enumerate(pieces)), sizes, pool):
            yield from receipts


def _finish(corpus: Corpus, tokenizer: Tokenizer, out: UPath, receipts: Iterator[Receipt]) -> None:
    """Gather the receipts into a manifest, which is the last file to be written."""
    names = [file.name.encode(errors="backslashreplace").decode() for file in corpus.files]
    shared_names = for_sharing(names)
    whole: list[Receipt] = []
    rejected: list[dict[str, Any]] = []
    for receipt in receipts:
        for bad in map(Bad._make, receipt["rejected"]):
            if len(rejected) == corpus.options.max_bad:
                raise too_many_bad(names[bad.file], bad.line, bad.cause, corpus.options.max_bad)
            rejected.append({**bad._asdict(), "file": shared_names[bad.file]})
        whole.append(receipt)
    if not (shards := [receipt["shard"] for receipt in whole if receipt["shard"]]):
        first = " The first: {file}:{line}: {cause}.".format(**rejected[0]) if rejected else ""
        raise UserError(f"{corpus.name}: every document is empty or bad.{first}")

    tokenizer.report_lost(lost := sum(receipt["lost_bytes"] for receipt in whole))
    if spelt := sum(receipt["spelt_ends"] for receipt in whole):
        effect = "That stays text, and does not end a document."
        if corpus.options.special_tokens == "parse":
            effect = "Each ends a document. To keep them whole, set another tokenizer.end_token."
        log.warning(
            "The text spells %s %d times. %s", tokenizer.decode([tokenizer.end]), spelt, effect
        )
    dtype = dtype_for(tokenizer.vocab_size)
    listed = {name for shard in shards for name in file_sizes(shard, dtype)}
    for path in list(out.iterdir()):
        if _SHARD_FILE.fullmatch(path.name) and path.name not in listed:
            remove_file(path)  # Left by an attempt on other text.
    write_whole(out / REJECTED, b"".join(orjson.dumps(bad) + b"\n" for bad in rejected))
    manifest = {
        "format_version": FORMAT_VERSION,
        "documents": sum(receipt["documents"] for receipt in whole),
        "tokens": sum(shard["tokens"] for shard in shards),
        "empty": sum(receipt["empty"] for receipt in whole),
        "rejected": len(rejected),
        "lost_bytes": lost,
        "fingerprint": fingerprint_of(shards),
        "tokenizer": {"name": for_sharing(tokenizer.name), "fingerprint": tokenizer.fingerprint},
        "corpus": corpus.digest,
        "dtype": dtype.str,
        "files": shared_names,
        "file_digests": corpus.file_digests,
        "text_key": corpus.options.text_key,
        "shards": shards,
    }
    manifest["seams"] = seams_of(out, manifest, tokenizer.vocab_size)
    write_json(out / MANIFEST, manifest)
