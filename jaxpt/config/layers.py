"""The layers of a config: a file or a recipe, what it extends, and KEY=VALUE overrides."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from upath import UPath

from jaxpt.config.draft import Draft
from jaxpt.config.inherit import written_defaults
from jaxpt.config.recipes import recipes
from jaxpt.config.schema import CORPORA, fields_at, is_text, type_at
from jaxpt.config.yaml_file import MAX_DEPTH, Key, Parsed, config_text, parse_yaml
from jaxpt.errors import UserError
from jaxpt.system.files import locate

_COMMAND_LINE = "command line"
_BUDGETS = [("train", key) for key in ("steps", "tokens", "epochs")]  # The last one counts.


def apply_file(draft: Draft, name: str, place: str = "", seen: tuple[UPath, ...] = ()) -> None:
    """Lay a file, a recipe or a run's config.yaml over the draft, after what it extends."""
    if not (path := _find(name)):
        close = get_close_matches(name, recipes(), n=1)
        fix = f"Did you mean {close[0]}?" if close else f"The recipes: {', '.join(recipes())}."
        here = locate(".").absolute()
        draft.missing = f"{place}{name} is not a recipe, nor a file in {here}. {fix}"
        return
    if path.resolve() in seen or len(seen) > MAX_DEPTH:
        raise UserError(f"{place}{name} ends up extending itself. Remove one of the extends.")
    keys, lines = _read(path)
    if (parent := keys.pop("extends", None)) is not None:
        where = f"{path}:{lines.get(('extends',), 1)}: extends: "
        apply_file(draft, str(parent), where, (*seen, path.resolve()))
    if is_stored := path.name == "config.yaml" and path.with_name("run.json").is_file():
        keys["run_dir"] = str(path.parent)  # Wherever the run has been moved to.
    draft.places |= _places(path, lines)
    draft.apply(settings_in(keys))
    if is_stored:
        draft.stored = draft.config()
        draft.defaults = written_defaults(draft.stored) if draft.stored else set()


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


def apply_overrides(draft: Draft, overrides: Iterable[str]) -> list[str]:
    """Lay KEY=VALUE settings over the draft. Returns the mistakes of those that cannot be read."""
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
        draft.places = {old: at for old, at in draft.places.items() if old[: len(key)] != key}
    prefixes = {key[:n] for key, _ in settings for n in range(1, len(key))} - draft.places.keys()
    draft.places |= dict.fromkeys([*prefixes, *(key for key, _ in settings)], _COMMAND_LINE)
    budgets = [setting for setting in settings if setting[0] in _BUDGETS and setting[1]]
    draft.apply([setting for setting in settings if not any(setting is b for b in budgets[:-1])])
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
