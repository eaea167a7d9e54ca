"""The manifests, and the pod's command with a stand-in for the trainer."""

import base64
import importlib
import io
import json
import re
import tarfile

import pytest

from jaxpt.config.load import load
from tests.commands import ROOT
from tests.launch.kubernetes import by_kind
from tests.launch.pods import command_and_variables, pod_of

RUN = ("run", "--name=first", "--type=v6e-16", "--dry-run", "tiny", "run_dir=gs://bucket/run")
SIGNED = "https://me:SECRET@host/a.txt?sig=SECRET"


@pytest.fixture
def gke(monkeypatch, capfd):
    """Runs the launcher in this process, where its check only loads the config."""

    def check(options, target):
        return load(options.config, options.overrides).model_dump(mode="json")

    def launch(*arguments, status=0):
        try:
            found = launcher.main(list(arguments))
        except SystemExit as exit:
            found = exit.code
        printed = capfd.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    monkeypatch.syspath_prepend(ROOT / "launch")
    launcher = importlib.import_module("gke")
    monkeypatch.setattr(launcher, "check", check)
    monkeypatch.setattr("jobset.SOURCES", ("constraints.txt",))  # It is quick to pack.
    return launch


@pytest.fixture
def submitted(gke, monkeypatch):
    """What a run that is no dry run hands to kubectl."""

    def submit(*arguments):
        given = []
        monkeypatch.setattr("gke.kubectl", lambda *_, stdin="": given.append(stdin))
        gke(*(word for word in RUN if word != "--dry-run"), *arguments)
        return by_kind(given[-1])

    return submit


@pytest.fixture
def start_pod(gke, cloud):
    objects = by_kind(gke(*RUN))

    def start(endings, restarts=0, **variables):
        command, own = command_and_variables(objects, cloud.folder / "files", restarts=restarts)
        return cloud.spawn(command, **own | variables, ENDINGS=endings)

    cloud.env |= {"JAXPT_RESTART_SECONDS": "0.001"}
    return start


# As XPK, Google's tool for such clusters, lists them.
@pytest.mark.parametrize(
    ("kind", "selected", "pods", "limits"),
    [
        ("v6e-1", ["tpu-v6e-slice", "1x1"], 1, {"google.com/tpu": "1"}),
        ("v6e-16", ["tpu-v6e-slice", "4x4"], 4, {"google.com/tpu": "4"}),
        ("v5litepod-32", ["tpu-v5-lite-podslice", "4x8"], 8, {"google.com/tpu": "4"}),
        ("v5p-384", ["tpu-v5p-slice", "4x4x12"], 48, {"google.com/tpu": "4"}),
        ("tpu7x-8", ["tpu7x", "2x2x1"], 1, {"google.com/tpu": "4"}),
        (
            "tpu7x-128",
            ["tpu7x", "4x4x4", "tpu7x-128-4x4x4-placement-policy"],
            16,
            {"google.com/tpu": "4"},
        ),
        ("a100_40gb-8", ["nvidia-tesla-a100"], 1, {"nvidia.com/gpu": "8"}),
        ("h100-16", ["nvidia-h100-80gb"], 2, {"nvidia.com/gpu": "8"}),
        ("l4-2", ["nvidia-l4"], 1, {"nvidia.com/gpu": "2"}),
    ],
)
def test_a_type_becomes_nodes_with_one_pod_each(gke, tmp_path, kind, selected, pods, limits):
    objects = by_kind(gke(*RUN, "--type", kind))

    job = objects["JobSet"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert (job["parallelism"], job["completions"]) == (pods, pods)
    assert list(pod_of(objects)["nodeSelector"].values()) == selected
    assert pod_of(objects)["containers"][0]["resources"]["limits"] == limits
    _, variables = command_and_variables(objects, tmp_path / "files", index=pods - 1)
    joining = {name: value for name, value in variables.items() if name.startswith("JAXPT_")}
    gpus = {"COORDINATOR": "first-train-0-0.first:8476", "PROCESSES": "2", "PROCESS_ID": "1"}
    expected = {} if pods == 1 else gpus if kind == "h100-16" else {"CLUSTER": "auto"}
    assert joining == {f"JAXPT_{name}": value for name, value in expected.items()}


def test_a_placement_policy_follows_the_chosen_topology_unless_it_is_named(gke):
    policy = "cloud.google.com/placement-policy-name"
    run = (*RUN, "--type=tpu7x-1024", "--selector=cloud.google.com/gke-tpu-topology=4x8x16")

    derived = pod_of(by_kind(gke(*run)))["nodeSelector"]
    named = pod_of(by_kind(gke(*run, f"--selector={policy}=ours")))["nodeSelector"]

    assert (derived[policy], named[policy]) == ("tpu7x-1024-4x8x16-placement-policy", "ours")


@pytest.mark.parametrize(
    ("option", "on_the_node"),
    [("--slices=2", True), ("--service-account=trainer", False), ("--type=h100-16", False)],
)
def test_a_tpu_pod_is_on_its_nodes_network_unless_it_would_lose_its_account(
    gke, option, on_the_node
):
    pod = pod_of(by_kind(gke(*RUN, option)))

    assert pod.get("hostNetwork", False) == on_the_node
    assert pod.get("dnsPolicy") == ("ClusterFirstWithHostNet" if on_the_node else None)


# The smallest machines with those chips: ct5lp-hightpu, g2-standard and a2-highgpu.
@pytest.mark.parametrize(
    ("kind", "cpus", "gigabytes"),
    [("v5e-1", 24, 48), ("v5e-16", 112, 192), ("l4-1", 4, 16), ("a100_40gb-8", 96, 680)],
)
def test_a_pod_requests_a_good_part_of_its_node_and_leaves_room_for_the_system(
    gke, kind, cpus, gigabytes
):
    [container] = pod_of(by_kind(gke(*RUN, "--type", kind)))["containers"]

    requests = container["resources"]["requests"]
    assert 0.4 < int(requests["cpu"]) / cpus < 0.6
    assert 0.4 < int(requests["memory"].removesuffix("Gi")) / gigabytes < 0.6
    assert requests["ephemeral-storage"] == "10Gi"


def test_a_pod_in_a_kueue_queue_requests_only_its_chips(gke):
    queued = by_kind(gke(*RUN, "--label=kueue.x-k8s.io/queue-name=multislice-queue"))

    assert not pod_of(queued)["containers"][0]["resources"]["requests"]


@pytest.mark.parametrize(
    ("override", "extras"),
    [
        ("eval.tasks=[hellaswag]", ["eval"]),
        ("eval.tasks=[gs://b/quiz.jsonl, /mnt/quiz.json.yaml]", ["eval"]),
        ("eval.tasks=[gs://b/quiz.jsonl, gs://b/more.JSONL.gz]", []),
        ("eval.tasks=[s3://b/quiz.jsonl]", ["s3"]),
        ("eval.sets={wiki: s3a://b/wiki}", ["s3"]),
        ("tokenizer={path: s3://b/tokenizer.json}", ["s3"]),
        ("data.sources=s3://b/text", ["s3"]),
        ("eval.prompts=[s3://b/text]", []),
        ("log.wandb=true", ["wandb"]),
    ],
)
def test_the_extras_come_from_the_config(gke, override, extras):
    config = load("tiny", [override]).model_dump(mode="json")

    assert importlib.import_module("pod_config").extras_for(config) == extras


def test_a_pod_installs_the_extras_that_its_config_needs(gke, cloud):
    objects = by_kind(gke(*RUN, "--type=l4-1", "eval.tasks=[hellaswag]", "log.wandb=true"))
    command, variables = command_and_variables(objects, cloud.folder / "files")
    (cloud.folder / "bin/jaxpt").unlink()
    bare = {"PATH": f"{cloud.folder / 'bin'}:/usr/bin:/bin", "JAXPT": "true"}

    cloud.finish(cloud.spawn(command, **variables, **bare))

    assert (cloud.folder / "installed").read_text() == "./checkout[cuda,eval,wandb]\n"


def test_overrides_and_variables_reach_the_pod_as_typed(submitted, tmp_path, monkeypatch):
    prompts = """eval.prompts=["it's  $(HOME) $$", "`id` \\"玫瑰\\" 🌹\\n---\\n${x}"]"""
    monkeypatch.setenv("HF_TOKEN", "a 'b' $(c)")

    objects = submitted("--env", "HF_TOKEN", prompts)

    _, variables = command_and_variables(objects, tmp_path / "files")
    shipped = load(tmp_path / "files/config.json")
    assert shipped.eval.prompts == ("it's  $(HOME) $$", '`id` "玫瑰" 🌹\n---\n${x}')
    assert shipped.data.cache_dir == "gs://bucket/run/cache"
    assert variables["HF_TOKEN"] == "a 'b' $(c)"


def test_a_dry_run_shows_no_secret_and_says_what_it_left_out(gke, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET")
    monkeypatch.setattr("gke.say", (said := []).append)

    printed = gke(*RUN, "--env=HF_TOKEN", f"data.sources={SIGNED}")

    assert list(by_kind(printed)) == ["ConfigMap", "JobSet"]
    assert "SECRET" not in printed and base64.b64encode(b"SECRET").decode() not in printed
    assert "first-jaxpt" in said[0] and "HF_TOKEN, JAXPT_POD_CONFIG" in said[0]


@pytest.mark.parametrize(
    "mistake", [["--env", "SECRET"], ["--env=HF_TOKEN=SECRET"], [f"--source={SIGNED}"]]
)
def test_a_refusal_does_not_repeat_a_secret(gke, mistake):
    assert "SECRET" not in gke(*RUN, *mistake, status=2)


def test_a_urls_secret_reaches_the_trainer_through_the_secret_alone(submitted, cloud):
    objects = submitted(f"data.sources={SIGNED}")
    renewed = submitted(f"data.sources={SIGNED.replace('SECRET', 'NEW')}")
    command, variables = command_and_variables(objects, cloud.folder / "files")
    cloud.install("jaxpt", 'cat "$2"')

    trained = json.loads(cloud.finish(cloud.spawn(command, **variables)))

    assert trained["data"]["sources"]["main"]["path"] == SIGNED
    for kind in ("JobSet", "ConfigMap"):  # Not even a digest depends on it.
        assert objects[kind] == renewed[kind]


def test_a_users_own_files_in_the_checkout_do_not_travel(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "launch")
    jobset = importlib.import_module("jobset")
    monkeypatch.setattr(jobset, "CHECKOUT", tmp_path)
    for name in ("configs/mine.yaml", "jaxpt/.env", "jaxpt/api.py", "jaxpt/report/page.html"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    with tarfile.open(fileobj=io.BytesIO(jobset._packed_sources())) as archive:
        assert archive.getnames() == ["configs", "jaxpt/api.py", "jaxpt/report/page.html"]


def test_each_option_reaches_the_manifests(gke):
    options = ["--slices=2", "--spot", "--image=lab/jaxpt:1", "--namespace=lab"]
    options += ["--service-account=trainer", "--volume=disk:/mnt/disk/", "run_dir=/mnt/disk/run"]
    options += ["--selector=a/b=c", "--label=queue=main", "--annotation=gke-gcsfuse/volumes=true"]

    objects = by_kind(gke(*RUN, *options))

    jobset, pod = objects["JobSet"], pod_of(objects)
    [replicated], [container] = jobset["spec"]["replicatedJobs"], pod["containers"]
    assert {each["metadata"]["namespace"] for each in objects.values()} == {"lab"}
    assert (replicated["replicas"], jobset["metadata"]["labels"]["queue"]) == (2, "main")
    assert pod["nodeSelector"].items() >= {"a/b": "c", "cloud.google.com/gke-spot": "true"}.items()
    assert (container["image"], pod["serviceAccountName"]) == ("lab/jaxpt:1", "trainer")
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "disk"}
    assert container["volumeMounts"][-1]["mountPath"] == "/mnt/disk"
    annotations = replicated["template"]["spec"]["template"]["metadata"]["annotations"]
    assert annotations == {"gke-gcsfuse/volumes": "true"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run_dir=runs/here"], "run_dir: the pods do not share 'runs/here'"),
        (["run_dir=/mnt/../tmp/run", "--volume=disk:/mnt"], "run_dir: the pods do not share"),
        (["data.sources=/mnt2/text", "--volume=disk:/mnt"], "data.sources.main: the pods"),
        (["--type=v9-8"], "The chips: v4, v5e"),
        (["--type=v6e-12"], "the sizes known for v6e"),
        (["--type=h100-12"], "whole nodes of 8"),
        (["--type=h100-16", "--slices=2"], "--slices is for TPUs"),
        (["--type=v6e-4", "--slices=2"], "only slices of several nodes"),
        (["--type=v5p-8", "--slices=2"], "only slices of several nodes"),
        (["--slices=0"], "Give a whole number"),
        (["--name=First"], "Give lower-case letters"),
        (["--name", "n" * 49], "Shorten it by 2"),
        (["--volume=disk:/dev/shm"], "that folder is taken"),
        (["--volume=/mnt"], "Give CLAIM:/FOLDER"),
        (["--selector=pool"], "Give KEY=VALUE"),
        (["--env=LAPTOP_UNSET"], "an exported variable"),
        (["--sport"], "unrecognized arguments: --sport"),
    ],
)
def test_a_mistake_is_refused(gke, arguments, message):
    assert message in gke(*RUN, *arguments, status=2)


def test_another_action_prints_its_commands_and_takes_no_option_of_run(gke):
    lines = gke("stop", "--name=first", "--context=lab", "--dry-run").splitlines()

    assert [line.split()[1] for line in lines] == ["get", "delete", "delete"]
    assert all(line.endswith(" --context=lab") for line in lines)
    assert "--spot" in gke("stop", "--name=first", "--spot", status=2)


@pytest.mark.parametrize("status", [0, 1, 2, 75])
def test_a_pod_ends_as_its_trainer_does(cloud, start_pod, status):
    cloud.finish(start_pod(str(status)), status)


def test_a_pod_passes_sigterm_on_and_waits_for_the_save(cloud, start_pod):
    pod = start_pod("never", ON_SIGTERM="7")
    cloud.see(pod, "attempt 1")

    pod.terminate()

    assert "host 0 saved" in cloud.finish(pod, 7)


@pytest.mark.parametrize(
    ("restarts", "variables", "delays", "status"),
    [
        (0, {"FAILED_STARTS": "9"}, [], 0),
        (1, {"FAILED_STARTS": "9"}, ["0.001"], 0),
        (50, {"FAILED_STARTS": "0"}, [], 0),
        (50, {"FAILED_STARTS": "6"}, ["0.032"], 0),
        (50, {"FAILED_STARTS": "7"}, [], 1),
        (50, {"STATUS_FAILS": "75"}, ["0.001"], 0),
        (7, {"STATUS_FAILS": "2"}, [], 1),
    ],
)
def test_a_pod_backs_off_and_gives_up_by_this_jobsets_failed_starts(
    cloud, start_pod, restarts, variables, delays, status
):
    output = cloud.finish(start_pod("0", restarts, **variables), status)

    assert re.findall(r"again in (\S+) s", output) == delays
    assert len(cloud.starts()) == (status == 0)


def test_a_pod_whose_image_has_no_jaxpt_tries_the_install_again(cloud, start_pod):
    (cloud.folder / "bin/jaxpt").unlink()
    bare = {"PATH": f"{cloud.folder / 'bin'}:/usr/bin:/bin", "JAXPT_RESTARTS": "1"}

    output = cloud.finish(start_pod("0", INSTALL_FAILS="1", **bare), 1)

    assert output.count("could not be installed") == 2 and "giving up" in output
