"""Cleaning a corpus into a folder: the passes in their order, and the same for a sample of it.

What is written depends on the corpus and the settings alone, so any number of workers writes the
same bytes, and so does a job that is killed and run again.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.metadata import version
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import loky
import numpy as np
import pyarrow as pa
import xxhash
from upath import UPath

from jaxpt.clean import rules
from jaxpt.clean.copies import copies_among, recurring
from jaxpt.clean.passes import (
    LONGEST,
    PART,
    Job,
    Part,
    Piece,
    is_continued,
    read_table,
    write_table,
)
from jaxpt.clean.report import EXCERPT, Figures, Row, Totals, page
from jaxpt.corpus.documents import nothing_to_read, too_many_bad
from jaxpt.corpus.files import CLEANED, CLEANING, REJECTED, Listing, json_lines
from jaxpt.corpus.index import Corpus, Span, digest_of, evenly_spread, grouped
from jaxpt.corpus.prepare import holds_files, locked, mark_unfinished, report_rejected
from jaxpt.corpus.readers import Bad
from jaxpt.corpus.workers import Advance, in_order, processes, threads
from jaxpt.errors import UserError
from jaxpt.system.console import for_sharing, log
from jaxpt.system.files import (
    is_local,
    locate,
    read_json,
    remove_file,
    remove_folder,
    user_cache,
    write_json,
    write_whole,
)

R = TypeVar("R")

REPORT = "report.html"
_PART_FILE = re.compile(r"\.?part-\d{6,}\.jsonl(\.partial)?")
_WORTH_PROCESSES = 24 << 20  # With less text, a thread is done before processes have started.
# A line is boilerplate in so many documents, and in a share of all: in a large corpus, ten may
# well be ten answers to one question.
_FEWEST_REPEATS, _LEAST_SHARE = 10, 0.001
_EXCERPTS = 400  # For the shares of the languages.
_SAMPLE_BYTES, _SAMPLE_PIECES = 16 << 20, 32


class Settings(NamedTuple):
    languages: tuple[str, ...] = ()
    """The only ones to keep, if any are given."""
    keep: tuple[str, ...] = ()
    """The default rules to turn off, by their reasons."""
    phrases: Sequence[pa.Table] = ()
    """Of each evaluation whose text is to go."""


def check_out(out: UPath, listing: Listing) -> None:
    """Refuse a folder in which anything of the user's could be lost."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out}: is a file. Choose a new or empty folder.")
    if not holds_files(out):
        return
    folders, own = {file.path.parent for file in listing.files}, out.resolve()
    if any(own in (real := folder.resolve(), *real.parents) for folder in folders):
        raise UserError(f"{out}: holds the input, which is never changed. Choose a new folder.")
    if not ((out / CLEANED).exists() or (out / CLEANING).exists()):
        raise UserError(f"{out}: holds other files. Choose a new or empty folder.")


def clean(
    corpus: Corpus,
    settings: Settings,
    out: UPath | None = None,
    workers: int | None = None,
    cluster: Executor | None = None,
) -> tuple[UPath, Figures]:
    """Make `out` hold the cleaned corpus, unless it does already. Without one, all but the text is
    written to the cache. Returns the folder and the figures."""
    phrases = _digest_of_phrases(settings.phrases) if settings.phrases else None
    pieces = _pieces(corpus, settings.languages, settings.keep, phrases, version("jaxpt"))
    key = digest_of((), corpus.options, [piece.key for piece in pieces])
    folder = out or user_cache() / "cleaning" / key
    languages, keep = settings.languages, settings.keep
    job = Job(folder.absolute(), key, corpus.options, languages, keep, phrases, bool(out))
    if not (folder / CLEANED).exists() or (folder / CLEANING).exists():
        with locked(folder):
            if not (folder / CLEANED).exists():
                mark_unfinished(folder / CLEANING)
                _keep_only(folder / CLEANING, {key, *(piece.key for piece in pieces)})
                if phrases:
                    write_table(folder / CLEANING / phrases, pa.concat_tables(settings.phrases))
                with threads(1) as aside, _pool(corpus, pieces, workers, cluster) as pool:
                    aside.submit(rules.identifier)  # It takes most of a second to load.
                    cleaning = _Cleaning(job, corpus, pieces, pool)
                    totals = cleaning.run()
                cleaning.finish(totals)
            remove_folder(folder / CLEANING)
    figures = read_json(folder / CLEANED)
    if figures.pop("made_from", None) != key:
        raise UserError(
            f"{folder}: holds a finished cleaning of another text, or with other settings. "
            "Choose another folder, or delete this one."
        )
    _advise(corpus, folder, figures)
    return folder, figures


def _keep_only(work: UPath, keys: set[str]) -> None:
    """Of an earlier attempt, only the files with these keys are of use."""
    for path in list(work.iterdir()):
        if path.name != "README" and re.split("[-.]", path.name)[0] not in keys:
            (remove_folder if path.is_dir() else remove_file)(path)


def _digest_of_phrases(tables: Sequence[pa.Table]) -> str:
    digest = xxhash.xxh3_128()
    for table in tables:
        digest.update(table["hash"].to_numpy().tobytes())
        digest.update("\n".join(table["place"].unique().to_pylist()).encode())
    return digest.hexdigest()


def _pieces(corpus: Corpus, *settings: object) -> list[Piece]:
    """As for tokenizing, but that a book stays in one piece."""
    names, options, units = corpus.shared_names, corpus.options, list[list[Span]]()
    for _, group in groupby(corpus.spans, lambda span: span.number):
        spans = list(group)
        is_book = is_continued(spans[-1], options) and spans[0].file.size <= 4 * LONGEST
        units += [spans] if is_book else [[span] for span in spans]
    runs = grouped(units, lambda unit: sum(span.text_size for span in unit), corpus.piece_bytes)
    joined = [[span for unit in run for span in unit] for run in runs]
    pieces = []
    for spans, later in pairwise([*joined, []]):
        following = later[0] if later and is_continued(later[0], options) else None
        own = {span.number: names[span.number] for span in spans}
        next_digest = following and following.digest
        key = digest_of(spans, options, list(own.values()), next_digest, settings)
        pieces.append(Piece(key, spans, own, following))
    return pieces


def _pool(
    corpus: Corpus, pieces: list[Piece], workers: int | None, cluster: Executor | None
) -> AbstractContextManager[Executor]:
    if cluster:
        return nullcontext(cluster)
    cores = workers or loky.cpu_count()
    is_large = sum(span.work for span in corpus.spans) > _WORTH_PROCESSES
    parts = max(len(pieces), corpus.text_size // _WORTH_PROCESSES)
    return processes(cores, parts) if is_large and min(cores, parts) > 1 else threads(1)


class _Cleaning:
    """The work of the process that hands out the passes."""

    def __init__(self, job: Job, corpus: Corpus, pieces: list[Piece], pool: Executor):
        self.job, self.corpus, self.pieces, self.pool = job, corpus, pieces, pool
        self.names = corpus.shared_names
        self.scratch = Path((job.out / CLEANING).path) if is_local(job.out) else None
        self.parts: list[Part] = []
        self.documents = self.size = 0
        self.rejected: list[Row] = []
        self.counts = Counter[str]()

    def run(self) -> Totals:
        job = self.job
        self._read()
        self._trim()
        self._find_copies("copies", self._staying(), near="near_duplicate" not in job.keep)
        totals, stride = Totals(self.names, self._reasons()), max(EXCERPT, self.size // _EXCERPTS)
        for tally in self._each("Writing", partial(job.write, self.corpus.is_chat, stride)):
            totals.add(tally)
        return totals

    def _read(self) -> None:
        sizes = [sum(span.size for span in piece.spans) for piece in self.pieces]
        allowed = self.job.options.max_bad
        for receipt in in_order("Cleaning", self.job.read, self.pieces, sizes, self.pool):
            for bad in map(Bad._make, receipt["rejected"]):
                if len(self.rejected) == allowed:
                    raise too_many_bad(self.corpus.files[bad.file].name, *bad[1:3], allowed)
                self.rejected.append(bad._asdict() | {"file": self.names[bad.file]})
            self.counts.update(empty=receipt["empty"], divided=receipt["divided"])
            for name, documents, size in receipt["parts"]:
                part = Part(name, len(self.parts), self.documents, documents, self.size, size)
                self.parts.append(part)
                self.documents, self.size = self.documents + documents, self.size + size
        if not self.parts:
            raise nothing_to_read(self.corpus.name, self.corpus.options)

    def _trim(self) -> None:
        """Boilerplate goes before copies are judged: it makes texts alike that are not."""
        job = self.job
        outer = (job.marks(part)["outer"].combine_chunks().flatten() for part in self.parts)
        if not self._recur("outer", outer):
            return
        framed = (_compared(part, *job.framed(part)) for part in self.parts)
        self._find_copies("early-copies", framed, near=True)
        list(self._each("Finding boilerplate", job.list_lines))
        lines = (read_table(job.path("lines", part))["hash"] for part in self.parts)
        if self._recur("boilerplate", lines):
            list(self._each("Trimming", job.trim))

    def _recur(self, kind: str, hashes: Iterable[pa.Array]) -> bool:
        """Store those that recur. Returns whether there are any."""
        if not (path := self.job.path(kind)).exists():
            times = max(_FEWEST_REPEATS, round(_LEAST_SHARE * self.documents))
            write_table(path, recurring(hashes, times, self.scratch))
        return len(read_table(path)) > 0

    def _staying(self) -> Iterator[pa.Table]:
        """A document that goes for another reason must not take its copies with it."""
        for part in self.parts if "duplicate" not in self.job.keep else ():
            marks = self.job.marks(part)
            yield _compared(part, marks, np.flatnonzero(marks["removal"].is_null().to_numpy()))

    def _find_copies(self, kind: str, tables: Iterable[pa.Table], *, near: bool) -> None:
        if self.job.path(kind, self.parts[-1]).exists():
            return
        with copies_among(tables, self.documents, self.scratch, near=near) as between:
            for part in self.parts:
                copies = between(part.first_id, part.first_id + part.documents)
                write_table(self.job.path(kind, part), copies)

    def _each(self, title: str, task: Callable[[Advance, Part], R]) -> Iterator[R]:
        return in_order(title, task, self.parts, [part.size for part in self.parts], self.pool)

    def _reasons(self) -> list[str]:
        job = self.job
        applies = {
            "duplicate": "duplicate" not in job.keep,
            "near_duplicate": {"duplicate", "near_duplicate"}.isdisjoint(job.keep),
            "quality": "quality" not in job.keep,
            "language": job.languages,
            "contaminated": job.phrases,
            "filtered": job.options.where,
        }
        return [reason for reason, is_on in applies.items() if is_on]

    def finish(self, totals: Totals) -> None:
        """Gather the lists. The figures are the last file to be written."""
        job, out = self.job, self.job.out
        for kind in ("removed", "trimmed"):
            with (out / f"{kind}.jsonl").open("wb") as file:
                for part in self.parts:
                    file.write(job.path(kind, part).read_bytes())
        write_whole(out / REJECTED, json_lines(self.rejected))
        own = {PART.format(part.number) for part in self.parts}
        for path in list(out.iterdir()):  # An attempt on another text may have left some.
            if _PART_FILE.fullmatch(path.name) and not (path.name in own and path.stat().st_size):
                remove_file(path)
        languages = Counter(map(rules.language_of, totals.excerpts))
        figures = totals.figures(languages) | self.counts | {"rejected": len(self.rejected)}
        title = ", ".join(for_sharing(self.corpus.name.split(", ")))
        write_whole(out / REPORT, page(title, figures, totals, self.rejected).encode())
        write_json(out / CLEANED, {"made_from": job.key} | figures)


def _compared(part: Part, marks: pa.Table, rows: np.ndarray) -> pa.Table:
    """Of some rows, those that may be copies, with their ids."""
    table = marks.take(rows).append_column("id", pa.array(part.first_id + rows))
    return table.filter(table["digest"].is_valid())


def _advise(corpus: Corpus, folder: UPath, figures: Figures) -> None:
    report_rejected(folder, figures["rejected"])
    if figures["divided"]:
        log.info("Documents of over %s characters were divided.", f"{LONGEST:,}")
    is_plain = corpus.options.split == "file" and any(s.format == "text" for s in corpus.spans)
    if is_plain and (figures["documents"] == 1 or figures["divided"]):
        log.warning(
            "a plain text file is one document, and copies are found only between documents. "
            "If its paragraphs or its lines are the documents, give --split blank_line or line."
        )
    if not figures["kept"]:
        log.warning("no document is left. %s says why.", folder / REPORT)


class Forecast(NamedTuple):
    """What the default rules would do, in shares of the bytes."""

    sampled: float
    removed: dict[str, float]
    """Of the sample, by reason."""
    unseen: float
    """More of the whole corpus that may be copies, though the sample lacks their originals."""


def forecast(corpus: Corpus, text_bytes: float) -> Forecast:
    """From the starts of evenly spread pieces of a corpus, which has about `text_bytes`."""
    pieces, most = _pieces(corpus), None
    if text_bytes > _SAMPLE_BYTES:
        pieces = evenly_spread(pieces, _SAMPLE_PIECES)
        most = _SAMPLE_BYTES // len(pieces)
    with tempfile.TemporaryDirectory() as name, threads(1) as pool:
        folder = locate(name)
        (folder / CLEANING).mkdir()
        job = Job(folder, "sample", corpus.options, most_characters=most)
        cleaning = _Cleaning(job, corpus, pieces, pool)
        totals = cleaning.run()
        pairs = _distant_pairs(job, cleaning.parts)
    figures = totals.figures(Counter())
    size = max(1, figures["bytes"])
    lost: Counter[str] = Counter(figures["removed_bytes"]) + Counter(figures["trimmed_bytes"])
    sampled = min(1, size / text_bytes) if most else 1
    # A sample with a share p of the text has p² of such pairs: p of their share. A few may be luck.
    surely = sum(sorted(pairs)[:-3]) / size
    unseen = min(surely * (1 / sampled - 1), max(0, 0.5 - lost.total() / size))
    return Forecast(sampled, {reason: n / size for reason, n in lost.most_common()}, unseen)


def _distant_pairs(job: Job, parts: Sequence[Part]) -> list[int]:
    """The size of each copy that is the only one of a document elsewhere in the corpus."""
    copies: list[tuple[Part, dict[str, Any], int]] = []
    for part in parts:
        sizes, rows = job.marks(part)["bytes"].to_pylist(), read_table(job.path("copies", part))
        copies += [(part, row, sizes[row["id"] - part.first_id]) for row in rows.to_pylist()]
    counts = Counter(row["original"] for _, row, _ in copies)
    return [
        size
        for part, row, size in copies
        if row["original"] < part.first_id and counts[row["original"]] == 1
    ]
