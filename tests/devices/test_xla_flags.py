import jax
import pytest

from jaxpt import UserError, load_config
from jaxpt.config.compute import ComputeConfig
from jaxpt.devices.chips import CHIPS, CPU
from jaxpt.devices.machine import Machine
from jaxpt.devices.xla_flags import require_known, xla_flags

H100 = Machine(CHIPS["H100"], 8)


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


def test_a_v6e_overlaps_its_all_reduces_only_across_slices():
    one, two = (xla_flags(Machine(CHIPS["TPU v6 lite"], 8, n), ComputeConfig()) for n in (1, 2))
    assert two.keys() - one.keys() == {
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        "xla_tpu_data_parallel_opt_different_sized_ops",
    }


@pytest.mark.end_to_end
@pytest.mark.parametrize("chip", [CPU, H100.chip], ids=["cpu", "gpu"])
def test_this_jax_knows_our_flags_and_an_unknown_one_is_named(chip):
    machine = Machine(chip, 1, devices=jax.devices()[:1])
    ours = xla_flags(machine, ComputeConfig(deterministic=True))

    assert ours
    with pytest.raises(UserError, match=r"compute.xla_flags.xla_no_such_thing: .* No such"):
        require_known(ours | {"xla_no_such_thing": True}, machine)
