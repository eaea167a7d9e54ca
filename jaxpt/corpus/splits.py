"""Which files are a dataset's validation and test splits, going by their names."""

import re
from collections.abc import Iterator

from jaxpt.corpus.inputs import TOKEN_SUFFIXES, Input

_SPLIT = re.compile(
    r"(?<![^-_./= ])"
    r"(?: (?P<train>train(?:ing)?) | val(?:id|idation)? | dev | test(?:ing)? | eval(?:uation)?"
    r"  | holdout | held-?out )"
    r"(?P<kind> (?:[-_][a-z]+)* )"  # As in test_sft.
    r"(?: (?P<shard>-\d{5}-of-\d{5}) | (?=[-_]?\d | [./] | $) )",
    re.VERBOSE,
)
_DATA_SUFFIXES = ("", ".tokens", ".idx", *TOKEN_SUFFIXES)  # A train.py and a test.py are no splits.


def held_out(files: list[Input]) -> list[Input]:
    """The files that are named as a training file is, but for the word for the split.

    So `wiki.test.raw` is held out beside `wiki.train.raw`, and `val.jsonl` beside `train/`, but
    not `test_pilot.txt` beside `train_robbery.txt`, nor anything where there is no training split.
    """
    data = [file for file in files if file.named_format or file.suffix in _DATA_SUFFIXES]
    marks = [(file, found) for file in data for found in _SPLIT.finditer(file.name.lower())]
    training = {next(_places(found)) for _, found in marks if found["train"]}
    sharded = any(found["train"] and found["shard"] for _, found in marks)
    held = {
        file.name: file
        for file, found in marks
        if not found["train"]
        and ((sharded and found["shard"]) or not training.isdisjoint(_places(found)))
    }
    return list(held.values())


def _places(found: re.Match[str]) -> Iterator[tuple[str, str]]:
    """What comes before and after the word: as it is, and as `train` is beside `test_hard`."""
    before = found.string[: found.start()]
    yield before, found["kind"]
    yield before, ""
