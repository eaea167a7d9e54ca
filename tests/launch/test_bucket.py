"""A run whose folder, text and tokens are all in a bucket."""

import json
import re
import signal
import sys

import pytest

from tests.commands import command, jaxpt
from tests.launch.bucket import write_run

pytestmark = pytest.mark.peers


def losses(metrics):
    lines = map(json.loads, metrics.strip().splitlines())
    return [(line["step"], line["loss"]) for line in lines if "loss" in line]


def test_a_run_in_a_bucket_stops_resumes_and_ends_as_a_local_one_does(bucket, tmp_path):
    config, text = write_run(tmp_path)
    bucket.call("put_file", text, "bucket/text/sums.txt")
    local = tmp_path / "local"
    jaxpt(
        "train", config, f"run_dir={local}", f"data.sources={{sums: {{path: {text}, split: line}}}}"
    )

    trainer = bucket.start(*command("train", config))
    next(line for line in trainer.stderr if line.startswith("step 10/"))
    trainer.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM" in trainer.communicate()[1]
    bucket.call("put_file", text, "bucket/run/checkpoints/60/_METADATA")  # A save cut short.
    _, messages = bucket.run(*command("train", config))

    assert "Continuing from step" in messages
    assert "damaged" not in messages
    metrics = bucket.call("read_text", "bucket/run/metrics.jsonl")
    assert losses(metrics) == losses((local / "metrics.jsonl").read_text())
    assert re.findall(r"checkpoints/([\w-]+)", bucket.call("ls", "bucket/run/checkpoints")) == [
        "60",
        "80",
    ]
    greedy = ["--prompt", "3 plus", "--temperature", "0"]
    sample, _ = bucket.run(*command("sample", "gs://bucket/run", *greedy))
    assert sample == jaxpt("sample", local, *greedy).stdout
    bucket.run(*command("report", "gs://bucket/run", "--out", tmp_path / "report.html"))
    assert "80 of 80" in (tmp_path / "report.html").read_text()


def test_a_host_that_has_listed_the_checkpoints_sees_what_another_host_then_writes(bucket):
    script = """
import gcsfs
from upath import UPath
from jaxpt.runs.checkpoints import Checkpoints

other_host = gcsfs.GCSFileSystem(skip_instance_cache=True)
other_host.pipe("bucket/run/checkpoints/40/commit_success.txt", b"")
checkpoints = Checkpoints(UPath("gs://bucket/run/checkpoints"))
checkpoints.steps()
other_host.pipe("bucket/run/checkpoints/60/array_metadatas/process_0", b"{}")
print((checkpoints.for_orbax(60) / "array_metadatas").exists())
"""
    assert bucket.run(sys.executable, "-c", script)[0] == "True\n"
