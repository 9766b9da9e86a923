"""Bytes moved by programs compiled for an H100. The counts are deterministic."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._bench import layers, programs, targets, traffic
from jbn._bench.layers import Layer
from jbn._cli.main import main
from tests.bench.common import compile_for
from tests.support import each_value, operations, thinned

pytestmark = pytest.mark.traffic
EXHAUSTIVE = pytest.mark.exhaustive
DTYPES = ["bfloat16", "float32"]
SHAPES = [
    (256, 56, 56, 64),
    (32, 56, 56, 64),
    (8, 112, 112, 64),
    (512, 28, 28, 128),
    (24, 14, 14, 1024),
    (128, 13, 13, 250),
    (8, 149, 149, 32),
    (24, 35, 35, 320),
    (64, 3000, 80),
    (8, 32, 32, 32, 24),
    (8192, 1024),
    (256, 7, 7, 512),
    (53, 7, 7, 2048),
]


@functools.cache
def row(case, candidate="jbn", target="h100"):
    return programs.count(case, candidate, target, arithmetic=False)


ENDINGS = {
    "plain": (None, False),
    "relu": ("relu", False),
    "silu": ("silu", False),
    "residual": ("relu", True),
}


@pytest.mark.parametrize(
    ("shape", "dtype", "ending"),
    each_value(SHAPES, DTYPES, ENDINGS),
    ids=str,
)
def test_a_layer_is_at_the_floor(shape, ending, dtype):
    activation, residual = ENDINGS[ending]
    slack = 1.10 if shape[1:3] == (7, 7) else 1.05
    figures = row(Layer(shape, dtype, activation, residual))
    passes = figures.passes
    # XLA puts the channels of a 3-D convolution first, so there a gate takes a byte, not a bit.
    gates = 3 / jnp.dtype(dtype).itemsize if len(shape) == 5 else 0.125
    assert (10 if residual else 8) <= passes <= slack * (10 + gates if residual else 8)
    assert figures.kernels <= 9


@pytest.mark.parametrize("activation", thinned(["relu6"], ["relu", "relu6", "silu"]))
@pytest.mark.parametrize(
    "shape", [(64, 71, 71, 96), (8, 103, 103, 192), (322627, 96), (69128, 320)], ids=str
)
def test_no_slope_is_stored_where_blocks_are_padded(shape, activation):
    assert 8 <= row(Layer(shape, "bfloat16", activation)).passes <= 8.4


@pytest.mark.parametrize("dtype", thinned(["bfloat16"], DTYPES))
@pytest.mark.parametrize(
    "layer",
    [
        Layer((64, 56, 56, 64), masked=True),
        Layer((64, 64, 56, 56), axis=1),
        Layer((256, 512, 7, 7), axis=1),
        Layer((16, 10007, 64)),
        Layer((10007, 1024)),
        Layer((2**20 + 1, 512)),
        Layer((64, 56, 56, 60), residual=True),
    ],
    ids=lambda layer: layer.label,
)
def test_awkward_layers_move_no_more_than_flax(layer, dtype):
    layer = layer._replace(dtype=dtype)
    assert row(layer).moved_bytes <= row(layer, "flax").moved_bytes


@pytest.mark.parametrize(
    "activation",
    thinned(["gelu", "leaky_relu"], ["hard_swish", "gelu", "leaky_relu", "mish", "own"]),
)
@pytest.mark.parametrize("residual", [False, True])
def test_any_activation_is_at_the_floor(activation, residual):
    layer = Layer((256, 28, 28, 128), "bfloat16", residual=residual)
    function = (lambda z: z * jnp.tanh(z)) if activation == "own" else activation
    step = layers.with_backward(layers.candidates(layer._replace(activation=function))["jbn"])
    compiled = compile_for("h100", step, layers.shapes(layer))
    # With a residual, a curved activation's gradient reads it again in both passes.
    floor = 8 if not residual else 10.125 if activation == "leaky_relu" else 12
    assert sum(k.moved for k in traffic.kernels(compiled.as_text())) <= 1.05 * floor * layer.nbytes


@EXHAUSTIVE
def test_ten_times_the_batch_costs_ten_times_as_much():
    usual, large = (row(Layer((n, 56, 56, 64), "bfloat16", residual=True)) for n in (256, 2560))
    assert large.moved_bytes <= 10.1 * usual.moved_bytes
    assert large.memory_bytes <= 10.1 * usual.memory_bytes


@pytest.mark.parametrize("target", ["a100", "l4", "t4"])
def test_other_cards(target):
    assert 8 <= row(Layer((64, 56, 56, 64)), target=target).passes <= 8.4


@pytest.mark.parametrize("shape", [(256, 56, 56, 64), (256, 7, 7, 512), (8192, 1024)], ids=str)
@pytest.mark.parametrize("residual", thinned([True], [False, True]))
def test_eight_gpus_gather_nothing(shape, residual):
    layer = Layer(shape, "bfloat16", residual=residual)
    mesh = Mesh(targets.devices("h100", 8), ("a",))

    def place(leaf):
        sharding = NamedSharding(mesh, P("a") if leaf.ndim > 1 else P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    step = jax.jit(layers.with_backward(layers.candidates(layer)["jbn"]))
    with jbn.compiling_for("h100"):
        compiled = step.lower(jax.tree.map(place, layers.shapes(layer))).compile()
    assert not operations(compiled, "all-gather") and not operations(compiled, "all-to-all")
    assert len(operations(compiled, "all-reduce")) == 2


def test_the_counter_on_programs_whose_traffic_is_known():
    sharding = jax.sharding.SingleDeviceSharding(targets.devices("h100")[0])
    x = jax.ShapeDtypeStruct((64, 1024), jnp.float32, sharding=sharding)

    def passes(f):
        return (
            sum(k.moved for k in traffic.kernels(jax.jit(f).lower(x, x).compile().as_text()))
            / 2**18
        )

    assert passes(lambda a, b: a * a + b) == 3
    assert passes(lambda a, b: a.astype(jnp.bfloat16)) == 1.5
    assert passes(lambda a, b: a[:16] + b[16:32]) == 0.75
    assert passes(lambda a, b: jnp.maximum(a, 0)[:16].sum(0)) == 0.25 + 1 / 64
    assert passes(lambda a, b: jnp.maximum(a, 0).sum(0)) == 1 + 1 / 64


@pytest.mark.exhaustive
def test_calls_in_one_launch_move_what_they_would_alone():
    layer = Layer((256, 7, 7, 512), "bfloat16")
    arguments = [layers.shapes(layer)] * 3
    for name, function in programs.functions(layer, "forward+backward").items():
        compiled = compile_for("h100", programs.one_after_another(function), arguments)
        moved = sum(kernel.moved for kernel in traffic.kernels(compiled.as_text()))
        assert moved == pytest.approx(3 * row(layer, name).moved_bytes, rel=0.01)


def test_the_command_bounds_a_layers_time_by_its_bytes(capfd):
    flags = ["--only", "x14x14x", "--skip", "flax-accurate", "--json"]
    assert main(["bench", "--target", "h100", *flags]) == 0
    rows = json.loads(capfd.readouterr().out)["rows"]
    assert [r["candidate"] for r in rows] == ["jbn", "flax"]
    for r in rows:
        assert r["bound_seconds"] == pytest.approx(r["moved_bytes"] / 3.352e12)
        assert 10 < r["operations"] / (256 * 14 * 14 * 256) < 50
