"""From a file or a recipe's name, and KEY=VALUE overrides, to a checked config.

It reads only what the config names: its files, and its `init_from`. What a run that has begun adds
to that is for `config/resume.py`. The one exception is a file or an `init_from` that is gone, for
which the run in `run_dir` stands in.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from pydantic import ValidationError

from jaxpt.config import plugins
from jaxpt.config.errors import describe, unexpanded_variables
from jaxpt.config.layers import GivenIn, MergedKeys, apply_file, apply_overrides, settings_in
from jaxpt.config.resume import scaling_to_build_on
from jaxpt.config.run import Config
from jaxpt.config.section import Section, mark_given
from jaxpt.errors import Stop, UserError
from jaxpt.system.console import log
from jaxpt.system.files import locate

Sections = dict[str, Any]
"""The `model` and the `tokenizer` of a trained model, as keys of a config."""
SectionsOf = Callable[[str], Sections]
"""Finds those of the model that `init_from` names."""

_CONTEXT_KEYS = ("max_positions", "rope_scaling", "rope_theta")


def load(
    name: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    sections_of: SectionsOf | None = None,
    given_in: GivenIn | None = None,
) -> Config:
    """Load a config, or raise one UserError that lists all of its mistakes."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    merged = MergedKeys(str(name), given_in=given_in)
    apply_file(merged, str(name))
    mistakes = apply_overrides(merged, overrides)
    if merged.missing:
        if not (own := _config_file_in(merged.keys.get("run_dir"))):
            raise UserError(merged.missing)
        log.warning("%s\nThe run has begun, so %s stands in for it.", merged.missing, own)
        merged = MergedKeys(str(name), given_in=given_in)
        apply_file(merged, own)
        apply_file(merged, str(name))
        mistakes = apply_overrides(merged, overrides)
    return _checked(merged, mistakes, sections_of)


def from_keys(
    keys: dict[str, Any], sections_of: SectionsOf | None = None, given_in: GivenIn | None = None
) -> Config:
    """A dictionary, read as a YAML file's keys are."""
    merged, keys = MergedKeys("config", given_in=given_in), _as_keys(keys)
    if parent := keys.pop("extends", None):
        apply_file(merged, str(parent))
    if merged.missing:
        raise UserError(merged.missing)
    merged.apply(settings_in(keys))
    return _checked(merged, [], sections_of)


def validated(config: Config) -> Config:
    """Check a config as `load` does. `model_copy(update=...)` checks and derives nothing."""
    merged, given = MergedKeys("config"), _as_keys(config)
    keys = given | {"model": _as_keys(config.model, whole=True)} if config.init_from else given
    merged.apply([((name,), value) for name, value in keys.items()])
    mark_given(checked := _checked(merged, [], None), given)
    return checked


def _as_keys(value: Any, *, whole: bool = False) -> Any:
    """The given keys, or all if `whole`. Unlike a dump, it keeps misspelt ones and wrong types."""
    if isinstance(value, Section):
        value = {name: inner for name, inner in value if whole or name in value.model_fields_set}
    if isinstance(value, dict):
        return {name: _as_keys(inner, whole=whole) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_keys(inner, whole=whole) for inner in value]
    return str(value) if isinstance(value, os.PathLike) else value


def _checked(merged: MergedKeys, mistakes: list[str], sections_of: SectionsOf | None) -> Config:
    if plugins.are_checked() and isinstance(names := merged.keys.get("plugins"), list | tuple):
        try:
            plugins.import_all(map(str, names))
        except UserError as error:
            raise UserError(merged.mistake(("plugins",), str(error))) from error.__cause__
    if variables := list(unexpanded_variables(merged)):
        raise UserError("\n".join(mistakes + variables))
    origin = _origin(merged, sections_of)
    own_model = _inherit(merged, origin) if origin else None
    try:
        config = Config.model_validate(merged.keys)
    except ValidationError as error:
        mistakes = mistakes + describe(error, merged)
    if mistakes:
        raise UserError("\n".join(mistakes))
    if config.init_from and own_model is not None:
        mark_given(config.model, own_model)
    return config


def _origin(merged: MergedKeys, sections_of: SectionsOf | None) -> Sections | None:
    """What `init_from` stands for. A run that began from it knows too, and needs it no more."""
    if merged.stored.get("init_from"):
        return {"model": merged.stored.get("model", {}), "tokenizer": {}}
    if not (isinstance(name := merged.keys.get("init_from"), str) and name and sections_of):
        return None
    try:
        return sections_of(name)
    except Stop as error:
        parent = re.sub(r"checkpoints/\d+/?$", ".", str(merged.keys.get("branch_from") or ""))
        for file in filter(None, map(_config_file_in, (merged.keys.get("run_dir"), parent))):
            with plugins.unchecked():
                if (run := load(file)).init_from == name:
                    return run.model_dump(include={"model", "tokenizer"})
        error.args = (merged.mistake(("init_from",), str(error)),)
        raise


def _config_file_in(folder: Any) -> str | None:
    """If it holds a run. The job explains a folder that cannot be read, but not an outage."""
    with suppress(UserError, OSError, ValueError, TypeError, ImportError):
        file = locate(folder) / "config.yaml" if folder else None
        if file and file.is_file() and file.with_name("run.json").is_file():
            return str(file)
    return None


def _inherit(merged: MergedKeys, origin: Sections) -> dict[str, Any] | None:
    """Lay the config's own `model` and `tokenizer` over the origin's. Returns that own `model`."""
    own = {name: merged.keys.get(name, {}) for name in origin}
    if not all(isinstance(section, dict) for section in own.values()):
        return None  # The schema says what is wrong.
    if "max_positions" not in own["model"]:
        own["model"] = _context_extension(merged, origin["model"]) | own["model"]
    base = MergedKeys("", deepcopy(origin))
    if isinstance(scaling := own["model"].get("rope_scaling"), dict) and scaling:
        base.keys["model"]["rope_scaling"] = scaling_to_build_on(origin["model"], scaling)
    if own["tokenizer"].get("path") or own["tokenizer"].get("vocab_size"):
        del base.keys["tokenizer"]
    base.apply([((top, name), value) for top in own for name, value in own[top].items()])
    merged.keys |= base.keys
    return own["model"]


def _context_extension(merged: MergedKeys, origin: dict[str, Any]) -> dict[str, Any]:
    """A config that extends the origin's context keeps the keys that do so, despite `init_from`."""
    dropped = merged.displaced_model
    with suppress(KeyError, TypeError, ValueError):  # The schema says what is wrong.
        is_longer = float(merged.keys["data"]["seq_len"]) > origin["max_positions"]
        if is_longer and dropped["rope_scaling"] and origin["positions"] == "rope":
            return {key: dropped[key] for key in _CONTEXT_KEYS if key in dropped}
    return {}
