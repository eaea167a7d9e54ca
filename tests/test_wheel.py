"""The package as a user gets it."""

import subprocess
import sys

import pytest

from tests import commands


@pytest.mark.release
def test_from_a_wheel_tiny_trains_in_any_folder_with_no_network(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, commands.ROOT], check=True, capture_output=True)
    (tmp_path / "elsewhere").mkdir()

    def offline(*arguments):
        return subprocess.check_output(
            ["unshare", "--map-root-user", "--net", sys.executable, *arguments],
            cwd=tmp_path / "elsewhere",
            env=commands.environment(PYTHONPATH=str(tmp_path / "site")),
            text=True,
        )

    where = offline("-c", "from jaxpt.config.recipes import recipes; print(recipes()['tiny'])")
    assert where.strip() == str(tmp_path / "site/jaxpt/configs/tiny.yaml")
    said = offline("-m", "jaxpt", "train", "tiny", "train.steps=2", "model.layers=1")
    assert said.startswith("Finished 2 steps in runs/tiny")
