"""Does jbn's arithmetic on per-channel vectors: the update of the state, the gain and the shift."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._core import checks, meshes
from jbn._core.checks import Scalar
from jbn._core.collectives import Peers, pool_peers
from jbn._core.moments import Moments, as_moments
from jbn._core.norm import AffineCoefficients, Plan
from jbn._core.state import State, Weights, advance
from jbn._core.summary import Summary, pool_parts
from jbn._kernels.layout import in_groups


class Vectors(NamedTuple):
    """Holds the per-channel arrays of one of jbn's norms, and the settings that may be traced."""

    scale: Array | None
    bias: Array | None
    state: State | None
    epsilon: Scalar
    weights: Weights = None
    renorm: tuple[Scalar, Scalar] | None = None
    prior: Scalar | None = None

    @property
    def per_channel(self) -> tuple[Any, Any, Any]:
        """Returns the scale, the bias and the state."""
        return self.scale, self.bias, self.state

    @property
    def settings(self) -> tuple[Any, Any, Any, Any]:
        """Returns the other fields, which hold scalars."""
        return self.epsilon, self.weights, self.renorm, self.prior


class OwnFormula(NamedTuple):
    """Implements `Formula` for jbn's norms.

    Attributes:
        peers: The named axes that the statistics are pooled over.
        updates: The returned statistics begin with the new state.
        reports: They end with the moments that the state is updated from.
        through: Gradients reach the state, epsilon and momentum, and pass through the new state.
        warmup: The number of updates before `renorm` begins.
        is_conditional: The scale or the bias has the rank of the input.
    """

    peers: Peers | None
    updates: bool
    reports: bool
    unbiased: bool
    debias: bool
    through: bool
    warmup: int
    is_conditional: bool

    def coefficients(
        self, plan: Plan, vectors: Vectors, batch: Summary | None, shape: tuple[Any, ...]
    ) -> tuple[AffineCoefficients, list[Array]]:
        """Returns coefficients of this shape, and the arrays that `unpacked` takes."""
        if not self.through:
            state, epsilon, weights = lax.stop_gradient(
                (vectors.state, vectors.epsilon, vectors.weights)
            )
            vectors = vectors._replace(state=state, epsilon=epsilon, weights=weights)
        running = vectors.state and self._running(vectors.state, plan.dtype, shape)
        if batch is None:
            assert running is not None
            return _scaled(_plain(running, vectors.epsilon), plan, vectors, shape), []

        own = pool_parts(batch, plan.output.layout.shards[0]) if plan.ghost_size else batch
        whole = pool_peers(own, self.peers)
        statistics = self._statistics(vectors, whole)
        used = batch if plan.ghost_size else whole
        used = used._replace(var=jnp.where(used.count == 0, 1, used.var))
        if running is not None and vectors.prior is not None:
            coefficients = _with_prior(used, running, vectors)
        elif running is not None and vectors.renorm is not None:
            coefficients = _renormalized(used, running, vectors, self.warmup)
        else:
            coefficients = _plain(used, vectors.epsilon)
        return _scaled(coefficients, plan, vectors, shape), statistics

    def unpacked(self, statistics: list[Array]) -> tuple[State | None, Moments | None]:
        """Returns the new state and the batch's moments, or None for one that is not returned."""
        state = State(*statistics[:3]) if self.updates else None
        return state, Moments(*statistics[3:]) if self.reports else None

    def behind_the_gain(self, vectors: Vectors) -> list[Any]:
        """Returns the leaves of `vectors` that a gradient of the gain can reach."""
        if self.through and vectors.state is not None:
            return [v for v in (vectors.scale, vectors.state.var, vectors.epsilon) if v is not None]
        return [] if vectors.scale is None else [vectors.scale]

    def spread_of_statistics(self, vectors: Vectors, placed: Array) -> list[Any]:
        """Returns the Explicit shardings of the returned statistics, which are the state's."""
        if not self.updates:
            return []
        of_state = [meshes.spread_as_it_is(leaf, placed) for leaf in jax.tree.leaves(vectors.state)]
        return of_state + of_state if self.reports else of_state

    def _running(self, state: State, dtype: Any, shape: tuple[Any, ...]) -> Summary:
        mean = state.mean.astype(dtype).reshape(shape)
        var = state.var.astype(jnp.finfo(dtype).dtype).reshape(shape)
        anchor = lax.stop_gradient(mean)
        offset = mean - anchor if self.through else jnp.zeros_like(mean)
        return Summary(count=jnp.ones_like(var), anchor=anchor, offset=offset, var=var)

    def _statistics(self, vectors: Vectors, whole: Summary) -> list[Array]:
        if vectors.state is None or not self.updates:
            return []
        batch = as_moments(whole, vectors.state.mean.shape)
        batch = batch if self.through else lax.stop_gradient(batch)
        state = advance(vectors.state, batch, vectors.weights, self.unbiased, self.debias)
        return [*state, *batch] if self.reports else [*state]


def inverse_deviation(mean: Array, var: Array, epsilon: Scalar) -> Array:
    """Returns `1 / sqrt(var + epsilon)`, and NaN where a statistic is corrupt.

    An infinite variance would otherwise give an output of 0, which hides the overflow. The NaN is
    a factor, so it reaches the gradients too. It is the root of -1, since a NaN constant would set
    off `jax.debug_nans` for healthy data too.
    """
    healthy = jnp.isfinite(mean) & jnp.isfinite(var) & (var >= 0)
    return lax.rsqrt(jnp.where(healthy, var + jnp.asarray(epsilon).astype(var.dtype), -1))


def nan_unless(is_sound: Array, epsilon: Scalar) -> Array:
    """Returns an epsilon that makes the output NaN for a senseless setting that is traced.

    Such a setting cannot be refused while tracing.
    """
    epsilon = jnp.asarray(epsilon, checks.arithmetic_dtype(jnp.result_type(epsilon)))
    return jnp.where(is_sound, epsilon, jnp.finfo(epsilon.dtype).min)


def _plain(used: Summary, epsilon: Scalar) -> AffineCoefficients:
    gain = inverse_deviation(used.mean, used.var, epsilon).astype(used.anchor.dtype)
    return AffineCoefficients(used.anchor, gain, -used.offset * gain)


def _with_prior(used: Summary, running: Summary, vectors: Vectors) -> AffineCoefficients:
    """Normalizes with `prior * running + (1 - prior) * batch`. An empty batch has no share."""
    prior = jnp.asarray(vectors.prior).astype(used.var.dtype)
    epsilon = nan_unless((prior >= 0) & (prior <= 1), vectors.epsilon)
    prior = jnp.where(used.count == 0, 1, prior)
    share = prior.astype(used.anchor.dtype)
    # About an anchor of its own, the mixed mean keeps the precision of both.
    anchor = lax.stop_gradient(jnp.where(prior > 0.5, running.anchor, used.anchor))
    old, new = (part.anchor - anchor + part.offset for part in (running, used))
    var = prior * running.var + (1 - prior) * used.var
    return _plain(Summary(used.count, anchor, share * old + (1 - share) * new, var), epsilon)


def _renormalized(
    used: Summary, running: Summary, vectors: Vectors, warmup: int
) -> AffineCoefficients:
    assert vectors.renorm is not None and vectors.state is not None
    r_max, d_max = (jnp.asarray(limit).astype(used.var.dtype) for limit in vectors.renorm)
    coefficients = _plain(used, nan_unless((r_max >= 1) & (d_max >= 0), vectors.epsilon))
    unit = inverse_deviation(running.mean, running.var, vectors.epsilon)
    r = jnp.clip(unit / coefficients.gain, 1 / r_max, r_max)
    d = jnp.clip((used.anchor - running.anchor + used.offset) * unit, -d_max, d_max)
    if warmup:
        has_begun = vectors.state.count.reshape(unit.shape) >= warmup
        r, d = jnp.where(has_begun, r, 1), jnp.where(has_begun, d, 0)
    r, d = lax.stop_gradient((r, d))
    return AffineCoefficients(
        coefficients.anchor, coefficients.gain * r, coefficients.shift * r + d
    )


def _scaled(
    coefficients: AffineCoefficients, plan: Plan, vectors: Vectors, shape: tuple[Any, ...]
) -> AffineCoefficients:
    """Returns the coefficients times the scale, plus the bias."""

    def beside(value: Array) -> Array:
        value = value.astype(coefficients.gain.dtype)
        if value.ndim == len(plan.features):
            return value.reshape(shape)
        return in_groups(value, plan.ghost_size) if plan.ghost_size else value

    anchor, gain, shift = coefficients
    if vectors.scale is not None:
        gain, shift = gain * beside(vectors.scale), shift * beside(vectors.scale)
    if vectors.bias is not None:
        shift = shift + beside(vectors.bias)
    return AffineCoefficients(anchor, gain, shift)
