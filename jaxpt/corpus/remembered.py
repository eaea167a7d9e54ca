"""A survey is kept, so that text that has not changed since is not read again to hash it."""

import time
from contextlib import suppress
from pathlib import Path

import orjson
from upath import UPath

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.formats import text_files
from jaxpt.corpus.inputs import Input, Listing
from jaxpt.corpus.survey import Corpus, Span, digest_of, survey_files
from jaxpt.system.files import is_local, write_whole

# A file that changed so lately might change again with no new time to show for it.
_SETTLED_SECONDS = 2


def remembered_survey(listing: Listing, options: ReadOptions, cache: UPath) -> Corpus:
    files = text_files(listing, options)
    versions = [_version(file) for file in files]
    if None in versions:
        return survey_files(listing.name, files, options)
    places = [ascii(str(file.path.absolute())) for file in files]
    settings = (options.format, list(files[0].rules), Span._fields)
    path = cache / "surveys" / f"{digest_of((), options, settings, ascii(listing.name), places[0])}"
    state = digest_of((), options, places, versions, [file.size for file in files])
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError, LookupError):
        content, _, checksum = path.read_bytes().rpartition(b"\n")
        if checksum.decode() == digest_of((), options, state, content.decode()):
            piece_bytes, rows = orjson.loads(content)
            spans = [Span(number, files[number], *rest) for number, *rest in rows]
            return Corpus(listing.name, files, spans, options, piece_bytes)
    corpus = survey_files(listing.name, files, options)
    rows = [(span.number, *span[2:]) for span in corpus.spans]
    content = orjson.dumps([corpus.piece_bytes, rows])
    with suppress(OSError):  # A cache that is only read still serves.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content + f"\n{digest_of((), options, state, content.decode())}".encode())
    return corpus


def _version(file: Input) -> str | None:
    """It changes whenever the content does. None if there is no such thing."""
    if not is_local(file.path):
        return file.version
    found = Path(file.path.path).stat()
    # Unlike the time of modification, the time of change cannot be set back.
    is_settled = time.time() - found.st_ctime > _SETTLED_SECONDS
    return f"{found.st_mtime_ns} {found.st_ctime_ns}" if is_settled else None
