"""The command that writes a config for some text and some hours."""

import re
import shlex
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxpt.cli.options import (
    AsJson,
    Format,
    MaxBad,
    Mfu,
    Paths,
    Split,
    Target,
    TextKey,
    print_json,
    read_options,
)
from jaxpt.errors import UserError
from jaxpt.system.console import log, printable

if TYPE_CHECKING:
    from jaxpt.config.data import ReadOptions, SourceConfig

app = typer.Typer()

MOST_SOURCES = 20
MOST_HOURS = 100_000


@app.command()
def plan(
    paths: Paths,
    hours: Annotated[float | None, Option(help="The time that the run may take.")] = None,
    tokens: Annotated[
        str | None, Option(help="In place of --hours: the tokens to train on, such as 10B.")
    ] = None,
    out: Annotated[str, Option(metavar="CONFIG", help="The config to write.")] = "run.yaml",
    target: Target = None,
    mfu: Mfu = None,
    corpus_tokens: Annotated[
        list[str] | None,
        Option(help="A PATH's size, such as 20B, so that it is not opened. Repeat it for each."),
    ] = None,
    tokenizer: Annotated[str | None, Option(help="One to use. Default: train one.")] = None,
    format: Format = "auto",
    text_key: TextKey = "text",
    split: Split = "file",
    max_bad: MaxBad = 0,
    as_json: AsJson = False,
) -> None:
    """Write the best config for your text and hours. It gives its reasons."""
    from jaxpt.system.files import locate, write_whole

    if (hours is None) == (tokens is None):
        raise UserError(
            "Give either --hours, or --tokens for the length of the run. "
            "To declare the size of the corpus, use --corpus-tokens."
        )
    if hours is not None and not 0 < hours <= MOST_HOURS:
        raise UserError(f"--hours {hours:g}: give a number above 0 and up to {MOST_HOURS:,}.")
    length = None if tokens is None else _count("--tokens", tokens)
    sources = _sources(paths, corpus_tokens or [], read_options(format, text_key, split, max_bad))
    if (path := locate(out)).exists():
        raise UserError(f"{out} exists already. Remove it, or give another --out.")
    from jaxpt.devices.machine import Machine
    from jaxpt.sizing import planner, reasons
    from jaxpt.sizing.speed import assumed_speed
    from jaxpt.sizing.text import Text

    machine = Machine.named(target, compile=False) if target else Machine.at_hand()
    speed, text = assumed_speed(machine, mfu) if target or mfu else None, Text(sources, tokenizer)
    design, budget = planner.settle(text, machine, speed, hours and hours * 3600, length)
    keys, found = design.keys(text, f"runs/{path.stem}"), reasons.reasons(design, budget, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, reasons.as_config(keys, found).encode())
    if as_json:
        print_json({"out": out, "config": keys} | reasons.figures(design, budget, text, found))
    else:
        print(printable(reasons.as_lines(found)))
    then = f"check {shlex.quote(out)} --target {target}" if target else f"train {shlex.quote(out)}"
    log.info("Wrote %s. Next: jaxpt %s", out, then)


def _count(flag: str, text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from jaxpt.config.amounts import Tokens

    try:
        return TypeAdapter(Tokens).validate_python(text)
    except ValidationError:
        raise UserError(f"{flag} {text}: give a number of tokens, such as 300M or 10B.") from None


def _sources(
    paths: list[str], sizes: list[str], options: "ReadOptions"
) -> "dict[str, SourceConfig]":
    """One for each path, named after it."""
    from jaxpt.config.data import SourceConfig

    if len(paths) > MOST_SOURCES or len(set(paths)) < len(paths) or not all(paths):
        raise UserError(
            f"Each PATH becomes a source: give up to {MOST_SOURCES} different ones. For many "
            "files, give their folder, or a glob in quotes."
        )
    if sizes and len(sizes) != len(paths):
        raise UserError(f"--corpus-tokens: give it once for each of the {len(paths)} PATHs.")
    sources: dict[str, SourceConfig] = {}
    for number, path in enumerate(paths):
        name = re.sub(r"\W+", "_", PurePath(path).name.split(".")[0]).strip("_") or "text"
        if name in (*sources, *SourceConfig.model_fields):
            name += f"_{number + 1}"
        size = _count("--corpus-tokens", sizes[number]) if sizes else None
        sources[name] = SourceConfig(path=path, tokens=size, **dict(options))
    return sources
