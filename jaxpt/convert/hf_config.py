"""A ModelConfig as transformers' `config.json`, and back. It needs no JAX."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from jaxpt.config.model import (
    MAX_LAYERS,
    SCALING_KEYS,
    LayerSpec,
    ModelConfig,
    RopeScaling,
    is_nth,
    shortest_pattern,
)
from jaxpt.config.section import Count
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.families.family import REQUIRED, HuggingFace
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.huggingface import CONFIG, fetch

# MERGED convert.huggingface_rope
# Rotary settings in `config.json`, in the spellings of both transformers 4 and 5.

Settings = dict[str, Any]

LOCAL_BASE = "rope_local_base_freq"  # Where layers with a window have a base of their own.
_THEIRS = {"original_max_positions": "original_max_position_embeddings"}
_NEUTRAL = {"partial_rotary_factor": 1, "truncate": True}


def write_rope(
    theta: float, scaling: RopeScaling | None, local_theta: float | None, has_key: bool
) -> Settings:
    stretch = None
    if scaling:
        keys = scaling.model_dump(exclude={"type"}, exclude_none=True)
        stretch = {"rope_type": scaling.type} | {_THEIRS.get(k, k): v for k, v in keys.items()}
    rope = {"rope_type": "default", "rope_theta": theta} | (stretch or {})
    old: Settings = {"rope_theta": theta, "rope_scaling": stretch}
    if not local_theta:
        return {"rope_parameters": rope} | old
    local = {"rope_type": "default", "rope_theta": local_theta}
    by_type = {"full_attention": rope, "sliding_attention": local}
    return {"rope_parameters": by_type} | ({LOCAL_BASE: local_theta} if has_key else {}) | old


def read_rope(settings: Settings, theta: float, context: Any, mistakes: list[str]) -> Settings:
    """Our `rope_theta` and `rope_scaling`. `theta` and `context` stand in for absent keys."""
    new = _of_type(settings, "full_attention") or settings.get("rope_parameters")
    rope = _merged(settings.get("rope_theta"), [settings.get("rope_scaling"), new], mistakes)
    ours = {"rope_theta": rope.pop("rope_theta", theta), "rope_scaling": None}
    kind = str(rope.pop("rope_type", "default"))
    if kind == "default" and not rope:
        return ours
    names = {_THEIRS.get(key, key): key for key in ("factor", *SCALING_KEYS.get(kind, ()))}
    if kind == "yarn":
        rope.setdefault(_THEIRS["original_max_positions"], context)
    needed = names.keys() if kind == "llama3" else {"factor"}
    if kind not in SCALING_KEYS:
        mistakes.append(
            f"rope_scaling is {kind} with {rope}; "
            f"only default, {', '.join(SCALING_KEYS)} are implemented"
        )
    elif extra := sorted(rope.keys() - names.keys()):
        mistakes.append(f"{kind} rope_scaling has {extra[0]}, which jaxpt does not implement")
    elif missing := sorted(needed - rope.keys()):
        mistakes.append(f"{kind} rope_scaling lacks {missing[0]}")
    else:
        ours["rope_scaling"] = {"type": kind} | {names[key]: value for key, value in rope.items()}
    return ours


def read_local_base(settings: Settings, theta: float, mistakes: list[str]) -> Any:
    """The base of the layers with a window, which are never scaled."""
    rope = _merged(settings.get(LOCAL_BASE), [_of_type(settings, "sliding_attention")], mistakes)
    base = rope.pop("rope_theta", theta)
    if rope.pop("rope_type", "default") != "default" or rope:
        mistakes.append("rope_parameters scales sliding_attention, which jaxpt does not read")
    return base


def _of_type(settings: Settings, layer_type: str) -> Any:
    parameters = settings.get("rope_parameters")
    return parameters.get(layer_type) if isinstance(parameters, dict) else None


def _merged(base: Any, forms: list[Any], mistakes: list[str]) -> Settings:
    """The keys of either version, which must agree if both are there."""
    rope: Settings = {"rope_theta": base} if base else {}
    for form in filter(None, forms):
        for key, value in form.items() if isinstance(form, dict) else [("type", form)]:
            if value in (None, _NEUTRAL.get(key)):
                continue
            if rope.setdefault(key := "rope_type" if key == "type" else key, value) != value:
                mistakes.append(f"{key} is given as both {rope[key]} and {value}")
    return rope


# MERGED convert.huggingface_layers
# A window and a pattern of layers as `config.json` says them. A family has some of these keys.

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Keys(BaseModel):
    """The defaults are what holds in a family that lacks the key."""

    use_sliding_window: bool = True
    sliding_window: Count | None = None
    layer_types: list[str] | None = None
    max_window_layers: int | None = None
    """The layers from this one on have the window."""
    sliding_window_pattern: Count | None = None
    """Every layer has the window but each nth."""
    no_rope_layers: list[bool] | None = None
    """True for a layer that does have rotary positions."""
    no_rope_layer_interval: Count | None = None
    mlp_only_layers: list[int] | None = None
    decoder_sparse_step: Count = 1

    def has_rope(self, n: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[n]
        return not is_nth(n, self.no_rope_layer_interval)

    def slides(self, n: int) -> bool:
        if self.layer_types:
            return self.layer_types[n] == _SLIDING
        if not (self.use_sliding_window and self.sliding_window):
            return False
        if self.no_rope_layer_interval:
            return not self.has_rope(n)
        return n >= (self.max_window_layers or 0) and not is_nth(n, self.sliding_window_pattern)

    def is_dense(self, n: int) -> bool:
        return n in (self.mlp_only_layers or ()) or not is_nth(n, self.decoder_sparse_step)


def write_layers(config: ModelConfig, family: HuggingFace) -> Settings:
    """As nearly as the family's keys allow. Reading them back shows whether that is exact."""
    specs = config.all_layer_specs
    window = next((spec.window for spec in specs if spec.window), None)
    if family.local_rope:  # transformers makes a window's mask even if no layer uses it.
        window = window or config.window or family.by_layer["sliding_window"]
    spelt = {
        "use_sliding_window": bool(window),
        "sliding_window": window,
        "layer_types": [_SLIDING if spec.window else _FULL for spec in specs],
        "no_rope_layers": [int(bool(spec.rope_theta)) for spec in specs],
        "mlp_only_layers": [n for n, spec in enumerate(specs) if not spec.experts],
        "decoder_sparse_step": 1,
    }
    settings = {key: value for key, value in spelt.items() if key in family.by_layer}
    if not config.rope_theta:
        return settings
    rotary, local_theta = [spec for spec in specs if spec.rope_theta], None
    usual = next((spec for spec in rotary if not (family.local_rope and spec.window)), config)
    if has_key := LOCAL_BASE in family.by_layer:
        local_theta = next((s.rope_theta for s in rotary if s.window), family.by_layer[LOCAL_BASE])
    elif family.local_rope:
        local_theta = usual.rope_theta
    return settings | write_rope(usual.rope_theta or 0, usual.rope_scaling, local_theta, has_key)


def read_layers(
    settings: Settings, family: HuggingFace, config: ModelConfig, mistakes: list[str]
) -> Settings:
    """Our `window` and `pattern`."""
    layers = config.layers
    given = {key: settings.get(key, value) for key, value in family.by_layer.items()}
    try:
        keys = _Keys(**{"sliding_window_pattern": family.full_attention_every} | given)
    except ValidationError as error:
        mistakes += [f"{e['loc'][0]} is {e['input']!r:.80}: {e['msg']}" for e in error.errors()]
        return {}
    for name in ("layer_types", "no_rope_layers"):
        if (listed := getattr(keys, name)) is not None and len(listed) < layers:
            mistakes.append(f"{name} lists {len(listed)} of the {layers} layers")
            return {}
    slides = [keys.slides(n) for n in range(layers)]
    window = keys.sliding_window if keys.use_sliding_window and any(slides) else None
    types = [_SLIDING if each and window else _FULL for each in slides]
    if settings.get("layer_types") not in (None, types):
        mistakes.append(
            f"layer_types is {settings['layer_types']!r:.80}, "
            f"which {family.model_type} cannot have with these settings"
        )
    local: Settings = {}
    if family.local_rope:
        usual = family.by_layer.get(LOCAL_BASE, config.rope_theta)
        base = read_local_base(settings, usual, mistakes)
        is_own = LOCAL_BASE in family.by_layer or base != usual
        local = {"rope_theta": base if is_own else "inherit", "rope_scaling": None}

    def own(n: int) -> Settings:
        changes = local if slides[n] else {"window": None} if window else {}
        changes = changes | ({} if keys.has_rope(n) else {"rope_theta": None})
        return changes | ({"experts": None} if keys.is_dense(n) else {})

    pattern = [own(n) for n in range(layers)]
    return {"window": window, "pattern": shortest_pattern(pattern) if any(pattern) else []}


# MERGED convert.unsupported
# The mechanisms that other architectures have, and jaxpt lacks.

# A mechanism: the model types that always have it, and the keys in config.json that ask for it.
_MISSING = {
    "a soft cap on attention scores": ("", "attn_logit_softcapping"),
    "attention sinks": ("gpt_oss", ""),
    "a router with sigmoid scores or groups of experts": ("", "n_group|topk_group|topk_method"),
    "scaled residual branches": ("", "residual_multiplier|scale_depth"),
    "chunked attention": ("", "attention_chunk_size"),
    "linear attention": ("", "linear_conv_kernel_dim"),
    "norms with no weights": ("olmo", ""),
    "attention and feed-forward in parallel": (
        "gptj|phi|cohere",
        "use_parallel_residual|parallel_attn",
    ),
    "rotary positions on part of a head": ("gptj|phi", "rotary_dim"),
    "fused gate and up projections": ("phi3", ""),
    "ALiBi positions": ("bloom|mpt", "alibi"),
    "positions that start at an offset": ("(xlm-)?roberta|camembert|opt", ""),
    "latent attention": ("", "kv_lora_rank"),
    "state-space layers": (".*mamba.*", ""),
    "an encoder with a decoder": ("", "is_encoder_decoder"),
    "image or audio inputs": ("", "(vision|audio)_config|image_size|num_mel_bins"),
}


def why_unsupported(model_type: str, settings: dict[str, Any]) -> str:
    """A clause that says why no family reads this model."""
    asked = {key for key, value in settings.items() if key and value}
    missing = [
        mechanism
        for mechanism, (types, keys) in _MISSING.items()
        if re.fullmatch(types, model_type) or any(re.fullmatch(keys, key) for key in asked)
    ]
    if missing:
        return f"which needs what jaxpt does not implement: {'; '.join(missing)}"
    return "for which jaxpt has no table of weight names"


# MERGED convert.huggingface_config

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
    ours |= read_layers(settings, family, config, mistakes)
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
