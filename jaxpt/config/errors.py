"""A config's mistakes, each as: where, which key, what is wrong, and the fix.

Most are pydantic's findings, reworded. The rest are settings that are valid, yet would not do what
they seem to say. Those are no part of the schema, because a run that began with one must open.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxpt.config import plugins
from jaxpt.config.layers import MergedKeys
from jaxpt.config.model import USUAL_ROPE_THETA
from jaxpt.config.run import CORPORA, Config, fields_at
from jaxpt.config.yaml_file import Key, flatten
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.system.files import locate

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
    "rank": ["r", "lora_rank"],
    "alpha": ["lora_alpha"],
    "targets": ["target_modules"],
    "init_from": ["pretrained", "model_name_or_path"],
}
_NAMES_A_PATH = ("_dir", "_from", ".path", ".teacher", ".wandb")
_VARIABLE = re.compile(r"(\$\{[^}]*\}?|\$\([^)]*\)?|\$[A-Z_]\w+)[^/]*")


def describe(error: ValidationError, merged: MergedKeys) -> list[str]:
    lines = []
    for found in error.errors():
        key = tuple(map(str, found["loc"]))
        if found["type"] == "in_key":
            key = (*key, found["ctx"]["key"])
        lines.append(merged.mistake(key, _explain(found, key)))
    return lines


def _explain(found: ErrorDetails, key: Key) -> str:
    kind, value = found["type"], found["input"]
    if kind == "extra_forbidden":
        return _unknown(key)
    if kind in ("value_error", "in_key"):
        return found["msg"].removeprefix("Value error, ")
    if kind == "missing":
        return _missing(key)
    if kind == "literal_error":
        choices = re.findall(r"'(.*?)'", found["ctx"]["expected"])
        close = get_close_matches(str(value).lower(), choices, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(choices)}."
        if ".".join(key) in plugins.KEYS.values() or key[-1] in ("mixer", "feed_forward"):
            fix += f" {plugins.HOW_TO_REGISTER}"
        return f"{_short(value)} is not a choice. {fix}"
    if kind == "model_type" and key[:-1] in CORPORA and key[-1] in fields_at(key):
        return f"this is a key of one source. Write {'.'.join(key[:-1])}.NAME.{key[-1]}."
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


def _unknown(key: Key) -> str:
    name = key[-1]
    if key == ("model", "vocab_size"):
        return "remove this key; the size comes from the tokenizer."
    if key[:2] == ("optimizer", "groups") and "*" in name:
        return "a pattern with a dot needs a block: optimizer.groups={'embed.*': {lr_scale: 4}}."
    if "." in name:
        return "only a key at the top level, unindented, may be dotted."
    here = fields_at(key[:-1])
    known = {each: each for each in here}
    known |= {other: each for each in here for other in _OTHER_NAMES.get(each, [])}
    if len(key) == 1:
        known = {inner: f"{top}.{inner}" for top in here for inner in fields_at((top,))} | known
    if close := get_close_matches(name.lower(), known, n=1, cutoff=0.7):
        return f"unknown key. Did you mean {known[close[0]]}?"
    return f"unknown key. The keys here: {', '.join(here)}."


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


def unexpanded_variables(merged: MergedKeys) -> Iterator[str]:
    """`$HOME` or `${optimizer.lr}` in a path, unless something really has that name."""
    stored = flatten(merged.stored)
    for key, value in flatten(merged.keys).items():
        found = key.endswith(_NAMES_A_PATH) and _VARIABLE.search(str(value))
        if found and value != stored.get(key) and not _exists(found.string[: found.end()]):
            yield merged.mistake(
                tuple(key.split(".")),
                f"jaxpt does not expand {found[1]}. Write its value out, or give {key}=... on the "
                "command line, where the shell expands its own variables.",
            )


def _exists(name: str) -> bool:
    with suppress(Exception):  # Whatever a bucket's client raises for such a name.
        return locate(name).exists()
    return False


def refuse_ineffective(config: Config, parent: Config | None = None) -> None:
    """In a new run, or in a branch of `parent`. A run that began with such a setting goes on."""
    steps, model = config.train.steps, config.model
    end, warmup = config.schedule.end(steps), config.schedule.warmup(steps)
    if end <= warmup < steps:
        raise UserError(
            f"schedule.decay_end: step {end} is within the {warmup} steps of warm-up, so the rate "
            f"would drop from its peak straight to min_lr. Use a step after {warmup}, or a shorter "
            "warm-up."
        )
    defaults = {"rope_theta": USUAL_ROPE_THETA} | FAMILIES[model.family].preset
    for key in sorted({"window", "rope_theta", "rope_scaling"} & model.model_fields_set):
        value, inherited = getattr(model, key), parent and getattr(parent.model, key)
        is_chosen = value not in (None, defaults.get(key), inherited)
        if is_chosen and all(getattr(spec, key) != value for spec in model.layer_specs):
            raise UserError(
                f"model.{key}: no layer would use it, since each layer of model.pattern has its "
                "own. Remove it, or set it there."
            )


def cut_short(config: Config) -> Iterator[str]:
    """What the run is too short for. That is as meant when a long recipe is only tried out."""
    steps, schedule = config.train.steps, config.schedule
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
    if (patience := config.train.patience) and (patience + 1) * config.eval.every >= steps:
        yield (
            f"train.patience ({patience}) cannot run out before step {steps}, with an evaluation "
            f"every {config.eval.every} steps. Lower it, or eval.every."
        )
    for key, named in {
        "data.stages": [stage.start_step for stage in config.data.stages],
        "train.skip_steps": config.train.skip_steps,
        "log.profile_steps": (config.log.profile_steps or ())[:1],
    }.items():
        if late := [step for step in named if step > steps]:
            yield f"{key} names step {late[0]}, but the run ends at train.steps ({steps})."
