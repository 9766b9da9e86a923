"""The one suite that every implementation in the dispatcher's table passes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbn
from jbn._check.cases import LARGE_MEANS, OPTIONS, SHAPES, WIDE_VALUES
from jbn._check.problems import TOLERANCE, problem
from jbn._core import meshes
from jbn._kernels import table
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


FOR_CARDS = SHAPES | {
    "one stage": dict(shape=(24, 5), activation="relu"),
    "short blocks": dict(shape=(4, 9, 9, 8), activation="relu"),
    "small maps": dict(shape=(40, 3, 3, 8), activation="silu"),
    "small, masked": dict(shape=(4, 101, 3), mask=(4, 101, 3), activation="relu"),
    "long blocks, masked": dict(shape=(6, 43, 43, 96), mask=(6, 43, 43, 96), activation="silu"),
    "parts": dict(shape=(6, 211, 211, 4), activation="relu"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "dtype", "case"), support.each_value(support.CARDS, TOLERANCE, FOR_CARDS)
)
def test_each_cards_form(card, dtype, case):
    with jbn.compiling_for(card), support.precision_for(dtype):
        check(*problem(dtype=dtype, **FOR_CARDS[case]))


@pytest.mark.parametrize(
    ("card", "case"),
    support.thinned(
        [("t4", "large mean"), ("h100", "large mean, masked"), ("h100", "large mean, many rows")],
        list(itertools.product(support.CARDS, LARGE_MEANS)),
    ),
)
def test_each_cards_form_at_a_large_mean(card, case):
    with jbn.compiling_for(card):
        check(*problem(**LARGE_MEANS[case]))


@pytest.mark.parametrize("shape", [(1000, 2), (3, 50, 31, 2), (6, 211, 211, 2), (3,) * 9])
def test_a_cards_anchor_is_the_mean_of_at_least_one_value_in_64(shape):
    # The anchor's derivative says how much each value weighs in it.
    with jbn.compiling_for("h100"):
        x = jnp.zeros(shape)
        layout = meshes.layout_of(x, tuple(range(x.ndim - 1)))._replace(shards=(1,) * x.ndim)
        anchor = lambda x: table.select(None, x.dtype).anchor(x, None, layout, x.dtype)  # noqa: E731
        weights = jax.jit(jax.grad(lambda x: anchor(x).value.ravel()[0]))(x)[..., 0]
    assert weights.sum() == pytest.approx(1) and weights.max() * weights.size <= 64.001


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("dtype", support.thinned(["bfloat16"], TOLERANCE))
def test_rank_one(dtype, implementation):
    with support.precision_for(dtype):
        check(*problem((7,), dtype, training=False, implementation=implementation))
        check(*problem((7,), dtype, axis=(), implementation=implementation))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float16", marks=pytest.mark.exhaustive)]
)
def test_wide_values(dtype, implementation):
    check(*problem(dtype=dtype, implementation=implementation, **WIDE_VALUES))


@pytest.mark.parametrize("implementation", NAMED)
@pytest.mark.parametrize("case", support.thinned(["large mean", "large mean, masked"], LARGE_MEANS))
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
