from unittest import mock

import jax
import pytest

from jaxpt import UserError, load_config
from jaxpt.config.training import ComputeConfig
from jaxpt.devices.chips import CHIPS, CPU
from jaxpt.devices.machine import Machine, require_known, xla_flags
from jaxpt.devices.mesh import MeshShape, make_mesh

H100 = Machine(CHIPS["H100"], 1)


def test_the_users_own_flags_win(monkeypatch):
    assert xla_flags(H100, ComputeConfig()) == {"xla_gpu_enable_triton_gemm": False}
    theirs = {"xla_gpu_enable_triton_gemm": None, "xla_gpu_autotune_level": 2}
    assert xla_flags(H100, ComputeConfig(xla_flags=theirs)) == {"xla_gpu_autotune_level": 2}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert xla_flags(H100, ComputeConfig()) == {}


def test_flags_typed_on_the_command_line_reach_the_compiler():
    typed = {
        "xla_cpu_enable_fast_math": "False",
        "xla_cpu_prefer_vector_width": "256",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_DEFAULT",
    }
    overrides = [f"compute.xla_flags.{name}={value}" for name, value in typed.items()]
    flags = load_config("tiny", overrides).compute.xla_flags

    assert list(flags.values()) == [False, 256, "CPU_SCHEDULER_TYPE_DEFAULT"]
    require_known(flags, Machine(CPU, 1, devices=jax.devices()[:1]))


def test_a_tpu_gets_true_and_false_as_libtpu_spells_them():
    own = ComputeConfig(xla_flags={"xla_tpu_anything": False})
    flags = xla_flags(Machine(CHIPS["TPU v5 lite"], 8), own)

    assert flags["xla_enable_async_all_gather"] == "true" and flags["xla_tpu_anything"] == "false"
    assert {type(value) for value in flags.values()} == {str, int}


def test_one_of_our_flags_that_the_compiler_refuses_is_dropped_with_a_message(messages):
    """The CPU's compiler stands in for a libtpu that knows none of the flags."""
    device, mesh = mock.Mock(platform="tpu"), make_mesh(MeshShape(), jax.devices()[:1])
    with mock.patch("jaxpt.devices.machine.make_mesh", return_value=mesh):
        flags = xla_flags(Machine(CHIPS["TPU v6 lite"], 1, devices=[device]), ComputeConfig())

    assert flags == {}
    assert "without the compiler flag xla_tpu_scoped_vmem_limit_kib: " in messages.text


@pytest.mark.end_to_end
@pytest.mark.parametrize("chip", [CPU, H100.chip], ids=["cpu", "gpu"])
def test_this_jax_knows_our_flags_and_an_unknown_one_is_named(chip):
    machine = Machine(chip, 1, devices=jax.devices()[:1])
    ours = xla_flags(machine, ComputeConfig(deterministic=True))

    assert ours
    with pytest.raises(UserError, match=r"compute.xla_flags.xla_no_such_thing: .* No such"):
        require_known(ours | {"xla_no_such_thing": True}, machine)
