"""TensorBoard and Weights & Biases. One that fails is dropped, and training goes on."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from upath import UPath

from jaxpt.config.yaml_file import flatten
from jaxpt.runs.metrics import Line
from jaxpt.system.console import optional
from jaxpt.system.files import is_local, user_cache
from jaxpt.system.redaction import for_sharing

Send = Callable[[int, dict[str, float]], None]


@contextmanager
def tensorboard(run: UPath, step: int) -> Iterator[Send]:
    from tensorboardX import SummaryWriter

    # Steps that a resume repeats replace their earlier values.
    with SummaryWriter(str(run / "tensorboard"), purge_step=step + 1, flush_secs=30) as writer:

        def send(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield send


@contextmanager
def weights_and_biases(run: UPath, project: str, run_id: str, config: Any) -> Iterator[Send]:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        login_timeout=10,
        init_timeout=30,
        finish_timeout=60,
        disable_git=True,
        x_disable_meta=True,  # It has the command line, with any URL's password, and local paths.
    )
    tracked = wandb.init(
        project=project,
        name=run.name,
        id=run_id,
        resume="allow",
        config=for_sharing(config),
        dir=str(run if is_local(run) else user_cache()),
        settings=settings,
    )
    exit_code = 1
    try:  # In a `with`, it would print any error's traceback as it is, past the log.
        tracked.define_metric("*", step_metric="step")
        yield lambda step, numbers: tracked.log({"step": step, **numbers})
        exit_code = 0
    finally:
        tracked.finish(exit_code)


@contextmanager
def guarded(name: str, tracker: AbstractContextManager[Send]) -> Iterator[Callable[[Line], None]]:
    """A sink that hands each line's numbers to `tracker`, for as long as it works."""
    send: Send | None = None

    def write(line: Line) -> None:
        nonlocal send
        numbers = {key: value for key, value in flatten(line).items() if _is_number(value)}
        trying, send = send, None
        if trying:
            with optional(name):
                trying(numbers.pop("step"), numbers)
                send = trying

    opened = ExitStack()
    with optional(name):
        send = opened.enter_context(tracker)
    try:
        yield write
    finally:
        ending = sys.exc_info()  # A tracker that sees the error marks its run as failed.
        with optional(name):
            opened.__exit__(*ending)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
