"""`gke.sh` against a real API server, and its pods' command with the real trainer."""

import base64
import json
import shlex
import sys

import psutil
import pytest

from tests.commands import PEERS, command, require
from tests.launch.kubernetes import Kubernetes, by_kind, job_of
from tests.launch.pods import command_and_variables

RUN = ("tiny", "run_dir=gs://bucket/run")
# A field that JobSet's schema lacks is dropped on the way through its model.
THROUGH_THE_SCHEMA = """
import json, sys
from kubeflow_trainer_api.models.jobset_v1alpha2_job_set import JobsetV1alpha2JobSet
print(JobsetV1alpha2JobSet.from_dict(json.load(sys.stdin)).to_json())
"""


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    yield kubernetes
    kubernetes.close()


def submitted(kubernetes, name, *options):
    """Submits a run, and stands in for JobSet's controller. Returns the Job's name and pods."""
    kubernetes.launch("run", "--name", name, "--type=h100-16", *RUN, *options)
    job = job_of(kubernetes.get("jobset", name))
    kubernetes.create(job)
    selector = f"--selector=jobset.sigs.k8s.io/jobset-name={name}"
    kubernetes.wait_for(lambda: len(kubernetes.get("pods", selector)["items"]) == 2)
    return job["metadata"]["name"], kubernetes.get("pods", selector)["items"]


def end(kubernetes, pod, status, conditions=()):
    """What a kubelet reports when the pod's command has exited."""
    state = {"terminated": {"exitCode": status}}
    container = {"name": "jaxpt", "image": "", "imageID": "", "ready": False, "restartCount": 0}
    seen = {"phase": "Failed", "containerStatuses": [container | {"state": state}]}
    patch = {"status": seen | {"conditions": list(conditions)}}
    kubernetes.patch("pod", pod["metadata"]["name"], patch, "--subresource=status")


@pytest.mark.peers
def test_the_api_server_accepts_the_manifests(kubernetes):
    extras = ["--spot", "--env=HOME", "--volume=disk:/mnt", "--label=on=no", "--selector=n=1_000"]
    kinds = [["v6e-16"], ["v6e-16", "--slices=2", *extras], ["tpu7x-128"], ["h100-16"]]
    for kind in kinds:  # In one test, so that one server does for all of them.
        name = "n" * 46  # With 16 pods, their names have 63 characters.
        run = ["run", "--name", name, "--type", *kind, *RUN, "train.batch_size=128", "--dry-run"]
        manifests = kubernetes.launch(*run).stdout
        jobset = by_kind(manifests)["JobSet"]

        kubernetes.run("kubectl", "create", "--dry-run=server", "--filename=-", stdin=manifests)
        kubernetes.create(job_of(jobset), "--dry-run=server", "--warnings-as-errors")
        models = {"PYTHONPATH": str(require(PEERS / "kubernetes/models"))}
        script = [sys.executable, "-c", THROUGH_THE_SCHEMA]
        assert json.loads(kubernetes.run(*script, stdin=json.dumps(jobset), **models)) == jobset

    wrong = job_of(jobset)
    wrong["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
    with pytest.raises(AssertionError, match="restartPolicy"):
        kubernetes.create(wrong, "--dry-run=server")


@pytest.mark.release
def test_a_run_is_submitted_once_shown_replaced_when_over_and_stopped(kubernetes):
    run = ("run", "--name=life", "--type=h100-16", *RUN)
    assert "unknown key" in kubernetes.launch(*run, "model.layrs=3", status=2).stderr
    assert "There is no JobSet" in kubernetes.launch("status", "--name=life", status=2).stderr
    url = "https://me:SECRET@host/a.txt"
    run += (f"data.sources={url}",)
    _, pods = submitted(kubernetes, "life", "--env=HOME", run[-1])
    secret = kubernetes.get("secret", "life-jaxpt")["data"]
    assert secret["HOME"] and url in base64.b64decode(secret["JAXPT_POD_CONFIG"]).decode()
    assert "me:SECRET" not in str(kubernetes.get("jobsets,jobs,pods,configmaps"))

    shown = kubernetes.launch("status", "--name=life").stdout
    assert shown == "life: active, restarts: 0\npods: 2 pending\n"
    kubernetes.launch("logs", "--name=life")
    assert "going already" in kubernetes.launch(*run, "--env=HOME").stderr
    assert "another config" in kubernetes.launch(*run, "--env=HOME", "seed=5", status=2).stderr

    end(kubernetes, pods[0], 2)
    failed = {"type": "Failed", "status": "True", "message": "a Job failed"}
    kubernetes.patch("jobset", "life", {"status": {"restarts": 3, "conditions": [failed]}})
    shown = kubernetes.launch("status", "--name=life").stdout
    assert "life: failed, restarts: 3\npods: 1 exited 2" in shown and "a Job failed" in shown
    submitted(kubernetes, "life", "seed=5")
    assert '"seed": 5' in kubernetes.get("configmap", "life-jaxpt")["data"]["config.json"]

    kubernetes.launch("stop", "--name=life")
    left = kubernetes.get("jobsets,jobs,pods,configmaps,secrets")["items"]
    assert [each for each in left if each["metadata"]["name"].startswith("life")] == []


@pytest.mark.release
@pytest.mark.parametrize(
    ("status", "evicted", "is_final"),
    [(1, False, True), (2, False, True), (75, False, False), (143, True, False), (1, True, False)],
)
def test_the_job_controller_gives_the_final_reason_only_for_1_and_2(
    kubernetes, status, evicted, is_final
):
    name = f"ends-{status}-{evicted}".lower()
    job, pods = submitted(kubernetes, name)

    end(kubernetes, pods[0], status, [{"type": "DisruptionTarget", "status": "True"}] * evicted)

    kubernetes.wait_for(lambda: kubernetes.get("job", job)["status"].get("conditions"))
    reason = kubernetes.get("job", job)["status"]["conditions"][0]["reason"]
    [rule] = kubernetes.get("jobset", name)["spec"]["failurePolicy"]["rules"]
    assert (reason in rule["onJobFailureReasons"]) == is_final, reason


@pytest.mark.release
def test_two_pods_train_tiny_through_an_eviction(kubernetes, cloud, tmp_path):
    run_dir, prompt = tmp_path / "volume/run", 'it\'s "$(id)" $$'
    overrides = [f"run_dir={run_dir}", "train.steps=30", f"eval.prompts=[{json.dumps(prompt)}]"]
    options = ["--name=tiny", "--type=h100-16", f"--volume=disk:{run_dir.parent}"]
    kubernetes.launch("run", *options, "tiny", "log.every=1", *overrides)
    stored = kubernetes.get("jobset/tiny", "configmap/tiny-jaxpt")["items"]
    objects = {each["kind"]: each for each in stored}
    # The image has no jaxpt, and installing is running the shipped sources with this Python.
    (cloud.folder / "bin/jaxpt").unlink()
    cloud.env |= {"PATH": f"{cloud.folder / 'bin'}:/usr/bin:/bin", "JAXPT": shlex.join(command())}

    def start(index, restarts):
        words, variables = command_and_variables(objects, tmp_path / f"{index}", index, restarts)
        variables["JAXPT_COORDINATOR"] = "127.0.0.1:8476"  # There is no cluster DNS.
        as_process_1 = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        return cloud.spawn([*kubernetes.inside, *as_process_1, *words], **variables)

    pods = [start(index, restarts=0) for index in range(2)]
    cloud.see(pods[0], "step 5/")
    [process_1] = psutil.Process(pods[1].pid).children()
    process_1.terminate()
    for pod in pods:
        assert "Stopped by SIGTERM" in cloud.finish(pod, 143)
    pods = [start(index, restarts=1) for index in range(2)]

    output, _ = map(cloud.finish, pods)
    assert "Continuing from step" in output and "Trying again" not in output
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert lines[-1]["samples"][0]["prompt"] == prompt
