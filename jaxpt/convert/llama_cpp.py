"""Writing a causal model, with its tokenizer, as the GGUF file that llama.cpp runs."""

import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert.huggingface_tokenizer import is_own_tokenizer
from jaxpt.convert.llama_cpp_tokenizer import add_generation, add_tokenizer, tokenizer_obstacles
from jaxpt.convert.pretrained import Pretrained
from jaxpt.convert.tensors import MARK, Tensor, cast, tensors_of
from jaxpt.families import FAMILIES
from jaxpt.model.geometry import rotary_scales
from jaxpt.model.network import Network
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer

_GGUF = {name: family.gguf for name, family in FAMILIES.items() if family.gguf}
_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}


def obstacles(config: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    """What llama.cpp cannot do with a model that transformers can run."""
    found = []
    activation = FAMILIES[config.family].preset.get("activation", "silu")
    if config.activation != activation:
        found.append(f"model.activation is {config.activation}, but llama.cpp uses {activation}")
    if config.rope_scaling and not _GGUF[config.family].rope_scaling:
        found.append(f"llama.cpp does not apply model.rope_scaling to {config.family}")
    return found + tokenizer_obstacles(tokenizer)


def write_gguf(model: Pretrained, path: Path, dtype: str) -> None:
    """Write a model that has no obstacles, holding one weight at a time."""
    config, architecture = model.config, _GGUF[model.config.family].architecture
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config.layers)
    tensors = [
        replace(t, names=[str(names.get_name(name, (".weight", ".bias"))) for name in t.names])
        for t in tensors_of(Network(config, model.tokenizer.vocab_size), conv1d=False)
    ]
    halves = sum(len(t.names) for t in tensors if _precision(t, dtype) == "f16" != dtype)
    if halves:
        log.warning("%d matrices are stored as f16: q8_0 needs rows of a multiple of 32.", halves)
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_uint32(MARK, 0)  # Filled in last.
        _add_settings(writer, model, dtype)
        add_tokenizer(writer, model.tokenizer, config)
        if is_own_tokenizer(model.tokenizer, config):
            add_generation(writer, model.tokenizer)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[_precision(tensor, dtype).upper()]
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            for name in tensor.names:
                writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        if config.rope_scaling:
            slowed = (1 / rotary_scales(config)).astype(np.float32)
            writer.add_tensor_info("rope_freqs.weight", slowed.shape, slowed.dtype, slowed.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    arrays = (
        _stored(name, array, config, _precision(tensor, dtype))
        for tensor in tensors
        for name, array in tensor.arrays(model)
    )
    _append(path, chain(arrays, [slowed] if config.rope_scaling else []))


def _append(path: Path, arrays: Iterable[np.ndarray]) -> None:
    """The tensors, after the header. The library's way of writing them hides why a write failed."""
    with path.open("r+b") as file:
        mark = _mark_at(file.read(256))
        file.seek(0, os.SEEK_END)
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        for array in arrays:
            file.write(array.data)
            file.write(bytes(-array.nbytes % gguf.GGUF_DEFAULT_ALIGNMENT))
        size = file.tell()
        file.seek(mark)
        file.write((size % 2**32).to_bytes(4, "little"))


def is_export(path: UPath) -> bool:
    """Whether jaxpt wrote this file. llama-quantize keeps the mark, so it holds the file's size."""
    with path.open("rb") as file:
        head = file.read(256)
    if not head.startswith(b"GGUF") or MARK.encode() not in head:
        return False
    # An older export has 1 there.
    return int.from_bytes(head[_mark_at(head) :][:4], "little") in (1, path.stat().st_size % 2**32)


def _mark_at(head: bytes) -> int:
    return head.index(MARK.encode()) + len(MARK) + 4  # After the key comes the value's type.


def _precision(tensor: Tensor, dtype: str) -> str:
    """llama.cpp needs whatever is added or scaled by, rather than multiplied, in f32."""
    if len(tensor.shape) == 1 or tensor.parts == ["position.weight"]:
        return "f32"
    return "f16" if dtype == "q8_0" and tensor.shape[-1] % 32 else dtype


def _stored(name: str, array: np.ndarray, config: ModelConfig, precision: str) -> np.ndarray:
    if _GGUF[config.family].interleaved_rope and (".attn_q." in name or ".attn_k." in name):
        halves = array.reshape(-1, 2, config.head_size // 2, *array.shape[1:])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    if precision == "q8_0":
        return gguf.quantize(cast(name, array, "f32"), gguf.GGMLQuantizationType.Q8_0)
    return cast(name, array, precision).view(np.uint8)


def _add_settings(writer: gguf.GGUFWriter, model: Pretrained, dtype: str) -> None:
    config = model.config
    writer.add_name(Path(model.name).name)
    file_type = "ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(model.tokenizer.vocab_size)
    writer.add_context_length(config.max_positions or 0)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.rope_theta:
        writer.add_rope_freq_base(config.rope_theta)
        writer.add_rope_dimension_count(config.head_size)
