"""Llama 1 to 3 and SmolLM. Most other decoders are described by how they differ from it."""

from jaxpt.families.family import REQUIRED, Family, Gguf, HuggingFace

SIZES = {
    "num_hidden_layers": ("layers", REQUIRED),
    "hidden_size": ("width", REQUIRED),
    "num_attention_heads": ("heads", REQUIRED),
    "intermediate_size": ("mlp_width", REQUIRED),
    "initializer_range": ("init_std", 0.02),
}
SETTINGS = SIZES | {
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_size", None),
    "max_position_embeddings": ("max_positions", 2048),
    "hidden_act": ("activation", "silu"),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "tie_word_embeddings": ("tie_embeddings", False),
}

FAMILY = Family(
    preset={},
    huggingface=HuggingFace(
        model_type="llama",
        architecture="LlamaForCausalLM",
        modules={
            "model.embed_tokens": "embed",
            "model.layers.{}.input_layernorm": "blocks.attention_norm",
            "model.layers.{}.self_attn.q_proj": "blocks.attention.query",
            "model.layers.{}.self_attn.k_proj": "blocks.attention.key",
            "model.layers.{}.self_attn.v_proj": "blocks.attention.value",
            "model.layers.{}.self_attn.q_norm": "blocks.attention.query_norm",
            "model.layers.{}.self_attn.k_norm": "blocks.attention.key_norm",
            "model.layers.{}.self_attn.o_proj": "blocks.attention.output",
            "model.layers.{}.post_attention_layernorm": "blocks.mlp_norm",
            "model.layers.{}.mlp.gate_proj": "blocks.mlp.gate",
            "model.layers.{}.mlp.up_proj": "blocks.mlp.up",
            "model.layers.{}.mlp.down_proj": "blocks.mlp.down",
            "model.norm": "final_norm",
            "lm_head": "head",
        },
        settings=SETTINGS | {"attention_bias": ("bias", False), "mlp_bias": ("bias", False)},
        fixed={"rope_interleaved": False, "sliding_window": None},
        ignored={r".*\.rotary_emb\.inv_freq": "the stored rotary frequencies"},
        heads_divide_width=True,
    ),
    gguf=Gguf("llama", interleaved_rope=True, rope_scaling=True),
)
