"""The form for XLA:GPU where channels are innermost: sums in blocks of rows, and 1-bit gates."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jbn._kernels import portable
from jbn._kernels.activations import RELU
from jbn._kernels.anchor import sampled_mean
from jbn._kernels.kernel import Kernel
from jbn._kernels.layout import Layout, Shape, in_segments, longest_run, trusted

# XLA splits a longer reduction again, and then no longer fuses its operands into it.
MOST_ROWS = 448
# The partial sums of shorter blocks cost more traffic than blocking saves.
_FEWEST_ROWS = 32
# With fewer partial sums to compute side by side, XLA stores relu's mask in a pass of its own.
_FEWEST_PARTIALS = 2**16


def _anchor(x: Array, mask: Array | None, layout: Layout, dtype: DTypeLike) -> Array:
    return lax.optimization_barrier(sampled_mean(x, mask, trusted(layout), dtype))


def _block_rows(length: int, size: object) -> int:
    """The longest block that leaves enough partial sums. It divides `length` where one can."""
    most = size // _FEWEST_PARTIALS if isinstance(size, int) else MOST_ROWS
    most = min(max(most, 2 * _FEWEST_ROWS), MOST_ROWS)
    even = math.ceil(length / math.ceil(length / most))
    return next((n for n in range(most, most // 2, -1) if length % n == 0), even)


def _splits_well(term: Array, layout: Layout) -> bool:
    """Whether XLA's cut of a reduction, into about sqrt(count) parts, leaves enough of them."""
    count = layout.count(term.shape)
    return isinstance(term.size, int) and term.size >= _FEWEST_PARTIALS * math.sqrt(count)


def _total(term: Array, layout: Layout) -> Array:
    run = longest_run(term.shape, trusted(layout))
    # XLA reduces the innermost axis well by itself.
    if run is None or run.length < _FEWEST_ROWS or run.stop == term.ndim:
        return portable.KERNEL.total(term, layout)
    rows = _block_rows(run.length, term.size)
    # Uneven blocks need padding, which XLA:CPU stores. Do without where XLA's own cut serves.
    if run.length % rows and _splits_well(term, layout):
        return portable.KERNEL.total(term, layout)
    blocks = in_segments(run.cut(term), run.row_axis, rows)
    # Without the barrier, XLA merges the two stages into one long reduction.
    partial = lax.optimization_barrier(blocks.sum(run.row_axis + 1))
    return partial.sum(run.reduced_axes(layout)).reshape(layout.vector_shape(term.shape))


def _bit_values(rank: int) -> Array:
    return 1 << lax.broadcasted_iota(jnp.uint8, (1,) * rank + (8,), rank)


def _packed(gate: Array, layout: Layout) -> Array:
    """Eight values to a byte, along as few trailing axes as it takes to divide by eight."""
    for start in reversed(range(gate.ndim)):
        size, shards = math.prod(gate.shape[start:]), layout.shards[start]
        if isinstance(size, int) and size % (8 * shards) == 0:
            octets = gate.reshape(*gate.shape[:start], size // 8, 8)
            bits = octets.astype(jnp.uint8) * _bit_values(start + 1)
            return bits.sum(-1, dtype=jnp.uint8)
        if shards > 1:
            break
    return gate


def _save_gates(y: Array, gates: list[Array], layout: Layout) -> tuple[Array, list[Array]]:
    # Without the barrier on y, XLA recomputes this layer inside the next residual block.
    return lax.optimization_barrier((y, [_packed(gate, trusted(layout)) for gate in gates]))


def _unpacked(saved: Array, shape: Shape) -> Array:
    if saved.dtype == bool:
        return saved
    return (saved[..., None] & _bit_values(saved.ndim) != 0).reshape(shape)


def _load_gates(
    saved: list[Array], count: int, shape: Shape, layout: Layout, owner: Array
) -> list[Array]:
    # Each pass unpacks gates of its own, or XLA may store the gated gradient for both.
    return [_unpacked(gate, shape) for gate in lax.optimization_barrier((saved, owner))[0]]


def _finish_product(product: Array, shift: Array, residual: Array | None, relu: bool) -> Array:
    # XLA hands these steps to cuDNN only if they have the product's dtype. cuDNN adds in float32.
    z = product + shift.astype(product.dtype)
    z = z if residual is None else z + residual
    return lax.optimization_barrier(RELU.apply(z) if relu else z)


KERNEL = Kernel(
    anchor=_anchor,
    total=_total,
    fence=lax.optimization_barrier,
    store=lax.optimization_barrier,
    reuse=lambda stored, recomputed: recomputed,
    save_gates=_save_gates,
    load_gates=_load_gates,
    finish_product=_finish_product,
)
