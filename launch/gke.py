"""`launch/gke.sh`: submits a run to Kubernetes as a JobSet, and looks after it with kubectl."""

import argparse
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

from jobset import DIGEST, GPUS, RUN_LABEL, TPUS, Job, Manifest, manifests, nodes_of
from pod_config import config_in, for_hosts, private_paths
from ruamel.yaml import YAML

from jaxpt.errors import RunError, Stop, UserError
from jaxpt.system.console import without_secrets

JOBSETS = "jobsets.jobset.x-k8s.io"
NAME = r"[a-z0-9](?:[-.a-z0-9]*[a-z0-9])?"
KEY = r"(?:[-.a-z0-9]+/)?[A-Za-z0-9][-.\w]*"


def matching(pattern: str, advice: str) -> Callable[[str], Any]:
    """An option's type: the text, or the groups if the pattern has some."""

    def parse(text: str) -> Any:
        if not (found := re.fullmatch(pattern, text, re.ASCII | re.DOTALL)):
            raise argparse.ArgumentTypeError(f"{text!r} will not do. Give {advice}.")
        return found.groups() or text

    return parse


def exported(name: str) -> tuple[str, str]:
    if name not in os.environ:  # It is not shown, since it may be the secret itself.
        raise argparse.ArgumentTypeError("give the name of an exported variable, not its value.")
    return name, os.environ[name]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def parser_of(action: str) -> argparse.ArgumentParser:
    about = ACTIONS[action].__doc__
    parser = Parser(f"launch/gke.sh {action}", None, about, allow_abbrev=False)
    add = parser.add_argument
    word = matching(r"[a-z](?:[-a-z0-9]*[a-z0-9])?", "lower-case letters, digits and hyphens")
    name = matching(NAME, "the name of a Kubernetes object")
    add("--name", required=True, type=word, help="the JobSet's name")
    add("--namespace", type=name, help="default: kubectl's own")
    add("--context", help="default: kubectl's own")
    shown = "manifests but the Secret" if action == "run" else "kubectl commands"
    add("--dry-run", action="store_true", help=f"print the {shown}, and do nothing else")
    if action != "run":
        return parser

    def add_many(flag: str, form: str, parse: Callable[[str], Any], help: str) -> None:
        add(flag, metavar=form, type=parse, action="append", default=[], help=f"{help}; repeatable")

    label = matching(rf"({KEY})=([-.\w]{{0,63}})", "KEY=VALUE, as in a Kubernetes label")
    annotation = matching(rf"({KEY})=(.*)", "KEY=VALUE")
    volume = matching(rf"({NAME}):(/[^:]*[^:/])/*", "CLAIM:/FOLDER")
    add("--type", required=True, help=f"CHIP-N, as in v6e-16. The chips: {', '.join(TPUS | GPUS)}")
    add("--slices", default="1", type=matching(r"[1-9]\d*", "a whole number"), help="of TPUs")
    add("--spot", action="store_true", help="cheaper, but may be taken away")
    image = matching(r"\S+", "an image's name")
    add("--image", default=Job.image, type=image, help="jaxpt is installed into it if it has none")
    add("--service-account", type=name, help="the Kubernetes account that may use the bucket")
    add_many("--env", "NAME", exported, "give the pods this variable, such as HF_TOKEN")
    add_many("--volume", "CLAIM:/FOLDER", volume, "mount a PersistentVolumeClaim in every pod")
    add_many("--selector", "KEY=VALUE", label, "a label that the nodes must have")
    add_many("--label", "KEY=VALUE", label, "a label for the JobSet, such as Kueue's queue")
    add_many("--annotation", "KEY=VALUE", annotation, "an annotation for the pods")
    add("config", metavar="CONFIG", help="a YAML file, or the name of a recipe")
    add("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="changes to the config")
    return parser


def say(message: str) -> None:
    print(f"gke.sh: {without_secrets(message)}", file=sys.stderr)


def kubectl(options: argparse.Namespace, *words: str, stdin: str = "", show: bool = False) -> str:
    where = {"namespace": options.namespace, "context": options.context}
    command = ["kubectl", *words, *(f"--{key}={value}" for key, value in where.items() if value)]
    if options.dry_run:
        print(shlex.join(command))
        return ""
    if not shutil.which("kubectl"):
        raise UserError("kubectl is not on PATH. Install it: gcloud components install kubectl")
    stdout = None if show else subprocess.PIPE
    result = subprocess.run(command, input=stdin, stdout=stdout, encoding="utf-8")
    if result.returncode:
        raise RunError(f"This failed: {shlex.join(command)}")
    return result.stdout


def find(options: argparse.Namespace, *, required: bool = True) -> Manifest | None:
    found = kubectl(options, "get", JOBSETS, options.name, "--ignore-not-found", "--output=json")
    if not found:
        if required and not options.dry_run:
            raise UserError(f"There is no JobSet {options.name}. Check --namespace and --context.")
        return None
    jobset = json.loads(found)
    if RUN_LABEL not in jobset["metadata"].get("labels", {}):
        raise UserError(f"The JobSet {options.name} is not one of gke.sh's. Use another --name.")
    return jobset


def remove(options: argparse.Namespace) -> None:
    """Returns once the pods have saved and gone."""
    ours = f"--selector={RUN_LABEL}={options.name}"
    kubectl(options, "delete", JOBSETS, ours, "--cascade=foreground")
    kubectl(options, "delete", "configmaps,secrets", ours)


def pods(options: argparse.Namespace) -> str:
    return f"--selector=jobset.sigs.k8s.io/jobset-name={options.name}"


def check(options: argparse.Namespace, target: str) -> dict[str, Any]:
    """The config with its overrides applied, if it would run there."""
    flags = [f"--target={target}", "--no-data", "--json", "--show-secrets", "--"]
    command = [sys.executable, "-m", "jaxpt", "check", *flags, options.config, *options.overrides]
    result = subprocess.run(command, stdout=subprocess.PIPE)
    if result.returncode:
        say("The check failed, so nothing was submitted.")
        sys.exit(result.returncode)
    return config_in(json.loads(result.stdout))


def as_yaml(objects: list[Manifest]) -> str:
    def represent(dumper: Any, text: str) -> Any:
        # Kubernetes reads YAML 1.1, in which these words are booleans.
        is_plain = re.fullmatch(r"(?ai)(?!(y|n|yes|no|on|off)$)[a-z/][-./\w]*", text)
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')

    yaml, stream = YAML(), io.StringIO()
    yaml.Representer = type("Quoting", (yaml.Representer,), {})
    yaml.Representer.add_representer(str, represent)
    yaml.width = sys.maxsize
    yaml.dump_all(objects, stream)
    return stream.getvalue()


def run(options: argparse.Namespace) -> None:
    """Check the config, and submit the run. Kubernetes restarts it until it is done."""
    job = Job(
        name=options.name,
        nodes=nodes_of(options.type),
        slices=int(options.slices),
        spot=options.spot,
        image=options.image,
        namespace=options.namespace,
        service_account=options.service_account,
        selectors=dict(options.selector),
        labels=dict(options.label),
        annotations=dict(options.annotation),
        volumes=dict(options.volume),
        secrets=dict(options.env),
    )
    config = check(options, f"{job.slices}x{options.type}" if job.slices > 1 else options.type)
    if private := private_paths(config, job.volumes.values()):
        advice = "Use gs://BUCKET/..., or a folder in a --volume."
        lines = [
            f"{key}: the pods do not share {path!r}. {advice}" for key, path in private.items()
        ]
        raise UserError("\n".join(lines))
    objects = manifests(job, for_hosts(config))
    if options.dry_run:
        show(objects)
    else:
        submit(options, objects)


def show(objects: list[Manifest]) -> None:
    secrets = [each for each in objects if each["kind"] == "Secret"]
    sys.stdout.buffer.write(as_yaml([each for each in objects if each not in secrets]).encode())
    for secret in secrets:
        name, label = secret["metadata"]["name"], secret["metadata"]["labels"][RUN_LABEL]
        say(
            f"The Secret {name} is not shown. The pods wait for it: create it with the keys "
            f"{', '.join(secret['data'])} and the label {RUN_LABEL}={label}."
        )


def submit(options: argparse.Namespace, objects: list[Manifest]) -> None:
    old = find(options, required=False)
    if old and state_of(old) not in ("finished", "failed", "stopping"):
        if old["metadata"]["annotations"][DIGEST] != objects[-1]["metadata"]["annotations"][DIGEST]:
            raise UserError(
                f"{options.name} is training with another config or other options. "
                "Stop that run first, or use another --name."
            )
        say("This run is going already.")
        return
    remove(options)
    kubectl(options, "create", "--filename=-", stdin=as_yaml(objects))
    say(f"Submitted {options.name}. Follow it with status and logs; it needs this machine no more.")


def state_of(jobset: Manifest) -> str:
    conditions = jobset.get("status", {}).get("conditions", [])
    holding = {each["type"] for each in conditions if each["status"] == "True"}
    if "deletionTimestamp" in jobset["metadata"]:
        return "stopping"
    states = {"Completed": "finished", "Failed": "failed", "Suspended": "queued"}
    return next((state for condition, state in states.items() if condition in holding), "active")


def status(options: argparse.Namespace) -> None:
    """Print the state of the JobSet and of its pods."""
    jobset = find(options)
    listed = kubectl(options, "get", "pods", pods(options), "--output=json")
    if not jobset:
        return
    seen = jobset.get("status", {})
    print(f"{options.name}: {state_of(jobset)}, restarts: {seen.get('restarts', 0)}")
    phases = Counter(map(phase_of, json.loads(listed)["items"]))
    print("pods:", ", ".join(f"{n} {phase}" for phase, n in sorted(phases.items())) or "none")
    for condition in seen.get("conditions", []):
        if (condition["type"], condition["status"]) == ("Failed", "True"):
            print(condition["message"])


def phase_of(pod: Manifest) -> str:
    """With the reason for a wait, such as Unschedulable or ImagePullBackOff."""
    seen = pod["status"]
    [container] = seen.get("containerStatuses") or [{"state": {}}]
    if ended := container["state"].get("terminated"):
        return f"exited {ended['exitCode']}"
    waits = [container["state"].get("waiting", {}), *seen.get("conditions", [])]
    reason = next((each["reason"] for each in waits if each.get("reason")), None)
    is_waiting = reason and seen["phase"] == "Pending"
    return f"pending ({reason})" if is_waiting else seen["phase"].lower()


def logs(options: argparse.Namespace) -> None:
    """Print every pod's log since the latest start. The run folder's log.txt has the others."""
    find(options)
    flags = ["--container=jaxpt", "--prefix", "--tail=-1", "--ignore-errors"]
    kubectl(options, "logs", pods(options), *flags, show=True)


def stop(options: argparse.Namespace) -> None:
    """Save a checkpoint, and delete the JobSet. The run folder and the node pools stay."""
    found = find(options)
    remove(options)
    if found:
        say(f"Stopped {options.name}. The same run command continues it.")


ACTIONS = {action.__name__: action for action in (run, status, logs, stop)}


def main(arguments: list[str]) -> int:
    action, *rest = arguments or [""]
    if action not in ACTIONS:
        asked = action in ("-h", "--help")
        lines = [f"  {name:<8}{function.__doc__}" for name, function in ACTIONS.items()]
        usage = "launch/gke.sh ACTION --name NAME [OPTION...]. See ACTION --help."
        print(usage, *lines, sep="\n", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    try:
        ACTIONS[action](parser_of(action).parse_intermixed_args(rest))
    except Stop as error:
        say(str(error))
        return error.status
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
