"""Under data-parallel `jit`, a norm takes one all-reduce in each direction, as Flax's does."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._check import fusion
from jbn._check.problems import problem, results
from tests import support
from tests.devices.layouts import compile_both_ways, mesh_of, spread
from tests.fusion.common import assert_alike
from tests.support import COLLECTIVES, compiling_for, each_value, operations, pairwise

MESHES = ["auto", "explicit", "in_shardings"]
# An activation makes the backward sums wait for the forward ones, so XLA cannot combine the two.
CASES = {
    "images": dict(shape=(24, 10, 10, 8), activation="relu"),
    "rows": dict(shape=(240, 8), residual=True, activation="relu"),
    "one example each": dict(shape=(8, 8), activation="silu"),
    "masked": dict(shape=(24, 100, 8), mask=(24, 100, 1), activation="silu"),
    "mask for all examples": dict(shape=(24, 100, 8), mask=(100, 1), activation="silu"),
    "ghost": dict(shape=(48, 30, 8), ghost_size=2),
}


def collectives(compiled):
    return {name: len(found) for name in COLLECTIVES if (found := operations(compiled, name))}


def compile_on(kind, devices, function, shared, split):
    """Compiles and runs `function(shared, split)`, with the second's batch over the devices."""
    mesh = mesh_of((devices,), kind)
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P("a"))
    if kind == "in_shardings":
        compiled = jax.jit(function, in_shardings=shardings).lower(shared, split).compile()
        return compiled, compiled(shared, split)
    arguments = jax.device_put((shared, split), shardings)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*arguments).compile()
    return compiled, compiled(*arguments)


def by_example(arrays):
    batch = arrays["x"].shape
    split = {k: v for k, v in arrays.items() if getattr(v, "ndim", 0) == len(batch)}
    return {k: v for k, v in arrays.items() if k not in split}, split


def is_foreseen(kind, devices, card, case):
    """Three devices cannot split a batch of 8, and without a mesh jbn expects 2, 4 or 8."""
    return devices != 3 or (case != "one example each" and kind != "in_shardings")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "devices", "card", "case"),
    pairwise(MESHES, [2, 3, 4, 8], [None, "t4", "h100"], CASES, where=is_foreseen),
)
def test_one_norm_at_a_large_mean(kind, devices, card, case):
    arrays, options = problem(mean=1e4, deviation=1, **CASES[case])
    if case == "masked":
        arrays["mask"][:12] = False  # Whole devices count nothing.
    with compiling_for(card):
        compiled, got = compile_on(
            kind, devices, lambda a, b: results(a | b, options), *by_example(arrays)
        )
    support.assert_matches_reference(got, arrays, options)
    # Ghost batches need neither sum to go on, so XLA may combine the two.
    assert collectives(compiled) in [
        {"all-reduce": n} for n in ((1, 2) if case == "ghost" else (2,))
    ]


@pytest.mark.parametrize("card", support.thinned(["h100"], [None, "t4", "h100"]))
def test_devices_with_very_different_data(card):
    arrays, options = problem((8, 40, 4), deviation=1)
    arrays["x"] += np.float32([1e4, -3e3, 0, 1e6, 1e4, 1e4, 5, 0]).reshape(-1, 1, 1)
    with compiling_for(card):
        placed, norm = spread(arrays, options, "auto", (8,), ("a", None, None))
        compiled = compile_both_ways(placed, options, norm)
    support.assert_matches_reference(compiled(placed), arrays, options)
    assert collectives(compiled) == {"all-reduce": 2}


def test_a_bad_value_on_one_device_spoils_only_its_channel():
    arrays, options = problem((8, 40, 2))
    arrays["x"][5, 7, 0] = np.inf
    placed, norm = spread(arrays, options, "auto", (4,), ("a", None, None))
    got = compile_both_ways(placed, options, norm)(placed)
    assert np.isnan(got["y"][..., 0]).all() and np.isfinite(got["y"][..., 1]).all()
    assert (got["count"] - arrays["state"].count).tolist() == [0, 1]


def test_a_program_for_one_device_of_several_exchanges_no_table():
    arrays, options = problem((16, 40, 5))

    def has_table(**placement):
        lowered = jax.jit(lambda a: results(a, options), **placement).lower(arrays)
        return "tensor<8x8x4x" in lowered.as_text()

    assert not has_table()
    assert has_table(in_shardings=NamedSharding(mesh_of((8,)), P()))


class Widening(nn.Module):
    """Has three norms, of which `fuse` may take the second's statistics from its input."""

    @nn.compact
    def __call__(self, x):
        for width, size in ((4, 3), (32, 1), (4, 1)):
            x = nn.Conv(width, (size, size), use_bias=False, dtype=x.dtype)(x)
            x = nn.gelu(nn.BatchNorm(False, dtype=x.dtype)(x))
        return x


WAYS = {
    "convert": lambda net: jbn.linen.convert(net).apply,
    "fuse": lambda net: jbn.fuse(net.apply),
    "both": lambda net: jbn.fuse(jbn.linen.convert(net).apply),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "devices", "card", "way", "dtype"),
    each_value(MESHES, [2, 8], [None, "t4", "h100"], WAYS, ["float32", "bfloat16"]),
)
@pytest.mark.usefixtures("free_launches")
def test_a_network_takes_no_more_than_in_flax(kind, devices, card, way, dtype):
    x = np.random.default_rng(0).normal(size=(16, 16, 16, 3)).astype(jnp.dtype(dtype))
    variables = jax.device_get(Widening().init(jax.random.key(0), x))

    def step(apply):
        def loss(params, x):
            y, new = apply(variables | {"params": params}, x, mutable=["batch_stats"])
            return (y.astype("float32") ** 3).mean(), new

        # Each kernel's gradient takes an all-reduce as well, unless XLA can combine it.
        return compile_on(kind, devices, jax.grad(loss, has_aux=True), variables["params"], x)

    flax, want = step(Widening().apply)
    with compiling_for(card):
        apply = WAYS[way](Widening())
        if way != "convert" and dtype == "bfloat16":
            assert apply.explain(variables, x, mutable=["batch_stats"])[1].product
        ours, got = step(apply)
    assert_alike(got, want, 4e-2 if dtype == "bfloat16" else 2e-3 if card == "h100" else None)
    assert collectives(ours).keys() == {"all-reduce"}
    assert collectives(ours)["all-reduce"] <= min(collectives(flax)["all-reduce"], 2 * 3 + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "mesh"),
    each_value(fusion.INPUTS, ["bfloat16", "float32"], ["auto", "explicit"]),
)
@pytest.mark.usefixtures("free_launches")
def test_statistics_from_the_input_keep_their_accuracy(kind, dtype, mesh, monkeypatch):
    def on_four_devices(block, arrays, function):
        wrt = ("x", "kernel", "scale", "bias")
        step = lambda a, b: results(a | b, {}, wrt, function)  # noqa: E731
        compiled, got = compile_on(mesh, 4, step, *by_example(arrays))
        programs.append(compiled)
        return jax.device_get(got)

    programs = []
    monkeypatch.setattr(fusion, "_results", on_four_devices)
    with jbn.compiling_for("h100"):
        verdict = fusion.judge(fusion.Block(kind, dtype, "training", precision=None))
    assert not verdict.missed, verdict.detail
    fused, _ = programs
    assert operations(fused, "reduce-precision") and collectives(fused) == {"all-reduce": 2}
