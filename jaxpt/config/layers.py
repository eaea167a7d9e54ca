"""The layers of a config: a file or a recipe, what it extends, and KEY=VALUE overrides."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

import xxhash
from pydantic import ValidationError
from upath import UPath

from jaxpt.config import plugins
from jaxpt.config.data import SourceConfig
from jaxpt.config.run import CORPORA, Config, fields_at, is_text, type_at
from jaxpt.config.yaml_file import MAX_DEPTH, Key, Parsed, config_text, parse_yaml
from jaxpt.errors import UserError
from jaxpt.system.console import without_secrets
from jaxpt.system.files import locate

# MERGED config.recipes
# The configs that ship with jaxpt.

_PACKAGE = Path(__file__).parent.parent


def recipes() -> dict[str, Path]:
    # A wheel holds the folder inside the package; a checkout, beside it.
    home = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted(home.glob("configs/*.yaml"))}


# MERGED config.draft
# A config before it is checked: files and overrides merged, and where each key was set.

_DISPLACES: dict[Key, list[Key]] = {
    ("tokenizer", "path"): [("tokenizer", "vocab_size")],
    ("tokenizer", "vocab_size"): [("tokenizer", "path"), ("tokenizer", "end_token")],
    ("train", "steps"): [("train", "tokens"), ("train", "epochs")],
    ("train", "tokens"): [("train", "steps"), ("train", "epochs")],
    ("train", "epochs"): [("train", "steps"), ("train", "tokens")],
    ("init_from",): [
        ("model",),
        *(("tokenizer", key) for key in ("path", "vocab_size", "end_token")),
    ],
}


@dataclass
class Draft:
    name: str
    keys: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    stored: Config | None = None
    """The run's config.yaml that the draft began as, until another `init_from` replaces it."""
    defaults: set[Key] = field(default_factory=set)
    """The keys of sections that nobody chose: their values are only defaults, written out."""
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
        """What the keys amount to, if they are valid."""
        try:
            with plugins.unchecked():
                return Config.model_validate(self.keys)
        except ValidationError:
            return None

    def apply(self, settings: list[tuple[Key, Any]]) -> None:
        """Lay one file's settings, or the command line's, over what is there."""
        for key in _keys_set_by(settings):
            if key == ("init_from",):
                self.displaced_model = self.keys.get("model", self.displaced_model)
            for other in _DISPLACES.get(key, []):
                self.remove(other)
            if key == ("init_from",) and self.stored:
                if self.keys.get("branch_from") == self.stored.branch_from:
                    self.remove(("branch_from",))  # It tells how that run began, not this one.
                self.stored = None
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
        if _is_replaced_whole(key) or not isinstance(value, dict):
            self.defaults = {other for other in self.defaults if other[:depth] != key[:2]}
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


def _is_replaced_whole(key: Key) -> bool:
    return key == ("tokenizer",) or get_origin(type_at(key)) is dict


def _long_form(key: Key, value: Any) -> Any:
    """Spell out a bare path, so that a later `data.sources.main.split=line` has a place to go."""
    if key in CORPORA and isinstance(value, str):
        return {"main": {"path": value}}
    if key in CORPORA and isinstance(value, dict):
        others = [_is_option(name, each) for name, each in value.items() if name != "path"]
        if isinstance(value.get("path"), str) and others and all(others):
            return {"main": value}
        return {str(name): _long_source(name, each) for name, each in value.items()}
    if key[:-1] in CORPORA and key[-1] != "path":
        return _long_source(key[-1], value)
    return {"path": value} if key == ("tokenizer",) and isinstance(value, str) else value


def _long_source(name: str, value: Any) -> Any:
    return {"path": value} if isinstance(value, str) and not _is_option(name, value) else value


def _is_option(name: str, value: Any) -> bool:
    """Whether this reads as a source's key, like `split: line`, and not as a name and a path."""
    is_word = isinstance(value, str) and not re.search(r"/|\.[A-Za-z]", value)
    return is_word and name != "path" and name in SourceConfig.model_fields


# MERGED config.inherit
# What a config takes from a run's config.yaml or from `init_from`, and what it derives again.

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


# MERGED config.layers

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


# MERGED config.grid
# `--over KEY=A,B`: the overrides and the folder of each run of a sweep.

MAX_RUNS = 1000
_LONGEST_NAME = 120


def grid(axes: Sequence[str]) -> list[tuple[str, ...]]:
    """Every combination. The last key changes fastest."""
    choices: dict[str, list[str]] = {}
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        values = _split(text)
        if not key or not all(values):
            raise UserError(f"--over {axis}: write KEY=A,B, as in optimizer.lr=1e-3,3e-3.")
        if key in choices or len(set(values)) < len(values):
            raise UserError(f"--over {axis}: give each key once, and each of its values once.")
        if key == "run_dir":
            raise UserError("--over run_dir: a sweep names each run's folder itself. Remove it.")
        choices[key] = [f"{key}={value}" for value in values]
    if (count := math.prod(map(len, choices.values()))) > MAX_RUNS:
        raise UserError(f"--over: that is {count:,} runs, and a sweep takes {MAX_RUNS:,} at most.")
    return list(itertools.product(*choices.values()))


def folder_name(point: Sequence[str]) -> str:
    """It does not depend on the order of the keys, nor on the rest of the grid."""
    whole = ",".join(sorted(point))
    plain = re.sub(r"[^\w.,=+-]+", "_", without_secrets(whole), flags=re.ASCII)[:_LONGEST_NAME]
    return plain if plain == whole else f"{plain}-{xxhash.xxh32_hexdigest(ascii(whole).encode())}"


def _split(text: str) -> list[str]:
    """At the commas that are not within brackets, braces or quotes."""
    values, depth = [""], 0
    for part in re.findall(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if part == "," and not depth:
            values.append("")
        else:
            values[-1] += part
    return [value.strip() for value in values]
