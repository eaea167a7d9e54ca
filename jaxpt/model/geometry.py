"""What follows from a model's config, for the network and for the formats that store it."""

import numpy as np

from jaxpt.config.model import ModelConfig

Sizes = dict[str, int]


def axis_sizes(config: ModelConfig, vocabulary_rows: int) -> Sizes:
    """The length of each axis of the weights, by the letters of devices/mesh.py."""
    return {
        "D": config.width,
        "E": config.width,
        "F": config.mlp_width,
        "H": config.heads,
        "G": config.kv_heads,
        "K": config.head_size,
        "V": vocabulary_rows,
        "P": config.max_positions or 0,
        "Y": config.token_types,
        "L": config.layers,
    }


def rotary_rates(config: ModelConfig) -> np.ndarray:
    """The angle by which one position turns each pair of dimensions, before any scaling."""
    return (config.rope_theta or 1) ** (-np.arange(0, config.head_size, 2) / config.head_size)


def rotary_scales(config: ModelConfig) -> np.ndarray:
    """What `rope_scaling` multiplies each of those rates by."""
    rates = rotary_rates(config)
    if not (scaling := config.rope_scaling):
        return np.ones_like(rates)
    turns = scaling.original_max_positions * rates / (2 * np.pi)
    bounds = [scaling.low_freq_factor, scaling.high_freq_factor]
    return np.interp(turns, bounds, [1 / scaling.factor, 1])
