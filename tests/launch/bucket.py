"""A Cloud Storage emulator, in a network namespace that has nothing else but loopback."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time

from tests.commands import environment, require
from tests.launch.cloud import HERE, wait_for

# Each client has its own switch for the address, and its own for not asking a metadata server.
VARIABLES = {
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9023",  # gcsfs and google-cloud-storage
    "NO_GCE_CHECK": "true",
    "FSSPEC_GS": '{"token": "anon"}',
    "FSSPEC_GCS": '{"token": "anon"}',
    "TENSORSTORE_GCS_HTTP_URL": "http://127.0.0.1:9023",
    "TENSORSTORE_GCS_HTTP_VERSION": "v1",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",
}


def offline():
    """Put before a command, this gives it a network of its own."""
    return [require(shutil.which("unshare"), "install util-linux"), "--net", "--map-root-user"]


class Bucket:
    """`gs://bucket`, for the commands that start with `inside` and have `variables` set."""

    def __init__(self, folder):
        emulator = importlib.util.find_spec("gcp_storage_emulator")
        require(emulator and emulator.origin, "pip install gcp-storage-emulator")
        require(shutil.which("ip"), "install iproute2")
        script = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        self._folder, log = folder, folder / "emulator.log"
        self.fail(seconds=0)
        with log.open("w") as file:
            self._server = subprocess.Popen(
                [*offline(), *script, sys.executable, HERE / "emulator.py", folder],
                stdout=file,
                stderr=file,
            )
        wait_for(lambda: self._server.poll() is not None or "started" in log.read_text())
        assert self._server.poll() is None, log.read_text()
        target = f"--target={self._server.pid}"
        self.inside = ["nsenter", target, "--user", "--net", "--preserve-credentials"]
        # With no credentials in reach, no client turns to the real service.
        self.variables = {**VARIABLES, "CLOUDSDK_CONFIG": str(folder / "gcloud")}
        assert "GOOGLE_APPLICATION_CREDENTIALS" not in os.environ, "unset it for these tests"

    def fail(self, seconds, status=503, delay=0, match=""):
        """For so long, delay the requests that match, and answer them with `status`, if any."""
        fault = {"until": time.time() + seconds, "status": status, "delay": delay, "match": match}
        (self._folder / "faults.new").write_text(json.dumps(fault))
        (self._folder / "faults.new").replace(self._folder / "faults.json")

    def requests(self):
        """Those since the last call, each as its method and its address."""
        log = self._folder / "requests.log"
        lines = log.read_text().splitlines()
        log.write_text("")
        return lines

    def start(self, *command, **variables):
        return subprocess.Popen(
            [*self.inside, *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=environment(**self.variables, **variables),
        )

    def run(self, *command, status=0, **variables):
        """Returns stdout and stderr."""
        process = self.start(*command, **variables)
        output, messages = process.communicate()
        assert process.returncode == status, messages
        assert "Traceback" not in messages, messages
        return output, messages

    def call(self, method, *arguments):
        """What a method of gcsfs returns, as text."""
        script = "import sys, gcsfs.core; fs = gcsfs.core.GCSFileSystem()\n"
        script += "print(getattr(fs, sys.argv[1])(*sys.argv[2:]))"
        return self.run(sys.executable, "-c", script, method, *arguments)[0]

    def close(self):
        self._server.kill()
        self._server.wait()


def write_run(folder):
    """A small config, and text for it. Returns the config's path and the text's."""
    config, text = folder / "small run.yaml", folder / "sums.txt"
    text.write_text("".join(f"{a} plus {b} is {a + b}.\n" for a in range(50) for b in range(50)))
    config.write_text(
        "run_dir: gs://bucket/run\n"
        "tokenizer: {vocab_size: 290}\n"
        "data: {seq_len: 32, sources: {sums: {path: gs://bucket/text/, split: line}}}\n"
        "model: {layers: 1, width: 32, heads: 2}\n"
        "train: {steps: 80, batch_size: 4}\n"
        "optimizer: {lr: 1e-2}\n"
        "checkpoint: {every: 20, keep: 2}\n"
        "log: {every: 1}\n"
    )
    return config, text
