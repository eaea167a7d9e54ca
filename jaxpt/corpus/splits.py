"""Which files are a dataset's validation and test splits, going by their names."""

import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from posixpath import dirname

from jaxpt.corpus.inputs import OTHER_SUFFIXES, PROSE_SUFFIXES, TOKEN_SUFFIXES, Input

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


def held_out(files: Sequence[Input]) -> set[str]:
    """The names of the files that are held out from the others. None is, if it has no others."""
    data = [file for file in files if file.suffix not in _NO_DATA]
    prose = [file.name for file in data if file.suffix in PROSE_SUFFIXES]
    plain = [file for file in data if file.suffix not in PROSE_SUFFIXES]
    # Of prose, only the folder can name a split.
    found = beside_training([*(file.name for file in plain), *(f"{dirname(n)}/" for n in prose)])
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


def beside_training(names: Sequence[str]) -> set[str]:
    """The names that are as a training file's is, but for the word for the split.

    So `wiki.test.raw` is held out beside `wiki.train.raw`, and `val.jsonl` beside `train/`, but
    not `test_pilot.txt` beside `train_robbery.txt`.
    """
    marks = [(name, found) for name in names for found in _SPLIT.finditer(name.lower())]
    training = {next(_places(found)) for _, found in marks if found["train"]}
    sharded = any(found["train"] and found["shard"] for _, found in marks)
    return {
        name
        for name, found in marks
        if not found["train"]
        and ((sharded and found["shard"]) or not training.isdisjoint(_places(found)))
    }


def _places(found: re.Match[str]) -> Iterator[tuple[str, str]]:
    """What comes before and after the word: as it is, and as `train` is beside `test_hard`."""
    before = found.string[: found.start()]
    yield before, found["kind"]
    yield before, ""
