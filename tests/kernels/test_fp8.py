import jax
import ml_dtypes
import numpy as np
import pytest

from jaxpt.devices.chips import CPU
from jaxpt.kernels.grouped_matmul import choose_grouped
from jaxpt.kernels.matmul import fp8_matmul
from tests import toy


@jax.jit
def with_gradients(x, weight, dy):
    y, pull_back = jax.vjp(fp8_matmul, x, weight)
    return y, *pull_back(dy)


@jax.jit
def as_one_expert(x, weight, dy):
    grouped = choose_grouped("auto", CPU, weight.size, fp8=True)
    groups = grouped.groups(jax.numpy.array([len(x)]), len(x))
    y = grouped.matmul(x, weight[None], groups, backward=False)
    dx = grouped.matmul(dy, weight[None], groups, backward=True)
    return y, dx, grouped.weight_gradient(x, dy, groups)[0]


def factors(*sizes):
    rng, shapes = np.random.default_rng(0), [(24, 16), (16, 8), (24, 8)]
    return [
        (rng.normal(size=shape) * n).astype("f") for shape, n in zip(shapes, sizes, strict=True)
    ]


def nearest(x, dtype):
    """By a search among all of the type's values, stretched to x's range."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(float)
    values = values[np.isfinite(values)]
    values *= abs(x).max() / values.max()
    return values[abs(x[..., None] - values).argmin(-1)]


@pytest.mark.parametrize("products", [with_gradients, as_one_expert])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1e5, 1e-3, 1e-9)])
def test_each_factor_is_rounded_on_a_scale_of_its_own_whatever_came_before(sizes, products):
    x, weight, dy = factors(*sizes)
    x8, w8 = (nearest(each, ml_dtypes.float8_e4m3fn) for each in (x, weight))
    dy8 = nearest(dy, ml_dtypes.float8_e5m2)

    expected = x8 @ w8, dy8 @ w8.T, x8.T @ dy8
    for found, right in zip(products(x, weight, dy), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-5 * abs(right).max())


def test_zeros_stay_zeros_and_an_overflow_is_not_hidden():
    assert not any(each.any() for each in with_gradients(*factors(0, 1, 0)))
    x, weight, dy = factors(1, 1, 1)
    x[0, 0] = np.inf
    assert not np.isfinite(with_gradients(x, weight, dy)[0]).all()


def test_a_run_switches_to_fp8_at_a_resume_and_its_checkpoint_gains_nothing(finished, messages):
    exact = toy.losses(finished)[8:]
    before = toy.arrays(finished, 12).keys()
    (finished / "checkpoints/12").rename(finished.with_name("12"))
    toy.train(finished, "compute.matmul=fp8")

    assert "fp8 products (emulated" in messages.text
    assert toy.arrays(finished, 12).keys() == before
    assert 1e-6 < abs(np.array(toy.losses(finished)[8:]) / exact - 1).max() < 1e-2


@pytest.mark.release
def test_tiny_ends_within_a_hundredth_of_float32s_held_out_loss(tmp_path):
    exact, rounded = (
        toy.train("tiny", f"run_dir={tmp_path / name}", f"compute.matmul={name}")["eval_loss"]
        for name in ("auto", "fp8")
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)
