"""A real Kubernetes API server, with the controllers for Jobs and for deletion, but no nodes."""

import json
import os

from ruamel.yaml import YAML

from tests.commands import PEERS, ROOT, environment, require
from tests.launch.daemons import Daemons

SERVERS = """
openssl genrsa -out accounts.key 2048
echo local,admin,1,system:masters >tokens
etcd --unsafe-no-fsync --log-level=error &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates \
  --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
  --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
  --service-account-issuer=local --token-auth-file=tokens &
until kubectl create --filename=jobset.json && kubectl get jobsets; do sleep 0.3; done
kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
  --controllers=job,garbagecollector,serviceaccount &
"""
KUBECONFIG = """
clusters:
- {name: here, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}
users: [{name: admin, user: {token: local}}]
contexts: [{name: here, context: {cluster: here, user: admin}}]
current-context: here
"""
# JobSet's own definition is in no package. This one only stores a JobSet, whatever it holds.
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
JOBSET = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "jobsets.jobset.x-k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
    },
    "spec": {
        "group": "jobset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "jobsets", "kind": "JobSet"},
        "versions": [
            {"name": "v1alpha2", "served": True, "storage": True}
            | {"schema": {"openAPIV3Schema": ANYTHING}}
        ],
    },
}


def by_kind(manifests):
    return {each["kind"]: each for each in YAML(typ="safe").load_all(manifests)}


def job_of(jobset):
    """The last Job, as JobSet's controller would make it."""
    name, [replicated] = jobset["metadata"]["name"], jobset["spec"]["replicatedJobs"]
    metadata = {"name": f"{name}-{replicated['name']}-{replicated['replicas'] - 1}"}
    spec = json.loads(json.dumps(replicated["template"]["spec"]))
    spec["template"]["metadata"]["labels"] = {"jobset.sigs.k8s.io/jobset-name": name}
    if uid := jobset["metadata"].get("uid"):
        owner = {"apiVersion": jobset["apiVersion"], "kind": "JobSet", "name": name, "uid": uid}
        metadata["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


class Kubernetes(Daemons):
    def __init__(self, folder):
        programs = require(PEERS / "kubernetes/bin")
        (folder / "kubeconfig").write_text(KUBECONFIG)
        (folder / "jobset.json").write_text(json.dumps(JOBSET))
        env = environment(
            PATH=f"{programs}:{os.environ['PATH']}",
            KUBECONFIG=str(folder / "kubeconfig"),
            KUBECACHEDIR=str(folder / "cache"),
        )
        super().__init__(folder, SERVERS, env)
        self.wait_for(lambda: self.attempt("kubectl", "get", "sa", "default").returncode == 0)

    def create(self, manifest, *flags):
        return self.run("kubectl", "create", "--filename=-", *flags, stdin=json.dumps(manifest))

    def get(self, *words):
        return json.loads(self.run("kubectl", "get", *words, "--output=json"))

    def patch(self, kind, name, patch, *flags):
        self.run("kubectl", "patch", kind, name, "--type=merge", "-p", json.dumps(patch), *flags)

    def launch(self, *arguments, status=0, **variables):
        result = self.attempt(ROOT / "launch/gke.sh", *arguments, **variables)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result
