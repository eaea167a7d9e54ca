import os
import sys

import pytest

from jaxpt import __main__, cli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="huge pages are glibc's")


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
