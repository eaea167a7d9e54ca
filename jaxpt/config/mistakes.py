"""pydantic's findings, reworded as: where, which key, what is wrong, and the fix."""

import re
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxpt.config.draft import Draft
from jaxpt.config.run import Config
from jaxpt.config.section import Section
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
    "seq_len": ["sequence_length", "seq_length", "block_size"],
    "steps": ["train_steps", "max_steps", "train_iters"],
    "batch_size": ["global_batch_size"],
    "clip": ["clip_grad", "max_grad_norm"],
    "run_dir": ["output_dir"],
}


def describe(error: ValidationError, draft: Draft) -> list[str]:
    lines = []
    for found in error.errors():
        key = tuple(map(str, found["loc"]))
        if found["type"] == "in_key":
            key = (*key, found["ctx"]["key"])
        lines.append(f"{draft.place(key)}: {'.'.join(key)}: {_explain(found, key, draft)}")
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
        close = get_close_matches(str(value), choices, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(choices)}."
        return f"{_short(value)} is not a choice. {fix}"
    if kind == "model_type":
        return f"expected a block of keys ({', '.join(_fields(key))}), not {_short(value)}."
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
    here = {name: name for name in _fields(key[:-1])}
    elsewhere = {name: f"{top}.{name}" for top in _fields(()) for name in _fields((top,))}
    for known, cutoff in ((here, 0.7), (elsewhere, 0.85), (here, 0.55)):
        known = known | {old: known[new] for new in known for old in _OTHER_NAMES.get(new, [])}
        if close := get_close_matches(key[-1].lower(), known, n=1, cutoff=cutoff):
            return f"unknown key. Did you mean {known[close[0]]}?"
    return f"unknown key. The keys here: {', '.join(here)}."


def _missing(key: Key) -> str:
    if required := [name for name, field in _fields(key).items() if field.is_required()]:
        return f"missing. Add it, with {', '.join(required)}."
    field = _fields(key[:-1]).get(key[-1])
    about = (field and field.description) or f"Its keys: {', '.join(_fields(key))}."
    return f"missing. Add it. {' '.join(about.split())}"


def _fields(key: Key) -> dict[str, Any]:
    """The fields of the section at `key`, passing over source names and list indexes."""
    kind: Any = Config
    for name in key:
        if isinstance(kind, type) and issubclass(kind, Section):
            kind = kind.model_fields[name].annotation if name in kind.model_fields else None
            if type(None) in get_args(kind):
                kind = get_args(kind)[0]
        else:
            kind = next((inner for inner in get_args(kind) if hasattr(inner, "model_fields")), None)
    return getattr(kind, "model_fields", {})


def _short(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "an empty value" if value is None else repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
