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
from jbn._core.moments import as_moments
from jbn._core.recompute import worth_keeping
from jbn._core.rules import Affine, affine
from jbn._core.state import State, Weights, advance
from jbn._core.summary import Summary, pool, summarize
from jbn._kernels.layout import Layout


class Plan(NamedTuple):
    """The static arguments. `dtype` is that of the arithmetic."""

    output: Affine
    dtype: np.dtype
    features: tuple[int, ...]
    peers: Peers | None
    ghost_size: int | None
    updates: bool
    unbiased: bool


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


def inverse_deviation(mean: Array, var: Array, epsilon: Scalar) -> Array:
    """`1 / sqrt(var + epsilon)`, and NaN where a statistic is corrupt.

    An infinite variance would otherwise give an output of 0, which hides the overflow. The NaN is
    a factor, so it reaches the gradients too.
    """
    healthy = jnp.isfinite(mean) & jnp.isfinite(var) & (var >= 0)
    epsilon = lax.stop_gradient(jnp.asarray(epsilon).astype(var.dtype))
    return lax.rsqrt(var + epsilon) * jnp.where(healthy, 1, jnp.nan).astype(var.dtype)


@functools.partial(jax.jit, static_argnums=0)
def normalize(plan: Plan, inputs: Inputs) -> tuple[Array, State | None]:
    """The output, and the new state if `plan.updates`."""
    x, state = inputs.x, inputs.state
    placed = meshes.explicit_among(x, inputs.residual, inputs.scale, inputs.bias, *(state or ()))
    if placed is None:
        return _normalize(plan, inputs)
    kept = jax.tree.map(lambda leaf: meshes.spread_as_it_is(leaf, placed), state)
    out = meshes.spread_as_it_is(x, placed), kept if plan.updates else None
    return meshes.with_auto_axes(functools.partial(_normalize, plan), placed, out)(inputs)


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


def _normalize(plan: Plan, inputs: Inputs) -> tuple[Array, State | None]:
    output, dtype = plan.output, plan.dtype
    x, residual, mask = worth_keeping(inputs.x), inputs.residual, inputs.mask
    state = lax.stop_gradient(inputs.state)
    shape = output.layout.vector_shape(x.shape)
    if plan.ghost_size:
        x, residual, mask = (_in_groups(v, plan.ghost_size) for v in (x, residual, mask))
        output = output._replace(layout=_grouped_layout(output.layout, x.shape[0]))
        shape = (1, *shape)
    wide = x.astype(dtype)

    running = None
    if state is not None:
        mean = state.mean.astype(dtype).reshape(shape)
        var = state.var.astype(jnp.finfo(dtype).dtype).reshape(shape)
        running = Summary(jnp.ones_like(var), mean, jnp.zeros_like(mean), var)

    new_state = None
    if running is not None and output.fixed:
        used = running
    else:
        used = summarize(output.kernel, output.layout, x, wide, mask)
        whole = pool_peers(pool(used) if plan.ghost_size else used, plan.peers)
        if state is not None and plan.updates:
            batch = as_moments(whole, state.mean.shape)
            new_state = advance(state, batch, inputs.weights, plan.unbiased)
        used = used if plan.ghost_size else whole
        used = used._replace(var=jnp.where(used.count == 0, 1, used.var))

    gain, shift = _gain_and_shift(inputs, used, None if output.fixed else running, shape)
    y = affine(output, x, wide, used.anchor, gain, shift, residual, mask)
    return y.reshape(inputs.x.shape), new_state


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
