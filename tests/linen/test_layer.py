"""`jbn.linen.BatchNorm` against Flax's layer, and the cases where it must do better."""

import dataclasses
import functools
import inspect

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import jbn
from jbn._kernels import table
from jbn.linen import BatchNorm
from tests.linen.nets import BATCH, KEY, STATS, Block, Compact, W, X, changed, filled, normal
from tests.support import thinned

IMAGES = normal(4, 3, 2, 5)
RANDOM = {"scale_init": nn.initializers.normal(1.0), "bias_init": nn.initializers.normal(1.0)}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def test_same_name_arguments_and_defaults():
    assert BatchNorm.__name__ == "BatchNorm" and issubclass(BatchNorm, nn.BatchNorm)
    theirs, ours = (
        [(f.name, f.default) for f in dataclasses.fields(cls) if f.name not in ("parent", "name")]
        for cls in (nn.BatchNorm, BatchNorm)
    )
    assert ours[: len(theirs)] == theirs
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls.__call__).parameters.values()]
        for cls in (nn.BatchNorm, BatchNorm)
    )
    assert ours[: len(theirs)] == theirs


def everything_about(cls, options, x, call):
    """Variables at init, then output, new statistics and gradients in each mode."""
    norm = cls(**RANDOM, **options)
    # Without the barrier, XLA may skip the rounding of new bfloat16 parameters.
    variables = jax.lax.optimization_barrier(norm.init(KEY, x, False, **call))
    found = [variables]
    for running in (False, True):

        def loss(params, x, stats=variables["batch_stats"], running=running):
            given = {"params": params, "batch_stats": stats}
            y, new = norm.apply(given, x, running, mutable=STATS, **call)
            return (y * normal(*y.shape, seed=3)).real.sum(), (y, new)

        wrt = (0, 1) if jnp.issubdtype(x.dtype, jnp.inexact) else 0
        grads, (y, new) = jax.grad(loss, wrt, has_aux=True)(variables.get("params", {}), x)
        variables = variables | new
        found += [y, new, grads]
    return found


@pytest.mark.parametrize(
    ("options", "x", "call"),
    [
        slow({"axis": (3, 1), "momentum": 0.5, "epsilon": 0.1}, IMAGES, {}),
        ({}, BATCH, {}),
        slow({"use_scale": False}, IMAGES, {"mask": normal(4, 3, 1, 1) > 0}),
        exhaustive({}, IMAGES, {}),
        exhaustive({"axis": 1}, IMAGES, {}),
        exhaustive({"axis": [-1, 2]}, IMAGES, {}),
        exhaustive({"axis": 0}, IMAGES, {}),
        exhaustive({"use_bias": False}, IMAGES, {}),
        exhaustive({"use_bias": False, "use_scale": False}, IMAGES, {}),
        exhaustive({"use_fast_variance": False}, IMAGES, {}),
        slow({"force_float32_reductions": False}, IMAGES, {}),
        slow({}, IMAGES, {"mask": (normal(4, 3, 2, 5, seed=1) > 0).astype(np.float32)}),
        slow({}, IMAGES + 1j * normal(4, 3, 2, 5, seed=1), {}),
        slow({}, (IMAGES * 9).astype(np.int32), {}),
        slow({}, IMAGES.astype(jnp.bfloat16), {}),
        slow({"use_bias": False, "use_scale": False}, IMAGES.astype(jnp.float16), {}),
        slow({"dtype": jnp.bfloat16}, IMAGES, {}),
        exhaustive({"param_dtype": jnp.bfloat16}, IMAGES, {}),
        slow({"param_dtype": jnp.bfloat16}, IMAGES.astype(jnp.bfloat16), {}),
    ],
)
def test_matches_flax(options, x, call):
    theirs, ours = (
        jax.jit(lambda x, cls=cls: everything_about(cls, options, x, call))(x)
        for cls in (nn.BatchNorm, BatchNorm)
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    assert not changed(ours[0], theirs[0])
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        tolerance = max(2e-5, float(jnp.finfo(a.dtype).eps))
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), rtol=0)


@pytest.mark.parametrize("x_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_statistics_are_wide_where_flaxs_are_narrow(x_dtype, dtype):
    options = {"force_float32_reductions": False, "param_dtype": jnp.bfloat16, "dtype": dtype}
    x, norms = BATCH.astype(x_dtype), [cls(False, **options) for cls in (nn.BatchNorm, BatchNorm)]
    variables = jax.eval_shape(norms[0].init, KEY, x)
    theirs, ours = (
        jax.eval_shape(lambda v, n=n: n.apply(v, x, mutable=STATS), variables) for n in norms
    )
    assert ours[0] == theirs[0] and variables["batch_stats"]["mean"].dtype == jnp.bfloat16
    wide = ours[1], jax.eval_shape(norms[1].init, KEY, x)["batch_stats"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(wide)} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("groups", [None, [[0, 1], [2, 3]]])
def test_axis_name_matches_flax(groups):
    def run(cls):
        norm = cls(False, axis_name="i", axis_index_groups=groups, **RANDOM)
        variables = norm.init(KEY, IMAGES[0])  # the axis is not bound here
        step = jax.grad(lambda x: (norm.apply(variables, x, mutable=STATS)[0] ** 3).sum())
        return jax.pmap(lambda x: (norm.apply(variables, x, mutable=STATS), step(x)), "i")(IMAGES)

    chex.assert_trees_all_close(run(BatchNorm), run(nn.BatchNorm), rtol=1e-4, atol=1e-4)


def test_the_mode_is_given_once_and_training_needs_mutable_statistics():
    variables = filled(BatchNorm(True), BATCH)
    with pytest.raises(ValueError, match="must be passed"):
        BatchNorm().apply(variables, BATCH)
    with pytest.raises(ValueError, match="just once"):
        BatchNorm(True).apply(variables, BATCH, True)
    with pytest.raises(Exception, match="immutable"):
        BatchNorm(False).apply(variables, BATCH)


@pytest.mark.slow
def test_partitioning_metadata():
    boxed = {name: nn.with_partitioning(init, ("model",)) for name, init in RANDOM.items()}
    theirs, ours = nn.BatchNorm(False, **boxed), BatchNorm(False, **boxed)
    variables = ours.init(KEY, BATCH)
    chex.assert_trees_all_equal(variables, theirs.init(KEY, BATCH))
    assert nn.get_partition_spec(variables)["params"]["scale"] == P("model")
    box = functools.partial(nn.Partitioned, names=("model",))
    variables["batch_stats"] = jax.tree.map(box, variables["batch_stats"])
    outputs = [norm.apply(variables, BATCH, mutable=STATS) for norm in (ours, theirs)]
    chex.assert_trees_all_close(*outputs, atol=1e-5)


def test_checkpoints_load_both_ways():
    theirs, ours = Block(), Block(norm=BatchNorm)
    for source, target in ((theirs, ours), (ours, theirs)):
        saved = filled(source, BATCH)
        saved |= source.apply(saved, BATCH, mutable=STATS)[1]
        loaded = serialization.from_bytes(filled(target, BATCH), serialization.to_bytes(saved))
        assert not changed(saved, loaded)
        expected = source.clone(train=False).apply(saved, BATCH)
        np.testing.assert_allclose(target.clone(train=False).apply(loaded, BATCH), expected, 1e-5)


def test_through_the_bridge_to_nnx():
    def run(module):
        model = nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(BATCH)
        y = model(BATCH, mutable=STATS)
        return y, nnx.to_pure_dict(nnx.state(model, (nnx.Param, nnx.BatchStat)))

    expected = run(nn.BatchNorm(False, **RANDOM))
    assert np.all(expected[1]["mean"] != 0)
    for module in (BatchNorm(False, **RANDOM), jbn.linen.convert(nn.BatchNorm(False, **RANDOM))):
        chex.assert_trees_all_close(run(module), expected, atol=1e-5)
    assert np.all(run(jbn.linen.freeze(nn.BatchNorm(False), "*"))[1]["mean"] == 0)


@pytest.mark.slow
def test_the_nnx_layer_through_the_bridge_to_linen():
    def run(cls):
        model = nnx.bridge.to_linen(cls, 4)
        return model.apply(model.init(KEY, BATCH), BATCH, mutable=STATS)

    chex.assert_trees_all_close(run(jbn.nnx.BatchNorm), run(nnx.BatchNorm), atol=1e-5)


@functools.cache
def losses(dtype, implementation):
    """200 steps from one seed. No implementation means Flax's layer."""
    norm = nn.BatchNorm
    if implementation:
        norm = functools.partial(BatchNorm, implementation=implementation)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(8, (2, 2), use_bias=False, dtype=dtype)(x)
            x = nn.tanh(norm(False, dtype=dtype)(x)).reshape(len(x), -1)
            x = nn.tanh(norm(False, dtype=dtype)(nn.Dense(8, use_bias=False, dtype=dtype)(x)))
            return nn.Dense(1)(x)[:, 0]

    data, tx = normal(200, 32, 3, 3, 2), optax.sgd(0.02, momentum=0.9)

    def step(carry, x):
        def loss(params):
            y, new = Net().apply({"params": params, **stats}, x, mutable=STATS)
            return jnp.mean((y - jnp.tanh(x[:, 0, 0, 0] - x[:, 1, 1, 1])) ** 2), new

        params, stats, state = carry
        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = tx.update(grads, state)
        return (optax.apply_updates(params, updates), stats, state), value

    @jax.jit
    def train():
        stats = Net().init(KEY, data[0])
        params = stats.pop("params")
        return jax.lax.scan(step, (params, stats, tx.init(params)), data)[1]

    return np.asarray(train())


@pytest.mark.slow
@pytest.mark.parametrize("implementation", thinned(["portable"], table.IMPLEMENTATIONS))
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-4), (jnp.bfloat16, 5e-2)])
def test_200_steps_give_flaxs_losses(dtype, tolerance, implementation):
    expected = losses(dtype, None)
    assert expected[-20:].mean() < expected[0] / 5
    np.testing.assert_allclose(losses(dtype, implementation), expected, rtol=tolerance)


def steps(norm, batches, mean=0.0, var=1.0, **call):
    """The last output, the mean and the variance after training on one channel."""
    variables = filled(norm, X)
    params = {"scale": jnp.ones(1, norm.param_dtype), "bias": jnp.zeros(1, norm.param_dtype)}
    stats = variables["batch_stats"] | {"mean": jnp.full(1, mean), "var": jnp.full(1, var)}
    step = jax.jit(lambda s, x: norm.apply({"params": params, **s}, x, mutable=STATS, **call))
    new = {"batch_stats": jax.tree.map(lambda a: np.asarray(a), stats)}
    for x in batches:
        y, new = step(new, x)
    return y, new["batch_stats"]["mean"].item(), new["batch_stats"]["var"].item()


NORM = BatchNorm(False, momentum=0.9)


def test_large_mean():
    x = (10000 + np.resize([1, -1], (64, 1))).astype(np.float32)
    y, _, var = steps(NORM.clone(momentum=0.0), [x])
    assert var == pytest.approx(1, rel=1e-5)
    np.testing.assert_allclose(y, x - 10000, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 1e-3)])
def test_wide_values(dtype, tolerance):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(m, s, (32, 56, 56, 64)).astype(dtype) for m, s in ((50, 20), (0, 1)))
    norm = BatchNorm(dtype=dtype, use_scale=False, use_bias=False, track_running_stats=False)
    y, pull = jax.vjp(lambda x: norm.apply({}, x), x)
    wide, axes = x.astype(np.float64), (0, 1, 2)
    deviation = np.sqrt(wide.var(axes) + 1e-5)
    expected = (wide - wide.mean(axes)) / deviation
    dx = (w - w.mean(axes, np.float64) - expected * (w * expected).mean(axes)) / deviation
    for got, want in ((y, expected), (pull(w)[0], dx)):
        assert np.abs(np.asarray(got) - want).max() <= tolerance * np.abs(want).max()


def test_an_overflowed_batch_is_skipped():
    bad = np.where(X == 3, np.inf, X).astype(np.float32)
    assert steps(NORM, [bad] + [X] * 20)[1:] == steps(NORM, [X] * 20)[1:]


def test_one_value_per_channel_warns_but_not_in_init():
    NORM.clone(ghost_size=4).init(KEY, X[:1])
    with pytest.warns(jbn.DegenerateBatchWarning):
        assert steps(NORM, [X[:1]] * 50)[1:] == (0, 1)


def test_nothing_to_count():
    assert steps(NORM, [X[:0]], 2.0, 3.0)[1:] == (2, 3)
    y, *state = steps(NORM, [X], 2.0, 3.0, mask=np.zeros((4, 1), bool))
    assert state == [2, 3] and np.isfinite(y).all()


@pytest.mark.slow
def test_nan_in_the_padding():
    x = np.concatenate([X, np.full((2, 1), np.nan, np.float32)])
    variables = NORM.init(KEY, X)

    def loss(params, given):
        y, _ = NORM.apply(variables | {"params": params}, given, mask=x == x, mutable=STATS)
        return (y[:4] * W).sum()

    grads, dx = jax.jit(jax.grad(loss, (0, 1)))(variables["params"], x)
    np.testing.assert_allclose(dx.ravel(), [0.8877, -1.0595, -0.0668, 0.2386, 0, 0], atol=1e-4)
    np.testing.assert_allclose(grads["scale"], [4.8107], atol=1e-4)


@pytest.mark.parametrize(("counted", "expected"), [(5, (5, 18.8)), (4, (3, 3.5))])
@pytest.mark.slow
def test_uneven_and_empty_shards(counted, expected):
    norm = BatchNorm(False, momentum=0.0, axis_name="i")
    variables = filled(norm, X)
    x = np.concatenate([X, [[13], [0], [0], [0]]]).astype(np.float32)
    step = jax.shard_map(
        lambda x, mask: norm.apply(variables, x, mask=mask, mutable=STATS)[1]["batch_stats"],
        mesh=jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",)),
        in_specs=P("i"),
        out_specs=P(),
    )
    stats = jax.jit(step)(x, np.arange(8)[:, None] < counted)
    assert (stats["mean"].item(), stats["var"].item()) == pytest.approx(expected, rel=1e-5)


def test_statistics_are_not_narrowed():
    y, *_ = steps(BatchNorm(True, dtype=jnp.float16), [np.float16([[-300], [300]])], var=90000.0)
    assert y.dtype == jnp.float16 and y.ravel().tolist() == [-1, 1]


@pytest.mark.slow
def test_a_bfloat16_layer_does_not_stall():
    norm = BatchNorm(False, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    assert steps(norm, [X.astype(jnp.bfloat16)] * 1000)[1] == pytest.approx(2.99987, abs=5e-5)


def test_pytorchs_conventions():
    assert steps(NORM.clone(unbiased=True), [X])[1:] == pytest.approx((0.3, 1.3667), abs=1e-4)


@pytest.mark.slow
def test_second_derivative():
    norm = BatchNorm(use_scale=False, use_bias=False, track_running_stats=False)
    first = jax.grad(
        lambda t: (W * norm.apply({}, X + t * np.float32([[1], [0], [-1], [2]]))).sum()
    )
    assert jax.jit(jax.value_and_grad(first))(0.0) == pytest.approx((1.43176, -2.14354), abs=1e-4)


@pytest.mark.slow
def test_added_options_reach_the_pure_function():
    options = {"activation": "silu", "ghost_size": 4, "unbiased": True}
    call = {"residual": normal(8, 4, seed=2), "momentum": 0.5, "renorm": (2.0, 0.5)}
    norm = BatchNorm(False, renorm=(1.0, 0.0), implementation="autodiff", **options)
    variables = filled(norm, BATCH)
    y, new = jax.jit(lambda call: norm.apply(variables, BATCH, mutable=STATS, **call))(call)
    scale, bias = variables["params"]["scale"], variables["params"]["bias"]
    expected, state = jbn.batch_norm(
        BATCH, scale, bias, jbn.init_state(4), training=True, **options, **call
    )
    chex.assert_trees_all_close(
        (y, new["batch_stats"]), (expected, {"mean": state.mean, "var": state.var}), atol=1e-5
    )
    with pytest.raises(ValueError, match="implementation"):
        filled(BatchNorm(False, implementation="cudnn"), BATCH)


def test_no_momentum_averages_all_batches_and_is_the_only_option_to_add_a_variable():
    norm = BatchNorm(False, momentum=None)
    assert set(filled(norm, X)["batch_stats"]) == {"mean", "var", "count"}
    assert steps(norm, [X, X + 3, X + 6])[1:] == pytest.approx((6, 3.5))
    without_count = filled(NORM, X)
    expected = BatchNorm(True).apply(without_count, X)
    np.testing.assert_array_equal(BatchNorm(True, momentum=None).apply(without_count, X), expected)


def test_statistics_can_be_left_alone_or_left_out():
    variables = filled(NORM, X)
    expected, _ = NORM.apply(variables, X, mutable=STATS)
    np.testing.assert_array_equal(NORM.clone(update_stats=False).apply(variables, X), expected)
    untracked = BatchNorm(True, track_running_stats=False)
    assert set(filled(untracked, X)) == {"params"}
    np.testing.assert_allclose(untracked.apply({"params": variables["params"]}, X), expected, 1e-6)


def test_changing_the_import_keeps_the_names():
    ours = Compact(functools.partial(Block, norm=BatchNorm))
    assert not changed(filled(ours, BATCH), filled(Compact(), BATCH))
