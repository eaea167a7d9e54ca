"""The commands that make tokenizers and tokens."""

from contextlib import nullcontext
from typing import Annotated

import typer
from typer import Option

from jaxpt.cli.options import (
    AsJson,
    Format,
    MaxBad,
    Paths,
    SpecialTokens,
    Split,
    TextKey,
    print_json,
    read_options,
)
from jaxpt.errors import UserError
from jaxpt.system.console import log, printable

app = typer.Typer()


@app.command()
def tokenizer(
    paths: Paths,
    vocab_size: Annotated[int, Option(min=1, max=2**31 - 1, help="How many tokens it has.")],
    out: Annotated[str, Option(help="A new or empty folder for the tokenizer.")],
    format: Format = "auto",
    text_key: TextKey = "text",
    split: Split = "file",
    max_bad: MaxBad = 0,
) -> None:
    """Train a tokenizer. It is a lossless sentencepiece BPE, from an even sample of the text."""
    from jaxpt.corpus.documents import sample
    from jaxpt.corpus.index import index_corpus
    from jaxpt.corpus.listing import list_files
    from jaxpt.system.files import locate
    from jaxpt.tokenizer import train_tokenizer

    folder = locate(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out}: exists already. Choose a new or empty folder.")
    corpus = index_corpus(list_files(paths), read_options(format, text_key, split, max_bad))
    texts = sample([corpus], vocab_size)
    log.info("Training on %s characters.", f"{sum(map(len, texts)):,}")
    trained = train_tokenizer(texts, vocab_size)
    try:
        trained.save(folder)
    except OSError as error:
        raise UserError(f"{out}: cannot be written: {error.strerror or error}.") from None
    print(printable(f"{out}: {trained.vocab_size:,} tokens"))


@app.command()
def prepare(
    paths: Paths,
    tokenizer: Annotated[str, Option(help="A tokenizer's file, folder or Hub name.")],
    out: Annotated[str, Option(help="The folder for the tokens.")],
    format: Format = "auto",
    text_key: TextKey = "text",
    split: Split = "file",
    max_bad: MaxBad = 0,
    end_token: Annotated[str | None, Option(help="The token that ends each document.")] = None,
    add_token: Annotated[list[str] | None, Option(help="A new special token. Repeat it.")] = None,
    special_tokens: SpecialTokens = "text",
    workers: Annotated[int | None, Option(min=1, help="Cores to use. Default: all.")] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address.")] = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize text into shards. Run it again to continue after any interruption."""
    from jaxpt.corpus.index import index_corpus
    from jaxpt.corpus.listing import list_files
    from jaxpt.corpus.prepare import prepare
    from jaxpt.corpus.shards import counts_in, open_prepared
    from jaxpt.corpus.sources import check_unknown
    from jaxpt.corpus.workers import dask_cluster, limit_encoder
    from jaxpt.system.files import locate
    from jaxpt.tokenizer import load_tokenizer
    from jaxpt.tokenizer.tokenizer import with_tokens

    if workers and scheduler:
        raise UserError("A Dask cluster has its own workers. Remove --workers or --scheduler.")
    if workers:
        limit_encoder(workers)
    options = read_options(format, text_key, split, max_bad, special_tokens)
    listing = list_files(paths)
    loaded = with_tokens(load_tokenizer(tokenizer, end_token), add_token or ())
    folder = locate(out)
    with dask_cluster(scheduler) if scheduler else nullcontext() as cluster:
        manifest = prepare(
            index_corpus(listing, options, cluster), loaded, folder, workers, cluster
        )
    check_unknown(listing.name, open_prepared(folder, loaded), loaded)
    counts = counts_in(manifest)
    summary = ", ".join(f"{count:,} {key}" for key, count in counts.items())
    print_json(counts) if as_json else print(printable(f"{out}: {summary}"))
