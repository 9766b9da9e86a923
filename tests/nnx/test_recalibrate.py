import weakref

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jbn
from tests.nnx.common import (
    Net,
    Stack,
    Wired,
    X,
    arrays,
    changed,
    close,
    conv,
    linear,
    norm,
    normal,
    put,
    snapshot,
    stats,
)


def direct(model, batch):
    return model(batch)


def test_pools_uneven_batches_by_count_and_skips_bad_ones():
    layer = norm(cls=nnx.BatchNorm)
    put(layer.var, jnp.array([np.nan]))
    batches = [X, X.at[0].set(np.inf), jnp.array([[10.0], [14.0]])]
    jbn.nnx.recalibrate(layer, iter(batches))
    close(stats(layer), (6, np.var([1, 2, 3, 6, 10, 14])))


def test_only_the_statistics_change():
    def forward(m, x):
        x = m.drop(m.frozen(x), deterministic=False)
        return m.still(m.second(m.first(x, use_running_average=True)))

    model = Wired(
        forward,
        frozen=norm(),
        drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
        first=norm(cls=nnx.BatchNorm),
        second=norm(momentum=None, unbiased=True, renorm=(3, 5), use_running_average=True),
        still=norm(update_stats=False),
        unused=norm(),
    )
    put(model.frozen.mean, jnp.array([1.0]))
    jbn.nnx.freeze(model, "frozen")
    graphdef, before = nnx.graphdef(model), arrays(model)
    with pytest.warns(UserWarning, match="left old statistics in 'unused'"):
        jbn.nnx.recalibrate(model, [X, X], call=direct)
    assert nnx.graphdef(model) == graphdef
    expected = {"first/mean": 2, "first/var": 3.5, "second/count": 2, "second/var": 8 / 7}
    assert changed(before, model) - {"second/mean"} == set(expected)
    close({path: arrays(model)[path] for path in expected}, expected)


def test_takes_masks_and_layers_built_for_pmap():
    layer = norm(axis_name="devices")
    mask = np.array([[True], [True], [True], [False]])
    jbn.nnx.recalibrate(layer, [(X, mask)], call=lambda m, b: m(b[0], mask=b[1]))
    close(stats(layer), (2, 2 / 3))


def test_holds_no_batch_and_shows_progress(capsys):
    alive = []

    def batches():
        for i in range(20):
            assert sum(ref() is not None for ref in alive) <= 2
            batch = X + i
            alive.append(weakref.ref(batch))
            yield batch

    layer = norm()
    pytest.importorskip("tqdm")
    jbn.nnx.recalibrate(layer, batches(), call=direct, progress=True)
    assert "20batch" in capsys.readouterr().err
    close(stats(layer), (12.5, 3.5 + np.var(range(20))))


def breaks():
    yield X
    raise OSError("disk")


@pytest.mark.parametrize(
    ("batches", "call", "error", "message"),
    [
        (list, direct, ValueError, "empty"),
        (breaks, direct, OSError, "disk"),
        (lambda: [X, jnp.ones((4, 3))], direct, ValueError, "shape"),
        (lambda: [X * np.nan], direct, ValueError, "finite"),
        (lambda: [X], lambda model, batch: None, ValueError, "runs the model"),
        (lambda: X, None, TypeError, r"`\[batch\]`"),
        (lambda: {"image": X}, direct, TypeError, r"`\[batch\]`"),
    ],
)
def test_errors_leave_the_model_as_it_was(batches, call, error, message):
    model = nnx.Sequential(norm(cls=nnx.BatchNorm))
    model.eval()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        jbn.nnx.recalibrate(model, batches(), call=call)
    assert snapshot(model) == before


def test_one_batch_of_images_is_not_read_as_many():
    with pytest.raises(TypeError, match="one batch"):
        jbn.nnx.recalibrate(nnx.Sequential(conv(1, 1), norm()), np.ones((8, 5, 5, 1)))


def test_nothing_to_recalibrate_raises():
    model = Net()
    jbn.nnx.freeze(model, "*")
    with pytest.raises(ValueError, match="every norm is frozen"):
        jbn.nnx.recalibrate(model, [X])


@pytest.mark.slow
@pytest.mark.parametrize("call", [None, direct, nnx.jit(direct)])
def test_under_scan_and_remat(call):
    x = normal((8, 4), mean=1)
    model, expected = Stack(), Stack(momentum=0.0)
    expected(x)
    jbn.nnx.recalibrate(model, [x, x], call=call)
    close(arrays(model), arrays(expected))


@pytest.mark.exhaustive
def test_restores_the_accuracy_that_slow_momentum_loses():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    order = np.random.default_rng(0).permutation(len(digits.data))
    x, y = digits.data[order].astype(np.float32), digits.target[order]
    batches = list(zip(x[:1280].reshape(20, 64, 64), y[:1280].reshape(20, 64), strict=True))
    hidden = norm(64, momentum=0.99, activation="relu")
    model = nnx.Sequential(linear(64, 64), hidden, linear(64, 10, 1))
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    for batch in batches * 3:
        step(model, optimizer, *batch)
    model.eval()
    stale = (model(x[1280:]).argmax(-1) == y[1280:]).mean()
    assert "stale" in {problem.kind for problem in jbn.nnx.diagnose(model, x[:64]).problems}
    jbn.nnx.recalibrate(model, (images for images, _ in batches))
    fresh = (model(x[1280:]).argmax(-1) == y[1280:]).mean()
    assert fresh > 0.97 and fresh - stale > 0.03
    assert not jbn.nnx.diagnose(model, x[:64]).problems
