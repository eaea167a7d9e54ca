"""Small models whose weights are large enough for any fault in their layout to show."""

import zlib

import numpy as np

from jaxpt.config.model import ModelConfig
from jaxpt.convert.hf_weights import Pretrained
from jaxpt.model.network import Network
from tests.tokenizer.samples import trained

LLAMA3 = {"factor": 8, "original_max_positions": 32}

VARIANTS = {
    "llama": {"heads": 8, "kv_heads": 2, "rope_theta": 500_000},
    "llama-scaled": {"bias": True, "head_size": 32, "rope_scaling": LLAMA3, "norm_eps": 0.1},
    "qwen3": {"family": "qwen3", "kv_heads": 2, "head_size": 24},
    "gpt2": {"family": "gpt2"},
    "bert": {"family": "bert"},
}


def random_model(tokenizer=None, **keys):
    sizes = {"layers": 2, "width": 64, "heads": 4, "mlp_width": 96, "max_positions": 128}
    config, tokenizer = ModelConfig(**sizes | keys), tokenizer or trained()
    network = Network(config, tokenizer.vocab_size)

    def weight(name):
        draw = np.random.default_rng(zlib.crc32(name.encode()))
        values = 0.2 * draw.standard_normal(network.real_shape(name), np.float32)
        return values + 1 if name.endswith("scale") else values

    return Pretrained("random", config, tokenizer, weight)
