from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jbn
from jbn._check import reference
from jbn._check.problems import problem, results
from tests import support
from tests.support import EVERY, assert_matches_reference

# The default traces both of the forms that have gradient rules.
IMPLEMENTATIONS = support.thinned([None], EVERY)


@pytest.fixture(params=IMPLEMENTATIONS)
def fused(request):
    return problem((6, 100, 8), residual=True, activation="relu", implementation=request.param)


def test_without_jit(fused):
    arrays, options = fused
    assert_matches_reference(results(jax.tree.map(jnp.asarray, arrays), options), *fused)


def test_vmap_keeps_members_apart(fused):
    arrays, options = fused
    other = arrays | {"x": 3 * arrays["x"] + 1}
    stacked = jax.tree.map(lambda *a: np.stack(a), arrays, other)
    got = jax.jit(jax.vmap(lambda a: results(a, options)))(stacked)
    for i, member in enumerate([arrays, other]):
        assert_matches_reference({k: np.asarray(v)[i] for k, v in got.items()}, member, options)


def test_grad_of_jit_of_vmap_with_an_axis_name(fused):
    arrays, options = fused

    @jax.jit
    def norm(given):
        def member(x, residual):
            own = given | {"x": x, "residual": residual}
            return jbn.batch_norm(**own, **options, axis_name="members")

        parts = (given[k].reshape(3, 2, 100, 8) for k in ("x", "residual"))
        y, state = jax.vmap(member, axis_name="members", out_axes=(0, None))(*parts)
        return y.reshape(6, 100, 8), state

    assert_matches_reference(results(arrays, options, norm=norm), *fused)


@pytest.mark.parametrize("wrapper", ["remat", "policy", "scan"])
def test_remat_and_scan(fused, wrapper):
    arrays, options = fused

    def norm(given):
        return jbn.batch_norm(**given, **options)

    def scanned(given):
        def step(state, x):
            return norm(given | {"x": x, "state": state})[::-1]

        state, y = jax.lax.scan(step, given["state"], given["x"][None])
        return y[0], state

    policy = jbn.keep_norm_inputs if wrapper == "policy" else None
    wrapped = scanned if wrapper == "scan" else jax.checkpoint(norm, policy=policy)
    assert_matches_reference(jax.jit(lambda a: results(a, options, norm=wrapped))(arrays), *fused)


def test_eval_shape(fused):
    arrays, options = fused
    shapes = jax.eval_shape(lambda a: results(a, options), arrays)
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes["y"], arrays["x"])
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes["count"], arrays["state"].count)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("rest", "extra"), [((8,), {}), ((100, 3), {"ghost_size": 2}), ((10, 10, 8), {"masked": True})]
)
def test_export_with_a_symbolic_batch(rest, extra, implementation):
    def make(batch):
        mask = (batch, 10, 1, 1) if extra.get("masked") else None
        return problem(
            (batch, *rest), residual=True, activation="relu", mask=mask,
            ghost_size=extra.get("ghost_size"), implementation=implementation,
        )  # fmt: skip

    arrays, options = make(12)
    (batch,) = jax.export.symbolic_shape("2 * b")
    specs = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((batch, *a.shape[1:]) if a.ndim > 1 else a.shape, a.dtype),
        arrays,
    )
    exported = jax.export.export(jax.jit(lambda a: results(a, options)))(specs)
    assert_matches_reference(exported.call(arrays), arrays, options)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_second_order_against_finite_differences(implementation):
    with support.precision_for("float64"):
        arrays, options = problem(
            (6, 2), "float64", mask=(6, 1), activation="silu", implementation=implementation
        )

        def loss(x, scale):
            y, _ = jbn.batch_norm(x, scale, None, None, mask=arrays["mask"], **options)
            return (y**2 * arrays["dy"]).sum()

        gradient = jax.jit(jax.grad(loss, (0, 1)))
        check_grads(gradient, (arrays["x"], arrays["scale"]), order=1, modes=("fwd", "rev"))


def test_forward_mode_with_autodiff():
    arrays, options = problem((7, 3), activation="silu", implementation="autodiff")
    tangent = np.random.default_rng(1).normal(size=(7, 3)).astype(np.float32)

    def norm(x):
        return jbn.batch_norm(x, arrays["scale"], arrays["bias"], arrays["state"], **options)[0]

    want = (reference.batch_norm(**arrays, training=True, activation="silu")["dx"] * tangent).sum()
    for pushed in (
        jax.jvp(norm, (arrays["x"],), (tangent,))[1],
        jax.linearize(norm, arrays["x"])[1](tangent),
    ):
        np.testing.assert_allclose((pushed * arrays["dy"]).sum(), want, rtol=2e-5)


def test_a_schedule_compiles_once():
    arrays, _ = problem((8, 3))

    @jax.jit
    @chex.assert_max_traces(1)
    def step(momentum, renorm):
        given = arrays["x"], None, None, arrays["state"]
        return jbn.batch_norm(*given, training=True, momentum=momentum, renorm=renorm)

    for settings in (
        {"momentum": 0.5, "renorm": (1.0, 0.0)},
        {"momentum": 0.9, "renorm": (3.0, 5.0)},
    ):
        y, state = step(**settings)
        plain = arrays | {"scale": None, "bias": None}
        assert_matches_reference({"y": y} | state._asdict(), plain, {"training": True} | settings)
    y, state = step(momentum=1.5, renorm=(0.5, 1.0))
    assert support.same_bits(state, arrays["state"]) and np.isnan(y).all()


def test_complex_input():
    parts = np.random.default_rng(0).normal(1, 2, (2, 9, 3))
    x = (parts[0] + 1j * parts[1]).astype(np.complex64)
    y, state = jbn.batch_norm(
        x, jnp.full(3, 2.0), None, jbn.init_state(3), training=True, momentum=0
    )
    np.testing.assert_allclose(y, 2 * (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), rtol=2e-5)
    np.testing.assert_allclose(state.mean, x.mean(0), rtol=2e-5)
    np.testing.assert_allclose(state.var, x.var(0), rtol=2e-5)
    assert (state.mean.dtype, state.var.dtype) == (np.complex64, np.float32)


@pytest.mark.slow
def test_eight_threads_train_at_once():
    def train(seed):
        rng, scale, state = np.random.default_rng(seed), jnp.ones(4), jbn.init_state(4)
        for _ in range(10):
            x = rng.normal(seed, 1, (16, 4)).astype(np.float32)

            def loss(scale, state=state, x=x):
                y, state = jbn.batch_norm(x, scale, None, state, training=True, activation="relu")
                return (y**2).mean(), state

            grad, state = jax.grad(loss, has_aux=True)(scale)
            scale = scale - 0.1 * grad
        return scale, state

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(train, range(8)))
    assert support.same_bits(together, [train(seed) for seed in range(8)])
    assert all(state.count.tolist() == [10] * 4 for _, state in together)


@pytest.mark.parametrize("card", [None, "h100"])
@pytest.mark.parametrize("mask", [None, np.arange(6)[:, None] < 4])
def test_grad_of_vmap_on_a_machine_with_one_device(card, mask):
    def member(x):
        return jbn.batch_norm(x, None, None, None, training=True, mask=mask)[0] ** 3

    x = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)
    with support.one_device(), support.compiling_for(card):
        got = jax.jit(jax.grad(lambda x: jax.vmap(member)(x).sum()))(x)
        want = jax.jit(jax.vmap(jax.grad(lambda x: member(x).sum())))(x)
    np.testing.assert_allclose(got, want, atol=1e-5)
