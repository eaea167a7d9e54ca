"""GPT-2."""

from jaxpt.families.family import REQUIRED, Family, Gguf, HuggingFace
from jaxpt.families.llama import QKV

CLASSIC = {"norm": "layer", "positions": "learned", "gated": False, "bias": True, "init_std": 0.02}

FAMILY = Family(
    preset=CLASSIC | {"activation": "gelu_tanh"},
    huggingface=HuggingFace(
        model_type="gpt2",
        architecture="GPT2LMHeadModel",
        modules={
            "transformer.wte": "embed",
            "transformer.wpe": "position",
            "transformer.h.{}.ln_1": "blocks.attention_norm",
            "transformer.h.{}.attn.c_attn": QKV,
            "transformer.h.{}.attn.c_proj": "blocks.attention.output",
            "transformer.h.{}.ln_2": "blocks.mlp_norm",
            "transformer.h.{}.mlp.c_fc": "blocks.mlp.up",
            "transformer.h.{}.mlp.c_proj": "blocks.mlp.down",
            "transformer.ln_f": "final_norm",
            "lm_head": "head",
        },
        settings={
            "n_layer": ("layers", REQUIRED),
            "n_embd": ("width", REQUIRED),
            "n_head": ("heads", REQUIRED),
            "n_inner": ("mlp_width", None),
            "n_positions": ("max_positions", 1024),
            "activation_function": ("activation", "gelu_new"),
            "layer_norm_epsilon": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("tie_embeddings", True),
            "resid_pdrop": ("dropout", 0.1),
            "embd_pdrop": ("dropout", 0.1),
            "initializer_range": ("init_std", 0.02),
        },
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        attention_dropout="attn_pdrop",
        conv1d=True,
        ignored={r"h\.\d+\.attn\.(masked_)?bias": "the stored causal masks"},
    ),
    gguf=Gguf("gpt2"),
)
