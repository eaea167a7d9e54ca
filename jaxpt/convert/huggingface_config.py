"""A ModelConfig as transformers' `config.json`, and back. It needs no JAX."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from jaxpt.config.model import MAX_LAYERS, ModelConfig
from jaxpt.config.pattern import LayerSpec
from jaxpt.convert.huggingface_layers import read_layers, write_layers
from jaxpt.convert.huggingface_rope import Settings, read_rope
from jaxpt.convert.unsupported import why_unsupported
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.families.family import REQUIRED, HuggingFace
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.hub import fetch
from jaxpt.tokenizer.transformers_files import CONFIG

# The activations that transformers has other names for. The rest are named alike.
_WRITTEN_AS = {"gelu_tanh": "gelu_new"}
ACTIVATION_ALIASES = {"swish": "silu"} | dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"
)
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
    r"|is_llama_config|directionality|layer_types|sliding_window|max_window_layers"
    r"|cache_implementation|" + GENERATION_KEYS.pattern
)


def write_config(config: ModelConfig) -> Settings:
    """Every setting explicitly, in the spellings of both transformers 4 and 5."""
    family = FAMILIES[config.family].huggingface
    ours: Settings = config.model_dump()
    _, usual = family.settings[_their_keys(family)["activation"]]
    if ACTIVATION_ALIASES.get(usual) == config.activation:  # Some loaders take no other name.
        ours["activation"] = usual
    else:
        ours["activation"] = _WRITTEN_AS.get(config.activation, config.activation)
    ours["init_std"] = min(config.init_std, 1.0)  # transformers 5 accepts no more.
    ours["query_scalar"] = config.query_scalar or config.head_size
    if experts := config.experts:
        ours |= {f"experts.{key}": value for key, value in experts}
        ours["experts.balance"] = experts.balance / experts.active  # Theirs is k at even loads.
        has_own_key = "experts.mlp_width" in _their_keys(family)
        ours["experts.mlp_width" if has_own_key else "mlp_width"] = config.expert_width
    settings: Settings = {"architectures": [family.architecture], "model_type": family.model_type}
    settings |= {theirs: ours.get(key, usual) for theirs, (key, usual) in family.settings.items()}
    settings |= family.biases.get(config.bias, {}) | family.fixed | {family.attention_dropout: 0.0}
    return settings | write_layers(config, family)


def spelt_as_before(config: ModelConfig, before: Settings) -> Settings:
    """`write_config`, with each setting that has not changed as the model's origin spelt it."""
    name, written = config.family, write_config(config)
    family = FAMILIES[name].huggingface
    if before.get("model_type") != family.model_type:
        return written

    def meaning(settings: Settings) -> Settings | None:
        with suppress(UserError):
            return write_config(_model_of(settings, name, name))
        return None

    meant = meaning(written)
    for key in (*family.settings, *family.by_layer, "rope_theta"):
        if key in before and meaning(trial := written | {key: before[key]}) == meant:
            written = trial
    return written


def config_obstacles(config: ModelConfig) -> list[str]:
    """The keys whose values the family's architecture in transformers cannot have."""
    family = FAMILIES[config.family].huggingface
    free = {*_their_keys(family), "dropout", "init", "pattern", *LayerSpec._fields}
    preset = ModelConfig(family=config.family, layers=1, width=2, heads=1).model_dump()
    preset |= {"kv_heads": config.heads, "head_size": config.width / config.heads}
    needs = {
        key: _shown(value)
        for key, value in preset.items()
        if key not in free and getattr(config, key) != value
    }
    if config.bias in family.biases:
        needs.pop("bias", None)
    if "token_types" in free and not config.token_types:
        needs["token_types"] = "at least 1"
    if family.heads_divide_width and config.width % config.heads:
        needs["width"] = "a multiple of heads"
    found = [
        f"model.{key} is {_shown(getattr(config, key))}, but {config.family} needs {value}"
        for key, value in needs.items()
    ]
    return found or list(_lost_in_writing(config))


def _lost_in_writing(config: ModelConfig) -> Iterator[str]:
    """What the layers would not have when they were read back."""
    keys, name = _their_keys(FAMILIES[config.family].huggingface), config.family
    if bool(config.experts) != ("experts.count" in keys):
        yield f"model.experts is {'set' if config.experts else 'null'}, unlike that of {name}"
        return
    if config.experts and config.experts.active == 1 and "experts.renormalize" not in keys:
        yield f"model.experts.active is 1, but {name} renormalises, and so needs more"
        return
    read = _model_of(write_config(config), name, name)
    for key in ("renormalize", "shared_width") if config.experts else ():
        if (ours := getattr(config.experts, key)) != (theirs := getattr(read.experts, key)):
            yield f"model.experts.{key} is {_shown(ours)}, but {name} needs {_shown(theirs)}"
    pairs = list(zip(config.all_layer_specs, read.all_layer_specs, strict=True))
    for key in LayerSpec._fields:
        same = bool if key == "experts" else lambda value: value
        for n, layers in enumerate(pairs):
            if same(getattr(layers[0], key)) != same(getattr(layers[1], key)):
                where = (
                    f"model.pattern: the {key} of layer {n}" if config.pattern else f"model.{key}"
                )
                yield f"{where} is not one that {name} can have"
                break


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower().replace("none", "null")


def _their_keys(family: HuggingFace) -> dict[str, str]:
    return {key: theirs for theirs, (key, _) in family.settings.items()}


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
    family, config = FAMILIES[name].huggingface, _model_of(settings, name, place)
    if config.max_positions is None:
        raise UserError(f"{place}: needs a {_their_keys(family)['max_positions']}.")
    known = {*family.settings, *family.fixed, *family.by_layer, *family.synonyms, *_ALWAYS_FIXED}
    known |= {family.attention_dropout, *family.biases.get(False, ())}
    if unknown := sorted(key for key in settings.keys() - known if not _HARMLESS.fullmatch(key)):
        log.warning("%s: left out, as %s has no such setting: %s.", place, name, ", ".join(unknown))
    return config, settings


def _model_of(settings: Settings, name: str, place: str) -> ModelConfig:
    family = FAMILIES[name].huggingface
    mistakes = [
        f"{key} is {settings[key]!r:.80}, which jaxpt does not implement"
        for key, value in (_ALWAYS_FIXED | family.fixed).items()
        if settings.get(key) not in (None, value)
    ]
    ours = _read_settings(settings, family, mistakes)
    ours |= {"family": name, "pattern": []}
    if FAMILIES[name].preset.get("positions") != "learned":
        ours |= read_rope(settings, family.rope_theta, ours["max_positions"], mistakes)
    config = _validate(ours, family, place, mistakes)
    if config.layers > MAX_LAYERS:
        raise UserError(f"{place}: needs at most {MAX_LAYERS:,} layers.")
    ours |= read_layers(settings, family, config.layers, mistakes)
    if config.query_scalar == config.head_size:
        ours["query_scalar"] = None
    if experts := config.experts:
        ours["experts"]["balance"] = round(experts.balance * experts.active, 12)
    return _validate(ours, family, place, mistakes)


def _read_settings(settings: Settings, family: HuggingFace, mistakes: list[str]) -> Settings:
    settings = {key: settings[s] for s, key in family.synonyms.items() if s in settings} | settings
    ours: Settings = {}
    for theirs, (key, default) in family.settings.items():
        value, (section, _, inner) = settings.get(theirs, default), key.rpartition(".")
        if value is REQUIRED:
            mistakes.append(f"{theirs} is missing")
        elif (ours.setdefault(section, {}) if section else ours).setdefault(inner, value) != value:
            both = " and ".join(k for k, (same, _) in family.settings.items() if same == key)
            mistakes.append(f"{both} differ, but are one setting here ({key})")
    ours["activation"] = ACTIVATION_ALIASES.get(str(ours["activation"]), ours["activation"])
    if family.biases:
        given = {key: settings.get(key) or False for key in family.biases[False]}
        ours["bias"] = next((bias for bias, keys in family.biases.items() if keys == given), None)
        if ours["bias"] is None:
            mistakes.append(f"jaxpt does not implement these biases: {given}")
    return ours


def _validate(ours: Settings, family: HuggingFace, place: str, mistakes: list[str]) -> ModelConfig:
    if mistakes:
        raise UserError("\n".join(f"{place}: {mistake}." for mistake in mistakes))
    try:
        return ModelConfig.model_validate(ours)
    except ValidationError as error:
        theirs, lines = _their_keys(family), []
        for each in error.errors():
            key, problem = ".".join(map(str, each["loc"])), each["msg"]
            lines.append(f"{place}: {theirs.get(key, key)} is {each['input']!r:.80}: {problem}")
        raise UserError("\n".join(lines)) from None
