"""The commands that clean text, and make tokenizers and tokens."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxpt.cli.options import (
    AsJson,
    CompletionKey,
    Format,
    MaxBad,
    Paths,
    PromptKey,
    SpecialTokens,
    Split,
    Subset,
    TextKey,
    Where,
    print_json,
    read_options,
)
from jaxpt.errors import UserError
from jaxpt.system.console import log, printable

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from jaxpt.clean.rules import Item

app = typer.Typer()

Workers = Annotated[int | None, Option(min=1, help="Cores to use. Default: all.")]
Scheduler = Annotated[str | None, Option(help="A Dask scheduler's address.")]
Rule = StrEnum("Rule", ["duplicate", "near_duplicate", "quality", "boilerplate"])


@app.command()
def clean(
    paths: Paths,
    out: Annotated[
        str | None, Option(help="A new folder for the cleaned text. Default: only report.")
    ] = None,
    language: Annotated[
        list[str] | None, Option(help="Keep only this language, such as en. Repeat it.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(help="Remove what overlaps this text, task file or task name. Repeat it."),
    ] = None,
    where: Where = None,
    keep: Annotated[
        list[Rule] | None, Option(case_sensitive=False, help="Turn a rule off. Repeat it.")
    ] = None,
    subset: Subset = None,
    format: Format = "auto",
    text_key: TextKey = "text",
    prompt_key: PromptKey = None,
    completion_key: CompletionKey = None,
    split: Split = "file",
    max_bad: MaxBad = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Remove copies, boilerplate and junk, and say why. The input is never changed."""
    from jaxpt.clean import job, report, rules
    from jaxpt.corpus.hub import list_named
    from jaxpt.corpus.index import index_corpus
    from jaxpt.system.files import locate

    keys = {"where": where, "prompt_key": prompt_key, "completion_key": completion_key}
    options = read_options(format, text_key, split, max_bad, "text", **keys)
    listing, folder = list_named(paths, subset), None if out is None else locate(out)
    if folder:
        job.check_out(folder, listing)
    with _cluster(workers, scheduler) as cluster:
        settings = job.Settings(
            languages=rules.known_languages(language or ()),
            keep=tuple(sorted({rule.value for rule in keep or ()})),
            phrases=[rules.phrases_of(each, _items(each)) for each in against or ()],
        )
        corpus = index_corpus(listing, options, cluster)
        folder, figures = job.clean(corpus, settings, folder, workers, cluster)
    page = folder / job.REPORT
    print_json(figures | {"report": str(page)}) if as_json else print(report.as_lines(figures))
    then = f"{out} is a source to train on" if out else "To write the cleaned text, give --out"
    log.info("Examples of what goes are in %s. %s.", page, then)


def _items(name: str) -> "Iterator[Item]":
    """Of a text or a benchmark's file, or of a task that lm-eval has."""
    from jaxpt.clean.rules import Item, items_in
    from jaxpt.system.console import for_sharing
    from jaxpt.system.files import locate

    is_name = re.fullmatch(r"[\w-]+", name) and not locate(name).exists()
    if not (is_name or name.lower().endswith((".yaml", ".yml"))):
        yield from items_in(name)
        return
    from jaxpt.evaluate.tasks import open_tasks

    try:
        [task] = open_tasks([name], limit=None)
    except UserError as error:
        raise UserError(f"{error} --against also takes a task's items in a JSONL file.") from None
    for context, requests in groupby(task.requests, lambda request: request.context):
        yield Item.of_question(for_sharing(name), context, [each.answer for each in requests])


def _cluster(
    workers: int | None, scheduler: str | None
) -> AbstractContextManager["Executor | None"]:
    from jaxpt.corpus.workers import dask_cluster

    if workers and scheduler:
        raise UserError("A Dask cluster has its own workers. Remove --workers or --scheduler.")
    return dask_cluster(scheduler) if scheduler else nullcontext()


@app.command()
def tokenizer(
    paths: Paths,
    vocab_size: Annotated[int, Option(min=1, max=2**31 - 1, help="How many tokens it has.")],
    out: Annotated[str, Option(help="A new or empty folder for the tokenizer.")],
    subset: Subset = None,
    format: Format = "auto",
    text_key: TextKey = "text",
    where: Where = None,
    prompt_key: PromptKey = None,
    completion_key: CompletionKey = None,
    split: Split = "file",
    max_bad: MaxBad = 0,
) -> None:
    """Train a tokenizer. It is a lossless sentencepiece BPE, from an even sample of the text."""
    from jaxpt.corpus.documents import sample
    from jaxpt.corpus.hub import list_named
    from jaxpt.corpus.index import index_corpus
    from jaxpt.system.files import locate
    from jaxpt.tokenizer import train_tokenizer

    folder = locate(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out}: exists already. Choose a new or empty folder.")
    keys = {"where": where, "prompt_key": prompt_key, "completion_key": completion_key}
    options = read_options(format, text_key, split, max_bad, "text", **keys)
    texts = sample([index_corpus(list_named(paths, subset, in_place=True), options)], vocab_size)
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
    subset: Subset = None,
    format: Format = "auto",
    text_key: TextKey = "text",
    where: Where = None,
    prompt_key: PromptKey = None,
    completion_key: CompletionKey = None,
    split: Split = "file",
    max_bad: MaxBad = 0,
    end_token: Annotated[str | None, Option(help="The token that ends each document.")] = None,
    add_token: Annotated[list[str] | None, Option(help="A new special token. Repeat it.")] = None,
    special_tokens: SpecialTokens = "text",
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize text into shards. Run it again to continue after any interruption."""
    from jaxpt.corpus.hub import list_named
    from jaxpt.corpus.index import index_corpus
    from jaxpt.corpus.prepare import prepare, report_left_out
    from jaxpt.corpus.shards import counts_in, open_prepared
    from jaxpt.corpus.sources import check_unknown
    from jaxpt.corpus.workers import limit_encoder
    from jaxpt.system.files import locate
    from jaxpt.tokenizer import load_tokenizer
    from jaxpt.tokenizer.chat import with_chat
    from jaxpt.tokenizer.tokenizer import with_tokens

    if workers:
        limit_encoder(workers)
    keys = {"where": where, "prompt_key": prompt_key, "completion_key": completion_key}
    options = read_options(format, text_key, split, max_bad, special_tokens, **keys)
    loaded = with_tokens(load_tokenizer(tokenizer, end_token), add_token or ())
    listing = list_named(paths, subset, in_place=True)
    folder = locate(out)
    with _cluster(workers, scheduler) as cluster:
        corpus = index_corpus(listing, options, cluster)
        loaded = with_chat(loaded) if corpus.is_chat else loaded
        manifest = prepare(corpus, loaded, folder, workers, cluster)
    check_unknown(listing.name, open_prepared(folder, loaded), loaded)
    counts = counts_in(manifest)
    report_left_out(listing.name, Counter(counts))
    summary = ", ".join(f"{count:,} {key}" for key, count in counts.items())
    print_json(counts) if as_json else print(printable(f"{out}: {summary}"))
