"""Every command outside the how-tos is run at a small size, or says what it needs."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import commands, toy
from tests.commands import ROOT, public_data
from tests.docs.console import REFERENCE, steps_of

# The toy run's steps and sizes, in place of a real one's.
SMALLER = {
    "checkpoints/8000": "checkpoints/8",
    "=9000": "=12",
    "decay_steps=1000": "decay_steps=4",
    "8312, 8313": "10, 11",
    "=8192": "=64",
    "batch_size=64": "batch_size=4",
    "=200M": "=512",
    "--limit 500": "--limit 4",
}
OF_A_RECIPE = ["train.steps=2", "model.layers=1", "eval.max_tokens=64", "eval.prompts=[]"]


def is_run(command):
    return command.startswith(("jaxpt ", "llama-", "launch/")) and "# needs " not in command


@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.name)
def test_a_command_that_is_not_run_here_says_what_it_needs_or_names_what_exists(page):
    """The make targets, the installs and the benchmarks are the project's checks themselves."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installs = [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]
    for command, _ in steps_of(page):
        match shlex.split(command, comments=True):
            case _ if is_run(command) or "# needs " in command:
                pass
            case ["make", target]:
                assert target in targets
            case ["pip", "install", what]:
                assert what in installs
            case ["python", script, *_] if script.startswith("benchmarks/"):
                assert (ROOT / script).is_file()
            case [_, ".venv/bin/pytest", tests, *_]:
                assert (ROOT / tests).exists()
            case _:
                pytest.fail(f"no test runs: {command}")


@pytest.fixture(scope="module")
def what_the_pages_assume(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ("latin", "books", "wiki"):
        shutil.copytree(public_data("latin/vergil"), folder / name, copy_function=shutil.copyfile)
    (folder / "crawl").mkdir()
    (folder / "crawl/0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Gallia est."}\n'))
    (folder / "test.txt").write_text("Gallia est omnis divisa in partes tres.")
    shutil.copy(public_data("eval/arc_easy.jsonl"), folder)
    config = toy.write_config(folder)
    for run, keys in {"a": [], "b": ["seed=1"], "latin": [], "bert": ["model.family=bert"]}.items():
        toy.train(config, f"run_dir={folder}/runs/{run}", "model.kv_heads=4", *keys)
    config.write_text(config.read_text().replace("kv_heads: 2", "kv_heads: 4"))
    return folder


def commands_run(page):
    return [step.command for step in steps_of(page) if is_run(step.command)]


@pytest.mark.release
@pytest.mark.parametrize("page", list(filter(commands_run, REFERENCE)), ids=lambda page: page.name)
def test_a_pages_commands_work(page, what_the_pages_assume, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(what_the_pages_assume, tmp_path / "manual"))
    run_yaml = Path("run.yaml")
    run_yaml.write_text(re.sub("run_dir: .*", "run_dir: runs/run", run_yaml.read_text()))
    is_planned = False
    for command in commands_run(page):
        for large, small in SMALLER.items():
            command = command.replace(large, small)
        program, *words = shlex.split(command, comments=True)
        if program != "jaxpt":
            path = ROOT / program if "/" in program else commands.llama_cpp(program)
            env = commands.environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
            offline = ["unshare", "--map-root-user", "--net", path, *words]
            subprocess.run(offline, input=b"", env=env, check=True)
            continue
        if words[0] == "plan" and not is_planned:
            run_yaml.unlink()
            is_planned = True
        if words[0] == "train" and (is_planned or not Path(words[1]).exists()):
            words += OF_A_RECIPE
        with toy.on_devices(1):
            commands.invoke(*words)
