"""What jaxpt tells others: messages and progress bars, with libraries' errors put plainly.

Messages go to stderr, and users' text stays text in them. Whatever is stored or shown goes through
`without_secrets`. What is made to be handed on, such as a report or a manifest, goes through
`for_sharing`. A run's own config keeps its paths, to resume by.
"""

import errno
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar
from urllib.parse import parse_qsl

from rich.console import Console
from rich.progress import Progress, ProgressColumn

from jaxpt.errors import TransientError

T = TypeVar("T")

REDACTED = "REDACTED"

_USER = re.compile(
    r"""(?ix)
    (?<=://) [^\s/:\[]* : (?!:|\d*[/?]) (?: [^\s/]* | [^\s@]* ) (?=@)  # NAME:PASSWORD, but no port.
    | (?: (?<=http://) | (?<=https://) ) [^\s/?]+ (?=@)  # A token. In hf://, it would be a name.
    """
)
# Outside HTTP, a ? is a glob's. Punctuation at the end belongs to the sentence around the URL.
_QUERY = re.compile(r"""(?i)(https?://(?:(?!://)[^\n?])*\?)(\S*[^\s.,:;'")\]}])""")
# Every service has its own name for a signature, so it is the harmless keys that are listed.
_HARMLESS_KEYS = {"alt", "dl", "download", "format", "raw", "ref", "revision", "version"}
_LOCAL = re.compile(r"/|~[^/]*/|\.\./|(file|local)://")
_PATH_IN_PROSE = re.compile(
    r"""(?x)
    (?: file:// | (?<![\w/.~]) (?: ~[\w.-]*/ | \.\./ | /[\w.-]+/ (?=[\w.]) | [A-Za-z]:\\ ) )
    [^\s"'`<>()\[\]{}]*
    """
)
# The keys of the Hub, GitHub, Slack, the model providers, AWS and Google are known by their starts.
_KEY = re.compile(r"\b(?:(?:hf_|gh[a-z]_|github_pat_|xox[a-z]-|sk-|AIza)[\w-]{20,}|AKIA\w{16})")
_FAILING_DISK = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOTCONN)


# Messages


class _Unfailing:
    """A stream whose reader may go away, as `tee` does at Ctrl-C, or a terminal with its ssh."""

    def __init__(self, name: str):
        self._name = name

    @property
    def _stream(self) -> IO[str]:
        stream = getattr(sys, self._name)  # A progress bar puts a proxy in its place.
        return getattr(stream, "rich_proxied_file", stream)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BlockingIOError:
            pass
        except OSError:  # What is still buffered would fail again at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def flush(self) -> None:
        """Each write has done so."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        stderr.print(prefix + printable(record.getMessage()))


def _redact(record: logging.LogRecord) -> bool:
    """On the logger, so that it holds for every handler."""
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


log = logging.getLogger("jaxpt")
log.addFilter(_redact)
log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False

_stderr: Any = _Unfailing("stderr")
stderr = Console(file=_stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    """A line on stdout, from a command whose work counts whether or not anyone reads it."""
    _Unfailing("stdout").write(f"{printable(text)}\n")


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    """A bar that shows only on a terminal, below the messages, and leaves nothing behind."""
    hidden = not (stderr.is_terminal and log.isEnabledFor(logging.INFO))
    return Progress(*columns, console=stderr, transient=True, disable=hidden, refresh_per_second=2)


@contextmanager
def optional(name: str) -> Iterator[None]:
    """For work that a run can do without. Its failure is a warning."""
    try:
        yield
    except Exception as error:  # Whatever another program's client may raise.
        log.warning("%s failed, so training goes on without it: %r", name, error)


@contextmanager
def without_repeats() -> Iterator[None]:
    """Within this, each message is given once."""
    said = Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def adopt_warnings(library: str) -> None:
    """Show a library's warnings in our log, a line each, and on every host."""

    def forward(record: logging.LogRecord) -> bool:
        # A failed write is also raised, and gets its one message then.
        if not disk_fault(logging.Formatter().format(record)):
            message = (library, gist(record.getMessage()))
            log.handle(log.makeRecord(log.name, logging.WARNING, "", 0, "%s: %s", message, None))
        return False

    logging.getLogger(library).addFilter(forward)


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"


def count(number: float) -> str:
    """To three digits, as in 1.25M."""
    rounded = float(f"{number:.3g}")
    for unit, length in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= length:
            return f"{rounded / length:g}{unit}"
    return f"{number:.0f}"


def size(count: float) -> str:
    """A number of bytes."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


# Secrets in URLs, and this machine's paths


def without_secrets(value: T) -> T:
    """A text or JSON value, with each URL's user, password and signed query replaced."""
    return _with_each_text(value, _redacted)


def is_redacted(url: str) -> bool:
    return f"://{REDACTED}@" in url or url.endswith(f"?{REDACTED}")


def for_sharing(value: T) -> T:
    """Without secrets, and with each local path cut to the end that tells it from the others.

    A path that stays within the working folder says nothing of the machine, and is kept.
    """
    texts: list[str] = []
    _with_each_text(value, texts.append)
    short = _short_names(set(filter(_LOCAL.match, texts)))
    return _with_each_text(value, lambda text: _redacted(short.get(text, text)))


def prose_for_sharing(text: str) -> str:
    """Without secrets, access keys or local paths, all of which a model may have learned."""
    return _PATH_IN_PROSE.sub("...", _KEY.sub(REDACTED, _redacted(text)))


def _redacted(text: str) -> str:
    def query(found: re.Match[str]) -> str:
        keys = {key.lower() for key, _ in parse_qsl(found[2], keep_blank_values=True)}
        return found[0] if keys <= _HARMLESS_KEYS else found[1] + REDACTED

    return _QUERY.sub(query, _USER.sub(REDACTED, text)) if "://" in text else text


def _short_names(paths: set[str]) -> dict[str, str]:
    parts = {path: tuple(re.findall("[^/]+", path)) for path in paths}
    ends: dict[tuple[str, ...], tuple[str, ...]] = {}
    left, depth = set(parts.values()), 0
    while left:
        depth += 1
        users = Counter(names[-depth:] for names in left)
        ends |= {names: names[-depth:] for names in left if users[names[-depth:]] == 1}
        left -= ends.keys()
    return {path: "/".join(["...", *ends[names]]) for path, names in parts.items()}


def _with_each_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        # Prompts are the user's prose, whatever they look like.
        kept = {"prompts"} if isinstance(value.get("prompts"), list | tuple) else set()
        return {k: v if k in kept else _with_each_text(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_with_each_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


# Libraries' errors that have no class of their own, and so are recognised by their text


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
