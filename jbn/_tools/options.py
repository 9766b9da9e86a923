"""The options of the layers, `convert` and `freeze`, which both Flax APIs share."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jbn._core import checks
from jbn._core.activation import checked_activation
from jbn._core.state import checked_weights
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
    checked_activation(options.get("activation"), float32)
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
