"""SmolLM3: Llama with no rotary positions in every fourth layer."""

from dataclasses import replace

from jaxpt.families import llama
from jaxpt.families.family import Family, Gguf

FAMILY = Family(
    preset={"norm_eps": 1e-6, "rope_theta": 2e6, "pattern": [{}, {}, {}, {"rope_theta": None}]},
    huggingface=replace(
        llama.RELATIVE,
        model_type="smollm3",
        architecture="SmolLM3ForCausalLM",
        settings=llama.settings(
            num_key_value_heads=4, max_position_embeddings=32_768, tie_word_embeddings=True
        ),
        biases=llama.FAMILY.huggingface.biases,
        by_layer={
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "sliding_window": None,
            "layer_types": None,
        },
        rope_theta=2e6,
    ),
    gguf=Gguf("smollm3", interleaved_rope=True, no_rope_every=4),
)
