"""Which changes would rewrite a run's past, and what to do in place of each.

Advice is given as settings to add to the end of the command that was refused.
"""

import re
import shlex
from typing import Any

from jaxpt.config.data import DataConfig
from jaxpt.config.run import Config
from jaxpt.config.section import MayChange, Section
from jaxpt.config.yaml_file import to_yaml
from jaxpt.system.console import without_secrets
from jaxpt.system.files import locate

Weights = dict[str, float]


def rewrites(old: Config, new: Config, step: int, *, branching: bool) -> list[str]:
    """Each difference that contradicts what the run did up to `step`: both values, then advice."""
    folder = new.run_dir.rstrip("/")
    was, now = _values(old, MayChange.NEVER), _values(new, MayChange.NEVER)
    if old.tokenizer.vocab_size and new.tokenizer.vocab_size:
        was["tokenizer.vocab_size"] = old.tokenizer.vocab_size
        now["tokenizer.vocab_size"] = new.tokenizer.vocab_size
        was["tokenizer.add_tokens"] = list(old.tokenizer.add_tokens)
        now["tokenizer.add_tokens"] = list(new.tokenizer.add_tokens)
    if not branching and new.init_from:
        was["init_from"], now["init_from"] = without_secrets([old.init_from, new.init_from])
    changes = _differences(was, now, afresh(new, branching=branching))
    if not branching and _names_another_parent(old, new):
        changes += _differences(
            {"branch_from": old.branch_from},
            {"branch_from": new.branch_from},
            "A branch needs a folder of its own. For that, add: "
            + typed({"run_dir": f"{folder}-branch"}),
        )
    if not branching:
        branch = {"run_dir": f"{folder}-branch", "branch_from": f"{old.run_dir}/checkpoints/{step}"}
        longer = "" if new.train.steps > step else "raise train.steps and "
        changes += _differences(
            _values(old, MayChange.IN_A_BRANCH),
            _values(new, MayChange.IN_A_BRANCH),
            f"To change it from step {step + 1} on, in a branch, {longer}add: {typed(branch)}",
        )
    if old.model.positions == "learned" and branching:  # The table has a row for each position.
        was, now = ({"model.max_positions": each.whole_model.max_positions} for each in (old, new))
        changes += _differences(was, now, afresh(new, branching=True))
    changes += _skip_rewrites(old, new, step) + _batch_rewrites(old.data, new.data, step)
    return changes + _mixture_rewrites(old.data, new.data, step)


def afresh(new: Config, *, branching: bool) -> str:
    """The advice for a change that no run can go on with."""
    settings: dict[str, Any] = {} if branching else {"run_dir": f"{new.run_dir.rstrip('/')}-new"}
    settings |= {"branch_from": None} if new.branch_from else {}
    return f"To train afresh with it, add: {typed(settings)}"


def _names_another_parent(old: Config, new: Config) -> bool:
    """The same one may be spelt in another way, or have been moved."""
    if not (old.branch_from and new.branch_from):
        return bool(new.branch_from)
    was, now = locate(old.branch_from), locate(new.branch_from)
    if was.exists():
        return was.resolve() != now.resolve()
    return was.name != now.name or now.parent.parent.resolve() == locate(new.run_dir).resolve()


def _values(
    section: Section, wanted: MayChange, rule: MayChange = MayChange.NEVER
) -> dict[str, Any]:
    """The keys that have the `wanted` rule, dotted, in a section that has `rule`."""
    values: dict[str, Any] = {}
    for name, value in section.model_dump(mode="json").items():
        field = type(section).model_fields[name]
        if hasattr(field.annotation, "model_fields"):
            inner = _values(getattr(section, name), wanted, rule.for_key(field))
            values |= {f"{name}.{key}": each for key, each in inner.items()}
        elif rule.for_key(field) is wanted:
            values[name] = value
    return values


def _differences(was: dict[str, Any], now: dict[str, Any], advice: str) -> list[str]:
    """The order of the groups counts, since the later of two that match a weight decides."""
    return [
        f"{key}: was {was[key]}, is now {now[key]}.\n"
        f"    To go on as before, add: {typed({key: was[key]})}\n    {advice}"
        for key in was
        if was[key] != now[key] or (key == "optimizer.groups" and [*was[key]] != [*now[key]])
    ]


def _skip_rewrites(old: Config, new: Config, step: int) -> list[str]:
    was, now = (sorted({n for n in each.train.skip_steps if n <= step}) for each in (old, new))
    if was == now:
        return []
    kept = {"train.skip_steps": was + [n for n in new.train.skip_steps if n > step]}
    return [
        f"train.skip_steps: was {was}, is now {now}.\n"
        f"    To leave the steps up to {step} as they were, add: {typed(kept)}\n"
        "    To take them again, give a new run_dir a branch_from before step "
        f"{min({*was} ^ {*now})}."
    ]


def _batch_rewrites(old: DataConfig, new: DataConfig, step: int) -> list[str]:
    was, now = (
        {s.start_step: s.batch_size for s in data.stages if s.batch_size and s.start_step <= step}
        for data in (old, new)
    )
    if was == now:
        return []
    stages = [s for s in old.stages if s.start_step <= step]
    stages += [s for s in new.stages if s.start_step > step]
    fix = {"data.stages": [stage.model_dump(exclude_none=True) for stage in stages]}
    return [
        f"data.stages (batch sizes by step): was {was}, is now {now}.\n"
        f"    To leave the steps up to {step} as they were, add: {typed(fix)}"
    ]


def _mixture_rewrites(old: DataConfig, new: DataConfig, step: int) -> list[str]:
    was, now = _mixtures(old, step), _mixtures(new, step)
    if was == now:
        return []
    changed = sorted(start for start in was | now if was.get(start) != now.get(start))
    lines = [
        f"{'data.sources (weights)' if start == 1 else f'data.stages (at step {start})'}: "
        f"was {was.get(start)}, is now {now.get(start)}."
        for start in changed
    ]
    wanted = now.get(changed[-1]) or now[max(now)]
    later = {start: weights for start, weights in new.weights_by_stage().items() if start > step}
    stages: dict[int, dict[str, Any]] = {
        each.start_step: {"batch_size": each.batch_size} for each in new.stages if each.batch_size
    }
    for start, weights in sorted((was | {step + 1: wanted} | later).items())[1:]:
        stages[start] = {"weights": weights, **stages.get(start, {})}
    fix = _sources_as_they_began(old, new, was)
    fix["data.stages"] = [{"start_step": start, **stages[start]} for start in sorted(stages)]
    advice = f"\n    To change the mixture from step {step + 1} on, add: {typed(fix)}"
    return [*lines[:-1], lines[-1] + advice]


def _mixtures(data: DataConfig, step: int) -> dict[int, Weights]:
    """The positive weights of each stage that has begun by `step`."""
    return {
        start: {name: weight for name, weight in weights.items() if weight}
        for start, weights in data.weights_by_stage().items()
        if start <= step
    }


def _sources_as_they_began(
    old: DataConfig, new: DataConfig, was: dict[int, Weights]
) -> dict[str, Any]:
    """Settings that bring back each source that was read, and the weights of step 1."""
    read = {name: old.sources[name] for weights in was.values() for name in weights}
    whole: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for name, source in (read | new.sources).items():
        weight = was[1].get(name, 0)
        whole[name] = source.model_dump(exclude_defaults=True) | {"weight": weight}
        if name not in new.sources:
            settings[f"data.sources.{name}"] = whole[name]
        elif source.weight != weight:
            settings[f"data.sources.{name}.weight"] = weight
    can_be_dotted = all(re.fullmatch(r"[\w-]+", name) for name in whole)
    return settings if can_be_dotted else {"data.sources": whole}


def typed(settings: dict[str, Any]) -> str:
    """Settings as they are typed in a shell."""
    # Within a list, YAML writes any value on one line.
    values = {key: to_yaml([value], one_line=True).strip()[1:-1] for key, value in settings.items()}
    return shlex.join(f"{key}={value}" for key, value in values.items())
