"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from jaxpt.families import llama
from jaxpt.families.family import Family, ForcedTokenizer, Gguf

SWITCHED_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}

FAMILY = Family(
    preset={"bias": "qkv", "norm_eps": 1e-6},
    huggingface=replace(
        llama.RELATIVE,
        model_type="qwen2",
        architecture="Qwen2ForCausalLM",
        settings=llama.settings(num_key_value_heads=32, max_position_embeddings=32_768),
        by_layer=SWITCHED_WINDOW | {"layer_types": None, "max_window_layers": 28},
        forced_tokenizer=ForcedTokenizer(
            "qwen2", {"type": "NFC"}, otherwise={"family": "llama", "bias": "attention"}
        ),
    ),
    gguf=Gguf("qwen2", heads_fill_width=True),
)
