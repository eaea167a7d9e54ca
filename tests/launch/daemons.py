"""Real servers, on a loopback of their own from which nothing else can be reached."""

import os
import shutil
import subprocess

import pytest

from tests.commands import require
from tests.launch.cloud import wait_for

# Without a second address, getaddrinfo finds no IPv4 network.
LOOPBACK = "hostname localhost; ip link set lo up; ip address add 127.0.0.2/8 dev lo; touch up"


class Daemons:
    """Runs `script` in `folder`. Whatever that starts ends with `close`."""

    def __init__(self, folder, script, env):
        require(shutil.which("ip"), "install iproute2")
        if os.geteuid():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("these servers need root")
        self.folder, self.env = folder, env
        mortal = ["setpriv", "--pdeathsig=KILL"]  # Even if the tests are killed.
        alone = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (folder / "daemons.log").open("a") as log:
            self._process = subprocess.Popen(
                [*mortal, *alone, "bash", "-ec", f"{LOOPBACK}\n{script}\nwait"],
                stdout=log,
                stderr=log,
                cwd=folder,
                env=env,
            )
        self.inside = ["nsenter", f"--target={self._process.pid}", "--net", "--uts"]
        self.wait_for((folder / "up").exists)

    def wait_for(self, condition, seconds=300):
        wait_for(lambda: self._process.poll() is not None or condition(), seconds)
        assert self._process.poll() is None, (self.folder / "daemons.log").read_text()

    def attempt(self, *command, stdin="", **variables):
        return subprocess.run(
            [*self.inside, *map(str, command)],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=self.env | variables,
        )

    def run(self, *command, **keys):
        result = self.attempt(*command, **keys)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def close(self):
        self._process.kill()
        self._process.wait()
