"""The two operations that touch the tensor, and their gradient rules.

Both are local to a device, and all that lies between them is arithmetic on per-channel vectors,
which JAX differentiates. Collectives therefore stay outside `custom_vjp`, where their transposes
are right under every transform. Each rule returns all of its gradients and leaves the unused ones
to dead-code elimination: a rule that asked which inputs are perturbed would be cached by `jit` and
reused for another subset.

Each takes the input twice. `x` is read and saved in its own dtype. `wide` is `x` in the
arithmetic's dtype and only receives the gradient, so that the two rules' shares, which nearly
cancel, are added before they are rounded to half precision.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jbn._compat.jax_versions import make_varying, varying_axes
from jbn._core.tangents import with_rule
from jbn._jaxpr.elementwise import Pullback
from jbn._kernels.activations import Activation
from jbn._kernels.kernel import Kernel
from jbn._kernels.layout import Layout


def squared(value: Array) -> Array:
    """`|value|**2`."""
    if jnp.iscomplexobj(value):
        return jnp.square(value.real) + jnp.square(value.imag)
    return jnp.square(value)


def varying_alike(*values: Array | None) -> tuple[Any, ...]:
    """Under `shard_map`, a rule's gradients must vary over the same axes as its inputs."""
    axes = frozenset().union(*(varying_axes(v) for v in values if v is not None))
    return tuple(None if v is None else make_varying(v, axes) for v in values)


def varying_together(gain: Array, shift: Array, like: Array) -> tuple[Array, Array]:
    """Makes both vary as `like` does. Stacked, their gradients cross devices in one collective."""
    if varying_axes(like) - (varying_axes(gain) | varying_axes(shift)):
        gain, shift = make_varying(jnp.stack([gain, shift]), varying_axes(like))
    return gain, shift


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def fenced(kernel: Kernel, fixed: bool, vector: Array) -> Array:
    """`kernel.fence`, which is the identity, with no trace of it in the derivative.

    Inference with `fixed` statistics gets a bare barrier from every kernel, so that an exported
    program holds no operation of the fence's.
    """
    return lax.optimization_barrier(vector) if fixed and kernel.custom_vjp else kernel.fence(vector)


fenced.defjvp(lambda kernel, _, primals, tangents: (fenced(kernel, False, *primals), tangents[0]))


def deviation_sums(
    kernel: Kernel, layout: Layout, x: Array, wide: Array, anchor: Array, mask: Array | None
) -> tuple[Array, Array]:
    """The sums of `x - anchor` and of its square over the counted values."""
    rule, x = (_sums_with_rule, x) if kernel.custom_vjp else (_sums, wide)
    return rule((kernel, layout), *varying_alike(x, anchor, mask, wide))


def _counted(value: Array, mask: Array | None) -> Array:
    return value if mask is None else jnp.where(mask, value, 0)


def _sums(
    form: tuple[Kernel, Layout], x: Array, anchor: Array, mask: Array | None, wide: Array
) -> tuple[Array, Array]:
    (kernel, layout), x = form, x.astype(wide.dtype)
    # XLA:CPU fuses a term into its sum only if no other shares it, down to the anchor's broadcast.
    first, second = (_counted(x - own, mask) for own in kernel.fence((anchor, anchor)))
    return kernel.total(first, layout), kernel.total(squared(second), layout)


def _sums_forward(
    form: tuple[Kernel, Layout], x: Array, anchor: Array, mask: Array | None, wide: Array
) -> tuple[tuple[Array, Array], Any]:
    return _sums(form, x, anchor, mask, wide), (x, anchor, mask)


def _sums_backward(
    form: tuple[Kernel, Layout],
    saved: tuple[Array, Array, Array | None],
    cotangents: tuple[Array, Array],
) -> tuple[Any, ...]:
    kernel, (x, anchor, mask) = form[0], saved
    # The fence keeps XLA from storing the forward pass's float32 deviations for reuse here.
    anchor, d_sum, slope = kernel.fence((anchor, cotangents[0], 2 * cotangents[1]))
    deviation = _counted(x.astype(anchor.dtype) - anchor, mask)
    return None, None, None, _counted(d_sum + slope * deviation, mask)


_sums_with_rule = with_rule(_sums, _sums_forward, _sums_backward, has_wide=True)


class Affine(NamedTuple):
    """The static settings of `affine`.

    Attributes:
        dtype: Of the output.
        fixed: The statistics are not the batch's, so the input's gradient does not need `x`.
    """

    kernel: Kernel
    layout: Layout
    activation: Activation | None
    dtype: DTypeLike
    fixed: bool


class _Operands(NamedTuple):
    x: Array
    anchor: Array
    gain: Array
    shift: Array
    residual: Array | None
    mask: Array | None

    def where_read(self, value: Array, result: Array) -> Array:
        """`result`, and 0 where `value` is masked and not finite."""
        if self.mask is None:
            return result
        return jnp.where(jnp.isfinite(value) | self.mask, result, 0)

    def read(self, value: Array) -> Array:
        value = value.astype(self.gain.dtype)
        return self.where_read(value, value)

    def deviation(self) -> Array:
        return self.read(self.x) - self.anchor

    def before_activation(self) -> Array:
        z = self.deviation() * self.gain + self.shift
        return z if self.residual is None else z + self.read(self.residual)


def affine(
    settings: Affine,
    x: Array,
    wide: Array,
    anchor: Array,
    gain: Array,
    shift: Array,
    residual: Array | None,
    mask: Array | None,
) -> Array:
    """`activation((x - anchor) * gain + shift + residual)`. The anchor gets no gradient."""
    anchor, gain, shift = (
        fenced(settings.kernel, settings.fixed, v) for v in (anchor, gain, shift)
    )
    gain, shift = varying_together(gain, shift, x)
    *arrays, wide = varying_alike(x, anchor, gain, shift, residual, mask, wide)
    operands = _Operands(*arrays)
    if settings.kernel.custom_vjp:
        return _affine_with_rule(settings, operands, wide)
    return _affine(settings, operands._replace(x=wide), wide)


def gated(activation: Activation | None, like: Array) -> Pullback | None:
    """The activation's gradient, if that needs only a few booleans for each value."""
    if activation is None or not activation.has_gates:
        return None
    pullback = Pullback(activation.apply, like)
    return pullback if pullback.is_gated else None


def _finish(settings: Affine, z: Array) -> Array:
    return (settings.activation.apply(z) if settings.activation else z).astype(settings.dtype)


def _affine(settings: Affine, operands: _Operands, _: Array) -> Array:
    y = _finish(settings, operands.before_activation())
    # Or XLA:GPU, in half precision, computes a whole chain of residual blocks again for each one.
    is_chained = settings.fixed and operands.residual is not None and y.dtype.itemsize < 4
    return settings.kernel.store(y) if is_chained else y


def _affine_forward(settings: Affine, operands: _Operands, _: Array) -> tuple[Array, Any]:
    z = operands.before_activation()
    y, gates = _finish(settings, z), None
    # Recomputing the gates is free only where the backward pass reads all of z's inputs anyway.
    if (settings.fixed or operands.residual is not None) and (cut := gated(settings.activation, z)):
        y, gates = settings.kernel.save_gates(y, cut.gates(z), settings.layout)
    return y, (operands, gates)


def _affine_backward(
    settings: Affine, saved: tuple[_Operands, Any], dy: Array
) -> tuple[_Operands, Array]:
    kernel, layout, activation = settings.kernel, settings.layout, settings.activation

    operands, gates = saved
    dy = dy.astype(operands.gain.dtype)
    cut = None if gates is None else gated(activation, dy)
    # Each pass below gets its own copy of the vectors. XLA would otherwise store what the passes
    # have in common, with each other or with the forward pass: up to 3 more passes in bfloat16.
    vectors = operands.anchor, operands.gain, operands.shift
    for_sums, for_dx, anchor = kernel.fence((vectors, vectors, operands.anchor))

    def before_activation(vectors: tuple[Array, Array, Array]) -> tuple[_Operands, Array]:
        own = _Operands(operands.x, *vectors, operands.residual, operands.mask)
        if cut is not None:
            loaded = kernel.load_gates(gates, cut.gate_count, dy.shape, layout, own.gain)
            return own, cut.through(loaded, dy)
        return own, activation.pull(own.before_activation(), dy) if activation else dy

    own, dz = before_activation(for_sums)
    d_gain = kernel.total(dz * own._replace(anchor=anchor).deviation(), layout)
    if activation and gates is None:
        # XLA:GPU may store a slope that the two sums share. Given one each, it puts the sums
        # in one kernel, where the two become one again.
        dz = kernel.reuse(dz, before_activation(kernel.fence(vectors))[1])
    d_shift = kernel.total(dz, layout)

    own, recomputed = before_activation(for_dx)
    dz = kernel.reuse(dz, recomputed)
    dx = own.where_read(own.x, dz * own.gain)
    residual = operands.residual
    d_residual = (
        None if residual is None else operands.where_read(residual, dz).astype(residual.dtype)
    )
    return _Operands._make([None, None, d_gain, d_shift, d_residual, None]), dx


_affine_with_rule = with_rule(_affine, _affine_forward, _affine_backward, has_wide=True)
