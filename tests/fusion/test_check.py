"""`fused.check` passes where rounding explains the differences, and raises where it does not."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jbn
from jbn._core import pooling
from jbn._fusion import comparison
from jbn._fusion.products import rewrite
from tests.fusion.common import block, block_arrays, conv, norm, normal, vectors
from tests.support import compiling_for, same_bits

V, X = vectors(4), normal(0, 8, 4, 4, 4)


class Deep(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, x, train):
        for _ in range(3):
            h = nn.BatchNorm(not train, dtype=self.dtype)(nn.Conv(4, (3, 3), dtype=self.dtype)(x))
            x = nn.relu(h + x)
        return x.mean((1, 2)), x.argmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "card", "train", "mean"),
    [("float32", None, True, 100), ("bfloat16", "h100", True, 0), ("float32", "a100", False, 0)],
)
def test_a_sound_model_passes(dtype, card, train, mean):
    variables = Deep(dtype).init(jax.random.key(0), X, False)
    with compiling_for(card):
        report = jbn.fuse(Deep(dtype).apply).check(variables, X + mean, train, mutable=True)
    names = " ".join(difference.name for difference in report.differences)
    assert "output 1/batch_stats/BatchNorm_2/var" in names
    assert "params/Conv_0/kernel" in names
    assert "agree up to rounding" in str(report)


def test_a_wrong_output_raises_and_is_named(monkeypatch):
    fold = rewrite.fold
    monkeypatch.setattr(rewrite, "fold", lambda *a: [1.001 * v for v in fold(*a)])
    kernel = normal(1, 3, 3, 4, 4)
    with pytest.raises(ValueError, match=r"more than rounding explains(.|\n)*output y "):
        jbn.fuse(lambda x: {"y": norm(V, conv(x, kernel))[0]}).check(X)


def test_a_wrong_gradient_raises(monkeypatch):
    def leaky(kernel, window, x):
        y = pooling.max_pool(kernel, window, x)
        return y + (y - lax.stop_gradient(y)) / 100

    def stem(v, x):
        return nn.max_pool(norm(v, x, True)[0] + x, (2, 2), (2, 2))

    monkeypatch.setattr("jbn._core.norm.max_pool", leaky)
    with pytest.raises(ValueError, match=r"gradient of array \d (scale|bias)"):
        jbn.fuse(stem).check(V, X[:7])


def test_it_sees_an_nnx_models_state_and_changes_nothing():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    counted = (nnx.Param, nnx.BatchStat, nnx.RngCount)
    before = jax.tree.map(np.array, nnx.state(model, nnx.Any(*counted)))
    names = [difference.name for difference in jbn.nnx.fuse(model).check(X).differences]
    assert same_bits(before, nnx.state(model, nnx.Any(*counted)))
    assert "output state/0/layers/1/mean/value" in names
    assert any(name.startswith("gradient") and "layers/0/kernel" in name for name in names)


def test_a_ref_is_compared_and_left_as_it_is():
    running = jax.new_ref(V["mean"])

    def layer(x):
        y, state = norm(V | {"mean": running[...]}, x, True)
        running[...] = state.mean
        return y

    report = jbn.fuse(layer).check(X)
    assert any(difference.name.startswith("ref") for difference in report.differences)
    assert same_bits(running[...], V["mean"])


def test_a_function_without_a_gradient_has_its_outputs_compared():
    def halved(x):
        return lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, norm(V, x, True)[0])

    report = jbn.fuse(halved).check(X)
    assert [difference.name for difference in report.differences] == ["output"]
    assert "No gradients were compared" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,))):
        w, x = jax.device_put(block_arrays(jnp.bfloat16, 32), (P(), P("d")))
        assert not jbn.fuse(block).check(w, x).misses


def test_it_needs_real_arrays():
    fused = jbn.fuse(norm)
    with pytest.raises(TypeError, match="real arrays"):
        fused.check(V, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(fused.check)(V, X)


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        ([1, np.nan], [1, np.nan], True),
        ([1, 2], [1, np.nan], False),
        ([1, np.inf], [1, 2], False),
        ([0, 0], [0.007, 0.007], False),
    ],
)
def test_an_overflow_and_a_small_value_count(got, want, agrees):
    got, want = ({"a": np.float32(values), "b": np.float32(1)} for values in (got, want))
    overflowed = {"a": np.float32([np.inf, np.inf]), "b": np.float32(1)}
    assert (not comparison.compare(got, want, [overflowed]).misses) == agrees


def test_nudges_come_in_opposite_pairs_and_spare_whole_numbers():
    values = np.array([0, 1, 3, 0.3, -2.5])
    (up,), (down,) = itertools.islice(comparison.nudged([values], 1e-3), 2)
    np.testing.assert_allclose(up + down, 2 * values)
    assert (up != values).tolist() == [False, False, False, True, True]
