"""What a reader finds in a file: documents, and the lines or rows that hold none."""

from typing import NamedTuple

_KEPT_BYTES = 4096  # Of a bad record, in rejected.jsonl.
_NOT_UTF8 = "is not UTF-8. If the file is Windows-1252, convert it with `iconv -f CP1252 -t UTF-8`"


class Document(NamedTuple):
    """A document, or a fragment of one that is too long to hold at once."""

    file: int
    line: int
    text: str
    first: bool = True
    last: bool = True


class Bad(NamedTuple):
    """A line or a row that holds no document."""

    file: int
    line: int
    cause: str
    record: str


Record = Document | Bad


def bad_record(file: int, line: int, cause: str, record: bytes) -> Bad:
    return Bad(file, line, cause, record[:_KEPT_BYTES].decode(errors="backslashreplace"))


def encoding_fault(record: bytes) -> str | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        return f"byte {record[error.start]:#04x} {_NOT_UTF8}"
    return None


def no_such_key(key: str, keys: list[str]) -> str:
    names = ", ".join(name[:60] for name in keys[:30]) or "none"
    return f'there is no "{key}" (choose with --text-key, or text_key, among: {names})'
