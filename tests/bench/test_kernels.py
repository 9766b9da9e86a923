"""Counts the kernels, conditionals and collectives in programs that are compiled for a card."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._bench import cases, layers, programs, targets
from jbn._bench.families import FAMILIES
from jbn._bench.layers import Layer
from jbn._bench.results import Results
from jbn._check import fusion
from jbn._kernels import machines
from tests.bench.common import compile_for, published
from tests.fusion.common import conv, norm, vectors
from tests.support import COLLECTIVES, each_value, operations, thinned

pytestmark = pytest.mark.traffic
DTYPE_OF = {"t4": "float32", "h100": "bfloat16"}


@functools.cache
def _rows(case, card):
    return [programs.count(case, name, card, arithmetic=False) for name in ("jbn", "flax")]


def _estimated_ratio(card, ours, flax):
    estimate = Results("traffic", card, {}, []).estimated_seconds
    return estimate(ours) / estimate(flax)


SHAPES = [(32, 256), (256, 512), (512, 2048), (16384, 1024), (32, 400, 256), (64, 28, 28, 128)]
ENDINGS = [(None, False), ("relu", False), ("silu", False), ("relu", True)]


# Where XLA stores the terms of a sum in a small tensor. docs/performance.md names these.
OVER_NINE = {("h100", shape, ("silu", False)): 10 for shape in [(256, 512), (512, 2048)]}


@pytest.mark.parametrize(
    ("card", "shape", "ending"), each_value(DTYPE_OF, SHAPES, ENDINGS), ids=str
)
def test_a_norm_takes_at_most_nine_kernels(card, shape, ending):
    layer, most = Layer(shape, DTYPE_OF[card], *ending), OVER_NINE.get((card, shape, ending), 9)
    assert programs.count(layer, "jbn", card, arithmetic=False).kernels <= most


@pytest.mark.parametrize(
    ("card", "shape"),
    each_value(DTYPE_OF, [(64, 512), (256, 512), (512, 2048), (8, 7, 7, 512)]),
    ids=str,
)
def test_a_small_tensor_does_not_lose(card, shape):
    assert _estimated_ratio(card, *_rows(Layer(shape, DTYPE_OF[card]), card)) <= 1


@pytest.mark.parametrize("card", DTYPE_OF)
@pytest.mark.parametrize("shape", [(32, 400, 256), (64, 56, 56, 64)], ids=str)
def test_a_mask_of_the_full_shape_does_not_lose(card, shape):
    layer = Layer(shape, DTYPE_OF[card], masked=True)
    data = layers.shapes(layer)._replace(mask=jax.ShapeDtypeStruct(shape, bool))
    steps = {name: layers.with_backward(layers.candidates(layer)[name]) for name in ("jbn", "flax")}
    ours, flax = jbn.profile({name: (step, data) for name, step in steps.items()}, card).values()
    assert ours.bytes <= flax.bytes and ours.kernels <= flax.kernels


QUICK = [("t4", "Critic"), ("h100", "Conformer")]


@pytest.mark.parametrize(
    ("card", "name"), thinned(QUICK, [(card, name) for card in DTYPE_OF for name in FAMILIES])
)
def test_no_family_loses(card, name):
    ours, flax = _rows(cases.family(name, DTYPE_OF[card]), card)
    estimated = _estimated_ratio(card, ours, flax)
    assert estimated <= 1.02
    figures = [estimated, ours.kernels / flax.kernels, ours.memory_bytes / flax.memory_bytes]
    assert figures == published("### What a usual", name, column=0 if card == "t4" else 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", DTYPE_OF)
def test_the_families_together_launch_fewer_kernels_than_in_flax(card):
    pairs = [_rows(cases.family(name, DTYPE_OF[card]), card) for name in FAMILIES]
    ratio = sum(ours.kernels for ours, _ in pairs) / sum(flax.kernels for _, flax in pairs)
    assert ratio == pytest.approx({"t4": 0.89, "h100": 0.88}[card], abs=0.03)


def _block(v, kernel, x):
    return jax.nn.relu(norm(v, conv(x, kernel), True)[0])


def _block_shapes(batch):
    weights = jax.eval_shape(lambda: (vectors(256), jnp.ones((1, 1, 64, 256))))
    return *weights, jax.ShapeDtypeStruct((batch, 56, 56, 64), jnp.bfloat16)


def _gradient(function):
    return jax.grad(lambda *a: (lax.optimization_barrier(function(*a)) ** 2).sum(), (0, 1, 2))


def test_a_checkpoint_that_saves_everything_holds_one_form():
    policy = jax.checkpoint_policies.save_anything_except_these_names("none")
    fused = jbn.fuse(_block)
    plain, saved = (
        compile_for("h100", _gradient(f), *_block_shapes(64))
        for f in (fused, jax.checkpoint(fused, policy=policy))
    )
    assert operations(plain, "reduce-precision") and not operations(saved, "conditional")
    memory = [c.memory_analysis().temp_size_in_bytes for c in (saved, plain)]
    assert memory[0] <= 1.2 * memory[1]


def test_a_card_as_the_default_device_gets_no_conditional_in_tf32(monkeypatch):
    card = SimpleNamespace(platform="gpu", compute_capability="9.0")
    monkeypatch.setattr(machines, "default_device", lambda: card)
    policy = jax.checkpoint_policies.everything_saveable
    v, kernel, x = _block_shapes(64)
    arguments = targets.placed((v, kernel, x.update(dtype="float32")), "h100")
    step = jax.jit(_gradient(jax.checkpoint(jbn.fuse(_block), policy=policy)))
    compiled = step.lower(*arguments).compile()
    jax.clear_caches()
    assert operations(compiled, "reduce-precision") and not operations(compiled, "conditional")


def test_a_users_cond_is_the_only_one():
    def chosen(v, kernel, x):
        fused = jbn.fuse(_block)
        return lax.cond(x[0, 0, 0, 0] > 0, fused, lambda v, k, x: fused(v, k, -x), v, kernel, x)

    compiled = compile_for("h100", _gradient(chosen), *_block_shapes(64))
    assert len(operations(compiled, "conditional")) == 2  # forward and backward


def test_a_backward_pass_that_is_compiled_apart_gets_one_forms_residuals():
    shapes = _block_shapes(64)
    with jbn.compiling_for("h100"):
        y, pullback = jax.eval_shape(lambda *a: jax.vjp(jbn.fuse(_block), *a), *shapes)
    saved = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))
    # The product, the input before and after it is centred, and a bit for each gate.
    assert saved <= 1.6 * y.size * y.dtype.itemsize


@pytest.mark.parametrize(
    ("card", "kind", "devices"), each_value(DTYPE_OF, ["Auto", "Explicit"], [2, 8])
)
def test_two_all_reduces_under_fuse(card, kind, devices):
    mesh = Mesh(jax.devices()[:devices], ("d",), (getattr(AxisType, kind),))
    v, kernel, x = _block_shapes(256)
    x = jax.ShapeDtypeStruct(x.shape, DTYPE_OF[card], sharding=NamedSharding(mesh, P("d")))
    compiled = compile_for(card, _gradient(jbn.fuse(_block)), v, kernel, x)
    assert bool(operations(compiled, "reduce-precision")) == (card == "h100")
    found = {name: len(operations(compiled, name)) for name in COLLECTIVES}
    # Without statistics from the input, the kernel's gradient comes later and takes its own.
    assert found == dict.fromkeys(COLLECTIVES, 0) | {"all-reduce": 2 if card == "h100" else 3}


@pytest.mark.parametrize(
    ("card", "dtypes"),
    [("t4", {"float32", "float16"}), ("h100", {"float32", "bfloat16", "float16"})],
)
def test_the_nan_cases_of_jbn_check_reach_cudnns_relu(card, dtypes):
    def reaches(block):
        arrays = fusion.arrays_for(block)
        function = jbn.fuse(fusion.as_function(block, arrays, None))
        return '"activation_mode":"kRelu"' in compile_for(card, function, arrays).as_text()

    assert {block.dtype for block in fusion.nan_blocks() if reaches(block)} >= dtypes


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("names_the_cards", [True, False])
def test_an_assertion_is_checked_for_an_absent_card(kind, names_the_cards):
    devices = targets.devices("t4", 4) if names_the_cards else jax.devices()[:4]
    split = NamedSharding(Mesh(devices, ("d",), (kind,)), P("d"))
    x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=split)

    def profile(target):
        def step(x):
            jbn.assert_placement(x, target)
            return 2 * x

        return jbn.profile({"step": (step, x)}, "t4")["step"]

    assert profile(split).kernels == 1
    with pytest.raises(Exception, match="Expected every array on"):
        profile(split.update(spec=P()))


def test_an_assertion_of_one_device_is_checked_for_an_absent_card():
    def step(x, target):
        jbn.assert_placement(x, target)
        return 2 * x

    x, two = jnp.ones((8, 8)), NamedSharding(Mesh(jax.devices()[:2], ("d",)), P())
    for target in (x.sharding, jax.devices()[0]):
        assert jbn.profile({"step": (step, x, target)}, "t4")["step"].kernels == 1
    with pytest.raises(jbn.PlacementError):
        jbn.profile({"step": (step, x, two)}, "t4")
