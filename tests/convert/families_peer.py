"""Random models that transformers makes, with their logits and gradients.

Run with its Python, on a folder that holds cases.json. Each case gets a folder there.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 500,
    "hidden_size": 96,  # Not a square, for the sake of Gemma's embedding scale.
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_model(settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        weight.data += (0.3 if "norm" in name else 0.1) * torch.randn_like(weight)
        if name.endswith(("q_proj.weight", "k_proj.weight")) and hasattr(
            model.model.layers[0].self_attn, "q_norm"
        ):
            weight.data[: len(weight) // 2] *= 8  # Heads of very different sizes.
    model.lm_head.weight.data[:5] *= 0.1  # So that greedy text has no special token.
    return model.eval()


def run(folder, settings, ids, fused=False):
    model, ids = random_model(settings), torch.tensor(ids)
    model.save_pretrained(folder / "model", save_original_format=not fused)
    output = model(ids, labels=ids)
    np.save(folder / "logits.npy", output.logits.detach().numpy())
    output.loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(folder / "gradients")


root = Path(sys.argv[1])
for name, case in json.loads((root / "cases.json").read_text()).items():
    run(root / name, **case)
