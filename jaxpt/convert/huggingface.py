"""Reading and writing a model as transformers stores it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, product
from typing import Any

import numpy as np
from upath import UPath

from jaxpt.convert.huggingface_config import read_config, spelt_as_before
from jaxpt.convert.huggingface_tokenizer import exported_config, write_tokenizer
from jaxpt.convert.pretrained import Pretrained, resized
from jaxpt.convert.safetensors_files import WEIGHTS_FILE, Stored, list_tensors, write_tensors
from jaxpt.convert.tensors import Tensor, tensors_of
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.families.family import HuggingFace
from jaxpt.model.network import Network
from jaxpt.system import files
from jaxpt.system.console import count, log
from jaxpt.tokenizer import load_tokenizer
from jaxpt.tokenizer.transformers_files import CONFIG

_FUSED = (
    r"(model\.)?layers\.(?P<layer>\d+)\.mlp\.(gate\.weight|experts\.(?P<parts>gate_up|down)_proj)"
)


def write_model(model: Pretrained, out: UPath, dtype: str) -> None:
    """Write a model that has no obstacles. Without its config, which comes last, nothing loads."""
    model = _in_family_for_its_tokenizer(model)
    config, tokenizer, spare = model.config, model.tokenizer, model.spare()
    family = FAMILIES[config.family].huggingface
    tensors = list(tensors_of(Network(config, tokenizer.vocab_size), conv1d=family.conv1d))

    def names(name: str) -> list[str]:
        return [name, family.aliases[name]] if name in family.aliases else [name]

    shapes = {each: t.shape for t in tensors for name in t.names for each in names(name)}
    arrays = ((each, a) for t in tensors for name, a in t.arrays(model) for each in names(name))
    shapes |= {name: array.shape for name, array in spare.items()}
    out.mkdir(parents=True, exist_ok=True)
    write_tensors(out / WEIGHTS_FILE, shapes, chain(arrays, spare.items()), dtype)
    generation = write_tokenizer(tokenizer, config, out)
    precision = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[dtype]
    stored = {"vocab_size": tokenizer.vocab_size, "dtype": precision, "torch_dtype": precision}
    settings = spelt_as_before(config, tokenizer.source.config)
    files.write_json(out / CONFIG, settings | generation | stored)


def _in_family_for_its_tokenizer(model: Pretrained) -> Pretrained:
    if (config := exported_config(model.config, model.tokenizer)) is model.config:
        return model
    log.info(
        "It is written as the %s that computes the same, since transformers gives any %s its own "
        "kind of tokenizer.",
        *(config.family, model.config.family),
    )
    old, new = (Network(each, model.tokenizer.vocab_size) for each in (model.config, config))

    def weight(name: str) -> np.ndarray:
        if name in old.weights:
            return model.weight(name)
        return np.zeros(new.real_shape(name), np.float32)

    return replace(model, config=config, weight=weight)


def read_model(name: str) -> Pretrained:
    """A folder or a Hub name. Its weights are fetched and checked when the first is asked for."""
    config, settings = read_config(name)
    family, tokenizer = FAMILIES[config.family].huggingface, load_tokenizer(name)
    rows, size = settings.get("vocab_size", tokenizer.vocab_size), tokenizer.vocab_size
    # Gemma 3's text models have no row for the image token that their tokenizer adds.
    if not isinstance(rows, int) or rows < 1 or set(range(rows, size)) - tokenizer.special_ids:
        raise UserError(f"{name}: vocab_size is {rows}, but its tokenizer has {size} tokens.")
    network = Network(config, rows)
    tensors = list(tensors_of(network, conv1d=family.conv1d))

    @cache
    def stored() -> dict[str, Stored]:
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
        layers = [stored()[theirs] for theirs in tensor.names]
        stack = np.empty((len(layers), *tensor.flat_shape), np.float32)
        for index, layer in enumerate(layers):
            stack[index] = tensor.part_of(layer.read(), ours)
        whole = stack.reshape(network.real_shape(ours))
        return resized(whole, size) if network.weights[ours].axes.startswith("V") else whole

    def spare() -> dict[str, np.ndarray]:
        return {theirs: stored()[theirs].read() for theirs in _spare(family) if theirs in stored()}

    return Pretrained(name, config, tokenizer, weight, verify=stored, spare=spare)


def _spare(family: HuggingFace) -> dict[str, str]:
    kinds = product(family.spare.items(), ("weight", "bias"))
    return {f"{module}.{suffix}": what for (module, what), suffix in kinds}


def _match(name: str, family: HuggingFace, tensors: list[Tensor], tied: bool) -> dict[str, Stored]:
    """Find each of the tensors in the files, and account for everything else in them."""
    table = {ours: f"{theirs}.weight" for theirs, ours in family.modules.items()}
    prefix = table["embed"].split(".")[0] + "."  # A file saved from the base model lacks it.

    def plain(theirs: str) -> str:
        theirs = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", theirs))
        return theirs.removeprefix(prefix)

    listed = (each for tensor in list_tensors(name) for each in _unfused(tensor, table))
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
    spare = {theirs: what for theirs, what in _spare(family).items() if plain(theirs) in unused}
    found |= {theirs: unused.pop(plain(theirs)) for theirs in spare}
    ignored = family.ignored
    kinds = {key: ignored[p] for key in unused for p in ignored if re.fullmatch(p, key)}
    extra = [key for key in unused if key not in kinds]
    mistakes = list(_mismatches(tensors, found))
    mistakes += [f"{unused[key].name} has no place in this model" for key in extra]
    if mistakes:
        more = [f"and {len(mistakes) - 5} more"] * (len(mistakes) > 5)
        some = "; ".join(mistakes[:5] + more)
        raise UserError(f"{name}: its weights are not those of a {family.architecture}: {some}.")
    if kinds:
        log.info("%s: left out %s.", name, " and ".join(sorted(set(kinds.values()))))
    if spare:
        parts = " and ".join(sorted(set(spare.values())))
        log.info("%s: its own export keeps %s, but a run from it does not.", name, parts)
    return found


def _unfused(stored: Stored, table: dict[Any, str]) -> Iterator[tuple[str, Stored]]:
    """Under its usual names. transformers 5 can also save a layer's experts as two tensors."""
    found = re.fullmatch(_FUSED, stored.name)
    if not found or "blocks.experts.router" not in table:
        yield stored.name, stored
    elif not found["parts"]:
        yield table["blocks.experts.router"].format(found["layer"]), stored
    elif len(stored.shape) == 3:  # Or else it is reported as missing.
        (experts, rows, inputs), parts = stored.shape, found["parts"].split("_")
        outputs = rows // len(parts)
        for expert, (n, part) in product(range(experts), enumerate(parts)):
            name = table[f"blocks.experts.routed.{part}"].format(found["layer"], expert)
            place = (expert, slice(n * outputs, (n + 1) * outputs))
            yield name, replace(stored, shape=(outputs, inputs), part=place)


def _mismatches(tensors: list[Tensor], found: dict[str, Stored]) -> Iterator[str]:
    for tensor in tensors:
        for name in tensor.names:
            if not (stored := found.get(name)):
                yield f"{name} is missing"
            elif stored.shape != tensor.shape:
                yield f"{name} has shape {stored.shape}, but {CONFIG} gives {tensor.shape}"
            elif stored.dtype not in ("F64", "F32", "F16", "BF16"):
                yield f"{name} is quantised ({stored.dtype})"
