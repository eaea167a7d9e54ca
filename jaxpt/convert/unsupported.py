"""The mechanisms that other architectures have, and jaxpt lacks."""

import re
from typing import Any

# A mechanism: the model types that always have it, and the keys in config.json that ask for it.
_MISSING = {
    "a mixture of experts": ("", r".*_experts"),
    "sliding-window attention": ("", "sliding_window"),
    "biases on queries, keys and values alone": ("qwen2.*", ""),
    "layers without rotary positions": ("smollm3", "no_rope_layers"),
    "norms after each sub-layer": ("olmo[23]|gemma[23].*", ""),
    "QK-norm over all heads": ("olmo[23e]", ""),
    "Gemma's norm and embedding scale": ("gemma.*", ""),
    "a soft cap on logits": ("", ".*softcapping"),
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
    if settings.get("use_sliding_window") is False:
        asked.discard("sliding_window")
    missing = [
        mechanism
        for mechanism, (types, keys) in _MISSING.items()
        if re.fullmatch(types, model_type) or any(re.fullmatch(keys, key) for key in asked)
    ]
    if missing:
        return f"which needs what jaxpt does not implement: {'; '.join(missing)}"
    return "for which jaxpt has no table of weight names"
