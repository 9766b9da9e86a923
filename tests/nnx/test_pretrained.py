"""The model tools on real weights."""

import jax
import numpy as np
import pytest
from flax import nnx

import jbn
from tests.nnx.common import nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def resnet():
    return jbn.models.resnet18(weights="timm/resnet18.a1_in1k", rngs=nnx.Rngs(0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [32, 224])
def test_folding_keeps_the_logits_and_leaves_no_norm(resnet, size):
    x = jax.random.normal(jax.random.key(0), (2, size, size, 3))
    result = jbn.nnx.folded(resnet, x)
    assert not nodes(result, nnx.BatchNorm | nnx.BatchStat)
    # A subclass with its own `__call__` keeps `conv_norm` from folding the reference too.
    unfolded = nnx.clone(resnet)
    for layer in nodes(unfolded, nnx.BatchNorm).values():
        object.__setattr__(layer, "__class__", Unfolded)
    actual, expected = nnx.jit(lambda a, b: (a(x), b(x)))(result, unfolded)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


class Unfolded(jbn.nnx.BatchNorm):
    def __call__(self, x, **kwargs):
        return super().__call__(x, **kwargs)


def test_healthy_weights_are_not_called_corrupt(resnet):
    diagnosis = jbn.nnx.diagnose(resnet)
    assert len(diagnosis.rows) == 20
    assert not diagnosis.problems
