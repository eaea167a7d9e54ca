"""From a file or a recipe's name, and KEY=VALUE overrides, to a checked config."""

import os
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from upath import UPath

from jaxpt.config.draft import Draft
from jaxpt.config.mistakes import describe
from jaxpt.config.model import ModelConfig
from jaxpt.config.recipes import recipes
from jaxpt.config.run import Config
from jaxpt.config.yaml_file import MAX_DEPTH, Key, config_text, parse_yaml
from jaxpt.errors import UserError
from jaxpt.system.files import locate

_COMMAND_LINE = "command line"


def load(
    name: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    sections_of: Callable[[str], dict[str, Any]] | None = None,
) -> Config:
    """Load a config, or raise one UserError that lists all of its mistakes.

    `sections_of` gives the `model` and `tokenizer` of the model that `init_from` names.
    """
    draft = Draft(str(name))
    _apply_file(draft, str(name), place="", seen=[])
    mistakes = _apply_overrides(draft, overrides)
    if sections_of and isinstance(origin := draft.keys.get("init_from"), str):
        _inherit(draft, origin, sections_of)
    try:
        config = Config.model_validate(draft.keys)
    except ValidationError as error:
        mistakes += describe(error, draft)
    if mistakes:
        raise UserError("\n".join(mistakes))
    return config


def _find(name: str, place: str) -> UPath:
    path = locate(name)
    if path.is_file():
        return path
    if recipe := recipes().get(name.lower()):
        return locate(recipe)
    if (path / "config.yaml").is_file():
        return path / "config.yaml"
    close = get_close_matches(name, recipes(), n=1)
    fix = f"Did you mean {close[0]}?" if close else f"The recipes: {', '.join(recipes())}."
    raise UserError(f"{place}{name} is not a recipe, nor a file in {locate('.').absolute()}. {fix}")


def _apply_file(draft: Draft, name: str, place: str, seen: list[UPath]) -> None:
    path = _find(name, place)
    if path.resolve() in seen or len(seen) > MAX_DEPTH:
        raise UserError(f"{place}{name} ends up extending itself. Remove one of the extends.")
    text = config_text(path)
    if re.search(r"^parallelism:", text, re.MULTILINE) and "model_config:" in text:
        raise UserError(
            f"{path}: this is a nanotron config. Convert it: jaxpt convert {path} --out run.yaml"
        )
    parsed = parse_yaml(text, str(path))
    if not isinstance(parsed.value, dict):
        raise UserError(f"{path}:1: a config is a set of keys. Start with `extends: tiny`.")
    places = {key: f"{path}:{line}" for key, line in parsed.lines.items()}
    if (parent := parsed.value.pop("extends", None)) is not None:
        where = f"{places.get(('extends',), path)}: extends: "
        _apply_file(draft, str(parent), where, [*seen, path.resolve()])
    if path.name == "config.yaml" and path.with_name("run.json").is_file():
        parsed.value["run_dir"] = str(path.parent)  # Wherever the run has been moved to.
    settings: list[tuple[Key, Any]] = [((str(key),), value) for key, value in parsed.value.items()]
    draft.apply([(key, value) for key, value in settings if not _is_bare(key, value)], places)


def _is_bare(key: Key, value: Any) -> bool:
    """Whether this is a section's heading with all of its keys commented out."""
    field = Config.model_fields.get(key[0])
    return value is None and field is not None and hasattr(field.annotation, "model_fields")


def _apply_overrides(draft: Draft, overrides: Iterable[str]) -> list[str]:
    settings, mistakes = [], []
    for override in overrides:
        name, equals, text = override.partition("=")
        key = tuple(name.strip().split("."))
        try:
            if not equals or not all(key) or len(key) > MAX_DEPTH:
                raise UserError(f"{_COMMAND_LINE}: {override}: write KEY=VALUE, as in seed=1.")
            # Anything else stays text, as a path or a glob must; the schema reads the numbers.
            is_yaml = text.startswith(("[", "{", '"', "'")) or text.lower() in ("null", "~", "")
            value = parse_yaml(text, f"{_COMMAND_LINE}: {name}").value if is_yaml else text
            settings.append((key, value))
        except UserError as error:
            mistakes.append(str(error))
    for key, _ in settings:
        draft.places = {old: at for old, at in draft.places.items() if old[: len(key)] != key}
    prefixes = {key[:n] for key, _ in settings for n in range(1, len(key))} - draft.places.keys()
    draft.apply(settings, dict.fromkeys([*prefixes, *(key for key, _ in settings)], _COMMAND_LINE))
    return mistakes


def _inherit(draft: Draft, origin: str, sections_of: Callable[[str], dict[str, Any]]) -> None:
    """Fill in the shape and the tokenizer. A run's config.yaml has them, and needs no origin."""
    model = draft.keys.get("model", {})
    if not isinstance(model, dict) or model.keys() >= ModelConfig.model_fields.keys():
        return
    try:
        inherited = sections_of(origin)
    except UserError as error:
        raise UserError(f"{draft.place(('init_from',))}: init_from: {error}") from None
    draft.keys["model"] = {**inherited["model"], **model}
    draft.keys.setdefault("tokenizer", inherited["tokenizer"])
