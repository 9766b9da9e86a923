"""Forward mode, alone and nested with reverse mode, beside the plain formula under autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from tests import support
from tests.support import EVERY, assert_close

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
SHAPES = (4, 6, 3), (3,), (3,), (4, 6, 3)
POINT, DIRECTION = (tuple(RNG.normal(1, 2, s).astype("f") for s in SHAPES) for _ in range(2))
STATE = jbn.State(jnp.array([1.0, 0, -1]), jnp.array([2.0, 3, 4]), jnp.zeros(3, jnp.int32))


def formula(training, activation):
    @jax.numpy_rank_promotion("allow")
    def norm(x, scale, bias, residual):
        mean, var = (x.mean((0, 1)), x.var((0, 1))) if training else STATE[:2]
        return getattr(jax.nn, activation)(
            (x - mean) / jnp.sqrt(var + 1e-5) * scale + bias + residual
        )

    return norm


def ours(training, activation, **options):
    return lambda x, scale, bias, residual: jbn.batch_norm(
        x,
        scale,
        bias,
        STATE,
        training=training,
        residual=residual,
        activation=activation,
        **options,
    )[0]


def push(f):
    return lambda *point: jax.jvp(f, point, DIRECTION)[1]


def pull(f):
    return jax.grad(lambda *point: jnp.sin(f(*point)).sum(), (0, 1, 2, 3))


def gauss_newton(f):
    def product(*point):
        linear = jax.linearize(f, *point)[1]
        return jax.linear_transpose(linear, *point)(linear(*DIRECTION))

    return product


def scanned(f):
    return lambda x, *rest: lax.scan(lambda x, _: (f(x, *rest), None), x, length=2)[0]


def mapped(f):
    return lambda x, *rest: jax.vmap(lambda x: f(x, *rest), 1)(jnp.stack([x, x**2], 1))


def over_scales(f):
    return lambda x, scale, *rest: jax.vmap(lambda s: f(x, s, *rest))(jnp.stack([scale, scale**2]))


USES = {
    "jvp": push,
    "jvp of one argument": lambda f: (
        lambda x, s, *rest: jax.jvp(lambda s: f(x, s, *rest), (s,), (DIRECTION[1],))[1]
    ),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "Gauss-Newton": gauss_newton,
    "jvp of jvp": lambda f: push(push(f)),
    "grad of jvp": lambda f: pull(push(f)),
    "jvp of grad": lambda f: push(pull(f)),
    "grad of jacfwd": lambda f: pull(jax.jacfwd(f, 1)),
    "jvp of grad of jvp": lambda f: push(pull(push(f))),
    "jvp of scan": lambda f: push(scanned(f)),
    "grad of jvp of scan": lambda f: pull(push(scanned(f))),
    "grad of jvp of remat": lambda f: pull(push(jax.checkpoint(f))),
    "jvp of vmap": lambda f: push(mapped(f)),
    "grad of vmap": lambda f: pull(mapped(f)),
    "grad of vmap over scales": lambda f: pull(over_scales(f)),
    "jvp of while": lambda f: push(
        lambda x, *rest: lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1], *rest)), (0, x)
        )[1]
    ),
}


def assert_same(got, want, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, np.asarray(b), tolerance)


GRID = [(u, i, t, a) for u in USES for i in EVERY for t in (True, False) for a in ("silu", "relu")]
CHOSEN = [(use, None, True, "silu") for use in list(USES)[::3]] + [
    ("grad of jvp", "gpu", False, "relu")
]


@pytest.mark.parametrize(
    ("use", "implementation", "training", "activation"), support.thinned(CHOSEN, GRID)
)
def test_as_the_formula(use, implementation, training, activation):
    norm = ours(training, activation, implementation=implementation)
    got, want = (jax.jit(USES[use](f))(*POINT) for f in (norm, formula(training, activation)))
    assert_same(got, want)


@pytest.mark.exhaustive
def test_without_jit():
    with jax.disable_jit():
        assert_same(push(ours(True, "relu"))(*POINT), push(formula(True, "relu"))(*POINT))


@pytest.mark.parametrize("wrap", [lambda f: f, mapped], ids=["plain", "vmap"])
def test_reverse_mode_stays_on_the_rules(wrap):
    """Only the rule keeps relu's gates as bits, and unpacks them."""
    norm = wrap(ours(False, "relu", implementation="gpu-rows"))
    point = jnp.ones((4, 8, 3)), *POINT[1:3], jnp.ones((4, 8, 3))
    kept = jax.tree.leaves(jax.eval_shape(lambda *point: jax.vjp(norm, *point)[1], *point))
    assert jnp.uint8 in [leaf.dtype for leaf in kept]
    assert "jbn_tangent" not in str(jax.make_jaxpr(pull(norm))(*point))


def test_reverse_mode_keeps_no_wide_copy():
    x = jnp.ones((4, 6, 3), jnp.bfloat16)
    pullback = jax.vjp(lambda x: jbn.batch_norm(x, None, None, None, training=True)[0], x)[1]
    assert {leaf.dtype for leaf in jax.tree.leaves(pullback) if leaf.shape == x.shape} == {x.dtype}


def test_padding_that_is_not_finite_stays_out_of_the_tangent():
    x, mask = POINT[0].copy(), np.arange(4)[:, None, None] < 3
    x[3] = np.nan
    got = push(ours(True, "silu", mask=mask))(x, *POINT[1:])
    short = [[a[:3] if a.ndim > 1 else a for a in arrays] for arrays in (POINT, DIRECTION)]
    assert_same(got[:3], jax.jvp(formula(True, "silu"), *short)[1])
    assert np.isfinite(got).all()


@pytest.mark.parametrize("mode", ["explicit", "checked", "unchecked"])
@pytest.mark.parametrize("use", support.thinned(["jvp"], ["jvp", "grad of jvp", "Gauss-Newton"]))
def test_on_a_mesh(mode, use):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh, specs = jax.make_mesh((4,), ("d",), axis_types=(kind,)), (P("d"), P(), P(), P("d"))
    norm = ours(True, "silu", axis_name=None if mode == "explicit" else "d")
    if mode != "explicit":
        norm = jax.shard_map(
            norm, mesh=mesh, in_specs=specs, out_specs=P("d"), check_vma=mode == "checked"
        )

    def placed(*point):
        return norm(
            *(jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(point, specs, strict=True))
        )

    want = jax.jit(USES[use](formula(True, "silu")))(*POINT)
    with jax.set_mesh(mesh):
        got = jax.jit(USES[use](placed))(*POINT)
    assert_same(got, want)


@pytest.mark.parametrize("use", support.thinned(["jvp"], ["jvp", "grad of jvp", "Gauss-Newton"]))
@pytest.mark.parametrize(
    ("training", "dtype", "product"),
    [(False, "float32", "folded"), (True, "bfloat16", "input statistics")],
)
def test_through_fuse(use, training, dtype, product):
    kernel, spread = (
        RNG.normal(size=(3, 96)).astype("f"),
        RNG.normal(size=(40, 1, 1, 1)).astype("f"),
    )

    @jax.numpy_rank_promotion("allow")
    def block(x, scale, bias, residual, dtype=dtype):
        x = (x * spread + residual).reshape(-1, 3)
        h = x.astype(dtype) @ (kernel * scale[:, None]).astype(dtype)
        vector = jnp.tile(bias, 32)
        state = jbn.init_state(96)
        y, _ = jbn.batch_norm(h, None, vector, state, training=training, implementation="gpu")
        return jax.nn.relu(y).astype("f") / 16

    assert jbn.fuse(block).explain(*POINT)[0].product == product
    want = jax.jit(USES[use](lambda *point: block(*point, dtype="float32")))(*POINT)

    def error(f):
        got = jax.tree.leaves(jax.jit(USES[use](f))(*POINT))
        pairs = zip(got, jax.tree.leaves(want), strict=True)
        return max(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs)

    assert error(jbn.fuse(block)) <= 2 * error(block) + 2e-5 < 0.2


def test_inside_fuse():
    assert_same(jbn.fuse(push(ours(True, "relu")))(*POINT), push(formula(True, "relu"))(*POINT))
