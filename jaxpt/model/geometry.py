"""What follows from a model's config, for the network and for the formats that store it."""

import math

import numpy as np

from jaxpt.config.model import LayerSpec, ModelConfig, RopeScaling

Sizes = dict[str, int]


def axis_sizes(config: ModelConfig, vocabulary_rows: int) -> Sizes:
    """The length of each axis of the weights, by the letters of devices/mesh.py."""
    experts = config.experts
    return {
        "D": config.width,
        "E": config.width,
        "F": config.mlp_width,
        "U": config.expert_width,
        "W": experts.shared_width if experts else 0,
        "N": experts.count if experts else 0,
        "R": experts.count if experts else 0,
        "H": config.heads,
        "G": config.kv_heads,
        "K": config.head_size,
        "V": vocabulary_rows,
        "P": config.max_positions or 0,
        "Y": config.token_types,
        "L": config.layers,
    }


def cache_name(spec: LayerSpec) -> str:
    """Layers with the same window keep their keys and values in one stack."""
    return f"cache_{spec.window or 'all'}"


def has_part(spec: LayerSpec, name: str) -> bool:
    """Whether a layer has the weight or the cache with this dotted name."""
    parts = name.split(".")
    if any(part.startswith("cache_") for part in parts):
        return cache_name(spec) in parts
    return ("mlp" if spec.experts else "experts") not in parts


def layers_with(config: ModelConfig, name: str) -> list[int]:
    """The layers that a stack has an entry for."""
    return [n for n, spec in enumerate(config.all_layer_specs) if has_part(spec, name)]


def rotary_rates(theta: float, head_size: int) -> np.ndarray:
    """The angle by which one position turns each pair of dimensions, before any scaling."""
    return theta ** (-np.arange(0, head_size, 2) / head_size)


def rotary_scales(theta: float, head_size: int, scaling: RopeScaling | None) -> np.ndarray:
    """What `scaling` multiplies each of those rates by."""
    rates = rotary_rates(theta, head_size)
    if not scaling or scaling.type == "linear":
        return np.full_like(rates, 1 / scaling.factor if scaling else 1)
    fastest = (scaling.original_max_positions or 0) / (2 * np.pi)  # Its turns in that context.
    if scaling.low_freq_factor:  # The ramp is linear in a pair's turns.
        bounds = np.array([scaling.low_freq_factor, scaling.high_freq_factor])
        return np.interp(fastest * rates, bounds, [1 / scaling.factor, 1])
    # YaRN's ramp is linear in a pair's index, between those that make beta turns.
    betas = np.array([scaling.beta_fast, scaling.beta_slow])
    first, last = head_size / 2 * np.log(fastest / betas) / max(math.log(theta), 1e-9)
    first, last = max(math.floor(first), 0), min(math.ceil(last), head_size - 1)
    ramp = np.clip((np.arange(len(rates)) - first) / ((last - first) or 1), 0, 1)
    return 1 + ramp * (1 / scaling.factor - 1)


def rotary_gain(scaling: RopeScaling | None) -> float:
    """What `scaling` multiplies queries and keys by."""
    if not scaling or scaling.type != "yarn":
        return 1
    return scaling.attention_factor or 1 + math.log(max(scaling.factor, 1)) / 10
