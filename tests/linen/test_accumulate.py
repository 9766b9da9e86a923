"""One update of the statistics for several micro-batches."""

import chex
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbn.linen import BatchNorm, accumulate, commit, convert, freeze
from tests.linen.nets import BATCH, STATS, Block, Scanned, X, changed, filled, flat, normal


def pooled(model, variables, batches, **call):
    variables = accumulate(variables)
    for x in batches:
        variables = {**variables, **model.apply(variables, x, mutable=STATS, **call)[1]}
    return commit(variables)


@pytest.mark.parametrize(
    ("options", "call", "batches", "expected"),
    [
        ({}, {}, [X[:2], X[2:]], {"mean": 0.3, "var": 1.25}),
        ({}, {}, [X[:2], X[2:] * np.inf, X[2:]], {"mean": 0.3, "var": 1.25}),
        ({}, {}, [], {"mean": 0, "var": 1}),
        ({}, {"momentum": 0.5}, [X[:2], X[2:]], {"mean": 1.5, "var": 2.25}),
        ({}, {"mask": np.array([[True], [False]])}, [X[:2], X[2:]], {"mean": 0.2, "var": 1}),
        ({"unbiased": True}, {}, [X[:2], X[2:]], {"mean": 0.3, "var": 1.366667}),
        ({"momentum": None}, {}, [X[:2], X[2:]], {"mean": 3, "var": 3.5, "count": 1}),
        ({"update_stats": False}, {}, [X[:2], X[2:]], {"mean": 0, "var": 1}),
    ],
)
def test_one_pooled_update(options, call, batches, expected):
    norm = BatchNorm(False, **({"momentum": 0.9} | options))
    stats = pooled(norm, filled(norm, X), batches, **call)["batch_stats"]
    assert {name: value.item() for name, value in stats.items()} == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_a_jitted_step_of_a_scanned_partly_frozen_model():
    model = freeze(convert(Scanned(remat=True)), "stack/b")
    variables, micro = filled(model, BATCH), normal(3, 8, 4)
    params = variables["params"]

    def gradient(stats, x):
        def loss(params):
            y, new = model.apply({"params": params, "batch_stats": stats}, x, mutable=STATS)
            return (y**2).sum(), new["batch_stats"]

        return jax.grad(loss, has_aux=True)(params)[::-1]

    @jax.jit
    def step(stats):
        stats, grads = jax.lax.scan(gradient, accumulate(stats), micro)
        return commit(stats), grads

    stats, grads = step(variables["batch_stats"])
    chex.assert_trees_all_equal_shapes_and_dtypes(stats, variables["batch_stats"])
    assert {path.split("/")[1] for path in changed(variables["batch_stats"], stats)} == {"a"}
    inputs = micro.reshape(-1, 4) @ params["stack"]["a"]["Dense_0"]["kernel"][0]
    np.testing.assert_allclose(
        flat(stats)["stack/a/BatchNorm_0/mean"][0], 0.1 * inputs.mean(0), 1e-4
    )
    np.testing.assert_allclose(
        flat(stats)["stack/a/BatchNorm_0/var"][0], 0.9 + 0.1 * inputs.var(0), 1e-4
    )
    assert np.all(flat(grads)["stack/a/Dense_0/kernel"] != 0)


@pytest.mark.slow
def test_micro_batches_are_normalized_as_usual_and_can_be_donated():
    norm = BatchNorm(False)
    variables = jax.tree.map(jnp.asarray, filled(norm, X))
    expected, _ = norm.apply(variables, X, mutable=STATS)
    step = jax.jit(
        lambda stats: norm.apply(variables | {"batch_stats": stats}, X, mutable=STATS),
        donate_argnums=0,
    )
    y, _ = step(accumulate(variables["batch_stats"]))
    np.testing.assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.slow
def test_pools_across_devices():
    norm = BatchNorm(False, momentum=0.9, axis_name="i")
    variables = filled(norm, X)
    step = jax.vmap(lambda x: pooled(norm, variables, [x[:1], x[1:]]), axis_name="i")
    stats = jax.jit(step)(X.reshape(2, 2, 1))["batch_stats"]
    np.testing.assert_allclose([stats["mean"], stats["var"]], [[[0.3]] * 2, [[1.25]] * 2], 1e-5)


def test_containers_and_boxes_come_back():
    norm = BatchNorm(False, momentum=0.9)
    variables = flax.core.freeze(jax.tree.map(lambda a: nn.Partitioned(a, ("x",)), filled(norm, X)))
    chex.assert_trees_all_equal(commit(accumulate(variables)), variables)
    mean = pooled(norm, variables, [X[:2], X[2:]])["batch_stats"]["mean"]
    assert mean.names == ("x",) and mean.value.item() == pytest.approx(0.3)


@pytest.mark.parametrize("train", [True, False])
def test_flaxs_layer_is_refused_rather_than_updated_twice(train):
    with pytest.raises(TypeError, match=r"jbn\.linen\.convert"):
        pooled(Block(train), filled(Block(), BATCH), [BATCH])


def test_misuse():
    variables = filled(Block(), BATCH)
    with pytest.raises(ValueError, match="already"):
        accumulate(accumulate(variables))
    with pytest.raises(ValueError, match="nothing to commit"):
        commit(variables)
    with pytest.raises(ValueError, match="no running statistics"):
        accumulate(variables["params"])
