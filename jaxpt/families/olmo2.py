"""OLMo 2: Llama with its norms after each sub-layer, and QK-norm over all heads."""

from dataclasses import replace

from jaxpt.families import llama
from jaxpt.families.family import Family, Gguf

OUTPUT_NORMS = {
    "model.layers.{}.post_attention_layernorm": "blocks.attention_output_norm",
    "model.layers.{}.post_feedforward_layernorm": "blocks.mlp_output_norm",
}

FAMILY = Family(
    preset={
        "branch_norm": "after",
        "qk_norm": "all_heads",
        "norm_eps": 1e-6,
        "rope_theta": 5e5,
        "tie_embeddings": False,
    },
    huggingface=replace(
        llama.RELATIVE,
        model_type="olmo2",
        architecture="Olmo2ForCausalLM",
        modules=llama.MODULES | OUTPUT_NORMS,
        settings=llama.settings(rms_norm_eps=1e-5),
        biases=llama.ATTENTION_BIASES,
    ),
    gguf=Gguf("olmo2", needs_head=True, heads_fill_width=True),
)
