"""The command that measures speed."""

from typing import Annotated

import typer
from typer import Option

from jaxpt import api
from jaxpt.cli.options import AsJson, ConfigName, Overrides, print_json
from jaxpt.system.console import printable

app = typer.Typer()


@app.command()
def bench(
    name: ConfigName,
    overrides: Overrides = None,
    tune: Annotated[
        bool, Option("--tune", help="Time other layouts too, and print the best as overrides.")
    ] = False,
    seconds: Annotated[int, Option(min=0, help="How long to time a layout for.")] = 10,
    document_length: Annotated[int, Option(min=1, max=10**9, help="The mean, in tokens.")] = 900,
    vocab_size: Annotated[
        int | None, Option(min=8, max=2**24, help="In place of the tokenizer's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time the training loop on this machine. It also tests the kernels, and needs no data."""
    config = api.load_config(name, overrides or ())
    from jaxpt.devices import cluster, hosts
    from jaxpt.devices.machine import Machine
    from jaxpt.job.bench import open_bench
    from jaxpt.job.describe import describe_bench

    cluster.join()
    with open_bench(config, Machine.at_hand(), vocab_size, document_length, seconds) as benchmark:
        found = benchmark.measure(tune=tune)
    if hosts.is_first():
        print_json(found) if as_json else print(printable(describe_bench(found)))
