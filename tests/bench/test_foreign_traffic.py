"""Bottleneck blocks with each library's own norm, under `fuse` alone, compiled for an H100."""

import jax
import jax.numpy as jnp
import pytest

import jbn
from tests.bench.common import published
from tests.fusion import nets
from tests.fusion.common import conv
from tests.support import thinned

pytestmark = pytest.mark.traffic
X = jax.ShapeDtypeStruct((128, 56, 56, 256), jnp.bfloat16)


def _bottlenecks(unit, x, relu=jax.nn.relu):
    for _ in range(3):
        x = relu(unit(relu(unit(relu(unit(x, 64, 1)), 64, 3)), 256, 1) + x)
    return x


def _flax(train):
    net = nets.Blocks("bottleneck", not train)
    x = jax.ShapeDtypeStruct((128, 224, 224, 3), jnp.bfloat16)
    state = jax.eval_shape(net.init, jax.random.key(0), x)

    def apply(params, state, x):
        return net.apply({"params": params, "batch_stats": state}, x, mutable=["batch_stats"])

    return apply, state["params"], state["batch_stats"], x


def _haiku(train):
    import haiku as hk

    def in_float32(create, shape, dtype, init, _):
        return create(shape, jnp.float32, init)

    def cast(get, value, context):
        return get(value).astype(context.original_dtype)

    def unit(x, channels, size, train):
        with hk.custom_creator(in_float32), hk.custom_getter(cast):
            x = hk.Conv2D(channels, size, with_bias=False)(x)
        return hk.BatchNorm(True, True, 0.9)(x.astype("float32"), train).astype(x.dtype)

    net = hk.transform_with_state(lambda x, train: _bottlenecks(lambda *a: unit(*a, train), x))
    params, state = jax.eval_shape(lambda x: net.init(jax.random.key(0), x, True), X)
    return lambda params, state, x: net.apply(params, state, None, x, train), params, state, X


def _keras(train):
    import keras

    options = {"dtype": "mixed_bfloat16"}

    def unit(x, channels, size):
        x = keras.layers.Conv2D(channels, size, padding="same", use_bias=False, **options)(x)
        return keras.layers.BatchNormalization(**options)(x)

    x = keras.Input(X.shape[1:], dtype="bfloat16")
    model = keras.Model(x, _bottlenecks(unit, x, keras.ops.relu))
    groups = model.trainable_variables, model.non_trainable_variables
    params, state = ([v.value for v in group] for group in groups)
    return lambda *args: model.stateless_call(*args, training=train), params, state, X


def _by_layer(norm, layout):
    """Blocks of plain convolutions, with `norm(params, state, x)` after each."""
    sizes = [(1, 1, 256, 64), (3, 3, 64, 64), (1, 1, 64, 256)] * 3

    def apply(params, state, x):
        layers, new = iter(zip(*params, state, strict=True)), []

        def unit(x, *_):
            kernel, own, old = next(layers)
            y, statistics = norm(own, old, conv(x, kernel, layout=(layout, "HWIO", layout)))
            new.append(statistics)
            return y.astype(x.dtype)

        return _bottlenecks(unit, x), new

    return apply, [jnp.ones(size) for size in sizes], [size[-1] for size in sizes]


def _equinox(train):
    import equinox as eqx

    def norm(layer, state, x):
        layer = eqx.nn.inference_mode(layer, not train)
        return jax.vmap(layer, (0, None), (0, None), "batch")(x.astype("float32"), state)

    apply, kernels, channels = _by_layer(norm, "NCHW")
    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    layers, state = zip(*(make(n, "batch", mode="batch") for n in channels), strict=True)
    arrays, rest = eqx.partition(layers, eqx.is_array)
    x = jax.ShapeDtypeStruct((128, 256, 56, 56), X.dtype)
    return lambda p, *a: apply((p[0], eqx.combine(p[1], rest)), *a), (kernels, arrays), state, x


def _halves(train):
    def norm(params, state, x):
        batch = jbn.moments(x) if train else state
        return jbn.normalize(x, *params, batch), batch

    apply, kernels, channels = _by_layer(norm, "NHWC")
    params = [(jnp.ones(n), jnp.zeros(n)) for n in channels]
    return apply, (kernels, params), list(map(jbn.init_state, channels)), X


LIBRARIES = {_flax: "Flax", _haiku: "Haiku", _keras: "Keras", _equinox: "Equinox", _halves: "jbn's"}
CASES = [(library, train) for library in LIBRARIES for train in (True, False)]


@pytest.mark.parametrize(("library", "train"), thinned([(_haiku, True)], CASES))
def test_a_librarys_own_norm_gains(library, train):
    apply, *arguments = library(train)

    def loss(*arguments):
        y, state = apply(*arguments)
        return (y.astype("float32") ** 2).mean(), state

    steps = {"plain": loss, "fused": jbn.fuse(loss)}
    steps = {name: (jax.value_and_grad(f, has_aux=True), *arguments) for name, f in steps.items()}
    plain, fused = jbn.profile(steps, "h100").values()
    want = published("### Norms that are not jbn's", LIBRARIES[library], column=0 if train else 1)
    assert [fused.bytes / plain.bytes, fused.memory / plain.memory] == want
