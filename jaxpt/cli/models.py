"""The commands that use a trained model."""

from typing import Annotated, Literal

import typer

from jaxpt import api
from jaxpt.cli.options import ModelName, Plugins, SpecialTokens, Step, import_plugins
from jaxpt.system.console import printable

app = typer.Typer()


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
    from jaxpt.infer.stored import open_model
    from jaxpt.system.files import locate

    import_plugins(plugins)
    export(open_model(name, step, average), format, locate(out), dtype)
    print(printable(out))
