"""A tokenizer as the GGUF fields from which llama.cpp gives our ids."""

import gguf

from jaxpt.config.model import ModelConfig
from jaxpt.convert.huggingface_tokenizer import token_roles
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.gguf_vocabulary import PRE_TOKENIZERS
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, essentials
from jaxpt.tokenizer.sentencepiece_vocabulary import SPACE

# The keys of generation_config.json that llama.cpp takes its defaults from.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def tokenizer_obstacles(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, JsonVocabulary) and not (
        tokenizer.sentencepiece or _pre_tokenizer(vocabulary)
    ):
        return [
            "llama.cpp cannot reproduce its tokenizer.json, which is not a byte-level BPE "
            f"that splits text as one of {', '.join(PRE_TOKENIZERS)} does, and has no "
            "tokenizer.model beside it"
        ]
    return []


def _pre_tokenizer(vocabulary: JsonVocabulary) -> str | None:
    """llama.cpp's name for this way of splitting text, found by the rules and not by a hash."""
    model = vocabulary.spec["model"]
    # Qwen composes accents first. llama.cpp does not, which shows only on decomposed text.
    plain = vocabulary.stage("normalizer") in (None, {"type": "NFC"})
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if not plain or affixes or "merges" not in model:
        return None
    rules = (vocabulary.stage("pre_tokenizer"), bool(model.get("ignore_merges")))
    known = {name: (essentials(spec), name == "llama-bpe") for name, spec in PRE_TOKENIZERS.items()}
    return next((name for name in known if known[name] == rules), None)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
    roles = token_roles(tokenizer, config)
    pieces = [piece or f"[PAD{token}]" for token, piece in enumerate(tokenizer.vocabulary.pieces)]
    kinds = [_kind(tokenizer, token) for token in range(len(pieces))]
    if model := tokenizer.sentencepiece:
        size, roles["unk"] = len(model.pieces), model.unknown
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(model.scores + [0.0] * (len(pieces) - size))
        writer.add_add_space_prefix(pieces[tokenizer.encode("a")[0]][0] in (SPACE, " "))
        pieces[:size], kinds[:size] = model.pieces, model.kinds
    elif isinstance(vocabulary := tokenizer.vocabulary, JsonVocabulary):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(vocabulary) or "")
        writer.add_token_merges([" ".join(merge) for merge in vocabulary.merges])
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)
    for role in ("bos", "eos", "pad", "unk", "sep", "mask"):
        if (token := roles.get(role)) is not None:
            getattr(writer, f"add_{role}_token_id")(token)
    writer.add_add_bos_token(tokenizer.begin is not None)
    writer.add_add_eos_token(False)
    if template := tokenizer.source.settings.get("chat_template"):
        writer.add_chat_template(template)


def add_generation(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    """Where the model stops, beyond its end token, and how it is sampled by default."""
    source = tokenizer.source
    stops = [t for t in source.stop_ids if t != tokenizer.end and 0 <= t < tokenizer.vocab_size]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(token)
    if stops[2:]:
        log.warning("GGUF holds three stop tokens, so these are left out: %s.", stops[2:])
    sampling = _SAMPLING if source.generation.get("do_sample") else {}
    for theirs, key in (sampling | {"repetition_penalty": "penalty_repeat"}).items():
        if isinstance(value := source.generation.get(theirs), int | float):
            getattr(writer, f"add_sampling_{key}")(value)


def _kind(tokenizer: Tokenizer, token: int) -> int:
    vocabulary = tokenizer.vocabulary
    if token in vocabulary.special_ids:
        return gguf.TokenType.CONTROL
    if token in vocabulary.added:
        return gguf.TokenType.USER_DEFINED
    return gguf.TokenType.NORMAL if vocabulary.pieces[token] else gguf.TokenType.UNUSED
