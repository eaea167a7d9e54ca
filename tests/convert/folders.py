"""Hugging Face model folders as people have them, each with a rule that is easy to lose."""

import json
import shutil

from jaxpt.convert.hf_weights import write_model
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from jaxpt.tokenizer.gguf import PRE_TOKENIZERS
from jaxpt.tokenizer.json import BYTE_LEVEL, framing, special_token
from jaxpt.tokenizer.sentencepiece import ModelProto, SentencePieceVocabulary
from tests.convert.models import random_model
from tests.tokenizer.samples import BPE_PIECES, BYTES, trained, write_byte_pairs, write_word_pieces

TEMPLATE = "{{ bos_token }}{% for m in messages %}<user>{{ m.content }}<done>{% endfor %}"
LETTERS = [*"abcdefghijklmnopqrstuvwxyzR", *(f"##{c}" for c in "abcdefghijklmnopqrstuvwxyz")]


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def with_weights(folder, rows, family="llama", **settings):
    """Add a random model with this many embedding rows to a folder of tokenizer files."""
    scratch = folder.with_name(f"{folder.name}-scratch")
    filler = write_word_pieces(scratch, [f"w{n}" for n in range(rows - 5)])
    model = random_model(load_tokenizer(str(filler)), family=family, layers=1, width=32)
    write_model(model, locate(scratch), "f32")
    config = json.loads((scratch / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.endswith("_token_id")}
    put(folder, {"config.json": config | settings})
    shutil.move(scratch / "model.safetensors", folder)
    shutil.rmtree(scratch)
    return folder


def chat(folder):
    """Ids 260 to 263 are <go>, <pad>, <user> and <done>."""
    write_byte_pairs(folder, [*BPE_PIECES, "<go>", "<pad>", "<user>", "<done>"])
    roles = {"bos_token": "<go>", "eos_token": "<done>", "pad_token": "<pad>"}
    settings = {"tokenizer_class": "GPT2Tokenizer", "padding_side": "left", "model_max_length": 128}
    generation = {"eos_token_id": [263, 259], "do_sample": True, "temperature": 0.5, "top_k": 7}
    files = {
        "tokenizer_config.json": settings | roles,
        "special_tokens_map.json": roles | {"additional_special_tokens": ["<user>"]},
        "generation_config.json": generation,
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tools.jinja": "tools: " + TEMPLATE,
    }
    put(folder, files)
    return with_weights(folder, 264, bos_token_id=260, eos_token_id=263, pad_token_id=261)


def old_generation(folder):
    """With its generation settings in config.json, and a space put in front of each text."""
    put(write_byte_pairs(folder), {"tokenizer_config.json": {"add_prefix_space": True}})
    tasks = {"text-generation": {"max_length": 50}}
    return with_weights(folder, 260, "gpt2", eos_token_id=[259, 5], task_specific_params=tasks)


def added_words(folder):
    size = 5 + len(LETTERS)
    files = {"added_tokens.json": {"trireme": size, "ballista": size + 1}}
    files["tokenizer_config.json"] = {"do_lower_case": True}
    put(write_word_pieces(folder, LETTERS), files)
    return with_weights(folder, size + 2, "bert")


def recased(folder):
    """Its tokenizer.json lowers capitals, and its settings, which have the last word, do not."""
    put(write_word_pieces(folder, LETTERS), {"tokenizer_config.json": {"do_lower_case": True}})
    lowering = load_tokenizer(str(folder)).vocabulary.spec
    put(folder, {"tokenizer.json": lowering, "tokenizer_config.json": {"do_lower_case": False}})
    return with_weights(folder, 5 + len(LETTERS), "bert")


def byte_level(pre, **stages):
    """A tokenizer.json of 263 tokens, with merges that only some ways of splitting allow."""
    merges = [["h", "e"], ["1", "2"], ["3", "4"], ["Ċ", "Ċ"], ["Ġ", "12"], [".", "Ċ"]]
    pieces = [*BYTES, *map("".join, merges)]
    model = {"type": "BPE", "vocab": {piece: token for token, piece in enumerate(pieces)}}
    return {
        "version": "1.0",
        "added_tokens": [special_token(len(pieces), "<|end_of_text|>")],
        "pre_tokenizer": PRE_TOKENIZERS[pre],
        "decoder": BYTE_LEVEL,
        "model": model | {"merges": merges, "ignore_merges": pre == "llama-bpe"},
    } | stages


def like_qwens(folder):
    """A tokenizer of 500 tokens with which a qwen2 is exported as one."""
    spec = byte_level("qwen2", normalizer={"type": "NFC"})
    spec["model"]["vocab"] |= {"<|end_of_text|>": 262} | {f"w{n}": n for n in range(263, 500)}
    put(folder, {"tokenizer.json": spec})
    return load_tokenizer(folder)


def llama_vocabulary():
    model = ModelProto.FromString(trained().vocabulary.content)
    model.normalizer_spec.add_dummy_prefix = True
    return SentencePieceVocabulary(model.SerializeToString())


def _llama(folder, settings, scheme=None, begin=1, rows=500):
    vocabulary = llama_vocabulary()
    files = {"tokenizer.model": vocabulary.content}
    files["tokenizer_config.json"] = {"tokenizer_class": "LlamaTokenizer", **settings}
    if scheme:
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        frame = framing(vocabulary.pieces, begin, None)
        stages = {"normalizer": None, "pre_tokenizer": spaces, "post_processor": frame}
        files["tokenizer.json"] = vocabulary.spec | stages
    put(folder, files)
    return with_weights(folder, rows)


def space_first(folder):
    return _llama(folder, {"legacy": False}, "first")


def space_never(folder):
    return _llama(folder, {"add_prefix_space": False}, "never")


def bare_model_without_space(folder):
    return _llama(folder, {"add_prefix_space": False, "add_bos_token": True})


def added_pieces(folder):
    """A tokenizer.model alone, a token in added_tokens_decoder, and one that only a role names."""
    added = {"500": {"content": "trireme", "special": False, "normalized": False}}
    settings = {"added_tokens_decoder": added, "pad_token": "<hush>", "add_bos_token": True}
    return _llama(folder, settings | {"add_prefix_space": False}, rows=502)


def no_begin(folder):
    return _llama(folder, {"tokenizer_class": "PreTrainedTokenizerFast"}, "first", begin=None)


FOLDERS = [chat, old_generation, added_words, recased, space_first, space_never]
FOLDERS += [bare_model_without_space, added_pieces, no_begin]
