"""Writing a causal model, with its tokenizer, as the GGUF file that llama.cpp runs."""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from jaxpt.config.geometry import rotary_scales
from jaxpt.config.model import ModelConfig
from jaxpt.convert.llama_cpp_tokenizer import add_tokenizer, tokenizer_obstacles
from jaxpt.convert.pretrained import Pretrained
from jaxpt.convert.settings import inexpressible
from jaxpt.convert.tensors import MARK, Modules, Tensor, cast, plan
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer

_QKV = {
    f"blk.{{}}.attn_{name[0]}": f"blocks.attention.{name}" for name in ("query", "key", "value")
}
_SHARED: Modules = {
    "token_embd": "embed",
    "position_embd": "position",
    "blk.{}.attn_norm": "blocks.attention_norm",
    "blk.{}.attn_q_norm": "blocks.attention.query_norm",
    "blk.{}.attn_k_norm": "blocks.attention.key_norm",
    "blk.{}.attn_output": "blocks.attention.output",
    "blk.{}.ffn_norm": "blocks.mlp_norm",
    "blk.{}.ffn_gate": "blocks.mlp.gate",
    "blk.{}.ffn_up": "blocks.mlp.up",
    "blk.{}.ffn_down": "blocks.mlp.down",
    "output_norm": "final_norm",
    "output": "head",
}
# By architecture, which is also our name for the family.
_MODULES: dict[str, Modules] = {
    "llama": {**_SHARED, **_QKV},
    "qwen3": {**_SHARED, **_QKV},
    "gpt2": {**_SHARED, "blk.{}.attn_qkv": tuple(_QKV.values())},
}


def obstacles(config: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    if config.family not in _MODULES:
        return [f"GGUF is written for {', '.join(_MODULES)}, not {config.family}"]
    found = inexpressible(config)
    activation = "gelu_tanh" if config.family == "gpt2" else "silu"
    if config.activation != activation:
        found.append(f"model.activation is {config.activation}, but llama.cpp uses {activation}")
    if config.rope_scaling and config.family != "llama":
        found.append("llama.cpp applies model.rope_scaling only to llama")
    return found + tokenizer_obstacles(tokenizer)


def write_gguf(model: Pretrained, path: Path, dtype: str) -> None:
    """Write a model that has no obstacles, holding one weight at a time."""
    config = model.config
    tensors = plan(_MODULES[config.family], config, model.tokenizer.vocab_size, outputs_first=True)
    precisions = [_precision(tensor, dtype) for tensor in tensors]
    if dtype == "q8_0" and (
        count := sum(len(t.names) for t, p in zip(tensors, precisions, strict=True) if p == "f16")
    ):
        log.warning("%d matrices are stored as f16: q8_0 needs rows of a multiple of 32.", count)
    with closing(gguf.GGUFWriter(path, config.family)) as writer:
        writer.add_uint32(MARK, 1)
        _add_settings(writer, model, dtype)
        add_tokenizer(writer, model.tokenizer)
        for tensor, precision in zip(tensors, precisions, strict=True):
            kind = gguf.GGMLQuantizationType[precision.upper()]
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            for name in tensor.names:
                writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        if config.rope_scaling:
            slowing = (1 / rotary_scales(config)).astype(np.float32)
            writer.add_tensor_info(
                "rope_freqs.weight", slowing.shape, slowing.dtype, slowing.nbytes
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, precision in zip(tensors, precisions, strict=True):
            for name, array in tensor.arrays(model):
                writer.write_tensor_data(_stored(name, array, config, precision))
        if config.rope_scaling:
            writer.write_tensor_data(slowing)


def _precision(tensor: Tensor, dtype: str) -> str:
    """llama.cpp needs whatever is added or scaled by, rather than multiplied, in f32."""
    if len(tensor.shape) == 1 or tensor.parts == ["position.weight"]:
        return "f32"
    return "f16" if dtype == "q8_0" and tensor.shape[-1] % 32 else dtype


def _stored(name: str, array: np.ndarray, config: ModelConfig, precision: str) -> np.ndarray:
    if config.family == "llama" and (".attn_q." in name or ".attn_k." in name):
        # Its Llama rotates neighbours, where we pair each dimension with the one half a head on.
        halves = array.reshape(-1, 2, config.head_size // 2, *array.shape[1:])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    if precision == "q8_0":
        return gguf.quantize(cast(name, array, "f32"), gguf.GGMLQuantizationType.Q8_0)
    return cast(name, array, precision).view(np.uint8)


def _add_settings(writer: gguf.GGUFWriter, model: Pretrained, dtype: str) -> None:
    config = model.config
    writer.add_name(Path(model.name).name)
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"]
    )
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
