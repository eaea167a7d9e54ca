"""Tokenizing documents that a program makes, such as a streamed dataset's."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson
from upath import UPath

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.listing import list_files
from jaxpt.corpus.prepare import prepare
from jaxpt.corpus.survey import survey
from jaxpt.errors import UserError
from jaxpt.system.files import is_local
from jaxpt.tokenizer import Tokenizer

_NAME = "<texts>"


def prepare_texts(
    texts: Iterable[str], tokenizer: Tokenizer, out: UPath, options: ReadOptions
) -> dict[str, Any]:
    """They pass through a temporary file, beside `out` if that is local. Returns the manifest."""
    if isinstance(texts, str | bytes):
        raise UserError("prepare takes documents, and this is one string. Put it in a list.")
    if beside := Path(out.absolute().parent.path) if is_local(out) else None:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxpt-", dir=beside) as folder:
        with (path := Path(folder, "texts.jsonl")).open("wb") as file:
            for number, text in enumerate(texts, start=1):
                file.write(_line(number, text))
        listing = list_files([str(path)])
        named = [each._replace(name=_NAME) for each in listing.files]
        corpus = survey(listing._replace(name=_NAME, files=named), options)
        return prepare(corpus, tokenizer, out)


def _line(number: int, text: object) -> bytes:
    if not isinstance(text, str):
        raise UserError(f"{_NAME}:{number}: is a {type(text).__name__}. Give each as a str.")
    try:
        return orjson.dumps({"text": text}, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        raise UserError(f"{_NAME}:{number}: has a lone surrogate, which is no text.") from None
