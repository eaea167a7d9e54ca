import dataclasses

import jax
import numpy as np
import pytest

from jaxpt import load_config
from jaxpt.devices.chips import Chip
from jaxpt.devices.machine import Machine
from jaxpt.errors import RunError
from jaxpt.job import wiring
from jaxpt.job.plan import plan
from jaxpt.kernels import xla
from jaxpt.kernels.attention import Kernel
from jaxpt.kernels.self_test import attention_error, awkward_segments
from jaxpt.model.layers import Compute
from tests.kernels.reference import attention_call

RIGHT = xla.attend
KERNEL = Kernel(dtype="bfloat16", seq_len=300, head_size=8)


def leaks_across_documents(q, k, v, mask, kernel):
    return RIGHT(q, k, v, attention_call(True), kernel)


def has_no_gradient_for_keys(q, k, v, mask, kernel):
    return RIGHT(q, jax.lax.stop_gradient(k), v, mask, kernel)


def is_not_a_number_when_packed(q, k, v, mask, kernel):
    return RIGHT(q, k, v, mask, kernel) * (np.nan if kernel.capacity else 1)


def test_a_right_kernel_passes_with_the_error_of_its_rounding():
    assert (
        1e-3 < attention_error(KERNEL, attention_call(causal=True), grouped=True, options={}) < 1e-2
    )


@pytest.mark.parametrize("wrong", [has_no_gradient_for_keys, is_not_a_number_when_packed])
def test_a_wrong_gradient_or_a_wrong_variant_is_found(monkeypatch, wrong):
    monkeypatch.setattr(xla, "attend", wrong)
    kernel = dataclasses.replace(KERNEL, seq_len=16, capacities=(8,))

    with pytest.raises(RunError, match="attention kernel is wrong"):
        attention_error(kernel, attention_call(causal=True), grouped=False, options={})


def test_a_wrong_kernel_stops_a_run_on_an_accelerator_before_anything_is_written(
    monkeypatch, config
):
    monkeypatch.setattr(xla, "attend", leaks_across_documents)
    machine = Machine(Chip("card", "gpu", 2**34), 1, devices=jax.devices()[:1])

    with pytest.raises(RunError, match=r"wrong on this card.*with compute\.attention"):
        plan(load_config(config), machine)
    assert not config.with_name("run").exists()


@pytest.mark.parametrize("capacity", [8, 16, 32])
def test_the_awkward_rows_fill_a_variant_to_its_capacity(capacity):
    assert (awkward_segments(2048, capacity).max(1) + 1).tolist() == [capacity, 2]


@pytest.mark.parametrize("which", ["attention_error", "grouped_error"])
def test_each_self_test_is_compiled_with_the_steps_options(monkeypatch, which):
    """Splash's large blocks compile only with the raised VMEM limit."""
    other = {"attention_error": "grouped_error", "grouped_error": "attention_error"}[which]
    monkeypatch.setattr(wiring, other, lambda *_, **__: 0.0)
    network = wiring.workload(load_config("tiny-moe"), 300).network
    compute = Compute(kernel=Kernel(seq_len=8, head_size=8), compiler_options=(("xla_mine", 1),))

    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_mine"):
        wiring.kernel_error(network, compute)
