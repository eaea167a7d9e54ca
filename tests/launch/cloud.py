"""A pretend Google Cloud on this machine, and the launcher run against it."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.commands import ROOT, environment

HERE = Path(__file__).parent

# Installing means making a `jaxpt` that runs the shipped sources, with $JAXPT if that is set.
UV = """
[ "$1" != venv ] || { mkdir -p venv/bin && exec ln -sf "$PYTHON" venv/bin/python; }
[ -f checkout/constraints.txt ] && [ -z "$INSTALL_FAILS" ] || exit 1
echo "${@: -1}" >>"$CLOUD/installed"
printf '#!/bin/sh\\nPYTHONPATH="%s" exec %s "$@"\\n' "$PWD/checkout" "${JAXPT:-jaxpt}" \\
  >venv/bin/jaxpt
chmod +x venv/bin/jaxpt
"""


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


class Cloud:
    def __init__(self, folder):
        self.folder, self.launchers = folder, []
        self.prefix = []  # Put before the launcher's command.
        self.env = environment(
            CLOUD=str(folder),
            PATH=f"{folder / 'bin'}:{os.environ['PATH']}",
            PYTHON=sys.executable,
            JAXPT_POLL_SECONDS="0.05",
            JAXPT="",
        )
        (folder / "commands").touch()
        (folder / "bin").mkdir()
        (folder / "bin/python3").symlink_to(sys.executable)
        self.install("gcloud", (HERE / "stand_in_gcloud.sh").read_text())
        self.install("jaxpt", (HERE / "stand_in_jaxpt.sh").read_text())
        self.install("uv", UV)
        self.install("sudo", 'echo "$* $(cat)" >>"$CLOUD/sudo"')

    def install(self, name, body):
        (self.folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def start(self, action, *arguments, name="pod", **variables):
        """Start `tpu.sh`."""
        script = [*self.prefix, os.environ.get("JAXPT_TEST_BASH", "bash"), ROOT / "launch/tpu.sh"]
        where = ["--name", name, "--zone=us-east5-b", "--project", "lab"]
        return self.spawn([*script, action, *where, *map(str, arguments)], **variables)

    def spawn(self, command, **variables):
        """The process's `.output` is a file with all that it has printed."""
        output = self.folder / f"output.{len(self.launchers)}"
        with output.open("a") as file:  # Else two hosts that `cat` at once overwrite each other.
            launcher = subprocess.Popen(
                command,
                stdout=file,
                stderr=file,
                cwd=self.folder,
                env=self.env | variables,
            )
        launcher.output = output
        self.launchers.append(launcher)
        return launcher

    def finish(self, launcher, status=0):
        assert launcher.wait(timeout=400) == status, launcher.output.read_text()
        return launcher.output.read_text()

    def launch(self, *arguments, status=0, **keys):
        return self.finish(self.start(*arguments, **keys), status)

    def see(self, launcher, text):
        wait_for(lambda: launcher.poll() is not None or text in launcher.output.read_text())
        assert text in launcher.output.read_text(), launcher.output.read_text()

    def commands(self, action=None):
        issued = [line.split("\t") for line in (self.folder / "commands").read_text().splitlines()]
        return [words for words in issued if action in (None, words[3]) and words[3] != "suspend"]

    def starts(self):
        """For each host, a line for every time that the stand-in trainer started."""
        return [file.read_text().splitlines() for file in sorted(self.folder.glob("starts.*"))]

    def take_away(self, name="pod", initiator="SERVICE"):
        """Cut the power, with no warning to the hosts."""
        words = ["compute", "tpus", "queued-resources", "suspend", initiator, name]
        subprocess.run([self.folder / "bin/gcloud", *words], env=self.env, check=True)

    def close(self):
        for launcher in self.launchers:
            launcher.kill()
            launcher.wait()
        for state in self.folder.glob("*/state"):
            self.take_away(state.parent.name)
