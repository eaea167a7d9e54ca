"""Which files a stored run's source stands for. It must keep its batches, so this is fixed."""

import re
from collections.abc import Collection
from posixpath import basename

from upath import UPath

from jaxpt.corpus import clutter
from jaxpt.corpus.inputs import TOKEN_SUFFIXES, Listing, Rules
from jaxpt.corpus.listing import Finder, each_once
from jaxpt.corpus.splits import beside_training, held_out
from jaxpt.system.console import log

_NOT_CORPUS = re.compile(r"\..*|(readme|licen[cs]e|_success)(\.\w+)?|dataset_infos?\.json", re.I)
_DATA_SUFFIXES = ("", ".tokens", ".idx", *TOKEN_SUFFIXES)


def list_files(path: str, rules: Rules) -> Listing:
    finder = _Finder() if rules.lists_every_file else Finder()
    files = finder.files(path)
    if not rules.lists_every_file:
        data = [file for file in files if file.named_format or file.suffix in _DATA_SUFFIXES]
        held = beside_training([file.name for file in data])
        files = [file for file in files if file.chosen or file.name not in held]
        files = each_once(files, finder.skipped)
    if splits := sorted(held_out(files)):
        log.warning(
            "this run began with the held-out split %s among its training text, and keeps its "
            "batches. No score on that split is fair. A new run leaves it out.",
            splits[0],
        )
    return Listing(path, [file._replace(rules=rules) for file in files], finder.skipped)


class _Finder(Finder):
    """It passes over jaxpt's own output too, since no run could start with that in its corpus."""

    def glob(self, pattern: UPath) -> list[str]:
        found = sorted(pattern.fs.glob(pattern.path))
        return [name for name in found if not basename(name).startswith(".")]

    def passes_over(self, folder: UPath, names: Collection[str], above: tuple[str, ...]) -> bool:
        return str(folder.resolve()) in above or (bool(above) and clutter.is_output(names))

    def clutter(self, folder: UPath, names: Collection[str]) -> set[str]:
        return set(filter(_NOT_CORPUS.fullmatch, names)) | clutter.own_files(names)
