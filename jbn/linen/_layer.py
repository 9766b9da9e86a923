"""The linen layer."""

import functools
import inspect
from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jax import Array
from jax.typing import ArrayLike

from jbn._core import checks
from jbn._core.activation import ActivationLike
from jbn._core.batch_norm import Arguments, Options
from jbn._core.state import State
from jbn._tools.options import ADDED_OPTIONS, CONVERT_OPTIONS
from jbn._tools.step import Pooled, Role, as_state, step
from jbn.linen._pooling import Pool
from jbn.linen._scopes.rules import STATS, Orders, orders_for, record


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, computed by `jbn.batch_norm`.

    It has the arguments, defaults, variables and output dtype of Flax's layer, so checkpoints load
    in both directions. It differs in three ways: a bad batch leaves the running statistics alone,
    `use_fast_variance` is ignored, and forward mode needs `implementation="autodiff"`.

    Attributes:
        momentum: The weight kept on the old statistics. None averages all batches so far, and adds
            the variable `count` to `batch_stats`.
        unbiased: Store the variance divided by `n - 1`, as PyTorch does.
        activation: None, the name of an elementwise function in `jax.nn`, or an elementwise
            callable. It is applied last.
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
    activation: ActivationLike = None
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
        orders = orders_for(self)
        record(self, orders)
        # `self` may be a subclass of Flax's layer, whose own `activation` is not ours to apply.
        own = [n for n in CONVERT_OPTIONS if isinstance(self, BatchNorm) or n not in ADDED_OPTIONS]
        settings = {
            **ADDED_OPTIONS,
            **{name: getattr(self, name) for name in own},
            **orders.options,
        }
        tracks, updates = settings.pop("track_running_stats"), settings.pop("update_stats")
        role = Role(tracks, updates, orders.frozen_stats, orders.survey, self.is_initializing())
        flags = self.use_running_average, use_running_average
        training = role.is_training(lambda: nn.merge_param("use_running_average", *flags))

        given = checks.array("x", x)
        x = checks.tensor("x", given)
        axis = tuple(self.axis) if isinstance(self.axis, Iterable) else self.axis
        shape = [x.shape[a] for a in checks.feature_axes(axis, x.shape)]
        # Inference does not need the count, so it can run from a checkpoint without one.
        counts = settings["momentum"] is None and (role.updates(training) or role.initializing)
        state = _read_state(self, shape, counts) if tracks else None
        scale = _param(self, "scale", self.scale_init, shape, orders) if self.use_scale else None
        bias = _param(self, "bias", self.bias_init, shape, orders) if self.use_bias else None
        settings["dtype"] = canonicalize_dtype(
            given, scale, bias, residual, dtype=settings["dtype"]
        )
        settings |= {k: v for k, v in (("momentum", momentum), ("renorm", renorm)) if v is not None}
        if mask is not None:
            mask = checks.array("mask", mask).astype(bool)  # Flax takes any dtype

        pool = self.get_variable(STATS, "mean")
        arguments = Arguments(x, scale, bias, state, mask, residual)
        options = Options(training, axis, **settings)
        y, new = step(arguments, options, role, pool.moments if isinstance(pool, Pool) else None)
        if isinstance(new, Pooled):
            self.put_variable(STATS, "mean", Pool(pool.running, *new))
        elif new is not None:
            _write_state(self, new, counts, x)
        return y


forward = inspect.unwrap(BatchNorm.__call__)
"""The call without linen's wrapper, for a bound norm of Flax's that is being intercepted."""


def _param(
    norm: nn.BatchNorm,
    name: str,
    init: nn.initializers.Initializer,
    shape: list[int],
    orders: Orders,
) -> Array:
    value = norm.param(name, init, shape, norm.param_dtype)
    return jax.lax.stop_gradient(value) if name in orders.frozen_params else value


def _read_state(norm: nn.BatchNorm, shape: list[int], counts: bool) -> State:
    dtype = jnp.float32 if norm.force_float32_reductions else norm.param_dtype
    mean = norm.variable(STATS, "mean", jnp.zeros, shape, dtype).value
    var = norm.variable(STATS, "var", jnp.ones, shape, dtype).value
    if isinstance(mean, Pool):
        return as_state(mean.running, var, norm.get_variable(STATS, "count"))
    count = norm.variable(STATS, "count", jnp.zeros, shape, jnp.int32).value if counts else None
    return as_state(mean, var, count)


def _write_state(norm: nn.BatchNorm, state: State, counts: bool, x: Array) -> None:
    stored = functools.partial(norm.get_variable, STATS)
    for name in ("mean", "var", "count") if counts else ("mean", "var"):
        value = getattr(state, name)
        if not norm.force_float32_reductions and jnp.issubdtype(value.dtype, jnp.floating):
            # The user asked for narrow statistics; this is the dtype that Flax gives them.
            narrow = jnp.result_type(nn.meta.unbox(stored(name)), norm.dtype or x.dtype)
            value = value.astype(narrow) if narrow.itemsize < value.dtype.itemsize else value
        norm.put_variable(STATS, name, nn.meta.replace_boxed(stored(name), value))
