"""What a norm takes in after it: a sum, an activation, max pooling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jbn
from tests.fusion.common import (
    assert_alike,
    assert_same,
    fused_in,
    norm,
    normal,
    vectors,
    with_gradients,
)
from tests.fusion.generated.layers import clipped_gradient
from tests.support import NAMED, pairwise, thinned

V, X, R = vectors(8), 3 * normal(0, 6, 5, 8), normal(1, 6, 5, 8)


ACTIVATIONS = {
    "relu6": jax.nn.relu6,
    "hard_swish": jax.nn.hard_swish,
    "gelu": jax.nn.gelu,
    "mish": jax.nn.mish,
    "leaky_relu": lambda z: jax.nn.leaky_relu(z, 0.2),
    "own": lambda z: jnp.where(z > 1, jnp.sqrt(abs(z)), z * z),
    "straight through": lambda z: z + lax.stop_gradient(jnp.round(z) - z),
    "custom_vjp": clipped_gradient,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_fuse_finds_any_elementwise_function(name):
    (fused,) = fused_in(lambda v, x, r: ACTIVATIONS[name](r + norm(v, x, True)[0]), V, X, R)
    assert fused.startswith("residual, ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "training"), pairwise(ACTIVATIONS, NAMED[:2], [True, False])
)
def test_batch_norm_takes_any_elementwise_function(name, form, training):
    def inside(v, x, r):
        return norm(v, x, training, residual=r, activation=ACTIVATIONS[name], implementation=form)[
            0
        ]

    def outside(v, x, r):
        return ACTIVATIONS[name](norm(v, x, training, implementation="autodiff")[0] + r)

    assert_alike(*(jax.jit(with_gradients(f))(V, X, R) for f in (inside, outside)))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", jnp.sin])
def test_bias_activation(activation):
    function = getattr(jax.nn, activation) if isinstance(activation, str) else activation

    def ours(x, bias, r):
        return jbn.bias_activation(x, bias, axis=1, residual=r, activation=activation)

    def plain(x, bias, r):
        return (function or jnp.positive)(x + bias[:, None] + r)

    assert_alike(*(jax.jit(with_gradients(f))(X, normal(2, 5), R) for f in (ours, plain)))


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "hard_tanh"])
def test_a_piecewise_linear_activation_keeps_no_floats(activation):
    def saved(activation):
        call = lambda x: norm(V, x, activation=activation, implementation="gpu")[0]  # noqa: E731
        kept = jax.jit(lambda x: jax.vjp(call, x)[1])
        pull = jax.jit(lambda pullback: pullback(X)).lower(jax.eval_shape(kept, X))
        return pull.compile().memory_analysis().argument_size_in_bytes

    assert saved(activation) < X.nbytes / 2 < saved("gelu")


def test_a_learned_slope_gets_its_gradient():
    def inside(slope, x):
        return norm(V, x, True, activation=lambda z: jax.nn.leaky_relu(z, slope))[0]

    def outside(slope, x):
        return jax.nn.leaky_relu(norm(V, x, True)[0], slope)

    assert_alike(*(with_gradients(f)(jnp.float32(0.3), X) for f in (inside, outside)))
    assert fused_in(outside, jnp.float32(0.3), X) == ["nothing"]


@pytest.mark.parametrize(
    "activation",
    [
        "softmax",
        "glu",
        "no such",
        3,
        jnp.cumsum,
        lambda z: z - z.mean(),
        lambda z: z[::-1],
        jnp.sort,
    ],
)
def test_anything_else_is_refused(activation):
    for call in (lambda **o: norm(V, X, **o), lambda **o: jbn.bias_activation(X, None, **o)):
        with pytest.raises((ValueError, TypeError), match="elementwise"):
            call(activation=activation)


def _both(v, x, r):
    y = norm(v, x, True)[0]
    return jax.nn.relu(y), y


def _gated_by_itself(v, x, r):
    y = norm(v, x, True)[0]
    return y + y.mean(0) * r


def _residual_from_statistics(v, x, r):
    y, state = norm(v, x, True)
    return y + r * state.mean


def _late_residual(v, x, r):
    y, state = norm(v, x, True)
    return jax.nn.relu(y + jnp.sin(r) @ jnp.eye(8)), state.var


def _shared_residual(v, x, r):
    first, second = norm(v, x)[0], norm(v, r, True)[0]
    return first + second, second


def _statistic_as_residual(v, x, r):
    row, (y, state) = norm(v, x[0, :1])[0], norm(v, x, True)
    mean = state.mean[None]
    return y + jnp.sin(r), row + mean


LOOK_ALIKES = {
    "the residual is a later norm's output": (_shared_residual, ["residual", "nothing"]),
    "the residual is a later norm's statistic": (_statistic_as_residual, ["residual", "residual"]),
    "an output is a use": (_both, ["nothing"]),
    "the residual depends on it": (_gated_by_itself, ["nothing"]),
    "the residual uses its statistics": (_residual_from_statistics, ["nothing"]),
    "a later residual": (_late_residual, ["residual, relu"]),
    "a broadcast": (lambda v, x, r: jax.nn.relu(norm(v, x)[0] + r[0]), ["nothing"]),
    "a difference": (lambda v, x, r: jax.nn.relu(r - norm(v, x)[0]), ["nothing"]),
    "softmax": (lambda v, x, r: jax.nn.softmax(norm(v, x)[0]), ["nothing"]),
    "its own relu first": (lambda v, x, r: norm(v, x, activation="relu")[0] + r, ["relu"]),
    "two norms in a sum": (
        lambda v, x, r: jax.nn.relu(norm(v, x, True)[0] + norm(v, r, True)[0]),
        ["nothing", "residual, relu"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    function, expected = LOOK_ALIKES[name]
    assert fused_in(function, V, X, R) == expected


POOLS = [((3, 3), (2, 2), "SAME"), ((2, 2), (2, 2), "VALID"), ((3, 2), (2, 1), ((1, 1), (0, 1)))]


@pytest.mark.parametrize("pool", thinned([0, 2], range(3)))
def test_max_pooling_breaks_ties_as_xla_does(pool):
    def stem(v, x):
        return linen.max_pool(jax.nn.relu(norm(v, x, True)[0]), *POOLS[pool])

    assert fused_in(stem, V, jnp.round(normal(0, 2, 7, 6, 8))) == ["relu, max pooling"]


def test_max_pooling_keeps_nan_under_grad():
    fused = jbn.fuse(lambda x: linen.max_pool(norm(V, x)[0], *POOLS[1]))
    y, _ = jax.vjp(fused, normal(0, 1, 2, 2, 8).at[0, 1, 0, 3].set(np.nan))
    assert np.isnan(y).ravel().tolist() == [i == 3 for i in range(8)]


def test_relu_is_taken_in_under_vmap():
    def member(x):
        return jax.nn.relu(jbn.batch_norm(x, None, None, None, training=True, axis_name="i")[0])

    (row,) = jbn.fuse(jax.vmap(member, axis_name="i")).explain(jnp.ones((4, 3)))
    assert row.fused == "relu"


def test_a_function_whose_gradient_rule_raises_is_left_with_the_reason():
    @jax.custom_jvp
    def for_inference(z):
        return jnp.round(z)

    @for_inference.defjvp
    def _(primals, tangents):
        raise RuntimeError("not for training")

    fused = jbn.fuse(lambda x: for_inference(norm(V, x)[0]))
    assert_alike(fused(X), jnp.round(norm(V, X)[0]))
    assert "not for training" in fused.explain(X)[0].reasons[0]


def test_a_norms_own_activation_may_hold_its_shape():
    def stem(v, x):
        y, _ = norm(v, x, True, activation=lambda z: jnp.maximum(z, jnp.zeros(x.shape)))
        return linen.max_pool(y, *POOLS[1])

    assert fused_in(stem, V, normal(0, 2, 4, 4, 8))[0].endswith("max pooling")


def test_an_activation_without_forward_mode_under_grad_of_vmap():
    def member(x):
        return clipped_gradient(norm(V, x, True)[0])

    assert_same(member, X, around=jax.vmap)
