"""Whatever kernel is chosen, cuDNN has a plan for it."""

import dataclasses
import itertools
import re

import jax
import pytest

from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.kernels.choice import choose_kernel
from jaxpt.kernels.kernel import Kernel, Mask
from tests.gpu_compile import offline

pytestmark = pytest.mark.gpu_compile


def compile_attention(kernel, causal=True, window=None, rows=2, heads=4, kv_heads=2):
    gpu = placed(make_mesh(MeshShape(), offline.machine(f"{kernel.chip.name}-1").devices))
    shape = (rows, kernel.seq_len)
    q, k = (
        jax.ShapeDtypeStruct((*shape, n, kernel.head_size), "bfloat16", sharding=gpu)
        for n in (heads, kv_heads)
    )

    def gradients(q, k, v, segments):
        y, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, Mask(causal, window, segments)), q, k, v)
        return pull_back(y)

    flags = offline.FLAGS | {"xla_gpu_exclude_nondeterministic_ops": kernel.deterministic}
    segments = jax.ShapeDtypeStruct(shape, "int32", sharding=gpu)
    return jax.jit(gradients).lower(q, k, k, segments).compile(flags).as_text()


def work(chip, **changes):
    usual = {"dtype": "bfloat16", "seq_len": 256, "head_size": 64}
    return Kernel(chip=offline.machine(f"{chip}-1").chip, **usual | changes)


@pytest.mark.parametrize(
    ("chip", "changes"),
    [
        ("b200", {"head_size": 256}),
        ("rtxpro6000", {"head_size": 136}),
        ("b200", {"deterministic": True}),
    ],
)
def test_what_would_crash_in_cudnn_is_given_to_another_kernel(chip, changes):
    asked = work(chip, **changes)

    with pytest.raises(jax.errors.JaxRuntimeError):
        compile_attention(dataclasses.replace(asked, name="cudnn"))
    assert choose_kernel("auto", asked).name == "xla"


def test_the_widest_head_compiles_on_an_h100_packed_and_with_a_window():
    kernel = dataclasses.replace(choose_kernel("auto", work("h100", head_size=256)), capacity=8)
    assert re.search(r'"sliding_window_length": ?100', compile_attention(kernel, window=100))


@pytest.mark.parametrize("chip", ["a100", "b200"])
@pytest.mark.parametrize("masks", [True, False])
def test_a_window_reaches_cudnn_with_a_dense_mask_and_with_none(chip, masks):
    kernel = choose_kernel("auto", work(chip, masks_documents=masks))
    found = re.findall(r'"sliding_window_length": ?(\d+)', compile_attention(kernel, window=100))
    assert found == ["100", "100"]


@pytest.mark.release
@pytest.mark.parametrize("chip", offline.DESCRIBED_AS)
@pytest.mark.parametrize(
    ("head_size", "seq_len", "causal"),
    [(8, 2, True), (72, 130, False), (128, 1000, True), (136, 64, False), (256, 256, True)],
)
def test_no_choice_crashes_at_the_edges_of_what_it_takes(chip, head_size, seq_len, causal):
    for masks, deterministic in itertools.product([True, False], repeat=2):
        keys = {"masks_documents": masks, "deterministic": deterministic}
        kernel = choose_kernel("auto", work(chip, head_size=head_size, seq_len=seq_len, **keys))
        for capacity in (*kernel.capacities[-1:], None) if kernel.name == "cudnn" else ():
            text = compile_attention(dataclasses.replace(kernel, capacity=capacity), causal)
            assert "fmha" in text
