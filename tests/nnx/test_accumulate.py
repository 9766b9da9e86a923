import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbn
from tests.nnx.common import Net, Stack, X, arrays, close, norm, normal, snapshot, stats

HALVES = X.reshape(2, 2, 1)
call = nnx.jit(lambda model, x: model(x))


def eagerly(model, xs):
    with jbn.nnx.accumulate(model):
        for x in xs:
            model(x)


def around_jit(model, xs):
    with jbn.nnx.accumulate(model):
        for x in xs:
            call(model, x)


@nnx.jit
def scanned(model, xs):
    @nnx.scan(in_axes=(nnx.StateAxes({nnx.BatchStat: nnx.Carry, ...: None}), 0), out_axes=0)
    def gradient(model, x):
        return nnx.grad(lambda model: model(x).sum())(model)

    with jbn.nnx.accumulate(model):
        return gradient(model, xs)


def in_an_outer_scan(model, xs):
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def steps(model, xs):
        eagerly(model, xs)
        return model

    steps(model, xs[None])


@pytest.mark.parametrize(
    "run", [eagerly, around_jit, scanned, pytest.param(in_an_outer_scan, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "cls", [nnx.BatchNorm, pytest.param(jbn.nnx.BatchNorm, marks=pytest.mark.slow)]
)
def test_micro_batches_make_one_update(run, cls):
    model = nnx.Sequential(norm(cls=cls))
    run(model, HALVES)
    close(stats(model.layers[0]), (0.3, 1.25))
    assert type(model.layers[0]) is cls
    assert set(vars(model.layers[0])) == set(vars(norm(cls=cls)))


def test_each_micro_batch_is_normalized_alone():
    layer = norm()
    with jbn.nnx.accumulate(layer):
        close(layer(HALVES[1]), np.array([[-1], [1]]))
        close(stats(layer), (0, 1), 0)


def test_pools_by_count_and_drops_what_is_not_finite():
    layer = norm(momentum=None, unbiased=True)
    with jbn.nnx.accumulate(layer):
        layer(X)
        layer(jnp.array([[13.0], [np.nan]]), mask=np.array([[True], [False]]))
        layer(jnp.array([[1.0], [np.inf]]))
    close(arrays(layer, nnx.BatchStat), {"count": 1, "mean": 5, "var": 18.8 * 5 / 4})


def test_momentum_from_the_call_is_used():
    layer = norm()
    with jbn.nnx.accumulate(layer):
        for x in HALVES:
            layer(x, momentum=jnp.float32(0.5))
    close(stats(layer), (1.5, 2.25))


def test_frozen_norms_eval_mode_and_errors_update_nothing():
    model = nnx.Sequential(norm(), norm(use_running_average=True))
    jbn.nnx.freeze(model, "layers/0")
    before = snapshot(model)[1]
    eagerly(model, HALVES)
    model.train()
    with pytest.raises(ValueError, match="inside an `accumulate`"), jbn.nnx.accumulate(model):
        model(X)
        eagerly(model, HALVES)
    assert snapshot(model)[1] == before


@pytest.mark.slow
@pytest.mark.parametrize("build", [Net, Stack])
def test_whole_models_match_ghost_batches(build):
    x = normal((16, 4), mean=1)
    model, ghost = build(), build(jbn.nnx.BatchNorm, ghost_size=8)
    grads = scanned(model, x.reshape(2, 8, 4))
    expected = nnx.grad(lambda model: model(x).sum())(ghost)
    # A norm follows each of these biases, so their gradients are rounding errors around 0.
    nonzero = nnx.Not(nnx.All(nnx.PathContains("fc"), nnx.PathContains("bias")))
    close(
        jax.tree.map(lambda g: g.sum(0), nnx.filter_state(grads, nonzero)),
        nnx.filter_state(expected, nonzero),
    )
    close(arrays(model), arrays(ghost))


@pytest.mark.slow
def test_pools_over_devices_in_groups():
    def device(xs):
        layer = norm(momentum=0.0, axis_name="d", axis_index_groups=[[0, 1], [2, 3]])
        eagerly(layer, xs)
        return layer.mean[...], layer.var[...]

    xs = normal((4, 2, 3, 1))
    groups = np.asarray(xs).reshape(2, -1, 1).repeat(2, axis=0)
    close(jax.jit(jax.vmap(device, axis_name="d"))(xs), (groups.mean(1), groups.var(1)))
