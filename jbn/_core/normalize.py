"""Batch norm itself, for arguments that have been checked."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._core import meshes
from jbn._core.checks import Scalar
from jbn._core.collectives import Peers, pool_peers
from jbn._core.moments import Moments, as_moments
from jbn._core.recompute import worth_keeping
from jbn._core.rules import Affine, affine
from jbn._core.state import State, Weights, advance
from jbn._core.summary import Summary, pool, summarize
from jbn._kernels.layout import Layout


class Plan(NamedTuple):
    """The static arguments.

    Attributes:
        dtype: Of the arithmetic.
        reports: The moments that the state is updated from are returned too.
    """

    output: Affine
    dtype: np.dtype
    features: tuple[int, ...]
    peers: Peers | None
    ghost_size: int | None
    updates: bool
    unbiased: bool
    reports: bool = False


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

    @property
    def vectors(self) -> list[Array]:
        """Those that have one value for each channel."""
        return jax.tree.leaves((self.scale, self.bias, self.state))


class Outputs(NamedTuple):
    """The output, the new state if `Plan.updates`, and the batch's moments if `Plan.reports`."""

    y: Array
    state: State | None
    batch: Moments | None


class Line(NamedTuple):
    """The norm as `(x - anchor) * gain + shift`. The anchor is a constant to autodiff."""

    anchor: Array
    gain: Array
    shift: Array


def inverse_deviation(mean: Array, var: Array, epsilon: Scalar) -> Array:
    """`1 / sqrt(var + epsilon)`, and NaN where a statistic is corrupt.

    An infinite variance would otherwise give an output of 0, which hides the overflow. The NaN is
    a factor, so it reaches the gradients too.
    """
    healthy = jnp.isfinite(mean) & jnp.isfinite(var) & (var >= 0)
    epsilon = lax.stop_gradient(jnp.asarray(epsilon).astype(var.dtype))
    return lax.rsqrt(var + epsilon) * jnp.where(healthy, 1, jnp.nan).astype(var.dtype)


@functools.partial(jax.jit, static_argnums=0)
def normalize(plan: Plan, inputs: Inputs) -> Outputs:
    """The norm's results."""
    x = inputs.x
    placed = meshes.explicit_among(x, inputs.residual, *inputs.vectors)
    if placed is None:
        return _normalize(plan, inputs)
    shardings = meshes.spread_as_it_is(x, placed), *spread_of_statistics(plan, inputs, placed)
    out = Outputs._make(shardings)
    return meshes.with_auto_axes(functools.partial(_normalize, plan), placed, out)(inputs)


def spread_of_statistics(plan: Plan, inputs: Inputs, placed: Array) -> tuple[Any, Any]:
    """The Explicit shardings of the new state and of the batch's moments."""
    kept = jax.tree.map(lambda leaf: meshes.spread_as_it_is(leaf, placed), inputs.state)
    return kept if plan.updates else None, Moments(*kept) if plan.reports else None


def _in_groups(value: Array | None, size: int) -> Any:
    """Splits axis 0 into ghost batches and their examples."""
    if value is None:
        return None
    if value.shape[0] == 1:
        return value[None]
    return value.reshape(value.shape[0] // size, size, *value.shape[1:])


def _grouped_layout(layout: Layout, groups: int) -> Layout:
    whole = not isinstance(groups, int) or groups % layout.shards[0] == 0
    shards = (1, 1) if whole else (1, layout.shards[0] // math.gcd(groups, layout.shards[0]))
    return Layout(tuple(a + 1 for a in layout.axes), shards + layout.shards[1:], layout.guessed)


def _normalize(plan: Plan, inputs: Inputs) -> Outputs:
    output = plan.output
    x, residual, mask = worth_keeping(inputs.x), inputs.residual, inputs.mask
    shape = output.layout.vector_shape(x.shape)
    if plan.ghost_size:
        x, residual, mask = (_in_groups(v, plan.ghost_size) for v in (x, residual, mask))
        output = output._replace(layout=_grouped_layout(output.layout, x.shape[0]))
        shape = (1, *shape)
    wide = x.astype(plan.dtype)
    local = None if output.fixed else summarize(output.kernel, output.layout, x, wide, mask)
    line, state, batch = line_for(plan, inputs, local, shape)
    y = affine(output, x, wide, *line, residual, mask)
    return Outputs(y.reshape(inputs.x.shape), state, batch)


def line_for(
    plan: Plan, inputs: Inputs, local: Summary | None, shape: tuple[Any, ...]
) -> tuple[Line, State | None, Moments | None]:
    """All the arithmetic on vectors, which have this shape. It does not read `inputs.x`.

    `local` is this device's statistics of the batch, or None if the running ones are used.
    """
    state, dtype = lax.stop_gradient(inputs.state), plan.dtype
    running = new_state = batch = None
    if state is not None:
        mean = state.mean.astype(dtype).reshape(shape)
        var = state.var.astype(jnp.finfo(dtype).dtype).reshape(shape)
        running = Summary(jnp.ones_like(var), mean, jnp.zeros_like(mean), var)
    if local is None:
        assert running is not None
        return Line(running.anchor, *_gain_and_shift(inputs, running, None, shape)), None, None

    whole = pool_peers(pool(local) if plan.ghost_size else local, plan.peers)
    if state is not None and plan.updates:
        batch = lax.stop_gradient(as_moments(whole, state.mean.shape))
        new_state = advance(state, batch, inputs.weights, plan.unbiased)
    used = local if plan.ghost_size else whole
    used = used._replace(var=jnp.where(used.count == 0, 1, used.var))
    line = Line(used.anchor, *_gain_and_shift(inputs, used, running, shape))
    return line, new_state, batch if plan.reports else None


def _gain_and_shift(
    inputs: Inputs, used: Summary, running: Summary | None, shape: tuple[Any, ...]
) -> tuple[Array, Array]:
    """The vectors for which `(x - anchor) * gain + shift` is `normalize(x) * scale + bias`."""
    dtype = used.anchor.dtype
    inverse = inverse_deviation(used.mean, used.var, inputs.epsilon)
    gain = inverse.astype(dtype)
    shift = -used.offset * gain
    if inputs.renorm is not None and running is not None:
        r_max, d_max = (jnp.asarray(limit).astype(dtype) for limit in inputs.renorm)
        unit = inverse_deviation(running.mean, running.var, inputs.epsilon)
        r = jnp.clip(unit / inverse, 1 / r_max, r_max)
        d = jnp.clip((used.anchor - running.anchor + used.offset) * unit, -d_max, d_max)
        # Traced limits cannot be refused while tracing, so senseless ones give NaN.
        r, d = lax.stop_gradient((jnp.where((r_max >= 1) & (d_max >= 0), r, jnp.nan), d))
        gain, shift = gain * r, shift * r + d
    if inputs.scale is not None:
        scale = inputs.scale.astype(dtype).reshape(shape)
        gain, shift = gain * scale, shift * scale
    if inputs.bias is not None:
        shift = shift + inputs.bias.astype(dtype).reshape(shape)
    return gain, shift
