"""YAML 1.2 in and out, with the line of every key."""

import io
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system.files import read_text

Key = tuple[str, ...]

MAX_CHARACTERS = 256 * 1024
MAX_VALUES = 20_000  # With aliases expanded.
MAX_DEPTH = 20


@dataclass(frozen=True)
class Parsed:
    value: Any
    lines: dict[Key, int]


def config_text(path: UPath) -> str:
    """A file that may be a config. One that is far too large is not read."""
    if path.is_file() and path.stat().st_size > MAX_CHARACTERS:
        raise UserError(f"{path}: over {MAX_CHARACTERS:,} bytes, so it is not a config.")
    return read_text(path)


def parse_yaml(text: str, name: str, *, duplicate_keys: bool = False) -> Parsed:
    """Parse `text`. An error names `name` and the line."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{name}: over {MAX_CHARACTERS:,} characters, so it is not a config.")
    yaml = YAML(typ="safe", pure=True)
    if duplicate_keys:  # The last value counts, as in PyYAML. ruamel's own option keeps the first.
        yaml.constructor.check_mapping_key = lambda *_: True
    try:
        lines: dict[Key, int] = {}
        _note_lines(yaml.compose(text), (), lines)
        return Parsed(yaml.load(text), lines)
    except RecursionError:
        limits = f"{MAX_DEPTH} levels or {MAX_VALUES:,} values"
        raise UserError(f"{name}: holds more than {limits}, so it is not a config.") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = " Indent with spaces, not tabs." if "\\t" in problem else ""
        place = f"{name}:{mark.line + 1}" if mark else name
        raise UserError(f"{place}: invalid YAML: {problem[:200]}.{fix}") from None


def _note_lines(node: Node | None, key: Key, lines: dict[Key, int]) -> None:
    if len(key) > MAX_DEPTH or len(lines) > MAX_VALUES:
        raise RecursionError
    children = []
    if isinstance(node, MappingNode):
        children = [(str(name.value), name, child) for name, child in node.value]
    elif isinstance(node, SequenceNode):
        children = [(str(index), child, child) for index, child in enumerate(node.value)]
    for name, marked, child in children:
        lines[*key, name] = marked.start_mark.line + 1
        _note_lines(child, (*key, name), lines)


def flatten(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        is_section = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def to_yaml(value: dict[str, Any]) -> str:
    yaml = YAML(pure=True)
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()
