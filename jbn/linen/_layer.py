"""The layer, and the forward pass that converted stock layers share with it."""

import functools
from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jax import Array
from jax.typing import ArrayLike

import jbn
from jbn._core import checks, layer
from jbn._core.batch_norm import batch_norm_quietly
from jbn.linen import _pooling, _rules
from jbn.linen._rules import STATS


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, computed by `jbn.batch_norm`.

    It has the arguments, defaults, variables and output dtype of Flax's layer, so checkpoints load
    in both directions. It differs in three ways: a bad batch leaves the running statistics alone,
    `use_fast_variance` is ignored, and forward mode needs `implementation="autodiff"`.

    Attributes:
        momentum: The weight kept on the old statistics. None averages all batches so far, and adds
            the variable `count` to `batch_stats`.
        unbiased: Store the variance divided by `n - 1`, as PyTorch does.
        activation: None, `"relu"`, `"relu6"` or `"silu"`, applied last.
        ghost_size: Normalize contiguous groups of this many examples separately.
        renorm: `(r_max, d_max)`, the limits of batch renormalization.
        implementation: `"gpu"`, `"portable"` or `"autodiff"`. None picks for the platform.
        update_stats: False: training uses the batch's statistics and does not store them.
        track_running_stats: False: keep no `mean` or `var`, and always use the batch's.

    Example:
        >>> import jax, jax.numpy as jnp, jbn
        >>> norm = jbn.linen.BatchNorm(use_running_average=False, momentum=0.5)
        >>> x = jnp.array([[1.0], [3.0]])
        >>> y, new = norm.apply(norm.init(jax.random.key(0), x), x, mutable=["batch_stats"])
        >>> new["batch_stats"]["mean"].tolist()
        [1.0]
    """

    momentum: float | None = 0.99  # pyright: ignore[reportIncompatibleVariableOverride]
    unbiased: bool = False
    activation: str | None = None
    ghost_size: int | None = None
    renorm: tuple[float, float] | None = None
    implementation: str | None = None
    update_stats: bool = True
    track_running_stats: bool = True

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        momentum: ArrayLike | None = None,
        renorm: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> Array:
        """Computes `activation(normalize(x) * scale + bias + residual)`.

        Args:
            x: The input.
            use_running_average: Use the stored statistics instead of the batch's. Give it here or
                to the constructor, not to both.
            mask: Broadcasts to `x`. Positions where it is False are normalized but not counted.
            residual: An array with the shape of `x`, added before the activation.
            momentum: Replaces the layer's for this call. May be traced.
            renorm: Replaces the layer's for this call. May be traced.
        """
        return forward(
            self, x, use_running_average, mask=mask, residual=residual, momentum=momentum,
            renorm=renorm,
        )  # fmt: skip


def forward(
    norm: nn.BatchNorm,
    x: Any,
    use_running_average: bool | None = None,
    *,
    mask: Any = None,
    residual: Any = None,
    momentum: Any = None,
    renorm: Any = None,
) -> Array:
    """Runs a bound norm, jbn's or Flax's, from inside its compact `__call__`."""
    orders = _rules.orders_for(norm)
    _rules.record_norm(norm, orders)
    options = _options(norm) | orders.options
    tracks, updates = options.pop("track_running_stats"), options.pop("update_stats")
    counts = options["momentum"] is None
    if momentum is not None:
        options["momentum"] = momentum
    if renorm is not None:
        options["renorm"] = renorm

    if orders.frozen_stats or not tracks:
        training = not tracks
    elif orders.survey:
        training = True
    else:
        flags = norm.use_running_average, use_running_average
        training = not nn.merge_param("use_running_average", *flags)
    updates = updates and tracks and training and not norm.is_initializing()

    given = checks.array("x", x)
    x = checks.tensor("x", given)
    axis = tuple(norm.axis) if isinstance(norm.axis, Iterable) else norm.axis
    shape = [x.shape[a] for a in checks.feature_axes(axis, x.shape)]
    state = _read_state(norm, shape, counts, updates) if tracks else None
    scale = _param(norm, "scale", norm.scale_init, shape, orders) if norm.use_scale else None
    bias = _param(norm, "bias", norm.bias_init, shape, orders) if norm.use_bias else None
    options["dtype"] = canonicalize_dtype(given, scale, bias, residual, dtype=options["dtype"])
    if mask is not None:
        mask = checks.array("mask", mask).astype(bool)  # Flax takes any dtype

    if norm.is_initializing() or (orders.survey and not _is_bound(options["axis_name"])):
        options |= {"axis_name": None, "axis_index_groups": None}
    if norm.is_initializing() and isinstance(size := options["ghost_size"], int) and size > 0:
        options["ghost_size"] = None if x.shape[0] % size else size
    if orders.survey:
        # Inference will have neither, and `renorm` would lean on the statistics being replaced.
        options |= {"ghost_size": None, "renorm": None, "momentum": 0.0}

    run = batch_norm_quietly if norm.is_initializing() or orders.survey else jbn.batch_norm
    y, new_state = run(
        x, scale, bias, state, training=training, axis=axis, mask=mask, residual=residual, **options
    )
    if state is None or new_state is None:
        return y
    if isinstance(pool := norm.get_variable(STATS, "mean"), _pooling.Pool):
        if updates or orders.survey == "diagnose":
            if orders.survey:  # Even a weight of 0 would let an old NaN through.
                state = jax.tree.map(jnp.zeros_like, state)
            pool = pool.add(state, x, axis=axis, mask=mask, options=options)
            norm.put_variable(STATS, "mean", pool)
    elif updates:
        _write_state(norm, new_state, counts, x)
    return y


def _options(norm: nn.BatchNorm) -> dict[str, Any]:
    # A subclass of Flax's layer may have an `activation` of its own, which is not ours to apply.
    own = set(layer.CONVERT_OPTIONS)
    if not isinstance(norm, BatchNorm):
        own -= set(layer.ADDED_OPTIONS)
    return {**layer.ADDED_OPTIONS, **{name: getattr(norm, name) for name in own}}


def _is_bound(axis_name: Any) -> bool:
    try:
        return axis_name is not None and jax.lax.axis_size(axis_name) > 0
    except NameError:
        return False


def _param(
    norm: nn.BatchNorm, name: str, init: Any, shape: list[int], orders: _rules.Orders
) -> Array:
    value = norm.param(name, init, shape, norm.param_dtype)
    return jax.lax.stop_gradient(value) if name in orders.frozen_params else value


def _read_state(norm: nn.BatchNorm, shape: list[int], counts: bool, updates: bool) -> "jbn.State":
    dtype = jnp.float32 if norm.force_float32_reductions else norm.param_dtype
    mean = norm.variable(STATS, "mean", jnp.zeros, shape, dtype).value
    var = norm.variable(STATS, "var", jnp.ones, shape, dtype).value
    if isinstance(mean, _pooling.Pool):
        return layer.as_state(mean.running, var, norm.get_variable(STATS, "count"))
    # Inference does not need the count, so it can run from a checkpoint without one.
    if counts and (updates or norm.is_initializing()):
        count = norm.variable(STATS, "count", jnp.zeros, shape, jnp.int32).value
        return layer.as_state(mean, var, count)
    return layer.as_state(mean, var)


def _write_state(norm: nn.BatchNorm, state: "jbn.State", counts: bool, x: Array) -> None:
    stored = functools.partial(norm.get_variable, STATS)
    for name in ("mean", "var", "count") if counts else ("mean", "var"):
        value = getattr(state, name)
        if not norm.force_float32_reductions and jnp.issubdtype(value.dtype, jnp.floating):
            # The user asked for narrow statistics; this is the dtype that Flax gives them.
            narrow = jnp.result_type(nn.meta.unbox(stored(name)), norm.dtype or x.dtype)
            value = value.astype(narrow) if narrow.itemsize < value.dtype.itemsize else value
        norm.put_variable(STATS, name, nn.meta.replace_boxed(stored(name), value))
