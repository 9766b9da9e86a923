"""Taylor series through jbn's norms, by `jax.experimental.jet`, are those through Flax's."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental.jet import jet

import jbn
from tests.layers.common import normal

X = normal(8, 5, 3)
MASK = np.arange(5)[None, :, None] < 4


class Net(nn.Module):
    training: bool
    masked: bool

    @nn.compact
    def __call__(self, x):
        norm = nn.BatchNorm(not self.training)
        return nn.tanh(norm(nn.Dense(4)(x), mask=MASK if self.masked else None))


def series(function, x=X):
    return jax.jit(lambda x: jet(function, (x,), ((x * x, x),)))(x)


def assert_same_series(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), got, want)


WAYS = {
    "convert": lambda net: jbn.linen.convert(net).apply,
    "freeze": lambda net: jbn.linen.freeze(net, "*", stats=False).apply,
    "fuse": lambda net: jbn.fuse(jbn.linen.convert(net).apply),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("training", "masked"), [(False, False), (True, False), (True, True)])
def test_linen(way, training, masked):
    net = Net(training, masked)
    variables = jax.tree.map(lambda a: a + 0.3, net.init(jax.random.key(0), X))
    got, want = (
        series(lambda x, apply=apply: apply(variables, x, mutable=["batch_stats"])[0])
        for apply in (WAYS[way](net), net.apply)
    )
    assert_same_series(got, want)


@pytest.mark.parametrize("training", [False, True])
def test_nnx(training):
    def through(api):
        norm = api.BatchNorm(3, use_running_average=not training, rngs=nnx.Rngs(0))
        return series(lambda x: nnx.clone(norm)(x))

    assert_same_series(through(jbn.nnx), through(nnx))


def test_the_pure_functions():
    def plain(x):
        centred = x - x.mean((0, 1), keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean((0, 1), keepdims=True) + 1e-5)

    want = series(plain)
    assert_same_series(series(lambda x: jbn.normalize(x, None, None, jbn.moments(x))), want)
    assert_same_series(
        series(lambda x: jbn.batch_norm(x, None, None, None, training=True)[0]), want
    )
