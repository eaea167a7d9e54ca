import os
import sys

import pytest
import typer

from jaxpt import __main__, cli
from tests import commands


@pytest.mark.skipif(sys.platform != "linux", reason="huge pages are glibc's")
@pytest.mark.parametrize(
    ("argv", "variables", "restarts"),
    [
        (["/bin/jaxpt", "train", "tiny"], {}, True),
        (["/bin/jaxpt", "sample", "runs/tiny"], {}, False),
        (["own_script.py", "train", "tiny"], {}, False),
        (["/bin/jaxpt", "train", "tiny"], {"JAX_PLATFORMS": "cuda"}, False),
        (["/bin/jaxpt", "train", "tiny"], {"GLIBC_TUNABLES": ""}, False),
    ],
)
def test_only_our_own_training_on_a_cpu_restarts_with_huge_pages(
    monkeypatch, argv, variables, restarts
):
    asked = []
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": "cpu"} | variables)
    monkeypatch.setattr(os, "execve", lambda *call: asked.append(call[-1]["GLIBC_TUNABLES"]))
    monkeypatch.setattr(cli, "main", lambda: None)

    __main__.main()

    assert asked == ["glibc.malloc.hugetlb=1"] * restarts


def test_an_export_leaves_the_accelerator_to_the_trainer(finished, tmp_path):
    held = commands.environment(
        JAX_PLATFORMS="unavailable"
    )  # JAX raises if it is asked to open it.

    out = tmp_path / "model.gguf"
    said = commands.jaxpt("export", finished, "--format", "gguf", "--out", out, env=held).stderr

    assert said.startswith(f"Converting {finished} at step 12 to gguf.\n")
    assert out.read_bytes().startswith(b"GGUF")


def test_only_the_commands_that_run_a_model_may_open_the_accelerator(monkeypatch):
    platforms = {}
    monkeypatch.setattr(cli, "_quieten_libraries", lambda: None)
    for name in typer.main.get_command(cli.app).commands:
        monkeypatch.setattr(sys, "argv", ["jaxpt", name, "--help"])
        monkeypatch.setenv("JAX_PLATFORMS", "tpu")
        with pytest.raises(SystemExit):
            cli.main()
        platforms[name] = os.environ["JAX_PLATFORMS"]

    on_the_cpu = {name for name in platforms if platforms[name] == "cpu"}
    assert on_the_cpu >= {"export", "convert", "prepare", "show", "status", "report", "tokenizer"}
    assert on_the_cpu.isdisjoint({"train", "sweep", "plan", "check", "bench", "eval", "sample"})


def test_a_command_that_runs_out_of_memory_says_so_in_a_line(monkeypatch, messages):
    def sample(**_):
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2 GiB")

    monkeypatch.setattr(cli, "app", sample)
    monkeypatch.setattr(cli, "_quieten_libraries", lambda: None)
    with pytest.raises(SystemExit, match="1"):
        cli.main()

    assert "Out of memory. End what else" in messages.text and "Traceback" not in messages.text
