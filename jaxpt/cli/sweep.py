"""The command that runs a grid of configs."""

import json
from typing import Annotated

import typer

from jaxpt import api
from jaxpt.cli.options import AsJson, ConfigName, Overrides, print_json
from jaxpt.errors import RunError
from jaxpt.system.console import printable

app = typer.Typer()


@app.command()
def sweep(
    name: ConfigName,
    over: Annotated[
        list[str], typer.Option(metavar="KEY=A,B,...", help="A key and its values. Repeat it.")
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train every combination, each in a folder within run_dir. Run it again to continue."""
    from jaxpt.config.grid import folder_name, grid
    from jaxpt.runs.ranking import Entry, as_text, ranking

    configs = {}
    for point in grid(over):
        keys = [*(overrides or ()), *point]
        config = api.load_config(name, keys)
        folder = config.run_dir.rstrip("/")
        own = {"run_dir": f"{folder}/{folder_name(point)}"}
        if "://" in folder and not config.data.cache_dir:  # Or each run would have its own.
            own["data.cache_dir"] = f"{folder}/cache"
        keys += [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in own.items()]
        configs[point] = api.load_config(name, keys)
    from jaxpt.devices import hosts
    from jaxpt.job.sweep import run_sweep

    with hosts.exiting_on_failure():
        if not (runs := run_sweep(configs)):
            return  # The first host reports.
    entries = [Entry(dict(each.split("=", 1) for each in run["overrides"]), run) for run in runs]
    print_json({"runs": runs}) if as_json else print(printable(as_text(ranking(entries))))
    if not any(run["state"] == "finished" for run in runs):
        raise RunError("Every run of the sweep has diverged. Try lower learning rates.")
