"""The commands that use a trained model: sample, chat, export and eval."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jaxpt import api
from jaxpt.cli.options import (
    AsJson,
    Format,
    MaxBad,
    ModelName,
    Plugins,
    SpecialTokens,
    Split,
    Step,
    Subset,
    TextKey,
    import_plugins,
    print_json,
    read_options,
)
from jaxpt.errors import UserError
from jaxpt.system.console import log, printable

if TYPE_CHECKING:
    from jaxpt.config.data import ReadOptions
    from jaxpt.evaluate.scoring import Score

app = typer.Typer()

Texts = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PATH]...", help="Files, folders, globs or URLs of text."),
]
Tasks = Annotated[
    list[str] | None,
    typer.Option(
        "--task",
        metavar="NAME_OR_FILE",
        help="A benchmark: a JSONL of {query, choices, gold}, or lm-eval's name or YAML for one. "
        "Repeat it for more.",
    ),
]
Limit = Annotated[int | None, typer.Option(min=1, help="Score each task's first so many items.")]
Window = Annotated[
    int | None,
    typer.Option(help="The window. Default: the model's context, and for text at most 2048."),
]
Temperature = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")]
TopP = Annotated[float, typer.Option(help="Draw from this much of the probability.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the draws.")]


@app.command()
def sample(
    name: ModelName,
    prompt: Annotated[str, typer.Option(help="The start, or a text with [MASK] in it.")] = "",
    tokens: Annotated[int, typer.Option(min=0, help="The most tokens to add.")] = 100,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.95,
    seed: Seed = 0,
    special_tokens: SpecialTokens = "text",
    step: Step = None,
    plugins: Plugins = None,
) -> None:
    """Continue a prompt, or fill in its masks."""
    from jaxpt.infer import Sampling

    sampling = Sampling(tokens, temperature, top_p, seed, special_tokens)
    import_plugins(plugins)
    _print_as_written(api.load(name, step=step).stream(prompt, sampling))


@app.command()
def chat(
    name: ModelName,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 1024,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.95,
    seed: Seed = 0,
    special_tokens: SpecialTokens = "text",
    step: Step = None,
    plugins: Plugins = None,
) -> None:
    """Talk to a model, a line for each turn. Ctrl-C breaks off an answer, and Ctrl-D ends."""
    from jaxpt.convert.stored import find_model
    from jaxpt.infer import Chat, Sampling
    from jaxpt.tokenizer import load_tokenizer
    from jaxpt.tokenizer.chat import ChatTemplate

    sampling = Sampling(tokens, temperature, top_p, seed, special_tokens)
    import_plugins(plugins)
    ChatTemplate(load_tokenizer(find_model(name, step).tokenizer_path))  # Before any download.
    opening = [] if system is None else [{"role": "system", "content": system}]
    conversation = Chat(api.load(name, step=step), sampling, opening)
    is_typed = sys.stdin.isatty()
    for line in _typed_lines() if is_typed else _piped_lines():
        if not line.strip():
            continue
        try:
            _print_as_written(conversation.say(line))
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print()
        if conversation.written == tokens:
            log.warning("the answer was cut off at %d tokens. For more, raise --tokens.", tokens)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    print()


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, start=1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise UserError(f"stdin:{number}: is not UTF-8. Convert it, as with iconv.") from None


def _print_as_written(parts: Iterator[str]) -> None:
    for part in parts:
        print(printable(part), end="", flush=True)
    print(flush=True)


@app.command()
def export(
    name: ModelName,
    out: Annotated[str, typer.Option(help="Where to write. Only an earlier export is replaced.")],
    format: Annotated[
        Literal["hf", "gguf"] | None,
        typer.Option(
            case_sensitive=False,
            help="A folder for transformers, or a file for llama.cpp. Default: gguf if --out ends "
            "in .gguf, or else hf.",
        ),
    ] = None,
    dtype: Annotated[
        Literal["f32", "f16", "bf16", "q8_0"],
        typer.Option(case_sensitive=False, help="Precision of the weights. q8_0 is for GGUF."),
    ] = "f32",
    step: Step = None,
    average: Annotated[
        int, typer.Option(min=1, help="The mean of so many checkpoints, the newest up to --step.")
    ] = 1,
    push: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Also upload it to this repository on the Hub."),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="With --push: anyone may see it. Default: private.")
    ] = False,
    plugins: Plugins = None,
) -> None:
    """Write a model and its tokenizer for transformers or llama.cpp."""
    from jaxpt.convert.export import export
    from jaxpt.convert.stored import open_model
    from jaxpt.system.files import locate

    import_plugins(plugins)
    format = format or ("gguf" if out.lower().endswith(".gguf") else "hf")
    export(open_model(name, step, average), format, locate(out), dtype, push=push, public=public)
    print(printable(out))


@app.command("eval")
def evaluate(
    name: ModelName,
    paths: Texts = None,
    specs: Tasks = None,
    limit: Limit = None,
    seq_len: Window = None,
    subset: Subset = None,
    text_key: TextKey = "text",
    split: Split = "file",
    format: Format = "auto",
    max_bad: MaxBad = 0,
    special_tokens: SpecialTokens = "text",
    step: Step = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on text and benchmarks. Each file gets its loss and bits per byte."""
    options = read_options(format, text_key, split, max_bad, special_tokens)
    _refuse_idle_options(paths, specs, limit, subset, options)

    from jaxpt.corpus.documents import read_texts
    from jaxpt.evaluate.scoring import Score, score_files
    from jaxpt.evaluate.tasks import NEEDS_CAUSAL, Benchmarks, open_tasks

    import_plugins(plugins)
    tasks = open_tasks(specs or [], limit)
    model = api.load(name, step=step)
    causal = model.network.config.causal
    if tasks and not causal:
        raise UserError(f"--task: {NEEDS_CAUSAL}")
    if seq_len is not None:
        longest = model.network.longest_text
        if not 4 <= seq_len <= longest:
            raise UserError(f"--seq-len {seq_len}: this model takes from 4 to {longest} tokens.")
        model.warn_if_past_context(seq_len)
    if model.step is not None:
        log.info("Scoring step %d of %s.", model.step, name)
    result: dict[str, Any] = {"step": model.step}
    if paths:
        texts = read_texts(paths, options, subset, model.tokenizer.decode([model.tokenizer.end]))
        files = score_files(model, texts, seq_len, parses=special_tokens == "parse")
        result |= _figures(sum(files.values(), Score())) | ({} if causal else {"masked": True})
        result["files"] = {file: _figures(score) for file, score in files.items()}
    if tasks:
        window = seq_len or model.network.max_positions
        result["tasks"] = Benchmarks(tasks, model.tokenizer, window)(model)
    if as_json:
        print_json(result)
    else:
        print(printable("\n".join(_lines(result))))


def _refuse_idle_options(
    paths: Texts, specs: Tasks, limit: Limit, subset: Subset, options: "ReadOptions"
) -> None:
    if not (paths or specs):
        raise UserError("There is nothing to score. Name a file of text, or add --task.")
    if limit and not specs:
        raise UserError("--limit counts a benchmark's items. Add --task, or leave it out.")
    given = ["subset"] if subset else list(options.model_dump(exclude_defaults=True))
    if given and not paths:
        flag = given[0].replace("_", "-")
        raise UserError(f"--{flag} says how text is read. Name a file of text, or leave it out.")


def _figures(score: "Score") -> dict[str, Any]:
    return {
        "tokens": score.tokens,
        "loss": score.loss,
        "perplexity": math.exp(min(score.loss, 700)),
        "bits_per_byte": score.bits_per_byte,
    }


def _lines(result: dict[str, Any]) -> list[str]:
    from jaxpt.evaluate.scoring import in_bits_per_byte
    from jaxpt.evaluate.tasks import in_words

    def of_text(own: dict[str, Any]) -> str:
        bits = in_bits_per_byte(own["bits_per_byte"], causal="masked" not in result, digits=4)
        loss = f"loss {own['loss']:.4f}, perplexity {own['perplexity']:,.2f}"
        return f"{own['tokens']:,} tokens: {loss}, {bits}"

    files = result.get("files", {})
    return [
        *([of_text(result)] if files else []),
        *(f"  {file}: {of_text(own)}" for file, own in files.items() if len(files) > 1),
        *(f"{task}: {in_words(own)}" for task, own in result.get("tasks", {}).items()),
    ]
