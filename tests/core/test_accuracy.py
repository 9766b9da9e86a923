"""The one suite that every implementation in the dispatcher's table passes."""

import numpy as np
import pytest

import jbn
from jbn._check.cases import LARGE_MEANS, OPTIONS, SHAPES, WIDE_VALUES
from jbn._check.problems import TOLERANCE, problem
from tests import support
from tests.support import EVERY, NAMED, check

pytestmark = pytest.mark.usefixtures("each_platform")


@pytest.mark.parametrize(
    ("case", "dtype", "implementation"), support.pairwise(SHAPES, TOLERANCE, NAMED)
)
def test_shapes_and_dtypes(case, dtype, implementation):
    with support.precision_for(dtype):
        check(*problem(dtype=dtype, implementation=implementation, **SHAPES[case]))


@pytest.mark.parametrize("implementation", support.thinned(["gpu"], NAMED))
@pytest.mark.parametrize("case", OPTIONS)
def test_options(case, implementation):
    check(*problem(implementation=implementation, **OPTIONS[case]))


@pytest.mark.parametrize("case", support.thinned(["rank 4, blocks", "every option"], SHAPES))
def test_the_default_implementation(case):
    check(*problem(**SHAPES[case]))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("dtype", support.thinned(["bfloat16"], TOLERANCE))
def test_rank_one(dtype, implementation):
    with support.precision_for(dtype):
        check(*problem((7,), dtype, training=False, implementation=implementation))
        check(*problem((7,), dtype, axis=(), implementation=implementation))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_wide_values(dtype, implementation):
    check(*problem(dtype=dtype, implementation=implementation, **WIDE_VALUES))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("case", LARGE_MEANS)
def test_a_large_mean_costs_no_accuracy(case, implementation):
    check(*problem(implementation=implementation, **LARGE_MEANS[case]))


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
