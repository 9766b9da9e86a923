"""Lists batch norms as people write them, and code that only resembles one.

Each entry takes a `Scope`, a tensor and whether it trains. It returns the output, and adds any
statistics to `scope.returned`.
"""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jbn

EPSILON = 1e-2


def _vectors(scope, x):
    """Returns a scale, a bias, a running mean and a running variance."""
    channels = x.shape[scope.axis]
    return (
        scope.weight("scale", channels, mean=0.5, spread=1.5),
        scope.weight("bias", channels),
        scope.weight("mean", channels),
        scope.weight("var", channels, mean=1, spread=0.5),
    )


def _mask(scope, x):
    """Returns a mask that leaves out the examples whose first value is large."""
    return lax.slice(x, (0,) * x.ndim, (x.shape[0],) + (1,) * (x.ndim - 1)) % 4 < 3


def _own(scope, x, training, has_affine=True, has_mask=False, **options):
    scale, bias, mean, var = _vectors(scope, x)
    y, state = jbn.batch_norm(
        x,
        scale if has_affine else None,
        bias if has_affine else None,
        jbn.State(mean, var, jnp.zeros(mean.shape, jnp.int32)),
        training=training,
        axis=scope.axis,
        momentum=0.5,
        epsilon=EPSILON,
        mask=_mask(scope, x) if has_mask else None,
        axis_name=scope.axis_name,
        **options,
    )
    scope.returned += state[:2]
    return y


def _in_halves(scope, x, training, blend=lambda batch, running: batch):
    scale, bias, mean, var = _vectors(scope, x)
    used = running = jbn.Moments(mean, var, jnp.ones_like(var))
    if training:
        batch = jbn.moments(x, axis=scope.axis, axis_name=scope.axis_name)
        scope.returned += batch[:2]
        used = blend(batch, running)
    return jbn.normalize(x, scale, bias, used, axis=scope.axis, epsilon=EPSILON)


def _blended(batch, running):
    return batch._replace(mean=(batch.mean + running.mean) / 2, var=batch.var + running.var)


def _flax(scope, x, training, has_mask=False, **options):
    scale, bias, mean, var = _vectors(scope, x)
    layer = nn.BatchNorm(
        not training, scope.axis, 0.5, EPSILON, x.dtype, axis_name=scope.axis_name, **options
    )
    variables = {"params": dict(scale=scale, bias=bias), "batch_stats": dict(mean=mean, var=var)}
    mask = jnp.broadcast_to(_mask(scope, x), x.shape) if has_mask else None
    if has_mask:  # Flax divides by the count, so the first example always counts.
        mask |= scope.generator("mask").random((1, *x.shape[1:])) < 2 / (1 + x.shape[0])
        mask |= (np.arange(x.shape[0]) == 0).reshape(-1, *[1] * (x.ndim - 1))
    y, new = layer.apply(variables, x, mask=mask, mutable="batch_stats")
    scope.returned += jax.tree.leaves(new)
    return y


def _mean(scope, x):
    mean = x.mean(scope.other_axes(x), keepdims=True)
    return lax.pmean(mean, scope.axis_name) if scope.axis_name else mean


def _two_passes(scope, x):
    mean = _mean(scope, x)
    return mean, _mean(scope, (x - mean) ** 2)


def _one_pass(scope, x):
    mean = _mean(scope, x)
    return mean, jnp.maximum(_mean(scope, x * x) - mean**2, 0)


def _numpys(scope, x):
    return _mean(scope, x), x.var(scope.other_axes(x), keepdims=True, ddof=0)


def _constant_mean(scope, x):
    mean, var = _two_passes(scope, x)
    return lax.stop_gradient(mean), var


def _in_float64(scope, x):
    return [v.astype(x.dtype) for v in _one_pass(scope, scope.cast(x, "float64"))]


def _centre_first(x, mean, var, scale, bias):
    return (x - mean) / jnp.sqrt(var + EPSILON) * scale + bias


def _gain_first(x, mean, var, scale, bias):
    gain = scale * (var + EPSILON) ** -0.5
    return gain * x + (bias - mean * gain)


def _bare(x, mean, var, scale, bias):
    return (x - mean) * lax.rsqrt(var + EPSILON)


def _by_hand(scope, x, training, statistics=_two_passes, formula=_centre_first, widens=True):
    wide = x.astype(jnp.promote_types(x.dtype, "float32")) if widens else x
    vectors = (scope.along_channels(v, x).astype(wide.dtype) for v in _vectors(scope, x))
    scale, bias, mean, var = vectors
    if training:
        mean, var = statistics(scope, wide)
        scope.returned += [mean, var]
    return formula(wide, mean, var, scale, bias).astype(x.dtype)


def _one_example_at_a_time(scope, x, training):
    """Takes the mean over each example and then over the batch, under `vmap`, as Equinox does."""
    axes = tuple(axis - 1 for axis in scope.spatial_axes(x))

    def statistics(example):
        mean = lax.pmean(example.mean(axes, keepdims=True), "examples")
        return mean, lax.pmean(((example - mean) * (example - mean)).mean(axes), "examples")

    def for_the_batch(scope, x):
        found = jax.vmap(statistics, out_axes=None, axis_name="examples")(x)
        return [scope.along_channels(vector.ravel(), x) for vector in found]

    return _by_hand(scope, x, training, statistics=for_the_batch)


def _crossed(scope, x, training):
    """Normalizes two tensors, each of which then takes the other's statistics."""
    other = jnp.sin(x)
    (mean, var), (other_mean, other_var) = _two_passes(scope, x), _two_passes(scope, other)
    scope.returned.append(_centre_first(other, other_mean, other_var, var, mean))
    return _centre_first(x, mean, var, other_var, other_mean)


OWN = {
    "jbn": _own,
    "jbn, no scale or bias": functools.partial(_own, has_affine=False),
    "jbn, renorm": functools.partial(_own, renorm=(1.5, 0.5)),
    "jbn, unbiased": functools.partial(_own, unbiased=True),
}
HALVES = {
    "halves": _in_halves,
    "halves, blended": functools.partial(_in_halves, blend=_blended),
    "halves, constant": functools.partial(_in_halves, blend=lambda b, r: lax.stop_gradient(b)),
}
FOREIGN = {
    "flax": _flax,
    "flax, two passes": functools.partial(_flax, use_fast_variance=False),
    "two passes": _by_hand,
    "one pass": functools.partial(_by_hand, statistics=_one_pass, formula=_gain_first),
    "jnp.var": functools.partial(_by_hand, statistics=_numpys),
    "one example at a time": _one_example_at_a_time,
    "constant mean": functools.partial(_by_hand, statistics=_constant_mean),
    "no scale or bias": functools.partial(_by_hand, formula=_bare),
    "in the input's dtype": functools.partial(_by_hand, widens=False),
}
UNUSUAL = {
    "jbn, mask": functools.partial(_own, has_mask=True),
    "jbn, ghost batches": lambda s, x, t: _own(s, x, t, ghost_size=math.gcd(x.shape[0], 4)),
    "jbn, its own silu": functools.partial(_own, activation="silu"),
    "jbn, its own residual": lambda s, x, t: _own(s, x, t, residual=jnp.cos(x)),
    "jbn, autodiff": functools.partial(_own, implementation="autodiff"),
    "flax, mask": functools.partial(_flax, has_mask=True),
    "sums in float64": functools.partial(_by_hand, statistics=_in_float64),
    "crossed": _crossed,
}


def _by_column_sums(scope, x, training):
    return x * lax.rsqrt(x.sum(scope.other_axes(x), keepdims=True) ** 2 + 1)


def _by_column_lengths(scope, x, training):
    return x / jnp.sqrt(_mean(scope, x * x) + EPSILON)


def _by_deviation(scope, x, training):
    return x * lax.rsqrt(_two_passes(scope, x)[1] + EPSILON)


def _flax_layer(layer, scope, x, training):
    return layer.apply({}, x).astype(x.dtype)


def _instance_norm(scope, x, training):
    axes = scope.spatial_axes(x) or scope.axis
    mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return _bare(x, mean, var, None, None)


def _by_the_maximum(scope, x, training):
    return x / jnp.sqrt(abs(x).max(scope.other_axes(x), keepdims=True) + EPSILON)


LOOK_ALIKES = {
    "column lengths": _by_column_lengths,
    "column sums": _by_column_sums,
    "not centred": _by_deviation,
    "rms norm": functools.partial(_flax_layer, nn.RMSNorm(EPSILON, use_scale=False)),
    "layer norm": functools.partial(
        _flax_layer, nn.LayerNorm(EPSILON, use_scale=False, use_bias=False)
    ),
    "instance norm": _instance_norm,
    "maximum": _by_the_maximum,
}
NORMS = OWN | HALVES | FOREIGN | UNUSUAL | LOOK_ALIKES
