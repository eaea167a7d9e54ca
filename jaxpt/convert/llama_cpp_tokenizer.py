"""A tokenizer as the GGUF fields from which llama.cpp gives our ids."""

import re
from dataclasses import dataclass
from itertools import chain, pairwise

import gguf

from jaxpt.config.model import ModelConfig
from jaxpt.convert.huggingface_tokenizer import token_roles
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.gguf_vocabulary import PRE_TOKENIZERS, pre_tokenizer_of
from jaxpt.tokenizer.json_vocabulary import BYTE_PIECE, JsonVocabulary
from jaxpt.tokenizer.sentencepiece_vocabulary import (
    SPACE,
    Kind,
    SentencePieceVocabulary,
    first_difference,
)

# The keys of generation_config.json that llama.cpp takes its defaults from.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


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


def tokenizer_obstacles(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.vocabulary
    if isinstance(vocabulary, JsonVocabulary):
        for token in vocabulary.added.values():
            rules = [key for key in ("lstrip", "rstrip", "single_word") if token.get(key)]
            if rules and not token["special"]:
                return [
                    f"llama.cpp does not apply {rules[0]} to the token {token['content']!r:.80}"
                ]
        if pre_tokenizer_of(vocabulary):
            return []
    if not (scored := _scored(tokenizer)):
        return [
            "llama.cpp cannot reproduce its tokenizer.json, which is neither a BPE with byte "
            f"fallback nor a byte-level one that splits text as {', '.join(PRE_TOKENIZERS)} do"
        ]
    text = first_difference(vocabulary, scored.encode_batch)
    return (
        [f"llama.cpp would give other ids than its tokenizer, as for {text!r:.80}"] if text else []
    )


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: ModelConfig) -> None:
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
