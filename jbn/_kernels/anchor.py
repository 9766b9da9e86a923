"""A cheap estimate of each channel's mean.

Sums of deviations about an anchor lose a factor `1 + (anchor - mean)**2 / var` of their precision.
The mean of any one part in `k` of the values keeps that factor at or below `k`, whatever the data
(Cauchy-Schwarz), and near 1 for ordinary data. One sampled value would have no such bound.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbn._kernels.layout import Layout, longest_run

SAMPLE_ONE_IN = 64
_FEWEST_SAMPLES = 64


def counted(mask: Array, shape: tuple[Any, ...], layout: Layout, dtype: Any) -> Array:
    """The number of unmasked values behind each statistic, without broadcasting the mask."""
    repeats = math.prod(shape[axis] for axis in layout.axes if mask.shape[axis] == 1)
    return mask.astype(dtype).sum(layout.axes, keepdims=True) * jnp.asarray(repeats, dtype)


def full_mean(x: Array, mask: Array | None, layout: Layout, dtype: Any) -> Array:
    """The mean of every counted value, and 0 where there is none."""
    x = x.astype(dtype)
    if mask is None:
        count = jnp.asarray(layout.count(x.shape), dtype)
    else:
        x, count = jnp.where(mask, x, 0), counted(mask, x.shape, layout, dtype)
    return x.sum(layout.axes, keepdims=True) / jnp.where(count == 0, 1, count)


def sampled_mean(x: Array, mask: Array | None, layout: Layout, dtype: Any) -> Array:
    """The mean of the middle rows of each run, which saves most of a pass over `x`."""
    run = longest_run(x.shape, layout)
    # A fixed sample might hold no counted value, so a mask takes the whole pass.
    if mask is not None or run is None or x.size == 0:
        return full_mean(x, mask, layout, dtype)
    count = layout.count(x.shape)
    runs = count // run.length if isinstance(count, int) else _FEWEST_SAMPLES
    rows = max(math.ceil(run.length / SAMPLE_ONE_IN), math.ceil(_FEWEST_SAMPLES / runs))
    rows = min(rows, run.length)
    first = (run.length - rows) // 2
    sample = lax.slice_in_dim(run.cut(x, run.length), first, first + rows, axis=run.row_axis)
    return sample.astype(dtype).mean(run.reduced_axes(layout)).reshape(layout.vector_shape(x.shape))
