"""The real step, compiled by libtpu for TPUs that are not there, with no network."""

import json
import math
import re
import subprocess
import sys

import pytest

from tests import commands

pytestmark = pytest.mark.tpu

SMALL = ["tiny", "model.layers=2", "model.width=256", "data.seq_len=256", "train.batch_size=32"]
SMALL += ["tokenizer.vocab_size=3200", "model.kv_heads=2"]


def check(tmp_path, target, *arguments, status=0):
    """What `jaxpt check` found, and the text of the program that it compiled."""
    script = (
        "import pathlib, sys; from jaxpt.cli import main; from jaxpt.job import summary;"
        "count = summary.collectives;"
        "keep = pathlib.Path('program').write_text;"
        "summary.collectives = lambda program: keep(program.as_text()) and count(program);"
        "main()"
    )
    command = [sys.executable, "-c", script, "check", *arguments, "--target", target]
    result = subprocess.run(
        ["unshare", "--map-root-user", "--net", *command, "--no-data", "--json"],
        cwd=tmp_path,
        env=commands.environment(JAX_OPTIMIZATION_LEVEL="O0", TF_CPP_MIN_LOG_LEVEL="0"),
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stderr
    assert "rematerialization" not in result.stderr
    found = json.loads(result.stdout)
    if status:
        return found, result.stderr
    assert (found["memory_from"], found["attention"]) == ("compiler", "splash"), result.stderr
    program = (tmp_path / "program").read_text()
    assert "tpu_custom_call" in program and "splash" in program
    return found, program


@pytest.mark.parametrize(
    ("target", "override", "mesh"),
    [
        ("v5e-16", "mesh.tensor=2", [1, 8, 2]),
        ("v5p-16", "model.family=bert", [1, 8, 1]),
        ("v6e-4", "train.micro_batch_size=2", [1, 4, 1]),
        ("2xv5e-16", "optimizer.name=adamw", [2, 16, 1]),
        ("v4-16", "data.mask_documents=false", [1, 8, 1]),
        ("tpu7x-8", "compute.remat=full", [1, 8, 1]),
    ],
)
def test_a_small_model_compiles_with_our_flags(tmp_path, target, override, mesh):
    found, _ = check(tmp_path, target, *SMALL, override)

    assert list(found["mesh"].values()) == mesh and found["fits"]
    assert found["collectives"]["all-gather"] > 0
    assert ("send" in found["collectives"]) == target.startswith("2x")
    shrunk_by = found["checkpoint_bytes"] / found["compiled_argument_bytes"]
    assert shrunk_by > 0.75 * mesh[1] * mesh[2]


def test_llama_8b_fits_a_v6e_256_and_never_holds_all_logits(tmp_path):
    found, program = check(tmp_path, "v6e-256", "llama-8b")

    assert (
        found["fits"] and found["compiled_argument_bytes"] < 1.1 * found["checkpoint_bytes"] / 256
    )
    logits = re.findall(r"\[((?:\d+,)+)128256\]", program)
    tokens = {math.prod(map(int, shape.split(",")[:-1])) for shape in logits} - {4096, 16}
    assert tokens and max(tokens) <= 1100 < found["micro_batch_size"] * 8192


def test_the_compiler_refuses_what_does_not_fit_and_the_fix_is_named(tmp_path):
    keys = [
        "model.layers=12",
        "compute.remat=none",
        "train.micro_batch_size=4",
        "optimizer.name=adamw",
    ]
    found, said = check(tmp_path, "v5e-16", "llama-1b", *keys, status=2)
    assert not found["fits"] and "Compiling the step" in said
    assert "it fits with train.micro_batch_size=auto" in said
