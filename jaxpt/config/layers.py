"""The layers of a config, merged: a file or a recipe, what it extends, and KEY=VALUE overrides."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

from upath import UPath

from jaxpt.config.run import CORPORA, Config, fields_at, is_text, type_at, valid_config
from jaxpt.config.yaml_file import MAX_DEPTH, Key, Parsed, config_text, parse_yaml
from jaxpt.errors import UserError
from jaxpt.system.files import locate

GivenIn = Callable[[UPath], dict[str, Any]]
"""Reads the keys that the run in a folder was given."""

_PACKAGE = Path(__file__).parent.parent
_COMMAND_LINE = "command line"

_BUDGETS: list[Key] = [("train", key) for key in ("steps", "tokens", "epochs")]
_DISPLACES: dict[Key, list[Key]] = {
    **dict.fromkeys(_BUDGETS, _BUDGETS),
    ("tokenizer", "path"): [("tokenizer", "vocab_size")],
    ("tokenizer", "vocab_size"): [("tokenizer", "path"), ("tokenizer", "end_token")],
    ("init_from",): [
        ("model",),
        *(("tokenizer", key) for key in ("path", "vocab_size", "end_token")),
    ],
}
"""The keys of earlier layers that setting a key drops."""


def recipes() -> dict[str, Path]:
    # A wheel holds the folder inside the package; a checkout, beside it.
    home = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted(home.glob("configs/*.yaml"))}


@dataclass
class MergedKeys:
    """A config before it is checked: the layers so far, and where each key was set."""

    name: str
    keys: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    given_in: GivenIn | None = None
    """Without it, every key of a run's config.yaml counts as given."""
    stored: dict[str, Any] = field(default_factory=dict)
    """The run's config.yaml that is the first layer, until another `init_from` replaces it."""
    displaced_model: Any = None
    """The `model` that `init_from` has dropped."""
    missing: str | None = None
    """The message for a file that should have been a layer, and was not found."""

    def place(self, key: Key) -> str:
        """Where a key was set; failing that, its section; failing that, the file."""
        while key and key not in self.places:
            key = key[:-1]
        return self.places.get(key, self.name)

    def mistake(self, key: Key, message: str) -> str:
        return f"{self.place(key)}: {'.'.join(key)}: {message}"

    def config(self) -> Config | None:
        return valid_config(self.keys)

    def apply(self, settings: list[tuple[Key, Any]]) -> None:
        """Lay one file's settings, or the command line's, over what is there."""
        for key in _keys_set_by(settings):
            if key in (("init_from",), ("branch_from",)):
                for origin in ("init_from", "branch_from"):
                    if self.keys.get(origin) == self.stored.get(origin):
                        self.remove((origin,))  # It tells how that run began, not this one.
            if key == ("init_from",):
                self.displaced_model, self.stored = self.keys.get("model", self.displaced_model), {}
            for other in _DISPLACES.get(key, []):
                self.remove(other)
        for key, value in settings:
            self.keys = self._put(self.keys, key, 0, value)

    def remove(self, key: Key) -> None:
        """Forget a top-level key, or a key of a top-level section."""
        section = self.keys.get(key[0]) if key[1:] else self.keys
        if isinstance(section, dict):
            section.pop(key[-1], None)

    def _put(self, old: Any, key: Key, depth: int, value: Any) -> Any:
        """A copy of `old`, which stands at `key[:depth]`, with `value` laid in at `key`.

        Nothing is changed in place, because a YAML alias makes two keys share one value.
        """
        if depth < len(key):
            if get_origin(type_at(key[:depth])) is tuple and key[depth].isdecimal():
                return self._put_in_list(old, key, depth, value)
            section = old if isinstance(old, dict) else {}
            name = key[depth]
            return {**section, name: self._put(section.get(name), key, depth + 1, value)}
        value = _long_form(key, value)
        is_replaced_whole = key == ("tokenizer",) or get_origin(type_at(key)) is dict
        if is_replaced_whole or not isinstance(value, dict):
            return value
        for name, inner in value.items():
            old = self._put(old, (*key, str(name)), depth, inner)
        return {} if old is None else old

    def _put_in_list(self, old: Any, key: Key, depth: int, value: Any) -> list[Any]:
        """The index after the last one adds an item."""
        default = fields_at(key[: depth - 1])[key[depth - 1]].default
        items = list(old if isinstance(old, list | tuple) else default or ())
        if len(key[depth]) > 9 or (index := int(key[depth])) > len(items):
            after = ".".join([*key[:depth], str(len(items))])
            raise UserError(self.mistake(key, f"items count from 0, and the next one is {after}."))
        item = items[index] if index < len(items) else None
        items[index : index + 1] = [self._put(item, key, depth + 1, value)]
        return items


def _keys_set_by(settings: list[tuple[Key, Any]]) -> Iterator[Key]:
    for key, value in settings:
        if key == ("train",) and isinstance(value, dict):
            yield from (("train", name) for name in value if value[name] is not None)
        elif value is not None:
            yield key


def _long_form(key: Key, value: Any) -> Any:
    """Spell out a bare path, so that a later `data.sources.main.split=line` has a place to go."""
    if key in CORPORA and isinstance(value, str):
        value = {"path": value}
    if key in CORPORA and isinstance(value, dict):
        named = {"main": value} if isinstance(value.get("path"), str) else value
        return {str(name): _long_form((*key, str(name)), each) for name, each in named.items()}
    is_a_corpus = key[:-1] in CORPORA and key[-1] not in fields_at(key)
    is_a_path = isinstance(value, str) and (is_a_corpus or key == ("tokenizer",))
    return {"path": value} if is_a_path else value


def apply_file(
    merged: MergedKeys, name: str, place: str = "", seen: tuple[UPath, ...] = ()
) -> None:
    """Lay a file, a recipe or a run's config.yaml over the rest, after what it extends."""
    if not (path := _find(name)):
        close = get_close_matches(name, recipes(), n=1)
        fix = f"Did you mean {close[0]}?" if close else f"The recipes: {', '.join(recipes())}."
        if locate(name).is_dir():
            fix = f"For a folder of text, write a config: jaxpt plan {shlex.quote(name)} --hours 1"
        here = locate(".").absolute()
        merged.missing = f"{place}{name} is not a recipe, nor a file in {here}. {fix}"
        return
    if path.resolve() in seen or len(seen) > MAX_DEPTH:
        raise UserError(f"{place}{name} ends up extending itself. Remove one of the extends.")
    keys, lines = _read(path)
    if (parent := keys.pop("extends", None)) is not None:
        where = f"{path}:{lines.get(('extends',), 1)}: extends: "
        apply_file(merged, str(parent), where, (*seen, path.resolve()))
    merged.places |= _places(path, lines)
    if path.name == "config.yaml" and path.with_name("run.json").is_file():
        _apply_stored(merged, path.parent, keys)
    else:
        merged.apply(settings_in(keys))


def _apply_stored(merged: MergedKeys, folder: UPath, written: dict[str, Any]) -> None:
    """A run's defaults are left out, so that each follows the keys that it is derived from."""
    keys = written
    if merged.given_in:
        given = merged.given_in(folder)
        inherited = {"model": written.get("model")} if written.get("init_from") else {}
        if resolved := valid_config(given | inherited):
            keys = _without_defaults(written, given, resolved.model_dump(mode="json"))
    merged.apply(settings_in(keys | {"run_dir": str(folder)}))  # Wherever it has been moved to.
    merged.stored = written | {"run_dir": str(folder)}


def _without_defaults(
    written: dict[str, Any], given: dict[str, Any], resolved: dict[str, Any], at: Key = ()
) -> dict[str, Any]:
    """A key that was not given stays if it was edited since, or if its default has changed."""
    kept = {}
    for name, value in written.items():
        key = (*at, name)
        if name not in given and name in resolved and value == resolved[name]:
            continue
        if fields_at(key) and isinstance(value, dict) and resolved[name]:
            value = _without_defaults(value, given.get(name) or {}, resolved[name], key)
        kept[name] = value
    return kept


def settings_in(keys: dict[str, Any]) -> list[tuple[Key, Any]]:
    settings = [(_undotted((str(name),)), value) for name, value in keys.items()]
    settings.sort(key=lambda setting: len(setting[0]))  # A dotted key refines its section.
    return [(key, value) for key, value in settings if not _is_bare(key, value)]


def _find(name: str) -> UPath | None:
    path = locate(name)
    if path.is_file():
        return path
    if recipe := recipes().get(name.lower()):
        return locate(recipe)
    return path / "config.yaml" if (path / "config.yaml").is_file() else None


def _read(path: UPath) -> Parsed:
    text = config_text(path)
    if re.search(r"^parallelism:", text, re.MULTILINE) and "model_config:" in text:
        raise UserError(
            f"{path}: this is a nanotron config. Convert it: jaxpt convert {path} --out run.yaml"
        )
    keys, lines = parse_yaml(text, str(path), lambda key: is_text(_undotted(key)))
    if not isinstance(keys, dict):
        raise UserError(f"{path}:1: a config is a set of keys. Start with `extends: tiny`.")
    return Parsed(keys, lines)


def _places(path: UPath, lines: dict[Key, int]) -> dict[Key, str]:
    places: dict[Key, str] = {}
    for written, line in lines.items():
        if (key := _undotted(written)) in places:
            raise UserError(f"{path}:{line}: {'.'.join(key)}: also set at {places[key]}. Keep one.")
        places[key] = f"{path}:{line}"
    return places


def _undotted(key: Key) -> Key:
    """A top-level key may be dotted, as on the command line."""
    return (*key[0].split("."), *key[1:]) if key else key


def _is_bare(key: Key, value: Any) -> bool:
    """Whether this is a section's heading with all of its keys commented out."""
    return value is None and len(key) == 1 and bool(fields_at(key))


def apply_overrides(merged: MergedKeys, overrides: Iterable[str]) -> list[str]:
    """Lay KEY=VALUE settings over the rest. Returns the mistakes of those that cannot be read."""
    settings, mistakes = [], []
    for override in overrides:
        name, equals, text = override.partition("=")
        key = tuple(re.sub(r"\[(\d+)\]", r".\1", name.strip()).split("."))
        try:
            if not equals or not all(key) or len(key) > MAX_DEPTH:
                raise UserError(f"{_COMMAND_LINE}: {override}: write KEY=VALUE, as in seed=1.")
            settings.append((key, _value(key, text)))
        except UserError as error:
            mistakes.append(str(error))
    for key, _ in settings:
        merged.places = {old: at for old, at in merged.places.items() if old[: len(key)] != key}
    prefixes = {key[:n] for key, _ in settings for n in range(1, len(key))} - merged.places.keys()
    merged.places |= dict.fromkeys([*prefixes, *(key for key, _ in settings)], _COMMAND_LINE)
    # Of several budgets the last one counts, whereas in a file they contradict each other.
    budgets = [setting for setting in settings if setting[0] in _BUDGETS and setting[1]]
    merged.apply([setting for setting in settings if not any(setting is b for b in budgets[:-1])])
    return mistakes


def _value(key: Key, text: str) -> Any:
    """Lists, blocks, quoted text and null are YAML. The rest stays text, as a path or a glob must.

    The schema reads the numbers.
    """
    if not text.startswith(("[", "{", '"', "'")) and text.lower() not in ("null", "~", ""):
        return text
    try:
        name = f"{_COMMAND_LINE}: {'.'.join(key)}"
        value = parse_yaml(text, name, lambda inner: is_text(key + inner)).value
    except UserError:
        is_block = (key in CORPORA or key[:-1] in CORPORA) and text.startswith("{")
        if is_text(key) and not is_block:
            return text  # A name such as `[2026] draft`.
        raise
    return text if type_at(key) is str and isinstance(value, list | dict) else value
