"""Qwen3: Llama with QK-norm."""

from dataclasses import replace

from jaxpt.families import llama, qwen2
from jaxpt.families.family import Family, Gguf

FAMILY = Family(
    preset={"qk_norm": True, "norm_eps": 1e-6},
    huggingface=replace(
        qwen2.FAMILY.huggingface,
        model_type="qwen3",
        architecture="Qwen3ForCausalLM",
        settings=qwen2.FAMILY.huggingface.settings | {"head_dim": ("head_size", 128)},
        biases=llama.ATTENTION_BIASES,
        forced_tokenizer=None,
    ),
    gguf=Gguf("qwen3"),
)
