"""The plug-ins that a run uses: tried before step 1, and recorded."""

from pathlib import Path
from typing import Any

from jaxpt.config import plugins
from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.data.batches import Batches
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log
from jaxpt.training.step import TrainStep


def in_use(config: Config) -> dict[str, dict[str, str]]:
    """As run.json has them, by `KIND NAME`."""
    values = flatten(config.model_dump())
    return {
        f"{kind} {name}": plugins.fingerprint(kind, name)
        for kind, key in plugins.KEYS.items()
        for name in (values[key] if isinstance(values[key], tuple) else [values[key]])
        if plugins.is_registered(kind, name)
    }


def try_out(
    config: Config, earlier: RunDir | None, batches: Batches | None, step: TrainStep | None
) -> None:
    if not (used := in_use(config)):
        return
    recorded: dict[str, Any] = earlier.record().get("plugins", {}) if earlier else {}
    for name, now in used.items():
        if recorded.get(name, now)["source"] != now["source"]:
            log.warning("the %s, in %s, has changed since the run last started.", name, now["file"])
    if batches:
        batches.rows([(name, 0) for name in batches.sources])
    if step:
        step.traced(max(step.compute.kernel.capacities, default=None))


def with_whole_paths(config: Config) -> Config:
    """So that the run's own config finds its plug-ins from any folder."""
    names = [
        str(Path(name).expanduser().absolute()) if plugins.is_file(name) else name
        for name in config.plugins
    ]
    return config.model_copy(update={"plugins": tuple(names)})
