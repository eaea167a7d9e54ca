"""A data set on the Hugging Face Hub: which files its name stands for, and fetching them.

A name is `hf://datasets/OWNER/NAME`, perhaps with `@REVISION`, and then perhaps a folder or a glob.
"""

import logging
import re
import textwrap
from collections.abc import Callable, Sequence
from functools import lru_cache
from glob import has_magic
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from fsspec.utils import glob_translate
from ruamel.yaml import YAML, YAMLError

from jaxpt.corpus.files import TOKEN_SUFFIXES, Input, Listing
from jaxpt.corpus.listing import MissingSource, chosen_split, is_about_corpus, list_files
from jaxpt.errors import TransientError, UserError
from jaxpt.system.console import log, size, stderr
from jaxpt.system.files import locate, read_text, retrying
from jaxpt.tokenizer.huggingface import is_outage

T = TypeVar("T")

_NAME = re.compile(
    r"hf://datasets/(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)"
    r"(@(?P<revision>refs/(convert|pr)/\w+|[^/]+))?(/(?P<inside>.*))?"
)
_CARD = "README.md"


class DataSet(NamedTuple):
    """A source's files at one commit. A run records it, and need not ask the Hub again."""

    path: str
    subset: str | None
    commit: str
    sizes: dict[str, int]
    """By each file's name in the repository, in the order in which they are read."""

    @property
    def repo(self) -> str:
        return _parts(self.path)["repo"]

    @property
    def files(self) -> list[Input]:
        return [_input(self.repo, name, size) for name, size in self.sizes.items()]

    def fetched(self, files: list[Input], *, may_download: bool = True) -> list[Input]:
        """With their paths in the Hub's cache, to which each is downloaded once."""
        from huggingface_hub import try_to_load_from_cache

        names = [file.name.removeprefix(f"hf://datasets/{self.repo}/") for file in files]
        place: dict[str, Any] = {"revision": self.commit, "repo_type": "dataset"}
        paths = {name: try_to_load_from_cache(self.repo, name, **place) for name in names}
        if missing := [name for name, path in paths.items() if not isinstance(path, str)]:
            if not may_download:
                raise UserError(
                    f"{self.path}: only the first host downloads it, and this one does not see "
                    "the tokens that it made. Set data.cache_dir to a folder that all hosts share."
                )
            total = size(sum(self.sizes[name] for name in missing))
            counts = f"{len(missing):,} of the {len(self.sizes):,} files"
            log.info("Downloading %s of %s (%s).", counts, self.path, total)
            paths |= {name: _download(self.path, name, self.commit) for name in missing}
        pairs = zip(files, paths.values(), strict=True)
        return [file._replace(path=locate(str(path))) for file, path in pairs]


def is_data_set(path: str) -> bool:
    return bool(_NAME.fullmatch(path))


def list_named(
    paths: Sequence[str], subset: str | None, *, scored: bool = False, in_place: bool = False
) -> Listing:
    """As `list_files`, for a command's paths. Of a data set on the Hub, the split is downloaded.

    A folder or a glob after its name may be left `in_place`, as any other URL is.
    """
    named = {p for p in paths if is_data_set(p) and not (in_place and _parts(p)["inside"])}
    if not named:
        if subset:
            raise UserError("--subset is for a path such as hf://datasets/OWNER/NAME. Remove it.")
        return list_files(paths, scored=scored)
    files, skipped = [], []
    for path in paths:
        if found := path in named and find_data_set(path, subset, scored):
            files += found.fetched(found.files)
        else:
            own = list_files([path], scored=scored)
            files += own.files
            skipped += own.skipped
    return Listing(", ".join(paths), files, skipped)


@lru_cache  # Its tokenizer and its tokens belong together, even if its branch moves meanwhile.
def find_data_set(path: str, subset: str | None, scored: bool) -> DataSet | None:
    """Its training split, or the others if it is to be `scored`. None if it holds tokens."""
    from huggingface_hub import HfApi

    name = _parts(path)
    repo, inside, revision = name["repo"], name["inside"], name["revision"]
    if subset and inside:
        raise UserError(f"{path}: names files, and so does subset. Remove one of the two.")
    info = _asking(
        path, lambda: HfApi().dataset_info(repo, revision=revision and unquote(revision))
    )
    commit = str(info.sha)
    listed = None if inside else _listed_in_card(path, commit, subset, scored)
    patterns = listed or [(inside or subset or "").rstrip("/") or "**"]
    files = [_input(repo, *each) for each in _matches(path, commit, patterns).items()]
    if any(file.suffix in TOKEN_SUFFIXES for file in files) and not (subset or listed):
        return None
    if not listed:  # Then the names have to tell, as they do in a folder.
        is_glob = bool(inside) and (has_magic(inside) or len(files) == 1)
        files = [f for f in files if is_glob or (f.named_format and not is_about_corpus(f.name))]
        files = chosen_split(files, scored=scored)
    if not files:
        raise UserError(
            f"{path}: has no text, JSON or table under {patterns[0]}. Choose another subset, or "
            "put a folder or a glob after its name."
        )
    sizes = {file.name.removeprefix(f"hf://datasets/{repo}/"): file.size for file in files}
    return DataSet(path, subset, commit, sizes)


def _parts(path: str) -> dict[str, Any]:
    return found.groupdict() if (found := _NAME.fullmatch(path)) else {}


def _input(repo: str, name: str, size: int) -> Input:
    """It has no path of its own until it is fetched."""
    return Input(f"hf://datasets/{repo}/{name}", locate(name), size, chosen=True)


def _listed_in_card(path: str, commit: str, subset: str | None, scored: bool) -> list[str] | None:
    """The patterns of the subset's files, if the card's `configs` has any."""
    if not (card := _download(path, _CARD, commit)):
        return None
    front = re.match(r"\s*---\n(.*?)\n---", read_text(locate(card)), re.DOTALL)
    try:
        keys = (front and YAML(typ="safe").load(front[1])) or {}
        configs = {str(each["config_name"]): each for each in keys.get("configs") or []}
        return _patterns(path, _config(path, configs, subset), scored) if configs else None
    except (YAMLError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path}: the list of subsets in its {_CARD} cannot be read. Put a folder or a glob "
            "after its name."
        ) from None


def _config(path: str, configs: dict[str, Any], subset: str | None) -> dict[str, Any]:
    defaults = [name for name, each in configs.items() if each.get("default") or name == "default"]
    if (name := subset or next(iter(configs if len(configs) == 1 else defaults), "")) in configs:
        return configs[name]
    fault = f"has no subset {subset}" if subset else "has several subsets"
    raise UserError(f"{path}: {fault}. Set subset to one of: {_some(list(configs))}.")


def _patterns(path: str, config: dict[str, Any], scored: bool) -> list[str] | None:
    splits: dict[str, list[str]] = {}
    for entry in _as_list(config.get("data_files") or ["**"] * ("data_dir" in config)):
        entry = {"split": "train", "path": entry} if isinstance(entry, str) else entry
        splits.setdefault(str(entry["split"]), []).extend(_as_list(entry["path"]))
    held_out = [name for name in splits if re.match("val|dev|test|eval", name)]
    training = [name for name in splits if name not in held_out]
    names = (scored and held_out) or (["train"] if "train" in splits else training or held_out)
    if len(names) > 1 and not (scored and held_out):
        choices = _some([f"{path}/{splits[name][0]}" for name in names])
        raise UserError(f"{path}: has no one training split. Give one as the path: {choices}.")
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    return [folder + each.removeprefix("./") for name in names for each in splits[name]]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)


def _matches(path: str, commit: str, patterns: list[str]) -> dict[str, int]:
    """The size of each file that a pattern matches, or that is in a folder which it matches."""
    sizes: dict[str, int] = {}
    for pattern in patterns:
        parts = pattern.split("/")
        fixed = list(takewhile(lambda part: not has_magic(part), parts))
        # A file cannot be listed, so a part that may be one is looked for in the folder above.
        tree = _tree(
            path, commit, "/".join(fixed[:-1] if "." in parts[-1] and fixed == parts else fixed)
        )
        wanted = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}")
        sizes |= {name: tree[name] for name in sorted(tree) if wanted.match(name)}
    return {name: each for name, each in sizes.items() if "/." not in f"/{name}"}


@lru_cache(maxsize=4)
def _tree(path: str, commit: str, folder: str) -> dict[str, int]:
    from huggingface_hub import hf_api

    def files() -> dict[str, int]:
        tree = hf_api.HfApi().list_repo_tree(
            _parts(path)["repo"],
            folder or None,
            recursive=True,
            revision=commit,
            repo_type="dataset",
        )
        return {each.path: each.size for each in tree if isinstance(each, hf_api.RepoFile)}

    return _asking(path, _unless_absent(files)) or {}


def _download(path: str, name: str, commit: str) -> str | None:
    """The file's path in the Hub's cache. None for a card that the data set does not have."""
    from huggingface_hub import hf_hub_download

    def download() -> str:
        return str(
            hf_hub_download(_parts(path)["repo"], name, revision=commit, repo_type="dataset")
        )

    return _asking(path, _unless_absent(download) if name == _CARD else download)


def _unless_absent(request: Callable[[], T]) -> Callable[[], T | None]:
    from huggingface_hub import errors

    def lenient() -> T | None:
        try:
            return request()
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):  # The Hub did not answer.
                raise
            return None

    return lenient


def _asking(path: str, request: Callable[[], T]) -> T:
    """A request that is tried again while the Hub is busy, and whose refusal names the fix."""
    from huggingface_hub import errors, utils

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not stderr.is_terminal:
        utils.disable_progress_bars()
    try:
        return retrying("The Hugging Face Hub", is_outage)(request)()
    except TransientError:
        raise
    except errors.GatedRepoError:
        raise UserError(
            f"{path}: is gated. Accept its terms on its page on the Hugging Face Hub, and set "
            "HF_TOKEN to a token of that account."
        ) from None
    except errors.RepositoryNotFoundError:
        raise MissingSource(
            f"{path}: the Hugging Face Hub has no such data set. Check the spelling; a private one "
            "needs HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{path}: has no such revision. Give a branch, a tag or a commit."
        ) from None
    except Exception as error:  # Its errors are those of whichever HTTP library it is built on.
        if isinstance(error, OSError) and error.errno:
            raise  # The fault is here, such as a full disk.
        cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        raise MissingSource(
            f"{path}: the Hugging Face Hub did not give it. {type(cause).__name__}: "
            f"{textwrap.shorten(str(cause), 300)}\nCheck the network, or give a local copy."
        ) from None
