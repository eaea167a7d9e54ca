"""An export's tokenizer, chat template and generation settings, for transformers."""

from typing import Any

from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert.hf_config import GENERATION_KEYS, Settings, text_settings, write_config
from jaxpt.families import FAMILIES
from jaxpt.system import files
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.chat import ChatTemplate
from jaxpt.tokenizer.gguf import pre_tokenizer_of
from jaxpt.tokenizer.huggingface import CONFIG, GENERATION, PLAIN_CLASS, SETTINGS
from jaxpt.tokenizer.json import JsonVocabulary, framing, mask_alias
from jaxpt.tokenizer.sentencepiece import SentencePieceVocabulary, first_difference

_CLASS_TOKEN = "<|endoftext|>"  # What GPT-2's and Qwen's classes give a role that is not named.


def why_tokenizer_unsupported(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, SentencePieceVocabulary):
        if found := vocabulary.peculiarities():
            return [f"its sentencepiece model has {what}" for what in found]
        if text := first_difference(vocabulary, JsonVocabulary(vocabulary.spec).encode_batch):
            return [f"no tokenizer.json gives its sentencepiece model's ids, as for {text!r:.80}"]
        return []
    if (version := vocabulary.spec.get("version", "1.0")) != "1.0":
        return [f"its tokenizer.json is in format {version}, and transformers reads only 1.0"]
    return []


def exported_config(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """The model as one of a family for which AutoTokenizer gives this tokenizer's ids."""
    forced, vocabulary = FAMILIES[config.family].huggingface.forced_tokenizer, tokenizer.vocabulary
    if not forced or (
        isinstance(vocabulary, JsonVocabulary)
        and pre_tokenizer_of(vocabulary) == forced.pre_tokenizer
        and vocabulary.stage("normalizer") == forced.normalizer
    ):
        return config
    return config.model_copy(update=forced.otherwise)


def is_own_tokenizer(tokenizer: Tokenizer, config: ModelConfig) -> bool:
    """Whether the tokenizer came with a model of this type and size, and is not just borrowed."""
    theirs = FAMILIES[config.family].huggingface.their_keys
    keys = ["model_type", theirs["layers"], theirs["width"]]
    ours, source = write_config(config), tokenizer.source
    needs_code = "auto_map" in source.settings
    before = text_settings(source.config)
    return not needs_code and all(before.get(key) == ours[key] for key in keys)


def write_tokenizer(tokenizer: Tokenizer, config: ModelConfig, out: UPath) -> Settings:
    """Returns what `config.json` must say about tokens and generation."""
    if is_own_tokenizer(tokenizer, config):
        return _give_back(tokenizer, config, out)
    _write_vocabulary(tokenizer, config, out)
    pieces, roles = tokenizer.vocabulary.pieces, token_roles(tokenizer, config)
    named = {f"{role}_token": pieces[token] for role, token in roles.items() if token is not None}
    files.write_json(out / SETTINGS, _settings(tokenizer, config) | named)
    ids = {f"{role}_token_id": roles[role] for role in ("bos", "eos", "pad")}
    if tokenizer.chat_day:
        files.write_json(out / GENERATION, ids | {"eos_token_id": stop_ids(tokenizer, config)})
    return ids


def stop_ids(tokenizer: Tokenizer, config: ModelConfig) -> list[int]:
    """Where an export stops: at the end of a document, or of a turn that it has learned to end."""
    turns = ChatTemplate(tokenizer).stop_ids if tokenizer.chat_day else []
    own = tokenizer.source.stop_ids if is_own_tokenizer(tokenizer, config) else []
    stops = dict.fromkeys([tokenizer.end, *turns, *own])
    return [token for token in stops if 0 <= token < tokenizer.vocab_size]


def _give_back(tokenizer: Tokenizer, config: ModelConfig, out: UPath) -> Settings:
    """The model's own files, so that transformers does with the export what it did with them."""
    source, theirs = tokenizer.source, FAMILIES[config.family].huggingface.their_keys
    before = text_settings(source.config)
    if before.get(theirs["max_positions"], config.max_positions) != config.max_positions:
        source = source.edited(SETTINGS, model_max_length=config.max_positions)
    if _class_would_split_otherwise(tokenizer):
        roles = {f"{role}_token": _CLASS_TOKEN for role in ("bos", "eos", "unk")}
        roles = roles if _CLASS_TOKEN in tokenizer.vocabulary.pieces else {}
        defaults = roles | {"model_input_names": ["input_ids", "attention_mask"]}
        absent = {key: value for key, value in defaults.items() if key not in source.settings}
        source = source.edited(SETTINGS, tokenizer_class=PLAIN_CLASS, **absent)
    stops = stop_ids(tokenizer, config)
    if tokenizer.chat_day and not set(stops) <= set(source.stop_ids):
        source = source.stopping_at(stops)
        before = before | {"eos_token_id": stops}
    source.without(CONFIG).write(out)
    kept = {key: value for key, value in before.items() if GENERATION_KEYS.fullmatch(key)}
    if (kept.get("pad_token_id") or 0) >= tokenizer.vocab_size:  # Its row had no token.
        kept["pad_token_id"] = None
    return kept


def _class_would_split_otherwise(tokenizer: Tokenizer) -> bool:
    """transformers 5 drops a file's rules for its class's, and so SmolLM's splitting of digits."""
    source, vocabulary = tokenizer.source, tokenizer.vocabulary
    if not isinstance(vocabulary, JsonVocabulary) or vocabulary.file_name not in source.contents:
        return False
    kind = str(source.settings.get("tokenizer_class")).removesuffix("Fast")
    if kind == "GPT2Tokenizer":
        splitter = vocabulary.stage("pre_tokenizer") or {}
        return splitter.get("type") != "ByteLevel" or bool(vocabulary.stage("normalizer"))
    return kind == "Qwen2Tokenizer" and pre_tokenizer_of(vocabulary) != "qwen2"


def token_roles(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, int | None]:
    """The special tokens, by transformers' names for their roles."""
    pieces, begin, end = tokenizer.vocabulary.pieces, tokenizer.begin, tokenizer.end
    specials = {pieces[token]: token for token in tokenizer.vocabulary.special_ids}
    named = {
        key.removesuffix("_token"): pieces.index(piece)
        for key, piece in tokenizer.source.special_tokens().items()
        if piece in pieces
    }
    unknown = tokenizer.vocabulary.unknown
    # In a sentencepiece model no text is unknown, so "<unk>" stays text in transformers too.
    spelt = unknown in tokenizer.vocabulary.added and unknown in specials.values()
    pad = next((specials[piece] for piece in ("[PAD]", "<pad>") if piece in specials), None)
    roles = {"pad": pad, "unk": unknown if spelt else None} | named
    # With no begin token, a document follows the end of the one before, as in GPT-2.
    is_in_template = any("bos_token" in each for each in tokenizer.chat_templates.values())
    opening = (
        named.get("bos", end) if is_in_template or is_own_tokenizer(tokenizer, config) else end
    )
    roles |= {"bos": opening if begin is None else begin, "eos": end, "mask": tokenizer.mask}
    return roles | ({} if config.causal else {"cls": begin, "sep": end})


def _write_vocabulary(tokenizer: Tokenizer, config: ModelConfig, out: UPath) -> None:
    """A `tokenizer.json` that gives our ids, and frames text as training did."""
    spec, pieces, mask = tokenizer.vocabulary.spec, tokenizer.vocabulary.pieces, tokenizer.mask
    flags: dict[str, bool] = {}
    if isinstance(tokenizer.vocabulary, SentencePieceVocabulary):
        flags["lstrip"] = True  # A masked piece includes the space before it.
    changes = {
        "post_processor": framing(pieces, tokenizer.begin, None if config.causal else tokenizer.end)
    }
    if not (config.causal or mask is None or pieces[mask] == "[MASK]" or spec.get("normalizer")):
        changes["normalizer"], flags["normalized"] = mask_alias(pieces[mask]), True
    added = [each | flags if each["id"] == mask else each for each in spec.get("added_tokens", [])]
    files.write_json(out / "tokenizer.json", spec | {"added_tokens": added} | changes)
    if model := tokenizer.sentencepiece:
        files.write_whole(out / model.file_name, model.content)


def _settings(tokenizer: Tokenizer, config: ModelConfig) -> Settings:
    source = tokenizer.source
    segments = ["token_type_ids"] if config.token_types > 1 else []  # For a pair's second text.
    settings: dict[str, Any] = {
        # A family's own class would rebuild the pipeline from its defaults.
        "tokenizer_class": PLAIN_CLASS,
        "model_max_length": config.max_positions,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "unk_token": None,  # A class that is forced on it would add its own, which has no row.
        "pad_token": None,
        "clean_up_tokenization_spaces": False,
        "add_bos_token": tokenizer.begin is not None,
        "add_eos_token": not config.causal,
    }
    if template := source.settings.get("chat_template"):
        settings["chat_template"] = template
    if extra := [p for p in source.extra_special_tokens() if p in tokenizer.vocabulary.pieces]:
        settings["additional_special_tokens"] = extra
    if "lowercase" in (normalizer := tokenizer.vocabulary.spec.get("normalizer") or {}):
        settings["do_lower_case"] = normalizer["lowercase"]
        strips = normalizer.get("strip_accents")
        settings["strip_accents"] = normalizer["lowercase"] if strips is None else strips
    return settings
