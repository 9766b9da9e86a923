"""Each processor gets its own form, which is chosen once, while tracing."""

import re
from types import SimpleNamespace

import jax
import jax.export
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jbn
from jbn._kernels import machines
from tests.fusion import nets
from tests.fusion.common import assert_alike, block, block_arrays, conv, norm, normal, vectors
from tests.support import (
    CARDS,
    assert_close,
    compiling_for,
    each_value,
    operations,
    thinned,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def default_device_is(monkeypatch):
    """Lets jbn believe in a device, while the programs still run on the CPU."""

    def pretend(platform, capability=""):
        device = SimpleNamespace(platform=platform, compute_capability=capability)
        monkeypatch.setattr(machines, "default_device", lambda: device)
        jax.clear_caches()

    yield pretend
    jax.clear_caches()


def step_of(function):
    def loss(w, x):
        return (function(w, x)[0].astype("float32") ** 3).sum()

    return jax.grad(loss, (0, 1))


def text_of(function, *args):
    return jax.jit(function).lower(*args).as_text()


@pytest.mark.parametrize(
    ("capability", "name", "half", "has_tf32", "is_float32_innermost"),
    [
        ("6.0", "gpu", "float16", False, False),
        ("7.0", "t4", "float16", False, False),
        ("7.5", "t4", "float16", False, False),
        ("8.0", "a100", "bfloat16", True, False),
        ("8.6", "l4", "bfloat16", True, False),
        ("9.0", "h100", "bfloat16", True, True),
        ("10.0", "h100", "bfloat16", True, True),
        ("11.0", "l4", "bfloat16", True, True),
        ("12.0", "l4", "bfloat16", True, True),
        ("gfx90a", "gpu", "bfloat16", False, False),
    ],
)
def test_a_card_is_known_by_its_compute_capability(
    capability, name, half, has_tf32, is_float32_innermost
):
    card = machines.of_device(SimpleNamespace(platform="gpu", compute_capability=capability))
    assert (card.name, card.half_precision, card.has_tf32) == (name, half, has_tf32)
    assert card.has_channels_innermost("float32", 4) == is_float32_innermost


@pytest.mark.parametrize("card", ["v100", "T4 ", "cpu", None, ["t4"]])
def test_an_unknown_card_is_refused_with_the_known_ones(card):
    with pytest.raises(ValueError, match="'t4', 'l4', 'a100', 'h100'"):
        jbn.compiling_for(card)


def test_the_default_device_decides(default_device_is):
    step, arrays = step_of(jbn.fuse(block)), block_arrays()
    on_cpu = text_of(step, *arrays)
    with jbn.compiling_for("t4"):
        named = text_of(step, *arrays)
    default_device_is("gpu", "7.5")
    assert text_of(step, *arrays) == named != on_cpu


@pytest.mark.parametrize("chosen", [None, "cpu", 3])
def test_the_default_device_is_the_one_that_jax_was_told(chosen):
    device = jax.devices()[chosen if isinstance(chosen, int) else 0]
    with jax.default_device(device if isinstance(chosen, int) else chosen):
        assert machines.default_device() == device


def test_a_trace_for_one_card_is_never_reused_for_another():
    traces, texts = [], []

    @jax.jit
    def step(w, x):
        traces.append(machines.current().name)
        return step_of(block)(w, x)

    for card in (None, "t4", "h100", "t4", None):
        with compiling_for(card):
            texts.append(step.lower(*block_arrays()).as_text())
    assert traces == ["cpu", "t4", "h100"]
    assert len(set(texts[:3])) == 3 and texts[3:] == [texts[1], texts[0]]


def test_a_block_restores_the_choice_around_it():
    with jbn.compiling_for("t4"):
        with pytest.raises(ZeroDivisionError), jbn.compiling_for("h100"):
            raise ZeroDivisionError
        assert machines.current() == machines.T4
    assert machines.current() == machines.CPU


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_taken_after_the_block_has_the_cards_form(training):
    net, x = nets.Blocks("bottleneck", not training, 4), jnp.ones((4, 16, 16, 3))
    variables = jax.eval_shape(net.init, jax.random.key(0), x)
    apply = jbn.fuse(jbn.linen.convert(net).apply)

    def gradient(card_of_the_gradient):
        with jbn.compiling_for("t4"):
            traced = jax.make_jaxpr(lambda v: apply(v, x, mutable=["batch_stats"])[0].sum())(
                variables
            )
        loss = lambda leaves: jax.extend.core.jaxpr_as_fun(traced)(*leaves)[0]  # noqa: E731
        with compiling_for(card_of_the_gradient):
            return text_of(jax.grad(loss), jax.tree.leaves(variables))

    assert gradient(None) == gradient("t4")


def _under_cond(f):
    return lambda w, x: lax.cond(x.sum() < 1e9, f, lambda w, x: f(w, -x), w, x)


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": lambda f: jax.checkpoint(
        f, policy=jax.checkpoint_policies.save_anything_except_these_names("none")
    ),
    "scan": lambda f: lambda w, x: lax.map(lambda x: f(w, x), jnp.stack([x, -x])),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x])),
    "cond": _under_cond,
}


@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize(
    ("card", "transform", "training", "is_inside"),
    each_value([None, "t4", "h100"], TRANSFORMS, [True, False], [True, False]),
)
def test_no_conditional_of_jbns_under_any_transform(card, transform, training, is_inside):
    def plain(w, x):
        return block(w, x, training, jax.nn.relu)

    wrap, arrays = TRANSFORMS[transform], block_arrays(jnp.bfloat16)
    fused = jbn.fuse(wrap(plain)) if is_inside else wrap(jbn.fuse(plain))
    with compiling_for(card):
        lowered = jax.jit(step_of(fused)).lower(*arrays)
    users_own = 2 if transform == "cond" else 0  # forward and backward
    assert len(re.findall(r"stablehlo\.(?:case|if)\b", lowered.as_text())) == users_own
    compiled = lowered.compile()
    assert len(operations(compiled, "conditional")) == users_own
    assert_alike(compiled(*arrays), jax.jit(step_of(wrap(plain)))(*arrays), computed_in="bfloat16")


@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize("card", [None, "t4", "h100"])
def test_a_backward_pass_that_is_compiled_apart_keeps_one_forms_residuals(card):
    w, x = block_arrays(jnp.bfloat16)
    fused = jbn.fuse(lambda w, x: block(w, x, False, jax.nn.relu)[0])
    with compiling_for(card):
        y, pullback = jax.eval_shape(lambda w, x: jax.vjp(fused, w, x), w, x)
    kept = [
        leaf for leaf in jax.tree.leaves(pullback) if not jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    bytes_of_gates = sum(leaf.size for leaf in kept if leaf.size > 32)
    assert bytes_of_gates == (y.size // 8 if card == "h100" else y.size)


@pytest.mark.parametrize("card", CARDS)
def test_a_cpu_runs_a_cards_program_with_its_plain_convolutions(card):
    def depthwise(w, x):
        return norm(w, conv(x, w["kernel"], feature_group_count=32), True)

    step = step_of(jbn.fuse(depthwise))
    arrays = {"kernel": normal(1, 3, 3, 1, 32), **vectors(32)}, normal(2, 2, 4, 4, 32)
    assert "stablehlo.convolution" not in text_of(step, *arrays)
    with jbn.compiling_for(card):
        assert text_of(step, *arrays).count("stablehlo.convolution") == 3


@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize("is_named", [True, False])
def test_nothing_is_rounded_to_tf32_where_nvidias_override_forbids_it(
    is_named, monkeypatch, default_device_is
):
    def rounds():
        default_device_is("gpu", "9.0")
        with compiling_for("h100" if is_named else None):
            traced = jax.jit(jbn.fuse(block)).trace(*block_arrays())
        return "reduce_precision" in traced.lower(lowering_platforms=("cuda",)).as_text()

    assert rounds()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not rounds()


@pytest.mark.usefixtures("free_launches")
def test_a_program_for_the_default_card_keeps_float32_when_a_cpu_runs_it(default_device_is):
    arrays = block_arrays()
    want = jax.jit(step_of(block))(*arrays)
    default_device_is("gpu", "9.0")
    assert jbn.fuse(block).explain(*arrays)[0].product == "input statistics"
    for got, right in zip(
        *map(jax.tree.leaves, (jax.jit(step_of(jbn.fuse(block)))(*arrays), want)), strict=True
    ):
        assert_close(got, np.asarray(right))


@pytest.mark.parametrize("mode", thinned(["training"], ["training", "fixed", "inference"]))
def test_a_program_for_a_tpu_has_its_convolutions_and_no_barrier_on_an_activation(
    mode, default_device_is
):
    net = nets.Blocks("bottleneck", mode != "training", 4)
    x = jnp.ones((61, 32, 32, 3), jnp.bfloat16)
    variables = jax.eval_shape(net.init, jax.random.key(0), x)

    def loss(variables, x):
        apply = jbn.fuse(jbn.linen.convert(net).apply)
        return apply(variables, x, mutable=["batch_stats"])[0].sum()

    def trace(platform):
        default_device_is(platform, "9.0")
        return jax.jit(loss if mode == "inference" else jax.grad(loss)).trace(variables, x)

    def barriers_on_the_batch(traced):
        return re.findall(r"optimization_barrier.*tensor<61x", traced.lower().as_text())

    for_tpu = trace("tpu")
    assert not barriers_on_the_batch(for_tpu) and "jbn_convolution" not in str(for_tpu.jaxpr)
    assert barriers_on_the_batch(trace("gpu"))


@pytest.mark.parametrize("card", [None, "h100"])
def test_a_program_for_several_platforms_runs(card):
    def loss(x):
        return (jbn.batch_norm(x, None, None, None, training=True, residual=x)[0] ** 3).sum()

    x, step = jax.random.normal(jax.random.key(0), (4, 8, 8, 8)), jax.jit(jax.grad(loss))
    with compiling_for(card):
        exported = jax.export.export(step, platforms=["cuda", "cpu", "tpu"])(x)
    assert jnp.allclose(exported.call(x), step(x), atol=1e-4)


@pytest.mark.parametrize("card", ["t4", "h100"])
def test_a_cards_form_is_exported_with_a_symbolic_batch(card):
    step, (w, x) = jax.jit(step_of(jbn.fuse(block))), block_arrays()
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 8, 4"), x.dtype)
    with jbn.compiling_for(card), jax.default_matmul_precision("highest"):
        exported = jax.export.export(step)(w, any_batch)
    assert_alike(exported.call(w, x), step(w, x))
