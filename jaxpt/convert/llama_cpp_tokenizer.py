"""A tokenizer as the GGUF fields from which llama.cpp gives our ids."""

import gguf

from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.gguf_vocabulary import PRE_TOKENIZERS
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, essentials
from jaxpt.tokenizer.sentencepiece_vocabulary import SentencePieceVocabulary


def tokenizer_obstacles(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, JsonVocabulary) and not _pre_tokenizer(vocabulary):
        return [
            "llama.cpp cannot reproduce its tokenizer.json, which is not a byte-level BPE "
            f"that splits text as one of {', '.join(PRE_TOKENIZERS)} does"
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


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, SentencePieceVocabulary):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(vocabulary.scores)
        writer.add_token_types(vocabulary.kinds)
        writer.add_add_space_prefix(vocabulary.adds_space)
        writer.add_unk_token_id(vocabulary.unknown)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(vocabulary) or "")
        writer.add_token_merges([" ".join(merge) for merge in vocabulary.merges])
        writer.add_token_types([_kind(vocabulary, token) for token in range(tokenizer.vocab_size)])
    writer.add_token_list([piece or f"[PAD{t}]" for t, piece in enumerate(vocabulary.pieces)])
    writer.add_bos_token_id(tokenizer.end if tokenizer.begin is None else tokenizer.begin)
    writer.add_eos_token_id(tokenizer.end)
    writer.add_add_bos_token(tokenizer.begin is not None)
    writer.add_add_eos_token(False)
    if tokenizer.mask is not None:
        writer.add_mask_token_id(tokenizer.mask)


def _kind(vocabulary: JsonVocabulary, token: int) -> gguf.TokenType:
    if token in vocabulary.special_ids:
        return gguf.TokenType.CONTROL
    if token in vocabulary.added:
        return gguf.TokenType.USER_DEFINED
    return gguf.TokenType.NORMAL if vocabulary.pieces[token] else gguf.TokenType.UNUSED
