"""Opening the devices, on machines that are made of a few files and a stand-in for nvidia-smi."""

import os
import subprocess
import sys

import pytest

from jaxpt.devices import machine
from tests import commands

OPEN = """
import sys, pathlib
from jaxpt.devices import machine
from jaxpt.errors import Stop
machine._SYSTEM = pathlib.Path(sys.argv[1])
try:
    print(machine.open_devices()[0].platform)
except Stop as stop:
    print(stop.status, stop)
"""
TPU = "sys/bus/pci/devices/0000:00:04.0"
FAILING_PLUGIN = {
    "jax_cuda12_plugin/__init__.py": "",
    "jax_plugins/xla_cuda12/__init__.py": "def initialize(): raise RuntimeError('driver too old')",
}


def opened(root, files, **variables):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env |= {"PYTHONPATH": f"{root}:{env.get('PYTHONPATH', '')}", "PATH": str(root), **variables}
    ended = subprocess.run(
        [sys.executable, "-c", OPEN, root], env=env, capture_output=True, text=True, check=True
    )
    assert "Traceback" not in ended.stderr
    return ended.stdout.strip()


@pytest.mark.parametrize(("variables", "status"), [({}, 1), ({"JAXPT_PROCESSES": "2"}, 75)])
def test_a_card_that_fails_to_start_stops_the_run_with_the_cause(tmp_path, variables, status):
    said = opened(tmp_path, {"dev/nvidia0": ""} | FAILING_PLUGIN, **variables)
    assert said.startswith(f"{status} This machine has an NVIDIA GPU, but JAX could not start it")
    assert "driver too old" in said


def test_joining_a_cluster_opens_no_device_before_its_share_of_memory_is_set():
    script = (
        "from jax._src import xla_bridge; from jaxpt.devices import hosts;"
        "hosts.join(); print(xla_bridge.backends_are_initialized())"
    )
    (env,) = commands.cluster_environments(hosts=1)
    assert subprocess.check_output([sys.executable, "-c", script], env=env).strip() == b"False"


@pytest.mark.parametrize(
    ("files", "extra"),
    [
        ({"dev/nvidia3": ""}, "cuda"),
        ({f"{TPU}/vendor": "0x1ae0\n", f"{TPU}/device": "0x0063\n"}, "tpu"),
    ],
)
def test_a_plain_install_beside_an_accelerator_names_the_extra(tmp_path, files, extra):
    said = opened(tmp_path, files)
    assert said.startswith("2 ") and f"'.[{extra}]'" in said and "JAX_PLATFORMS=cpu" in said


@pytest.mark.parametrize("variables", [{"JAX_PLATFORMS": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_the_cpu_is_taken_when_it_is_asked_for(tmp_path, variables):
    googles_network_card = {f"{TPU}/vendor": "0x1ae0\n", f"{TPU}/device": "0x0042\n"}
    assert opened(tmp_path, {"dev/nvidia0": ""} | googles_network_card, **variables) == "cpu"


@pytest.mark.parametrize(
    ("answer", "least_gib", "most_gib"),
    [("24576, 24200", 21.5, 21.7), ("24576, 20480", 17, 19), ("[N/A], [N/A]", 21.5, 21.7)],
    ids=["idle", "driving a desktop", "sharing the host's memory"],
)
def test_jax_takes_only_what_is_free_of_a_24_gib_card(
    monkeypatch, tmp_path, answer, least_gib, most_gib
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)

    machine.prepare_runtime()

    assert least_gib < 24 * float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) < most_gib
