"""pydantic's findings, reworded as: where, which key, what is wrong, and the fix."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxpt.config import plugins
from jaxpt.config.layers import Draft
from jaxpt.config.run import SOURCES, Config, fields_at
from jaxpt.config.yaml_file import Key, flatten
from jaxpt.families import FAMILIES
from jaxpt.system.console import log
from jaxpt.system.files import locate

# MERGED config.mistakes

# What other trainers call our keys.
_OTHER_NAMES = {
    "lr": ["learning_rate"],
    "layers": ["num_hidden_layers", "num_layers", "n_layer"],
    "width": ["hidden_size", "d_model", "n_embd", "dim"],
    "heads": ["num_attention_heads", "n_head"],
    "kv_heads": ["num_key_value_heads"],
    "head_size": ["head_dim"],
    "mlp_width": ["intermediate_size", "ffn_hidden_size"],
    "tie_embeddings": ["tie_word_embeddings"],
    "window": ["sliding_window", "sliding_window_size"],
    "count": ["num_experts", "num_local_experts"],
    "active": ["top_k", "num_experts_per_tok"],
    "renormalize": ["norm_topk_prob"],
    "seq_len": ["sequence_length", "seq_length", "block_size"],
    "steps": ["train_steps", "max_steps", "train_iters"],
    "batch_size": ["global_batch_size"],
    "clip": ["clip_grad", "max_grad_norm"],
    "run_dir": ["output_dir"],
    "sources": ["path", "dataset", "files"],
    "tasks": ["benchmarks"],
    "task_limit": ["limit"],
    "init_from": ["pretrained", "model_name_or_path"],
}
# A key of one of these sections is about that section: `eval.steps` does not mean `train.steps`.
_SELF_CONTAINED = ("eval", "log", "checkpoint", "tokenizer")
# Nor does `model.path` mean `tokenizer.path`.
_VAGUE = ("path", "name", "every", "data", "keep")
_VALIDATION_DATA = r"(\b|_)(e?val|valid|validation|test)(\b|_).*(source|data|path|file|set|split)"


def describe(error: ValidationError, draft: Draft) -> list[str]:
    lines = []
    for found in error.errors():
        key = tuple(map(str, found["loc"]))
        if found["type"] == "in_key":
            key = (*key, found["ctx"]["key"])
        lines.append(draft.mistake(key, _explain(found, key, draft)))
    return lines


def _explain(found: ErrorDetails, key: Key, draft: Draft) -> str:
    kind, value = found["type"], found["input"]
    if kind == "extra_forbidden":
        return _unknown(key, draft)
    if kind in ("value_error", "in_key"):
        return found["msg"].removeprefix("Value error, ")
    if kind == "missing":
        return _missing(key)
    if kind == "literal_error":
        choices = re.findall(r"'(.*?)'", found["ctx"]["expected"])
        close = get_close_matches(str(value).lower(), choices, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(choices)}."
        if ".".join(key) in plugins.KEYS.values():
            fix += f" {plugins.HOW_TO_REGISTER}"
        return f"{_short(value)} is not a choice. {fix}"
    if kind == "model_type" and key[:-1] == SOURCES and key[-1] in fields_at(key):
        return _belongs_to_a_source(key[-1], draft)
    if kind == "string_type" and value is None:
        return "has no value. Give it one; a lone ~ is YAML's null, but ~/NAME is a path."
    if kind == "model_type":
        return f"expected a block of keys ({', '.join(fields_at(key))}), not {_short(value)}."
    if kind == "tuple_type":
        return f"expected a list, as in [{_short(value)}]."
    if kind == "int_from_float":
        return f"expected a whole number, not {value}."
    wanted = found["msg"].removeprefix("Input ").split(", unable")[0]
    return f"{wanted[0].lower()}{wanted[1:]}, not {_short(value)}."


def _unknown(key: Key, draft: Draft) -> str:
    if key == ("model", "vocab_size"):
        tokenizer = draft.keys.get("tokenizer")
        size = tokenizer.get("vocab_size") if isinstance(tokenizer, dict) else None
        return f"remove this key; the size comes from the tokenizer{f' ({size})' if size else ''}."
    if key[:2] == ("optimizer", "groups") and "*" in key[-1]:
        return "a pattern with a dot needs a block: optimizer.groups={'embed.*': {lr_scale: 4}}."
    if "." in key[-1]:
        whole = key[-1] if fields_at((key[-1].partition(".")[0],)) else ".".join(key)
        return f"a dotted key starts at the top level, unindented: {whole}."
    if key[:2] != ("eval", "sets") and re.search(_VALIDATION_DATA, ".".join(key).lower()):
        return (
            "unknown key. Validation files go in eval.sets, as in {wiki: val_wiki.txt}, and "
            "eval.holdout is the share of each source that is held out."
        )
    if key[:-1] == ("data",) and key[-1] in fields_at((*SOURCES, "")).keys() - {"path"}:
        return _belongs_to_a_source(key[-1], draft)
    here = {name: name for name in fields_at(key[:-1])}
    elsewhere = {} if key[0] in _SELF_CONTAINED or key[-1] in _VAGUE else _dotted_names()
    for known, cutoff in ((here, 0.7), (elsewhere, 0.85), (here, 0.55)):
        known = known | {old: known[new] for new in known for old in _OTHER_NAMES.get(new, [])}
        if close := get_close_matches(key[-1].lower(), known, n=1, cutoff=cutoff):
            return f"unknown key. Did you mean {known[close[0]]}?"
    return f"unknown key. The keys here: {', '.join(here)}."


def _dotted_names() -> dict[str, str]:
    """The way to write each key at the top level."""
    inner = {name: f"{top}.{name}" for top in fields_at(()) for name in fields_at((top,))}
    return inner | {
        top: f"{top}, at the top level" for top in fields_at(()) if not fields_at((top,))
    }


def _belongs_to_a_source(option: str, draft: Draft) -> str:
    sources = draft.keys["data"].get("sources")
    named = sources.items() if isinstance(sources, dict) else ()
    name = next((name for name, source in named if isinstance(source, dict)), "main")
    return f"this is a key of one source. Write data.sources.{name}.{option}."


def _missing(key: Key) -> str:
    if required := [name for name, field in fields_at(key).items() if field.is_required()]:
        return f"missing. Add it, with {', '.join(required)}."
    field = fields_at(key[:-1]).get(key[-1])
    about = (field and field.description) or f"Its keys: {', '.join(fields_at(key))}."
    return f"missing. Add it. {' '.join(about.split())}"


def _short(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "an empty value" if value is None else repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


# MERGED config.sanity_checks
# Settings that are valid, yet would not do what they seem to say.
#
# These are no part of the schema, because a run that was started with one must still open.

_NAMES_A_PLACE = ("_dir", "_from", ".path", ".wandb")
_VARIABLE = re.compile(r"(\$\{[^}]*\}?|\$\([^)]*\)?|\$[A-Z_]\w+)[^/]*")


def unexpanded_variables(draft: Draft) -> Iterator[str]:
    """`$HOME` or `${optimizer.lr}` in a path, unless something really has that name."""
    for key, value in flatten(draft.keys).items():
        found = key.endswith(_NAMES_A_PLACE) and _VARIABLE.search(str(value))
        if found and not _exists(found.string[: found.end()]):
            yield draft.mistake(
                tuple(key.split(".")),
                f"jaxpt does not expand {found[1]}. Write its value out, or give {key}=... on the "
                "command line, where the shell expands its own variables.",
            )


def _exists(name: str) -> bool:
    with suppress(Exception):  # Whatever a bucket's client raises for such a name.
        return locate(name).exists()
    return False


def ineffective(config: Config, draft: Draft) -> Iterator[str]:
    """Mistakes in a new run. One that has begun with them goes on."""
    yield from _lost_decay(config, draft)
    yield from _replaced_in_every_layer(config, draft)


def _lost_decay(config: Config, draft: Draft) -> Iterator[str]:
    """A decay that is over before it starts, so that the rest of the run learns next to nothing."""
    if not (steps := config.train.steps):
        return
    end, warmup = config.schedule.end(steps), config.schedule.warmup(steps)
    if end <= warmup < steps:
        yield draft.mistake(
            ("schedule", "decay_end"),
            f"step {end} is within the {warmup} steps of warm-up, so the rate would drop from its "
            f"peak straight to min_lr. Use a step after {warmup}, or a shorter warm-up.",
        )


def _replaced_in_every_layer(config: Config, draft: Draft) -> Iterator[str]:
    """Keys of the model that were chosen, though its pattern leaves no layer to inherit them."""
    model = config.model
    defaults = {"rope_theta": 10_000.0} | FAMILIES[model.family].preset
    for key in ("window", "rope_theta", "rope_scaling"):
        value = getattr(model, key)
        is_inherited = (config.init_from or config.branch_from) and (
            "model",
            key,
        ) not in draft.places
        is_chosen = value and value != defaults.get(key) and not is_inherited
        if is_chosen and all(getattr(spec, key) != value for spec in model.layer_specs):
            yield draft.mistake(
                ("model", key),
                "no layer would use it, since each layer of model.pattern has its own. "
                "Remove it, or set it there.",
            )


def with_room_to_learn(config: Config, earlier: Callable[[], Config | None]) -> Config:
    """A recipe that is shortened to less than its warm-up gets the warm-up of a run that short.

    A few steps only try a recipe out, and a run that has begun keeps the warm-up that it has.
    """
    steps, schedule = config.train.steps or 0, config.schedule
    shorter = schedule.model_copy(update={"warmup_steps": "auto"})
    if not shorter.warmup(steps) or schedule.warmup(steps) <= steps:
        return config
    if (run := earlier()) and run.schedule.warmup_steps != "auto":
        return config
    log.info(
        "The run has %d steps, so its warm-up takes %d and not %d.",
        *(steps, shorter.warmup(steps), schedule.warmup(steps)),
    )
    return config.model_copy(update={"schedule": shorter})


def cut_short(config: Config) -> Iterator[str]:
    """What the run is too short for. That is as meant when a long recipe is only tried out."""
    if not (steps := config.train.steps):
        return  # The config is checked again once its budget has been turned into steps.
    schedule = config.schedule
    warmup, end = schedule.warmup(steps), schedule.end(steps)
    if warmup > steps:
        yield (
            f"schedule.warmup_steps ({warmup}) is above train.steps ({steps}), so the rate rises "
            f"only to {config.optimizer.lr * steps / warmup:.3g}. For a new run of this length, "
            "set schedule.warmup_steps=auto."
        )
    elif 0 <= end - warmup < schedule.decay_length(steps):
        yield (
            f"schedule.decay_steps ({schedule.decay_steps}) reaches into the warm-up, so the decay "
            f"takes {end - warmup} steps."
        )
    for key, named in {
        "data.stages": [stage.start_step for stage in config.data.stages],
        "train.skip_steps": config.train.skip_steps,
        "log.profile_steps": (config.log.profile_steps or ())[:1],
    }.items():
        if late := [step for step in named if step > steps]:
            yield f"{key} names step {late[0]}, but the run ends at train.steps ({steps})."
