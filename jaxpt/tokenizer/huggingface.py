"""A Hugging Face model's small files, and fetching files from the Hub by a model's name.

A name is `REPO` or `REPO@REVISION`. It stands for one commit for as long as the process lives, so a
model's config, tokenizer and weights belong together even if its branch moves meanwhile.
"""

import codecs
import json
import logging
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from upath import UPath

from jaxpt.errors import TransientError, UserError
from jaxpt.system import files
from jaxpt.system.console import log, size, stderr
from jaxpt.system.watchdog import is_restarted_on_failure

CONFIG = "config.json"
GENERATION = "generation_config.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
TEMPLATES = "additional_chat_templates"
VOCABULARIES = ["tokenizer.json", "vocab.json", "merges.txt", "vocab.txt"]
VOCABULARIES += ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"]
NAMES = [CONFIG, GENERATION, SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE, *VOCABULARIES]
PLAIN_CLASS = "PreTrainedTokenizerFast"  # It runs a tokenizer.json as it is.

_MAX_BYTES = 256 * 2**20

_HUB_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_MODEL_PAGE = re.compile(
    r"https?://(www\.)?(huggingface|hf)\.co/(?P<repo>[\w.-]+/[\w.-]+)(/|/tree/.*)?"
)
_FILE_SUFFIXES = {".gguf", ".json", ".model", ".safetensors", ".txt"}
_NO_WAIT_BYTES = 2**20

_commits: dict[str, str] = {}


@dataclass(frozen=True, eq=False)
class TransformersFiles:
    """The files that tell transformers how a model's text is tokenized, templated and generated.

    What it makes of them depends on its version and on classes with rules of their own. So they
    are kept as they are, beside every saved copy of the tokenizer, for an export to give back.
    """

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
        """Without the config and the sampling settings, which are true of one model only."""
        return self.without(CONFIG, GENERATION)

    def without(self, *names: str) -> Self:
        return type(self)({name: each for name, each in self.contents.items() if name not in names})

    def without_templates(self) -> Self:
        kept = {name: each for name, each in self.contents.items() if not name.endswith(".jinja")}
        if "chat_template" in (settings := self.parsed(SETTINGS)):
            del settings["chat_template"]
            kept[SETTINGS] = json.dumps(settings, indent=2).encode()
        return type(self)(kept)

    def ending_with(self, piece: str, token: int) -> Self:
        """The files of a model that has been taught another end token, and stops there too."""
        result = self.edited(SETTINGS, eos_token=piece)
        if SPECIAL_TOKENS in self.contents:
            result = result.edited(SPECIAL_TOKENS, eos_token=piece)
        return result.stopping_at([token, *self.stop_ids])

    def stopping_at(self, tokens: list[int]) -> Self:
        result, stops = self, list(dict.fromkeys(tokens))
        if GENERATION in self.contents:
            result = result.edited(GENERATION, eos_token_id=stops)
        return result.edited(CONFIG, eos_token_id=stops) if self.config else result


def spelling(token: Any) -> Any:
    """The settings give a token as its text, or as an object with its flags."""
    return token.get("content") if isinstance(token, dict) else token


def find_files(folder: UPath) -> dict[str, UPath]:
    """Those of the files that a folder has, by the names that transformers looks for."""
    found = {path.name.lower(): path for path in folder.iterdir() if path.name.lower() in NAMES}
    if (folder / TEMPLATES).is_dir():
        templates = (path for path in (folder / TEMPLATES).iterdir() if path.suffix == ".jinja")
        found |= {f"{TEMPLATES}/{path.name}": path for path in templates}
    return {name: found[name] for name in sorted(found) if found[name].is_file()}


def read_bytes(path: UPath) -> bytes:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path}: is over {_MAX_BYTES >> 20} MB, too large for a tokenizer's file.")
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


# The Hub


def fetch(name: str | UPath, patterns: list[str]) -> UPath:
    """The path `name` if it exists; or else a folder with that Hub model's matching files."""
    if page := _MODEL_PAGE.fullmatch(str(name)):
        raise UserError(f"{name}: is a web page. Give the model's name alone: {page['repo']}.")
    if (path := files.locate(name)).exists():
        return path
    name = str(name)
    if not (found := _HUB_NAME.fullmatch(name)) or _is_meant_as_path(found["repo"]):
        raise UserError(f"{name}: no such file or folder.")
    folder = _download(name, found["repo"], _commits.get(name, found["revision"]), patterns)
    _commits[name] = folder.name
    return folder


def pin(name: str, commit: str | None = None) -> str | None:
    """The commit that a model's name stands for from now on: the one given, or else its own.

    A path has none.
    """
    if commit:
        _commits[name] = commit
    elif _HUB_NAME.fullmatch(name):
        fetch(name, ["config.json"])
    return _commits.get(name)


def commits_of(names: Iterable[str | None]) -> dict[str, str]:
    """The commit of each of these that this process has fetched from the Hub."""
    return {name: _commits[name] for name in names if name in _commits}


def _is_meant_as_path(repo: str) -> bool:
    path = files.locate(repo)
    return (len(path.parts) > 1 and path.parent.is_dir()) or path.suffix.lower() in _FILE_SUFFIXES


def _download(name: str, repo: str, revision: str | None, patterns: list[str]) -> UPath:
    """The folder in the Hub's cache, which is named after the commit."""
    import huggingface_hub.utils  # Slow to import, and most runs never need it.

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    is_long = False
    with suppress(Exception):  # The download then takes the cached files, or names the cause.
        missing = _bytes_to_download(repo, revision, patterns)
        if is_long := missing >= _NO_WAIT_BYTES:
            log.info("Downloading %s of %s.", size(missing), name)
    retried = files.retrying("The Hugging Face Hub", is_outage)
    download = retried(huggingface_hub.snapshot_download)
    try:
        with _progress_bars(shown=is_long and stderr.is_terminal):
            return files.locate(download(repo, revision=revision, allow_patterns=patterns))
    except TransientError:
        raise
    except Exception as error:  # Its errors are those of whichever HTTP library it is built on.
        if isinstance(error, OSError) and error.errno:
            raise  # The fault is here, such as a full disk.
        # A failure to reach the Hub is wrapped in one about the cache.
        wraps = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
        cause = (wraps and error.__cause__) or error
        raise UserError(
            f"{name}: no such file or folder, and the Hugging Face Hub did not give it. "
            f"{type(cause).__name__}: {textwrap.shorten(str(cause), 400)}\n"
            "Check the spelling and the network; a private or gated model needs HF_TOKEN."
        ) from None


@contextmanager
def _progress_bars(*, shown: bool) -> Iterator[None]:
    """The Hub's library draws them for files that it has already, too."""
    from huggingface_hub import utils

    if hides := not shown and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            utils.enable_progress_bars()


def _bytes_to_download(repo: str, revision: str | None, patterns: list[str]) -> int:
    from huggingface_hub import hf_api, try_to_load_from_cache
    from huggingface_hub.utils import filter_repo_objects

    api = hf_api.HfApi()
    commit = api.model_info(repo, revision=revision, timeout=10).sha
    tree = api.list_repo_tree(repo, revision=revision, recursive=True)
    sizes = {each.path: each.size for each in tree if isinstance(each, hf_api.RepoFile)}
    return sum(
        sizes[file]
        for file in filter_repo_objects(sizes, allow_patterns=patterns)
        if not try_to_load_from_cache(repo, file, revision=commit)
    )


def status_of(error: BaseException | None) -> int | None:
    """The Hub's answer, if it gave one. Its library may wrap that in another error."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or status_of(error.__cause__)


def is_outage(error: BaseException | None) -> bool:
    """On a laptop, no answer at all more likely means no network and a misspelt folder."""
    if error is None:
        return False
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    unanswered = re.search(r"Connect(ion)?Error|Timeout|ReadError", type(error).__name__)
    return bool(unanswered and is_restarted_on_failure()) or is_outage(error.__cause__)
