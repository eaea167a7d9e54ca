import pytest

from jaxpt import UserError, load_config
from jaxpt.devices.chips import CHIPS, CPU, Chip
from jaxpt.devices.machine import Machine
from jaxpt.errors import RunError
from jaxpt.fit.layouts import layouts
from jaxpt.job import wiring
from jaxpt.kernels.grouped_matmul import KERNELS, Grouped, Megablox, choose_grouped
from jaxpt.kernels.self_test import grouped_error


@pytest.mark.parametrize("grouped", [Grouped("loop", fp8=True), Grouped("batched")], ids=str)
def test_a_product_takes_groups_of_any_size(grouped):
    assert grouped_error(grouped, (24, 40), "float32", {}) < 1e-5


def test_so_does_megablox_when_it_is_interpreted(monkeypatch):
    monkeypatch.setitem(KERNELS, "megablox", Megablox(interpret=True))
    assert grouped_error(Grouped("megablox"), (128, 256), "bfloat16", {}) < 1e-2


def test_a_wrong_product_fails_the_checks_before_step_1(monkeypatch):
    batched = KERNELS["batched"]
    right = batched.weight_gradient
    monkeypatch.setattr(batched, "weight_gradient", lambda *arrays: right(*arrays)[::-1])
    monkeypatch.setattr(wiring, "attention_error", lambda *_, **__: 0)
    work = wiring.workload(load_config("tiny-moe"), 2048)
    compute = layouts(work, Machine(Chip("card", "gpu", 2**34), 1))[0].compute

    with pytest.raises(RunError, match=r"batched product .* is wrong.*compute\.experts=loop"):
        wiring.kernel_error(work.network, compute)


@pytest.mark.parametrize(
    ("chip", "matrix_size", "fp8", "name", "reason"),
    [
        (CPU, 2**20, False, "loop", "one tile"),
        (CHIPS["H100"], 2048 * 768, True, "batched", "one batched product"),
        (CHIPS["H100"], 4096 * 14_336, False, "loop", "too large to copy"),
        (CHIPS["TPU7x"], 2**20, False, "megablox", "Pallas"),
        (CHIPS["TPU7x"], 2**20, True, "batched", "megablox needs compute.matmul"),
    ],
)
def test_auto_suits_the_chip_and_says_why(chip, matrix_size, fp8, name, reason):
    chosen = choose_grouped("auto", chip, matrix_size, fp8=fp8)
    assert (chosen.name, chosen.fp8) == (name, fp8) and reason in chosen.reason


def test_a_request_that_cannot_be_met_is_an_error():
    with pytest.raises(UserError, match="megablox needs a TPU, not a h100"):
        choose_grouped("megablox", CHIPS["H100"], 2**20, fp8=False)
