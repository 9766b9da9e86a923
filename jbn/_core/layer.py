"""What the NNX and linen layers, and their model tools, have in common."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jbn

ADDED_OPTIONS: Mapping[str, Any] = {
    "unbiased": False,
    "activation": None,
    "ghost_size": None,
    "renorm": None,
    "implementation": None,
    "update_stats": True,
    "track_running_stats": True,
}
"""The keywords that jbn's layers add to Flax's, with their defaults."""

CONVERT_OPTIONS = (*ADDED_OPTIONS, "momentum", "epsilon", "dtype", "axis_name", "axis_index_groups")
"""What `convert` can set on a layer that exists already."""


def check_convert_options(options: Mapping[str, Any]) -> None:
    """Raises `TypeError` for an option that `convert` does not know."""
    for name in options:
        if name not in CONVERT_OPTIONS:
            close = difflib.get_close_matches(name, CONVERT_OPTIONS, n=1)
            hint = f"Did you mean `{close[0]}`? " if close else ""
            raise TypeError(
                f"`convert` has no option `{name}`. {hint}It takes {', '.join(CONVERT_OPTIONS)}."
            )


def check_freeze_options(params: object, stats: object) -> None:
    """Raises unless `params` and `stats` ask `freeze` or `unfreeze` for something."""
    if not (isinstance(params, bool) or (isinstance(params, str) and params == "norms")):
        raise ValueError(f"`params` must be True, False or 'norms'; got {params!r}.")
    if not isinstance(stats, bool):
        raise ValueError(f"`stats` must be True or False; got {stats!r}.")
    if not params and not stats:
        raise ValueError("`params=False` and `stats=False` leave nothing to do: set one of them.")


def as_state(mean: ArrayLike, var: ArrayLike, count: ArrayLike | None = None) -> "jbn.State":
    """Returns a layer's variables as a state, widened to float32 if they are narrower.

    Only a layer with `momentum=None` stores a count; the others get zeros.
    """
    mean, var = _widen(mean), _widen(var)
    if count is None:
        return jbn.State(mean, var, jnp.zeros_like(mean, jnp.int32))
    return jbn.State(mean, var, jnp.asarray(count, jnp.int32))


def check_momentum(momentum: object, has_count: bool) -> None:
    """Raises if a plain average is asked of a layer that does not count its batches."""
    if momentum is None and not has_count:
        raise ValueError(
            "`momentum=None` averages all batches so far, and this layer has no `count` variable "
            "to do it with: build it with `momentum=None`, or use `convert(model, momentum=None)`."
        )


def empty_pool(mean: ArrayLike) -> "jbn.Moments":
    """Returns the moments of no data, shaped and sharded like a layer's running `mean`."""
    mean = _widen(mean)
    real = jnp.finfo(mean.dtype).dtype
    return jbn.Moments(jnp.zeros_like(mean), jnp.zeros_like(mean, real), jnp.zeros_like(mean, real))


def add_to_pool(
    pool: "jbn.Moments",
    x: Array,
    *,
    axis: int | Sequence[int],
    mask: ArrayLike | None = None,
    axis_name: Any = None,
    axis_index_groups: Any = None,
) -> "jbn.Moments":
    """Merges the moments of `x` into `pool`, but for channels where they are not finite."""
    batch = jbn.moments(jax.lax.stop_gradient(x), axis=axis, mask=mask, axis_name=axis_name)
    batch = jbn.Moments(*(leaf.reshape(pool.mean.shape) for leaf in batch))
    merged = jbn.merge_moments(pool, batch)
    good = jnp.isfinite(merged.mean) & jnp.isfinite(merged.var)
    return jbn.Moments(*(jnp.where(good, new, old) for new, old in zip(merged, pool, strict=True)))


def _widen(statistic: ArrayLike) -> Array:
    statistic = jnp.asarray(statistic)
    return statistic if statistic.dtype.itemsize >= 4 else statistic.astype(jnp.float32)
