"""`convert` on models that know nothing of jbn."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbn
from jbn.linen import convert, freeze
from tests.linen.nets import (
    BATCH,
    STATS,
    Block,
    Compact,
    Fields,
    Scanned,
    Setup,
    changed,
    filled,
    flat,
)
from tests.nnx.common import close


@pytest.mark.parametrize(
    "model",
    [
        Setup(),
        Compact(),
        Compact(nn.jit(Block)),
        Compact(nn.remat(Block)),
        Scanned(remat=True),
    ],
)
@pytest.mark.slow
def test_same_results_but_a_bad_batch_is_skipped(model):
    variables = filled(model, BATCH)
    stock, converted = (
        jax.jit(functools.partial(m.apply, variables, mutable=STATS))
        for m in (model, convert(model))
    )
    chex.assert_trees_all_close(converted(BATCH), stock(BATCH), atol=1e-5)
    bad = np.full_like(BATCH, np.nan)
    assert not changed(variables["batch_stats"], converted(bad)[1]["batch_stats"])
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(stock(bad)[1]))


def test_options_apply_only_where_asked():
    variables = filled(Compact(), BATCH)
    _, new = convert(Compact(), "b", update_stats=False).apply(variables, BATCH, mutable=STATS)
    assert {path[0] for path in changed(variables["batch_stats"], new["batch_stats"])} == {"a", "c"}


def test_options_replace_those_of_jbns_own_layers():
    model = jbn.linen.BatchNorm(True, activation="relu", epsilon=3.0)
    variables = filled(model, BATCH)
    expected = model.clone(activation=None).apply(variables, BATCH)
    assert (expected < 0).any()
    np.testing.assert_array_equal(convert(model, activation=None).apply(variables, BATCH), expected)


@pytest.mark.slow
def test_options_that_change_the_variables():
    assert "batch_stats" not in filled(convert(Block(), track_running_stats=False), BATCH)
    old = filled(Block(), BATCH)
    _, new = convert(Block(), momentum=None).apply(old, BATCH, mutable=STATS)
    assert flat(new)["batch_stats/BatchNorm_0/count"].tolist() == [1] * 4


@pytest.mark.slow
def test_a_traced_momentum():
    model = nn.BatchNorm(False)
    variables = filled(model, BATCH)
    step = jax.jit(lambda m: convert(model, momentum=m).apply(variables, BATCH, mutable=STATS)[1])
    for momentum in (0.0, 0.5):
        mean = step(momentum)["batch_stats"]["mean"]
        np.testing.assert_allclose(mean, (1 - momentum) * BATCH.mean(0), rtol=1e-5)


def test_equal_conversions_compile_once():
    variables = filled(Block(), BATCH)

    @functools.partial(jax.jit, static_argnums=0)
    @chex.assert_max_traces(1)
    def run(model):
        return model.apply(variables, BATCH)

    first, second = (run(convert(Block(False), ["*"], renorm=[2, 1])) for _ in range(2))
    np.testing.assert_array_equal(first, second)


class Doubling(nn.BatchNorm):
    activation: str = "its own business"

    @nn.compact
    def __call__(self, x):
        return 2 * super().__call__(x)


class Rewritten(nn.BatchNorm):
    @nn.compact
    def __call__(self, x):
        self.variable("batch_stats", "var", jnp.ones, 4)
        return x - self.variable("batch_stats", "mean", jnp.zeros, 4).value


@pytest.mark.slow
def test_a_subclass_keeps_what_it_adds():
    model = Fields(Block(), Doubling(False))
    variables = filled(model, BATCH)
    outputs = [m.apply(variables, BATCH, mutable=STATS) for m in (convert(model), model)]
    close(*outputs, tolerance=1e-5)
    _, new = freeze(model, "*").apply(variables, BATCH, mutable=STATS)
    assert not changed(variables["batch_stats"], new["batch_stats"])


def test_a_subclass_that_computes_for_itself_is_refused():
    model = Fields(Block(), Rewritten(False))
    with pytest.raises(TypeError, match="Rewritten at 'b'"):
        filled(convert(model), BATCH)
    assert not changed(filled(convert(model, "a"), BATCH), filled(model, BATCH))


def test_nothing_to_convert():
    for model in (convert(nn.LayerNorm()), convert(Compact(), "head")):
        with pytest.raises(ValueError, match="covers no batch norm"):
            filled(model, BATCH)
    with pytest.raises(ValueError, match="covers no batch norm"):
        convert(nn.Dense(2)).apply(filled(nn.Dense(2), BATCH), BATCH)


def test_bad_options():
    with pytest.raises(TypeError, match="Did you mean `momentum`"):
        convert(Block(), momentun=0.5)
    with pytest.raises(ValueError, match="activation"):
        convert(Block(), activation="softmax")


def test_a_norm_without_statistics_is_found_again_behind_a_cached_jit():
    inner = nn.jit(Block)(norm=functools.partial(jbn.linen.BatchNorm, track_running_stats=False))
    variables = filled(nn.Sequential([inner]), BATCH)
    for model in (convert(nn.Sequential([inner]), activation="relu") for _ in range(2)):
        assert all(model.apply(variables, BATCH).min() == 0 for _ in range(2))
