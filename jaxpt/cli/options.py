"""Arguments that several commands take, and their JSON output."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
from typer import Argument, Option

from jaxpt.errors import UserError
from jaxpt.system.console import without_secrets

if TYPE_CHECKING:
    from jaxpt.config.data import ReadOptions

ConfigName = Annotated[
    str, Argument(metavar="CONFIG", help="A YAML file, a recipe's name or a run folder.")
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Changes to the config, as in train.steps=100."),
]
ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a Hub name.")
]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", help="A Python file or module that registers a part of the model."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Target = Annotated[str | None, Option(help="Other devices, such as v6e-16, 2xv5e-256 or h100-8.")]


def _a_step(given: str) -> int | str:
    if not (given.isdecimal() or given.lower() == "best"):
        raise UserError(f"--step {given}: give a step's number, or best.")
    return int(given) if given.isdecimal() else "best"


Step = Annotated[
    Any,
    Option(
        parser=_a_step,
        metavar="N|best",
        help="A run's checkpoint, or the one with the best held-out loss. Default: the newest.",
    ),
]


def _is_a_share(mfu: float | None) -> float | None:
    if mfu is not None and not 0 < mfu <= 1:
        raise UserError(f"--mfu {mfu:g}: give a share above 0 and up to 1, such as 0.45.")
    return mfu


Mfu = Annotated[
    float | None,
    Option(callback=_is_a_share, help="The MFU to work the time out at, as `bench` measured it."),
]

Paths = Annotated[
    list[str], Argument(metavar="PATH...", help="Files, folders, globs or URLs of text.")
]
# These choices are the config's, spelt again so that --help need not import its schema.
Format = Annotated[
    Literal[
        "auto",
        "text",
        "jsonl",
        "json",
        "parquet",
        "arrow",
        "csv",
        "tsv",
        "html",
        "pdf",
        "epub",
        "chat",
    ],
    Option(case_sensitive=False, help="What the files hold, where their names do not say."),
]
TextKey = Annotated[str, Option(help="The JSON key or the column with the text.")]
PromptKey = Annotated[
    str | None, Option(help="The key or the column with a user's prompt, for conversations.")
]
CompletionKey = Annotated[str | None, Option(help="The one with the answer to that prompt.")]
Where = Annotated[
    str | None, Option(help="Only the records that pass a comparison, such as 'score >= 3'.")
]
Subset = Annotated[str | None, Option(help="Of a data set on the Hub.")]
Split = Annotated[
    Literal["file", "blank_line", "line"],
    Option(case_sensitive=False, help="What one document is in a plain text file."),
]
SpecialTokens = Annotated[
    Literal["text", "parse"],
    Option(case_sensitive=False, help="Whether text that spells a special token is that token."),
]
MaxBad = Annotated[int, Option(min=0, max=2**31 - 1, help="How many bad records are allowed.")]


def read_options(
    format: Format,
    text_key: TextKey,
    split: Split,
    max_bad: MaxBad,
    special_tokens: SpecialTokens = "text",
    *,
    where: Where = None,
    prompt_key: PromptKey = None,
    completion_key: CompletionKey = None,
) -> "ReadOptions":
    from pydantic import ValidationError

    from jaxpt.config.data import ReadOptions

    if not text_key:
        raise UserError("--text-key is empty. Name the key or column that holds the text.")
    try:
        return ReadOptions(
            format=format,
            text_key=text_key,
            prompt_key=prompt_key,
            completion_key=completion_key,
            where=where,
            split=split,
            max_bad=max_bad,
            special_tokens=special_tokens,
        )
    except ValidationError as error:
        [first, *_] = error.errors()
        flag = "".join(f"--{key}: ".replace("_", "-") for key in first["loc"])
        raise UserError(flag + first["msg"].removeprefix("Value error, ")) from None


def import_plugins(names: list[str] | None) -> None:
    from jaxpt.config.plugins import import_all

    import_all(names or ())


def print_json(value: Any, *, redact: bool = True) -> None:
    value = without_secrets(value) if redact else value
    print(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode())
