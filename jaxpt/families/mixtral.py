"""Mixtral: Mistral with a mixture of experts."""

from dataclasses import replace

from jaxpt.families import llama, mistral
from jaxpt.families.family import Family

FAMILY = Family(
    preset={"tie_embeddings": False, "rope_theta": 1e6, "experts": {"count": 8, "active": 2}},
    huggingface=replace(
        llama.RELATIVE,
        model_type="mixtral",
        architecture="MixtralForCausalLM",
        modules={
            **llama.MODULES,
            "model.layers.{}.block_sparse_moe.gate": "blocks.experts.router",
            "model.layers.{}.block_sparse_moe.experts.{}.w1": "blocks.experts.routed.gate",
            "model.layers.{}.block_sparse_moe.experts.{}.w3": "blocks.experts.routed.up",
            "model.layers.{}.block_sparse_moe.experts.{}.w2": "blocks.experts.routed.down",
        },
        settings={
            **mistral.FAMILY.huggingface.settings,
            "rms_norm_eps": ("norm_eps", 1e-5),
            "num_local_experts": ("experts.count", 8),
            "num_experts_per_tok": ("experts.active", 2),
            "router_aux_loss_coef": ("experts.balance", 0.001),
        },
        synonyms={"num_experts": "num_local_experts"},
        by_layer={"sliding_window": None},
        fixed={"router_jitter_noise": 0.0},
        rope_theta=1e6,
    ),
    gguf=llama.FAMILY.gguf,
)
