"""Stock networks with `convert`, `freeze` and `fuse`, beside Flax, compiled for absent cards."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._bench import programs, targets, traffic
from jbn._bench.networks import Network
from jbn._cli import digits, training
from tests.bench.common import published
from tests.fusion import nets
from tests.fusion.common import conv, norm, vectors
from tests.support import operations, thinned

pytestmark = pytest.mark.traffic
ROWS = {
    ("ResNet-50", "all trainable"): "ResNet-50, training",
    ("ResNet-50", "statistics fixed"): "ResNet-50, statistics fixed",
    ("ResNet-50", "half frozen"): "ResNet-50, stem and two stages frozen",
    ("ResNet-50", "all frozen"): "ResNet-50, all frozen",
    ("ResNet-50", "inference"): "ResNet-50, inference",
    ("MobileNetV2", "all trainable"): "MobileNetV2, training",
    ("MobileNetV2", "inference"): "MobileNetV2, inference",
}


@functools.cache
def _stock(model, mode, candidate):
    network = Network(mode, 256, 224, "bfloat16", model)
    row = programs.count(network, candidate, "h100", arithmetic=False)
    return row.moved_bytes, row.memory_bytes


def _count(function, *args, target="h100"):
    figures = jbn.profile({"it": (function, *args)}, target)["it"]
    return figures.bytes, figures.memory


def _gradient(apply, net, x, target="h100"):
    """The bytes and the memory of one gradient of a linen model."""

    def loss(params, variables, x):
        logits, new = apply(variables | {"params": params}, x, mutable=["batch_stats"])
        return _loss(logits), new

    variables = jax.eval_shape(net.init, jax.random.key(0), jax.ShapeDtypeStruct(x.shape, x.dtype))
    step = jax.value_and_grad(loss, has_aux=True)
    return _count(step, variables["params"], variables, x, target=target)


def _moved(compiled):
    return sum(kernel.moved for kernel in traffic.kernels(compiled.as_text()))


def _images(side):
    return jax.ShapeDtypeStruct((256, side, side, 3), jnp.bfloat16)


def _loss(logits):
    return -jax.nn.log_softmax(logits.astype(jnp.float32))[:, 0].mean()


def _stored(y):
    return jax.lax.optimization_barrier(y)


def _ratios(ours, flax):
    return [a / b for a, b in zip(ours, flax, strict=True)]


def _assert_as_published(ours, model, mode):
    want = published("**H100, bfloat16, batch 256**", ROWS[model, mode], column=3)
    assert _ratios(ours, _stock(model, mode, "flax")) == want


@pytest.mark.parametrize(("model", "mode"), thinned([("ResNet-50", "all trainable")], ROWS))
def test_linen(model, mode):
    _assert_as_published(_stock(model, mode, "jbn"), model, mode)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [mode for model, mode in ROWS if model == "ResNet-50"])
def test_nnx(mode):
    model = nnx.eval_shape(nets.ResNet)
    jbn.nnx.convert(model)
    if mode == "inference":
        model.eval()
    elif mode != "all trainable":
        where = ["conv", "norm", "stages/layers/[01]"] if mode == "half frozen" else "*"
        jbn.nnx.freeze(model, where, params=mode != "statistics fixed")
    graph, state = nnx.split(model)

    def step(state, x):
        model, loss = nnx.merge(graph, state), jbn.nnx.fuse(lambda model, x: _loss(model(x)))
        if mode == "inference":
            return jbn.nnx.fuse(model)(x)
        grads = nnx.value_and_grad(loss, argnums=int(mode == "all frozen"))(model, x)
        return grads, nnx.state(model, nnx.BatchStat)

    ours = _count(step, state, _images(224))
    if mode == "inference":
        assert _ratios(ours, _stock("ResNet-50", mode, "flax")) == pytest.approx(
            [0.66, 0.75], abs=0.03
        )
    else:
        _assert_as_published(ours, "ResNet-50", mode)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "net", "side"),
    [
        ("U-Net", nets.UNet, 128),
        ("Pre-activation ResNet", nets.PreActivation, 224),
        ("EfficientNet-B0", nets.EfficientNet, 224),
    ],
)
def test_other_networks(name, net, side):
    applies = jbn.fuse(jbn.linen.convert(net()).apply), net().apply
    ratios = _ratios(*(_gradient(apply, net(), _images(side)) for apply in applies))
    assert ratios == published("### Whole networks", name, column=0)


INPUTS = {1: (64, 16000, 3), 2: (64, 224, 224, 3), 3: (8, 32, 112, 112, 3)}
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
FUSED_LIMITS = {"basic": 0.85, "bottleneck": 0.88}
DTYPES = ["float32", "bfloat16", "float16"]
KINDS = ["basic", "bottleneck", "depthwise"]
GRID = list(itertools.product(targets.CARDS, DTYPES, KINDS, INPUTS, [False, True]))
# With ResNet-50 in `test_linen`, these two have every dtype, kind of block, rank and mode.
QUICK = [("t4", "float32", "basic", 1, True), ("l4", "float16", "depthwise", 3, False)]


def _known_misses(target, dtype, kind, rank, fixed):
    """Returns the published bound of each figure that is known to miss the usual limit."""
    if fixed:
        is_known = (target, kind, rank) == ("h100", "bottleneck", 1) and dtype != "float32"
        return {"convert's memory": 1.10} if is_known else {}
    if kind == "depthwise":
        return {"convert's bytes": 1.06} if dtype == "float16" else {}
    is_odd = rank == 1 or (target, dtype) == ("t4", "bfloat16")
    known = {"convert's memory": 1.14, "fuse's memory": 1.14} if is_odd else {}
    return known | ({"convert's memory": 1.18} if (kind, rank) == ("basic", 3) else {})


@pytest.mark.parametrize(("target", "dtype", "kind", "rank", "fixed"), thinned(QUICK, GRID))
def test_no_card_dtype_or_block_costs_more_than_flax(target, dtype, kind, rank, fixed):
    net, x = nets.Blocks(kind, fixed), jax.ShapeDtypeStruct(INPUTS[rank], dtype)
    converted = jbn.linen.convert(net).apply
    flax, alone, fused = (
        _gradient(apply, net, x, target) for apply in (net.apply, converted, jbn.fuse(converted))
    )
    gains = dtype == "float32" or (target, dtype) == ("t4", "float16")
    figures = {
        "convert's bytes": (alone[0] / flax[0], 1.03),
        "convert's memory": (alone[1] / flax[1], 1.05),
        "fuse's bytes": (fused[0] / flax[0], FUSED_LIMITS.get(kind, 1.01) if gains else 1.01),
        "fuse's memory": (fused[1] / flax[1], 1.05),
    }
    known = _known_misses(target, dtype, kind, rank, fixed)
    assert {name: r for name, (r, limit) in figures.items() if r > known.get(name, limit)} == {}


@pytest.mark.exhaustive
def test_resnet_50_in_float32_on_an_a100():
    network = Network("all trainable", 64, 224, "float32")
    ours, flax = (programs.count(network, n, "a100", arithmetic=False) for n in ("jbn", "flax"))
    assert ours.moved_bytes <= 0.92 * flax.moved_bytes
    assert ours.memory_bytes <= 1.05 * flax.memory_bytes


@pytest.mark.exhaustive
def test_at_a_small_batch_the_launches_do_not_eat_the_gain():
    network = Network("all trainable", 32, 224, "bfloat16")
    rows = (programs.count(network, name, "h100", arithmetic=False) for name in ("jbn", "flax"))
    ours, flax = (row.moved_bytes / 3.352e12 + 2e-6 * row.kernels for row in rows)
    assert ours / flax == pytest.approx(0.82, abs=0.03)


@pytest.mark.exhaustive
def test_the_demos_step_on_a_t4_moves_fewer_bytes_than_in_stock_flax():
    def build(is_stock):
        model = training.build(None, "float32", "gpu", seed=0)
        jbn.nnx.freeze(model, frozen := ["conv1", "bn1", "layer1", "layer2"])
        for path, layer in nnx.iter_graph(model) if is_stock else ():
            if isinstance(layer, nnx.Conv):
                layer.conv_general_dilated = jax.lax.conv_general_dilated
            elif isinstance(layer, nnx.BatchNorm):
                layer.use_running_average = path[0] in frozen
        return model, training.optimizer_for(model, 100)

    def stock_forward(model, x):
        def unit(conv, norm, x):
            return nnx.BatchNorm.__call__(norm, conv(x))

        x = nnx.relu(unit(model.conv1, model.bn1, x))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
            h = unit(block.conv2, block.bn2, nnx.relu(unit(block.conv1, block.bn1, x)))
            x = nnx.relu(h + (unit(*block.downsample, x) if block.downsample else x))
        return model.fc(x.mean((1, 2)))

    def stock_step(model, optimizer, batch):
        def loss(model):
            return training.loss_of(functools.partial(stock_forward, model), batch)

        optimizer.update(model, nnx.grad(loss)(model))

    batch = digits.Images(np.zeros((64, 32, 32, 3), np.float32), np.zeros(64, np.int32))
    steps = {"flax": (stock_step, *build(True)), "jbn": (training.train_step, *build(False))}
    report = jbn.profile({name: (*step, batch) for name, step in steps.items()}, "t4")
    print(report)
    assert report["jbn"].bytes < report["flax"].bytes


@pytest.mark.parametrize(
    ("target", "precision", "folds"),
    [("h100", None, True), ("h100", "highest", False), ("t4", None, False)],
)
def test_a_learning_scale_is_folded_where_float32_means_tf32(target, precision, folds):
    def loss(v, kernel, x):
        for _ in range(12):
            x = jax.nn.relu(norm(v, conv(x, kernel, precision=precision))[0])
        return x.sum()

    shapes = jax.eval_shape(
        lambda: (vectors(64), jnp.ones((3, 3, 64, 64)), jnp.ones((64, 56, 56, 64)))
    )
    steps = (jax.grad(f, (0, 1)) for f in (jbn.fuse(loss), loss))
    fused, plain = (_count(step, *shapes, target=target)[1] for step in steps)
    assert (fused < 0.8 * plain) == folds


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_batch_on_four_t4s_gets_the_form_for_a_t4(axis_type):
    split = NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("d",), (axis_type,)), P("d"))
    net = nets.Blocks("bottleneck")
    x = jax.ShapeDtypeStruct((256, 224, 224, 3), "float32", sharding=split)
    applies = jbn.fuse(jbn.linen.convert(net).apply), net.apply
    ours, flax = (_gradient(apply, net, x, "t4")[0] for apply in applies)
    # Auto axes may split the map, so the norm does not take in the pooling there.
    assert ours <= (0.88 if axis_type == AxisType.Explicit else 1.0) * flax


def test_eight_gpus_need_no_further_collective():
    mesh = jax.sharding.Mesh(targets.devices("h100", 8), ("d",))

    def layer(v, kernel, x):
        y, state = norm(v, conv(x, kernel), True, axis_name="d")
        return jax.nn.relu(y), state[:2]

    def compiled(function):
        specs = (P(), P(), P("d"))
        mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=(P("d"), P()))
        # In a network a convolution reads the output, so it is written and its gradient is read.
        step = jax.grad(lambda *a: (_stored(mapped(*a)[0]) ** 2).sum(), (0, 1, 2))
        placed = [NamedSharding(mesh, spec) for spec in specs]
        with jbn.compiling_for("h100"):
            return jax.jit(step, in_shardings=placed).lower(*arguments).compile()

    x = jax.ShapeDtypeStruct((2048, 28, 28, 64), jnp.bfloat16)
    arguments = *jax.eval_shape(lambda: (vectors(256), jnp.ones((1, 1, 64, 256)))), x
    fused, plain = compiled(jbn.fuse(layer)), compiled(layer)
    assert len(operations(fused, "all-reduce")) <= len(operations(plain, "all-reduce"))
    assert _moved(fused) < _moved(plain)


@pytest.mark.exhaustive
def test_recomputing_saves_memory():
    ours, flax = (_stock("ResNet-50", "all trainable", name) for name in ("jbn-recompute", "flax"))
    assert _ratios(ours, flax) == pytest.approx([0.77, 0.49], abs=0.03)
