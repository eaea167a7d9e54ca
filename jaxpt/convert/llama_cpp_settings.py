"""A model's settings in a GGUF file, and those that llama.cpp would not honour."""

from collections.abc import Iterator

import gguf

from jaxpt.config.model import ModelConfig
from jaxpt.config.pattern import LayerSpec, is_nth
from jaxpt.config.rotary import SCALING_KEYS, RopeScaling
from jaxpt.families import FAMILIES
from jaxpt.model.geometry import rotary_gain

GGUF = {name: family.gguf for name, family in FAMILIES.items() if family.gguf}


def config_obstacles(config: ModelConfig) -> Iterator[str]:
    """What llama.cpp cannot do with a model that transformers can run."""
    name, specs = config.family, config.all_layer_specs
    family, preset = GGUF[name], FAMILIES[name].preset
    if config.activation != (activation := preset.get("activation", "silu")):
        yield f"model.activation is {config.activation}, but llama.cpp uses {activation}"
    if config.bias != preset.get("bias", False) and not family.biases:
        yield f"llama.cpp does not apply model.bias to {name}"
    if family.heads_fill_width and config.heads * config.head_size != config.width:
        yield f"llama.cpp needs a model.head_size of width / heads for {name}"
    if config.experts and not config.experts.renormalize:
        yield "model.experts.renormalize is false, but llama.cpp always renormalises"
    if config.experts and not all(spec.experts for spec in specs):
        yield "model.pattern has dense layers among the experts, which llama.cpp does not read"
    every, period = family.no_rope_every, _period(config)
    if every and any(bool(s.rope_theta) == is_nth(n, every) for n, s in enumerate(specs)):
        yield f"model.pattern differs from llama.cpp's, where one layer in {every} has no rotation"
    if family.windows and any(bool(s.window) == is_nth(n, period) for n, s in enumerate(specs)):
        yield "model.pattern must have its layers with no window at even intervals for llama.cpp"
    window = min((spec.window for spec in specs if spec.window), default=None)
    if window and not family.windows and window < (config.max_positions or 0):
        yield (
            f"llama.cpp has no sliding window for {name}, so it needs a model.max_positions of at "
            f"most model.window ({window})"
        )
    if scaling := usual_layer(config).rope_scaling:
        yield from _scaling_obstacles(config, scaling)


def _scaling_obstacles(config: ModelConfig, scaling: RopeScaling) -> Iterator[str]:
    family = GGUF[config.family]
    if scaling.type == "llama3" and not family.rope_scaling:
        yield f"llama.cpp does not apply model.rope_scaling of type llama3 to {config.family}"
    for key in ("beta_slow", "beta_fast") if scaling.type == "yarn" else ():
        if getattr(scaling, key) != (fixed := SCALING_KEYS["yarn"][key]):
            yield f"llama.cpp takes model.rope_scaling.{key} to be {fixed:g}"
    if scaling.type == "yarn" and scaling.factor < 1:
        yield "llama.cpp needs a model.rope_scaling.factor of at least 1 for yarn"
    if scaling.attention_factor and family.windows:
        yield "llama.cpp would apply model.rope_scaling.attention_factor to unscaled layers too"


def usual_layer(config: ModelConfig) -> LayerSpec:
    """The layer whose rotary settings are the file's."""
    return min(config.layer_specs, key=lambda spec: (not spec.rope_theta, bool(spec.window)))


def _period(config: ModelConfig) -> int:
    """Up to and with the first layer that has no window."""
    return [*(spec.window for spec in config.all_layer_specs), None].index(None) + 1


def add_settings(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.expert_width or config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if config.norm == "layer":
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)
    if config.experts:
        writer.add_expert_count(config.experts.count)
        writer.add_expert_used_count(config.experts.active)
        writer.add_expert_feed_forward_length(config.expert_width)
    _add_context(writer, config)
    if (usual := usual_layer(config)).rope_theta:
        writer.add_rope_freq_base(usual.rope_theta)
        writer.add_rope_dimension_count(config.head_size)
    if usual.rope_scaling and usual.rope_scaling.type != "llama3":  # That one is a tensor.
        _add_scaling(writer, usual.rope_scaling)


def _add_context(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    local = next((spec for spec in config.layer_specs if spec.window), None)
    if local and local.window and GGUF[config.family].windows:
        writer.add_sliding_window(local.window)
        writer.add_sliding_window_pattern(_period(config))
        writer.add_rope_freq_base_swa(local.rope_theta or 0)
    writer.add_context_length(config.max_positions or 0)


def _add_scaling(writer: gguf.GGUFWriter, scaling: RopeScaling) -> None:
    writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.type))
    writer.add_rope_scaling_factor(scaling.factor)
    if scaling.original_max_positions:
        writer.add_rope_scaling_orig_ctx_len(scaling.original_max_positions)
    if scaling.attention_factor:  # llama.cpp multiplies this by YaRN's usual one.
        usual = rotary_gain(scaling.model_copy(update={"attention_factor": None}))
        writer.add_rope_scaling_attn_factors(scaling.attention_factor / usual)
