"""Reading and writing a model as transformers stores it, one tensor at a time.

A family's table of module names says which of our weights each of their tensors holds.
"""

import glob
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import fsspec
import ml_dtypes
import numpy as np
import orjson
import safetensors
from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert.hf_config import read_config, skipped_positions, spelt_as_before
from jaxpt.convert.hf_tokenizer import exported_config, write_tokenizer
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.families.family import HuggingFace, Modules, Packed
from jaxpt.model.network import Network, Weight
from jaxpt.runs.folder import RunDir
from jaxpt.system import files
from jaxpt.system.console import count, log
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.extension import resized
from jaxpt.tokenizer.huggingface import CONFIG, fetch

WEIGHTS_FILE = "model.safetensors"
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
MARK = "jaxpt.export"  # In the header of every file of weights that is written here.

_INDEX_FILE = "model.safetensors.index.json"
# Theirs for each of ours. A name that needs none is that of a weight, not of a module.
_SUFFIXES = {".weight": ".weight", ".scale": ".weight", ".bias": ".bias", "": ""}
_FUSED = (
    r"(model\.)?layers\.(?P<layer>\d+)\.mlp\.(gate\.weight|experts\.(?P<parts>gate_up|down)_proj)"
)


@dataclass(frozen=True)
class Pretrained:
    """A trained model in the form that every reader gives and every writer takes."""

    name: str
    config: ModelConfig
    """Its `max_positions` is always set."""
    tokenizer: Tokenizer
    weight: Callable[[str], np.ndarray]
    """Reads one weight by name when called, so that no second copy of the model is ever held.
    It is float32, with the layers stacked and one row per token."""
    step: int | None = None
    """Of a run's checkpoint."""
    verify: Callable[[], object] = lambda: None
    """Refuses files whose weights are not this model's, as the first `weight` otherwise would."""
    spare: Callable[[], dict[str, np.ndarray]] = dict
    """Reads the trained tensors that came with it and are not used here, by transformers' names."""
    untrained: Callable[[], list[str]] = list
    """The weights that its files lack, and that start anew: those of an encoder's head."""
    run: RunDir | None = None
    """The one that trained it."""
    averaged: tuple[int, ...] = ()
    """The steps whose mean it is, if there are several."""

    def require_head(self) -> None:
        """Only a run that trains it has any use for a new one."""
        if self.untrained():
            raise UserError(
                f"{self.name} has no masked-LM head, so its predictions would be random. Train one "
                "first, with this model as init_from."
            )


@dataclass(frozen=True)
class Tensor:
    """One of their tensors, or one for each layer, and the weights of ours that it holds."""

    names: list[str]
    """A name for each layer, or for each expert of each layer, or the only name."""
    parts: dict[str, int]
    """The outputs of each weight, with its heads merged. The parts are joined along those."""
    leading: tuple[int, ...]
    """The axes before the outputs: any experts that it holds together, and a matrix's inputs."""
    transposed: bool
    turns: int = 1
    """How many turns the parts take along the outputs."""
    unit_axes: tuple[int, ...] = ()
    """Where it has a further axis, of length 1."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._as_theirs(np.broadcast_to(0, (*self.leading, sum(self.parts.values())))).shape

    def arrays(self, model: Pretrained) -> Iterator[tuple[str, np.ndarray]]:
        """Their name and array for each layer."""
        by_turn = (len(self.names), *self.leading, self.turns, -1)
        stacks = [model.weight(part).reshape(by_turn) for part in self.parts]
        for name, *parts in zip(self.names, *stacks, strict=True):
            joined = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
            yield name, self._as_theirs(joined.reshape(*self.leading, -1))

    def _as_theirs(self, joined: np.ndarray) -> np.ndarray:
        return np.expand_dims(joined.mT if self.transposed else joined, self.unit_axes)

    def part_of(self, array: np.ndarray, name: str) -> np.ndarray:
        """One layer of our weight `name`, out of their array."""
        array = array.squeeze(self.unit_axes)
        by_turn = (array.mT if self.transposed else array).reshape(*self.leading, self.turns, -1)
        parts = np.split(by_turn, np.cumsum([*self.parts.values()])[:-1] // self.turns, axis=-1)
        return parts[[*self.parts].index(name)].reshape(*self.leading, -1)


def tensors_of(network: Network, modules: Modules, *, conv1d: bool = False) -> Iterator[Tensor]:
    """The tensors that hold this network's weights. Matrices are transposed unless `conv1d`."""
    for (theirs, ours), (suffix, their_suffix) in product(modules.items(), _SUFFIXES.items()):
        packed = _as_packed(ours)
        parts = [part + suffix for part in packed.parts]
        if not (weight := network.weights.get(parts[0])):
            continue
        named = min(theirs.count("{}"), len(weight.stack))  # The axes that have a name for each.
        indices = product(weight.layers or [0], *map(range, weight.shape[1:named]))
        names = [theirs.format(*index) + their_suffix for index in indices]
        is_table = weight.kind == "embeddings"
        # The axes of a weight are those of its stack, of its inputs, and then of its outputs.
        stack = len(weight.stack)
        inputs = max(weight.own.find("->"), int(is_table or packed.form == "filters"))
        shape = network.real_shape(parts[0])
        leading = shape[named:stack]
        if inputs:
            leading += (math.prod(shape[stack : stack + inputs]),)
        yield Tensor(
            names,
            {part: math.prod(network.real_shape(part)[stack + inputs :]) for part in parts},
            leading,
            transposed=inputs > 0 and not (is_table or conv1d or packed.form == "inputs_first"),
            turns=_heads_of(network.weights[packed.in_turns_of]) if packed.in_turns_of else 1,
            unit_axes={"row": (0,), "filters": (1,)}.get(packed.form, ()),
        )


def _as_packed(ours: str | tuple[str, ...] | Packed) -> Packed:
    if isinstance(ours, Packed):
        return ours
    return Packed((ours,) if isinstance(ours, str) else ours)


def _heads_of(weight: Weight) -> int:
    """The length of a projection's first axis of outputs."""
    return weight.shape[len(weight.stack) + weight.own.index("->")]


def write_model(model: Pretrained, out: UPath, dtype: str) -> None:
    """Write a model that can be exported. Without its config, which comes last, nothing loads."""
    model = _in_family_for_its_tokenizer(model)
    tokenizer, spare = model.tokenizer, model.spare()
    family = FAMILIES[model.config.family].huggingface
    out.mkdir(parents=True, exist_ok=True)
    settings = spelt_as_before(model.config, tokenizer.source.config)
    tokens = write_tokenizer(tokenizer, model.config, out)
    if family.positions_follow_padding and tokens.get("pad_token_id") is None:
        tokens.pop("pad_token_id", None)
    settings |= tokens
    if skipped := skipped_positions(settings, family):
        model = _with_rows_before_the_positions(model, skipped)
        settings[family.their_keys["max_positions"]] = model.config.max_positions
    network = Network(model.config, tokenizer.vocab_size)
    tensors = list(tensors_of(network, family.modules, conv1d=family.conv1d))

    def names(name: str) -> list[str]:
        return [name, family.aliases[name]] if name in family.aliases else [name]

    def precision(tensor: Tensor) -> str:
        """What a rule moves in small steps, and no gradient, needs all of its digits."""
        return dtype if all(network.weights[part].kind for part in tensor.parts) else "f32"

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for tensor in tensors:
            for name, array in tensor.arrays(model):
                yield from ((each, array) for each in names(name))
        yield from spare.items()

    kinds: dict[str, tuple[tuple[int, ...], str]] = {}
    for tensor in tensors:
        for name in tensor.names:
            kinds |= dict.fromkeys(names(name), (tensor.shape, precision(tensor)))
    kinds |= {name: (array.shape, dtype) for name, array in spare.items()}
    _write_tensors(out / WEIGHTS_FILE, kinds, arrays())
    their_dtype = np.dtype(DTYPES[dtype]).name
    stored = {"vocab_size": tokenizer.vocab_size, "dtype": their_dtype, "torch_dtype": their_dtype}
    files.write_json(out / CONFIG, settings | stored)


def _with_rows_before_the_positions(model: Pretrained, rows: int) -> Pretrained:
    """They are zero. Only padding, which nothing attends to, ever has one of them."""

    def weight(name: str) -> np.ndarray:
        array = model.weight(name)
        return np.pad(array, [(rows, 0), (0, 0)]) if name == "position.weight" else array

    return replace(model, config=_longer(model.config, rows), weight=weight)


def _longer(config: ModelConfig, rows: int) -> ModelConfig:
    return config.model_copy(update={"max_positions": (config.max_positions or 0) + rows})


def _in_family_for_its_tokenizer(model: Pretrained) -> Pretrained:
    if (config := exported_config(model.config, model.tokenizer)) is model.config:
        return model
    log.info(
        "It is written as the %s that computes the same, since transformers gives any %s its own "
        "kind of tokenizer.",
        config.family,
        model.config.family,
    )
    old, new = (Network(each, model.tokenizer.vocab_size) for each in (model.config, config))

    def weight(name: str) -> np.ndarray:
        if name in old.weights:
            return model.weight(name)
        return np.zeros(new.real_shape(name), np.float32)

    return replace(model, config=config, weight=weight)


def _write_tensors(
    path: UPath,
    kinds: dict[str, tuple[tuple[int, ...], str]],
    arrays: Iterable[tuple[str, np.ndarray]],
) -> None:
    """Write arrays as they come, in the order of `kinds`, which has each one's shape and dtype.

    The library would need all at once.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", MARK: "1"}}
    end = 0
    for name, (shape, dtype) in kinds.items():
        start, end = end, end + math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        header[name] = {"dtype": dtype.upper(), "shape": shape, "data_offsets": [start, end]}
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, array in arrays:
            file.write(cast(name, array, kinds[name][1]).view(np.uint8).data)


def cast(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in a format's precision, laid out in rows, with every value still finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        stored = np.ascontiguousarray(array, DTYPES[dtype])
    if np.isfinite(stored).all():
        return stored
    if np.isfinite(array).all():
        raise UserError(f"{name} holds values too large for {dtype}. Use --dtype f32 or bf16.")
    raise UserError(f"{name} holds values that are not finite. Export an earlier --step.")


def is_export(path: UPath) -> bool:
    """Whether jaxpt wrote this file. transformers does not keep the mark when it saves."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(256)


def read_model(name: str) -> Pretrained:
    """A folder or a Hub name. Its weights are fetched and checked when the first is asked for."""
    config, settings = read_config(name)
    family, tokenizer = FAMILIES[config.family].huggingface, load_tokenizer(name)
    rows, size = settings.get("vocab_size", tokenizer.vocab_size), tokenizer.vocab_size
    # Gemma 3's text models have no row for the image token that their tokenizer adds.
    if not isinstance(rows, int) or rows < 1 or set(range(rows, size)) - tokenizer.special_ids:
        raise UserError(f"{name}: vocab_size is {rows}, but its tokenizer has {size} tokens.")
    skipped = skipped_positions(settings, family)
    network = Network(_longer(config, skipped), rows)
    tensors = list(tensors_of(network, family.modules, conv1d=family.conv1d))

    @cache
    def stored() -> dict[str, _Stored]:
        if rows > size:
            log.info("%s: left out %d embedding rows that have no token.", name, rows - size)
        if rows < size:
            log.info("%s: %d special tokens have no row, and get the mean.", name, size - rows)
        if rate := settings.get(family.attention_dropout):
            log.info("%s: its dropout of %s on attention weights is not applied here.", name, rate)
        return _match(name, family, tensors, config.tie_embeddings)

    @cache
    def begin_reading() -> None:
        stored()
        log.info("Reading the %s weights of %s.", count(network.parameters), name)

    def weight(ours: str) -> np.ndarray:
        begin_reading()
        tensor = next(tensor for tensor in tensors if ours in tensor.parts)
        stack = np.empty((len(tensor.names), *tensor.leading, tensor.parts[ours]), np.float32)
        for index, theirs in enumerate(tensor.names):
            if theirs in stored():
                stack[index] = tensor.part_of(stored()[theirs].read(), ours)
            elif ours.endswith(".weight"):  # Of a new head, which is the same on every host.
                stack[index] = np.random.default_rng(0).normal(0, config.init_std, stack.shape[1:])
            else:
                stack[index] = ours.endswith(".scale")
        whole = stack.reshape(network.real_shape(ours))
        if ours == "position.weight":
            return whole[skipped:]
        return resized(whole, tokenizer) if network.weights[ours].axes.startswith("V") else whole

    def spare() -> dict[str, np.ndarray]:
        found = (theirs for theirs in family.spare if theirs in stored())
        return {theirs: stored()[theirs].read().astype(np.float32) for theirs in found}

    def untrained() -> list[str]:
        return [part for each in tensors if each.names[0] not in stored() for part in each.parts]

    return Pretrained(
        name, config, tokenizer, weight, verify=stored, spare=spare, untrained=untrained
    )


@dataclass(frozen=True)
class _Stored:
    file: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int | slice, ...] = ()
    """Where in the named tensor this one lies, if it is not all of it."""
    exponents: "_Stored | None" = None
    """In MXFP4, the named tensor has blocks of 4-bit values, and this has each block's scale."""

    def read(self) -> np.ndarray:
        # Opened anew each time, so that the pages it maps do not add up to a copy of the model.
        with safetensors.safe_open(self.file, "numpy") as file:
            array = (
                file.get_slice(self.name)[self.part] if self.part else file.get_tensor(self.name)
            )
        return _from_mxfp4(array, self.exponents.read()) if self.exponents else array


def _from_mxfp4(blocks_NOB16: np.ndarray, exponents_NOB: np.ndarray) -> np.ndarray:
    """[N, inputs, outputs]. A byte has two values, the low half first; exponents are plus 127."""
    halves = np.stack([blocks_NOB16 & 15, blocks_NOB16 >> 4], -1).reshape(*exponents_NOB.shape, -1)
    values = halves.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    np.ldexp(values, exponents_NOB[..., None].astype(np.int32) - 127, out=values)
    return values.reshape(*values.shape[:2], -1).mT


def _with_mxfp4_joined(tensors: list[_Stored]) -> Iterator[tuple[str, _Stored]]:
    """By name, with each pair of blocks and scales as the one tensor that they stand for."""
    by_name = {tensor.name: tensor for tensor in tensors}
    for name in [name.removesuffix("_blocks") for name in by_name if name.endswith("_blocks")]:
        blocks, scales = by_name[f"{name}_blocks"], by_name.get(f"{name}_scales")
        if scales and blocks.dtype == scales.dtype == "U8" and blocks.shape == (*scales.shape, 16):
            del by_name[blocks.name], by_name[scales.name]
            shape = (*scales.shape[:-2], 32 * scales.shape[-1], *scales.shape[-2:-1])
            by_name[name] = replace(blocks, shape=shape, dtype="F32", exponents=scales)
    yield from by_name.items()


def _list_tensors(name: str) -> list[_Stored]:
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


def _tensors_in(path: UPath) -> list[_Stored]:
    try:
        # The library maps the file, so one in a bucket is copied here first.
        local = str(path) if files.is_local(path) else _local_copy(path)
        file: Any = safetensors.safe_open(local, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path}: is missing or damaged ({error}). Copy it again.") from None
    with file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return [_Stored(local, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]


def _local_copy(path: UPath) -> str:
    with fsspec.filesystem("simplecache", fs=path.fs).open(path.path) as file:
        return file.name


def _match(name: str, family: HuggingFace, tensors: list[Tensor], tied: bool) -> dict[str, _Stored]:
    """Find each of the tensors in the files, and account for everything else in them."""
    table = {ours: f"{theirs}.weight" for theirs, ours in family.modules.items()}
    prefix = table["embed"].split(".")[0] + "."  # A file saved from the base model lacks it.

    def plain(theirs: str) -> str:
        theirs = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", theirs))
        return theirs.removeprefix(prefix).removeprefix("language_model.")

    whole = _with_mxfp4_joined(_list_tensors(name))
    listed = (each for theirs, tensor in whole for each in _unfused(theirs, tensor, table))
    unused = {plain(theirs): tensor for theirs, tensor in listed}
    aliases = family.aliases | ({table["embed"]: table["head"]} if tied else {})
    found = {}
    for theirs in (theirs for tensor in tensors for theirs in tensor.names):
        copy = unused.pop(plain(aliases[theirs]), None) if theirs in aliases else None
        if stored := unused.pop(plain(theirs), copy):
            found[theirs] = stored
        if tied and stored and copy and not np.array_equal(stored.read(), copy.read()):
            raise UserError(
                f"{name}: tie_word_embeddings is true, but {stored.name} and {copy.name} differ. "
                f"Set it to false in {CONFIG}."
            )
    found |= {
        theirs: unused.pop(plain(theirs)) for theirs in family.spare if plain(theirs) in unused
    }
    kinds = _ignored(list(unused), family)
    # An encoder that was saved for another task, or for none, lacks its bias for each token.
    is_headless = any("head.bias" in t.parts and t.names[0] not in found for t in tensors)
    head = [t for t in tensors if is_headless and all(p.startswith("head.") for p in t.parts)]
    needed = [tensor for tensor in tensors if tensor not in head or tensor.names[0] in found]
    extra = [tensor.name for key, tensor in unused.items() if key not in kinds]
    mistakes = [*_mismatches(needed, found)]
    mistakes += [f"{theirs} has no place in this model" for theirs in extra]
    if mistakes:
        some = "; ".join(mistakes[:5])
        if len(mistakes) > 5:
            some += f"; and {len(mistakes) - 5} more"
        raise UserError(f"{name}: its weights are not those of a {family.architecture}: {some}.")
    if kinds:
        log.info("%s: left out %s.", name, " and ".join(sorted(set(kinds.values()))))
    if is_headless:
        log.info("%s has no masked-LM head, and needs a new one.", name)
    return found


def _ignored(names: list[str], family: HuggingFace) -> dict[str, str]:
    """What each of these tensors is, if no logit depends on it."""
    patterns = dict(family.ignored)
    for name, (mark, what) in product(names, family.ignored_layers.items()):
        if name.endswith(f".{mark}"):
            patterns[re.escape(name.removesuffix(mark)) + ".*"] = what
    return {name: patterns[p] for name in names for p in patterns if re.fullmatch(p, name)}


def _unfused(theirs: str, stored: _Stored, table: dict[Any, str]) -> Iterator[tuple[str, _Stored]]:
    """Under its usual names. transformers 5 can also save a layer's experts as two tensors."""
    found = re.fullmatch(_FUSED, theirs)
    if not found or "blocks.experts.routed.up" not in table:
        yield theirs, stored
    elif not found["parts"]:
        yield table["blocks.experts.router"].format(found["layer"]), stored
    elif len(stored.shape) == 3:  # Or else it is reported as missing.
        (experts, rows, inputs), parts = stored.shape, found["parts"].split("_")
        outputs = rows // len(parts)
        for expert, (n, part) in product(range(experts), enumerate(parts)):
            name = table[f"blocks.experts.routed.{part}"].format(found["layer"], expert)
            within = (expert, slice(n * outputs, (n + 1) * outputs))
            yield name, replace(stored, shape=(outputs, inputs), part=within)


def _mismatches(tensors: list[Tensor], found: dict[str, _Stored]) -> Iterator[str]:
    for tensor in tensors:
        for name in tensor.names:
            if not (stored := found.get(name)):
                yield f"{name} is missing"
            elif stored.shape != tensor.shape:
                yield f"{name} has shape {stored.shape}, but {CONFIG} gives {tensor.shape}"
            elif stored.dtype not in ("F64", "F32", "F16", "BF16"):
                yield f"{name} is quantised ({stored.dtype})"
