"""The files from which transformers builds a tokenizer that gives our ids."""

from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.system import files
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary
from jaxpt.tokenizer.vocab_files import framing


def tokenizer_obstacles(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, SentencePieceVocabulary):
        return [f"its sentencepiece model has {what}" for what in vocabulary.peculiarities()]
    if (version := vocabulary.spec.get("version", "1.0")) != "1.0":
        return [f"its tokenizer.json is in format {version}, and transformers reads only 1.0"]
    return []


def write_tokenizer(tokenizer: Tokenizer, config: ModelConfig, out: UPath) -> dict[str, int | None]:
    """Write a tokenizer that frames text as training did. Returns the ids for `config.json`."""
    tokenizer.save(out)  # So that jaxpt reads back the very same one.
    spec, pieces = tokenizer.vocabulary.spec, tokenizer.vocabulary.pieces
    begin, end = tokenizer.begin, tokenizer.end
    added = spec.get("added_tokens", [])
    if isinstance(tokenizer.vocabulary, SentencePieceVocabulary):
        # A masked piece includes the space before it.
        added = [entry | {"lstrip": entry["id"] == tokenizer.mask} for entry in added]
    frame = framing(pieces, begin, None if config.causal else end)
    files.write_json(
        out / "tokenizer.json", spec | {"added_tokens": added, "post_processor": frame}
    )

    specials = {entry["content"]: entry["id"] for entry in added if entry["special"]}
    pad = next((specials[p] for p in ("[PAD]", "<pad>") if p in specials), None)
    unknown = tokenizer.vocabulary.unknown
    # With no begin token, a document follows the end of the one before, as in GPT-2.
    ids = {"bos": end if begin is None else begin, "eos": end, "pad": pad}
    roles = ids | {"mask": tokenizer.mask, "unk": unknown if unknown in specials.values() else None}
    roles |= {} if config.causal else {"cls": begin, "sep": end}
    settings = {
        # A family's own class would rebuild the pipeline from its defaults.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.max_positions,
        "model_input_names": [
            "input_ids",
            *["token_type_ids"] * bool(config.token_types),
            "attention_mask",
        ],
        "clean_up_tokenization_spaces": False,
        "add_bos_token": begin is not None,
        "add_eos_token": not config.causal,
        **{f"{role}_token": pieces[token] for role, token in roles.items() if token is not None},
    }
    if "lowercase" in (normalizer := spec.get("normalizer") or {}):
        settings["do_lower_case"] = normalizer["lowercase"]
        strips = normalizer.get("strip_accents")
        settings["strip_accents"] = normalizer["lowercase"] if strips is None else strips
    files.write_json(out / "tokenizer_config.json", settings)
    return {f"{role}_token_id": token for role, token in ids.items()}
