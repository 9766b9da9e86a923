"""`fuse` on several devices: the same numbers, and no further collective."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from tests.fusion.common import assert_alike, block, block_arrays, conv, norm, with_gradients
from tests.support import COLLECTIVES, each_value, operations, pairwise

pytestmark = pytest.mark.slow
W, X = block_arrays(jnp.bfloat16, batch=16)
ACTIVATIONS = {"relu": lambda z: jax.nn.relu(z + 9), "gelu": jax.nn.gelu}


def _mesh(kind):
    return jax.make_mesh((4,), ("d",), (kind,))


def _shard_map(f, **options):
    mesh = _mesh(AxisType.Auto)
    return jax.shard_map(f, mesh=mesh, in_specs=(P(), P("d")), out_specs=(P("d"), P()), **options)


def _compare(plain, fused, kind, want):
    mesh = _mesh(kind)
    with jax.set_mesh(mesh):
        w, x = jax.device_put((W, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
        before, after = (jax.jit(with_gradients(f)).lower(w, x).compile() for f in (plain, fused))
        got = after(w, x)
    assert_alike(got, jax.jit(with_gradients(want))(W, X), computed_in="bfloat16")
    assert got[0][0].sharding.is_equivalent_to(x.sharding, 4)
    for name in COLLECTIVES:
        assert len(operations(after, name)) <= len(operations(before, name)), name


@pytest.mark.parametrize(
    ("kind", "training", "activation", "form"),
    each_value(["Auto", "Explicit"], [True, False], ACTIVATIONS, ["gpu", None]),
)
def test_a_sharded_batch(kind, training, activation, form):
    f = functools.partial(
        block, training=training, activation=ACTIVATIONS[activation], implementation=form
    )
    _compare(f, jbn.fuse(f), getattr(AxisType, kind), f)


@pytest.mark.parametrize(
    ("where", "training", "checked"), pairwise(["inside", "around"], [True, False], [True, False])
)
def test_shard_map(where, training, checked):
    f = functools.partial(block, training=training, axis_name="d")
    mapped = functools.partial(_shard_map, check_vma=checked)
    fused = jbn.fuse(mapped(f)) if where == "inside" else mapped(jbn.fuse(f))
    _compare(mapped(f), fused, AxisType.Auto, functools.partial(block, training=training))


@pytest.mark.parametrize("where", ["inside", "around"])
def test_pmap(where):
    f = functools.partial(block, axis_name="d")
    mapped = functools.partial(jax.pmap, axis_name="d", in_axes=(None, 0))
    fused = jbn.fuse(mapped(f)) if where == "inside" else mapped(jbn.fuse(f))
    x = X.reshape(4, 4, *X.shape[1:])
    assert_alike(
        with_gradients(fused)(W, x), with_gradients(mapped(f))(W, x), computed_in="bfloat16"
    )


@pytest.mark.parametrize(("kind", "training"), pairwise(["Auto", "Explicit"], [True, False]))
def test_sharded_channels(kind, training):
    def layer(w, x):
        state = jbn.State(w["mean"], w["var"], jnp.zeros_like(w["mean"], jnp.int32))
        h = x @ w["kernel"].astype(x.dtype)
        h, state = jbn.batch_norm(h, w["scale"], w["bias"], state, training=training)
        return jnp.tanh(h), state[:2]

    mesh, w = (
        jax.make_mesh((2, 4), ("d", "m"), (getattr(AxisType, kind),) * 2),
        W | {"kernel": W["kernel"][0, 0]},
    )
    want = with_gradients(layer)(w, X)
    with jax.set_mesh(mesh):
        w = {k: jax.device_put(v, P(None, "m") if v.ndim == 2 else P("m")) for k, v in w.items()}
        got = jax.jit(with_gradients(jbn.fuse(layer)))(w, jax.device_put(X, P("d")))
    assert_alike(got, want, computed_in="bfloat16")


@pytest.mark.parametrize("by_hand", [True, False])
def test_weights_that_are_closed_over_inside_shard_map(by_hand):
    def layer(x):
        h = conv(x, W["kernel"])
        return (h - W["mean"]) * jax.lax.rsqrt(W["var"]) if by_hand else norm(W, h)[0]

    x = X.astype("float32")
    with jax.set_mesh(_mesh(AxisType.Auto)):
        mapped = jax.shard_map(jbn.fuse(layer), in_specs=P("d"), out_specs=P("d"))
        got = jax.jit(with_gradients(mapped))(jax.device_put(x, P("d")))
    assert_alike(got, with_gradients(layer)(x))
