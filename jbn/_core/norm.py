"""Batch norm itself, for arguments that have been checked."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jbn._compat import patches
from jbn._core import checks, meshes
from jbn._core.checks import Scalar
from jbn._core.collectives import Peers, pool_peers
from jbn._core.constants import are_constant
from jbn._core.moments import Moments, as_moments
from jbn._core.pooling import Window, max_pool, max_pool_of
from jbn._core.recompute import worth_keeping
from jbn._core.rules import Affine, affine, summarize
from jbn._core.state import State, Weights, advance
from jbn._core.summary import Summary, pool_parts
from jbn._kernels.layout import in_groups


class Plan(NamedTuple):
    """The static arguments.

    Attributes:
        dtype: Of the arithmetic.
        reports: The moments that the state is updated from are returned too.
        through: Gradients reach the state, epsilon and momentum, and pass through the new state.
        warmup: The number of updates before `renorm` begins.
        window: Of the max pooling that follows.
        formula: The model's own arithmetic on vectors, in place of `coefficients_for`.
    """

    output: Affine
    dtype: np.dtype
    features: tuple[int, ...]
    peers: Peers | None
    ghost_size: int | None
    updates: bool
    unbiased: bool
    reports: bool = False
    through: bool = False
    debias: bool = False
    warmup: int = 0
    window: Window | None = None
    formula: Any = None


class Inputs(NamedTuple):
    """The arguments that may be traced."""

    x: Array
    scale: Array | None
    bias: Array | None
    state: State | None
    residual: Array | None
    mask: Array | None
    epsilon: Scalar
    weights: Weights
    renorm: tuple[Scalar, Scalar] | None
    prior: Scalar | None
    operands: Sequence[Array] = ()  # of `Plan.formula`

    @property
    def scalars(self) -> list[Scalar]:
        """The settings."""
        return jax.tree.leaves((self.epsilon, self.weights, self.renorm, self.prior))

    @property
    def vectors(self) -> list[Array]:
        """Those that have one value for each channel, unless `is_conditional`."""
        return jax.tree.leaves((self.scale, self.bias, self.state, self.operands))


def is_conditional(plan: Plan, inputs: Inputs) -> bool:
    """Whether the scale or the bias has the rank of `x`, and so may differ within a channel."""
    return any(v.ndim > len(plan.features) for v in (inputs.scale, inputs.bias) if v is not None)


class Outputs(NamedTuple):
    """The output, the new state if `Plan.updates`, and the batch's moments if `Plan.reports`."""

    y: Array
    state: State | None
    batch: Moments | None


class AffineCoefficients(NamedTuple):
    """The norm as `(x - anchor) * gain + shift`. The anchor is a constant to autodiff."""

    anchor: Array
    gain: Array
    shift: Array


def inverse_deviation(mean: Array, var: Array, epsilon: Scalar) -> Array:
    """`1 / sqrt(var + epsilon)`, and NaN where a statistic is corrupt.

    An infinite variance would otherwise give an output of 0, which hides the overflow. The NaN is
    a factor, so it reaches the gradients too. It is the root of -1, since a NaN constant would set
    off `jax.debug_nans` for healthy data too.
    """
    healthy = jnp.isfinite(mean) & jnp.isfinite(var) & (var >= 0)
    return lax.rsqrt(jnp.where(healthy, var + jnp.asarray(epsilon).astype(var.dtype), -1))


def nan_unless(is_sound: Array, epsilon: Scalar) -> Array:
    """An epsilon that makes the output NaN for a senseless setting that is traced.

    Such a setting cannot be refused while tracing.
    """
    epsilon = jnp.asarray(epsilon, checks.arithmetic_dtype(jnp.result_type(epsilon)))
    return jnp.where(is_sound, epsilon, jnp.finfo(epsilon.dtype).min)


def normalize(plan: Plan, inputs: Inputs) -> Outputs:
    """The norm's results."""
    x, state = inputs.x, inputs.state
    if not (plan.output.fixed and state and isinstance(x, Tracer)) or is_conditional(plan, inputs):
        return _on_mesh(plan, inputs)
    weights = inputs._replace(x=None, residual=None, mask=None, state=state._replace(count=None))
    if not are_constant(weights) or meshes.explicit_among(x, inputs.residual) is not None:
        return _on_mesh(plan, inputs)
    # The weights are closed over, as in an exported model: three operations are all that is left.
    with jax.ensure_compile_time_eval():
        coefficients = _fixed_coefficients(plan, weights, plan.output.layout.vector_shape(x.shape))
    return Outputs(_along(plan, x, coefficients, inputs.residual, inputs.mask), None, None)


@patches.jit(0, 2)
def _fixed_coefficients(plan: Plan, inputs: Inputs, shape: tuple[int, ...]) -> AffineCoefficients:
    return coefficients_for(plan, inputs, None, shape)[0]


@patches.jit(0)
def _along(
    plan: Plan,
    x: Array,
    coefficients: AffineCoefficients,
    residual: Array | None,
    mask: Array | None,
) -> Array:
    x = worth_keeping(x)
    y = affine(plan.output, x, x.astype(plan.dtype), *coefficients, residual, mask)
    return max_pool(plan.output.kernel, plan.window, y) if plan.window else y


@patches.jit(0)
def _on_mesh(plan: Plan, inputs: Inputs) -> Outputs:
    x = inputs.x
    placed = meshes.explicit_among(x, inputs.residual, *inputs.vectors)
    if placed is None:
        return _normalize(plan, inputs)
    shardings = meshes.spread_as_it_is(x, placed), *spread_of_statistics(plan, inputs, placed)
    out = Outputs._make(shardings)
    return meshes.with_auto_axes(functools.partial(_normalize, plan), placed, out)(inputs)


def spread_of_statistics(plan: Plan, inputs: Inputs, placed: Array) -> tuple[Any, Any]:
    """The Explicit shardings of the new state and of the batch's moments."""
    if plan.formula:
        return None, meshes.spread_like(placed, (), placed)
    kept = jax.tree.map(lambda leaf: meshes.spread_as_it_is(leaf, placed), inputs.state)
    return kept if plan.updates else None, Moments(*kept) if plan.reports else None


def _normalize(plan: Plan, inputs: Inputs) -> Outputs:
    output = plan.output
    x, residual, mask = worth_keeping(inputs.x), inputs.residual, inputs.mask
    shape = output.layout.vector_shape(x.shape)
    if conditional := is_conditional(plan, inputs):
        given = inputs.scale, inputs.bias
        given = jax.tree.map(lambda v: v if v.ndim == x.ndim else v.reshape(shape), given)
        if size := plan.ghost_size:
            given = jax.tree.map(lambda v: in_groups(v, size), given)
        inputs = inputs._replace(scale=given[0], bias=given[1])
    if plan.ghost_size:
        x, residual, mask = (in_groups(v, plan.ghost_size) for v in (x, residual, mask))
        output = output._replace(layout=output.layout.in_groups(x.shape[0]))
        shape = (1, *shape)
    wide = x.astype(plan.dtype)
    local = None if output.fixed else summarize(output.kernel, output.layout, x, wide, mask)
    coefficients, state, batch = coefficients_for(plan, inputs, local, shape)
    if conditional:
        coefficients = AffineCoefficients(
            coefficients.anchor, *jnp.broadcast_arrays(coefficients.gain, coefficients.shift)
        )
        shared = tuple(a for a in output.layout.axes if coefficients.gain.shape[a] == 1)
        output = output._replace(layout=output.layout._replace(axes=shared))
    window = plan.window
    is_plain = residual is None and mask is None and not plan.ghost_size
    if window and is_plain and window.is_within(coefficients.gain.shape):
        step = functools.partial(affine, output, residual=None, mask=None)
        y = max_pool_of(output.kernel, window, step, (x, wide), tuple(coefficients))
        return Outputs(y, state, batch)
    if mask is not None and residual is None and not output.fixed:
        # The mask would only spare counted values from being read as 0 where they are not finite.
        # Their channel's gain is NaN anyway, so two passes need not read it.
        mask = jnp.zeros((1,) * x.ndim, bool)
    y = affine(output, x, wide, *coefficients, residual, mask).reshape(inputs.x.shape)
    return Outputs(max_pool(output.kernel, window, y) if window else y, state, batch)


def coefficients_for(
    plan: Plan, inputs: Inputs, local: Summary | None, shape: tuple[Any, ...]
) -> tuple[AffineCoefficients, State | None, Moments | None]:
    """All the arithmetic on vectors, which have this shape. It does not read `inputs.x`.

    `local` is this device's statistics of the batch, or None if the running ones are used.
    """
    if plan.formula:
        coefficients, others = plan.formula(local, inputs.operands, shape, plan.dtype)
        return coefficients, None, others or None
    if not plan.through:
        held = lax.stop_gradient((inputs.state, inputs.epsilon, inputs.weights))
        inputs = inputs._replace(state=held[0], epsilon=held[1], weights=held[2])
    state, dtype = inputs.state, plan.dtype
    running = new_state = batch = None
    if state is not None:
        mean = state.mean.astype(dtype).reshape(shape)
        var = state.var.astype(jnp.finfo(dtype).dtype).reshape(shape)
        anchor = lax.stop_gradient(mean)
        offset = mean - anchor if plan.through else jnp.zeros_like(mean)
        running = Summary(jnp.ones_like(var), anchor, offset, var)
    if local is None:
        assert running is not None
        return _scaled(_plain(running, inputs.epsilon), inputs, shape), None, None

    own = pool_parts(local, plan.output.layout.shards[0]) if plan.ghost_size else local
    whole = pool_peers(own, plan.peers)
    if state is not None and plan.updates:
        batch = as_moments(whole, state.mean.shape)
        batch = batch if plan.through else lax.stop_gradient(batch)
        new_state = advance(state, batch, inputs.weights, plan.unbiased, plan.debias)
    used = local if plan.ghost_size else whole
    used = used._replace(var=jnp.where(used.count == 0, 1, used.var))
    if running is not None and inputs.prior is not None:
        coefficients = _with_prior(used, running, inputs)
    elif running is not None and inputs.renorm is not None:
        coefficients = _renormalized(used, running, inputs, plan.warmup)
    else:
        coefficients = _plain(used, inputs.epsilon)
    return _scaled(coefficients, inputs, shape), new_state, batch if plan.reports else None


def _plain(used: Summary, epsilon: Scalar) -> AffineCoefficients:
    gain = inverse_deviation(used.mean, used.var, epsilon).astype(used.anchor.dtype)
    return AffineCoefficients(used.anchor, gain, -used.offset * gain)


def _with_prior(used: Summary, running: Summary, inputs: Inputs) -> AffineCoefficients:
    """For `prior * running + (1 - prior) * batch`. An empty batch has no share."""
    prior = jnp.asarray(inputs.prior).astype(used.var.dtype)
    epsilon = nan_unless((prior >= 0) & (prior <= 1), inputs.epsilon)
    prior = jnp.where(used.count == 0, 1, prior)
    share = prior.astype(used.anchor.dtype)
    # About an anchor of its own, the mixed mean keeps the precision of both.
    anchor = lax.stop_gradient(jnp.where(prior > 0.5, running.anchor, used.anchor))
    old, new = (part.anchor - anchor + part.offset for part in (running, used))
    var = prior * running.var + (1 - prior) * used.var
    return _plain(Summary(used.count, anchor, share * old + (1 - share) * new, var), epsilon)


def _renormalized(
    used: Summary, running: Summary, inputs: Inputs, warmup: int
) -> AffineCoefficients:
    assert inputs.renorm is not None and inputs.state is not None
    r_max, d_max = (jnp.asarray(limit).astype(used.var.dtype) for limit in inputs.renorm)
    coefficients = _plain(used, nan_unless((r_max >= 1) & (d_max >= 0), inputs.epsilon))
    unit = inverse_deviation(running.mean, running.var, inputs.epsilon)
    r = jnp.clip(unit / coefficients.gain, 1 / r_max, r_max)
    d = jnp.clip((used.anchor - running.anchor + used.offset) * unit, -d_max, d_max)
    if warmup:
        has_begun = inputs.state.count.reshape(unit.shape) >= warmup
        r, d = jnp.where(has_begun, r, 1), jnp.where(has_begun, d, 0)
    r, d = lax.stop_gradient((r, d))
    return AffineCoefficients(
        coefficients.anchor, coefficients.gain * r, coefficients.shift * r + d
    )


def _scaled(
    coefficients: AffineCoefficients, inputs: Inputs, shape: tuple[Any, ...]
) -> AffineCoefficients:
    """The coefficients times the scale, plus the bias."""

    def beside(value: Array) -> Array:
        value = value.astype(coefficients.gain.dtype)
        return value if value.ndim == len(shape) else value.reshape(shape)

    anchor, gain, shift = coefficients
    if inputs.scale is not None:
        gain, shift = gain * beside(inputs.scale), shift * beside(inputs.scale)
    return AffineCoefficients(
        anchor, gain, shift if inputs.bias is None else shift + beside(inputs.bias)
    )
