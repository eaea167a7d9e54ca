from types import SimpleNamespace

import pytest

from jaxpt import UserError
from jaxpt.devices.chips import identify
from jaxpt.devices.machine import Machine
from jaxpt.devices.topology import topology


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("v5e", ["TPU v5e", "TPU v5 lite"]),
        ("v5p", ["TPU v5", "TPU v5p"]),
        ("v6e", ["TPU v6e", "TPU v6 lite"]),
    ],
)
def test_a_tpu_is_known_by_each_name_that_jax_has_for_it(name, kinds):
    for kind in kinds:
        tpu = SimpleNamespace(platform="tpu", device_kind=kind, process_index=0, memory_stats=dict)
        assert identify([tpu]).name == name


# As XPK, Google's tool for TPU clusters, lists them.
@pytest.mark.parametrize(
    ("generation", "size", "grid"),
    [
        ("v6e", 1, [1, 1]),
        ("v6e", 8, [2, 4]),
        ("v5e", 128, [8, 16]),
        ("v4", 8, [2, 2, 1]),
        ("v4", 1536, [8, 8, 12]),
        ("v5p", 64, [2, 4, 4]),
        ("v5p", 384, [4, 4, 12]),
        ("v5p", 4096, [8, 16, 16]),
        ("v5p", 9216, [12, 16, 24]),
        ("v5p", 17920, [16, 20, 28]),
    ],
)
def test_a_slice_has_the_shape_that_google_gives_it(generation, size, grid):
    assert topology(generation, size) == grid


def test_a_target_need_not_be_a_power_of_two_but_must_exist():
    assert Machine.named("2xv5p-384", compile=False).count == 384
    for target in ("v5p-200", "v5p-4", "v4-8320", "v6e-24"):
        with pytest.raises(UserError, match=f"{target}: the sizes known"):
            Machine.named(target, compile=False)
