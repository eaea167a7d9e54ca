"""A grid of runs, one after another in this process, so that they share compiled programs."""

from collections.abc import Mapping
from typing import Any

from jaxpt.config import plugins
from jaxpt.config.run import Config
from jaxpt.devices import hosts
from jaxpt.errors import Diverged, UserError
from jaxpt.job.plan import plan
from jaxpt.job.supervise import statuses_for_launchers
from jaxpt.job.train import open_machine, train
from jaxpt.runs.folder import RunDir
from jaxpt.runs.status import status_of
from jaxpt.system.console import log
from jaxpt.system.files import locate
from jaxpt.system.redaction import without_secrets

Point = tuple[str, ...]
"""A run's own KEY=VALUE overrides."""


@plugins.settled()
def run_sweep(configs: Mapping[Point, Config]) -> list[dict[str, Any]]:
    """Check them all, then train all that have not diverged. The first host gets their statuses."""
    for point, config in configs.items():
        machine = open_machine(config)
        try:
            with statuses_for_launchers():
                for problem in plan(config, machine).problems:
                    raise problem
        except UserError as error:
            raise UserError(f"With {' '.join(point)}: {error}") from None
    for number, (point, config) in enumerate(configs.items(), start=1):
        log.info("\nRun %d of %d: %s", number, len(configs), " ".join(point))
        if hosts.broadcast(hosts.is_first() and _has_diverged(config)):
            log.info("It has diverged. To try it again, delete %s.", config.run_dir)
            continue
        try:
            train(config)
        except Diverged as error:
            log.warning("%s", error)
    return [
        status_of(RunDir.open(config.run_dir)) | {"overrides": without_secrets(list(point))}
        for point, config in (configs.items() if hosts.is_first() else ())
    ]


def _has_diverged(config: Config) -> bool:
    run = RunDir(locate(config.run_dir))
    return run.started and str(status_of(run)["ended"]).startswith(Diverged.OPENING)
