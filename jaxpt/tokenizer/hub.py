"""Telling a path from a name on the Hugging Face Hub, and fetching files by such a name.

A name is `REPO` or `REPO@REVISION`. It stands for one commit for as long as the process lives, so a
model's config, tokenizer and weights belong together even if its branch moves meanwhile.
"""

import logging
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress

from upath import UPath

from jaxpt.errors import TransientError, UserError
from jaxpt.system import files
from jaxpt.system.console import log, size, stderr
from jaxpt.system.exits import is_restarted_on_failure
from jaxpt.system.retries import retrying

_HUB_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_FILE_SUFFIXES = {".gguf", ".json", ".model", ".safetensors", ".txt"}
_NO_WAIT_BYTES = 2**20

_commits: dict[str, str] = {}


def fetch(name: str | UPath, patterns: list[str]) -> UPath:
    """The path `name` if it exists; or else a folder with that Hub model's matching files."""
    if (path := files.locate(name)).exists():
        return path
    if not (found := _HUB_NAME.fullmatch(name := str(name))) or _is_meant_as_path(found["repo"]):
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
    if not stderr.is_terminal:
        huggingface_hub.utils.disable_progress_bars()
    with suppress(Exception):  # The download then takes the cached files, or names the cause.
        if (missing := _bytes_to_download(repo, revision, patterns)) >= _NO_WAIT_BYTES:
            log.info("Downloading %s of %s.", size(missing), name)
    download = retrying("The Hugging Face Hub", _is_outage)(huggingface_hub.snapshot_download)
    try:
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


def _is_outage(error: BaseException | None) -> bool:
    """On a laptop, no answer at all more likely means no network and a misspelt folder."""
    if error is None:
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status in (408, 429) or status >= 500
    unanswered = re.search(r"Connect(ion)?Error|Timeout|ReadError", type(error).__name__)
    return bool(unanswered and is_restarted_on_failure()) or _is_outage(error.__cause__)
