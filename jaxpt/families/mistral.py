"""Mistral: Llama that may have a sliding window."""

from dataclasses import replace

from jaxpt.families import llama
from jaxpt.families.family import Family

FAMILY = Family(
    preset={"tie_embeddings": False},
    huggingface=replace(
        llama.RELATIVE,
        model_type="mistral",
        architecture="MistralForCausalLM",
        settings=llama.settings(num_key_value_heads=8, max_position_embeddings=131_072),
        by_layer={"sliding_window": 4096},
    ),
    gguf=llama.FAMILY.gguf,
)
