"""What a config takes from a run's config.yaml or from `init_from`, and what it derives again."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from jaxpt.config.draft import Draft
from jaxpt.config.run import Config
from jaxpt.config.yaml_file import Key

Sections = dict[str, Any]
"""The `model` and the `tokenizer` of a trained model, as keys of a config."""

_CONTEXT_KEYS = ("max_positions", "rope_scaling", "rope_theta")


def written_defaults(config: Config) -> set[Key]:
    """The keys that could be left out of `config` and would come back with the same values."""
    trial = Draft("", config.model_dump())
    found: set[Key] = set()
    for top, section in trial.keys.items():
        for name in list(section) if isinstance(section, dict) else ():
            value = section.pop(name)
            if trial.config() == config:
                found.add((top, name))
            else:
                section[name] = value
    return found


def derive_again(draft: Draft, earlier: Callable[[], Config | None]) -> None:
    """Drop the written defaults, so that each follows the keys that it comes from.

    Release 0.1 kept them. An `earlier` run that it started so keeps the model as written.
    """
    if not draft.defaults:
        return
    keys, as_written = deepcopy(draft.keys), draft.config()
    for key in draft.defaults:
        draft.remove(key)
    run = earlier() if as_written and as_written != draft.config() else None
    if run and as_written and run.model == as_written.model:
        draft.keys = keys


def keep_balance(draft: Draft, earlier: Callable[[], Config | None]) -> None:
    """Experts go on with the balance that they began with, whatever the default is by now."""
    if (config := draft.config()) and config.model.experts:
        own = draft.keys["model"].get("experts") or {}
        if "balance" not in own and (run := earlier()) and run.model.experts:
            experts = own | {"balance": run.model.experts.balance}
            draft.keys["model"] = draft.keys["model"] | {"experts": experts}


def _scaling_to_build_on(model: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A first scaling stretches the model's context. One of another type keeps only that."""
    old = model["rope_scaling"] or {}
    kind = str(own.get("type", old.get("type", "llama3"))).lower()
    if kind == old.get("type"):
        return dict(old)
    context = old.get("original_max_positions") or model["max_positions"]
    return {} if kind == "linear" else {"original_max_positions": context}


def stretch_parents_context(draft: Draft, earlier: Callable[[], Config | None]) -> None:
    """A branch's first `rope_scaling` starts from the context that its parent had."""
    model = draft.keys.get("model")
    if not isinstance(model, dict) or not isinstance(scaling := model.get("rope_scaling"), dict):
        return
    if scaling and (run := earlier()):
        key, built = (
            "original_max_positions",
            _scaling_to_build_on(run.whole_model.model_dump(), scaling),
        )
        if built.get(key):
            draft.keys["model"] = model | {"rope_scaling": {key: built[key]} | scaling}


def _context_extension(draft: Draft, origin: dict[str, Any]) -> dict[str, Any]:
    """A config that extends the origin's context keeps the keys that do so, despite `init_from`."""
    dropped = draft.displaced_model
    with suppress(KeyError, TypeError, ValueError):  # The schema says what is wrong.
        is_longer = float(draft.keys["data"]["seq_len"]) > origin["max_positions"]
        if is_longer and dropped["rope_scaling"] and origin["positions"] == "rope":
            return {key: dropped[key] for key in _CONTEXT_KEYS if key in dropped}
    return {}


def inherit(draft: Draft, origin: Sections) -> None:
    """Lay the draft's own `model` and `tokenizer` over the origin's, key by key."""
    own = {name: draft.keys.get(name, {}) for name in origin}
    if not all(isinstance(section, dict) for section in own.values()):
        return  # The schema says what is wrong.
    if "max_positions" not in own["model"]:
        own["model"] = _context_extension(draft, origin["model"]) | own["model"]
    merged = Draft("", deepcopy(origin))
    if isinstance(scaling := own["model"].get("rope_scaling"), dict) and scaling:
        merged.keys["model"]["rope_scaling"] = _scaling_to_build_on(origin["model"], scaling)
    if own["tokenizer"].get("path") or own["tokenizer"].get("vocab_size"):
        del merged.keys["tokenizer"]
    merged.apply([((top, name), value) for top in own for name, value in own[top].items()])
    draft.keys |= merged.keys
