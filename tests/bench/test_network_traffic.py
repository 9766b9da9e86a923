"""Stock networks with `convert`, `freeze` and `fuse`, beside Flax, compiled for an H100."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._bench import programs, targets, traffic
from jbn._bench.networks import Network
from tests.fusion import nets
from tests.fusion.common import conv, norm, vectors
from tests.support import operations, thinned

pytestmark = pytest.mark.traffic
# Bytes and memory, over Flax's.
LIMITS = {
    ("ResNet-50", "all trainable"): (0.76, 0.72),
    ("ResNet-50", "statistics fixed"): (0.80, 0.56),
    ("ResNet-50", "half frozen"): (0.78, 0.85),
    ("ResNet-50", "all frozen"): (0.90, 0.28),
    ("ResNet-50", "inference"): (0.70, 1.0),
    ("MobileNetV2", "all trainable"): (0.84, 0.85),
}


@functools.cache
def _stock(model, mode, candidate):
    network = Network(mode, 256, 224, "bfloat16", model)
    row = programs.count(network, candidate, "h100", arithmetic=False)
    return row.moved_bytes, row.memory_bytes


def _count(function, *args):
    sharding = jax.sharding.SingleDeviceSharding(targets.devices("h100")[0])
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    compiled = jax.jit(function).lower(*args).compile()
    return _moved(compiled), compiled.memory_analysis().temp_size_in_bytes


def _moved(compiled):
    return sum(kernel.moved for kernel in traffic.kernels(compiled.as_text()))


def _images(side):
    return jax.ShapeDtypeStruct((256, side, side, 3), jnp.bfloat16)


def _loss(logits):
    return -jax.nn.log_softmax(logits.astype(jnp.float32))[:, 0].mean()


def _stored(y):
    return jax.lax.optimization_barrier(y)


def _assert_within(ours, flax, limits):
    ratios = [a / b for a, b in zip(ours, flax, strict=True)]
    assert all(ratio <= limit for ratio, limit in zip(ratios, limits, strict=True)), ratios


CHOSEN = [("ResNet-50", mode) for mode in ("all trainable", "all frozen", "inference")]


@pytest.mark.parametrize(("model", "mode"), thinned(CHOSEN, LIMITS))
def test_linen(model, mode):
    _assert_within(_stock(model, mode, "jbn"), _stock(model, mode, "flax"), LIMITS[model, mode])


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [mode for model, mode in LIMITS if model == "ResNet-50"])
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

    flax = _stock("ResNet-50", mode, "flax")
    _assert_within(_count(step, state, _images(224)), flax, LIMITS["ResNet-50", mode])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("net", "side"), [(nets.UNet, 128), (nets.PreActivation, 224), (nets.EfficientNet, 224)]
)
def test_other_networks_lose_nothing(net, side):
    variables = jax.eval_shape(net().init, jax.random.key(0), _images(side))

    def count(apply):
        def loss(params, variables, x):
            logits, new = apply(variables | {"params": params}, x, mutable=["batch_stats"])
            return _loss(logits), new

        step = jax.value_and_grad(loss, has_aux=True)
        return _count(step, variables["params"], variables, _images(side))

    fused = jbn.fuse(jbn.linen.convert(net()).apply)
    _assert_within(count(fused), count(net().apply), (1.0, 1.03))


@pytest.mark.parametrize(("precision", "folds"), [(None, True), ("highest", False)])
def test_a_learning_scale_is_folded_where_float32_means_tf32(precision, folds):
    def loss(v, kernel, x):
        for _ in range(12):
            x = jax.nn.relu(norm(v, conv(x, kernel, precision=precision))[0])
        return x.sum()

    shapes = jax.eval_shape(
        lambda: (vectors(64), jnp.ones((3, 3, 64, 64)), jnp.ones((64, 56, 56, 64)))
    )
    fused, plain = (_count(jax.grad(f, (0, 1)), *shapes)[1] for f in (jbn.fuse(loss), loss))
    assert (fused < 0.8 * plain) == folds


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
        return jax.jit(step, in_shardings=placed).lower(*arguments).compile()

    x = jax.ShapeDtypeStruct((256, 28, 28, 64), jnp.bfloat16)
    arguments = *jax.eval_shape(lambda: (vectors(256), jnp.ones((1, 1, 64, 256)))), x
    fused, plain = compiled(jbn.fuse(layer)), compiled(layer)
    assert len(operations(fused, "all-reduce")) <= len(operations(plain, "all-reduce"))
    assert _moved(fused) < _moved(plain)


@pytest.mark.exhaustive
def test_recomputing_saves_memory():
    ours, flax = (_stock("ResNet-50", "all trainable", name) for name in ("jbn-recompute", "flax"))
    assert ours[1] <= 0.6 * flax[1]
