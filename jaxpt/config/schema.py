"""What the schema expects at a key."""

from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxpt.config.run import Config
from jaxpt.config.yaml_file import Key

SOURCES = ("data", "sources")
CORPORA = (SOURCES, ("eval", "sets"))
"""The keys that hold corpora by name, where a bare path will do for one."""


def type_at(key: Key) -> Any:
    """The type of a key's value, leaving null aside. None if there is no such key."""
    kind: Any = Config
    for name in key:
        if get_origin(kind) in (dict, tuple):  # `name` is a source's name, or an index.
            kind = get_args(kind)[1 if get_origin(kind) is dict else 0]
        else:
            field = getattr(kind, "model_fields", {}).get(name)
            kind = field and field.annotation
        while type(None) in get_args(kind) or get_origin(kind) is Annotated:
            kind = get_args(kind)[0]
    return kind


def fields_at(key: Key) -> dict[str, FieldInfo]:
    """The keys of the section at `key`. Anything else has none."""
    return getattr(type_at(key), "model_fields", {})


def is_text(key: Key) -> bool:
    """Whether a lone value here is a name, a path or a prompt, even if it looks like a number."""
    return type_at(key) is str or key in (("extends",), *CORPORA) or key[:-1] in CORPORA
