"""Our weights as transformers' tensors, and back, from a family's table of module names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import ml_dtypes
import numpy as np

from jaxpt.convert.pretrained import Pretrained
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.model.geometry import layers_with
from jaxpt.model.network import Network

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

MARK = "jaxpt.export"  # In the header of every file of weights that is written here.

_SUFFIXES = {"weight": "weight", "scale": "weight", "bias": "bias"}  # Theirs for each of ours.


@dataclass(frozen=True)
class Tensor:
    """One of their tensors, or one for each layer, and the weights of ours that it holds."""

    names: list[str]
    """A name for each layer, or for each expert of each layer, or the only name."""
    parts: list[str]
    flat_shape: tuple[int, ...]
    """A part's shape in one layer, with the heads merged. Parts are joined along its last axis."""
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (*self.flat_shape[:-1], self.flat_shape[-1] * len(self.parts))
        return joined[::-1] if self.transposed else joined

    def arrays(self, model: Pretrained) -> Iterator[tuple[str, np.ndarray]]:
        """Their name and array for each layer."""
        stacks = [model.weight(part).reshape(-1, *self.flat_shape) for part in self.parts]
        for name, *parts in zip(self.names, *stacks, strict=True):
            joined = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
            yield name, joined.T if self.transposed else joined

    def part_of(self, array: np.ndarray, name: str) -> np.ndarray:
        """One layer of our weight `name`, out of their array."""
        parts = np.split(array.T if self.transposed else array, len(self.parts), axis=-1)
        return parts[self.parts.index(name)]


def tensors_of(network: Network, *, conv1d: bool) -> Iterator[Tensor]:
    """The tensors that hold this network's weights. Matrices are transposed unless `conv1d`."""
    modules = FAMILIES[network.config.family].huggingface.modules
    for (theirs, ours), suffix in product(modules.items(), _SUFFIXES):
        parts = [f"{module}.{suffix}" for module in ([ours] if isinstance(ours, str) else ours)]
        if not (weight := network.weights.get(parts[0])):
            continue
        stack = len(weight.stack)
        layers = layers_with(network.config, parts[0]) if stack else [0]
        places = product(layers, *map(range, weight.shape[1:stack]))
        names = [f"{theirs.format(*place)}.{_SUFFIXES[suffix]}" for place in places]
        shape = network.real_shape(parts[0])[stack:]
        if weight.kind == "matrices":
            inputs = weight.own.index("->")
            shape = math.prod(shape[:inputs]), math.prod(shape[inputs:])
        elif weight.kind == "vectors":
            shape = (math.prod(shape),)
        yield Tensor(names, parts, shape, weight.kind == "matrices" and not conv1d)


def cast(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in a format's precision, laid out in rows, with every value still finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        stored = np.ascontiguousarray(array, DTYPES[dtype])
    if np.isfinite(stored).all():
        return stored
    if np.isfinite(array).all():
        raise UserError(f"{name} holds values too large for {dtype}. Use --dtype f32 or bf16.")
    raise UserError(f"{name} holds values that are not finite. Export an earlier --step.")
