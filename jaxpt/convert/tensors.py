"""Our weights as another tool's tensors, and back, from a table of its module names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jaxpt.config.geometry import axis_sizes
from jaxpt.config.model import ModelConfig
from jaxpt.convert.pretrained import Pretrained
from jaxpt.errors import UserError

# Their module, with {} for the layer, and ours. Several of ours are fused, output after output.
Modules = dict[str, str | tuple[str, ...]]

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

MARK = "jaxpt.export"  # In the header of every file of weights that is written here.


def weight_axes(config: ModelConfig) -> dict[str, str]:
    """The axes of each weight, for one layer. A projection's are "inputs->outputs"."""
    projections = {
        "blocks.attention.query": "D->HK",
        "blocks.attention.key": "D->GK",
        "blocks.attention.value": "D->GK",
        "blocks.attention.output": "HK->D",
        "blocks.mlp.gate": config.gated and "D->F",
        "blocks.mlp.up": "D->F",
        "blocks.mlp.down": "F->D",
        "head.transform": config.head_transform and "D->D",
    }
    norms = ["blocks.attention_norm", "blocks.mlp_norm"]
    norms += ["embed_norm" if config.post_norm else "final_norm"]
    norms += ["head.norm"] * config.head_transform
    axes = {
        "embed.weight": "VD",
        "position.weight": config.positions == "learned" and "PD",
        "token_type.weight": config.token_types > 0 and "YD",
        "blocks.attention.query_norm.scale": config.qk_norm and "K",
        "blocks.attention.key_norm.scale": config.qk_norm and "K",
        "head.weight": not config.tie_embeddings and "VD",
        "head.bias": config.head_transform and "V",
    }
    for name, equation in projections.items():
        axes[f"{name}.weight"] = equation
        axes[f"{name}.bias"] = config.bias and equation and equation.split("->")[1]
    for name in norms:
        axes |= {f"{name}.scale": "D", f"{name}.bias": config.norm == "layer" and "D"}
    return {name: letters for name, letters in axes.items() if letters}


@dataclass(frozen=True)
class Tensor:
    """One of their tensors, or one for each layer, and the weights of ours that it holds."""

    names: list[str]
    """A name for each layer, or the only name."""
    parts: list[str]
    part_shape: tuple[int, ...]
    """Each part's shape here, for one layer."""
    flat_shape: tuple[int, ...]
    """That shape with the heads merged. The parts are joined along its last axis."""
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (*self.flat_shape[:-1], self.flat_shape[-1] * len(self.parts))
        return joined[::-1] if self.transposed else joined

    def arrays(self, model: Pretrained) -> Iterator[tuple[str, np.ndarray]]:
        """Their name and array for each layer."""
        stacks = [
            model.weight(name).reshape(len(self.names), *self.flat_shape) for name in self.parts
        ]
        for name, *parts in zip(self.names, *stacks, strict=True):
            joined = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
            yield name, joined.T if self.transposed else joined

    def part_of(self, array: np.ndarray, name: str) -> np.ndarray:
        """One layer of our weight `name`, out of their array."""
        parts = np.split(array.T if self.transposed else array, len(self.parts), axis=-1)
        return parts[self.parts.index(name)].reshape(self.part_shape)


def plan(modules: Modules, config: ModelConfig, rows: int, outputs_first: bool) -> list[Tensor]:
    """The tensors that a model with `rows` tokens has. PyTorch puts a matrix's outputs first."""
    sizes, axes = axis_sizes(config, rows), weight_axes(config)
    tensors = []
    for theirs, ours in modules.items():
        for kind, their_kind in (("weight", "weight"), ("scale", "weight"), ("bias", "bias")):
            parts = [f"{module}.{kind}" for module in ([ours] if isinstance(ours, str) else ours)]
            if not (letters := axes.get(parts[0])):
                continue
            layers = range(config.layers if "{}" in theirs else 1)
            names = [f"{theirs.format(layer)}.{their_kind}" for layer in layers]
            shape = tuple(sizes[letter] for letter in letters.replace("->", ""))
            groups = letters.split("->") if kind == "weight" else [letters]
            flat = tuple(math.prod(sizes[letter] for letter in group) for group in groups)
            is_table = kind == "weight" and "->" not in letters
            transposed = outputs_first and "->" in letters
            tensors.append(Tensor(names, parts, shape, shape if is_table else flat, transposed))
    return tensors


def cast(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in a format's precision, laid out in rows, with every value still finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        stored = np.ascontiguousarray(array, DTYPES[dtype])
    if np.isfinite(stored).all():
        return stored
    if np.isfinite(array).all():
        raise UserError(f"{name} holds values too large for {dtype}. Use --dtype f32 or bf16.")
    raise UserError(f"{name} holds values that are not finite. Export an earlier --step.")
