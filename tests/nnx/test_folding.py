"""`folded` and `conv_norm`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbn
from tests.nnx.common import (
    Net,
    Stack,
    Wired,
    close,
    conv,
    host_init,
    linear,
    nodes,
    norm,
    normal,
    put,
    roughen,
    snapshot,
)
from tests.support import flops

ROWS, IMAGES = normal((8, 4)), normal((2, 5, 5, 4))
slow = pytest.mark.slow


def check_folded(model, x, left=(), tolerance=2e-5, **kwargs):
    before = snapshot(roughen(model))
    result = jbn.nnx.folded(model, x, **kwargs)
    assert snapshot(model) == before
    assert set(nodes(result, nnx.BatchNorm)) == set(left)
    model.eval()
    actual, expected = nnx.jit(lambda *nets: [net(x, **kwargs) for net in nets])(result, model)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)
    close(actual, expected, tolerance)
    return result


def through(change):
    """A custom convolution that changes its kernel first."""
    return lambda x, k, *args, **kwargs: jax.lax.conv_general_dilated(x, change(k), *args, **kwargs)


def transposed(**options):
    return nnx.ConvTranspose(4, 4, (3, 3), kernel_init=host_init(0), rngs=nnx.Rngs(0), **options)


def by_products(x, kernel, *args, **kwargs):
    taps = [jnp.einsum("nhwi,io->nhwo", x, kernel[i, 1]) for i in range(3)]
    return sum(taps) + jnp.stack(taps, axis=1).sum(1)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (lambda: conv(4, 4, feature_group_count=2), {"activation": "relu"}),
        (lambda: conv(4, 4, feature_group_count=4, use_bias=False), {"use_scale": False}),
        (lambda: linear(4, 4), {"use_scale": False, "use_bias": False, "cls": nnx.BatchNorm}),
        (lambda: conv(4, 4, conv_general_dilated=by_products), {"axis": 3}),
        (lambda: conv(4, 4, conv_general_dilated=through(lambda k: k.swapaxes(2, 3))), {}),
        (lambda: transposed(strides=2), {"activation": "gelu"}),
        (lambda: transposed(transpose_kernel=True), {"activation": jnp.tanh}),
        pytest.param(
            lambda: conv(4, 4, (3,), mask=1.0 * (normal((3, 4, 4)) > 0)), {"epsilon": 1}, marks=slow
        ),
    ],
)
def test_folds_each_kind_of_layer(layer, options):
    check_folded(nnx.Sequential(layer(), norm(4, **options)), IMAGES)


@pytest.mark.parametrize("build", [Net, pytest.param(Stack, marks=slow)])
def test_folds_whole_models(build):
    result = check_folded(build(), ROWS)
    assert not nnx.state(result, nnx.BatchStat)


def test_keeps_residual_activation_and_dtype():
    def forward(m, x, train):
        return jbn.nnx.conv_norm(m.a, m.bn_a, m.bn_b(m.b(x), not train, residual=x), residual=x)

    half = {"dtype": jnp.bfloat16, "activation": "relu6"}
    layers = {"a": linear(4, 4), "bn_a": norm(4, **half), "b": linear(4, 4, 1), "bn_b": norm(4)}
    model = Wired(forward, **layers)
    jbn.nnx.freeze(model, "*a")
    result = check_folded(model, ROWS, tolerance=2**-8, train=False)
    with pytest.raises(ValueError, match="cannot use batch statistics"):
        result(ROWS, train=True)


def stores(m, x):
    m.kept = nnx.data(nnx.Intermediate(h := m.fc(x)))
    return m.bn(h)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.bn(h := m.fc(x)) + h,
        lambda m, x: (m.bn(h := m.fc(x)), h),
        lambda m, x: m.bn(h := m.fc(x), residual=h),
        lambda m, x: m.bn(jnp.tanh(m.fc(x))),
        lambda m, x: m.bn(m.fc(m.fc(x))),
        lambda m, x: m.bn(m.bn(m.fc(x))),
        lambda m, x: m.bn(m.fc(x)) @ m.fc.kernel[...].T,
        lambda m, x: m.bn(m.fc(x)) * m.bn.scale[...],
        pytest.param(lambda m, x: m.bn(m.fc(x), use_running_average=False), marks=slow),
        pytest.param(lambda m, x: m.bn(m.fc(nnx.jit(lambda f: f(x))(m.fc))), marks=slow),
        pytest.param(stores, marks=slow),
    ],
)
def test_leaves_a_norm_that_cannot_be_folded(forward):
    tricky = Wired(forward, fc=linear(4, 4), bn=norm(4))
    check_folded(nnx.Sequential(linear(4, 4), norm(4), tricky), ROWS, left=["layers/2/bn"])


def test_a_tied_kernel_keeps_its_values_elsewhere():
    model = nnx.Sequential(linear(4, 4), norm(4), linear(4, 4))
    model.layers[2].kernel = model.layers[0].kernel
    check_folded(model, ROWS)


def test_the_copy_outlives_the_original():
    model = nnx.Sequential(linear(4, 4), norm(4), linear(4, 4))
    result = jbn.nnx.folded(model, ROWS)
    model.layers[2].kernel[...].delete()
    assert np.isfinite(result(ROWS)).all()


class Squared(nnx.Linear):
    def __call__(self, x):
        return super().__call__(x) ** 2


UNFOLDABLE = [
    (lambda: conv(4, 4, conv_general_dilated=through(lambda k: k / k.std((0, 1, 2)))), {}),
    (lambda: conv(4, 4, conv_general_dilated=through(lambda k: k[..., ::-1])), {}),
    (lambda: conv(4, 4, conv_general_dilated=through(lambda k: k + 1)), {}),
    (lambda: conv(4, 4, conv_general_dilated=through(jnp.round)), {}),
    (lambda: conv(4, 4, conv_general_dilated=through(lambda k: k * k)), {}),
    (lambda: Squared(4, 4, rngs=nnx.Rngs(0)), {}),
    (lambda: linear(4, 4), {"axis": 1}),
    (lambda: linear(4, 4), {"track_running_stats": False}),
    (lambda: linear(4, 4, param_dtype=jnp.complex64), {}),
]


@pytest.mark.parametrize(("layer", "options"), UNFOLDABLE)
def test_nothing_is_folded_where_that_would_be_wrong(layer, options):
    x, first, second = normal((2, 4, 4, 4)), layer(), norm(4, use_running_average=True, **options)
    with pytest.raises(ValueError, match="no norm to fold"):
        jbn.nnx.folded(nnx.Sequential(first, second), x)
    roughen((first, second))
    close(jax.jit(lambda x: jbn.nnx.conv_norm(first, second, x))(x), second(first(x)))


@pytest.mark.skipif(not hasattr(nnx, "WeightNorm"), reason="uses what Flax 0.12 added")
def test_a_kernel_that_its_wrapper_rewrites_is_neither_folded_nor_frozen():
    model = nnx.Sequential(nnx.WeightNorm(linear(4, 4), rngs=nnx.Rngs(0)), norm(4))
    with pytest.raises(ValueError, match="no norm to fold"):
        jbn.nnx.folded(model, ROWS)
    with pytest.raises(TypeError, match="inside a WeightNorm"):
        jbn.nnx.freeze(model, "*")


def test_a_kernel_that_would_overflow_float16_is_not_folded():
    half = {"dtype": jnp.float16}
    first, second = linear(4, 4, **half), norm(4, use_running_average=True, **half)
    put(second.var, jnp.zeros(4))
    put(second.scale, jnp.full(4, 1000.0))
    with pytest.raises(ValueError, match="no norm to fold"):
        jbn.nnx.folded(nnx.Sequential(first, second), ROWS)
    assert np.isfinite(jbn.nnx.conv_norm(first, second, ROWS * 1e-3)).all()


@pytest.mark.parametrize(
    ("layer", "options", "frozen"),
    [
        (lambda: conv(4, 4, feature_group_count=2), {"activation": "relu"}, True),
        pytest.param(lambda: conv(4, 4), {"activation": "relu"}, False, marks=slow),
        pytest.param(lambda: linear(4, 4), {"use_scale": False}, True, marks=slow),
        pytest.param(
            lambda: conv(4, 4, use_bias=False, conv_general_dilated=by_products),
            {"activation": "silu", "use_bias": False},
            True,
            marks=slow,
        ),
    ],
)
def test_conv_norm_matches_output_gradients_and_state(layer, options, frozen):
    def run(forward):
        model = roughen(Wired(forward, conv=layer(), bn=norm(4, **options)))
        if frozen:
            jbn.nnx.freeze(model, "bn", params=False)

        def loss(model, x, residual):
            y = model(x, residual)
            return (y * normal(y.shape, 7)).sum(), y

        grad = nnx.jit(nnx.grad(loss, argnums=(0, 1, 2), has_aux=True))
        return grad(model, IMAGES, normal(IMAGES.shape, 1)), nnx.state(model)

    fused = run(lambda m, x, r: jbn.nnx.conv_norm(m.conv, m.bn, x, residual=r))
    close(fused, run(lambda m, x, r: m.bn(m.conv(x), residual=r)))


@pytest.mark.parametrize(
    "function", [jax.lax.conv_general_dilated, pytest.param(by_products, marks=slow)]
)
def test_conv_norms_gradient_does_not_need_the_convolutions_output(function):
    def products(forward):
        layers = (
            conv(4, 8, conv_general_dilated=function, dtype=jnp.bfloat16),
            norm(8, use_running_average=True),
        )
        graphdef, params, rest = nnx.split(layers, nnx.Param, ...)
        grad = jax.grad(lambda params: forward(*nnx.merge(graphdef, params, rest)).sum())
        return flops(grad, params)

    fused = products(lambda c, n: jbn.nnx.conv_norm(c, n, IMAGES))
    assert fused < 0.8 * products(lambda c, n: n(c(IMAGES)))


@pytest.mark.parametrize("training", [False, True])
def test_conv_norm_takes_flaxs_layer(training):
    first, second = roughen(
        (linear(4, 4), norm(4, nnx.BatchNorm, use_running_average=not training))
    )
    close(jbn.nnx.conv_norm(first, second, ROWS, residual=ROWS), second(first(ROWS)) + ROWS)
