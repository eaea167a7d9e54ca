"""The checks of `make test-gpu`, the most important first. Each prints what it measured."""

import dataclasses
import functools
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxpt.devices.chips import identify
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.kernels.attention import Kernel, choose_kernel
from jaxpt.kernels.grouped_matmul import Grouped
from jaxpt.kernels.self_test import grouped_error
from jaxpt.model.layers import Compute
from tests import commands, toy
from tests.kernels.reference import attention_call, packed_inputs, value_and_gradients, worst_error

pytestmark = pytest.mark.gpu

REHEARSAL = os.environ.get("JAX_PLATFORMS") == "cpu"
STEPS = 20 if REHEARSAL else 300
TINY = ["tiny", "model.layers=2", "model.kv_heads=2", "data.seq_len=256", "log.every=1"]


@pytest.fixture(autouse=True)
def chip():
    chip = identify(jax.devices())
    assert chip.platform == "gpu" or REHEARSAL, "JAX sees no GPU"
    return chip


@pytest.mark.parametrize(
    ("lengths", "causal"),
    [
        ([[100, 1, 411], [512], [64] * 8], True),
        ([[16] * 32, [511, 1], [2] * 31 + [450]], True),
        ([[8] * 64, [512]], True),
        ([[512]], True),
        ([[100, 1, 411], [512]], False),
        ([[5000, 3000, 192]], True),
    ],
    ids=["packed", "packed to the limit", "dense", "unmasked", "not causal", "long"],
)
def test_the_kernel_matches_attention_by_document(chip, lengths, causal):
    inputs = packed_inputs(lengths, heads=6, kv_heads=2, size=64, dtype=jnp.bfloat16)
    documents, length = max(map(len, lengths)), sum(lengths[0])
    work = Kernel(
        chip=chip, dtype="bfloat16", seq_len=length, head_size=64, masks_documents=documents > 1
    )
    kernel = choose_kernel("auto" if REHEARSAL else "cudnn", work)
    kernel = dataclasses.replace(kernel, capacity=kernel.capacity_for(documents))

    def both(q, k, v, cotangent, segments):
        attend = functools.partial(kernel, call=attention_call(causal, None, segments))
        return value_and_gradients(attend, q, k, v, cotangent)

    mesh = make_mesh(MeshShape(), jax.devices()[:1])
    found = Compute("bfloat16").jit(mesh, both, in_shardings=placed(mesh))(*inputs)
    error = worst_error(found, inputs, causal)
    print(f"{kernel.name}, capacity {kernel.capacity}: off by {error:.1e}", end=" ")
    assert error < 2e-2


def test_tiny_follows_the_float32_loss_curve_and_resumes_samples_and_exports(tmp_path):
    keys = [*TINY, f"train.steps={STEPS}", "optimizer.lr=3e-3", f"checkpoint.every={STEPS // 2}"]
    fast, exact = tmp_path / "fast", tmp_path / "exact"
    toy.train(*keys, f"run_dir={fast}", "compute.dtype=bfloat16")
    toy.train(*keys, f"run_dir={exact}", "compute.dtype=float32")
    shutil.rmtree(fast / f"checkpoints/{STEPS}")
    toy.train(fast)

    ours, right = (np.array(toy.losses(run)) for run in (fast, exact))
    print(f"last loss {ours[-1]:.3f}, and {right[-1]:.3f} in float32", end=" ")
    np.testing.assert_allclose(ours[:10], right[:10], rtol=5e-3)
    np.testing.assert_allclose(*(x.reshape(-1, 20).mean(1) for x in (ours, right)), rtol=2e-2)
    assert ours[-1] < ours[0] - 0.5

    assert commands.invoke("sample", fast, "--prompt", "The").startswith("The")
    commands.invoke("export", fast, "--format", "hf", "--out", tmp_path / "hf")
    exported = load_file(tmp_path / "hf/model.safetensors")["model.norm.weight"]
    assert exported.tolist() == toy.arrays(fast, STEPS)["params/final_norm.scale"].tolist()


def test_deterministic_runs_and_a_resumed_one_have_the_same_bits(tmp_path):
    keys = [*TINY, "train.steps=10", "checkpoint.every=5", "compute.deterministic=true"]
    first, second = tmp_path / "first", tmp_path / "second"
    no_cache = commands.environment(JAX_ENABLE_COMPILATION_CACHE="false")
    runs = [toy.start("train", *keys, f"run_dir={run}", env=no_cache) for run in (first, second)]
    for run in runs:
        said = run.communicate()[1]
        assert run.returncode == 0, said
    toy.assert_identical(second, first)

    shutil.rmtree(second / "checkpoints/10")
    commands.jaxpt("train", second)
    toy.assert_identical(second, first)


def skip_without_fp8(chip):
    if not (chip.has_fp8 or REHEARSAL):
        pytest.skip(f"the {chip.name} has no fp8")


@pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("name", ["batched", "loop"])
def test_a_grouped_product_matches_numpy(chip, name, fp8):
    if fp8:
        skip_without_fp8(chip)
    error = grouped_error(
        Grouped(name, fp8), (64, 48) if REHEARSAL else (2048, 768), "bfloat16", {}
    )
    print(f"off by {error:.1e}", end=" ")
    assert error < 1e-2


def test_experts_in_fp8_follow_the_float32_loss_curve(chip, tmp_path):
    skip_without_fp8(chip)
    keys = ["tiny-moe", *TINY[1:], f"train.steps={STEPS}", "optimizer.lr=3e-3"]
    fast, exact = tmp_path / "fast", tmp_path / "exact"
    toy.train(*keys, f"run_dir={fast}", "compute.dtype=bfloat16", "compute.matmul=fp8")
    toy.train(*keys, f"run_dir={exact}", "compute.dtype=float32", "compute.experts=loop")

    ours, right = (np.array(toy.losses(run)) for run in (fast, exact))
    print(f"last loss {ours[-1]:.3f}, and {right[-1]:.3f} in float32", end=" ")
    np.testing.assert_allclose(*(x.reshape(-1, 20).mean(1) for x in (ours, right)), rtol=2e-2)
    assert ours[-1] < ours[0] - 0.5
