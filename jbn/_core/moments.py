"""Statistics of data, apart from any normalization."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._compat import patches
from jbn._core import checks, meshes
from jbn._core.collectives import Peers, pool_peers, total_over
from jbn._core.devices import check_together
from jbn._core.summary import Summary, pool, summarize, summarize_weighted
from jbn._kernels import table
from jbn._kernels.layout import Layout


class Moments(NamedTuple):
    """Statistics of some data. The three arrays have one entry per channel.

    Attributes:
        mean: The mean, or 0 where nothing was counted.
        var: The biased variance (divided by `count`), or 0 where nothing was counted.
        count: The number of values, as a float.
    """

    mean: Array
    var: Array
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]


def as_moments(summary: Summary, shape: tuple[Any, ...]) -> Moments:
    """The public form of a summary."""
    return Moments(*(leaf.reshape(shape) for leaf in (summary.mean, summary.var, summary.count)))


def as_summary(parts: Moments) -> Summary:
    """The inverse of `as_moments`, in one dtype that is at least float32."""
    dtype = checks.arithmetic_dtype(*parts)
    mean, real = parts.mean.astype(dtype), jnp.finfo(dtype).dtype
    anchor = lax.stop_gradient(mean)
    return Summary(parts.count.astype(real), anchor, mean - anchor, parts.var.astype(real))


def checked_moments(name: str, value: object) -> Moments:
    """`value` as arrays of one shape. A single count stands for every channel."""
    if not isinstance(value, Moments):
        raise TypeError(
            f"`{name}` is {checks.describe(value)}: expected a `jbn.Moments`, "
            "as `jbn.moments` returns."
        )
    mean, var, count = (checks.inexact(f"{name}.{k}", v) for k, v in value._asdict().items())
    if var.shape != mean.shape or count.shape not in (mean.shape, ()):
        raise ValueError(
            f"`{name}` has mean, var and count of shapes {mean.shape}, {var.shape} and "
            f"{count.shape}: expected one shape."
        )
    return Moments(
        mean, var, count if count.shape == mean.shape else jnp.zeros_like(var, count.dtype) + count
    )


@patches.jit(0, 1, 2)
def moments_of(
    features: tuple[int, ...],
    layout: Layout,
    peers: Peers | None,
    x: Array,
    mask: Array | None,
    weights: Array | None,
) -> Moments:
    """`moments`, for arguments that have been checked."""

    def compute(x: Array, mask: Array | None, weights: Array | None) -> Moments:
        wide = x.astype(checks.arithmetic_dtype(x, weights))
        if weights is None:
            kernel = table.select(None, wide.dtype)
            summary = pool_peers(summarize(kernel, layout, x, wide, mask), peers)
        else:
            weights = weights.astype(jnp.finfo(wide.dtype).dtype)
            weights = weights if mask is None else jnp.where(mask, weights, 0)
            summary = summarize_weighted(
                layout, wide, weights, functools.partial(total_over, peers)
            )
        return as_moments(summary, tuple(x.shape[a] for a in features))

    if (placed := meshes.explicit_among(x, weights)) is None:
        return compute(x, mask, weights)
    out = meshes.spread_like(x, features, placed)
    return meshes.with_auto_axes(compute, placed, out)(x, mask, weights)


def merge_moments(*parts: Moments) -> Moments:
    """The moments of all the parts' data together, each part weighted by its count.

    The mean is the weighted mean of the means. The variance is the weighted mean of
    `var + (mean - overall mean)**2`, so it includes the spread between the parts.

    Examples:
        >>> import jax.numpy as jnp, jbn
        >>> first = jbn.moments(jnp.array([[1.0], [2.0]]))
        >>> second = jbn.moments(jnp.array([[3.0], [6.0]]))
        >>> [float(leaf[0]) for leaf in jbn.merge_moments(first, second)]
        [3.0, 3.5, 4.0]
    """
    if not parts:
        raise ValueError("`parts` is empty: expected at least one `jbn.Moments` to merge.")
    if len(parts) == 1 and type(parts[0]) in (list, tuple):
        raise TypeError("`parts` is one sequence: unpack it, as in `merge_moments(*parts)`.")
    named = {f"parts[{i}]": part for i, part in enumerate(parts)}
    check_together(**named)
    checked = [checked_moments(name, part) for name, part in named.items()]
    shape = checked[0].mean.shape
    for name, part in zip(named, checked, strict=True):
        if part.mean.shape != shape:
            raise ValueError(
                f"`{name}` has shape {part.mean.shape}: expected that of `parts[0]`, {shape}."
            )
    return _merge(checked)


@patches.jit()
def _merge(parts: list[Moments]) -> Moments:
    dtype = checks.arithmetic_dtype(*jax.tree.leaves(parts))
    summaries = [as_summary(part._replace(mean=part.mean.astype(dtype))) for part in parts]
    stacked = Summary(*(jnp.stack(leaves) for leaves in zip(*summaries, strict=True)))
    return as_moments(pool(stacked), parts[0].mean.shape)
