"""The commands that write a config, or help to."""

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
    Where,
    print_json,
    read_options,
)
from jaxpt.errors import UserError
from jaxpt.system.console import log, printable

if TYPE_CHECKING:
    from jaxpt.config.data import ReadOptions, SourceConfig

app = typer.Typer()

_MOST_SOURCES = 20
_MOST_HOURS = 100_000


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
    law: Annotated[
        str | None,
        Option(metavar="LADDER", help="Size by your own runs: their folder, or `fit --json`."),
    ] = None,
    subset: Annotated[str | None, Option(help="Of a data set on the Hub.")] = None,
    format: Format = "auto",
    text_key: TextKey = "text",
    where: Where = None,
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
    if hours is not None and not 0 < hours <= _MOST_HOURS:
        raise UserError(f"--hours {hours:g}: give a number above 0 and up to {_MOST_HOURS:,}.")
    length = None if tokens is None else _count("--tokens", tokens)
    options = read_options(format, text_key, split, max_bad, where=where)
    sources = _sources(paths, corpus_tokens or [], options, subset)
    if (path := locate(out)).exists():
        raise UserError(f"{out} exists already. Remove it, or give another --out.")
    from jaxpt.devices.machine import Machine
    from jaxpt.sizing import planner
    from jaxpt.sizing.design import Evidence, Text
    from jaxpt.sizing.planner import assumed_speed

    evidence = Evidence() if law is None else Evidence.of_ladder(law)
    tokenizer = tokenizer or (evidence.tokenizer.path if evidence.tokenizer else None)
    machine = Machine.named(target, compile=False) if target else Machine.at_hand()
    speed, text = assumed_speed(machine, mfu) if target or mfu else None, Text(sources, tokenizer)
    design, budget = planner.settle(text, machine, speed, hours and hours * 3600, length, evidence)
    keys, found = design.keys(text, f"runs/{path.stem}"), planner.reasons(design, budget, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, planner.as_config(keys, found).encode())
    if as_json:
        print_json({"out": out, "config": keys} | planner.figures(design, budget, text, found))
    else:
        print(printable(planner.as_lines(found)))
    then = f"check {shlex.quote(out)} --target {target}" if target else f"train {shlex.quote(out)}"
    log.info("Wrote %s. Next: jaxpt %s", out, then)


def _count(flag: str, text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from jaxpt.config.section import Tokens

    try:
        return TypeAdapter(Tokens).validate_python(text)
    except ValidationError:
        raise UserError(f"{flag} {text}: give a number of tokens, such as 300M or 10B.") from None


def _sources(
    paths: list[str], sizes: list[str], options: "ReadOptions", subset: str | None
) -> "dict[str, SourceConfig]":
    """One for each path, named after it."""
    from jaxpt.config.data import SourceConfig
    from jaxpt.corpus.hub import is_data_set

    if len(paths) > _MOST_SOURCES or len(set(paths)) < len(paths) or not all(paths):
        raise UserError(
            f"Each PATH becomes a source: give up to {_MOST_SOURCES} different ones. For many "
            "files, give their folder, or a glob in quotes."
        )
    if sizes and len(sizes) != len(paths):
        raise UserError(f"--corpus-tokens: give it once for each of the {len(paths)} PATHs.")
    if subset and not any(map(is_data_set, paths)):
        raise UserError("--subset is for a path such as hf://datasets/OWNER/NAME. Remove it.")
    sources: dict[str, SourceConfig] = {}
    for number, path in enumerate(paths):
        name = re.sub(r"\W+", "_", PurePath(path).name.split(".")[0]).strip("_") or "text"
        if name in (*sources, *SourceConfig.model_fields):
            name += f"_{number + 1}"
        size = _count("--corpus-tokens", sizes[number]) if sizes else None
        part = (is_data_set(path) and subset) or None
        sources[name] = SourceConfig(path=path, subset=part, tokens=size, **dict(options))
    return sources


@app.command()
def convert(
    file: Annotated[str, typer.Argument(metavar="NANOTRON.yaml", help="A nanotron config.")],
    out: Annotated[str, Option(metavar="CONFIG", help="The jaxpt config to write.")],
) -> None:
    """Convert a nanotron config. The result trains the same thing here."""
    from jaxpt.config.yaml_file import to_yaml
    from jaxpt.convert.nanotron import convert_nanotron
    from jaxpt.system.files import locate, write_whole

    conversion = convert_nanotron(locate(file))
    path, content = locate(out), to_yaml(conversion.config).encode()
    if path.exists() and not (path.is_file() and path.read_bytes() == content):
        raise UserError(f"{out} exists already. Remove it, or give another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    for why, keys in conversion.left_out.items():
        print(printable("\n  ".join([f"Left out, because {why}:", *keys])))
    log.info("Wrote %s. Next: jaxpt check %s", out, shlex.quote(out))


@app.command()
def recipes() -> None:
    """List the bundled configs."""
    from jaxpt.config import layers

    width = max(map(len, layers.recipes())) + 2
    for name, path in sorted(layers.recipes().items()):
        comment = path.read_text(encoding="utf-8").splitlines()[0]  # It says what the recipe is.
        print(f"{name:<{width}}{comment.removeprefix('# ')}")


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from jaxpt.config.run import Config

    schema = Config.model_json_schema()
    extends = {"type": "string", "description": "A recipe's name or a path, to start from."}
    schema["properties"] = {"extends": extends, **schema["properties"]}
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)  # `extends` or `init_from` may supply any key.
    print_json(schema)
