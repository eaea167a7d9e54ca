"""Which of a listing's files hold text, and in what format; or what they hold instead."""

import codecs
import re
from collections import Counter

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.blocks import decompressed, open_stored
from jaxpt.corpus.inputs import OTHER_SUFFIXES, TABLES, Input, Listing
from jaxpt.corpus.listing import report_skipped
from jaxpt.corpus.signatures import refuse_other_content
from jaxpt.corpus.tables import ARROW_FILE, ARROW_STREAM, has_column
from jaxpt.errors import UserError
from jaxpt.system.console import log

_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*,')
_NOT_JSON_LINES = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")
_OTHER_FILES = (
    "To read such files, name them with a glob or set the format. An archive must be unpacked, "
    "and a PDF or a Word file converted to text."
)


def text_files(listing: Listing, options: ReadOptions) -> list[Input]:
    """The files to read as text. Those that a folder holds for another purpose are named."""
    files = listing.files
    if options.format == "auto":
        files = list(filter(_may_be_text, files))
        files = _without_side_tables(files, options.text_key)
    names = {file.name for file in files}
    others = [file for file in listing.files if file.name not in names]
    report_skipped(*listing.skipped, *(file.name for file in others))
    kinds = Counter[str]()
    for file in others:
        kinds[file.suffix] += file.size
    most = ", ".join(suffix for suffix, _ in kinds.most_common(3))
    if not files:
        only = f", only {most} files. {_OTHER_FILES}" if others else " to read. Name its files."
        raise UserError(f"{listing.name}: holds no text, JSON Lines or table{only}")
    if kinds.total() > sum(file.size for file in files):
        log.warning("most of %s is skipped: its %s files. %s", listing.name, most, _OTHER_FILES)
    return files


def format_of(file: Input, options: ReadOptions) -> str:
    """What a file holds, going by the options, its name and its first bytes."""
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        head = stream.read(1 << 16).removeprefix(codecs.BOM_UTF8)
    named = file.named_format if options.format == "auto" else options.format
    refuse_other_content(file, head)
    if head.startswith(b"PAR1\x15"):
        named = "parquet"
    elif head.startswith(ARROW_FILE) or (head.startswith(ARROW_STREAM) and b"\0" in head[:8]):
        named = "arrow"
    if named in ("parquet", "arrow"):
        if file.compression:
            raise UserError(f"{file.name}: this format is read only as it is. Decompress the file.")
        return named
    _require_utf8(file, head)
    if options.format == "auto" and _is_json(head):
        if named == "text":
            raise UserError(
                f"{file.name}: is named as plain text but holds JSON. "
                "Set the format to jsonl, or to text if the JSON itself is to be learned."
            )
        named = "jsonl"
    if named == "jsonl" and (found := _NOT_JSON_LINES.match(head)):
        strings = re.match(rb'\s*\[\s*"', head)
        program = "." if found[1] != b"[" else ".[] | {text: .}" if strings else ".[]"
        raise UserError(
            f"{file.name}: is not JSON Lines, which has one whole object on each line. Convert it "
            f"with `jq -c '{program}'`, or leave it out by naming the other files with a glob."
        )
    return named or "text"


def _may_be_text(file: Input) -> bool:
    """A title such as `Mrs. Dalloway` has no extension, though it seems to."""
    if file.chosen or file.named_format or not file.suffix:
        return True
    if file.suffix in OTHER_SUFFIXES or file.rules.lists_by_name:
        return False
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        head = stream.read(1 << 12)
    # Text in another encoding is refused later, with its cause.
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return is_wide or not re.search(rb"[\x00-\x08\x0e-\x19]", head)


def _without_side_tables(files: list[Input], key: str) -> list[Input]:
    """Among other text, a table counts only if it has the column and is not another file's twin."""
    stems = {file.stem for file in files if file.suffix not in TABLES}

    def counts(file: Input) -> bool:
        if file.chosen or file.suffix not in TABLES:
            return True
        return file.stem not in stems and has_column(file, key)

    return list(filter(counts, files)) or files  # With nothing else, the reader lists the columns.


def _require_utf8(file: Input, head: bytes) -> None:
    start = head[:128]
    marked = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not marked and b"\0" not in start:
        return
    for encoding in ("UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE"):
        text = start.decode(encoding, "replace")
        mostly_ascii = 2 * len(re.findall(r"[ -~\r\n]", text)) > len(text)
        if mostly_ascii or text.startswith("\ufeff"):
            raise UserError(
                f"{file.name}: is {encoding}. Save it as UTF-8, for example with "
                f"`iconv -f {encoding} -t UTF-8`, or leave it out."
            )
    line = start.count(b"\n", 0, start.index(b"\0")) + 1
    raise UserError(
        f"{file.name}:{line}: holds a NUL byte. If the file is UTF-8 text, take those out with "
        "`tr -d '\\0'`. If it is not text, leave it out."
    )


def _is_json(head: bytes) -> bool:
    """Whether a file starts as JSON does or, if its start is broken, half of its lines do."""
    return bool(_JSON.match(head)) or 0 < head.count(b"\n") <= 2 * head.count(b'\n{"')
