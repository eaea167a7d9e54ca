"""Which keys may differ when a run continues, and which would rewrite its past."""

from typing import Any

from jaxpt.config.run import Config
from jaxpt.config.section import MayChange, Section
from jaxpt.config.yaml_file import flatten


def rewrites(old: Config, new: Config, step: int, *, branching: bool) -> list[str]:
    """Each difference that contradicts what the run did up to `step`, with both values."""
    fixed = [MayChange.NEVER] if branching else [MayChange.NEVER, MayChange.IN_A_BRANCH]
    was, now = (_values(each, fixed) | _history(each, step) for each in (old, new))
    if old.tokenizer.vocab_size and new.tokenizer.vocab_size:
        was["tokenizer.vocab_size"] = old.tokenizer.vocab_size
        now["tokenizer.vocab_size"] = new.tokenizer.vocab_size
    if not branching and new.init_from:
        was["init_from"], now["init_from"] = old.init_from, new.init_from
    return [
        f"{key}: was {was.get(key)}, is now {now.get(key)}."
        for key in was | now
        if was.get(key) != now.get(key)
    ]


def _values(section: Section, rules: list[MayChange]) -> dict[str, Any]:
    """The keys that have one of these rules."""
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        if (rule := MayChange.NEVER.for_key(field)) not in rules:
            del values[name]
        elif rule is MayChange.NEVER and isinstance(inner := getattr(section, name), Section):
            values[name] = _values(inner, rules)
    return flatten(values)


def _history(config: Config, step: int) -> dict[str, Any]:
    """The mixture and the skipped steps, up to `step`."""
    past: dict[str, Any] = {}
    for start, weights in config.data.weights_by_stage().items():
        if start <= step:
            name = "data.sources (weights)" if start == 1 else f"data.stages (at step {start})"
            past[name] = {source: weight for source, weight in weights.items() if weight}
    past["train.skip_steps"] = sorted({n for n in config.train.skip_steps if n <= step})
    return past
