"""pydantic's findings, reworded as: where, which key, what is wrong, and the fix."""

import re
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxpt.config import plugins
from jaxpt.config.draft import Draft
from jaxpt.config.schema import SOURCES, fields_at
from jaxpt.config.yaml_file import Key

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
