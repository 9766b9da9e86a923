"""The form for XLA:GPU: sums in blocks, barriers between the passes, and 1-bit relu masks."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._kernels import portable
from jbn._kernels.anchor import sampled_mean
from jbn._kernels.kernel import Kernel
from jbn._kernels.layout import Layout, Shape, longest_run

# XLA splits a longer reduction again, and then no longer fuses its operands into it.
_MOST_ROWS = 448
# The partial sums of shorter blocks cost more traffic than blocking saves.
_FEWEST_ROWS = 32


def _trusted(layout: Layout) -> Layout:
    """Without a visible mesh, allow for a sharded batch only: more caution costs a pass."""
    if not layout.guessed:
        return layout
    return layout._replace(shards=layout.shards[:1] + (1,) * (len(layout.shards) - 1))


def _anchor(x: Array, mask: Array | None, layout: Layout, dtype: Any) -> Array:
    return lax.optimization_barrier(sampled_mean(x, mask, _trusted(layout), dtype))


def _block_rows(length: int) -> int | None:
    return next((n for n in range(_MOST_ROWS, _FEWEST_ROWS - 1, -1) if length % n == 0), None)


def _total(term: Array, layout: Layout) -> Array:
    run = longest_run(term.shape, _trusted(layout))
    rows = run and _block_rows(run.length)
    if not run or not rows:
        return portable.KERNEL.total(term, layout)
    # Without the barrier, XLA merges the two stages into one long reduction.
    partial = lax.optimization_barrier(run.cut(term, rows).sum(run.row_axis, keepdims=True))
    return partial.sum(run.reduced_axes(layout)).reshape(layout.vector_shape(term.shape))


def _bit_values(rank: int) -> np.ndarray:
    return (1 << np.arange(8, dtype=np.uint8)).reshape((1,) * rank + (8,))


def _save_gate(y: Array, gate: Array, layout: Layout) -> tuple[Array, Array]:
    *outer, last = gate.shape
    if isinstance(last, int) and last % (8 * _trusted(layout).shards[-1]) == 0:
        bits = gate.reshape(*outer, last // 8, 8) * _bit_values(gate.ndim)
        gate = bits.sum(-1, dtype=jnp.uint8)
    # Without the barrier on y, XLA recomputes this layer inside the next residual block.
    return lax.optimization_barrier((y, gate))


def _load_gate(saved: Array, shape: Shape) -> Array:
    if saved.dtype == bool:
        return saved
    return (saved[..., None] & _bit_values(saved.ndim) != 0).reshape(shape)


KERNEL = Kernel(
    anchor=_anchor,
    total=_total,
    fence=lax.optimization_barrier,
    save_gate=_save_gate,
    load_gate=_load_gate,
)
