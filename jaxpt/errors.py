"""The ways a command can end early. Each is shown as its message, with no traceback."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Stop(Exception):
    """An expected early end, with the status that the process exits with."""

    status = 1
    on_every_host = False
    """Whether each process of the job ends with it, so that one of them may record it."""


class UserError(Stop):
    """The config or the input is wrong. The message names the place and the fix."""

    status = 2


class RunError(Stop):
    """The work was set up correctly but failed: divergence, a full disk, no memory."""


class Interrupted(Stop):
    """A signal ended the run, after a clean save."""

    on_every_host = True

    def __init__(self, number: int, step: int):
        super().__init__(
            f"Stopped by {signal.Signals(number).name} after saving step {step}. "
            "Run the same command to continue."
        )
        self.status = 128 + number


class Diverged(RunError):
    """The weights are ruined. Those before step `last_good_step` were not."""

    on_every_host = True

    def __init__(self, reason: str, last_good_step: int):
        super().__init__(f"The run has diverged: {reason}.")
        self.last_good_step = last_good_step


class TransientError(RunError):
    """A restart may mend it: an outage of a bucket or the Hub, a lost host or device, a hang."""

    status = 75


@contextmanager
def under(place: str) -> Iterator[None]:
    """Put a place, such as a config's key, in front of the message of any `Stop` within."""
    try:
        yield
    except Stop as stop:
        stop.args = (f"{place}: {stop}",)
        raise
