import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpt
from jaxpt.devices.chips import CHIPS, Chip, compiler_options
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.kernels import cudnn, splash
from jaxpt.kernels.choice import Kernel, choose_kernel
from jaxpt.model.compute import Compute
from tests.kernels.reference import packed_inputs, value_and_gradients, worst_error

CPU, H100, A100, V6E = (
    Chip("cpu", "cpu", 0),
    CHIPS["H100"],
    CHIPS["NVIDIA A100"],
    CHIPS["TPU v6 lite"],
)


def run_kernel(kernel, inputs, causal):
    def both(q, k, v, cotangent, segments):
        attend = functools.partial(kernel, segments_BT=segments, causal=causal)
        return value_and_gradients(attend, q, k, v, cotangent)

    mesh = make_mesh(MeshShape(1, 2, 2), jax.devices()[:4])
    return Compute().jit(mesh, both, in_shardings=placed(mesh))(*inputs)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("name", ["xla", "splash"])
def test_a_kernel_matches_attention_by_document_in_value_and_gradient(monkeypatch, name, causal):
    monkeypatch.setattr(splash, "attend", functools.partial(splash.attend, interpret=True))
    inputs = packed_inputs([[100, 1, 283], [384]])
    assert worst_error(run_kernel(Kernel(name), inputs, causal), inputs, causal) < 1e-5


def test_the_plain_kernel_in_bfloat16_is_within_its_rounding():
    inputs = packed_inputs([[100, 1, 283], [384]], dtype=jnp.bfloat16)
    assert worst_error(run_kernel(Kernel(), inputs, causal=True), inputs, causal=True) < 1e-2


@pytest.mark.parametrize("lengths", [[5000, 3000, 192], [1, 2] * 6], ids=["long", "short"])
def test_the_plain_kernel_keeps_its_mask_at_the_extremes(lengths):
    *arrays, segments = inputs = packed_inputs([lengths], heads=1, kv_heads=1, size=8)
    attend = functools.partial(Kernel(), segments_BT=segments, causal=True)
    found = value_and_gradients(attend, *arrays)

    assert worst_error(found, inputs, causal=True) < 1e-5


def test_without_document_masks_a_row_is_one_document():
    inputs = packed_inputs([[5, 11], [16]])
    found = run_kernel(Kernel(masks_documents=False), inputs, causal=True)

    assert worst_error(found, inputs, causal=True) > 0.1
    assert worst_error(found, (*inputs[:4], 0 * inputs[4]), causal=True) < 1e-5


def test_cudnn_is_given_each_documents_length_and_start():
    lengths, starts = cudnn.document_table(jnp.array([[0, 0, 1, 2, 2, 2], [0] * 6]), slots=3)
    assert lengths.tolist() == [[2, 1, 3], [6, -1, -1]]
    assert starts.tolist() == [[0, 2, 3, -1], [0, -1, -1, -1]]


def test_grouped_keys_are_packed_only_where_jax_gives_them_their_own_stride():
    from jax._src.cudnn.fused_attention_stablehlo import _fix_seqlen_offsets

    lengths, starts = cudnn.document_table(jnp.array([[0, 0, 1, 1]]), slots=2)
    query, key = np.zeros((1, 4, 6, 8)), np.zeros((1, 4, 2, 8))
    key_starts = _fix_seqlen_offsets(lengths, lengths, starts, starts, query, key)[3]
    assert (key_starts[0, 1] == 2 * 2 * 8) == cudnn._PACKS_GROUPED_KEYS


def test_only_one_file_imports_a_private_part_of_jax():
    files = Path(jaxpt.__file__).parent.rglob("*.py")
    private = [file.name for file in files if re.search(r"\._src\b", file.read_text())]
    assert private == ["cudnn.py"]


def choose(chip, request="auto", **changes):
    usual = {"dtype": "bfloat16", "seq_len": 2048, "head_size": 64, "masks_documents": True}
    return choose_kernel(request, chip, **usual | {"deterministic": False} | changes)


@pytest.mark.parametrize(
    ("chip", "changes", "name", "ladder", "reason"),
    [
        (CPU, {}, "xla", (), "CPU"),
        (V6E, {}, "splash", (), "TPU"),
        (V6E, {"seq_len": 64}, "xla", (), "multiple of 128, not 64"),
        (H100, {}, "cudnn", (8, 16, 32), "packed"),
        (H100, {"masks_documents": False}, "cudnn", (), "no document mask"),
        (H100, {"deterministic": True}, "cudnn", (), "same bits"),
        (H100, {"dtype": "float32"}, "xla", (), "bfloat16"),
        (H100, {"head_size": 60}, "xla", (), "not 60"),
        (A100, {}, "cudnn", (), "Hopper"),
    ],
)
def test_auto_chooses_a_kernel_and_says_why(chip, changes, name, ladder, reason):
    kernel = choose(chip, **changes)
    assert (kernel.name, kernel.ladder) == (name, ladder)
    assert reason in kernel.reason


@pytest.mark.parametrize(("chip", "request_"), [(CPU, "cudnn"), (H100, "splash")])
def test_a_request_that_cannot_be_met_is_an_error(chip, request_):
    with pytest.raises(jaxpt.UserError, match=f"compute.attention: {request_} needs"):
        choose(chip, request_)


def test_a_batch_takes_the_fewest_slots_that_hold_it():
    assert [choose(H100).slots_for(n) for n in (1, 8, 9, 32, 33)] == [8, 8, 16, 32, None]


def test_the_users_own_compiler_flags_win(monkeypatch):
    assert compiler_options(H100, 8, deterministic=False) == {"xla_gpu_enable_triton_gemm": False}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert compiler_options(H100, 8, deterministic=False) == {}


@pytest.mark.end_to_end
@pytest.mark.parametrize("chip", [CPU, H100])
def test_this_jax_knows_our_compiler_options(chip):
    assert (options := compiler_options(chip, 1, deterministic=True))
    assert jax.jit(lambda x: x + 1).lower(1).compile(options)(1) == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        jax.jit(lambda x: x + 1).lower(1).compile({"xla_gpu_no_such_thing": True})
