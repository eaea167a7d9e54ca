"""The bare vocabularies of GPT-2 and BERT, completed with the rules that their files leave out."""

import re
import unicodedata
from typing import Any

from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer.json_vocabulary import JsonVocabulary, Spec, special_token

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def read_byte_pairs(vocab_file: UPath, merges_file: UPath, settings: Spec) -> JsonVocabulary:
    """`vocab.json` and `merges.txt`. A token that no merge makes is a special one."""
    vocab = files.read_json(vocab_file)
    merges = []
    for number, line in enumerate(files.read_text(merges_file).split("\n"), start=1):
        if not (merge := line.split()) or line.startswith("#version"):
            continue
        if len(merge) != 2 or not all(part in vocab for part in (*merge, "".join(merge))):
            raise UserError(f"{merges_file}:{number}: not a merge of two tokens of {vocab_file}.")
        merges.append(merge)
    if "Ġ" not in vocab:
        raise ValueError("it is not byte-level, as GPT-2's is. Give its tokenizer.json")
    made = {"".join(merge) for merge in merges}
    added = [special_token(t, p) for p, t in vocab.items() if len(p) > 1 and p not in made]
    splitter = BYTE_LEVEL | {"add_prefix_space": bool(settings.get("add_prefix_space"))}
    return byte_pairs({"vocab": vocab, "merges": merges}, added, {"pre_tokenizer": splitter})


def byte_pairs(model: Spec, added: list[Spec], stages: Spec) -> JsonVocabulary:
    spec = {"version": "1.0", "added_tokens": added, "decoder": BYTE_LEVEL, **stages}
    return JsonVocabulary(spec | {"model": {"type": "BPE", **model}})


def read_word_pieces(path: UPath, settings: Spec) -> JsonVocabulary:
    """`vocab.txt`, where a token's id is its line."""
    pieces = [line.strip(" \t") for line in files.read_text(path).rstrip(" \t\n").split("\n")]
    if "" in pieces[:-1]:
        line = pieces.index("") + 1
        raise UserError(f"{path}:{line}: a blank line would shift every later id. Remove it.")
    return word_pieces(str(path), pieces, settings)


def word_pieces(name: str, pieces: list[str], settings: Spec) -> JsonVocabulary:
    vocab = {piece: token for token, piece in enumerate(pieces)}
    if "[UNK]" not in vocab:
        raise ValueError("it has no [UNK] token, so it is not a BERT vocabulary")
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "vocab": vocab}
    return JsonVocabulary(
        {
            "version": "1.0",
            "added_tokens": [special_token(vocab[p], p) for p in _BERT_SPECIALS if p in vocab],
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
                **_casing(name, pieces, settings),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": framing(pieces, vocab.get("[CLS]"), vocab.get("[SEP]")),
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {"type": "WordPiece", "max_input_chars_per_word": 100, **model},
        }
    )


def _casing(name: str, pieces: list[str], settings: Spec) -> Spec:
    """As the settings say. With none, text keeps the capitals and accents that tokens have."""
    if "do_lower_case" in settings:
        return {
            "lowercase": settings["do_lower_case"],
            "strip_accents": settings.get("strip_accents"),
        }
    letters = "".join(piece for piece in pieces if not re.fullmatch(r"\[.+\]|<.+>", piece))
    cased = letters != letters.lower()
    accented = "Mn" in map(unicodedata.category, set(unicodedata.normalize("NFD", letters)))
    log.info(
        "%s: going by its tokens, capitals are %s and accents are %s. To choose, set "
        "do_lower_case and strip_accents in a tokenizer_config.json beside it.",
        name,
        "kept" if cased else "lowered",
        "kept" if cased or accented else "stripped",
    )
    return {"lowercase": not cased, "strip_accents": False if accented and not cased else None}


def mask_alias(piece: str) -> Spec:
    """The normalizer with which transformers takes [MASK] for a mask of another spelling."""
    return {"type": "Replace", "pattern": {"String": "[MASK]"}, "content": piece}


def framing(pieces: list[str], begin: int | None, end: int | None) -> Spec:
    """The post-processor that puts these tokens around a text, or around a pair as BERT does."""

    def framed(before: int | None, text: str, type_id: int) -> list[Any]:
        first, last = (
            [] if t is None else [{"SpecialToken": {"id": pieces[t], "type_id": type_id}}]
            for t in (before, end)
        )
        return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

    used = {pieces[token]: token for token in (begin, end) if token is not None}
    return {
        "type": "TemplateProcessing",
        "single": framed(begin, "A", 0),
        "pair": framed(begin, "A", 0) + framed(None, "B", 1),
        "special_tokens": {p: {"id": p, "ids": [t], "tokens": [p]} for p, t in used.items()},
    }
