"""Which files a user's paths stand for: folders are walked, and globs matched as in a shell.

What travels with a corpus is left out: notes, metadata, jaxpt's own output and held-out splits.
"""

import fnmatch
import os
import re
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from glob import has_magic
from os.path import commonprefix
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

from upath import UPath

from jaxpt.corpus.files import (
    CLEANED,
    CLEANING,
    DEFAULT_RULES,
    MANIFEST,
    OTHER_SUFFIXES,
    PROSE_SUFFIXES,
    REJECTED,
    TOKEN_SUFFIXES,
    UNFINISHED,
    Input,
    Listing,
    Rules,
    refusing,
)
from jaxpt.errors import UserError
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import is_local, locate, read_json, read_text
from jaxpt.tokenizer.tokenizer import ROLES_FILE

# What people give for a data set on the Hub, in place of its path.
_HUB_PAGE = re.compile(r"https://huggingface\.co/datasets/([\w.-]+/[\w.-]+)(/|/(tree|viewer).*)?")
_HUB_NAME = re.compile(r"(?:hf://)?([\w-]+/[\w-]+)")

# Where a name could also be a document's (license_to_kill.txt), only capitals count.
_NOT_CORPUS = re.compile(
    r"""
    \..*                                                        # Hidden, as macOS's ._a.txt is.
    # Notes on the corpus.
    | (?i: (readme|licen[cs]e) (\.\w+)? )
    | (?i: readme [-_.] [a-z]{2} ([-_][a-z]{2,4})? \. (md|txt|rst) )
    | (?i: licen[cs]e [-_.] (apache|bsd|cc|gpl|mit) ([-_.].*)? )
    | (README|LICEN[CS]E|COPYING) [-_. ] (?! .*\.(jsonl?|parquet|arrow|csv) ) .*
    | (COPYING|NOTICE|CITATION|CHANGELOG|CONTRIBUTING|CODE_OF_CONDUCT) (\.(md|txt|rst))?
    | (?i: ((.*[-_.])? (md5|sha\d+)sums? | b2sums | checksums) (\.txt)? )
    # Left by Spark, Hadoop, datasets and Kaggle.
    | (?i: _success (\.\w+)? ) | _(common_)?metadata | _(committed|started)_.* | _temporary
    | _delta_log | _spark_metadata | .*_\$folder\$
    | (?i: dataset_infos? | dataset_dict | dataset-metadata | croissant ) \.json
    | cache-[0-9a-f]{16} .* \.arrow
    # Left by systems and editors.
    | __MACOSX | __pycache__ | node_modules | @eaDir | lost\+found | \$RECYCLE\.BIN | Icon\r
    | System\ Volume\ Information | Thumbs\.db | desktop\.ini | ~\$.* | .*~ | \#.*\#
    # Tokenizers and models.
    | (tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json | merges\.txt
    | .*\.gguf
    """,
    re.VERBOSE | re.DOTALL,
)
_COMPILED = re.compile(r".*-[0-9a-f]{64}-(cache|atime)")
_RUN = {"run.json", "config.yaml", "metrics.jsonl", "checkpoints", "tokenizer"}
_RUN_EXTRAS = {"log.txt", "tensorboard", "wandb", "profile"}
_ABOUT_CLEANING = {CLEANED, REJECTED, "removed.jsonl", "trimmed.jsonl", "report.html", ".lock"}
_ENVIRONMENT_OR_CACHE = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_SHARD = re.compile(r"(.*)\d{5}-of-(\d{5})\b[^/.]*([^/]*)")

_SPLIT = re.compile(
    r"(?<![^-_./= ])"
    r"(?: (?P<train>train(?:ing)?) | val(?:id|idation)? | dev | test(?:ing)? | eval(?:uation)?"
    r"  | holdout | held-?out )"
    r"(?P<kind> (?:[-_][a-z]+)* )"  # As in test_sft.
    r"(?: (?P<shard>-\d{5}-of-\d{5}) | (?=[-_]?\d | [./] | $) )",
    re.VERBOSE,
)
_WORD = r"(?:val(?:id|idation)?|dev|test|eval|holdout|held-?out)"
_ALONE = re.compile(rf"{_WORD}(?:[-_]?(?:set|data|split))?(?:[-_.]?\d+(?:-of-.*)?)?")
_AFTER_A_NAME = re.compile(rf"(.+)[-_.]{_WORD}")
_FOLDER = re.compile(r"(?:^|/)(?:split=)?(?:val(?:id|idation)?|test|holdout|held-?out)/")
_NO_DATA = OTHER_SUFFIXES - {".idx", *TOKEN_SUFFIXES}  # A train.py and a test.py are no splits.

# As earlier releases had them.
_OLD_NOT_CORPUS = re.compile(r"(?i)\..*|(readme|licen[cs]e|_success)(\.\w+)?|dataset_infos?\.json")
_OLD_DATA_SUFFIXES = ("", ".tokens", ".idx", *TOKEN_SUFFIXES)


class MissingSource(UserError):
    """A path matches no file."""


def list_files(
    paths: Sequence[str], *, scored: bool = False, rules: Rules = DEFAULT_RULES
) -> Listing:
    """Each file once: path by path, and in order of name within a folder or a glob.

    Of a dataset, that is the training split, or the others if the text is to be `scored`.
    """
    finder = _Finder(rules)
    by_path = [_as_last_saved(finder.files(path), finder.skipped) for path in paths]
    groups = by_path if scored else [[file for each in by_path for file in each]]
    files = [file for each in groups for file in chosen_split(each, scored=scored)]
    return Listing(", ".join(paths), _each_once(files, finder.skipped), finder.skipped)


def chosen_split(files: list[Input], *, scored: bool) -> list[Input]:
    return _held_out_splits(files) if scored else _training_split(files)


def is_about_corpus(name: str) -> bool:
    """Whether a file's name says that it only travels with a corpus."""
    return bool(_NOT_CORPUS.fullmatch(basename(name)))


def list_as_before(path: str, rules: Rules) -> Listing:
    """The files that an earlier release took for a source. Stored runs need this to stay fixed."""
    finder = (_EveryFileFinder if rules.lists_every_file else _Finder)(rules.lasting())
    files = finder.files(path)
    if not rules.lists_every_file:
        data = [file for file in files if file.named_format or file.suffix in _OLD_DATA_SUFFIXES]
        held = _beside_training([file.name for file in data])
        files = [file for file in files if file.chosen or file.name not in held]
        files = _each_once(files, finder.skipped)
    return Listing(path, [file._replace(rules=rules) for file in files], finder.skipped)


def report_skipped(*names: str) -> None:
    report("Skipped %d in folders", *names)


@lru_cache(maxsize=4)  # A source is listed for its tokenizer, and again for its tokens.
def report(message: str, *names: str) -> None:
    """Name some files, after a message that has a place for their number."""
    if names:
        more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
        log.info("%s: %s%s.", message % len(names), ", ".join(sorted(names)[:20]), more)


# Walking folders and matching globs


class _Finder:
    """Finds the files behind paths, and notes what it passes over."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.skipped: list[str] = []
        self._entered: set[str] = set()

    def files(self, given: str) -> list[Input]:
        found = _standard_library(given) if given.startswith("builtin:") else self._matches(given)
        files: dict[str, Input] = {}
        for file in found:  # A glob may match a folder, and then what is in it.
            files.setdefault(str(file.path), file._replace(rules=self._rules))
        return list(files.values())

    def glob(self, pattern: UPath) -> list[str]:
        """What a pattern matches, in order. A part that names something is taken as it is."""
        parts: list[str] = []
        pattern = pattern.absolute() if is_local(pattern) else pattern
        while has_magic(pattern.path) and pattern.name and not pattern.is_dir():
            parts.insert(0, pattern.name)
            pattern = pattern.parent
        return sorted({path.path for path in _expand(pattern, parts)})

    def passes_over(self, folder: UPath, names: Collection[str], above: tuple[str, ...]) -> bool:
        """Whether a folder is no part of the corpus. `above` has the real folders on the way."""
        real = str(folder.resolve())
        again = real in self._entered or any(f"{way}/".startswith(f"{real}/") for way in above)
        self._entered.add(real)
        is_other = _is_output(names) or not _ENVIRONMENT_OR_CACHE.isdisjoint(names)
        is_other |= _is_cleaned(names)
        return bool(above) and (is_other or (again and folder.is_symlink()))

    def unwanted(self, folder: UPath, names: Collection[str]) -> set[str]:
        """The entries of a folder that are not to be read."""
        found = set(filter(_NOT_CORPUS.fullmatch, names)) | _own_files(names)
        if "dataset_info.json" in names:
            found.add("state.json")
        # The Hub's cache has each file among `blobs`, and again in a snapshot of each revision.
        if "snapshots" in names and ("blobs" in names or "refs" in names):
            found |= set(names) - {"snapshots"}
        if folder.name == "snapshots" and (main := folder.parent / "refs" / "main").is_file():
            found |= set(names) - {read_text(main).strip()}
        return found

    def _matches(self, given: str) -> Iterator[Input]:
        if page := _HUB_PAGE.fullmatch(given):
            raise UserError(f"{given}: is a web page. Its data set is hf://datasets/{page[1]}.")
        root = locate(given)
        # Each file system has errors of its own.
        with refusing(Exception, why=lambda error: f"{given}: {error}"):
            names = [root.path] if root.exists() else []
            if not names and has_magic(given):
                names = self.glob(root)
        if not names:
            repo = None if Path(dirname(given)).is_dir() else _HUB_NAME.fullmatch(given)
            hint = f" A data set on the Hub is hf://datasets/{repo[1]}." if repo else ""
            raise MissingSource(f"{given}: no such file or folder.{hint}")
        relative = is_local(root) and not root.is_absolute()
        for name in names:
            path = root.with_segments(name)
            path = path.absolute() if is_local(root) else path
            shown = os.path.relpath(path.path) if relative else str(path)
            if path.is_dir():
                yield from self._walk(path, shown.rstrip("/"), above=())
            elif name != root.path and _explains_cleaning(path):
                continue
            elif path.is_file():
                file = _input(shown, path, path.fs.info(path.path), chosen=True)
                yield file._replace(named=name == root.path)
            elif path.is_symlink() and not path.exists():
                raise UserError(f"{shown}: is a link to nothing. Restore its target, or remove it.")
            else:
                raise UserError(f"{shown}: is not a regular file. Save its content to one first.")

    def _walk(self, folder: UPath, shown: str, above: tuple[str, ...]) -> Iterator[Input]:
        try:
            entries = _entries(folder)
        except PermissionError:
            raise UserError(f"{shown}: may not be read. Allow that, or move it away.") from None
        if _is_tokens(entries) or self.passes_over(folder, entries, above):
            self.skipped.append(f"{shown}/")
            return
        if CLEANING in entries:
            raise UserError(f"{shown}: is half made. Run `jaxpt clean` again to finish it.")
        if _is_cleaned(entries):
            entries = {name: entries[name] for name in entries.keys() - _ABOUT_CLEANING}
        unwanted, above = self.unwanted(folder, entries), (*above, str(folder.resolve()))
        for name, entry in sorted(entries.items()):
            path = folder / name
            if name in unwanted:
                self.skipped.append(f"{shown}/{name}")
            elif _is_folder(path, entry):
                yield from self._walk(path, f"{shown}/{name}", above)
            elif entry["type"] == "file" or path.is_file():
                yield _input(f"{shown}/{name}", path, entry, chosen=False)
            else:
                self.skipped.append(f"{shown}/{name}")


class _EveryFileFinder(_Finder):
    """For `Rules.lists_every_file`. It skips jaxpt's output, with which no run could start."""

    def glob(self, pattern: UPath) -> list[str]:
        found = sorted(pattern.fs.glob(pattern.path))
        return [name for name in found if not basename(name).startswith(".")]

    def passes_over(self, folder: UPath, names: Collection[str], above: tuple[str, ...]) -> bool:
        return str(folder.resolve()) in above or (bool(above) and _is_output(names))

    def unwanted(self, folder: UPath, names: Collection[str]) -> set[str]:
        return set(filter(_OLD_NOT_CORPUS.fullmatch, names)) | _own_files(names)


def _input(name: str, path: UPath, entry: dict[str, Any], *, chosen: bool) -> Input:
    version = next(filter(None, map(entry.get, ("generation", "ETag", "blob_id"))), None)
    return Input(without_secrets(name), path, entry["size"], chosen, version=version)


def _expand(path: UPath, parts: list[str]) -> Iterator[UPath]:
    """Wildcards match nothing hidden and none of jaxpt's own folders, and `**` follows no link.

    fsspec's glob does match those, and finds nothing behind a link or in `books [2024]/`.
    """
    if not parts or parts == ["**"]:
        yield from [path] if path.exists() or path.is_symlink() else []
        return
    part, rest = parts[0], parts[1:]
    if not has_magic(part) or (path / part).exists():
        yield from _expand(path / part, rest)
        return
    if part == "**":
        yield from _expand(path, rest)
    entries = _entries(path) if path.is_dir() and _may_enter(path) else {}
    visible = [name for name in entries if part.startswith(".") or not name.startswith(".")]
    for name in fnmatch.filter(visible, part) or fnmatch.filter(visible, part.replace("[", "[[]")):
        child, entry = path / name, entries[name]
        if not _is_folder(child, entry):
            yield from [] if rest else [child]
        elif part == "**" and entry.get("islink"):
            continue
        elif _may_enter(child) and not _is_output(names := _entries(child)):
            is_copy = part == "**" and _is_cleaned(names)
            yield from [] if is_copy else _expand(child, parts if part == "**" else rest)


def _may_enter(folder: UPath) -> bool:
    return not is_local(folder) or os.access(folder.path, os.R_OK | os.X_OK)


def _entries(folder: UPath) -> dict[str, dict[str, Any]]:
    entries = folder.fs.ls(folder.path, detail=True)
    own = folder.path.strip("/")  # A bucket may list the folder too.
    return {basename(e["name"].rstrip("/")): e for e in entries if e["name"].strip("/") != own}


def _is_folder(path: UPath, entry: dict[str, Any]) -> bool:
    return entry["type"] == "directory" or bool(entry.get("islink") and path.is_dir())


def _standard_library(given: str) -> Iterator[Input]:
    if given != "builtin:python":
        raise UserError(f"{given}: the only embedded corpus is builtin:python.")
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)
        for name in sorted(names):
            if name.endswith(".py"):
                path = UPath(folder, name)
                yield Input(str(path), path, path.stat().st_size, chosen=True)


def _each_once(files: list[Input], skipped: list[str]) -> list[Input]:
    """Of the names that links give one file, the first that says what it holds."""

    def telling(file: Input) -> bool:
        return file.chosen or bool(file.named_format) or file.suffix in TOKEN_SUFFIXES

    kept: dict[object, Input] = {}
    for file in files:
        first = kept.setdefault(identity := _identity(file.path), file)
        if telling(file) and not telling(first):
            kept[identity] = file
        if file.path != first.path:
            skipped.append((first if kept[identity] is file else file).name)
    return list(kept.values())


def _identity(path: UPath) -> object:
    if not is_local(path) or not (found := Path(path.path).stat()).st_ino:
        return str(path)
    # Some mounted buckets reuse their inode numbers.
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


# What lies in a folder beside a corpus, and is no part of it


def _own_files(names: Collection[str]) -> set[str]:
    """The files of a run that was started in its corpus's own folder."""
    return _RUN | _RUN_EXTRAS if _is_run(names) else set()


def _is_tokens(names: Collection[str]) -> bool:
    return UNFINISHED in names or (MANIFEST in names and REJECTED in names)


def _is_output(names: Collection[str]) -> bool:
    """Whether these are the entries of a run, a model, a tokenizer, tokens or programs."""
    model = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    compiled = any(map(_COMPILED.fullmatch, names))
    return _is_tokens(names) or model or compiled or ROLES_FILE in names or _is_run(names)


def _is_cleaned(names: Collection[str]) -> bool:
    return CLEANING in names or (CLEANED in names and "removed.jsonl" in names)


def _explains_cleaning(path: UPath) -> bool:
    return path.name in _ABOUT_CLEANING and _is_cleaned(_entries(path.parent))


def _is_run(names: Collection[str]) -> bool:
    return "run.json" in names and len(_RUN.intersection(names)) > 1


def _as_last_saved(files: list[Input], skipped: list[str]) -> list[Input]:
    """A dataset that is saved again in fewer shards leaves its earlier ones in the folder."""
    arrows = [file for file in files if file.suffix == ".arrow" and not file.named]
    lists = {folder: _own_list(folder) for folder in {file.path.parent for file in arrows}}
    stale = {f.name for f in arrows if (own := lists[f.path.parent]) and f.path.name not in own}
    skipped += sorted(stale)
    files = [file for file in files if file.name not in stale]
    firsts: dict[tuple[str, str], re.Match[str]] = {}
    for found in filter(None, (_SHARD.fullmatch(file.name) for file in files)):
        if (first := firsts.setdefault((found[1], found[3]), found))[2] != found[2]:
            raise UserError(
                f"{first[0]} and {found[0]} are shards of two savings of one dataset. Remove the "
                f"older ones, or choose with a glob such as '{found[1]}*-of-{found[2]}*'."
            )
    return files


def _own_list(folder: UPath) -> set[str]:
    """The shards that a `save_to_disk` folder says it has. Any other folder lists none."""
    if not ((path := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return set()
    try:
        names = {each["filename"] for each in read_json(path).get("_data_files", [])}
    except (KeyError, TypeError):
        raise UserError(f"{path}: its list of files is damaged. Save the dataset again.") from None
    if missing := sorted(names - _entries(folder).keys()):
        raise UserError(f"{path}: lists {missing[0]}, which is missing. Copy or save it again.")
    return names


# A dataset's validation and test splits, going by their names


def _training_split(files: list[Input]) -> list[Input]:
    held = _held_out(files)
    if named := [file.name for file in files if file.named and file.name in held]:
        raise UserError(
            f"{named[0]}: is named as a held-out split, and is given beside training text. Leave "
            "it out. To train on it, rename it or make it a source of its own."
        )
    report("Reading the training split only, and not %d", *sorted(held))
    return [file for file in files if file.name not in held]


def _held_out_splits(files: list[Input]) -> list[Input]:
    held = _held_out(files)
    report("Reading only the %d of the held-out splits", *sorted(held))
    return [file for file in files if file.name in held] or files


def _held_out(files: Sequence[Input]) -> set[str]:
    """The names of the files that are held out from the others. None is, if it has no others."""
    data = [file for file in files if file.is_typeset or file.suffix not in _NO_DATA]
    prose = [file.name for file in data if file.is_typeset or file.suffix in PROSE_SUFFIXES]
    plain = [file for file in data if not (file.is_typeset or file.suffix in PROSE_SUFFIXES)]
    # Of prose, only the folder can name a split.
    found = _beside_training([*(file.name for file in plain), *(f"{dirname(n)}/" for n in prose)])
    held = {name for name in prose if f"{dirname(name)}/" in found}
    held |= {file.name for file in plain if file.name in found}
    stems = {file.stem.lower() for file in plain}
    root = commonprefix([file.name for file in data]).rfind("/") + 1  # noqa: RUF071
    held |= {file.name for file in plain if _says_so(file.stem.lower(), root, stems)}
    return held if len(held) < len({file.name for file in data}) else set()


def _says_so(stem: str, root: int, stems: set[str]) -> bool:
    """As `test`, `test/a`, and `corpus_test` beside `corpus` do. Folders count from `root` on."""
    twin = _AFTER_A_NAME.fullmatch(stem)
    is_alone = _ALONE.fullmatch(stem.rpartition("/")[2])
    return bool(is_alone or _FOLDER.search(stem[root:]) or (twin and twin[1] in stems))


def _beside_training(names: Sequence[str]) -> set[str]:
    """The names that are as a training file's is, but for the word for the split.

    So `wiki.test.raw` is held out beside `wiki.train.raw`, and `val.jsonl` beside `train/`, but
    not `test_pilot.txt` beside `train_robbery.txt`.
    """
    marks = [(name, found) for name in names for found in _SPLIT.finditer(name.lower())]
    training = {next(_contexts(found)) for _, found in marks if found["train"]}
    sharded = any(found["train"] and found["shard"] for _, found in marks)
    return {
        name
        for name, found in marks
        if not found["train"]
        and ((sharded and found["shard"]) or not training.isdisjoint(_contexts(found)))
    }


def _contexts(found: re.Match[str]) -> Iterator[tuple[str, str]]:
    """What comes before and after the word: as it is, and as `train` is beside `test_hard`."""
    before = found.string[: found.start()]
    yield before, found["kind"]
    yield before, ""
