"""The command that measures a trained model."""

import math
from typing import Annotated

import typer

from jaxpt import api
from jaxpt.cli.options import (
    AsJson,
    Format,
    MaxBad,
    ModelName,
    Paths,
    Split,
    Step,
    TextKey,
    print_json,
    read_options,
)

app = typer.Typer()


@app.command("eval")
def evaluate(
    name: ModelName,
    paths: Paths,
    seq_len: Annotated[
        int | None, typer.Option(help="The window. Default: the model's context, up to 2048.")
    ] = None,
    text_key: TextKey = "text",
    split: Split = "file",
    format: Format = "auto",
    max_bad: MaxBad = 0,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Give the loss, perplexity and bits per byte over every token of a text."""
    from jaxpt.corpus.documents import read_texts
    from jaxpt.evaluate.scoring import in_bits_per_byte, score_texts

    texts = read_texts(paths, read_options(format, text_key, split, max_bad))
    model = api.load(name, step=step)
    score, causal = score_texts(model, texts, seq_len), model.network.config.causal
    result = {
        "tokens": score.tokens,
        "loss": score.loss,
        "perplexity": math.exp(min(score.loss, 700)),
        "bits_per_byte": score.bits_per_byte,
    }
    if as_json:
        print_json(result if causal else result | {"masked": True})
    else:
        print(
            f"{score.tokens:,} tokens: loss {score.loss:.4f}, perplexity "
            f"{result['perplexity']:,.2f}, "
            + in_bits_per_byte(score.bits_per_byte, causal=causal, digits=4)
        )
