"""The forms in which a CPU computes convolutions under `fuse`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jbn
from tests.fusion.common import (
    assert_alike,
    assert_same,
    norm,
    normal,
    primitives,
    vectors,
    with_gradients,
)
from tests.support import pairwise, thinned

# The size of the map, and the kernel's taps, groups and output channels.
KINDS = {
    "1x1": (6, 1, 1, 8),
    "depthwise": (6, 3, 4, 8),
    "tiny": (2, 3, 1, 8),
    "small": (4, 3, 1, 128),
}
GEOMETRY = {
    "same": {"padding": (1, 1)},
    "strided": {"stride": 2, "padding": (2, 0)},
    "cropped": {"padding": (-1, 3)},
    "dilated": {"padding": (2, 2), "rhs": 2},
    "transposed": {"padding": (1, 1), "lhs": 2},
}


def _problem(kind, rank=2, geometry="same", channels_first=False, training=True):
    (size, taps, groups, outputs), g, space = KINDS[kind], GEOMETRY[geometry], "HWD"[:rank]
    layout = f"NC{space}" if channels_first else f"N{space}C"
    x = normal(0, *[{"N": 4, "C": 4}.get(axis, size) for axis in layout])

    def function(kernel, x):
        y = lax.conv_general_dilated(
            x, kernel, [g.get("stride", 1)] * rank, [g["padding"]] * rank, [g.get("lhs", 1)] * rank,
            [g.get("rhs", 1)] * rank, (layout, f"O{space}I", layout), groups,
        )  # fmt: skip
        return jnp.tanh(norm(vectors(outputs), y, training, axis=layout.index("C"))[0])

    return function, normal(1, outputs, *[taps] * rank, 4 // groups), x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rank", "geometry", "channels_first", "training"),
    pairwise(KINDS, [1, 2, 3], GEOMETRY, [False, True], [False, True]),
)
def test_any_geometry(kind, rank, geometry, channels_first, training):
    assert_same(*_problem(kind, rank, geometry, channels_first, training))


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_program_that_runs_on_a_cpu_loses_its_convolutions(kind):
    function, *args = _problem(kind)
    step = jax.jit(with_gradients(jbn.fuse(function)))
    assert step.lower(*args).as_text().count("stablehlo.convolution") == (kind == "small")
    for_gpu = step.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    for text in (for_gpu, jax.export.export(step)(*args).mlir_module()):
        assert text.count("stablehlo.convolution") == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", thinned(["depthwise"], KINDS))
def test_second_derivatives_and_vmap(kind):
    function, kernel, x = _problem(kind)

    def curvature(f):
        gradient = jax.grad(lambda k, x: (f(k, x) ** 3).sum(), (0, 1))
        return jax.vmap(lambda k: jax.jvp(gradient, (k, x), (k, x)))(
            jnp.stack([kernel, kernel + 1])
        )

    assert_alike(*(jax.jit(lambda f=f: curvature(f))() for f in (jbn.fuse(function), function)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Auto, P("d")), (AxisType.Auto, P(None, "d")), (AxisType.Explicit, P("d"))],
)
def test_sharded_input(kind, axis_type, spec):
    function, kernel, x = _problem(kind)
    with jax.set_mesh(Mesh(jax.devices()[:2], ("d",), axis_types=(axis_type,))):
        kernel, x = jax.device_put((kernel, x), (P(), spec))
        assert_same(function, kernel, x)
        text = primitives(with_gradients(jbn.fuse(function)), kernel, x)
        assert text.count("stablehlo.convolution") == (kind == "small")


@pytest.mark.slow
@pytest.mark.parametrize("kind", thinned(["depthwise"], KINDS))
def test_under_shard_map(kind):
    mesh = Mesh(jax.devices()[:2], ("d",))
    mapped = jax.shard_map(mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))
    assert_same(*_problem(kind), around=mapped)
