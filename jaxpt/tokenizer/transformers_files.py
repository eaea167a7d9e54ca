"""The files that tell transformers how a model's text is tokenized, templated and generated.

What transformers makes of them depends on its version and on classes with rules of their own. So
they are kept as they are, beside every saved copy of the tokenizer, for an export to give back.
"""

import codecs
import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files

CONFIG = "config.json"
GENERATION = "generation_config.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
TEMPLATES = "additional_chat_templates"
NAMES = [CONFIG, GENERATION, SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE]
NAMES += ["tokenizer.json", "vocab.json", "merges.txt", "vocab.txt"]
NAMES += ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"]

MAX_BYTES = 256 * 2**20


def find_files(folder: UPath) -> dict[str, UPath]:
    """Those of the files that a folder has, by the names that transformers looks for."""
    found = {path.name.lower(): path for path in folder.iterdir() if path.name.lower() in NAMES}
    if (folder / TEMPLATES).is_dir():
        templates = (path for path in (folder / TEMPLATES).iterdir() if path.suffix == ".jinja")
        found |= {f"{TEMPLATES}/{path.name}": path for path in templates}
    return {name: found[name] for name in sorted(found) if found[name].is_file()}


def read_bytes(path: UPath) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: is over {MAX_BYTES >> 20} MB, too large for a tokenizer's file.")
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


@dataclass(frozen=True, eq=False)
class TransformersFiles:
    contents: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: UPath) -> Self:
        contents = {}
        for name, path in find_files(folder).items():
            contents[name] = read_bytes(path)
            # Check now what an export will parse, so that a mistake does not wait for a run's end.
            if name in (GENERATION, SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS):
                files.read_json(path)
            elif name.endswith(".jinja"):
                contents[name] = files.read_text(path).encode()
        return cls(contents)

    def write(self, folder: UPath) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(folder / name, content)

    def parsed(self, name: str) -> dict[str, Any]:
        return json.loads(self.contents.get(name, b"{}"))

    def edited(self, name: str, **changes: Any) -> Self:
        text = json.dumps(self.parsed(name) | changes, indent=2)
        return type(self)(self.contents | {name: text.encode()})

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's `config.json`. Many another program has a file of that name."""
        with suppress(ValueError, TypeError, RecursionError):
            return self.parsed(CONFIG) if "model_type" in self.parsed(CONFIG) else {}
        return {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """`tokenizer_config.json`, with the files that transformers lays over it."""
        settings, special = self.parsed(SETTINGS), self.parsed(SPECIAL_TOKENS)
        settings = special | settings if "added_tokens_decoder" in settings else settings | special
        templates = [
            {"name": "default" if name == TEMPLATE else UPath(name).stem, "template": text.decode()}
            for name, text in self.contents.items()
            if name.endswith(".jinja")
        ]
        if [each["name"] for each in templates] == ["default"]:
            return settings | {"chat_template": templates[0]["template"]}
        return settings | {"chat_template": templates} if templates else settings

    @cached_property
    def generation(self) -> dict[str, Any]:
        return self.parsed(GENERATION) if GENERATION in self.contents else self.config

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which transformers stops generating."""
        ids = self.generation.get("eos_token_id")
        return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]

    def special_tokens(self) -> dict[str, str]:
        """The token for each role that the settings name, such as `pad_token`."""
        roles = {key: spelling(v) for key, v in self.settings.items() if key.endswith("_token")}
        return {key: piece for key, piece in roles.items() if piece and isinstance(piece, str)}

    def extra_special_tokens(self) -> list[str]:
        keys = ("additional_special_tokens", "extra_special_tokens")
        groups = (self.settings.get(key) or [] for key in keys)
        return [spelling(t) for g in groups for t in (g.values() if isinstance(g, dict) else g)]

    def without_model(self) -> Self:
        """Without the config, sampling and chat templates, which are true of one model only."""
        kept = {
            name: content
            for name, content in self.contents.items()
            if name not in (CONFIG, GENERATION) and not name.endswith(".jinja")
        }
        if "chat_template" in (settings := self.parsed(SETTINGS)):
            del settings["chat_template"]
            kept[SETTINGS] = json.dumps(settings, indent=2).encode()
        return type(self)(kept)

    def ending_with(self, piece: str, token: int) -> Self:
        """The files of a model that has been taught another end token, and stops there too."""
        result = self.edited(SETTINGS, eos_token=piece)
        if SPECIAL_TOKENS in self.contents:
            result = result.edited(SPECIAL_TOKENS, eos_token=piece)
        stops = list(dict.fromkeys([token, *self.stop_ids]))
        if GENERATION in self.contents:
            result = result.edited(GENERATION, eos_token_id=stops)
        return result.edited(CONFIG, eos_token_id=stops) if self.config else result


def spelling(token: Any) -> Any:
    """The settings give a token as its text, or as an object with its flags."""
    return token.get("content") if isinstance(token, dict) else token
