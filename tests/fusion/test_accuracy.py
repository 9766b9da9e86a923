"""A fused result's error against float64 is at most twice the unfused one's."""

import functools

import jax
import pytest

import jbn
from jbn._check import fusion
from jbn._check.fusion import INPUTS, MODES, Block
from tests.support import CARDS, each_value, thinned

pytestmark = pytest.mark.usefixtures("each_platform")


def holds(verdict):
    assert not verdict.missed, verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form"),
    thinned([(kind, "gpu") for kind in INPUTS], [(k, f) for k in INPUTS for f in ("gpu", None)]),
)
def test_statistics_from_the_input(kind, form):
    block = Block(kind, "bfloat16", "training").large_enough()
    call = jbn.fuse(functools.partial(fusion.stock, block, form))
    assert call.explain(fusion.arrays_for(block))[0].fused == "input statistics, residual, relu"
    holds(fusion.judge(block, form))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "mode", "form"),
    each_value(INPUTS[2:], ["float32", "bfloat16", "float16"], MODES, ["gpu", "portable"]),
)
def test_every_dtype_and_mode(kind, dtype, mode, form):
    holds(fusion.judge(Block(kind, dtype, mode), form))


def test_a_large_mean_does_not_cancel_the_scales_gradient():
    holds(fusion.judge(Block("large mean", "float32", "statistics fixed")))


@pytest.mark.parametrize("mode", thinned(["frozen"], MODES))
def test_nan_stays_nan(mode):
    holds(fusion.judge_nan(Block("ordinary", "bfloat16", mode), "gpu"))


def test_a_bad_batch_does_not_reach_the_state():
    block = Block("ordinary", "bfloat16", "training")
    arrays = fusion.arrays_for(block)
    arrays["x"][0, 0, 0, 0] = float("inf")
    _, state = jax.jit(jbn.fuse(functools.partial(fusion.stock, block, None)))(arrays)
    assert all((new == old).all() for new, old in zip(state, arrays["state"], strict=True))


def product_of(block):
    arrays = fusion.arrays_for(block)
    return jbn.fuse(fusion.as_function(block, arrays, None)).explain(arrays)[0].product


@pytest.mark.slow
@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize(
    ("card", "dtype", "mode", "kind"),
    each_value(CARDS, ["float32", "bfloat16", "float16"], MODES, INPUTS),
)
def test_each_cards_form(card, dtype, mode, kind):
    with jbn.compiling_for(card):
        holds(fusion.judge(Block(kind, dtype, mode, precision=None)))


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_jbn_check_reaches_each_rewrite_of_the_card(card, monkeypatch):
    monkeypatch.setattr(fusion, "arrays_for", _without_reference)
    with jbn.compiling_for(card):
        reached = {(block.dtype, product_of(block)) for block in fusion.blocks()}
        with_nan = {product_of(block) for block in fusion.nan_blocks()}
    assert reached >= {
        ("bfloat16", "input statistics"),
        ("bfloat16", "folded"),
        ("float16", "folded while tracing"),
        ("float32", "folded"),
    }
    assert (("float32", "input statistics") in reached) == (card != "t4")
    assert with_nan == {"folded while tracing"}


def _without_reference(block, arrays_for=fusion.arrays_for):
    """Returns the block's arrays, with shapes alone in place of its two large tensors."""
    arrays = arrays_for(block._replace(shape=(2, 16, 16, 16)))
    for name in ("x", "residual"):
        shape = (*block.shape[:-1], arrays[name].shape[-1])
        arrays[name] = jax.ShapeDtypeStruct(shape, arrays[name].dtype)
    return arrays


@pytest.fixture
def convolutions_in_tf32(monkeypatch):
    """The CPU's convolutions round their factors as a recent card's may."""
    convolve = jax.lax.conv_general_dilated

    def rounding(x, kernel, *args):
        # The gradients' products round their cotangent too.
        y = convolve(_to_tf32(x), _to_tf32(kernel), *args)
        return y + _to_tf32(y - jax.lax.stop_gradient(y)) - (y - jax.lax.stop_gradient(y))

    jax.clear_caches()
    yield lambda: monkeypatch.setattr(jax.lax, "conv_general_dilated", rounding)
    jax.clear_caches()


def _to_tf32(x):
    return jax.lax.reduce_precision(x, 8, 10)


@pytest.mark.slow
@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize(("kind", "rounds"), each_value(INPUTS, [True, False]))
def test_statistics_from_the_input_whether_or_not_cudnn_uses_tf32(
    kind, rounds, convolutions_in_tf32
):
    block = Block(kind, "float32", "training", precision=None)
    with jbn.compiling_for("a100"):
        assert product_of(block) == "input statistics"
        if rounds:
            convolutions_in_tf32()
        holds(fusion.judge(block))


@pytest.mark.slow
def test_the_allowance_for_tf32_passes_nothing_coarser(monkeypatch):
    def fuse(call):
        return lambda a: call(a | {"x": jax.lax.reduce_precision(a["x"], 8, 8)})

    monkeypatch.setattr(fusion, "fuse", fuse)
    with jbn.compiling_for("a100"):
        assert fusion.judge(Block("ordinary", "float32", "training", precision=None)).missed
