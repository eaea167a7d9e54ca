"""Writing a causal model, with its tokenizer, as the GGUF file that llama.cpp runs."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, pairwise, product
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from upath import UPath

from jaxpt.config.model import (
    SCALING_KEYS,
    ExpertsConfig,
    LayerSpec,
    ModelConfig,
    RopeScaling,
    is_nth,
)
from jaxpt.convert.hf_tokenizer import is_own_tokenizer, stop_ids, token_roles
from jaxpt.convert.hf_weights import MARK, Pretrained, Tensor, cast, tensors_of
from jaxpt.families import FAMILIES
from jaxpt.model.attention import call_in, rotary_gain, rotary_scales
from jaxpt.model.latent_attention import LATENT_EPS
from jaxpt.model.network import Network, Weight
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.gguf import PRE_TOKENIZERS, pre_tokenizer_of
from jaxpt.tokenizer.json import BYTE_PIECE, JsonVocabulary
from jaxpt.tokenizer.sentencepiece import SPACE, Kind, SentencePieceVocabulary, first_difference
from jaxpt.tokenizer.tokenizer import sentinels_of

_GGUF = {name: family.gguf for name, family in FAMILIES.items() if family.gguf}
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
_LATENT, _DELTA = "blocks.latent_attention.", "blocks.gated_delta."
_PHI3 = re.compile("(phi)-?3", re.IGNORECASE)
_CONTEXT_MULTIPLE = 256  # llama.cpp rounds a context up to this.
# The keys of generation_config.json that llama.cpp takes its defaults from.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def why_unsupported(config: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    """What llama.cpp cannot do with a model that transformers can run."""
    return [*_why_config_unsupported(config), *_why_tokenizer_unsupported(tokenizer)]


def write_gguf(model: Pretrained, path: Path, dtype: str) -> None:
    """Write a model that llama.cpp supports, holding one weight at a time."""
    if model.config.tie_embeddings and _GGUF[model.config.family].needs_head:
        model = _untied(model)
    model = _as_applied(model)
    config = model.config
    stacks, slowed = _stacks(model, dtype), _slowed_rates(config)
    halves = sum(len(each.tensor.names) for each in stacks if each.precision == "f16")
    if halves and dtype == "q8_0":
        log.warning("%d matrices are stored as f16: q8_0 needs rows of a multiple of 32.", halves)
    with closing(gguf.GGUFWriter(path, _GGUF[config.family].architecture)) as writer:
        writer.add_uint32(MARK, 0)  # Filled in last.
        writer.add_name(_name(model))
        file_type = "ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(model.tokenizer.vocab_size)
        _add_settings(writer, config)
        _add_tokenizer(writer, model.tokenizer, config)
        _add_generation(writer, model.tokenizer, config)
        for stack in stacks:
            kind = gguf.GGMLQuantizationType[stack.precision.upper()]
            shape = gguf.quant_shape_to_byte_shape(stack.shape, kind)
            for name in stack.tensor.names:
                writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        for array in slowed:
            writer.add_tensor_info("rope_freqs.weight", array.shape, array.dtype, array.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    _append(path, chain(*(_arrays(stack, model) for stack in stacks), slowed))


def _name(model: Pretrained) -> str:
    """llama.cpp takes any model with "phi3" in its name to have Phi-3's special tokens, which drop
    the spaces after them, and fails if it has not. So the name says that just when it is true."""
    name, added = Path(model.name).name, model.tokenizer.vocabulary.spec.get("added_tokens", [])
    strips = {token["content"]: token.get("rstrip") for token in added}
    keeping = {piece for piece in strips if not strips[piece]}
    if strips.get("</s>") and keeping == {"<unk>", "<s>", "<|endoftext|>"}:
        return name if _PHI3.search(name) else f"{name} (phi3)"
    return _PHI3.sub(r"\1 3", name)


def is_export(path: UPath) -> bool:
    """Whether jaxpt wrote this file. llama-quantize keeps the mark, so it holds the file's size."""
    with path.open("rb") as file:
        head = file.read(256)
    if not head.startswith(b"GGUF") or MARK.encode() not in head:
        return False
    return int.from_bytes(head[_mark_at(head) :][:4], "little") == path.stat().st_size % 2**32


def _mark_at(head: bytes) -> int:
    return head.index(MARK.encode()) + len(MARK) + 4  # After the key comes the value's type.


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


def _untied(model: Pretrained) -> Pretrained:
    def weight(name: str) -> np.ndarray:
        return model.weight("embed.weight" if name == "head.weight" else name)

    config = model.config.model_copy(update={"tie_embeddings": False})
    return replace(model, config=config, weight=weight)


class _Stack(NamedTuple):
    """One tensor in every layer, as llama.cpp names and stores it."""

    tensor: Tensor
    shape: tuple[int, ...]
    precision: str


def _stacks(model: Pretrained, dtype: str) -> list[_Stack]:
    family, network = _GGUF[model.config.family], Network(model.config, model.tokenizer.vocab_size)
    table = gguf.get_tensor_name_map(_ARCHITECTURES[family.architecture], model.config.layers)
    own = list(tensors_of(network, family.modules))
    taken = {part for tensor in own for part in tensor.parts}
    modules = FAMILIES[model.config.family].huggingface.modules
    # A layer's experts are one tensor.
    usual = {theirs.replace("experts.{}", "experts"): ours for theirs, ours in modules.items()}
    for tensor in tensors_of(network, usual):
        if taken.isdisjoint(tensor.parts):
            names = [
                f"{table[module]}.{end}"
                for module, _, end in (n.rpartition(".") for n in tensor.names)
            ]
            own.append(replace(tensor, names=names, unit_axes=()))
    stacks = []
    for tensor in own:
        name = next(iter(tensor.parts))
        shape = _by_head(name, np.broadcast_to(0, tensor.shape), model.config).shape
        stacks.append(_Stack(tensor, shape, _precision(network.weights[name], shape, dtype)))
    return stacks


def _precision(weight: Weight, shape: tuple[int, ...], dtype: str) -> str:
    """llama.cpp needs whatever is added or scaled by, and the router, in f32."""
    if not (weight.is_table or weight.kind == "matrices") or "R" in weight.own:
        return "f32"
    return "f16" if dtype == "q8_0" and shape[-1] % 32 else dtype


def _arrays(stack: _Stack, model: Pretrained) -> Iterator[np.ndarray]:
    for name, array in stack.tensor.arrays(model):
        array = _by_head(next(iter(stack.tensor.parts)), array, model.config)
        if stack.precision == "q8_0":
            yield gguf.quantize(cast(name, array, "f32"), gguf.GGMLQuantizationType.Q8_0)
        else:
            yield cast(name, array, stack.precision).view(np.uint8)


def _by_head(name: str, array: np.ndarray, config: ModelConfig) -> np.ndarray:
    """llama.cpp attends to the latents, so it has a matrix to and from them for each head."""
    if name not in (f"{_LATENT}key.weight", f"{_LATENT}value.weight"):
        return array
    array_HKC = array.reshape(config.heads, -1, array.shape[-1])
    return array_HKC.mT if name.endswith("key.weight") else array_HKC


def _as_applied(model: Pretrained) -> Pretrained:
    """With each weight changed to give our result under llama.cpp's own conventions."""
    config, family = model.config, _GGUF[model.config.family]
    weights = Network(config, model.tokenizer.vocab_size).weights

    def weight(name: str) -> np.ndarray:
        array = model.weight(name)
        if name.startswith(_LATENT):
            return _latent_as_applied(name.removeprefix(_LATENT), array, config)
        if name.startswith(_DELTA) and config.delta:
            if family.tiled_value_heads and (axis := weights[name].axes.find("H")) >= 0:
                heads = np.arange(config.delta.value_heads).reshape(config.delta.key_heads, -1)
                array = array.take(heads.T.ravel(), axis)
            return -np.exp(array) if name.endswith("log_rate") else array
        if family.interleaved_rope and re.match(r"blocks\.attention\.(query|key)\.", name):
            array = _interleaved(array)
        if config.norm == "rms_plus_one" and name.endswith(".scale"):
            array = array + 1
        if name.endswith("query_norm.scale"):  # llama.cpp reads no query scale, so this carries it.
            # It takes any gemma3 of 62 layers for the published one, whose scale is another.
            is_27b = (family.architecture, config.layers) == ("gemma3", 62)
            theirs = config.width // config.heads if is_27b else config.head_size
            array = array * (theirs / (config.query_scalar or config.head_size)) ** 0.5
        return array

    return replace(model, weight=weight)


def _latent_as_applied(name: str, array: np.ndarray, config: ModelConfig) -> np.ndarray:
    """The queries carry all that YaRN multiplies scores by, which llama.cpp works out otherwise."""
    assert config.latent
    layer, part = _usual_layer(config), name.removesuffix(".weight")
    if part in ("latent", "query_latent"):  # Their norms get the model's epsilon, so they grow too.
        return array * (config.norm_eps / LATENT_EPS) ** 0.5
    if part not in ("query", "query_from_latent", "rotary_key"):
        return array
    plain, rotary = np.split(array, [array.shape[-1] - config.latent.rope_size], axis=-1)
    rotary = rotary if config.latent.interleaved else _interleaved(rotary)
    if part == "rotary_key":
        return rotary
    scale = call_in(layer, config).scale
    queries = np.concatenate([plain, rotary * rotary_gain(layer.rope_scaling) ** 2], axis=-1)
    return queries * (scale * config.head_size**0.5) if scale else queries


def _interleaved(array_K: np.ndarray) -> np.ndarray:
    """With the dimensions that are rotated together as neighbours."""
    return array_K.reshape(*array_K.shape[:-1], 2, -1).mT.reshape(array_K.shape)


def _slowed_rates(config: ModelConfig) -> list[np.ndarray]:
    """What divides each rotary rate, for the scaling that llama.cpp takes as a tensor."""
    usual = _usual_layer(config)
    theta, scaling = usual.rope_theta, usual.rope_scaling
    if not (theta and scaling and scaling.type == "llama3"):
        return []
    return [(1 / rotary_scales(theta, config.head_size, scaling)).astype(np.float32)]


def _add_settings(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    is_dense = "mlp" in config.layers_by_part
    writer.add_feed_forward_length(config.mlp_width if is_dense else config.expert_width)
    _add_mixers(writer, config)
    if config.norm == "layer":
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)
    if config.experts:
        _add_experts(writer, config, config.experts)
    _add_context(writer, config)
    if (usual := _usual_layer(config)).rope_theta:
        writer.add_rope_freq_base(usual.rope_theta)
        writer.add_rope_dimension_count(config.rope_size(usual))
    if sections := _GGUF[config.family].rope_sections:
        writer.add_rope_dimension_sections(sections)
    if usual.rope_scaling and usual.rope_scaling.type != "llama3":  # That one is a tensor.
        _add_scaling(writer, usual.rope_scaling, gain_is_in_queries=bool(config.latent))


def _add_mixers(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_head_count(config.heads)
    if latent := config.latent:  # To its cache, that is one head of keys and values.
        writer.add_head_count_kv(1)
        writer.add_key_length(latent.rank + latent.rope_size)
        writer.add_value_length(latent.rank)
        writer.add_key_length_mla(config.head_size)
        writer.add_value_length_mla(latent.value_size)
        writer.add_kv_lora_rank(latent.rank)
        writer.add_q_lora_rank(latent.query_rank or 0)
    else:
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
    if delta := config.delta:
        attends = [spec.mixer == "attention" for spec in config.all_layer_specs]
        writer.add_full_attention_interval(_period(attends))
        writer.add_ssm_conv_kernel(delta.conv_size)
        writer.add_ssm_group_count(delta.key_heads)
        writer.add_ssm_time_step_rank(delta.value_heads)
        writer.add_ssm_state_size(delta.key_size)
        writer.add_ssm_inner_size(delta.value_heads * delta.value_size)


def _add_experts(writer: gguf.GGUFWriter, config: ModelConfig, experts: ExpertsConfig) -> None:
    writer.add_expert_count(experts.count)
    writer.add_expert_used_count(experts.active)
    writer.add_expert_feed_forward_length(config.expert_width)
    if experts.shared_gate:
        writer.add_expert_shared_feed_forward_length(config.shared_width)
    if experts.router == "sigmoid":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(experts.renormalize)
        writer.add_expert_weights_scale(experts.scale)
        writer.add_expert_shared_count(config.shared_width // config.expert_width)
        writer.add_leading_dense_block_count(config.layers_by_part["experts"][0])
    if experts.active_groups < experts.groups:
        writer.add_expert_group_count(experts.groups)
        writer.add_expert_group_used_count(experts.active_groups)


def _add_context(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    """A window that llama.cpp cannot slide ends the context: until then, it changes nothing."""
    context = config.max_positions or 0
    local = next((spec for spec in config.layer_specs if spec.window), None)
    window = local.window if local else None
    # It crashes on a model in which every layer slides.
    period = _period([not spec.window for spec in config.all_layer_specs])
    if local and window and _GGUF[config.family].windows and period <= config.layers:
        writer.add_sliding_window(window)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(local.rope_theta or 0)
    elif window and window < context:
        context = window // _CONTEXT_MULTIPLE * _CONTEXT_MULTIPLE or window
        log.info("llama.cpp cannot slide this window, so the file's context is %d tokens.", context)
    writer.add_context_length(context)


def _add_scaling(writer: gguf.GGUFWriter, scaling: RopeScaling, gain_is_in_queries: bool) -> None:
    writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.type))
    writer.add_rope_scaling_factor(scaling.factor)
    if scaling.original_max_positions:
        writer.add_rope_scaling_orig_ctx_len(scaling.original_max_positions)
    usual = rotary_gain(RopeScaling(type=scaling.type, factor=scaling.factor))
    if (gain := 1 if gain_is_in_queries else rotary_gain(scaling)) != usual:
        writer.add_rope_scaling_attn_factors(gain / usual)  # llama.cpp multiplies the two.


def _usual_layer(config: ModelConfig) -> LayerSpec:
    """The layer whose rotary settings are the file's."""
    return min(config.layer_specs, key=lambda spec: (not spec.rope_theta, bool(spec.window)))


def _period(marks: list[bool]) -> int:
    """Up to and with the first layer that is marked."""
    return [*marks, True].index(True) + 1


def _is_periodic(marks: list[bool]) -> bool:
    return marks == [is_nth(n, _period(marks)) for n in range(len(marks))]


def _why_config_unsupported(config: ModelConfig) -> Iterator[str]:
    name, specs = config.family, config.all_layer_specs
    family, preset = _GGUF[name], FAMILIES[name].preset
    if config.activation != (activation := preset.get("activation", "silu")):
        yield f"model.activation is {config.activation}, but llama.cpp uses {activation}"
    if config.bias != preset.get("bias", False) and not family.biases:
        yield f"llama.cpp does not apply model.bias to {name}"
    if family.heads_fill_width and config.heads * config.head_size != config.width:
        yield f"llama.cpp needs a model.head_size of width / heads for {name}"
    if config.experts and config.experts.router == "softmax":
        if not config.experts.renormalize:
            yield "model.experts.renormalize is false, but llama.cpp always renormalises"
        if not all(spec.experts for spec in specs):
            yield "model.pattern has dense layers among the experts, which llama.cpp does not read"
    every, is_full = family.no_rope_every, [not spec.window for spec in specs]
    if every and any(bool(s.rope_theta) == is_nth(n, every) for n, s in enumerate(specs)):
        yield f"model.pattern differs from llama.cpp's, where one layer in {every} has no rotation"
    if family.windows and not _is_periodic(is_full):
        yield "model.pattern must have its layers with no window at even intervals for llama.cpp"
    if family.needs_window and len(set(is_full)) < 2:
        yield f"llama.cpp needs layers both with a window and without for {name}"
    if config.latent and config.latent.query_rank and config.layers in (26, 27):
        yield f"llama.cpp reads no model.latent.query_rank in a model of {config.layers} layers"
    if "delta.key_size" in FAMILIES[name].huggingface.their_keys:
        yield from _why_hybrid_unsupported(config)
    if scaling := _usual_layer(config).rope_scaling:
        yield from _why_scaling_unsupported(config, scaling)


def _why_hybrid_unsupported(config: ModelConfig) -> Iterator[str]:
    attends = [spec.mixer == "attention" for spec in config.all_layer_specs]
    if not (config.delta and any(attends) and _is_periodic(attends)):
        yield "llama.cpp needs layers of gated_delta, with attention at even intervals among them"
    elif config.delta.key_size != config.delta.value_size:
        yield "llama.cpp needs model.delta.value_size to equal key_size"


def _why_scaling_unsupported(config: ModelConfig, scaling: RopeScaling) -> Iterator[str]:
    family = _GGUF[config.family]
    if scaling.type == "llama3" and not family.rope_scaling:
        yield f"llama.cpp does not apply model.rope_scaling of type llama3 to {config.family}"
    if scaling.type == "linear" and config.latent:
        yield "llama.cpp would scale latent attention's scores for linear model.rope_scaling too"
    for key in ("beta_slow", "beta_fast") if scaling.type == "yarn" else ():
        if getattr(scaling, key) != (fixed := SCALING_KEYS["yarn"][key]):
            yield f"llama.cpp takes model.rope_scaling.{key} to be {fixed:g}"
    if scaling.truncate is False:
        yield "llama.cpp rounds YaRN's ramp, and so needs model.rope_scaling.truncate=true"
    if scaling.type == "yarn" and scaling.factor < 1:
        yield "llama.cpp needs a model.rope_scaling.factor of at least 1 for yarn"
    if scaling.attention_factor and family.shared_attention_factor:
        yield "llama.cpp would apply model.rope_scaling.attention_factor to unscaled layers too"


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
    roles = token_roles(tokenizer, config)
    pieces, kinds = _pieces_and_kinds(tokenizer)
    if scored := _scored(tokenizer):
        pieces, kinds, roles["unk"] = scored.pieces, scored.kinds, tokenizer.vocabulary.unknown
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(scored.scores)
        writer.add_add_space_prefix(scored.adds_space)
    elif isinstance(vocabulary := tokenizer.vocabulary, JsonVocabulary):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer_of(vocabulary) or "")
        writer.add_token_merges([" ".join(merge) for merge in vocabulary.merges])
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)
    for role in ("bos", "eos", "pad", "unk", "sep", "mask"):
        if (token := roles.get(role)) is not None:
            getattr(writer, f"add_{role}_token_id")(token)
    for part, token in zip(("pre", "suf", "mid"), sentinels_of(tokenizer) or (), strict=False):
        writer.add_uint32(f"tokenizer.ggml.fim_{part}_token_id", token)
    writer.add_add_bos_token(tokenizer.begin is not None)
    writer.add_add_eos_token(False)
    if template := tokenizer.source.settings.get("chat_template"):
        writer.add_chat_template(template)


def _add_generation(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
    """Where the model stops, beyond its end token, and how it is sampled by default."""
    _, *stops = stop_ids(tokenizer, config)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(token)
    if stops[2:]:
        log.warning("GGUF holds three stop tokens, so these are left out: %s.", stops[2:])
    generation = tokenizer.source.generation if is_own_tokenizer(tokenizer, config) else {}
    sampling = _SAMPLING if generation.get("do_sample") else {}
    for theirs, key in (sampling | {"repetition_penalty": "penalty_repeat"}).items():
        if isinstance(value := generation.get(theirs), int | float):
            getattr(writer, f"add_sampling_{key}")(value)


def _why_tokenizer_unsupported(tokenizer: Tokenizer) -> Iterator[str]:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, JsonVocabulary):
        for token, rule in product(vocabulary.added.values(), ("lstrip", "rstrip", "single_word")):
            if token.get(rule) and not token["special"]:
                yield f"llama.cpp does not apply {rule} to the token {token['content']!r:.80}"
                return
        if pre_tokenizer_of(vocabulary):
            return
    if not (scored := _scored(tokenizer)):
        yield (
            "llama.cpp cannot reproduce its tokenizer.json, which is neither a BPE with byte "
            f"fallback nor a byte-level one that splits text as {', '.join(PRE_TOKENIZERS)} do"
        )
    elif text := first_difference(vocabulary, scored.encode_batch):
        yield f"llama.cpp would give other ids than its tokenizer, as for {text!r:.80}"


def _pieces_and_kinds(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    pieces = [piece or f"[PAD{token}]" for token, piece in enumerate(tokenizer.vocabulary.pieces)]
    return pieces, [_kind(tokenizer, token) for token in range(len(pieces))]


def _kind(tokenizer: Tokenizer, token: int) -> int:
    """GGUF numbers the kinds of token as sentencepiece does."""
    vocabulary = tokenizer.vocabulary
    if token in vocabulary.special_ids:
        return Kind.CONTROL
    if token in vocabulary.added:
        return Kind.USER_DEFINED
    return Kind.NORMAL if vocabulary.pieces[token] else Kind.UNUSED


@dataclass(frozen=True)
class _Scored:
    """llama.cpp's form of a vocabulary that merges characters, and falls back to bytes."""

    pieces: list[str]
    scores: list[float]
    kinds: list[int]
    adds_space: bool

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """What llama.cpp makes of it: user-defined tokens first, then the best merge each time."""
        ids = {piece: token for token, piece in enumerate(self.pieces)}
        whole = {p for p, token in ids.items() if self.kinds[token] == Kind.USER_DEFINED}
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        split = re.compile(f"({longest_first or '(?!)'})").split

        def encode(stretch: str) -> list[int]:
            if stretch in whole:
                return [ids[stretch]]
            parts = list(SPACE * self.adds_space + stretch.replace(" ", SPACE))
            while known := [
                (n, ids[a + b]) for n, (a, b) in enumerate(pairwise(parts)) if a + b in ids
            ]:
                n, token = max(known, key=lambda merge: self.scores[merge[1]])
                parts[n : n + 2] = [self.pieces[token]]
            spelt = ([p] if p in ids else [f"<0x{b:02X}>" for b in p.encode()] for p in parts)
            return [ids.get(piece, -1) for piece in chain(*spelt)]

        return [list(chain(*map(encode, filter(None, split(text))))) for text in texts]


def _scored(tokenizer: Tokenizer) -> _Scored | None:
    vocabulary = tokenizer.vocabulary
    pieces, kinds = _pieces_and_kinds(tokenizer)
    if isinstance(vocabulary, SentencePieceVocabulary):
        # llama.cpp looks for the user-defined ones before it has escaped the spaces.
        for token in vocabulary.added:
            pieces[token] = pieces[token].replace(SPACE, " ")
        return _Scored(pieces, vocabulary.scores, vocabulary.kinds, vocabulary.adds_space)
    if vocabulary.byte_level or not vocabulary.spec["model"].get("byte_fallback"):
        return None
    ranks: dict[str, int] = {}
    for merge in vocabulary.merges:
        ranks.setdefault("".join(merge), len(ranks))
    scores = [-float(ranks.get(piece, len(ranks))) for piece in pieces]
    for token, piece in enumerate(pieces):
        if token == vocabulary.unknown:
            kinds[token] = Kind.UNKNOWN
        elif BYTE_PIECE.fullmatch(piece):
            kinds[token] = Kind.BYTE
        elif kinds[token] == Kind.NORMAL or (SPACE in piece and piece in ranks):
            # Gemma's runs of spaces are added tokens too, but only merges ever make them.
            pieces[token], kinds[token] = piece.replace(" ", SPACE), Kind.NORMAL
    adds_space = pieces[tokenizer.encode("a")[0]].startswith(SPACE)
    return _Scored(pieces, scores, kinds, adds_space)
