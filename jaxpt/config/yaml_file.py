"""YAML 1.2 in and out, with the line of every key."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system.files import read_text

Key = tuple[str, ...]

MAX_CHARACTERS = 256 * 1024
MAX_VALUES = 20_000  # With aliases expanded.
MAX_DEPTH = 20
_LIMITS = f"{MAX_CHARACTERS:,} characters, {MAX_DEPTH} levels or {MAX_VALUES:,} values"


class Parsed(NamedTuple):
    value: Any
    lines: dict[Key, int]


def config_text(path: UPath) -> str:
    """A file that may be a config. One that is far too large is not read."""
    if path.is_file() and path.stat().st_size > MAX_CHARACTERS:
        raise UserError(f"{path}: over {MAX_CHARACTERS:,} bytes, so it is not a config.")
    return read_text(path)


def parse_yaml(text: str, name: str, *, duplicate_keys: bool = False) -> Parsed:
    """Parse `text`. An error names `name` and the line."""
    too_large = UserError(f"{name}: holds more than {_LIMITS}, so it is not a config.")
    if len(text) > MAX_CHARACTERS:
        raise too_large
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1  # It counts the whole document as a level.
    lines: dict[Key, int] = {}
    try:
        for key, line, node in _walk(root := yaml.compose(text)):
            if len(key) > MAX_DEPTH or len(lines) > MAX_VALUES:
                raise too_large
            lines[key] = line
            if duplicate_keys and isinstance(node, MappingNode):
                # The last value counts, as in PyYAML. ruamel's own option keeps the first.
                node.value = list({str(pair[0].value): pair for pair in node.value}.values())
        return Parsed(root and yaml.constructor.construct_document(root), lines)
    except MaxDepthExceededError:
        raise too_large from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = " Indent with spaces, not tabs." if "\\t" in problem else ""
        place = f"{name}:{mark.line + 1}" if mark else name
        raise UserError(f"{place}: invalid YAML: {problem[:200]}.{fix}") from None


def _walk(node: Node, key: Key = (), line: int = 1) -> Iterator[tuple[Key, int, Node]]:
    """Every node with its key and the key's line, parents first, and aliases expanded."""
    yield key, line, node
    if isinstance(node, MappingNode):
        for name, child in node.value:
            yield from _walk(child, (*key, str(name.value)), name.start_mark.line + 1)
    elif isinstance(node, SequenceNode):
        for index, child in enumerate(node.value):
            yield from _walk(child, (*key, str(index)), child.start_mark.line + 1)


def flatten(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        is_section = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def to_yaml(value: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.width, yaml.default_flow_style = 4096, False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text := io.StringIO())
    return text.getvalue()
