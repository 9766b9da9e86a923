"""A fused result's error against float64 is at most twice the unfused one's."""

import functools

import jax
import pytest

import jbn
from jbn._check import fusion
from jbn._check.fusion import INPUTS, MODES, Block
from tests.support import pairwise, thinned

pytestmark = pytest.mark.usefixtures("each_platform")


def holds(verdict):
    assert not verdict.missed, verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form"),
    thinned([(kind, "gpu") for kind in INPUTS], [(k, f) for k in INPUTS for f in ("gpu", None)]),
)
def test_statistics_from_the_input(kind, form):
    block = Block(kind, "bfloat16", "training")
    call = jbn.fuse(functools.partial(fusion.stock, block, form))
    assert call.explain(fusion.arrays_for(block))[0].fused == "input statistics, residual, relu"
    holds(fusion.judge(block, form))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "mode", "form"),
    pairwise(INPUTS[2:], ["float32", "bfloat16", "float16"], MODES, ["gpu", "portable"]),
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
