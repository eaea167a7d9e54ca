"""The Kubernetes objects of a run: a JobSet, and the files and secrets that its pods get."""

import base64
import hashlib
import io
import math
import os
import re
import tarfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pod_config import as_json
from ruamel.yaml.scalarstring import LiteralScalarString

from jaxpt.devices.chips import topology
from jaxpt.errors import UserError
from jaxpt.system.console import without_secrets

Manifest = dict[str, Any]

CHECKOUT = Path(__file__).resolve().parent.parent
# Nothing else of the checkout travels, since a user's own files there may hold secrets. The build
# needs the folder of recipes, and a pod none of them.
SOURCES = (
    *("pyproject.toml", "constraints.txt", "README.md", "LICENSE", "configs"),
    *("jaxpt/**/*.py", "jaxpt/**/*.html"),
)
SCRIPTS = ("gke_pod.sh", "install.sh", "pod_config.py", "restarts.sh")
FILES = "/etc/jaxpt"  # Where a pod finds the ConfigMap.
RUN_LABEL = "jaxpt/run"
DIGEST = "jaxpt/digest"
MOST_RESTARTS = 1000  # Pre-emptions count too. A pod gives up far sooner on a run that is stuck.
SAVE_SECONDS = 600
TOPOLOGY = "cloud.google.com/gke-tpu-topology"
PLACEMENT_POLICY = "cloud.google.com/placement-policy-name"
KUEUE_LABEL = "kueue.x-k8s.io/queue-name"

TPUS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
GPUS = {
    "l4": "nvidia-l4",
    "a100": "nvidia-a100-80gb",
    "a100_40gb": "nvidia-tesla-a100",
    "h100": "nvidia-h100-80gb",
    "h200": "nvidia-h200-141gb",
    "b200": "nvidia-b200",
}


class Nodes(NamedTuple):
    """The machines of one slice, or of a GPU job. Each runs one pod."""

    count: int
    chips_each: int
    selectors: dict[str, str]
    chip: str

    @property
    def is_tpu(self) -> bool:
        return self.chip in TPUS


def nodes_of(kind: str) -> Nodes:
    found = re.fullmatch(r"(\w+)-([1-9][0-9]*)", kind.replace("v5litepod", "v5e"))
    if not found or found[1] not in TPUS | GPUS:
        raise UserError(
            f"--type {kind}: write CHIP-N, as in v6e-16 or h100-16. "
            f"The chips: {', '.join(TPUS | GPUS)}."
        )
    chip, size = found[1], int(found[2])
    if chip in GPUS:
        if size not in (1, 2, 4) and size % 8:
            raise UserError(f"--type {kind}: ask for 1, 2 or 4 GPUs, or for whole nodes of 8.")
        selectors = {"cloud.google.com/gke-accelerator": GPUS[chip]}
        return Nodes(math.ceil(size / 8), min(size, 8), selectors, chip)
    grid = topology(chip, size)
    selectors = {
        "cloud.google.com/gke-tpu-accelerator": TPUS[chip],
        TOPOLOGY: "x".join(map(str, grid)),
    }
    return Nodes(math.ceil(math.prod(grid) / 4), min(math.prod(grid), 4), selectors, chip)


@dataclass(frozen=True)
class Job:
    """What was asked for, apart from the trainer's config."""

    name: str
    nodes: Nodes
    slices: int = 1
    spot: bool = False
    image: str = "python:3.12-slim"
    namespace: str | None = None
    service_account: str | None = None
    selectors: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    volumes: dict[str, str] = field(default_factory=dict)
    """The folder of each PersistentVolumeClaim."""
    secrets: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.slices > 1 and not self.nodes.is_tpu:
            raise UserError("--slices is for TPUs. For more GPU nodes, raise the N of --type.")
        if self.slices > 1 and self.nodes.count == 1:
            raise UserError(
                "--slices: GKE joins only slices of several nodes, and this --type has one. "
                "Raise the N of --type."
            )
        last_pod = f"{self.name}-train-{self.slices - 1}-{self.nodes.count - 1}-xxxxx"
        if (excess := len(last_pod) - 63) > 0:
            raise UserError(
                f"--name is too long for the names of its pods. Shorten it by {excess}."
            )


def manifests(job: Job, config: dict[str, Any]) -> list[Manifest]:
    """Users' text goes into files and secrets only: Kubernetes would expand `$(X)` in a command."""
    scripts = {name: (CHECKOUT / "launch" / name).read_text() for name in SCRIPTS}
    shown = as_json(without_secrets(config))
    if shown != as_json(config):  # Far more people may read a ConfigMap than a Secret.
        job = replace(job, secrets=job.secrets | {"JAXPT_POD_CONFIG": as_json(config)})
    data = {"config.json": shown, "run_dir": config["run_dir"]}
    data |= {name: LiteralScalarString(text) for name, text in scripts.items()}
    code = {"jaxpt.tar.xz": _base64(_packed_sources())}
    found = [_object(job, "v1", "ConfigMap", data=data, binaryData=code)]
    if job.secrets:
        values = {name: _base64(os.fsencode(value)) for name, value in job.secrets.items()}
        found.append(_object(job, "v1", "Secret", data=values))
    return [*found, _jobset(job, shown)]


def _object(job: Job, version: str, kind: str, **body: Any) -> Manifest:
    metadata = {"name": job.name if kind == "JobSet" else f"{job.name}-jaxpt"}
    metadata |= {"namespace": job.namespace} if job.namespace else {}
    labels = {"labels": {RUN_LABEL: job.name}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata | labels, **body}


def _jobset(job: Job, config: str) -> Manifest:
    final = {"name": "finalStatus", "action": "FailJobSet"}
    spec = {
        "failurePolicy": {
            "maxRestarts": MOST_RESTARTS,
            "restartStrategy": "BlockingRecreate",
            "rules": [final | {"onJobFailureReasons": ["PodFailurePolicy"]}],
        },
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [{"name": "train", "replicas": job.slices, "template": _slice(job)}],
    }
    jobset = _object(job, "jobset.x-k8s.io/v1alpha2", "JobSet", spec=spec)
    annotations = {DIGEST: hashlib.sha256(f"{spec}{job.labels}{config}".encode()).hexdigest()}
    if job.nodes.is_tpu and job.nodes.count > 1:  # Such a slice is one node pool.
        annotations["alpha.jobset.sigs.k8s.io/exclusive-topology"] = "cloud.google.com/gke-nodepool"
    jobset["metadata"]["labels"] |= job.labels
    jobset["metadata"]["annotations"] = annotations
    return jobset


def _slice(job: Job) -> Manifest:
    """A Job that fails with its first pod. The reason is PodFailurePolicy for a final status."""
    evicted = {
        "action": "Count",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    final = {"containerName": "jaxpt", "operator": "In", "values": [1, 2]}
    return {
        "spec": {
            "parallelism": job.nodes.count,
            "completions": job.nodes.count,
            "completionMode": "Indexed",
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [evicted, {"action": "FailJob", "onExitCodes": final}]},
            "template": {"metadata": {"annotations": job.annotations}, "spec": _pod(job)},
        }
    }


def _pod(job: Job) -> Manifest:
    volumes = {
        FILES: {"name": "files", "configMap": {"name": f"{job.name}-jaxpt"}},
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},
    }
    for index, (claim, folder) in enumerate(job.volumes.items()):
        if folder in volumes:
            raise UserError(f"--volume {claim}:{folder}: that folder is taken. Give another.")
        volumes[folder] = {"name": f"volume-{index}", "persistentVolumeClaim": {"claimName": claim}}
    resource = "google.com/tpu" if job.nodes.is_tpu else "nvidia.com/gpu"
    container = {
        "name": "jaxpt",
        "image": job.image,
        "command": ["bash", f"{FILES}/gke_pod.sh", "tpu" if job.nodes.is_tpu else "cuda"],
        "env": _variables(job),
        "envFrom": [{"secretRef": {"name": f"{job.name}-jaxpt"}}] if job.secrets else [],
        "resources": {"limits": {resource: str(job.nodes.chips_each)}, "requests": _requests(job)},
        "volumeMounts": [{"name": it["name"], "mountPath": at} for at, it in volumes.items()],
    }
    spot = {"cloud.google.com/gke-spot": "true"} if job.spot else {}
    tolerated = [resource, *spot]
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SAVE_SECONDS,
        **_identity_and_network(job),
        "nodeSelector": job.nodes.selectors | _placement_policy(job) | spot | job.selectors,
        "tolerations": [{"key": key, "operator": "Exists"} for key in tolerated],
        "containers": [container],
        "volumes": list(volumes.values()),
    }


def _requests(job: Job) -> dict[str, str]:
    """A node that runs short evicts first the pods that use more than they asked for."""
    if KUEUE_LABEL in job.labels:
        return {}  # XPK's queue has a quota only of chips, and would never admit the pods.
    # For each chip, about half of what the smallest such machine has: ct5lp, g2 or a2.
    cpus, gibibytes = (
        (12, 24) if job.nodes.is_tpu else (2, 8) if job.nodes.chip == "l4" else (6, 40)
    )
    chips = job.nodes.chips_each
    return {
        "cpu": str(cpus * chips),
        "memory": f"{gibibytes * chips}Gi",
        "ephemeral-storage": "10Gi",
    }


def _identity_and_network(job: Job) -> Manifest:
    """On its node's network, a pod reaches Google Cloud as the node, whatever its own account."""
    if job.service_account:
        return {"serviceAccountName": job.service_account}
    if job.nodes.is_tpu:
        return {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    return {}


def _placement_policy(job: Job) -> dict[str, str]:
    """A TPU7x pool of several nodes has one. This is the name that XPK gives it."""
    if job.nodes.chip != "tpu7x" or job.nodes.count == 1:
        return {}
    cores = 2 * job.nodes.count * job.nodes.chips_each
    grid = (job.nodes.selectors | job.selectors)[TOPOLOGY]
    return {PLACEMENT_POLICY: f"tpu7x-{cores}-{grid}-placement-policy"}


def _variables(job: Job) -> list[Manifest]:
    def from_annotation(name: str, key: str) -> Manifest:
        source = {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
        return {"name": name, "valueFrom": source}

    variables = [from_annotation("JOBSET_RESTARTS", "jobset.sigs.k8s.io/restart-attempt")]
    if job.slices * job.nodes.count == 1:
        return variables
    if job.nodes.is_tpu:  # GKE tells each pod of the others, and JAX reads that.
        return [*variables, {"name": "JAXPT_CLUSTER", "value": "auto"}]
    return [
        *variables,
        {"name": "JAXPT_COORDINATOR", "value": f"{job.name}-train-0-0.{job.name}:8476"},
        {"name": "JAXPT_PROCESSES", "value": str(job.nodes.count)},
        from_annotation("JAXPT_PROCESS_ID", "batch.kubernetes.io/job-completion-index"),
    ]


def _packed_sources() -> bytes:
    """They fit a ConfigMap's 1 MiB, so nobody has to build an image."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=1) as archive:
        for path in sorted(path for pattern in SOURCES for path in CHECKOUT.glob(pattern)):
            archive.add(path, str(path.relative_to(CHECKOUT)), recursive=False)
    return packed.getvalue()


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
