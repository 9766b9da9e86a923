"""Lists what people put around a norm. Each entry takes a `Scope` and a tensor."""

import dataclasses
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass
class Scope:
    """Gives one unit of a network its weights and its settings.

    Attributes:
        weights: The arrays by name. One that is missing is made, and added.
        holds: Applied to each weight, such as `stop_gradient` for a frozen unit.
        axis: The axis of the channels, from 0.
        cast: Casts an array to a dtype. In the float64 reference it does nothing.
        returned: Collects what the network returns beside its output.
    """

    name: str
    weights: dict
    holds: object
    axis: int
    axis_name: str | None
    cast: object
    returned: list

    def generator(self, name):
        return np.random.default_rng(zlib.crc32(f"{self.name} {name}".encode()))

    def weight(self, name, shape, mean=0.0, spread=1.0):
        key = f"{self.name} {name} {shape}"
        if key not in self.weights:
            values = mean + spread * self.generator(name).uniform(-1, 1, shape)
            self.weights[key] = values.astype(np.float32)
        return self.holds(jnp.asarray(self.weights[key]))

    def kernel(self, x, shape, name="kernel"):
        spread = math.sqrt(3 / math.prod(shape[:-1]))
        return self.weight(name, shape, spread=spread).astype(x.dtype)

    def along_channels(self, vector, x):
        return jnp.expand_dims(vector, self.other_axes(x))

    def other_axes(self, x):
        return tuple(axis for axis in range(x.ndim) if axis != self.axis)

    def spatial_axes(self, x):
        return self.other_axes(x)[1:]


def _convolution(scope, x, outputs, size=1, stride=1, groups=1, **options):
    spatial, inputs = scope.spatial_axes(x), x.shape[scope.axis]
    groups = math.gcd(groups or inputs, inputs, outputs)
    kernel = scope.kernel(x, (size,) * len(spatial) + (inputs // groups, outputs))
    order = (0, scope.axis, *spatial)
    numbers = lax.ConvDimensionNumbers(order, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), order)
    options = {name: (value,) * len(spatial) for name, value in options.items()}
    options.setdefault("padding", "SAME")
    strides = (stride,) * len(spatial)
    return lax.conv_general_dilated(
        x, kernel, strides, dimension_numbers=numbers, feature_group_count=groups, **options
    )


def _dense(scope, x, outputs, change=lambda kernel: kernel, name="kernel", **options):
    kernel = change(scope.kernel(x, (x.shape[scope.axis], outputs), name))
    y = jnp.tensordot(x, kernel, ([scope.axis], [0]), **options)
    return jnp.moveaxis(y, -1, scope.axis)


def _kernel_first(scope, x, outputs):
    kernel = scope.kernel(x, (x.shape[scope.axis], outputs)).T
    return jnp.moveaxis(jnp.tensordot(kernel, x, ([1], [scope.axis])), 0, scope.axis)


def _standardized(kernel):
    return (kernel - kernel.mean(0)) * lax.rsqrt(kernel.var(0) + 0.1)


def _wider_result(scope, x, outputs):
    wide = jnp.promote_types(x.dtype, "float32")
    return _dense(scope, x, outputs, preferred_element_type=wide).astype(x.dtype)


POINTWISE_PRODUCTS = {
    "dense": _dense,
    "1x1": _convolution,
    "strided 1x1": functools.partial(_convolution, stride=2),
    "kernel first": _kernel_first,
}
FOLDABLE_PRODUCTS = POINTWISE_PRODUCTS | {
    "3x3": functools.partial(_convolution, size=3),
    "strided 2x2": functools.partial(_convolution, size=2, stride=2),
    "dilated": functools.partial(_convolution, size=2, rhs_dilation=2),
    "transposed": functools.partial(_convolution, size=2, lhs_dilation=2, padding=(1, 0)),
    "padded 1x1": functools.partial(_convolution, padding=(1, 0)),
    "grouped": functools.partial(_convolution, size=3, groups=2),
    "depthwise": functools.partial(_convolution, size=3, groups=None),
    "strided depthwise": functools.partial(_convolution, size=2, stride=2, groups=None),
    "highest precision": functools.partial(_dense, precision="highest"),
    "pruned kernel": functools.partial(_dense, change=jnp.triu),
    "standardized kernel": functools.partial(_dense, change=_standardized),
    "gated": lambda s, x, n: _dense(s, x, n) * jnp.tanh(_dense(s, x, n, name="gate")),
}
PRODUCTS = FOLDABLE_PRODUCTS | {
    "wider result": _wider_result,
    "two kernels": lambda s, x, n: _dense(s, x, n) + _dense(s, x, n, name="other"),
    "one kernel twice": lambda s, x, n: _dense(s, x, n) - _dense(s, jnp.sin(x), n),
}
NEED_NO_MAP = [name for name, f in PRODUCTS.items() if getattr(f, "func", f) is not _convolution]


def _like(scope, x, h):
    """Returns a function of the unit's input `x` that has the type of `h`."""
    if x.shape == h.shape:
        return x.astype(h.dtype)
    for_each_example = jnp.sin(x).mean(range(1, x.ndim), keepdims=True).astype(h.dtype)
    return for_each_example * scope.weight("pattern", (1, *h.shape[1:])).astype(h.dtype)


def _from_statistics(scope, x, h):
    total = sum(jnp.mean(value) for value in scope.returned)
    return h + _like(scope, x, h) * jnp.tanh(total).astype(h.dtype)


ABSORBED_RESIDUALS = {
    "after": lambda s, x, h: h + _like(s, x, h),
    "before": lambda s, x, h: _like(s, x, h) + h,
    "computed late": lambda s, x, h: h + jnp.cos(_like(s, x, h)),
    "constant": lambda s, x, h: h + lax.stop_gradient(_like(s, x, h)),
    "in a jit": lambda s, x, h: jax.jit(jnp.add)(h, _like(s, x, h)),
    "in float32": lambda s, x, h: s.cast(h, "float32") + _like(s, x, h),
}
RESIDUALS = ABSORBED_RESIDUALS | {
    "itself": lambda s, x, h: h + h,
    "subtracted": lambda s, x, h: _like(s, x, h) - h,
    "broadcast": lambda s, x, h: h + _like(s, x, h).mean(0),
    "from its statistics": _from_statistics,
    "drop path": lambda s, x, h: h * (x.mean(range(1, x.ndim), keepdims=True) > 0) + _like(s, x, h),
}


@jax.custom_vjp
def clipped_gradient(z):
    return jnp.tanh(z)


clipped_gradient.defvjp(lambda z: (jnp.tanh(z), z), lambda z, g: (jnp.clip(g * z, -0.3, 0.3),))

_NAMED = "leaky_relu relu relu6 silu gelu elu mish hard_swish hard_tanh softplus sigmoid tanh"
_FUNCTIONS = {name: getattr(jax.nn, name) for name in _NAMED.split()} | {
    "maximum": lambda z: jnp.maximum(z, 0),
    "clip": lambda z: jnp.clip(z, -1, 1),
    "abs": jnp.abs,
    "falling": lambda z: -2 * z * jnp.exp(-z * z),
    "where": lambda z: jnp.where(z > 1, jnp.sqrt(abs(z) + 1), z * z),
    "straight through": lambda z: z + lax.stop_gradient(jnp.sign(z) - z),
    "checkpointed": jax.checkpoint(jnp.sin),
    "its own gradient": clipped_gradient,
    "filled": lambda z: jnp.maximum(z, jnp.full_like(z, 0.25)),
}
ABSORBED_ACTIVATIONS = {name: lambda s, z, f=f: f(z) for name, f in _FUNCTIONS.items()} | {
    "in float32": lambda s, z: jax.nn.elu(s.cast(z, "float32")).astype(z.dtype),
}


def _learned_slope(scope, z):
    slope = scope.weight("slope", z.shape[scope.axis], spread=0.3).astype(z.dtype)
    return jnp.where(z > 0, z, scope.along_channels(slope, z) * z)


ACTIVATIONS = ABSORBED_ACTIVATIONS | {
    "learned slope": _learned_slope,
    "softmax": lambda s, z: jax.nn.softmax(z, s.axis),
    "stopped": lambda s, z: lax.stop_gradient(z),
    "threshold": lambda s, z: (z > 0).astype(z.dtype),
}


def _pool(scope, x, size, stride, padding="SAME", start=-jnp.inf, reduce=lax.max, axes=None):
    axes = axes or scope.spatial_axes(x) or [scope.axis]
    sizes, strides = ([n if a in axes else 1 for a in range(x.ndim)] for n in (size, stride))
    if padding == "VALID":
        sizes = np.minimum(sizes, x.shape).tolist()
    return lax.reduce_window(x, start, reduce, sizes, strides, padding)


ABSORBED_POOLINGS = {
    "2x2": functools.partial(_pool, size=2, stride=2, padding="VALID"),
    "3x3": functools.partial(_pool, size=3, stride=2),
    "with gaps": functools.partial(_pool, size=2, stride=3),
    "over channels": lambda s, x: _pool(s, x, 2, 2, axes=[s.axis]),
}
POOLINGS = ABSORBED_POOLINGS | {
    "no stride": functools.partial(_pool, size=2, stride=1),
    "average": functools.partial(_pool, size=2, stride=2, start=0.0, reduce=lax.add),
    "minimum": functools.partial(_pool, size=2, stride=2, start=jnp.inf, reduce=lax.min),
    "global maximum": lambda s, x: x.max(s.spatial_axes(x), keepdims=True),
}


def _squeeze_excite(scope, x, h):
    pooled = h.mean(scope.spatial_axes(h), keepdims=True)
    return h * jax.nn.sigmoid(_dense(scope, pooled, h.shape[scope.axis], name="excite"))


def _dropout(scope, x, h):
    keep = scope.generator("dropout").random((1, *h.shape[1:])) < 0.75
    return jnp.where(keep, h / 0.75, 0)


def _through_a_ref(scope, x, h):
    ref = jax.new_ref(h - _like(scope, x, h))
    before = ref[...]
    ref[...] = h + _like(scope, x, h)
    return before + jnp.tanh(ref[...])


def _layer_scale(scope, x, h):
    gain = scope.weight("layer scale", h.shape[scope.axis]).astype(h.dtype)
    return h * scope.along_channels(gain, h)


ENDINGS = {
    "concatenation": lambda s, x, h: jnp.concatenate([h, _like(s, x, h)], s.axis),
    "squeeze-excite": _squeeze_excite,
    "gate": lambda s, x, h: h * jax.nn.sigmoid(_like(s, x, h)),
    "dropout": _dropout,
    "layer scale": _layer_scale,
    "cast": lambda s, x, h: s.cast(h, "bfloat16").astype(h.dtype),
    "maximum": lambda s, x, h: jnp.maximum(h, _like(s, x, h)),
    "flip": lambda s, x, h: jnp.flip(h, s.axis),
    "ref": _through_a_ref,
}
