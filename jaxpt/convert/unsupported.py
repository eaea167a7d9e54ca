"""The mechanisms that other architectures have, and jaxpt lacks."""

import re
from typing import Any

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
