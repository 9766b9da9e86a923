"""Small inputs on which other libraries go wrong, with their right values."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jbn
from tests.support import NAMED, column, same_bits, state_of, thinned

X, W = column(1, 2, 3, 6), column(1, -2, 0.5, 3)
ONE, ZERO = jnp.ones(1), jnp.zeros(1)


@pytest.fixture(params=thinned(["gpu", "portable"], NAMED))
def norm(request):
    return functools.partial(
        jbn.batch_norm, training=True, momentum=0.9, implementation=request.param
    )


def repeat(norm, x, state, steps, **options):
    step = lambda _, state: norm(x, ONE, ZERO, state, **options)[1]  # noqa: E731
    return jax.lax.fori_loop(0, steps, step, state)


def test_backward_with_fixed_statistics(norm):
    def loss(x, scale):
        return (W * norm(x, scale, ZERO, state_of(1, 4), training=False)[0]).sum()

    dx, dscale = jax.grad(loss, (0, 1))(X, ONE)
    assert_allclose(dx.ravel(), [0.5, -1, 0.25, 1.5], rtol=1e-5)
    assert_allclose(dscale, [7], rtol=1e-5)


def test_large_mean(norm):
    signs = column(*[1, -1] * 32)
    y, state = norm(10000 + signs, ONE, ZERO, jbn.init_state(1), momentum=0)
    assert_allclose(state.var, [1], rtol=1e-6)
    assert_allclose(y, signs, rtol=1e-5)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 3e38])
def test_an_overflowed_batch_is_skipped_and_shows_in_its_channel(norm, bad):
    x = jnp.concatenate([column(1, 2, bad, 6), X], axis=1)
    y, state = norm(x, None, None, jbn.init_state(2), activation="relu")
    assert np.isnan(y[:, 0]).all() and np.isfinite(y[:, 1]).all()
    assert state.count.tolist() == [0, 1]
    first = jax.tree.map(lambda leaf: leaf[:1], state)
    assert same_bits(first, jbn.init_state(1))
    assert_allclose(repeat(norm, X, first, 20).mean, [3 * (1 - 0.9**20)], rtol=1e-5)


def test_an_overflowed_batch_gives_nan_gradients_for_loss_scaling(norm):
    def loss(x, scale):
        return norm(x, scale, ZERO, None, activation="relu")[0].sum()

    assert all(np.isnan(g).all() for g in jax.grad(loss, (0, 1))(column(1, 2, 3e38, 6), ONE))


@pytest.mark.parametrize("var", [np.inf, np.nan, -1e-7])
def test_corrupt_running_statistics_give_nan(norm, var):
    assert np.isnan(norm(X, ONE, ZERO, state_of(0, var), training=False)[0]).all()


def test_one_value_per_channel(norm):
    with pytest.warns(jbn.DegenerateBatchWarning, match=r"\(1, 1\)") as caught:
        state = repeat(norm, column(5), jbn.init_state(1), 50)
    assert caught[0].filename == __file__
    assert same_bits(state, jbn.init_state(1))


def test_one_value_per_channel_is_fine_with_running_statistics(norm):
    assert_allclose(norm(column(5), ONE, ZERO, state_of(1, 4), training=False)[0], [[2]], 1e-5)


@pytest.mark.parametrize("shape", [(0, 1), (0, 100, 1), (3, 0, 1)])
def test_empty_batch(norm, shape):
    def loss(scale):
        y, state = norm(jnp.zeros(shape), scale, ZERO, state_of(2, 3))
        assert y.shape == shape
        return y.sum(), state

    dscale, state = jax.grad(loss, has_aux=True)(ONE)
    assert same_bits(state, state_of(2, 3))
    assert dscale.tolist() == [0]


@pytest.mark.parametrize("counted", [0, 1])
def test_too_few_counted(norm, counted):
    y, state = norm(X, ONE, ZERO, state_of(2, 3), mask=jnp.arange(4)[:, None] < counted)
    assert same_bits(state, state_of(2, 3))
    assert_allclose(y, (X - 1) / 1e-5**0.5 if counted else X, rtol=1e-5)


@pytest.mark.parametrize("padding", [np.nan, np.inf, np.finfo(np.float32).min])
def test_rubbish_in_the_padding(norm, padding):
    x, mask = column(1, 2, 3, 6, padding, padding), jnp.arange(6)[:, None] < 4

    def loss(x, scale, **options):
        return (W * norm(x, scale, ZERO, jbn.init_state(1), mask=mask, **options)[0][:4]).sum()

    dx, dscale = jax.grad(loss, (0, 1))(x, ONE)
    assert_allclose(dx.ravel(), [0.8877, -1.0595, -0.0668, 0.2386, 0, 0], atol=1e-4)
    assert_allclose(dscale, [4.8107], atol=1e-4)

    fused = jax.grad(lambda x, s: loss(x, s, residual=x, activation="silu"), (0, 1))
    for got, want in zip(fused(x, 9 * ONE), fused(x.at[4:].set(0), 9 * ONE), strict=True):
        assert_allclose(got, want, rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("ghost_size", [None, 3])
def test_a_mask_does_not_hide_a_counted_value_that_is_not_finite(norm, bad, ghost_size):
    x, mask = column(1, bad, 3, 6, 7, np.nan), jnp.arange(6)[:, None] < 5

    def call(x):
        return norm(x, ONE, ZERO, state_of(2, 3), mask=mask, ghost_size=ghost_size)

    y, pullback, state = jax.vjp(call, x, has_aux=True)
    assert np.isnan(y[:3]).all() and np.isnan(pullback(jnp.ones_like(y))[0][:3]).all()
    assert same_bits(state, state_of(2, 3))


@pytest.mark.parametrize("size", [1e-15, 1e14])
def test_values_far_from_1(norm, size):
    signs = column(*[1, -1] * 2048)
    y, state = norm(size * (signs + 3), ONE, ZERO, jbn.init_state(1), momentum=0, epsilon=0)
    assert_allclose(y, signs, rtol=1e-5)
    assert_allclose(state.var, size**2, rtol=1e-5)


def test_an_infinite_gradient_stops_at_a_closed_relu(norm):
    def loss(x):
        return jnp.sqrt(norm(x, ONE, ZERO - 0.1, None, activation="relu")[0]).sum()

    assert np.isfinite(jax.grad(loss)(X)).all()


def test_statistics_are_not_narrowed(norm):
    x = column(-300, 300, dtype=np.float16)
    y, _ = norm(x, ONE, ZERO, state_of(0, 90000), training=False, dtype=jnp.float16)
    assert y.ravel().tolist() == [-1, 1]


def test_the_average_does_not_stall_in_bfloat16(norm):
    state = repeat(norm, X.astype(jnp.bfloat16), jbn.init_state(1), 1000, momentum=0.99)
    assert_allclose(state.mean, [2.99987], rtol=1e-5)


def test_gradient_accumulation():
    pooled = jbn.merge_moments(jbn.moments(X[:2]), jbn.moments(X[2:]))
    state = jbn.update_state(jbn.init_state(1), pooled, momentum=0.9)
    assert_allclose(np.ravel(state), [0.3, 1.25, 1], rtol=1e-6)


def test_pytorchs_conventions(norm):
    _, state = norm(X, ONE, ZERO, jbn.init_state(1), unbiased=True)
    assert_allclose(np.ravel(state), [0.3, 1.3667, 1], atol=1e-4)


def test_second_derivative(norm):
    def g(t):
        return (W * norm(X + t * column(1, 0, -1, 2), ONE, ZERO, jbn.init_state(1))[0]).sum()

    derivatives = jax.jit(lambda t: (jax.grad(g)(t), jax.grad(jax.grad(g))(t), jax.hessian(g)(t)))
    assert_allclose(derivatives(0.0), [1.43176, -2.14354, -2.14354], rtol=1e-5)


def test_zero_and_negative_scales_and_tiny_variances(norm):
    scale = jnp.array([0.0, -2.0])
    state = jbn.State(jnp.zeros(2), jnp.array([6e-45, 5739.0]), jnp.zeros(2, jnp.int32))
    dscale = jax.grad(lambda s: norm(jnp.ones((3, 2)), s, None, state, training=False)[0].sum())
    assert_allclose(dscale(scale), [3 / 1e-5**0.5, 3 / 5739**0.5], rtol=1e-5)


def test_a_constant_channel_has_no_negative_variance(norm):
    x = jnp.broadcast_to(jnp.linspace(-1e4, 1e4, 97), (301, 97))
    y, state = norm(x, None, None, jbn.init_state(97), momentum=0)
    assert (state.var >= 0).all() and (state.count == 1).all()
    assert_allclose(y, 0, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.skipif(
    os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 20 * 2**30, reason="under 20 GiB"
)
def test_past_32_bit_indexing(each_platform):
    # This takes 13 GiB, so the implementations run in turn and not as tests side by side.
    rows = 2**20 + 1
    signs = jnp.asarray(np.resize([1, -1], (rows, 1)), jnp.bfloat16)
    # A GPU's forms would take over 20 GiB on a CPU, where XLA stores each term of their sums.
    is_on_gpu = signs.device.platform == "gpu"
    for implementation in NAMED if is_on_gpu else ["portable", "autodiff"]:
        norm = functools.partial(
            jbn.batch_norm, training=True, momentum=0, implementation=implementation
        )
        x = jnp.broadcast_to(signs, (rows, 2048))
        y, state = jax.jit(norm, donate_argnums=0)(x, None, None, jbn.init_state(2048))
        assert_allclose(state.var, 1, rtol=1e-5)
        assert_allclose(y[-1].astype(jnp.float32), 1, rtol=2**-8)
        y.delete()
