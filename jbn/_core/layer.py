"""What the NNX and linen layers, and their model tools, have in common."""

import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jbn._core import checks
from jbn._core.collectives import Peers, find_peers, pool_peers
from jbn._core.moments import Moments, as_moments, as_summary, merge_moments, moments
from jbn._core.state import State, checked_weights
from jbn._kernels import table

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
    """Raises for an option that `convert` does not know, or that no call could accept."""
    for name in options:
        if name not in CONVERT_OPTIONS:
            close = difflib.get_close_matches(name, CONVERT_OPTIONS, n=1)
            hint = f"Did you mean `{close[0]}`? " if close else ""
            raise TypeError(
                f"`convert` has no option `{name}`. {hint}It takes {', '.join(CONVERT_OPTIONS)}."
            )
    float32 = jnp.dtype(jnp.float32)
    for name in ("unbiased", "update_stats", "track_running_stats"):
        checks.flag(name, options.get(name, True))
    checks.activation(options.get("activation"), float32)
    checks.ghost_size(options.get("ghost_size"))
    checks.renorm(options.get("renorm"))
    checks.epsilon(options.get("epsilon", 0))
    checked_weights(options.get("momentum"))
    table.select(options.get("implementation"), float32)
    if options.get("dtype") is not None:
        checks.inexact_dtype(options["dtype"])


def check_freeze_options(params: object, stats: object) -> None:
    """Raises unless `params` and `stats` ask `freeze` or `unfreeze` for something."""
    if not (isinstance(params, bool) or (isinstance(params, str) and params == "norms")):
        raise ValueError(f"`params` must be True, False or 'norms'; got {params!r}.")
    if not isinstance(stats, bool):
        raise ValueError(f"`stats` must be True or False; got {stats!r}.")
    if not params and not stats:
        raise ValueError("`params=False` and `stats=False` leave nothing to do: set one of them.")


def as_state(mean: ArrayLike, var: ArrayLike, count: ArrayLike | None = None) -> State:
    """Returns a layer's variables as a state, widened to float32 if they are narrower.

    Only a layer with `momentum=None` stores a count; the others get zeros.
    """
    mean, var = _widen(mean), _widen(var)
    if count is None:
        return State(mean, var, jnp.zeros_like(mean, jnp.int32))
    return State(mean, var, jnp.asarray(count, jnp.int32))


def check_momentum(momentum: object, has_count: bool) -> None:
    """Raises if a plain average is asked of a layer that does not count its batches."""
    if momentum is None and not has_count:
        raise ValueError(
            "`momentum=None` averages all batches so far, and this layer has no `count` variable "
            "to do it with: build it with `momentum=None`, or use `convert(model, momentum=None)`."
        )


def empty_pool(mean: ArrayLike) -> Moments:
    """Returns the moments of no data, shaped and sharded like a layer's running `mean`."""
    mean = _widen(mean)
    real = jnp.finfo(mean.dtype).dtype
    return Moments(jnp.zeros_like(mean), jnp.zeros_like(mean, real), jnp.zeros_like(mean, real))


def add_to_pool(
    pool: Moments,
    x: Array,
    *,
    axis: int | Sequence[int],
    mask: ArrayLike | None = None,
    axis_name: Any = None,
    axis_index_groups: Any = None,
) -> Moments:
    """Merges the moments of `x` into `pool`, but for channels where they are not finite."""
    local = moments(jax.lax.stop_gradient(x), axis=axis, mask=mask)
    if local.mean.size != pool.mean.size:
        checks.per_channel("state", pool.mean, x.shape, checks.feature_axes(axis, x.shape))
    return _merge_if_finite(pool, local, find_peers(axis_name, axis_index_groups))


@functools.partial(jax.jit, static_argnums=2)
def _merge_if_finite(pool: Moments, local: Moments, peers: Peers | None) -> Moments:
    merged = merge_moments(pool, as_moments(pool_peers(as_summary(local), peers), pool.mean.shape))
    good = jnp.isfinite(merged.mean) & jnp.isfinite(merged.var)

    def choose(new: Array, old: Array) -> Array:
        # A pool carried through a loop must keep its dtype, whatever that of the input.
        return jnp.where(good, new if jnp.iscomplexobj(new) else new.astype(old.dtype), old)

    return jax.tree.map(choose, merged, pool)


def _widen(statistic: ArrayLike) -> Array:
    statistic = jnp.asarray(statistic)
    return statistic if statistic.dtype.itemsize >= 4 else statistic.astype(jnp.float32)
