"""`pytest -m gpu`, on a machine with an NVIDIA GPU."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpt.devices.chips import identify
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.kernels.choice import Kernel
from jaxpt.model.compute import Compute
from tests import commands, toy
from tests.kernels.reference import packed_inputs, value_and_gradients, worst_error

pytestmark = pytest.mark.gpu

SMALL = ["model.heads=4", "model.kv_heads=2", "model.width=256", "data.seq_len=512", "log.every=1"]


@pytest.fixture(autouse=True)
def chip():
    chip = identify(jax.devices())
    assert chip.platform == "gpu", "JAX sees no GPU"
    return chip


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("slots", "lengths"),
    [
        (8, [[100, 1, 411], [512], [64] * 8]),
        (32, [[16] * 32, [511, 1], [2] * 31 + [450]]),
        (None, [[8] * 64, [512]]),
        (16, [[5000, 3000, 192]]),
        (None, [[5000, 3000, 192]]),
    ],
    ids=["packed", "every slot", "short documents", "long, packed", "long, dense"],
)
def test_cudnn_matches_attention_by_document_in_value_and_gradient(chip, slots, lengths, causal):
    if slots and chip.capability < 9:
        pytest.skip("the packed kernel needs Hopper")
    inputs = packed_inputs(lengths, heads=6, kv_heads=2, size=64, dtype=jnp.bfloat16)
    kernel, mesh = Kernel("cudnn", slots=slots), make_mesh(MeshShape(), jax.devices()[:1])

    def both(q, k, v, cotangent, segments):
        attend = functools.partial(kernel, segments_BT=segments, causal=causal)
        return value_and_gradients(attend, q, k, v, cotangent)

    found = Compute("bfloat16").jit(mesh, both, in_shardings=placed(mesh))(*inputs)
    assert worst_error(found, inputs, causal) < 2e-2


def test_the_fast_path_follows_the_float32_loss_curve_on_real_text(tmp_path):
    keys = [*SMALL, "train.steps=300", "optimizer.lr=3e-3"]
    toy.train("tiny", *keys, f"run_dir={tmp_path}/fast", "compute.attention=cudnn")
    toy.train("tiny", *keys, f"run_dir={tmp_path}/exact", "compute.dtype=float32")

    fast, exact = (np.array(toy.losses(tmp_path / name)) for name in ("fast", "exact"))
    np.testing.assert_allclose(fast[:10], exact[:10], rtol=5e-3)
    np.testing.assert_allclose(
        fast.reshape(-1, 20).mean(1), exact.reshape(-1, 20).mean(1), rtol=2e-2
    )


def test_deterministic_runs_and_a_resumed_one_have_the_same_bits(tmp_path):
    keys = [*SMALL, "train.steps=40", "checkpoint.every=20", "compute.deterministic=true"]
    first, second = tmp_path / "first", tmp_path / "second"
    for run in (first, second):
        no_cache = commands.environment(JAX_ENABLE_COMPILATION_CACHE="false")
        commands.jaxpt("train", "tiny", *keys, f"run_dir={run}", env=no_cache)
    toy.assert_identical(second, first)

    shutil.rmtree(second / "checkpoints/40")
    commands.jaxpt("train", second)
    toy.assert_identical(second, first)
