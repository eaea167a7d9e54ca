"""Which files a run of format 1 reads. It must keep its batches, so nothing here may change.

Such a run trains on every split of a dataset, on a file once for each link to it, and on what a
glob finds in hidden folders. It also reads a CSV or a Git LFS pointer as plain text, sets aside a
JSON line with NaN in any field, and takes all bare ids for 16-bit: see the uses of `run_format`.
"""

import re
from collections.abc import Collection
from posixpath import basename

from upath import UPath

from jaxpt.corpus import clutter
from jaxpt.corpus.inputs import Listing
from jaxpt.corpus.listing import Finder

_NOT_CORPUS = re.compile(r"\..*|(readme|licen[cs]e|_success)(\.\w+)?|dataset_infos?\.json", re.I)


def list_files(path: str) -> Listing:
    finder = _Finder()
    return Listing(path, [f._replace(run_format=1) for f in finder.files(path)], finder.skipped)


class _Finder(Finder):
    """It passes over jaxpt's own output too, since no run could start with that in its corpus."""

    def glob(self, pattern: UPath) -> list[str]:
        found = sorted(pattern.fs.glob(pattern.path))
        return [name for name in found if not basename(name).startswith(".")]

    def passes_over(self, folder: UPath, names: Collection[str], above: tuple[str, ...]) -> bool:
        return str(folder.resolve()) in above or (bool(above) and clutter.is_output(names))

    def clutter(self, folder: UPath, names: Collection[str]) -> set[str]:
        return set(filter(_NOT_CORPUS.fullmatch, names)) | clutter.own_files(names)
