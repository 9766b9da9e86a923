"""A convolution and its norm as one step."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from jbn._compat.nnx_versions import has_custom_promotion, read
from jbn._core.batch_norm import batch_norm
from jbn._core.fold import fold
from jbn._core.state import State
from jbn.nnx._layer import (
    BatchNorm,
    output_dtype,
    state_of,
    uses_running_statistics,
    variable_dtypes,
)
from jbn.nnx._linearity import scales_by_channel

Producer = nnx.Conv | nnx.Linear


def conv_norm(conv: Any, norm: Any, x: Array, *, residual: Array | None = None) -> Array:
    """Returns `norm(conv(x), residual=residual)`, by the cheapest route that is right.

    When `norm` uses its running statistics (it is frozen, or in eval mode), it is folded into the
    kernel at each call, so the convolution's output need not be kept for the backward pass. Kernel,
    scale and bias remain separate variables, and each gets its gradient.

    The layers are called one after the other when `norm` uses batch statistics, or when folding
    could change the result: for a masked kernel, complex or float16 values, a feature axis other
    than the last, a class with its own `__call__`, or a custom convolution function that is not
    seen to be linear in each output channel's kernel.

    Args:
        conv: An `nnx.Conv` or `nnx.Linear`; any other layer is called as it is.
        norm: A `jbn.nnx.BatchNorm` or `nnx.BatchNorm`.
        x: The input of `conv`.
        residual: Added before the norm's activation.
    """
    if not _can_fold(conv, norm, x):
        y = conv(x)
        if residual is None:
            return norm(y)
        if isinstance(norm, nnx.BatchNorm) and not isinstance(norm, BatchNorm):
            return norm(y) + residual
        return norm(y, residual=residual)

    kernel, bias = fold_layers(conv, norm)
    y = _with_kernel(conv, kernel.astype(_compute_dtype(conv, x)))(x)
    # An identity norm adds the bias and the residual, and has the activation's tuned gradient.
    identity = State(jnp.zeros_like(bias), jnp.ones_like(bias), jnp.zeros_like(bias, jnp.int32))
    return batch_norm(
        y,
        None,
        bias,
        identity,
        training=False,
        epsilon=0.0,
        residual=residual,
        activation=getattr(norm, "activation", None),
        dtype=output_dtype(norm.dtype, variable_dtypes(norm), y, residual),
        implementation=getattr(norm, "implementation", None),
    )[0]


def fold_layers(conv: Producer, norm: nnx.BatchNorm) -> tuple[Array, Array]:
    """Returns the folded kernel and bias, in at least float32. Layers may be stacked."""

    def fold_one(kernel: Array, *rest: Any) -> tuple[Array, Array]:
        wide = kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32))
        return fold(wide, *rest, epsilon=norm.epsilon)

    folder: Any = fold_one
    for _ in read(norm.mean).shape[:-1]:
        folder = jax.vmap(folder)
    arrays = map(read, (conv.kernel, conv.bias, norm.scale, norm.bias))
    return folder(*arrays, state_of(norm))


def is_plain_conv(cls: type) -> bool:
    """Whether the class computes what `nnx.Conv` or `nnx.Linear` does."""
    return any(issubclass(cls, c) and cls.__call__ is c.__call__ for c in (nnx.Conv, nnx.Linear))


def is_plain_norm(cls: type) -> bool:
    """Whether the class computes what Flax's or jbn's `BatchNorm` does."""
    return any(
        issubclass(cls, c) and cls.__call__ is c.__call__ for c in (BatchNorm, nnx.BatchNorm)
    )


def acts_on_last_axis(norm: nnx.BatchNorm, ndim: int) -> bool:
    axes = norm.axis if isinstance(norm.axis, tuple | list) else (norm.axis,)
    return len(axes) == 1 and axes[0] in (-1, ndim - 1)


def is_real(conv: Producer, norm: nnx.BatchNorm) -> bool:
    variables = (conv.kernel, conv.bias, norm.scale, norm.bias, norm.mean, norm.var)
    return all(jnp.issubdtype(read(v).dtype, jnp.floating) for v in variables if v is not None)


def kernel_can_take_scale(conv: Producer, x: Array, cls: type | None = None) -> bool:
    """Whether scaling a channel of the kernel scales that channel of the output, and no more.

    A custom convolution function may standardize or quantize the kernel, and then it does not.
    """
    if isinstance(conv, nnx.Conv):
        stock = conv.conv_general_dilated is jax.lax.conv_general_dilated
    else:
        stock = conv.dot_general is jax.lax.dot_general
    if stock and not has_custom_promotion(conv):
        return True
    call: Callable[..., Array] = (cls or type(conv)).__call__
    return scales_by_channel(lambda k: call(_with_kernel(conv, k), x), read(conv.kernel))


def _can_fold(conv: Producer, norm: nnx.BatchNorm, x: Array) -> bool:
    if not (is_plain_conv(type(conv)) and is_plain_norm(type(norm))):
        return False
    if not uses_running_statistics(norm) or has_custom_promotion(norm):
        return False
    dtype = _compute_dtype(conv, x)
    return (
        getattr(conv, "mask", None) is None
        and acts_on_last_axis(norm, jnp.ndim(x))
        and read(norm.mean).shape == read(conv.kernel).shape[-1:]
        and is_real(conv, norm)
        and jnp.issubdtype(dtype, jnp.floating)
        # A folded kernel can leave float16's range, and tracing cannot tell.
        and jnp.finfo(dtype).maxexp >= jnp.finfo(jnp.float32).maxexp
        and kernel_can_take_scale(conv, x)
    )


def _compute_dtype(conv: Producer, x: Array) -> Any:
    return dtypes.canonicalize_dtype(x, read(conv.kernel), read(conv.bias), dtype=conv.dtype)


def _with_kernel(conv: Producer, kernel: Array) -> Producer:
    """Returns a throwaway twin of the layer that has this kernel and no bias."""
    twin = copy.copy(conv)
    vars(twin).update(kernel=nnx.Variable(kernel), bias=None, use_bias=False)
    return twin
