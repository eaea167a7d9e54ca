"""Qwen3: Llama with QK-norm."""

from jaxpt.families import llama
from jaxpt.families.family import Family, Gguf, HuggingFace

FAMILY = Family(
    preset={"qk_norm": True, "norm_eps": 1e-6},
    huggingface=HuggingFace(
        model_type="qwen3",
        architecture="Qwen3ForCausalLM",
        modules=llama.FAMILY.huggingface.modules,
        settings={
            **llama.SETTINGS,
            "num_key_value_heads": ("kv_heads", 32),
            "head_dim": ("head_size", 128),
            "max_position_embeddings": ("max_positions", 32768),
        },
        fixed={"attention_bias": False, "use_sliding_window": False},
    ),
    gguf=Gguf("qwen3"),
)
