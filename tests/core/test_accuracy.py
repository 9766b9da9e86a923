"""The one suite that every implementation in the dispatcher's table passes."""

import itertools

import jax
import numpy as np
import pytest

import jbn
from tests import support
from tests.support import EVERY, NAMED, check, problem


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def _platform(request):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX finds no GPU")
    with jax.default_device(device):
        yield


SHAPES = {
    "rank 2, prime": dict(shape=(1009, 7), activation="relu"),
    "rank 3, prime, first": dict(shape=(3, 5, 131), axis=1, activation="silu"),
    "rank 4, blocks": dict(shape=(3, 14, 14, 16), residual=True, activation="relu"),
    "rank 4, first, fixed": dict(shape=(2, 3, 4, 6), axis=1, training=False, activation="relu6"),
    "rank 5, two axes": dict(shape=(5, 3, 7, 2, 11), axis=(-1, 1)),
    "every option": dict(
        shape=(6, 149, 5), mask=(6, 149, 1), residual=True, activation="silu", ghost_size=2,
        renorm=(1.3, 0.4), unbiased=True, momentum=None, epsilon=1e-2,
    ),
}  # fmt: skip


def _shapes_and_dtypes():
    """`make test` runs each shape in float32 and in one other dtype, and the slow run the rest."""
    others = itertools.cycle(["float64", "float16", "bfloat16"])
    for case, other in zip(SHAPES, others, strict=False):
        for dtype in support.TOLERANCE:
            marks = [] if dtype in ("float32", other) else pytest.mark.slow
            yield pytest.param(case, dtype, marks=marks)


OPTIONS = {
    "no scale": dict(absent=["scale"], activation="relu6"),
    "no bias": dict(absent=["bias"], residual=True),
    "neither, no state": dict(absent=["scale", "bias", "state"], training=False),
    "fixed, masked": dict(training=False, mask=(4, 1, 1), residual=True, activation="silu"),
    "mask per value": dict(mask=(4, 101, 3), unbiased=True),
    "mask per channel": dict(mask=(101, 3), activation="relu"),
    "ghost": dict(ghost_size=1),
    "renorm": dict(renorm=(1.2, 0.3), momentum=0.0),
    "features first": dict(axis=0, momentum=None),
}


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize(("case", "dtype"), list(_shapes_and_dtypes()))
def test_shapes_and_dtypes(case, dtype, implementation):
    with support.precision_for(dtype):
        check(*problem(dtype=dtype, implementation=implementation, **SHAPES[case]))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("case", OPTIONS)
def test_options(case, implementation):
    check(*problem((4, 101, 3), implementation=implementation, **OPTIONS[case]))


@pytest.mark.parametrize("case", SHAPES)
def test_the_default_implementation(case):
    check(*problem(**SHAPES[case]))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("dtype", support.TOLERANCE)
def test_rank_one(dtype, implementation):
    with support.precision_for(dtype):
        check(*problem((7,), dtype, training=False, implementation=implementation))
        check(*problem((7,), dtype, axis=(), implementation=implementation))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("dtype", support.quick_only(["float32"], ["float32", "float16"]))
def test_wide_values(dtype, implementation):
    check(*problem((32, 56, 56, 64), dtype, mean=50, deviation=20, implementation=implementation))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("mask", [None, (7, 501, 1)])
def test_a_large_mean_costs_no_accuracy(mask, implementation):
    check(*problem((7, 501, 4), mean=1e4, deviation=1, mask=mask, implementation=implementation))


@pytest.mark.parametrize("implementation", EVERY)
@pytest.mark.parametrize("shape", [(1024, 1), (4, 32, 32, 1), (1, 2053, 1)])
def test_variance_with_an_outlier_at_any_position(shape, implementation):
    # Channel c has its outliers at row c of every example, so every position is tried.
    rows = int(np.prod(shape[1:-1])) if len(shape) > 2 else shape[0]
    x = np.random.default_rng(0).normal(1e4, 1, (*shape[:-1], rows)).astype(np.float32)
    x.reshape(-1, rows, rows)[:, np.arange(rows), np.arange(rows)] = np.resize([0, 3e4, 1e7], rows)
    _, state = jbn.batch_norm(
        x,
        None,
        None,
        jbn.init_state(rows),
        training=True,
        momentum=0,
        implementation=implementation,
    )
    want = x.reshape(-1, rows).astype(np.float64).var(0)
    np.testing.assert_allclose(state.var, want, rtol=2e-4)


@pytest.mark.parametrize("implementation", NAMED)
def test_variance_when_few_values_are_counted(implementation):
    rng = np.random.default_rng(0)
    mask = np.zeros((4, 900, 1), bool)
    mask[2, [13, 14, 555, 899]] = True
    x = np.where(mask, rng.normal(1e4, 1, (4, 900, 8)), 0).astype(np.float32)
    _, state = jbn.batch_norm(
        x, None, None, jbn.init_state(8), training=True, momentum=0, mask=mask,
        implementation=implementation,
    )  # fmt: skip
    np.testing.assert_allclose(state.var, x[mask[..., 0]].astype(np.float64).var(0), rtol=2e-4)


@pytest.mark.parametrize("implementation", NAMED)
def test_half_precision_gradients_round_once(implementation):
    # With dy nearly constant, dx is a small difference of two large terms.
    arrays, options = problem((64, 8), "bfloat16", implementation=implementation)
    arrays["dy"] = (arrays["dy"].astype(np.float32) + 30).astype(arrays["dy"].dtype)
    check(arrays, options, wrt=["x"])
