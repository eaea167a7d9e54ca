"""Writing a causal model, with its tokenizer, as the GGUF file that llama.cpp runs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import gguf
import numpy as np
from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert.huggingface_tokenizer import is_own_tokenizer
from jaxpt.convert.llama_cpp_settings import GGUF, add_settings, config_obstacles, usual_layer
from jaxpt.convert.llama_cpp_tokenizer import add_generation, add_tokenizer, tokenizer_obstacles
from jaxpt.convert.pretrained import Pretrained
from jaxpt.convert.tensors import MARK, Tensor, cast, tensors_of
from jaxpt.model.geometry import rotary_scales
from jaxpt.model.network import Network
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer

# llama.cpp's name for each of our modules.
_NAMES = {
    "embed": "token_embd",
    "position": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "blocks.attention_norm": "attn_norm",
    "blocks.attention.query": "attn_q",
    "blocks.attention.key": "attn_k",
    "blocks.attention.value": "attn_v",
    "blocks.attention.query_norm": "attn_q_norm",
    "blocks.attention.key_norm": "attn_k_norm",
    "blocks.attention.output": "attn_output",
    "blocks.attention_output_norm": "post_attention_norm",
    "blocks.mlp_norm": "ffn_norm",
    "blocks.mlp.gate": "ffn_gate",
    "blocks.mlp.up": "ffn_up",
    "blocks.mlp.down": "ffn_down",
    "blocks.mlp_output_norm": "post_ffw_norm",
    "blocks.experts.router": "ffn_gate_inp",
    "blocks.experts.routed.gate": "ffn_gate_exps",
    "blocks.experts.routed.up": "ffn_up_exps",
    "blocks.experts.routed.down": "ffn_down_exps",
}


def obstacles(config: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    """What llama.cpp cannot do with a model that transformers can run."""
    return [*config_obstacles(config), *tokenizer_obstacles(tokenizer)]


def write_gguf(model: Pretrained, path: Path, dtype: str) -> None:
    """Write a model that has no obstacles, holding one weight at a time."""
    config, slowed = model.config, _slowed_rates(model.config)
    tensors = list(tensors_of(Network(config, model.tokenizer.vocab_size), conv1d=False))
    halves = sum(len(_names(t, config)) for t in tensors if _precision(t, dtype) == "f16" != dtype)
    if halves:
        log.warning("%d matrices are stored as f16: q8_0 needs rows of a multiple of 32.", halves)
    with closing(gguf.GGUFWriter(path, GGUF[config.family].architecture)) as writer:
        writer.add_uint32(MARK, 0)  # Filled in last.
        _add_description(writer, model, dtype)
        add_settings(writer, config)
        add_tokenizer(writer, model.tokenizer, config)
        if is_own_tokenizer(model.tokenizer, config):
            add_generation(writer, model.tokenizer)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[_precision(tensor, dtype).upper()]
            shape = gguf.quant_shape_to_byte_shape(_shape(tensor, config), kind)
            for name in _names(tensor, config):
                writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        for array in slowed:
            writer.add_tensor_info("rope_freqs.weight", array.shape, array.dtype, array.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    _append(path, chain(*(_arrays(tensor, model, dtype) for tensor in tensors), slowed))


def _names(tensor: Tensor, config: ModelConfig) -> list[str]:
    module, _, kind = tensor.parts[0].replace(".scale", ".weight").rpartition(".")
    name = f"{'attn_qkv' if len(tensor.parts) > 1 else _NAMES[module]}.{kind}"
    return [f"blk.{n}.{name}" for n in range(config.layers)] if "blocks." in module else [name]


def _shape(tensor: Tensor, config: ModelConfig) -> tuple[int, ...]:
    """A layer's experts are one tensor."""
    is_routed = config.experts and ".routed." in tensor.parts[0]
    return (len(tensor.names) // config.layers, *tensor.shape) if is_routed else tensor.shape


def _arrays(tensor: Tensor, model: Pretrained, dtype: str) -> Iterator[np.ndarray]:
    config, names = model.config, _names(tensor, model.config)
    arrays = (array for _, array in tensor.arrays(model))
    for name in names:
        own = list(islice(arrays, len(tensor.names) // len(names)))
        array = _as_applied(name, np.stack(own) if own[1:] else own[0], config)
        if (precision := _precision(tensor, dtype)) == "q8_0":
            yield gguf.quantize(cast(name, array, "f32"), gguf.GGMLQuantizationType.Q8_0)
        else:
            yield cast(name, array, precision).view(np.uint8)
    arrays.close()  # It holds the whole stack.


def _slowed_rates(config: ModelConfig) -> list[np.ndarray]:
    """What divides each rotary rate, for the scaling that llama.cpp takes as a tensor."""
    _, theta, scaling, _ = usual_layer(config)
    if not (theta and scaling and scaling.type == "llama3"):
        return []
    return [(1 / rotary_scales(theta, config.head_size, scaling)).astype(np.float32)]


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
    """llama.cpp needs whatever is added or scaled by, and the router, in f32."""
    if len(tensor.shape) == 1 or tensor.parts[0].endswith(("position.weight", "router.weight")):
        return "f32"
    return "f16" if dtype == "q8_0" and tensor.shape[-1] % 32 else dtype


def _as_applied(name: str, array: np.ndarray, config: ModelConfig) -> np.ndarray:
    """A weight, changed to give our result under llama.cpp's own conventions."""
    if GGUF[config.family].interleaved_rope and (".attn_q." in name or ".attn_k." in name):
        halves = array.reshape(-1, 2, config.head_size // 2, *array.shape[1:])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    if config.norm == "rms_plus_one" and "norm." in name:
        array = array + 1
    if ".attn_q_norm." in name:  # llama.cpp reads no query scale, so this norm carries it.
        # It takes any gemma3 of 62 layers for the published one, whose scale is another.
        is_27b = (GGUF[config.family].architecture, config.layers) == ("gemma3", 62)
        theirs = config.width // config.heads if is_27b else config.head_size
        array = array * (theirs / (config.query_scalar or config.head_size)) ** 0.5
    return array


def _add_description(writer: gguf.GGUFWriter, model: Pretrained, dtype: str) -> None:
    writer.add_name(Path(model.name).name)
    file_type = "ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(model.tokenizer.vocab_size)
