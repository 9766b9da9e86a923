"""`fuse` on norms that are not jbn's, and on what only looks like one."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from tests.fusion.common import (
    TRANSFORMS,
    assert_alike,
    assert_same,
    block_arrays,
    conv,
    fused_in,
    normal,
)
from tests.support import each_value, pairwise, thinned

W, X = block_arrays()
AXES = (0, 1, 2)


def _two_pass(w, h):
    centred = h - h.mean(AXES)
    var = (centred * centred).mean(AXES)
    return centred / jnp.sqrt(var + 1e-3) * (1 + w["scale"]) + w["bias"], 0.9 * w["var"] + var


def _one_pass(w, h, hold=lambda v: v):
    wide = h.astype("float32")
    mean = hold(wide.mean(AXES, keepdims=True))
    var = hold(jnp.clip(jnp.square(wide).mean(AXES, keepdims=True) - mean**2, 0.5, 5))
    gain = w["scale"] * (var + 1e-3) ** -0.5
    return (h * gain + (w["bias"] - mean * gain)).astype(h.dtype), (mean, var)


def _fixed(w, h):
    return ((h - w["mean"]) * lax.rsqrt(w["var"]) * w["scale"] + w["bias"]).astype(h.dtype), ()


def _over(axes, w, h, **options):
    mean, var = (f(h, axes, keepdims=True, **options) for f in (jnp.mean, jnp.var))
    return (h - mean) * lax.rsqrt(var + 1e-3) * w["scale"] + w["bias"], var


def _centred_is_returned(w, h):
    centred = h - h.mean(AXES)
    return centred * lax.rsqrt((centred**2).mean(AXES)), centred


def _statistics_are_used_first(w, h):
    mean, var = h.mean(AXES), h.var(AXES)
    early = jnp.sin(h) * mean
    return (h - mean) * lax.rsqrt(var), early


def _block(normalize, w, x, activation=jax.nn.relu):
    h, state = normalize(w, conv(x, w["kernel"]) + W["bias"].astype(x.dtype))
    return activation(h + jnp.concatenate([x] * 8, -1)), state


FOUND = {
    "two passes": _two_pass,
    "one pass": _one_pass,
    "jnp.var": functools.partial(_over, AXES),
    "constant statistics": functools.partial(_one_pass, hold=lax.stop_gradient),
    "twice": lambda w, h: _one_pass(w, _two_pass(w, h)[0]),
    "fixed": _fixed,
    "statistics used first": _statistics_are_used_first,
}
LEFT = {
    "layer norm": functools.partial(_over, 3),
    "instance norm": functools.partial(_over, (1, 2)),
    "group norm": lambda w, h: (nn.GroupNorm(4, use_scale=False, use_bias=False).apply({}, h), ()),
    "masked": functools.partial(_over, AXES, where=np.arange(8).reshape(8, 1, 1, 1) < 5),
    "of a constant": lambda w, h: (h * lax.rsqrt(lax.stop_gradient(h).var(AXES)), ()),
    "a second use": _centred_is_returned,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FOUND)
def test_a_hand_written_norm_is_found(name):
    rows = fused_in(functools.partial(_block, FOUND[name]), W, X)
    assert rows[-1].endswith("residual, relu") and len(rows) == 1 + (name == "twice")


@pytest.mark.slow
@pytest.mark.parametrize("name", LEFT)
def test_a_look_alike_is_left(name):
    function = functools.partial(_block, LEFT[name])
    assert_same(function, W, X)
    rows = jbn.fuse(function).explain(W, X)
    assert all(row.fused == "nothing" and row.reasons for row in rows)
    assert len(rows) == (not name.endswith("norm"))


@pytest.mark.slow
@pytest.mark.parametrize(("normalize", "product"), [(_one_pass, "input"), (_fixed, "folded")])
def test_the_product_is_rewritten(normalize, product):
    function = functools.partial(_block, normalize, activation=jnp.tanh)
    w, x = block_arrays(jnp.bfloat16)
    assert fused_in(function, w, x)[0].startswith(product)
    assert "* Not jbn's" in str(jbn.fuse(function).explain(w, x))
    assert not jbn.fuse(function, input_statistics=False).explain(w, x)[0].fused.startswith("input")


@pytest.mark.parametrize("normalize", [_two_pass, _fixed])
def test_a_large_mean_costs_no_accuracy(normalize):
    w, h = W | {"mean": W["mean"] + 1e4}, normal(3, 8, 8, 8, 32) + 1e4
    wide, values = (jax.tree.map(lambda a: np.asarray(a, np.float64), a) for a in (w, h))
    mean, var, scale = values.mean(AXES), values.var(AXES) + 1e-3, 1 + wide["scale"]
    if normalize is _fixed:
        mean, var, scale = wide["mean"], wide["var"], wide["scale"]
    want = (values - mean) / np.sqrt(var) * scale + wide["bias"]
    fused, plain = (
        np.linalg.norm(jax.jit(f)(w, h)[0] - want) for f in (jbn.fuse(normalize), normalize)
    )
    assert fused <= 2 * plain


@pytest.mark.slow
def test_a_standardized_kernel_is_no_norm():
    def function(w, x):
        kernel = (w["kernel"] - w["kernel"].mean(AXES)) * lax.rsqrt(w["kernel"].var(AXES))
        return _two_pass(w, conv(x, kernel))

    assert len(fused_in(function, W, X)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "where", "normalize"),
    each_value(TRANSFORMS, ["inside", "around"], [_one_pass, _fixed]),
)
def test_transforms(name, where, normalize):
    function = functools.partial(_block, normalize)
    if where == "around":
        assert_same(function, W, X, around=TRANSFORMS[name])
    else:
        rows = fused_in(TRANSFORMS[name](function), W, X)
        assert name.startswith("vmap") or (rows and all("relu" in row for row in rows))


class Net(nn.Module):
    train: bool
    options: tuple = ()

    @nn.compact
    def __call__(self, x):
        def unit(x, features, size):
            # In training a bias has the gradient 0, and two roundings of that need not agree.
            x = nn.Conv(features, (size, size), use_bias=not self.train, dtype=x.dtype)(x)
            return nn.BatchNorm(not self.train, dtype=x.dtype, **dict(self.options))(x)

        return nn.relu(unit(nn.relu(unit(x, 4, 3)), 32, 1) + unit(x, 32, 1))


def _stock(net, x=X):
    variables = Net(False).init(jax.random.key(0), x)
    variables = jax.tree.map(lambda a: a + abs(normal(5, *a.shape)) / 4, variables)
    return functools.partial(net.apply, mutable=["batch_stats"]), variables


@pytest.mark.slow
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("options", [(), (("use_fast_variance", False),)])
def test_linen(train, options):
    rows = fused_in(*_stock(Net(train, options)), X)
    assert [row.removeprefix("folded").strip(", ") or "nothing" for row in rows] == [
        "relu", "nothing", "residual, relu",
    ]  # fmt: skip


def test_nnx():
    def run(fuse):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Conv(4, 8, 3, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.silu)
        loss = fuse(lambda model, x: (model(x) ** 3).mean())
        return nnx.jit(nnx.value_and_grad(loss))(model, X), nnx.state(model)

    assert_alike(run(jbn.nnx.fuse), run(lambda f: f))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    thinned(["inside", AxisType.Auto], ["inside", "around", AxisType.Auto, AxisType.Explicit]),
)
def test_on_a_mesh(how):
    by_hand = isinstance(how, str)
    mesh = Mesh(jax.devices()[:4], ("d",), axis_types=(AxisType.Auto if by_hand else how,))
    apply, variables = _stock(Net(True, (("axis_name", "d"),) * by_hand))
    mapped = jax.shard_map(mesh=mesh, in_specs=(P(), P("d")), out_specs=(P("d"), P()))
    if how == "inside":
        assert fused_in(mapped(apply), variables, X)[0] == "relu"
    elif how == "around":
        assert_same(apply, variables, X, around=mapped)
    else:
        with jax.set_mesh(mesh):
            placed = jax.device_put((variables, X), (P(), P("d")))
            assert fused_in(apply, *placed)[-1] == "residual, relu"


@pytest.mark.slow
@pytest.mark.parametrize("is_set", [True, False])
@pytest.mark.parametrize(("normalize", "product"), [(_one_pass, "input"), (_fixed, "folded")])
def test_the_product_is_rewritten_on_an_explicit_mesh(normalize, product, is_set):
    mesh = Mesh(jax.devices()[:4], ("d",), axis_types=(AxisType.Explicit,))
    w, x = jax.device_put(
        block_arrays(jnp.bfloat16, 32), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d")))
    )
    function = functools.partial(_block, normalize, activation=jnp.tanh)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        assert fused_in(function, w, x)[0].startswith(product)
        fused, plain = (jax.eval_shape(f, w, x) for f in (jbn.fuse(function), function))
    assert fused == plain


@pytest.mark.slow
def test_channels_split_over_explicit_axes_are_left():
    with jax.set_mesh(Mesh(jax.devices()[:4], ("d",), axis_types=(AxisType.Explicit,))):
        h = jax.device_put(normal(3, 8, 8, 8, 32), P(None, None, None, "d"))
        assert_alike(*(jax.jit(f)(W, h) for f in (jbn.fuse(_one_pass), _one_pass)))
        assert "Explicit" in jbn.fuse(_one_pass).explain(W, h)[0].reasons[0]


@pytest.mark.slow
@pytest.mark.parametrize("train", [True, False])
def test_export_with_a_symbolic_batch(train):
    apply = functools.partial(*_stock(Net(train)))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 8, 4"), X.dtype)
    assert_alike(jax.export.export(jax.jit(jbn.fuse(apply)))(spec).call(X), apply(X))


def _haiku(train):
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform_with_state
    def net(x, train):
        return jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, 3)(x), train) + x)

    params, state = net.init(jax.random.key(0), X, True)
    state = net.apply(params, state, X, True)[1]
    return lambda params, x: net.apply(params, state, x, train), params, X


def _keras(train):
    import keras

    x = keras.Input(X.shape[1:])
    h = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3, padding="same")(x))
    model = keras.Model(x, keras.layers.ReLU()(keras.layers.Add()([h, x])))
    state = [v.value for v in model.non_trainable_variables]
    params = [v.value for v in model.trainable_variables]
    return lambda params, x: model.stateless_call(params, state, x, training=train), params, X


def _equinox(train):
    import equinox as eqx

    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    layer, state = make(8, "batch", mode="batch")
    layer = eqx.nn.inference_mode(layer, not train)

    def apply(weight, x):
        own = eqx.tree_at(lambda layer: layer.weight, layer, weight)
        y, new = jax.vmap(own, (0, None), (0, None), axis_name="batch")(x, state)
        return jax.nn.relu(y + x), jax.tree.leaves(new)

    return apply, layer.weight, X


@pytest.mark.peers
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("library", [_haiku, _keras, _equinox])
def test_other_libraries(library, train):
    function, *args = library(train)

    def floats(*args):
        return [a for a in jax.tree.leaves(function(*args)) if jnp.result_type(a) == "float32"]

    (row,) = fused_in(floats, *args)
    assert row.endswith("residual, relu")


@pytest.mark.peers
@pytest.mark.parametrize(
    ("mode", "shape", "dtype"),
    pairwise(["batch", "ema"], [(6, 8), (6, 8, 5), (4, 8, 3, 3)], ["float32", "bfloat16"]),
)
def test_equinox_in_training(mode, shape, dtype):
    import equinox as eqx

    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    layer, state = make(8, "batch", mode=mode, dtype=jnp.dtype(dtype))

    def apply(x):
        y, new = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)
        statistics = [leaf for leaf in jax.tree.leaves(new) if jnp.ndim(leaf)]
        return jnp.tanh(y + x), statistics

    assert fused_in(apply, normal(0, *shape, dtype=dtype)) == ["residual, an elementwise function"]


class ByHand(nnx.Module):
    def __init__(self):
        self.mean, self.var = nnx.BatchStat(jnp.zeros(4)), nnx.BatchStat(jnp.ones(4))

    def __call__(self, x):
        return (x - self.mean[...]) / jnp.sqrt(self.var[...])


@pytest.mark.parametrize(
    "tool",
    [jbn.nnx.convert, lambda m: jbn.nnx.freeze(m, "*"), lambda m: jbn.nnx.recalibrate(m, [X])],
)
def test_the_other_tools_say_what_works_on_a_hand_written_norm(tool):
    with pytest.raises((TypeError, ValueError), match="gets `fuse`'s speed as it is"):
        tool(ByHand())
    assert jbn.nnx.fuse(ByHand()).explain(X)[0].foreign
