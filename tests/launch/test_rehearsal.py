"""The launcher with the real trainer, the real gcloud's parser and shellcheck."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from tests.commands import ROOT, command, jaxpt, require
from tests.launch.bucket import offline, write_run

pytestmark = pytest.mark.release


def real_gcloud(folder, *arguments, stdin=""):
    """With no account and no network."""
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "CLOUDSDK_CONFIG": str(folder / "gcloud"),
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
    }
    words = [*offline(), require(shutil.which("gcloud"), "install gcloud"), *arguments]
    return subprocess.run(words, input=stdin, capture_output=True, text=True, env=env)


def require_gcloud_parses(cloud):
    # The log's reader has another name in each launch, and each start its own temporary folder.
    shapes = {
        tuple(word.split(" log ")[0].rpartition("/")[2] for word in words): words
        for words in cloud.commands()
    }
    for words in shapes.values():
        result = real_gcloud(cloud.folder, *words)
        assert "You do not currently have an active account" in result.stderr, words


def test_two_hosts_train_through_a_preemption_to_the_losses_of_one(cloud, bucket, tmp_path):
    config, text = write_run(tmp_path)
    bucket.call("put_file", text, "bucket/text/sums.txt")
    cloud.install("jaxpt", f'exec {shlex.join(command())} "$@"')
    cloud.prefix = bucket.inside
    cloud.env |= bucket.variables | {
        "JAXPT_COORDINATOR": "127.0.0.1:8476",
        "JAXPT_POLL_SECONDS": "0.3",
    }
    batch = "train.batch_size=8"  # A row for each chip of a v5p-16.
    prompts = 'eval.prompts=["it\'s $1  plus"]'

    launcher = cloud.start("run", "--type=v5p-16", "--spot", config, batch, prompts)
    cloud.see(launcher, "step 45/")
    cloud.take_away()
    output = cloud.finish(launcher)

    assert "was taken away" in output
    assert output.count("Continuing from step") == 1
    alone = tmp_path / "alone"
    jaxpt(
        "train",
        config,
        batch,
        f"run_dir={alone}",
        f"data.sources={{sums: {{path: {text}, split: line}}}}",
    )
    expected = [json.loads(line) for line in (alone / "metrics.jsonl").read_text().splitlines()]
    metrics = bucket.call("read_text", "bucket/run/metrics.jsonl").strip()
    found = [json.loads(line) for line in metrics.splitlines()]
    assert [line["step"] for line in found] == list(range(1, 81))
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], rel=1e-3)
    assert found[-1]["samples"][0]["prompt"] == "it's $1  plus"
    assert {words[3] for words in cloud.commands()} == {"list", "create", "scp", "ssh", "delete"}
    require_gcloud_parses(cloud)


def test_the_real_gcloud_parses_the_commands_of_every_other_path(cloud):
    run = ["run", "--type=v5p-16", "--slices=2", "tiny", "run_dir=gs://bucket/run"]
    cloud.launch(*run, GRANTED="FAILED", JAXPT_RESTARTS="1", status=1)
    cloud.launch(*run, "--create-flag=--network=lab", "--tunnel-through-iap", ENDINGS="134 0")
    cloud.launch(*run, "--internal-ip", ENDINGS="134 0 0")
    for action in ("status", "logs", "stop", "delete"):
        cloud.launch(action)

    require_gcloud_parses(cloud)
    misspelt = real_gcloud(cloud.folder, *cloud.commands("create")[0], "--sport")
    assert "unrecognized arguments" in misspelt.stderr


def test_the_real_gcloud_prints_the_columns_that_the_launcher_reads(cloud):
    cloud.launch("status")
    [columns] = [word for word in cloud.commands("list")[0] if word.startswith("--format=")]
    resource = {
        "name": "projects/lab/locations/us-east5-b/queuedResources/pod",
        "state": {"state": "SUSPENDED", "stateInitiator": "SERVICE"},
        "tpu": {"nodeSpec": [{"node": {"acceleratorType": "v6e-16"}}] * 2},
    }

    shown = real_gcloud(
        cloud.folder, "meta", "list-from-json", columns, stdin=json.dumps([resource])
    )

    assert shown.stdout == "pod\tSUSPENDED\t2\tv6e-16\tSERVICE\n", shown.stderr


def test_the_scripts_pass_shellcheck():
    shellcheck = require(shutil.which("shellcheck"), "install shellcheck")
    scripts = [*ROOT.glob("launch/*.s*"), *ROOT.glob("tests/**/*.sh")]

    result = subprocess.run([shellcheck, *scripts], capture_output=True, text=True, cwd=ROOT)

    assert result.returncode == 0, result.stdout
