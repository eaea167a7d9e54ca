"""A run from its config to its last step."""

from collections.abc import Sequence

from jaxpt.config.run import Config
from jaxpt.devices import cluster
from jaxpt.devices.machine import Machine
from jaxpt.job import storage
from jaxpt.job.callbacks import Callback
from jaxpt.job.plan import plan
from jaxpt.job.start import start
from jaxpt.job.supervise import statuses_for_launchers, supervised
from jaxpt.runs.metrics import Line


def open_machine(config: Config) -> Machine:
    """Join the cluster, if there is one, and open the devices."""
    storage.keep_compiled_programs_in(storage.run_folder(config))
    with statuses_for_launchers():
        cluster.join()
        return Machine.at_hand()


def train(config: Config, callbacks: Sequence[Callback] = ()) -> Line:
    machine = open_machine(config)
    with supervised(storage.run_folder(config), config.watchdog) as run_log:
        return start(plan(config, machine), run_log, callbacks)
