"""Whatever kernel is chosen, cuDNN has a plan for it."""

import dataclasses
import itertools
import re

import jax
import pytest

from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.kernels import cudnn
from jaxpt.kernels.attention import Kernel, choose_kernel
from tests.gpu_compile import offline
from tests.kernels.reference import attention_call

pytestmark = pytest.mark.gpu_compile


def compile_attention(kernel, causal=True, window=None, rows=2, heads=4, kv_heads=2):
    gpu = placed(make_mesh(MeshShape(), offline.machine(f"{kernel.chip.name}-1").devices))
    shape = (rows, kernel.seq_len)
    q, k = (
        jax.ShapeDtypeStruct((*shape, n, kernel.head_size), "bfloat16", sharding=gpu)
        for n in (heads, kv_heads)
    )

    def gradients(q, k, v, segments):
        y, pull_back = jax.vjp(
            lambda *qkv: kernel(*qkv, attention_call(causal, window, segments)), q, k, v
        )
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


def scratch_bytes(text):
    return max(int(size) for size in re.findall(r"u8\[(\d+)\]\S*\) custom-call", text))


@pytest.mark.parametrize(
    ("chip", "as_the_oldest_jax", "kv_heads"),
    [("h100", False, 2), ("rtxpro6000", False, 2), ("rtxpro6000", True, 4)],
)
def test_the_workspace_covers_what_cudnn_asks_for_each_document(
    monkeypatch, chip, as_the_oldest_jax, kv_heads
):
    """The oldest JAX asks on every chip what the newest still does on sm120, with keys repeated."""
    kernel = dataclasses.replace(choose_kernel("auto", work(chip, seq_len=1024)), capacity=32)
    asked = scratch_bytes(compile_attention(kernel, kv_heads=kv_heads))
    monkeypatch.setattr(cudnn, "_IS_RECENT", not as_the_oldest_jax)

    assert 1 <= cudnn.workspace(kernel, sequences=2, heads=4) / asked <= 1.2


def test_the_workspace_covers_the_masks_gradient_that_the_oldest_jax_asks_for(monkeypatch):
    kernel = choose_kernel("auto", work("a100", seq_len=2048))
    gpu = placed(make_mesh(MeshShape(), offline.machine("a100-1").devices))
    shapes = [(2, 2048, 4, 64)] * 3 + [(2, 1, 2048, 2048)]
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16", sharding=gpu) for shape in shapes]
    gradients = jax.jit(jax.grad(lambda all: cudnn.dot_product_attention(*all).sum()))
    asked = scratch_bytes(gradients.lower(arrays).compile(offline.FLAGS).as_text())
    monkeypatch.setattr(cudnn, "_IS_RECENT", False)

    assert 1 <= cudnn.workspace(kernel, sequences=2, heads=4) / (asked + 2 * 2 * 2048**2) <= 1.2


@pytest.mark.release
@pytest.mark.parametrize("chip", ["a100", "h100", "b200", "rtxpro6000"])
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
