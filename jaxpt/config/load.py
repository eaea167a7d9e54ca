"""From a file or a recipe's name, and KEY=VALUE overrides, to a checked config."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from pydantic import ValidationError

from jaxpt.config import errors, plugins
from jaxpt.config.errors import describe
from jaxpt.config.layers import (
    Draft,
    Sections,
    apply_file,
    apply_overrides,
    derive_again,
    inherit,
    keep_balance,
    settings_in,
    stretch_parents_context,
)
from jaxpt.config.run import Config
from jaxpt.config.section import Section
from jaxpt.errors import UserError
from jaxpt.system.console import log
from jaxpt.system.files import locate


def load(
    name: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    sections_of: Callable[[str], Sections] | None = None,
    given_in: Callable[[Any], dict[str, Any]] | None = None,
) -> Config:
    """Load a config, or raise one UserError that lists all of its mistakes.

    `sections_of` gives the `model` and `tokenizer` of the model that `init_from` names.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    draft = Draft(str(name))
    apply_file(draft, str(name))
    mistakes = apply_overrides(draft, overrides)
    if draft.missing:
        if not (run := _EarlierRuns(draft).own):
            raise UserError(draft.missing)
        own = str(locate(run.run_dir) / "config.yaml")
        log.warning("%s\nThe run has begun, so %s stands in for it.", draft.missing, own)
        apply_file(draft := Draft(str(name)), own)
        apply_file(draft, str(name))
        mistakes = apply_overrides(draft, overrides)
    return _finish(draft, mistakes, sections_of)


def from_keys(
    keys: dict[str, Any],
    sections_of: Callable[[str], Sections] | None = None,
    given_in: Callable[[Any], dict[str, Any]] | None = None,
) -> Config:
    """A dictionary, read as a YAML file's keys are."""
    draft, keys = Draft("config"), _as_keys(keys)
    if parent := keys.pop("extends", None):
        apply_file(draft, str(parent))
    if draft.missing:
        raise UserError(draft.missing)
    draft.apply(settings_in(keys))
    return _finish(draft, [], sections_of)


def validated(config: Config) -> Config:
    """Check a config as `load` does. `model_copy(update=...)` checks and derives nothing."""
    draft = Draft("config")
    draft.apply([((name,), value) for name, value in _as_keys(config).items()])
    for top, section in vars(config).items():
        if isinstance(section, Section):
            draft.defaults |= {
                (top, name) for name in vars(section).keys() - section.model_fields_set
            }
    return _finish(draft, [], None)


def _as_keys(value: Any) -> Any:
    """Like `model_dump`, but it keeps misspelt keys and values of the wrong type."""
    if isinstance(value, Section | dict):
        return {name: _as_keys(inner) for name, inner in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_as_keys(inner) for inner in value]
    return str(value) if isinstance(value, os.PathLike) else value


class _EarlierRuns:
    """The runs that a draft would go on from. Each may be in a bucket, so is read only if asked."""

    def __init__(self, draft: Draft):
        self._run_dir, self._branch_from = draft.keys.get("run_dir"), draft.keys.get("branch_from")

    @cached_property
    def own(self) -> Config | None:
        """The run in `run_dir`, once it has a checkpoint."""
        return _trained_run(self._run_dir)

    def latest(self) -> Config | None:
        """That run, or else the parent of a branch."""
        parent = self._branch_from and re.sub(r"checkpoints/\d+/?$", ".", str(self._branch_from))
        return self.own or _trained_run(parent)


def _trained_run(folder: str | None) -> Config | None:
    # The job explains a folder that cannot be read, when it opens it. But an outage is no answer.
    with suppress(UserError, OSError, ValueError, TypeError, ImportError):
        if folder and any(p.name.isdecimal() for p in (locate(folder) / "checkpoints").iterdir()):
            apply_file(draft := Draft(folder), str(locate(folder) / "config.yaml"))
            return draft.stored
    return None


def _finish(
    draft: Draft, mistakes: list[str], sections_of: Callable[[str], Sections] | None
) -> Config:
    earlier = _EarlierRuns(draft)
    _import_plugins(draft)
    # A run's config.yaml was checked when the run began, and must open whatever came since.
    is_as_stored = draft.stored and draft.stored == draft.config()
    if not is_as_stored:
        if (variables := list(errors.unexpanded_variables(draft))) and not earlier.own:
            raise UserError("\n".join(mistakes + variables))
        _require_one_origin(draft, earlier)
    derive_again(draft, earlier.latest)
    if origin := _origin(draft, earlier, sections_of):
        inherit(draft, origin)
    keep_balance(draft, earlier.latest)
    if draft.keys.get("branch_from"):
        stretch_parents_context(draft, earlier.latest)
    try:
        config = Config.model_validate(draft.keys)
    except ValidationError as error:
        raise UserError("\n".join(mistakes + describe(error, draft))) from None
    if not is_as_stored:
        config = errors.with_room_to_learn(config, earlier.latest)
    lost = [] if is_as_stored else list(errors.ineffective(config, draft))
    if lost and not earlier.own:
        mistakes += lost
    if mistakes:
        raise UserError("\n".join(mistakes))
    if not is_as_stored:
        _warn(config.run_dir, *lost, *errors.cut_short(config))
    return config


def _import_plugins(draft: Draft) -> None:
    if plugins.are_checked() and isinstance(names := draft.keys.get("plugins"), list | tuple):
        try:
            plugins.import_all(map(str, names))
        except UserError as error:
            raise UserError(draft.mistake(("plugins",), str(error))) from error.__cause__


def _require_one_origin(draft: Draft, earlier: _EarlierRuns) -> None:
    """A branch may carry `init_from` only as a record of how its parent began."""
    origin, branch = draft.keys.get("init_from"), draft.keys.get("branch_from")
    if not (origin and branch and (run := earlier.latest())) or run.init_from == origin:
        return
    if draft.stored:  # Nobody asked for it: it came with another run's config.yaml.
        draft.keys["init_from"] = run.init_from
    elif not earlier.own:
        raise UserError(
            draft.mistake(
                ("init_from",),
                f"the run cannot start both from {origin} and from branch_from ({branch}). Add "
                "branch_from=null for the first, or remove init_from for the second.",
            )
        )


def _origin(
    draft: Draft, earlier: _EarlierRuns, sections_of: Callable[[str], Sections] | None
) -> Sections | None:
    """What `init_from` stands for. A run that began from it knows, and it may be gone by now."""
    if not (isinstance(name := draft.keys.get("init_from"), str) and name):
        return None
    if (run := draft.stored or earlier.latest()) and run.init_from == name:
        return run.model_dump(include={"model", "tokenizer"})
    try:
        return sections_of(name) if sections_of else None
    except UserError as error:
        raise UserError(draft.mistake(("init_from",), str(error))) from None


@lru_cache(maxsize=1)  # `train` checks the config that was just loaded. It need not hear it twice.
def _warn(run_dir: str, *warnings: str) -> None:
    for warning in warnings:
        log.warning("%s", warning)
