"""`fuse` as a function: its arguments, its errors, and JAX's transforms inside and around it."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import export

import jbn
from tests.fusion.common import (
    TRANSFORMS,
    assert_alike,
    assert_same,
    block,
    block_arrays,
    conv,
    fused_in,
    norm,
    normal,
    primitives,
)
from tests.support import each_value

W, X = block_arrays(jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "where", "training"), each_value(TRANSFORMS, ["inside", "around"], [True, False])
)
def test_transforms(name, where, training):
    function = functools.partial(block, training=training)
    if where == "around":
        assert_same(function, W, X, around=TRANSFORMS[name])
    else:
        rows = fused_in(TRANSFORMS[name](function), W, X)
        assert rows and all(row.endswith("residual, an elementwise function") for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["inside", "around"])
def test_vmap_with_an_axis_name(where):
    def per_example(f):
        return jax.vmap(f, (None, 0), (0, None), axis_name="batch")

    function = functools.partial(block, axis_name="batch")
    if where == "inside":
        got = assert_same(per_example(function), W, X[:, None])
    else:
        got = assert_same(function, W, X[:, None], around=per_example)
    assert_alike(got[0][1], block(W, X)[1], 1e-2)


def test_flags_and_strings_go_in_and_come_out():
    @jbn.fuse
    def function(x, mode, *, times):
        return {"y": norm(W, jnp.tile(x, times), mode == "train")[0], "mode": mode, "n": None}

    got = function(X, "train", times=8)
    assert (got["mode"], got["n"], function.__name__) == ("train", None, "function")
    assert_alike(got["y"], norm(W, jnp.tile(X, 8), True)[0])


def test_only_a_function_can_be_fused():
    with pytest.raises(TypeError, match="takes a function"):
        jbn.fuse(W)


def test_a_function_without_a_norm_warns_and_has_its_convolutions_rewritten():
    def stored_deviation(kernel, x):
        return (conv(x, kernel, feature_group_count=4) - 1) / abs(kernel[0, 0, 0])

    arguments = normal(0, 3, 3, 1, 4), X.astype("float32")
    for function in (stored_deviation, jax.jit(stored_deviation)):
        with pytest.warns(UserWarning, match="no norm") as caught:
            assert_alike(jbn.fuse(function)(*arguments), function(*arguments))
            assert "convolution" not in primitives(jbn.fuse(function), *arguments)
        assert caught[0].filename == __file__
    report = jbn.fuse(stored_deviation).explain(*arguments)
    assert (len(report), len(report.convolutions)) == (0, 1)
    assert str(report).startswith("The function has no norm.")


def test_under_disable_jit_the_function_sees_values():
    def function(w, x):
        return float(block(w, x)[0].sum())

    with jax.disable_jit():
        assert jbn.fuse(function)(W, X) == function(W, X)


@pytest.mark.parametrize("axis_name", ["batch", ("host", "device.local")])
def test_explain_binds_the_axis_names_that_nothing_else_does(axis_name):
    flax_norm = nn.BatchNorm(False, use_scale=False, use_bias=False, axis_name=axis_name)

    def function(w, x):
        state = {"batch_stats": {"mean": w["mean"], "var": w["var"]}}
        y, _ = norm(w, jnp.tile(x, 8), True, axis_name=axis_name)
        return jax.nn.relu(flax_norm.apply(state, jnp.tanh(y), mutable=True)[0])

    for fuse in (jbn.fuse, jbn.nnx.fuse):
        rows = [(row.foreign, row.activation) for row in fuse(function).explain(W, X)]
        assert rows == [(False, "an elementwise function"), (True, "relu")]


def test_explain_lets_the_functions_own_errors_through():
    with pytest.raises(NameError, match="missing"):
        jbn.fuse(lambda x: missing).explain(X)  # noqa: F821


def test_an_inner_jit_shares_no_trace_with_plain_calls():
    inner = jax.jit(block)
    before = str(jax.make_jaxpr(inner)(W, X))
    assert jbn.fuse(inner).explain(W, X)[0].product == "input statistics"
    assert_alike(jbn.fuse(inner)(W, X), inner(W, X), computed_in="bfloat16")
    assert str(jax.make_jaxpr(inner)(W, X)) == before
    assert "jbn_norm " not in str(jax.make_jaxpr(jbn.fuse(inner))(W, X))


def test_fusing_twice_is_fusing_once():
    assert primitives(jbn.fuse(jbn.fuse(block)), W, X) == primitives(jbn.fuse(block), W, X)


def test_a_gradient_inside_is_right_and_explained():
    w, x = block_arrays()
    gradient = jax.grad(lambda w, x: block(w, x)[0].sum())
    assert_alike(jbn.fuse(gradient)(w, x), gradient(w, x))
    assert "inside `grad`" in jbn.fuse(gradient).explain(w, x)[0].reasons[0]


def test_effects_keep_their_order():
    seen = []

    def function(w, x):
        y, _ = norm(w, jnp.tile(x, 8), True)
        jax.debug.callback(lambda: seen.append("first"), ordered=True)
        residual = jnp.tile(-x, 8)
        jax.debug.callback(lambda _: seen.append("second"), residual, ordered=True)
        return y + residual

    jax.block_until_ready(jax.jit(jbn.fuse(function))(W, X))
    jax.effects_barrier()
    assert seen == ["first", "second"]


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_export_with_a_symbolic_batch(training):
    function = functools.partial(block, W, training=training)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 8, 8, 4"), X.dtype)
    exported = export.export(jax.jit(jbn.fuse(function)), platforms=["cpu", "cuda"])(spec)
    assert ("subtract" in exported.mlir_module()) == training
    for x in (X[:3], X):
        assert_alike(exported.call(x), function(x), computed_in="bfloat16")


def test_the_report_is_a_table():
    text = str(jbn.fuse(lambda p, x: block(p["stem"], x.astype("float32"))).explain({"stem": W}, X))
    assert text.splitlines()[-1].split()[:3] == ["stem", "8x8x8x32", "residual,"]
    assert "only in bfloat16" in text


def test_a_norm_in_a_linear_solve():
    def solved(w, x):
        def operator(v):
            return 9 * v + norm(w, v)[0] - norm(w, 0 * v)[0]

        return jax.scipy.sparse.linalg.cg(operator, jnp.tile(x, 8), maxiter=2)[0]

    assert_alike(*(jax.jit(f)(*block_arrays()) for f in (jbn.fuse(solved), solved)))


def test_as_a_class_attribute_it_binds_only_what_python_would():
    class Inner:
        def apply(self, x):
            return type(self).__name__, block(W, x)[0]

    class Owner:
        method = jbn.fuse(Inner.apply)
        bound = jbn.fuse(Inner().apply)

    assert (Owner().method(X)[0], Owner().bound(X)[0]) == ("Owner", "Inner")
