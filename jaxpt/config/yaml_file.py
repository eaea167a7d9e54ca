"""YAML 1.2 in and out, with the line of every key."""

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system.files import read_text

Key = tuple[str, ...]

# Each limit holds with the aliases expanded.
MAX_CHARACTERS = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 20
_LIMITS = f"{MAX_CHARACTERS:,} characters, {MAX_DEPTH} levels or {MAX_VALUES:,} values"
_NOT_TEXT = {f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "timestamp")}


class Parsed(NamedTuple):
    value: Any
    lines: dict[Key, int]


def config_text(path: UPath) -> str:
    """A file that may be a config. One that is far too large is not read."""
    if path.is_file() and path.stat().st_size > MAX_CHARACTERS:
        raise UserError(f"{path}: over {MAX_CHARACTERS:,} bytes, so it is not a config.")
    return read_text(path)


def parse_yaml(
    text: str,
    name: str,
    is_text: Callable[[Key], bool] = lambda _: False,
    *,
    duplicate_keys: bool = False,
) -> Parsed:
    """Parse `text`. An error names `name` and the line.

    A key stays as it was typed, be it `1.10` or `007`. So does a value at a key that `is_text`,
    unless it is null.
    """
    too_large = UserError(f"{name}: holds more than {_LIMITS}, so it is not a config.")
    if len(text) > MAX_CHARACTERS:
        raise too_large
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1  # It counts the whole document as a level.
    lines: dict[Key, int] = {}
    characters = 0
    try:
        for count, (key, line, node) in enumerate(_walk(root := yaml.compose(text))):
            if key:
                lines[key] = line
            if isinstance(node, ScalarNode):
                characters += len(node.value) + len("".join(key[-1:]))
                if node.tag in _NOT_TEXT and is_text(key):
                    node.tag = "tag:yaml.org,2002:str"
            elif duplicate_keys and isinstance(node, MappingNode):
                # The last value counts, as in PyYAML. ruamel's own option keeps the first.
                node.value = list({_name(pair[0]): pair for pair in node.value}.values())
            if len(key) > MAX_DEPTH or count > MAX_VALUES or characters > MAX_CHARACTERS:
                raise too_large
        return Parsed(root and yaml.constructor.construct_document(root), lines)
    except MaxDepthExceededError:
        raise too_large from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = " Indent with spaces, not tabs." if "\\t" in problem else ""
        if no_break := text.count("\xa0"):
            fix += f" It has no-break spaces ({no_break}), which YAML does not take for spaces."
        place = f"{name}:{mark.line + 1}" if mark else name
        raise UserError(f"{place}: invalid YAML: {problem[:200]}.{fix}") from None


def _walk(node: Node, key: Key = (), line: int = 1) -> Iterator[tuple[Key, int, Node]]:
    """Every node with its key and the key's line, parents first, and aliases expanded."""
    yield key, line, node
    if isinstance(node, MappingNode):
        for name, child in node.value:
            yield from _walk(child, (*key, _name(name)), name.start_mark.line + 1)
    elif isinstance(node, SequenceNode):
        for index, child in enumerate(node.value):
            yield from _walk(child, (*key, str(index)), child.start_mark.line + 1)


def _name(key: Node) -> str:
    if not isinstance(key, ScalarNode):
        problem = "a key must be a name, not a list or a block"
        raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
    if key.tag in _NOT_TEXT:
        key.tag = "tag:yaml.org,2002:str"
    return key.value


def flatten(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        is_section = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def to_yaml(value: Any, *, one_line: bool = False) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.width, yaml.default_flow_style = MAX_CHARACTERS, one_line
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text := io.StringIO())
    return text.getvalue()
