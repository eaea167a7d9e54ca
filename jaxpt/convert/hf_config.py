"""A ModelConfig as transformers' `config.json`, and back. It needs no JAX.

Both versions of transformers are served: a file is read in either's spelling, and written in both.
"""

import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from jaxpt.config.model import (
    MAX_LAYERS,
    SCALING_KEYS,
    LayerConfig,
    ModelConfig,
    is_nth,
    shortest_pattern,
)
from jaxpt.config.section import Count, Whole
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.families.family import REQUIRED, HuggingFace
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.huggingface import CONFIG, fetch

Settings = dict[str, Any]

# The activations that transformers has other names for. The rest are named alike.
ACTIVATION_ALIASES = {"swish": "silu"} | dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"
)
# These go from a model to its export. Older models keep here what generation_config.json now has.
GENERATION_KEYS = re.compile(
    r".*_token_id|tokenizer_class|task_specific_params|do_sample|temperature|(top|min|typical)_[kp]"
    r"|(max|min)_(length|new_tokens)|num_beams|early_stopping|(length|repetition)_penalty"
    r"|no_repeat_ngram_size|bad_words_ids|(begin_)?suppress_tokens"
)
# transformers obeys these in any model, so they can have only this value here.
_ALWAYS_FIXED: Settings = {
    "add_cross_attention": False,
    "auto_map": None,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": None,
}
# Read elsewhere, or about the file, other tasks' heads, or how transformers computes.
_HARMLESS = re.compile(
    r"_.*|.*dtype|(output|pooler|summary|classifier)_.*|rope_(theta|scaling|parameters)"
    r"|architectures|model_type|vocab_size|transformers_version|use_cache|is_causal"
    r"|id2label|label2id|gradient_checkpointing|pretraining_tp|reorder_and_upcast_attn|n_ctx"
    r"|is_llama_config|directionality|layer_types|sliding_window|max_window_layers"
    r"|transformers\.js_config|cache_implementation|original_max_position_embeddings|"
    + GENERATION_KEYS.pattern
)
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ROPE_SHARE = "partial_rotary_factor"
_LOCAL_BASE = "rope_local_base_freq"
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_THEIR_ROPE_KEYS = {"original_max_positions": _ORIGINAL_CONTEXT}
_NEUTRAL_ROPE = {_ROPE_SHARE: 1, "truncate": True}
_ONLY_IF_LATENT = {"mscale", "mscale_all_dim"}  # No other attention of theirs obeys them in full.
# These only steer training, or are compared in another form.
_FREE_IN_EXPERTS = ("balance", "bias_rate", "z_loss", "mlp_width", "dense_layers")
_SECTIONS = ("experts", "latent", "delta")


def read_config(model: str) -> tuple[ModelConfig, Settings]:
    """The shape of a folder or Hub model, and its `config.json`.

    A setting that transformers would obey is honoured, or refused by its name.
    """
    if (folder := fetch(model, [CONFIG])).is_file():
        raise UserError(
            f"{model}: is a file. Give a model's folder: the run_dir of a config, or one for "
            "transformers."
        )
    path, place = folder / CONFIG, f"{model}/{CONFIG}"
    if not path.is_file():
        raise UserError(f"{model}: has no {CONFIG}, so it is not a Hugging Face model folder.")
    settings = text_settings(files.read_json(path))
    names = {family.huggingface.model_type: name for name, family in FAMILIES.items()}
    if not (name := names.get(kind := str(settings.get("model_type")))):
        raise UserError(f"{place}: model_type is {kind}. Only {', '.join(names)} can be read.")
    try:
        config = _model_of(settings, name)
    except UserError as error:
        raise UserError(f"{place}: {error}.") from None
    family = FAMILIES[name].huggingface
    known = {*family.settings, *family.fixed, *family.by_layer, *family.synonyms, *_ALWAYS_FIXED}
    known |= {family.attention_dropout, *family.biases.get(False, ()), *family.inert}
    known |= family.renamed.keys()
    if unknown := sorted(key for key in settings.keys() - known if not _HARMLESS.fullmatch(key)):
        log.warning("%s: left out, as %s has no such setting: %s.", place, name, ", ".join(unknown))
    if config.max_positions is None:
        raise UserError(f"{place}: needs a {family.their_keys['max_positions']}.")
    return config, settings


def text_settings(settings: Settings) -> Settings:
    """A `config.json` as it is, or that of the text model within one that also sees images."""
    text, kind = settings.get("text_config"), settings.get("model_type")
    for family in (each.huggingface for each in FAMILIES.values()):
        if kind and kind == family.multimodal_type and isinstance(text, dict):
            shared = ("tie_word_embeddings", *_ALWAYS_FIXED)
            outer = {key: settings[key] for key in shared if key in settings}
            return outer | text | {"model_type": family.model_type}
    return settings


def skipped_positions(settings: Settings, family: HuggingFace) -> int:
    """The rows of their table of positions that come before the first position's."""
    if not family.positions_follow_padding:
        return 0
    if not isinstance(padding := settings.get("pad_token_id", 1), int) or padding < -1:
        raise UserError(f"pad_token_id is {padding!r:.80}, but the positions are counted from it")
    return padding + 1


def _in_usual_terms(settings: Settings, family: HuggingFace) -> Settings:
    """With each key that may have another name or place under its usual one, and none inert."""
    usual = {key: settings[s] for s, key in family.synonyms.items() if s in settings}
    usual |= {family.renamed.get(k, k): v for k, v in settings.items() if k not in family.inert}
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(usual.get(key), dict):
            usual[key] = {k: v for k, v in usual[key].items() if k not in family.inert}
            if _ROPE_SHARE in family.settings and _ROPE_SHARE in usual[key]:
                usual[_ROPE_SHARE] = usual[key].pop(_ROPE_SHARE)
    if not (usual.get("rope_parameters") or usual.get("rope_scaling")):
        usual["rope_scaling"] = family.rope_scaling
    return usual


def _model_of(settings: Settings, name: str) -> ModelConfig:
    family, preset = FAMILIES[name].huggingface, FAMILIES[name].preset
    settings = _in_usual_terms(settings, family)
    fixed = {key: value for key, value in _ALWAYS_FIXED.items() if key not in family.settings}
    fixed |= {"is_causal": preset.get("causal", True)} | family.fixed
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            shown = textwrap.shorten(repr(settings[key]), 80, placeholder=" ...")
            raise UserError(f"{key} is {shown}, which jaxpt does not implement")
    ours: Settings = _read_settings(settings, family) | {"family": name, "pattern": []}
    if preset.get("positions") != "learned":
        ours |= _read_rope(settings, family.rope_theta, ours["max_positions"])
    if "latent" not in ours and (extra := _ONLY_IF_LATENT & set(ours.get("rope_scaling") or ())):
        raise UserError(f"yarn rope_scaling has {min(extra)}, which {name} does not implement")
    delta = ours.pop("delta", None)  # It waits for the layers that have it.
    uniform = _validated(ModelConfig, ours, family)
    if uniform.layers > MAX_LAYERS:
        raise UserError(f"needs at most {MAX_LAYERS:,} layers")
    ours |= _read_layers(settings, family, uniform)
    if any("mixer" in layer for layer in ours["pattern"]):
        ours["delta"] = delta
    if uniform.query_scalar == uniform.head_size:
        ours["query_scalar"] = None
    if (experts := uniform.experts) and "experts.balance" in family.their_keys:
        ours["experts"]["balance"] = round(experts.balance * experts.active, 12)
    return _validated(ModelConfig, ours, family)


def _validated(schema: type[BaseModel], keys: Settings, family: HuggingFace) -> Any:
    try:
        return schema.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = ".".join(map(str, first["loc"])), first["msg"].rstrip(".")
        theirs = family.their_keys.get(key, key)
        raise UserError(f"{theirs} is {first['input']!r:.80}: {problem}") from None


def _read_settings(settings: Settings, family: HuggingFace) -> Settings:
    ours: Settings = {}
    for theirs, (key, default) in family.settings.items():
        if (value := settings.get(theirs, default)) is REQUIRED:
            raise UserError(f"{theirs} is missing")
        section, _, inner = key.rpartition(".")
        holder = ours.setdefault(section, {}) if section else ours
        if holder.setdefault(inner, value) != value:
            both = " and ".join(k for k, (same, _) in family.settings.items() if same == key)
            raise UserError(f"{both} differ, but are one setting here ({key})")
    if "activation" in ours:
        ours["activation"] = ACTIVATION_ALIASES.get(str(ours["activation"]), ours["activation"])
    _read_sizes(ours, family, skipped_positions(settings, family))
    if family.biases:
        given = {key: settings.get(key) or False for key in family.biases[False]}
        ours["bias"] = next((bias for bias, keys in family.biases.items() if keys == given), None)
        if ours["bias"] is None:
            raise UserError(f"jaxpt does not implement these biases: {given}")
    return ours


def _read_sizes(ours: Settings, family: HuggingFace, skipped_positions: int) -> None:
    """Work out those sizes of ours for which they give a part or a count."""

    def number(key: str) -> int:
        section, _, inner = key.rpartition(".")
        if not isinstance(value := ours.get(section, ours)[inner], int) or value < 1:
            raise UserError(f"{family.their_keys[key]} is {value!r:.80}, and must be above 0")
        return value

    if "latent.plain_size" in family.their_keys:
        ours["head_size"] = number("latent.plain_size") + number("latent.rope_size")
        del ours["latent"]["plain_size"]
    if "experts.shared_count" in family.their_keys:
        shared = number("experts.shared_count") * number("experts.mlp_width")
        ours["experts"]["shared_width"] = shared
        del ours["experts"]["shared_count"]
    if skipped_positions:
        ours["max_positions"] = number("max_positions") - skipped_positions


def _read_rope(settings: Settings, theta: float, context: Any) -> Settings:
    """Our `rope_theta` and `rope_scaling`. `theta` and `context` stand in for absent keys."""
    new = _rope_of(settings, _FULL) or settings.get("rope_parameters")
    rope = _merged_rope(settings.get("rope_theta"), settings.get("rope_scaling"), new)
    theta, kind = rope.pop("rope_theta", theta), str(rope.pop("rope_type", "default"))
    if kind == "default" and not rope:
        return {"rope_theta": theta, "rope_scaling": None}
    if kind not in SCALING_KEYS:
        known = ", ".join(SCALING_KEYS)
        raise UserError(f"rope_scaling is {kind} with {rope}; only {known} are implemented")
    if kind != "linear":  # transformers 5 would take one outside over the one inside.
        rope = _merged_rope(None, rope, {_ORIGINAL_CONTEXT: settings.get(_ORIGINAL_CONTEXT)})
    if kind == "yarn":
        rope.setdefault(_ORIGINAL_CONTEXT, context)
    names = {_THEIR_ROPE_KEYS.get(key, key): key for key in ("factor", *SCALING_KEYS[kind])}
    needed = names.keys() if kind == "llama3" else {"factor"}
    if extra := rope.keys() - names.keys():
        raise UserError(f"{kind} rope_scaling has {min(extra)}, which jaxpt does not implement")
    if missing := needed - rope.keys():
        raise UserError(f"{kind} rope_scaling lacks {min(missing)}")
    scaling = {"type": kind} | {names[key]: value for key, value in rope.items()}
    return {"rope_theta": theta, "rope_scaling": scaling}


def _rope_of(settings: Settings, layer_type: str) -> Any:
    parameters = settings.get("rope_parameters")
    return parameters.get(layer_type) if isinstance(parameters, dict) else None


def _merged_rope(base: Any, *spellings: Any) -> Settings:
    """The keys of all the spellings, which must agree where several have one."""
    rope: Settings = {"rope_theta": base} if base else {}
    for spelling in filter(None, spellings):
        for name, value in spelling.items() if isinstance(spelling, dict) else [("type", spelling)]:
            key = "rope_type" if name == "type" else name
            if value not in (None, _NEUTRAL_ROPE.get(key)) and rope.setdefault(key, value) != value:
                raise UserError(f"{key} is given as both {rope[key]} and {value}")
    return rope


class _LayerKeys(BaseModel):
    """Their keys for what differs between layers. A default holds in a family that lacks one."""

    use_sliding_window: bool = True
    sliding_window: Count | None = None
    layer_types: list[str] | None = None
    max_window_layers: int | None = None
    """The layers from this one on have the window."""
    sliding_window_pattern: Count | None = None
    """Every layer has the window but each nth."""
    local_attention: Whole | None = None
    """The width of a two-sided window, less the query's own token."""
    global_attn_every_n_layers: Count | None = None
    """Every layer has the window but the first of each n."""
    full_attention_interval: Count | None = None
    """Every layer is recurrent but each nth."""
    no_rope_layers: list[bool] | None = None
    """True for a layer that does have rotary positions."""
    no_rope_layer_interval: Count | None = None
    mlp_only_layers: list[int] | None = None
    decoder_sparse_step: Count = 1

    @property
    def window(self) -> int | None:
        if self.local_attention is not None:
            return self.local_attention // 2 + 1
        return self.sliding_window if self.use_sliding_window else None

    def layer_type(self, n: int) -> str:
        if not self.full_attention_interval:
            return _SLIDING if self.slides(n) else _FULL
        if self.layer_types:
            return _LINEAR if self.layer_types[n] == _LINEAR else _FULL
        return _FULL if is_nth(n, self.full_attention_interval) else _LINEAR

    def has_rope(self, n: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[n]
        return not is_nth(n, self.no_rope_layer_interval)

    def slides(self, n: int) -> bool:
        if not self.window:
            return False
        if self.layer_types:
            return self.layer_types[n] == _SLIDING
        if self.global_attn_every_n_layers:
            return n % self.global_attn_every_n_layers > 0
        if self.no_rope_layer_interval:
            return not self.has_rope(n)
        return n >= (self.max_window_layers or 0) and not is_nth(n, self.sliding_window_pattern)

    def is_dense(self, n: int) -> bool:
        return n in (self.mlp_only_layers or ()) or not is_nth(n, self.decoder_sparse_step)


def _read_layers(settings: Settings, family: HuggingFace, uniform: ModelConfig) -> Settings:
    """Our `window` and `pattern`, for a model that is otherwise `uniform`."""
    given = {"sliding_window_pattern": family.full_attention_every}
    given |= {key: settings.get(key, value) for key, value in family.by_layer.items()}
    keys: _LayerKeys = _validated(_LayerKeys, given, family)
    for name in ("layer_types", "no_rope_layers"):
        if (listed := getattr(keys, name)) is not None and len(listed) < uniform.layers:
            raise UserError(f"{name} lists {len(listed)} of the {uniform.layers} layers")
    slides = [keys.slides(n) for n in range(uniform.layers)]
    if settings.get("layer_types") not in (None, list(map(keys.layer_type, range(uniform.layers)))):
        raise UserError(
            f"layer_types is {settings['layer_types']!r:.80}, "
            f"which {family.model_type} cannot have with these settings"
        )
    window = keys.window if any(slides) else None
    local = _read_local_rope(settings, family, uniform) if family.local_rope else {}

    def own(n: int) -> Settings:
        changes = dict(local) if slides[n] else {}
        if window and not slides[n]:
            changes["window"] = None
        if not keys.has_rope(n):
            changes["rope_theta"] = None
        if keys.layer_type(n) == _LINEAR:
            changes["mixer"] = "gated_delta"
        if keys.is_dense(n):
            changes["experts"] = None
        return changes

    pattern = [own(n) for n in range(uniform.layers)]
    return {"window": window, "pattern": shortest_pattern(pattern) if any(pattern) else []}


def _read_local_rope(settings: Settings, family: HuggingFace, uniform: ModelConfig) -> Settings:
    """The rotary keys of a layer with a window."""
    has_key = _LOCAL_BASE in family.by_layer
    rope = _merged_rope(has_key and settings.get(_LOCAL_BASE), _rope_of(settings, _SLIDING))
    base = rope.pop("rope_theta", family.by_layer.get(_LOCAL_BASE, uniform.rope_theta))
    if has_key and settings.get(_LOCAL_BASE, base) is None:  # As transformers 4 takes null.
        base = uniform.rope_theta
    if rope.pop("rope_type", "default") != "default" or rope:
        raise UserError("rope_parameters scales sliding_attention, which jaxpt does not read")
    is_own = has_key or base != uniform.rope_theta
    return {"rope_theta": base if is_own else "inherit", "rope_scaling": None}


def write_config(config: ModelConfig) -> Settings:
    """Every setting explicitly, as nearly as the family's keys allow."""
    family = FAMILIES[config.family].huggingface
    ours: Settings = config.model_dump()
    _, usual = family.settings.get(family.their_keys.get("activation", ""), ("", ""))
    if ACTIVATION_ALIASES.get(usual) == config.activation:  # Some loaders take no other name.
        ours["activation"] = usual
    elif config.activation == "gelu_tanh":
        ours["activation"] = "gelu_new"
    ours["init_std"] = min(config.init_std, 1.0)  # transformers 5 accepts no more.
    ours["query_scalar"] = config.query_scalar or config.head_size
    for section in _SECTIONS:
        ours |= {f"{section}.{key}": value for key, value in getattr(config, section) or ()}
    if config.latent:
        ours["latent.plain_size"] = config.head_size - config.latent.rope_size
    if experts := config.experts:
        has_experts = [bool(spec.experts) for spec in config.all_layer_specs]
        ours["experts.dense_layers"] = has_experts.index(True)
        ours["experts.shared_width"] = config.shared_width
        ours["experts.shared_count"] = max(1, config.shared_width // config.expert_width)
        ours["experts.balance"] = experts.balance / experts.active  # Theirs is k at even loads.
        has_own_key = "experts.mlp_width" in family.their_keys
        ours["experts.mlp_width" if has_own_key else "mlp_width"] = config.expert_width
    settings: Settings = {"architectures": [family.architecture], "model_type": family.model_type}
    settings |= {theirs: ours.get(key, usual) for theirs, (key, usual) in family.settings.items()}
    settings |= family.biases.get(config.bias, {}) | family.fixed | {family.attention_dropout: 0.0}
    settings |= {key: value for key, value in family.inert.items() if value is not None}
    settings |= _write_layers(config, family)
    if config.rope_theta:
        settings |= _write_rope(config, family)
    if family.positions_follow_padding:
        settings["pad_token_id"] = -1  # No token has this id, and the positions then start at 0.
    theirs = {usual: own for own, usual in family.renamed.items()}
    return {theirs.get(key, key): value for key, value in settings.items()}


def _write_layers(config: ModelConfig, family: HuggingFace) -> Settings:
    specs = config.all_layer_specs
    window = next((spec.window for spec in specs if spec.window), None)
    if family.local_rope:  # transformers makes a window's mask even if no layer uses it.
        window = window or config.window or family.by_layer.get("sliding_window", 65)
    types = [
        _LINEAR if s.mixer == "gated_delta" else _SLIDING if s.window else _FULL for s in specs
    ]
    interval = [*types[1:], _FULL].index(_FULL) + 1
    if "global_attn_every_n_layers" in family.by_layer:  # transformers 4 reads only that.
        types = [_SLIDING if n % interval else _FULL for n in range(config.layers)]
    settings = {
        "use_sliding_window": bool(window),
        "sliding_window": window,
        "local_attention": window and 2 * (window - 1),
        "global_attn_every_n_layers": interval,
        "layer_types": types,
        "no_rope_layers": [int(bool(spec.rope_theta)) for spec in specs],
        "mlp_only_layers": [n for n, spec in enumerate(specs) if not spec.experts],
        "decoder_sparse_step": 1,
    }
    return {key: value for key, value in settings.items() if key in family.by_layer}


def _write_rope(config: ModelConfig, family: HuggingFace) -> Settings:
    rotary = [spec for spec in config.layer_specs if spec.rope_theta]
    usual = next((spec for spec in rotary if not (family.local_rope and spec.window)), config)
    stretch = None
    if scaling := usual.rope_scaling:
        keys = scaling.model_dump(exclude={"type"}, exclude_none=True)
        keys = {key: value for key, value in keys.items() if value != _NEUTRAL_ROPE.get(key)}
        stretch = {"rope_type": scaling.type}
        stretch |= {_THEIR_ROPE_KEYS.get(key, key): value for key, value in keys.items()}
    new: Settings = {"rope_type": "default", "rope_theta": usual.rope_theta} | (stretch or {})
    if _ROPE_SHARE in family.settings:
        new[_ROPE_SHARE] = config.rope_share
    old: Settings = {"rope_theta": usual.rope_theta, "rope_scaling": stretch}
    if _LOCAL_BASE in family.by_layer:
        base = next((s.rope_theta for s in rotary if s.window), family.by_layer[_LOCAL_BASE])
        old = {_LOCAL_BASE: base} | old
    if family.local_rope:
        local = {"rope_type": "default", "rope_theta": old.get(_LOCAL_BASE, usual.rope_theta)}
        new = {_FULL: new, _SLIDING: local}
    return {"rope_parameters": new} | old


def spelt_as_before(config: ModelConfig, before: Settings) -> Settings:
    """`write_config`, with each setting that has not changed as the model's origin spelt it."""
    family, written = FAMILIES[config.family].huggingface, write_config(config)
    before = text_settings(before)
    if before.get("model_type") != family.model_type:
        return written

    def meaning(settings: Settings) -> Settings | None:
        with suppress(UserError):
            return write_config(_model_of(settings, config.family))
        return None

    meant = meaning(written)
    for key in (*family.settings, *family.by_layer, "rope_theta"):
        if key in before and meaning(trial := written | {key: before[key]}) == meant:
            written = trial
    return written


def why_config_unsupported(config: ModelConfig) -> list[str]:
    """The keys whose values the family cannot express.

    One that its `config.json` does not have must be as in its preset, so a new key of the model is
    refused until a family maps it.
    """
    family = FAMILIES[config.family].huggingface
    free = {*family.their_keys, "dropout", "init", "pattern", *LayerConfig.model_fields, *_SECTIONS}
    if config.latent:
        free.add("head_size")
    preset = dict(_smallest(config.family))
    preset |= {"kv_heads": config.heads, "head_size": config.width / config.heads}
    needs = {key: preset[key] for key, value in config if key not in free and value != preset[key]}
    if config.bias in family.biases:
        needs.pop("bias", None)
    if "experts.shared_width" in free and config.experts and not config.shared_width:
        return [_mismatch(config, "experts.shared_width", 0, "a shared expert")]
    if "token_types" in free and not config.token_types:
        needs["token_types"] = "at least 1"
    if config.qk_norm == "all_heads" and "qk_norm" in free:
        needs["qk_norm"] = "true or false"
    if family.heads_divide_width and config.width % config.heads:
        needs["width"] = "a multiple of heads"
    found = [_mismatch(config, key, getattr(config, key), value) for key, value in needs.items()]
    return found or list(_lost_in_writing(config))


def _smallest(family: str) -> ModelConfig:
    """A model that is the family's preset, with room for each of its mixers."""
    return ModelConfig(family=family, layers=4, width=64, heads=1)


def _lost_in_writing(config: ModelConfig) -> Iterator[str]:
    """What the layers would not have when they were read back."""
    name, keys = config.family, FAMILIES[config.family].huggingface.their_keys
    if bool(config.experts) != ("experts.count" in keys):
        yield f"model.experts is {'set' if config.experts else 'null'}, unlike that of {name}"
        return
    if config.experts and config.experts.active == 1 and "experts.renormalize" not in keys:
        yield f"model.experts.active is 1, but {name} renormalises, and so needs more"
        return
    mixers = {layer.mixer for layer in _smallest(name).layer_specs}
    if others := {layer.mixer for layer in config.layer_specs} - mixers:
        yield f"model.mixer is {min(others)} in a layer, which {name} cannot have"
        return
    try:
        read = _model_of(write_config(config), name)
    except UserError as error:
        yield f"in the config.json of a {name}, {error}"
        return
    for key, ours in config.experts or ():
        theirs = getattr(read.experts, key)
        if key == "shared_width":
            ours, theirs = config.shared_width, read.shared_width
        if key not in _FREE_IN_EXPERTS and ours != theirs:
            yield _mismatch(config, f"experts.{key}", ours, theirs)
    for key in LayerConfig.model_fields:
        for n, layers in enumerate(zip(config.all_layer_specs, read.all_layer_specs, strict=True)):
            ours, theirs = (getattr(layer, key) for layer in layers)
            if ours != theirs and not (key == "experts" and ours and theirs):
                where = f"pattern: the {key} of layer {n}" if config.pattern else key
                yield f"model.{where} is not one that {name} can have"
                break


def _mismatch(config: ModelConfig, key: str, value: Any, needed: Any) -> str:
    def shown(each: Any) -> str:
        return f"{each:g}" if isinstance(each, float) else str(each).lower().replace("none", "null")

    return f"model.{key} is {shown(value)}, but {config.family} needs {shown(needed)}"
