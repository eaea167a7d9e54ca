"""What is kept out of anything that others may see: secrets in URLs, and this machine's paths.

Whatever is stored or shown goes through `without_secrets`. What is made to be handed on, such as a
report or a manifest, goes through `for_sharing`. A run's own config keeps its paths, to resume by.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl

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
    """Prompts are the user's prose, whatever they look like."""
    if isinstance(value, dict):
        return {
            key: each if _are_prompts(key, each) else _with_each_text(each, change)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_each_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _are_prompts(key: str, value: Any) -> bool:
    return key == "prompts" and isinstance(value, list | tuple)
