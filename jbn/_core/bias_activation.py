"""What is left of a norm once it is folded into a kernel: a bias, a residual and an activation."""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jbn._compat import patches
from jbn._core import checks, meshes
from jbn._core.activation import ActivationLike, split_activation
from jbn._core.devices import check_together
from jbn._core.recompute import worth_keeping
from jbn._core.rules import fenced, gated, varying_alike
from jbn._core.tangents import with_rule
from jbn._kernels import table
from jbn._kernels.activations import RELU, Activation
from jbn._kernels.kernel import Kernel
from jbn._kernels.layout import Layout


class Ending(NamedTuple):
    """The static settings of `finish`.

    Attributes:
        dtype: Of the output.
        in_product: The convolution or matrix product in front may be able to do these steps.
    """

    kernel: Kernel
    layout: Layout
    activation: Activation | None
    dtype: DTypeLike
    in_product: bool


def bias_activation(
    x: ArrayLike,
    bias: ArrayLike | None,
    *,
    axis: checks.Axes = -1,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
) -> Array:
    """Computes `activation(x + bias + residual)`, in the dtype of `x`.

    Use it after a layer whose kernel comes from `fold`. On a GPU, a convolution and this step with
    relu become one cuDNN call. For a piecewise-linear activation, the backward pass keeps a bit or
    two for each value, and neither the input nor the output.

    Args:
        x: The output of a convolution or matrix product.
        bias: One addend per channel, or None.
        axis: The feature axis, or a tuple of them.
        residual: An array with the shape of `x`.
        activation: None, the name of an elementwise function in `jax.nn`, or an elementwise
            callable.

    Examples:
        >>> import jax.numpy as jnp, jbn
        >>> jbn.bias_activation(jnp.array([[1.0], [-3.0]]), jnp.ones(1), activation="relu").tolist()
        [[2.0], [0.0]]
    """
    check_together(x=x, bias=bias, residual=residual)
    x = checks.tensor("x", x)
    features = checks.feature_axes(axis, x.shape)
    bias = checks.vector("bias", bias, x.shape, features)
    residual = checks.residual(residual, x.shape)
    dtype = checks.arithmetic_dtype(x, bias, residual)
    out_dtype = dtype if dtype.kind == "c" else x.dtype
    inside, first_dtype, afterwards = split_activation(activation, x.shape, dtype, out_dtype)
    layout = meshes.layout_of(x, tuple(a for a in range(x.ndim) if a not in features))
    if bias is None:
        bias = jax.numpy.zeros([x.shape[a] for a in features], dtype)
    ending = Ending(table.select(None, dtype), layout, inside, first_dtype, in_product=True)
    return afterwards(finish(ending, x, bias.astype(dtype), residual))


@patches.jit(0)
def finish(ending: Ending, x: Array, shift: Array, residual: Array | None) -> Array:
    """`bias_activation` for checked arguments. `shift` has the dtype of the arithmetic."""
    dtypes = {ending.dtype, x.dtype, x.dtype if residual is None else residual.dtype}
    fits = ending.activation in (None, RELU) and len(dtypes) == 1 and ending.kernel.custom_vjp
    ending = ending._replace(in_product=ending.in_product and fits)

    def call(x: Array, shift: Array, residual: Array | None) -> Array:
        shift = fenced(ending.kernel, True, shift.reshape(ending.layout.vector_shape(x.shape)))
        rule = _finish_with_rule if ending.kernel.custom_vjp else _finish
        return rule(ending, *varying_alike(x, shift, residual))

    if (placed := meshes.explicit_among(x, shift, residual)) is None:
        return call(x, shift, residual)
    return meshes.with_auto_axes(call, placed, meshes.spread_as_it_is(x, placed))(
        x, shift, residual
    )


def _sum(x: Array, shift: Array, residual: Array | None) -> Array:
    z = x.astype(shift.dtype) + shift
    return z if residual is None else z + residual.astype(shift.dtype)


def _finish(ending: Ending, x: Array, shift: Array, residual: Array | None) -> Array:
    if ending.in_product:
        relu = ending.activation is not None
        return worth_keeping(ending.kernel.finish_product(x, shift, residual, relu))
    z = _sum(worth_keeping(x), shift, residual)
    return (ending.activation.apply(z) if ending.activation else z).astype(ending.dtype)


def _forward(ending: Ending, x: Array, shift: Array, residual: Array | None) -> tuple[Array, Any]:
    x = x if ending.in_product else worth_keeping(x)
    y, gates = _finish(ending, x, shift, residual), None
    if ending.in_product:
        # The product writes no `z`, but relu's output has the same sign.
        z = (y := ending.kernel.store(y)).astype(shift.dtype)
    else:
        z = _sum(x, shift, residual)
    if cut := gated(ending.activation, z):
        y, gates = ending.kernel.save_gates(y, cut.gates(z), ending.layout)
    return y, (x, shift, residual, gates)


def _backward(ending: Ending, saved: Any, dy: Array) -> tuple[Array, Array, Array | None]:
    kernel, activation = ending.kernel, ending.activation
    x, shift, residual, gates = saved
    dz, own = dy.astype(shift.dtype), kernel.fence(shift)
    if gates is not None and (cut := gated(activation, dz)):
        dz = cut.through(kernel.load_gates(gates, cut.gate_count, dz.shape, ending.layout, own), dz)
    elif activation:
        dz = activation.pull(_sum(x, own, residual), dz)
    d_residual = None if residual is None else dz.astype(residual.dtype)
    (d_shift,) = kernel.totals([dz], ending.layout)
    return dz.astype(x.dtype), d_shift, d_residual


_finish_with_rule = with_rule(_finish, _forward, _backward)
