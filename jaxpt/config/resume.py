"""How a config continues a stored run: what it takes from it, and what would rewrite its past."""

import shlex
from typing import Any

from jaxpt.config.run import Config, fields_at, valid_config
from jaxpt.config.section import MayChange, Section, mark_given
from jaxpt.config.yaml_file import Key
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import locate

Keys = dict[str, Any]

_AFRESH = "Set it back, or start afresh: in a new run_dir, with no branch_from."
_ONE_ORIGIN = "A run has one origin. Remove the key, or start from it alone in a new run_dir."
_BY_A_STAGE = "A later item of data.stages can make the change. A new source waits at weight 0."


def continuing(old: Config, given_then: Keys, new: Config) -> Config:
    """`new` as it resumes or branches from `old`, which was given the keys `given_then`.

    A key that neither was given keeps the value that it had, whatever its default is by now and
    whatever has become of `init_from`. A first `rope_scaling` stretches the context that it had.
    """
    given = new.given
    keys = _with_old_defaults(old.model_dump(), given_then, new.model_dump(), given)
    if scaling := given.get("model", {}).get("rope_scaling"):
        base = scaling_to_build_on(old.whole_model.model_dump(), scaling)
        if (key := "original_max_positions") in base and key not in scaling:
            keys["model"]["rope_scaling"][key] = base[key]
    if not (continued := valid_config(keys)):
        return new  # A given key contradicts the old ones, and `rewrites` names it.
    mark_given(continued, given)
    return continued


def _with_old_defaults(was: Keys, given_then: Keys, now: Keys, given: Keys, at: Key = ()) -> Keys:
    keys = dict(now)
    for name in now:
        key = (*at, name)
        if name not in given and name not in given_then:
            keys[name] = was[name]
        elif fields_at(key) and was[name] and now[name] and name != "rope_scaling":
            inner_then, inner = given_then.get(name) or {}, given.get(name) or {}
            keys[name] = _with_old_defaults(was[name], inner_then, now[name], inner, key)
    return keys


def scaling_to_build_on(model: Keys, scaling: Keys) -> Keys:
    """A first scaling stretches the model's context. One of another type keeps only that."""
    old = model["rope_scaling"] or {}
    kind = str(scaling.get("type", old.get("type", "llama3"))).lower()
    if kind == old.get("type"):
        return dict(old)
    context = old.get("original_max_positions") or model["max_positions"]
    return {} if kind == "linear" else {"original_max_positions": context}


def with_room_to_learn(config: Config, first_length: int) -> Config:
    """A run that begins shorter than its warm-up gets `auto`, and keeps that if it is extended.

    A few steps only try a recipe out, and are left as they are.
    """
    shorter = config.schedule.model_copy(update={"warmup_steps": "auto"})
    asked = config.schedule.warmup(first_length)
    if asked <= first_length or not shorter.warmup(first_length):
        return config
    log.info(
        "A warm-up of %d steps is too long for a run that begins with %d, so it takes %d.",
        asked,
        first_length,
        shorter.warmup(config.train.steps),
    )
    return config.model_copy(update={"schedule": shorter})


def rewrites(old: Config, new: Config, step: int, *, branching: bool) -> list[str]:
    """Each change that contradicts what the run did up to `step`: both values, and the way out."""
    was, now = _values(old, MayChange.NEVER), _values(new, MayChange.NEVER)
    for config, values in ((old, was), (new, now)):
        if old.tokenizer.vocab_size and new.tokenizer.vocab_size:
            values["tokenizer.vocab_size"] = config.tokenizer.vocab_size
            values["tokenizer.add_tokens"] = list(config.tokenizer.add_tokens)
        if new.init_from:
            values["init_from"] = without_secrets(config.init_from)
        if not branching and _names_another_parent(old, new):
            values["branch_from"] = config.branch_from
        if branching and old.model.positions == "learned":  # The table has a row for each.
            values["model.max_positions"] = config.whole_model.max_positions
    changes = []
    for key in _changed(was, now):
        way_out = _ONE_ORIGIN if key in ("init_from", "branch_from") else _AFRESH
        changes.append(_change(key, was[key], now[key], way_out))

    if not branching:
        was, now = _values(old, MayChange.IN_A_BRANCH), _values(new, MayChange.IN_A_BRANCH)
        way_out = (
            f"Set it back, or change it from step {step + 1} on in a branch: a new run_dir, with "
            f"branch_from={old.run_dir}/checkpoints/{step}."
        )
        changes += [_change(key, was[key], now[key], way_out) for key in _changed(was, now)]

    was, now = _past(old, step), _past(new, step)
    for key in _changed(was, now):
        how = "Branch from an earlier step to take them again." if "skip" in key else _BY_A_STAGE
        way_out = f"Leave the steps up to {step} as they were. {how}"
        changes.append(_change(key, was.get(key), now.get(key), way_out))
    return changes


def _change(key: str, was: Any, now: Any, way_out: str) -> str:
    if was and now and fields_at(tuple(key.split("."))):  # A block that may be null, as `experts`.
        inner = _changed(was, now)[0]
        key, was, now = f"{key}.{inner}", was[inner], now[inner]
    return f"{key}: was {was}, is now {now}.\n    {way_out}"


def _changed(was: Keys, now: Keys) -> list[str]:
    """The order of the groups counts, since the later of two that match a weight decides."""
    return [
        key
        for key in was | now
        if was.get(key) != now.get(key)
        or (key == "optimizer.groups" and [*was[key]] != [*now[key]])
    ]


def _past(config: Config, step: int) -> Keys:
    """What the keys that may change for later steps say about the steps up to `step`."""
    stages = [stage for stage in config.data.stages if stage.start_step <= step]
    past: Keys = {
        "train.skip_steps": sorted({each for each in config.train.skip_steps if each <= step}),
        "data.stages (batch sizes by step)": {
            stage.start_step: stage.batch_size for stage in stages if stage.batch_size
        },
    }
    for start, weights in config.data.weights_by_stage().items():
        if start <= step:
            key = "data.sources (weights)" if start == 1 else f"data.stages (at step {start})"
            past[key] = {name: weight for name, weight in weights.items() if weight}
    return past


def _names_another_parent(old: Config, new: Config) -> bool:
    """The same one may be spelt in another way, or have been moved."""
    if not (old.branch_from and new.branch_from):
        return bool(new.branch_from)
    was, now = locate(old.branch_from), locate(new.branch_from)
    if was.exists():
        return was.resolve() != now.resolve()
    return was.name != now.name or now.parent.parent.resolve() == locate(new.run_dir).resolve()


def _values(section: Section, wanted: MayChange, rule: MayChange = MayChange.NEVER) -> Keys:
    """The keys that have the `wanted` rule, dotted, in a section that has `rule`."""
    values: Keys = {}
    for name, value in section.model_dump(mode="json").items():
        field = type(section).model_fields[name]
        if hasattr(field.annotation, "model_fields"):
            inner = _values(getattr(section, name), wanted, rule.for_key(field))
            values |= {f"{name}.{key}": each for key, each in inner.items()}
        elif rule.for_key(field) is wanted:
            values[name] = value
    return values


def typed(settings: dict[str, Any]) -> str:
    """Numbers and paths, by key, as they are typed in a shell."""
    return shlex.join(f"{key}={value}" for key, value in settings.items())
