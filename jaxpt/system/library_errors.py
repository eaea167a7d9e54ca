"""Libraries' errors that have no class of their own, and so are recognised by their text."""

import errno
import re

from jaxpt.errors import TransientError
from jaxpt.system.redaction import without_secrets

_FAILING_DISK = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOTCONN)


def is_out_of_memory(error: BaseException) -> bool:
    """On the host or on a device, while compiling or running."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def is_lost_host(error: BaseException) -> bool:
    """Whether a failed computation is a collective's complaint about its other end."""
    return bool(re.search(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED", str(error)))


def is_late_write(error: BaseException | None) -> bool:
    """Whether this is one of TensorStore's writes, ending after Orbax has given up on the save."""
    return str(error) == "Event loop is closed"


def is_transient(error: BaseException | None) -> bool:
    """Whether the disk or the network failed in a way that may pass."""
    if error is None or disk_fault(error):
        return False
    statuses = "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED"
    words = "Input/output error|Stale file handle|Too many open files|Could not connect to"
    return (
        isinstance(error, TransientError | ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in _FAILING_DISK
        or bool(re.search(rf"({statuses}):|{words}|\b(429|50[0234]) [A-Z]", str(error)))
        or is_transient(error.__cause__ or error.__context__)
    )


def is_unreachable(error: BaseException | None) -> bool:
    """Whether a read failed in the disk or the network, and so says nothing about the content."""
    if error is None:
        return False
    absent = FileNotFoundError | NotADirectoryError | IsADirectoryError
    refusals = "(EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED):|Permission denied"
    return (
        is_transient(error)
        or (isinstance(error, OSError) and not isinstance(error, absent))
        or bool(re.search(refusals, str(error)))
        or is_unreachable(error.__cause__ or error.__context__)
    )


def least_vocabulary(error: BaseException) -> int | None:
    """The size that SentencePiece asks for, if a text has more characters than it had room for."""
    found = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
    return int(found[1]) if found else None


def disk_fault(error: BaseException | str) -> str | None:
    """The operating system's own words, if the disk is full or may not be written."""
    found = re.search(r"No space left on device|Disk quota exceeded|Permission denied", str(error))
    return found[0] if found else None


def gist(error: BaseException | str) -> str:
    """One of Orbax's or TensorStore's long messages, in a line."""
    message = without_secrets(str(error))  # A URL that has been cut is no longer recognised.
    first = re.split(r" \[|\n", message)[0] or type(error).__name__
    # The kind of fault comes first, and the cause last.
    return disk_fault(error) or (first if len(first) <= 200 else f"{first[:60]}...{first[-137:]}")
