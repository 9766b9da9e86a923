"""Convolution for feature maps so small that most of the kernel meets only padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_MOST_OUTPUT_PIXELS = 4


def convolve(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    **options: Any,
) -> Array:
    """`lax.conv_general_dilated` for an undilated, ungrouped NHWC convolution.

    On tiny maps XLA:CPU's convolution is about ten times slower than one matrix product for each
    output pixel, over just the taps that meet the map.
    """
    geometry = list(zip(x.shape[1:3], kernel.shape[:2], strides, padding, strict=True))
    sizes = [(size + sum(pad) - taps) // stride + 1 for size, taps, stride, pad in geometry]
    if (
        not all(isinstance(n, int) for n in sizes)
        or not 0 < sizes[0] * sizes[1] <= _MOST_OUTPUT_PIXELS
    ):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    windows = [
        [_overlap(size, taps, i * stride - pad[0]) for i in range(outputs)]
        for outputs, (size, taps, stride, pad) in zip(sizes, geometry, strict=True)
    ]
    pixels = []
    for (rows, row_taps), (columns, column_taps) in itertools.product(*windows):
        weights = kernel[row_taps, column_taps].reshape(-1, kernel.shape[-1])
        patch = x[:, rows, columns].reshape(x.shape[0], weights.shape[0])
        pixels.append(jnp.matmul(patch, weights, precision=options.get("precision")))
    return jnp.stack(pixels, axis=1).reshape(x.shape[0], *sizes, kernel.shape[-1])


def _overlap(size: int, taps: int, start: int) -> tuple[slice, slice]:
    """The part of the map, and of a kernel placed at `start`, where the two meet."""
    first, stop = max(start, 0), min(start + taps, size)
    return slice(first, stop), slice(first - start, stop - start)
