"""A ModelConfig as transformers' `config.json`, and back. It needs no JAX."""

import re
from typing import Any

from pydantic import ValidationError

from jaxpt.config.model import ModelConfig
from jaxpt.convert.unsupported import why_unsupported
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.families.family import REQUIRED, HuggingFace
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.hub import fetch
from jaxpt.tokenizer.transformers_files import CONFIG

Settings = dict[str, Any]

MAX_LAYERS = 10_000

# The activations that transformers has other names for. The rest are named alike.
_WRITTEN_AS = {"gelu_tanh": "gelu_new"}
ACTIVATION_ALIASES = {"swish": "silu"} | dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"
)
_ROPE_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_max_positions",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}
_ALWAYS_FIXED: Settings = {
    "add_cross_attention": False,
    "auto_map": None,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "quantization_config": None,
}
# These go from a model to its export. Older models keep here what generation_config.json now has.
GENERATION_KEYS = re.compile(
    r".*_token_id|tokenizer_class|task_specific_params|do_sample|temperature|(top|min|typical)_[kp]"
    r"|(max|min)_(length|new_tokens)|num_beams|early_stopping|(length|repetition)_penalty"
    r"|no_repeat_ngram_size|bad_words_ids|(begin_)?suppress_tokens"
)
# Read elsewhere, or about the file, other tasks' heads, or how transformers computes.
_HARMLESS = re.compile(
    r"_.*|.*dtype|(output|pooler|summary|classifier)_.*|rope_(theta|scaling|parameters)"
    r"|architectures|model_type|vocab_size|transformers_version|use_cache"
    r"|id2label|label2id|gradient_checkpointing|pretraining_tp|reorder_and_upcast_attn|n_ctx"
    r"|is_llama_config|directionality|layer_types|sliding_window|max_window_layers|"
    + GENERATION_KEYS.pattern
)


def write_config(config: ModelConfig) -> Settings:
    """Every setting explicitly, in the spellings of both transformers 4 and 5."""
    family = FAMILIES[config.family].huggingface
    ours: Settings = config.model_dump()
    ours["activation"] = _WRITTEN_AS.get(config.activation, config.activation)
    ours["init_std"] = min(config.init_std, 1.0)  # transformers 5 accepts no more.
    settings: Settings = {"architectures": [family.architecture], "model_type": family.model_type}
    settings |= {theirs: ours[key] for theirs, (key, _) in family.settings.items()}
    settings |= family.fixed | {family.attention_dropout: 0.0}
    if config.positions != "rope":
        return settings
    scaling, base = ours["rope_scaling"], {"rope_theta": config.rope_theta}
    if scaling:
        scaling = {"rope_type": "llama3"} | {t: scaling[key] for t, key in _ROPE_SCALING.items()}
    rope = {"rope_type": "default"} | base | (scaling or {})
    return settings | {"rope_parameters": rope} | base | {"rope_scaling": scaling}


def config_obstacles(config: ModelConfig) -> list[str]:
    """The keys whose values the family's architecture in transformers cannot have."""
    family = FAMILIES[config.family].huggingface
    free = {key for key, _ in family.settings.values()} | {"dropout", "rope_theta", "rope_scaling"}
    preset = ModelConfig(family=config.family, layers=1, width=2, heads=1).model_dump()
    preset |= {"kv_heads": config.heads, "head_size": config.width / config.heads}
    needs = {
        key: f"{value:g}" if isinstance(value, float) else str(value).lower()
        for key, value in preset.items()
        if key not in free and getattr(config, key) != value
    }
    if "token_types" in free and not config.token_types:
        needs["token_types"] = "at least 1"
    if family.heads_divide_width and config.width % config.heads:
        needs["width"] = "a multiple of heads"
    return [
        f"model.{key} is {str(getattr(config, key)).lower()}, but {config.family} needs {value}"
        for key, value in needs.items()
    ]


def read_config(model: str) -> tuple[ModelConfig, Settings]:
    """The shape of a folder or Hub model, and its `config.json`. Nothing in it is ignored."""
    path, place = fetch(model, [CONFIG]) / CONFIG, f"{model}/{CONFIG}"
    if not path.is_file():
        raise UserError(f"{model}: has no {CONFIG}, so it is not a Hugging Face model folder.")
    settings = files.read_json(path)
    names = {family.huggingface.model_type: name for name, family in FAMILIES.items()}
    if not (name := names.get(kind := str(settings.get("model_type")))):
        raise UserError(
            f"{place}: model_type is {kind}, {why_unsupported(kind, settings)}. "
            f"Only {', '.join(names)} can be read."
        )
    family = FAMILIES[name].huggingface
    ours: Settings = {"family": name}
    mistakes = _unsupported(settings, family)
    for theirs, (key, default) in family.settings.items():
        value = settings.get(theirs, default)
        if value is REQUIRED:
            mistakes.append(f"{theirs} is missing")
        elif ours.setdefault(key, value) != value:
            both = " and ".join(k for k, (same, _) in family.settings.items() if same == key)
            mistakes.append(f"{both} differ, but are one setting here ({key})")
    ours["activation"] = ACTIVATION_ALIASES.get(str(ours["activation"]), ours["activation"])
    if FAMILIES[name].preset.get("positions") != "learned":
        ours |= _read_rope(settings, mistakes)
    if mistakes:
        raise UserError("\n".join(f"{place}: {mistake}." for mistake in mistakes))
    config = _validate(ours, family, place)
    known = {*family.settings, *family.fixed, *_ALWAYS_FIXED, family.attention_dropout}
    if unknown := sorted(key for key in settings.keys() - known if not _HARMLESS.fullmatch(key)):
        log.warning("%s: left out, as %s has no such setting: %s.", place, name, ", ".join(unknown))
    return config, settings


def _unsupported(settings: Settings, family: HuggingFace) -> list[str]:
    mistakes = [
        f"{key} is {settings[key]!r:.80}, which jaxpt does not implement"
        for key, value in (_ALWAYS_FIXED | family.fixed).items()
        if settings.get(key) not in (None, value)
    ]
    if "sliding" in str(settings.get("layer_types")):
        mistakes.append("layer_types has sliding attention, which jaxpt does not implement")
    return mistakes


def _read_rope(settings: Settings, mistakes: list[str]) -> Settings:
    """From the keys of either version, which must agree if both are there."""
    rope: Settings = {}
    base = {"rope_theta": settings["rope_theta"]} if settings.get("rope_theta") else None
    for form in filter(None, (base, settings.get("rope_scaling"), settings.get("rope_parameters"))):
        for key, value in form.items() if isinstance(form, dict) else [("type", form)]:
            if rope.setdefault(key := "rope_type" if key == "type" else key, value) != value:
                mistakes.append(f"{key} is given as both {rope[key]} and {value}")
    ours = {"rope_theta": rope.pop("rope_theta", None)}
    kind = rope.pop("rope_type", "default")
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    if kind == "llama3" and rope.keys() == _ROPE_SCALING.keys():
        ours["rope_scaling"] = {key: rope[theirs] for theirs, key in _ROPE_SCALING.items()}
    elif kind != "default" or rope:
        mistakes.append(
            f"rope_scaling is {kind} with {rope}; only default and llama3 are implemented"
        )
    return ours


def _validate(ours: Settings, family: HuggingFace, place: str) -> ModelConfig:
    theirs = {key: name for name, (key, _) in family.settings.items()}
    try:
        config = ModelConfig.model_validate(ours)
    except ValidationError as error:
        lines = [
            f"{place}: {theirs.get(key := str(e['loc'][0]), key)} is {e['input']!r:.80}: {e['msg']}"
            for e in error.errors()
        ]
        raise UserError("\n".join(lines)) from None
    if config.max_positions is None or config.layers > MAX_LAYERS:
        raise UserError(
            f"{place}: needs a {theirs['max_positions']}, and at most {MAX_LAYERS:,} layers."
        )
    return config
