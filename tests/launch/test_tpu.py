"""The launcher's decisions, with stand-ins for gcloud and for the trainer."""

import re
import signal

import psutil
import pytest

from jaxpt.config.load import load
from tests.launch.cloud import wait_for

RUN = ("run", "--type", "v5p-16", "tiny", "run_dir=gs://bucket/run")


def test_a_run_starts_once_on_every_host_of_every_slice_with_its_arguments_as_typed(cloud):
    prompts = """eval.prompts=["it's  $HOME", "`id` \\"玫瑰\\" 🌹; *"]"""
    secret = "a 'b' $(c)"
    options = ["--slices=2", "--spot", "--env", "LAPTOP_SECRET", "--create-flag", "--network=a b"]
    options += ["--type=v5e-8", "--tunnel-through-iap", "eval.tasks=[hellaswag]"]

    output = cloud.launch(*RUN, prompts, *options, ENDINGS="0", LAPTOP_SECRET=secret)

    shipped = load(cloud.folder / "pod/host1/jaxpt-launch/checkout/config.json")
    assert shipped.eval.prompts == ("it's  $HOME", '`id` "玫瑰" 🌹; *')
    assert shipped.data.cache_dir == "gs://bucket/run/cache"
    assert cloud.starts() == [[f"auto {secret}"]] * 2
    assert (cloud.folder / "installed").read_text() == 2 * "./checkout[tpu,eval]\n"
    assert output.count("host 1, attempt 1") == 1
    assert "still running and billing" in output
    [create] = cloud.commands("create")
    assert {
        "--accelerator-type=v5litepod-8",
        "--runtime-version=v2-alpha-tpuv5-lite",
        "--node-count=2",
        "--spot",
        "--network=a b",
        "--project=lab",
    } <= set(create)
    assert secret not in str(cloud.commands())
    reaching = cloud.commands("ssh") + cloud.commands("scp")
    assert all("--tunnel-through-iap" in words for words in reaching)
    huge_pages = "-n tee /sys/kernel/mm/transparent_hugepage/enabled always\n"
    assert (cloud.folder / "sudo").read_text() == 2 * huge_pages


def test_secrets_reach_the_hosts_in_files_that_only_their_owner_can_read(cloud):
    url = "https://me:SECRET@host/a.txt"
    options = ["--env=LAPTOP_SECRET", f"data.sources={url}"]

    output = cloud.launch(*RUN, *options, ENDINGS="0", LAPTOP_SECRET="SECRET")
    output += cloud.launch(*RUN, *options, "--dry-run", LAPTOP_SECRET="SECRET")
    output += cloud.launch("stop", options[1], status=2)

    assert "SECRET" not in output + str(cloud.commands())
    home = cloud.folder / "pod/host0"
    checkout = home / "jaxpt-launch/checkout"
    assert load(checkout / "config.json").data.sources["main"].path == url
    assert [path.stat().st_mode & 0o077 for path in (checkout, home / "jaxpt.tar.gz")] == [0, 0]
    files = [path for path in home.rglob("*") if path.is_file() and not path.is_symlink()]
    assert all(checkout in path.parents for path in files if b"SECRET" in path.read_bytes())


def test_a_preempted_tpu_is_replaced_and_the_run_resumes(cloud):
    launcher = cloud.start(*RUN, ENDINGS="never 0")
    cloud.see(launcher, "host 1, attempt 1")

    cloud.take_away()

    assert "The run has finished" in cloud.finish(launcher)
    assert (len(cloud.commands("delete")), len(cloud.commands("create"))) == (1, 2)


def test_after_one_host_dies_all_start_again_on_the_same_tpu(cloud):
    output = cloud.launch(*RUN, ENDINGS="never 0", HOST0_ENDINGS="134 0")

    assert "hosts: 1 exited 134, 1 running" in output
    assert [len(starts) for starts in cloud.starts()] == [2, 2]
    assert len(cloud.commands("create")) == 1


@pytest.mark.parametrize("status", [1, 2])
def test_divergence_or_a_config_error_on_any_host_is_not_retried(cloud, status):
    output = cloud.launch(*RUN, ENDINGS=str(status), HOST0_ENDINGS="never", status=status)

    assert [len(starts) for starts in cloud.starts()] == [1, 1]
    assert "host 0 saved" in output
    assert "still running and billing" in output


@pytest.mark.parametrize(
    "fault", [{"ENDINGS": "134 75 137"}, {"INSTALL_FAILS": "1"}, {"GRANTED": "FAILED"}], ids=str
)
def test_failures_in_a_row_are_backed_off_from_and_then_end_the_launch(cloud, fault):
    output = cloud.launch(*RUN, status=1, JAXPT_RESTARTS="2", **fault)

    assert re.findall(r"Trying again in (\S+) s", output) == ["0.05", "0.1"]
    assert "3 failures in a row" in output


def test_restarts_go_on_for_as_long_as_they_bring_new_checkpoints(cloud):
    output = cloud.launch(*RUN, ENDINGS="139 +75 +135 75", JAXPT_RESTARTS="1", status=1)

    assert [len(starts) for starts in cloud.starts()] == [4, 4]
    assert "giving up" in output


def test_hosts_that_are_away_are_waited_for_however_many_tries_that_takes(cloud):
    (cloud.folder / "away.1").touch()
    launcher = cloud.start(*RUN, "--slices=2", ENDINGS="0", JAXPT_RESTARTS="0")
    wait_for(lambda: launcher.poll() or launcher.output.read_text().count("Asking again") > 3)
    assert "Could not prepare all 2 nodes" in launcher.output.read_text()
    assert cloud.starts() == []

    (cloud.folder / "away.1").unlink()

    cloud.finish(launcher)
    assert [len(starts) for starts in cloud.starts()] == [1] * 4


def test_a_run_has_not_finished_until_every_host_says_so(cloud):
    launcher = cloud.start(*RUN, ENDINGS="never", HOST0_ENDINGS="0", JAXPT_AWAY_SECONDS="1")
    cloud.see(launcher, "host 1, attempt 1")

    (cloud.folder / "mute.1").touch()

    output = cloud.finish(launcher, status=1)
    assert "Only 1 of 2 hosts answered" in output and "not answered for 1 s" in output
    assert "hosts: 1 exited 0" in cloud.launch("status", status=1)
    (cloud.folder / "away.0").touch()
    assert "Could not prepare" in cloud.launch("stop", status=1)


def test_hosts_that_come_back_with_new_disks_are_set_up_again(cloud):
    launcher = cloud.start(*RUN, ENDINGS="never 0")
    cloud.see(launcher, "host 1, attempt 1")
    (cloud.folder / "away.0").touch()
    cloud.see(launcher, "Asking again")

    home = cloud.folder / "pod/host1"
    psutil.Process(int((home / "jaxpt-launch/attempt/pid").read_text())).kill()
    home.rename(cloud.folder / "old disk")
    home.mkdir()
    (cloud.folder / "away.0").unlink()

    assert "hosts: 1 idle, 1 running" in cloud.finish(launcher)


@pytest.mark.parametrize(("kind", "hosts"), [("v6e-16", 4), ("v4-16", 2)])
def test_a_slice_has_the_hosts_that_google_gives_it(cloud, kind, hosts):
    (cloud.folder / "mute.0").touch()

    launcher = cloud.start(*RUN, "--type", kind)

    cloud.see(launcher, f"Only {hosts - 1} of {hosts} hosts answered")


def test_a_second_run_joins_the_first_and_a_stopped_run_is_not_restarted(cloud):
    first = cloud.start(*RUN, ENDINGS="never")
    cloud.see(first, "host 1, attempt 1")
    first.send_signal(signal.SIGTERM)
    first.wait()
    assert "still running and billing" in first.output.read_text()

    second = cloud.start(*RUN)
    cloud.see(second, "going already")
    assert "another config" in cloud.launch(*RUN, "seed=5", status=2)
    assert "exists as 1xv5p-16" in cloud.launch(*RUN, "--type=v6e-8", status=2)
    assert "hosts: 2 running" in cloud.launch("status")
    cloud.launch("stop")

    assert "was stopped" in cloud.finish(second, status=143)
    assert "host 1, attempt 1\nhost 1 saved" in cloud.launch("logs")
    assert [len(starts) for starts in cloud.starts()] == [1, 1]
    assert len(cloud.commands("create")) == 1


def test_a_tpu_that_a_person_deletes_is_not_replaced(cloud):
    launcher = cloud.start(*RUN, ENDINGS="never")
    cloud.see(launcher, "host 1, attempt 1")

    cloud.take_away(initiator="USER")

    assert "was deleted" in cloud.finish(launcher, status=1)
    assert len(cloud.commands("create")) == 1


def test_delete_removes_only_the_tpu_that_it_names(cloud):
    cloud.launch(*RUN, name="pod-2", ENDINGS="0")

    assert "There is no pod in" in cloud.launch("delete", status=2)
    assert (cloud.folder / "pod-2").exists()
    assert "billing" not in cloud.launch("delete", name="pod-2")
    assert not (cloud.folder / "pod-2").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run_dir=runs/here"], "run_dir: the TPU's hosts do not share 'runs/here'"),
        (["data.sources=/mnt2/text", "--shared=/mnt"], "data.sources.main: the TPU's hosts"),
        (["tokenizer.path=bin"], "tokenizer.path: the TPU's hosts"),
        (["distill.teacher=bin"], "distill.teacher: the TPU's hosts"),
        (["model.layrs=3"], "unknown key"),
        (["--type=tpu7x-8"], "Give a --type"),
        (["--slices=two"], "Give a whole number"),
        (["--name=*"], "Give a --name"),
        (["--env", "LAPTOP_UNSET"], "an exported variable"),
        (["--internal-ip", "--tunnel-through-iap"], "not both"),
        (["--sport"], "--sport is not an option"),
        (["--zone"], "--zone needs a value"),
    ],
)
def test_a_mistake_is_refused_before_gcloud_is_called(cloud, arguments, message):
    assert message in cloud.launch(*RUN, *arguments, status=2)
    assert cloud.commands() == []


def test_an_option_of_run_is_not_ignored_by_another_action(cloud):
    assert "--spot: only run takes this" in cloud.launch("delete", "--spot", status=2)


@pytest.mark.parametrize(
    ("arguments", "verbs"),
    [
        (RUN, ["list", "create", "scp", "ssh", "ssh", "ssh"]),
        (["stop"], ["list", "ssh"]),
        (["delete"], ["list", "delete"]),
    ],
)
def test_a_dry_run_prints_the_commands_and_runs_none(cloud, arguments, verbs):
    lines = cloud.launch(*arguments, "--dry-run").splitlines()

    assert [line.split()[4] for line in lines if line.startswith("gcloud ")] == verbs
    assert cloud.commands() == []
