"""A model's safetensors files, read and written one tensor at a time."""

import glob
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
import orjson
import safetensors
from upath import UPath

from jaxpt.convert.tensors import DTYPES, MARK, cast
from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.tokenizer.hub import fetch

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    file: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int | slice, ...] = ()
    """Where in the named tensor this one lies, if it is not all of it."""

    def read(self) -> np.ndarray:
        # Opened anew each time, so that the pages it maps do not add up to a copy of the model.
        with safetensors.safe_open(self.file, "numpy") as file:
            return file.get_slice(self.name)[self.part] if self.part else file.get_tensor(self.name)


def list_tensors(name: str) -> list[Stored]:
    """What a folder or Hub model holds, in one file or in shards."""
    folder = fetch(name, [WEIGHTS_FILE, _INDEX_FILE])
    if (folder / WEIGHTS_FILE).exists():
        return _tensors_in(folder / WEIGHTS_FILE)
    if not (folder / _INDEX_FILE).exists():
        raise UserError(
            f"{name}: has no {WEIGHTS_FILE}. Pickled weights (.bin) are never read: "
            "load the model in transformers and save it again."
        )
    index = files.read_json(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(index, dict):
        raise UserError(f"{folder / _INDEX_FILE}: has no weight_map.")
    shards = sorted(set(map(str, index.values())))
    if outside := [shard for shard in shards if shard.startswith("/") or ".." in shard.split("/")]:
        raise UserError(f"{folder / _INDEX_FILE}: names {outside[0]}, outside the model's folder.")
    folder = fetch(name, list(map(glob.escape, shards)))
    return [tensor for shard in shards for tensor in _tensors_in(folder / shard)]


def _tensors_in(path: UPath) -> list[Stored]:
    try:
        # The library maps the file, so one in a bucket is copied here first.
        local = str(path) if files.is_local(path) else _local_copy(path)
        file: Any = safetensors.safe_open(local, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path}: is missing or damaged ({error}). Copy it again.") from None
    with file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return [Stored(local, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]


def _local_copy(path: UPath) -> str:
    with fsspec.filesystem("simplecache", fs=path.fs).open(path.path) as file:
        return file.name


def is_export(path: UPath) -> bool:
    """Whether jaxpt wrote this file. transformers does not keep the mark when it saves."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(256)


def write_tensors(
    path: UPath,
    shapes: dict[str, tuple[int, ...]],
    arrays: Iterable[tuple[str, np.ndarray]],
    dtype: str,
) -> None:
    """Write arrays as they come, in the order of `shapes`. The library would need all at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", MARK: "1"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        header[name] = {"dtype": dtype.upper(), "shape": shape, "data_offsets": [start, end]}
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, array in arrays:
            file.write(cast(name, array, dtype).view(np.uint8).data)
