"""The commands that use a trained model: sample, export and eval."""

import math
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


@app.command()
def sample(
    name: ModelName,
    prompt: Annotated[str, typer.Option(help="The start, or a text with [MASK] in it.")] = "",
    tokens: Annotated[int, typer.Option(min=0, help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(help="Draw from this much of the probability.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the draws.")] = 0,
    special_tokens: SpecialTokens = "text",
    step: Step = None,
    plugins: Plugins = None,
) -> None:
    """Continue a prompt, or fill in its masks."""
    import_plugins(plugins)
    model = api.load(name, step=step)
    text = model.generate(
        prompt,
        tokens=tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        special_tokens=special_tokens,
    )
    print(printable(text))


@app.command()
def export(
    name: ModelName,
    format: Annotated[
        Literal["hf", "gguf"],
        typer.Option(
            case_sensitive=False, help="A folder for transformers, or a file for llama.cpp."
        ),
    ],
    out: Annotated[str, typer.Option(help="Where to write. Only an earlier export is replaced.")],
    dtype: Annotated[
        Literal["f32", "f16", "bf16", "q8_0"],
        typer.Option(case_sensitive=False, help="Precision of the weights. q8_0 is for GGUF."),
    ] = "f32",
    step: Step = None,
    average: Annotated[
        int, typer.Option(min=1, help="The mean of so many checkpoints, the newest up to --step.")
    ] = 1,
    plugins: Plugins = None,
) -> None:
    """Write a model and its tokenizer for transformers or llama.cpp."""
    from jaxpt.convert.export import export
    from jaxpt.convert.stored import open_model
    from jaxpt.system.files import locate

    import_plugins(plugins)
    export(open_model(name, step, average), format, locate(out), dtype)
    print(printable(out))


@app.command("eval")
def evaluate(
    name: ModelName,
    paths: Texts = None,
    specs: Tasks = None,
    limit: Limit = None,
    seq_len: Window = None,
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
    _refuse_idle_options(paths, specs, limit, options)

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
        texts = read_texts(paths, options)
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


def _refuse_idle_options(paths: Texts, specs: Tasks, limit: Limit, options: "ReadOptions") -> None:
    if not (paths or specs):
        raise UserError("There is nothing to score. Name a file of text, or add --task.")
    if limit and not specs:
        raise UserError("--limit counts a benchmark's items. Add --task, or leave it out.")
    if not paths and (given := list(options.model_dump(exclude_defaults=True))):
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
