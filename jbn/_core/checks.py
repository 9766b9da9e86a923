"""Checks of single arguments. Each error names the argument, what it was, and the fix."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import DTypeLike

Axes = int | Sequence[int]
Scalar = float | Array | np.ndarray | np.number


def describe(value: Any) -> str:
    """A short account of a wrong argument."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of {value.dtype} with shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def array(name: str, value: Any) -> Array:
    """`value` as a JAX array of numbers."""
    is_array = hasattr(value, "__array__") or hasattr(value, "__jax_array__")
    if is_array or isinstance(value, jax.Array | numbers.Number):
        try:
            converted = jnp.asarray(value)
        except (TypeError, ValueError):
            pass
        else:
            if jnp.issubdtype(converted.dtype, jnp.number) or converted.dtype == bool:
                return converted
    raise TypeError(
        f"`{name}` is {describe(value)}: expected an array of numbers. "
        "Convert a list with `jnp.asarray`."
    )


def inexact(name: str, value: object) -> Array:
    """`value` as an array of floats or complex numbers. Integers become float32."""
    value = array(name, value)
    return value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(jnp.float32)


def tensor(name: str, value: object) -> Array:
    """An inexact array with at least one axis."""
    value = inexact(name, value)
    if value.ndim == 0:
        raise ValueError(f"`{name}` is a scalar: expected an array with a feature axis.")
    return value


def arithmetic_dtype(*values: Array | DTypeLike | None) -> np.dtype:
    """The widest dtype among arrays and dtypes, and at least float32. None is passed over."""
    dtypes = [np.dtype(getattr(v, "dtype", v)) for v in values if v is not None]
    return np.result_type(np.float32, *(d for d in dtypes if d.kind == "c" or d == np.float64))


def flag(name: str, value: object) -> bool:
    """A static boolean."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise TypeError(
        f"`{name}` is {describe(value)}: expected a Python bool. "
        f"Under jit, make it static, as with `static_argnames='{name}'`."
    )


def integer(value: object) -> int | None:
    """`value` if it is a static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        return None
    return operator.index(value)


def feature_axes(axis: Axes, shape: tuple[Any, ...], of: str = "x") -> tuple[int, ...]:
    """The feature axes as non-negative numbers in rising order."""
    rank = len(shape)
    given = [integer(a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    axes = [a for a in given if a is not None]
    if len(axes) < len(given):
        raise TypeError(f"`axis` is {describe(axis)}: expected a static int or a tuple of them.")
    if not all(-rank <= a < rank for a in axes):
        raise ValueError(
            f"`axis` is {axis!r} but `{of}` has shape {shape}: "
            f"expected an axis from {-rank} to {rank - 1}."
        )
    if len({a % rank for a in axes}) < len(axes):
        raise ValueError(f"`axis` is {axis!r}, which names an axis twice: list each one once.")
    return tuple(sorted(a % rank for a in axes))


def per_channel(
    name: str, value: Array, shape: tuple[Any, ...], axes: tuple[int, ...], of: str = "x"
) -> None:
    """Checks that `value` has one entry for each channel of a tensor with this shape."""
    expected = tuple(shape[a] for a in axes)
    if value.shape == expected:
        return
    matches = [a for a, size in enumerate(shape) if value.shape == (size,) and (a,) != axes]
    if value.size == math.prod(expected):
        fix = f"Reshape it to {expected}."
    elif matches and value.size > 1:
        match = next((a for a in matches if a > 0), 0)
        fix = f"`{of}` has {value.size} channels on axis {match}: pass `axis={match}`."
    elif name.startswith("state"):
        fix = f"Make it with `jbn.init_state({expected[0] if len(axes) == 1 else expected})`."
    else:
        fix = "Pass one value per channel, or None."
    raise ValueError(
        f"`{name}` has shape {value.shape}, but `{of}` has shape {shape} with features on axis "
        f"{axes[0] if len(axes) == 1 else axes}: expected shape {expected}. {fix}"
    )


def vector(
    name: str, value: object, shape: tuple[Any, ...], axes: tuple[int, ...], of: str = "x"
) -> Array | None:
    """An optional array with one entry per channel."""
    if value is None:
        return None
    value = inexact(name, value)
    per_channel(name, value, shape, axes, of)
    return value


def mask(value: object, shape: tuple[Any, ...]) -> Array | None:
    """A boolean mask with the rank of `x`."""
    if value is None:
        return None
    value = array("mask", value)
    if jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(
            f"`mask` has dtype {value.dtype}: expected booleans, True where a value counts. "
            "Weights are not supported: pass `mask != 0`."
        )
    padded = (1,) * (len(shape) - value.ndim) + value.shape
    if len(padded) > len(shape) or any(m not in (1, n) for m, n in zip(padded, shape, strict=True)):
        leading = value.shape == shape[: value.ndim]
        fix = f" Pass `mask[...{', None' * (len(shape) - value.ndim)}]`." if leading else ""
        raise ValueError(
            f"`mask` has shape {value.shape}: expected one that broadcasts to the shape of `x`, "
            f"{shape}.{fix}"
        )
    return value.astype(bool).reshape(padded)


def residual(value: object, shape: tuple[Any, ...]) -> Array | None:
    """An optional array with the shape of `x`."""
    if value is None:
        return None
    value = inexact("residual", value)
    if value.shape != shape:
        raise ValueError(
            f"`residual` has shape {value.shape}: expected the shape of `x`, {shape}. "
            "If broadcasting is meant, use `jnp.broadcast_to`."
        )
    return value


def scalar(name: str, value: Any, low: float, high: float, expected: str) -> Any:
    """A real number from `low` to `high`. A traced one is checked for its type alone."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array:
        kinds = (jnp.floating, jnp.integer)
        valid = value.shape == () and any(jnp.issubdtype(value.dtype, k) for k in kinds)
    else:
        valid = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not valid:
        raise TypeError(f"`{name}` is {describe(value)}: expected {expected}.")
    if isinstance(value, Tracer):
        return value
    if not low <= float(value) <= high:
        raise ValueError(f"`{name}` is {float(value)}: expected {expected}.")
    return float(value)


def epsilon(value: object) -> Any:
    """The number added to the variance."""
    return scalar("epsilon", value, 0, 3e38, "a finite number from 0 up, such as 1e-5")


def renorm(value: Any) -> tuple[Any, Any] | None:
    """The limits of batch renormalization."""
    if value is None:
        return None
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not is_pair and getattr(value, "shape", None) != (2,):
        raise TypeError(
            f"`renorm` is {describe(value)}: expected `(r_max, d_max)`, such as (3, 5), or None."
        )
    return (
        scalar("renorm[0]", value[0], 1, math.inf, "r_max, a number from 1 up"),
        scalar("renorm[1]", value[1], 0, math.inf, "d_max, a number from 0 up"),
    )


def inexact_dtype(value: DTypeLike) -> np.dtype:
    """A floating or complex dtype that JAX can hold."""
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"`dtype` is {describe(value)}: expected a floating dtype, such as `jnp.float32`."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def ghost_size(value: object) -> int | None:
    """A positive static integer."""
    if value is None:
        return None
    size = integer(value)
    if size is None or size < 1:
        raise (TypeError if size is None else ValueError)(
            f"`ghost_size` is {describe(value)}: expected a static int from 1 up, or None."
        )
    return size
