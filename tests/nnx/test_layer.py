"""jbn's layer against Flax's."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._kernels import table
from tests.nnx.common import (
    Net,
    X,
    arrays,
    changed,
    close,
    needs_flax_12,
    norm,
    normal,
    roughen,
    stats,
)

BOTH = (nnx.BatchNorm, jbn.nnx.BatchNorm)
slow = pytest.mark.slow


def run(layer, x, **kwargs):
    """The output, gradients and new state of one call."""

    def loss(layer, x):
        y = layer(x, **kwargs)
        return (y * normal(y.shape, 7)).real.sum(), y

    grads, y = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, x)
    return y, grads, nnx.state(layer)


def test_signature_extends_flaxs():
    assert issubclass(jbn.nnx.BatchNorm, nnx.BatchNorm)
    assert jbn.nnx.BatchNorm.__name__ == "BatchNorm"
    for method in ("__init__", "__call__"):
        theirs, ours = (inspect.signature(getattr(cls, method)).parameters for cls in BOTH)
        for name, parameter in theirs.items():
            assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)


def doubled_scale(arrays, dtype):
    x, mean, var, scale, bias = arrays
    return x, mean, var, 2 * scale, bias


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"axis": 1, "momentum": 0.3, "epsilon": 0.1}, {"mask": normal((6, 1, 4)) > 0}),
        ({"use_scale": False, "use_running_average": True}, {}),
        pytest.param({}, {}, marks=slow),
        pytest.param({"use_bias": False, "use_fast_variance": False}, {}, marks=slow),
        pytest.param({"use_bias": False, "use_scale": False}, {}, marks=slow),
        pytest.param({"use_running_average": True}, {"use_running_average": False}, marks=slow),
        pytest.param({"use_running_average": None}, {"use_running_average": True}, marks=slow),
        pytest.param({"axis": (-1,)}, {}, marks=slow),
        pytest.param({"promote_dtype": doubled_scale}, {}, marks=[slow, needs_flax_12]),
    ],
)
def test_output_gradients_and_state_match(options, call):
    x = normal((6, 4, 4), mean=1, std=2)
    theirs, ours = (run(roughen(norm(4, cls, **options)), x, **call) for cls in BOTH)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    close(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"use_scale": False}, {"use_bias": False}])
def test_random_draws_match(options):
    init = nnx.initializers.normal(1.0)

    def build(cls):
        rngs = nnx.Rngs(3)
        return arrays((cls(4, scale_init=init, bias_init=init, rngs=rngs, **options), rngs))

    np.testing.assert_equal(*map(build, BOTH))


@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": jnp.float16},
        {"param_dtype": jnp.bfloat16},
        {"use_scale": False, "use_bias": False},
    ],
)
def test_output_dtype_matches(x_dtype, options):
    def dtypes(cls):
        def call(x):
            layer = norm(4, cls, **options)
            return layer(x), nnx.state(layer)

        return jax.eval_shape(call, jax.ShapeDtypeStruct((8, 4), x_dtype))

    assert jax.tree.leaves(dtypes(BOTH[0])) == jax.tree.leaves(dtypes(BOTH[1]))


@pytest.mark.slow
def test_tuple_axes_keep_flat_variables():
    x = normal((2, 8, 3), mean=1)
    # Flax's layer can read such statistics, and fails to update them.
    theirs, ours = (roughen(norm(6, cls, axis=(2, 0), momentum=0.0)) for cls in BOTH)
    close(ours(x, True), theirs(x, True))
    ours(x)
    close(stats(ours), (np.mean(x, 1).ravel(), np.var(x, 1).ravel()))


@slow
@pytest.mark.filterwarnings("ignore:(scatter inputs|Casting complex)")
def test_complex_input_matches():
    x = normal((8, 4), mean=1) + 1j * normal((8, 4), 1, mean=-2)
    theirs, ours = (roughen(norm(4, cls, momentum=0.0)) for cls in BOTH)
    close(run(ours, x)[:2], run(theirs, x)[:2])
    close(stats(ours), (np.mean(x, 0), np.var(x, 0)))


@slow
@pytest.mark.parametrize("groups", [None, [[0, 1], [2, 3]]])
def test_axis_name_matches(groups):
    x = normal((4, 3, 4), mean=1)

    def mapped(cls):
        def call(x):
            layer = norm(4, cls, axis_name="b", axis_index_groups=groups)
            return layer(x), layer.mean[...], layer.var[...]

        if groups:
            return jax.pmap(call, axis_name="b")(x)
        return jax.jit(jax.vmap(call, axis_name="b"))(x)

    close(*map(mapped, BOTH))


@needs_flax_12
def test_partitioning_metadata_matches():
    mesh = jax.make_mesh((2,), ("model",), axis_types=(AxisType.Auto,))
    options = {
        "scale_init": nnx.with_partitioning(nnx.initializers.ones, ("model",)),
        "bias_metadata": {"out_sharding": ("model",), "tag": "shift"},
    }
    with jax.set_mesh(mesh):
        theirs, ours = (norm(4, cls, **options) for cls in BOTH)
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    assert ours.bias[...].sharding == theirs.bias[...].sharding


@needs_flax_12
@pytest.mark.parametrize("cls", [pytest.param(BOTH[0], marks=slow), BOTH[1]])
def test_statistics_are_sharded_like_the_channels_under_an_explicit_mesh(cls):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    x, traces = np.asarray(normal((8, 4), mean=1)), []

    @nnx.jit
    def step(layer, x):
        traces.append(None)
        return layer(x)

    with jax.set_mesh(mesh):
        sharded = {"out_sharding": ("model",)}
        layer = norm(4, cls, momentum=0.0, scale_metadata=sharded, bias_metadata=sharded)
        jbn.nnx.convert(layer, unbiased=False)
        for _ in range(2):
            y = step(layer, jax.device_put(x, P("data", "model")))
    assert len(traces) == 1
    assert layer.var[...].sharding.is_equivalent_to(NamedSharding(mesh, P("model")), 1)
    close((y, stats(layer)), ((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), (x.mean(0), x.var(0))))


@needs_flax_12
def test_views_set_the_mode_and_share_variables():
    layer = norm(use_running_average=None)
    with pytest.raises(ValueError, match="use_running_average"):
        layer(X)
    close(nnx.view(layer, use_running_average=True)(X), X)
    nnx.view(layer, use_running_average=False)(X)
    close(stats(layer), (0.3, 1.25))
    assert "use_running_average" in nnx.view_info(layer)


@slow
def test_linen_bridge_matches():
    def bridged(cls):
        module = nnx.bridge.to_linen(cls, 1, momentum=0.9)
        variables = module.init(jax.random.key(0), X)
        y, updates = module.apply(variables, X, mutable=["batch_stats"])
        return y, variables["params"], updates["batch_stats"]

    theirs, ours = map(bridged, BOTH)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    close(ours, theirs)


@pytest.mark.parametrize(("writer", "reader"), [BOTH, BOTH[::-1]])
def test_checkpoints_load_in_both_directions(writer, reader):
    source, target = roughen(Net(writer)), Net(reader)
    data = serialization.to_bytes(nnx.to_pure_dict(nnx.state(source)))
    state = nnx.state(target)
    nnx.replace_by_pure_dict(state, serialization.from_bytes(nnx.to_pure_dict(state), data))
    nnx.update(target, state)
    np.testing.assert_equal(arrays(target), arrays(source))
    if reader is jbn.nnx.BatchNorm:  # Flax's cannot update these read-only NumPy arrays.
        close(*((net(normal((8, 4))), nnx.state(net)) for net in (target, source)))


@slow
@pytest.mark.parametrize(("writer", "reader"), [BOTH, BOTH[::-1]])
def test_orbax_checkpoints_load_in_both_directions(writer, reader, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    source, target = roughen(Net(writer)), Net(reader)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "net", nnx.state(source))
        checkpointer.wait_until_finished()
        nnx.update(target, checkpointer.restore(tmp_path / "net", nnx.state(target)))
    np.testing.assert_equal(arrays(target), arrays(source))


def losses(model):
    xs = normal((200, 32, 4), mean=1)
    optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)

    @nnx.scan
    def train(carry, x):
        model, optimizer = carry
        target = jnp.sin(x[:, :2] + x[:, 2:])
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - target) ** 2))(model)
        optimizer.update(model, grads)
        return carry, loss

    return np.asarray(train((model, optimizer), xs)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 2e-5), pytest.param("bfloat16", 0.03, marks=pytest.mark.exhaustive)],
)
def test_200_training_steps_match(dtype, tolerance):
    expected = losses(Net(nnx.BatchNorm, dtype=dtype))
    assert expected[-10:].mean() < expected[0] / 3
    for name in table.IMPLEMENTATIONS:
        actual = losses(Net(jbn.nnx.BatchNorm, dtype=dtype, implementation=name))
        np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_added_options_reach_the_function():
    x, residual = normal((8, 4), mean=1), normal((8, 4), 1)
    options = {"unbiased": True, "activation": "silu", "ghost_size": 4}
    layer = roughen(norm(4, renorm=(1, 0), implementation="autodiff", **options))
    state = jbn.State(*stats(layer), np.zeros(4, np.int32))
    call = {"residual": residual, "momentum": 0.5, "renorm": (2.0, 1.0)}
    options |= call | {"training": True, "implementation": "autodiff"}
    y, state = jbn.batch_norm(x, layer.scale[...], layer.bias[...], state, **options)
    close((layer(x, **call), stats(layer)), (y, state[:2]))


def test_momentum_none_counts_and_averages():
    layer = norm(momentum=None)
    layer(X), layer(X + 2)
    close(arrays(layer, nnx.BatchStat), {"count": 2, "mean": 4, "var": 3.5})
    layer = norm()
    layer.momentum = None
    with pytest.raises(ValueError, match="no `count` variable"):
        layer(X)


def test_layers_that_do_not_update_or_track():
    still, bare = norm(update_stats=False), norm(track_running_stats=False, momentum=None)
    before = arrays(still)
    bare.eval()
    close((still(X), bare(X)), [(X - 3) / np.sqrt(3.5 + 1e-5)] * 2)
    assert not changed(before, still)
    assert set(arrays(bare)) == {"scale", "bias"}


def test_wrong_axis_names_the_fix():
    with pytest.raises(ValueError, match="axis=1"):
        norm(4)(jnp.ones((2, 4, 3)))


def test_pickles():
    layer = roughen(norm(activation="relu"))
    jbn.nnx.freeze(layer, "*")
    twin = pickle.loads(pickle.dumps(layer))
    close(twin(X), layer(X), 0)
    assert jbn.nnx.frozen_paths(twin) == ["bias", "mean", "scale", "var"]
