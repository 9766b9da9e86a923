"""Computes convolutions in the forms that a CPU is fast at.

XLA:CPU is slow at depthwise convolutions, at the gradients of 1x1 ones, and on small maps. One
primitive stands for such a convolution and for its two gradients. It is lowered to matrix products
or slices for a CPU, and to the convolution itself for any other device and for export.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import linear_call
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Form: TypeAlias = Callable[..., Array]
"""Computes a convolution with the channels last, from its two operands and its geometry."""

_INPUT, _KERNEL, _OUTPUT = range(3)


class _Convolution(NamedTuple):
    """Holds a convolution's settings, the types of its input, kernel and output, and its form."""

    settings: tuple[tuple[str, Any], ...]
    types: tuple[Any, ...]
    form: Form

    def plain(self, x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated_p.bind(x, kernel, **dict(self.settings))

    def for_cpu(self, x: Array, kernel: Array, *, wanted: int) -> Array:
        settings, result = dict(self.settings), self.types[_OUTPUT]
        lhs, rhs, out = settings["dimension_numbers"]
        is_gathered = self.form is as_matrix_product and any(kernel.shape[a] > 1 for a in rhs[2:])
        if is_gathered and wanted == _OUTPUT:  # Only the gradients gain.
            return self.plain(x, kernel)
        # Channels last, and sums in float32 or wider as in the convolution.
        dtype = jnp.promote_types(result.dtype, jnp.float32)
        x = x.transpose(lhs[0], *lhs[2:], lhs[1]).astype(dtype)
        kernel = kernel.transpose(*rhs[2:], rhs[1], rhs[0]).astype(dtype)
        edges = [
            (*p, d - 1) for p, d in zip(settings["padding"], settings["lhs_dilation"], strict=True)
        ]
        sizes = [result.shape[axis] for axis in out[2:]]
        form = self.form
        if form is as_slices and wanted == _KERNEL:
            form = functools.partial(form, weigh=_weighted_with_tap_sums)
        y = form(x, kernel, edges, sizes, settings["window_strides"], settings["rhs_dilation"])
        return y.astype(result.dtype).transpose(np.argsort([out[0], *out[2:], out[1]]).tolist())


def _windows(
    x: Array, taps: tuple[int, ...], edges: Any, sizes: Any, strides: Any, dilation: Any
) -> list[Array]:
    """Returns for each tap of the kernel the values that it meets."""
    if any(edge != (0, 0, 0) for edge in edges):
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
    found = []
    for tap in np.ndindex(taps):
        start = [t * d for t, d in zip(tap, dilation, strict=True)]
        stop = [a + (n - 1) * s + 1 for a, n, s in zip(start, sizes, strides, strict=True)]
        limits = (0, *start, 0), (x.shape[0], *stop, x.shape[-1])
        found.append(lax.slice(x, *limits, (1, *strides, 1) if max(strides) > 1 else None))
    return found


def as_matrix_product(x: Array, kernel: Array, *geometry: Any) -> Array:
    """Gathers each window into a row, and multiplies the rows by the kernel."""
    rows = jnp.concatenate(_windows(x, kernel.shape[:-2], *geometry), -1)
    matrix = rows.reshape(-1, rows.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return matrix.reshape(*rows.shape[:-1], kernel.shape[-1])


def _weighted(windows: list[Array], taps: Array) -> Array:
    shape = (1,) * (windows[0].ndim - 1) + taps.shape[-1:]
    terms = (window * taps[i].reshape(shape) for i, window in enumerate(windows))
    return functools.reduce(operator.add, terms)


def _tap_sums(windows: list[Array], dy: Array) -> Array:
    """Sums all taps in one pass, which runs and compiles twice as fast as a sum for each."""
    zeros = [dy.dtype.type(0)] * len(windows)
    add = functools.partial(jax.tree.map, operator.add)
    rows = lax.reduce([window * dy for window in windows], zeros, add, [dy.ndim - 2])
    return jnp.stack(rows).sum(range(1, dy.ndim - 1))


_weighted_with_tap_sums = functools.partial(linear_call, _weighted, _tap_sums)


def as_slices(x: Array, kernel: Array, *geometry: Any, weigh: Callable = _weighted) -> Array:
    """Computes a depthwise convolution as a weighted sum of shifted slices."""
    if (copies := kernel.shape[-1] // x.shape[-1]) > 1:
        x = jnp.repeat(x, copies, -1)
    return weigh(_windows(x, kernel.shape[:-2], *geometry), kernel.reshape(-1, kernel.shape[-1]))


def by_pixel(x: Array, kernel: Array, edges: Any, sizes: Any, strides: Any, _: Any) -> Array:
    """Takes one matrix product for each output pixel, over just the taps that meet the map."""

    def overlaps(size: int, taps: int, edge: Any, outputs: int, stride: int) -> list[Any]:
        starts = (i * stride - edge[0] for i in range(outputs))
        ends = [(a, first := max(a, 0), max(first, min(a + taps, size))) for a in starts]
        return [(slice(first, stop), slice(first - a, stop - a)) for a, first, stop in ends]

    pixels = []
    for pairs in itertools.product(
        *map(overlaps, x.shape[1:], kernel.shape, edges, sizes, strides)
    ):
        region, taps = zip(*pairs, strict=True)
        weights = kernel[taps].reshape(-1, kernel.shape[-1])
        pixels.append(x[:, *region].reshape(x.shape[0], weights.shape[0]) @ weights)
    return jnp.stack(pixels, 1).reshape(x.shape[0], *sizes, kernel.shape[-1])


def convolve(form: Form, x: Array, kernel: Array, **settings: Any) -> Array:
    """Computes `conv_general_dilated` with these settings, in this form if lowered for a CPU."""
    operands = jax.typeof(x), jax.typeof(kernel)
    result, _ = lax.conv_general_dilated_p.abstract_eval(*operands, **settings)
    of = _Convolution(tuple(settings.items()), (*operands, result), form)
    return _CONVOLUTION.bind(x, kernel, of=of, wanted=_OUTPUT)


def _compute(first: Array, second: Array, *, of: _Convolution, wanted: int, cpu: bool) -> Array:
    """Computes the output, or the gradient of the input or the kernel, from the other two."""
    function = functools.partial(of.for_cpu, wanted=wanted) if cpu else of.plain
    if wanted == _OUTPUT:
        return function(first, second)
    linear = (lambda x: function(x, first)) if wanted == _INPUT else lambda k: function(first, k)
    return jax.linear_transpose(linear, of.types[wanted])(second)[0]


def _transpose(cotangent: Any, *operands: Any, of: _Convolution, wanted: int) -> list[Any]:
    roles = [role for role in range(3) if role != wanted]
    unknown = roles[ad.is_undefined_primal(operands[1])]
    known = {**dict(zip(roles, operands, strict=True)), wanted: ad.instantiate_zeros(cotangent)}
    others = (known[role] for role in range(3) if role != unknown)
    result = _CONVOLUTION.bind(*others, of=of, wanted=unknown)
    return [result if role == unknown else None for role in roles]


def _lower(is_for_cpu: bool, ctx: Any, *operands: Any, **params: Any) -> Any:
    cpu = is_for_cpu and not ctx.module_context.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(_compute, **params, cpu=cpu), False)(ctx, *operands)


_plain = functools.partial(_compute, cpu=False)
_CONVOLUTION = Primitive("jbn_convolution")
_CONVOLUTION.def_impl(_plain)
_CONVOLUTION.def_abstract_eval(lambda *_, of, wanted: of.types[wanted])
mlir.register_lowering(_CONVOLUTION, functools.partial(_lower, False))
mlir.register_lowering(_CONVOLUTION, functools.partial(_lower, True), platform="cpu")
ad.defjvp(
    _CONVOLUTION,
    lambda tangent, _, second, **params: _CONVOLUTION.bind(tangent, second, **params),
    lambda tangent, first, _, **params: _CONVOLUTION.bind(first, tangent, **params),
)
ad.primitive_transposes[_CONVOLUTION] = _transpose
batching.primitive_batchers[_CONVOLUTION] = lambda operands, dims, **params: (
    jax.vmap(functools.partial(_plain, **params), tuple(dims))(*operands),
    0,
)
