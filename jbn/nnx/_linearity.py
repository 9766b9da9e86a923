"""A proof, read from a jaxpr, that a norm can be folded through a custom convolution."""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jbn._compat.jax_versions import inner_jaxprs

_UNCHANGED = {"copy", "name", "neg", "pvary", "reshard", "sharding_constraint"}


def scales_by_channel(function: Callable[[Array], Array], kernel: Array) -> bool:
    """Whether `function(kernel * s) == function(kernel) * s` for any `s` along the last axis.

    It follows the values that depend on the kernel, and accepts only operations known to keep
    that property. So `False` may also mean "not known".
    """
    return _follow(jax.make_jaxpr(function)(kernel).jaxpr, [True]) == [True]


def _follow(jaxpr: Jaxpr, scaled_inputs: Sequence[bool]) -> list[bool] | None:
    """Returns which outputs carry the scale, or `None` if an operation may distort it."""
    scaled = {id(var) for var, flag in zip(jaxpr.invars, scaled_inputs, strict=True) if flag}
    for eqn in jaxpr.eqns:
        flags = [id(var) in scaled for var in eqn.invars]
        if not any(flags):
            continue
        if eqn.primitive.name == "jit":
            outputs = _follow(inner_jaxprs(eqn)[0], flags)
        else:
            outputs = [True] if _keeps_scale(eqn, flags) else None
        if outputs is None:
            return None
        scaled.update(id(var) for var, flag in zip(eqn.outvars, outputs, strict=True) if flag)
    return [id(var) in scaled for var in jaxpr.outvars]


def _keeps_scale(eqn: JaxprEqn, flags: list[bool]) -> bool:
    if len(eqn.outvars) != 1:
        return False
    name, params = eqn.primitive.name, eqn.params
    before, after = (
        cast(ShapedArray, v.aval) for v in (eqn.invars[flags.index(True)], *eqn.outvars)
    )
    if after.shape[-1:] != before.shape[-1:] or not jnp.issubdtype(after.dtype, jnp.floating):
        return False
    last = before.ndim - 1
    match name:
        case "convert_element_type":
            return after.dtype.itemsize >= 2  # Narrower is quantization.
        case "slice":
            return True
        case "reshape":
            return params["dimensions"] is None
        case "squeeze" | "rev":
            return last not in params["dimensions"]
        case "reduce_sum":
            return last not in params["axes"]
        case "transpose":
            return params["permutation"][-1] == last
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][-1] == after.ndim - 1
        case "gather":
            numbers = params["dimension_numbers"]
            whole = params["slice_sizes"][-1] == before.shape[-1] and last not in (
                *numbers.start_index_map,
                *numbers.collapsed_slice_dims,
            )
            return flags == [True, False] and whole and after.ndim - 1 in numbers.offset_dims
        case "add" | "sub" | "concatenate":
            return all(flag or _is_zero(var) for var, flag in zip(eqn.invars, flags, strict=True))
        case "stack":
            return all(flags) and params["axis"] != after.ndim - 1
        case "mul":
            return sum(flags) == 1
        case "div":
            return flags == [True, False]
        case "dot_general":
            (_, contracted), (_, batched) = params["dimension_numbers"]
            return flags == [False, True] and last not in (*contracted, *batched)
        case "conv_general_dilated":
            numbers = params["dimension_numbers"]
            channels_last = numbers.rhs_spec[0] == last and numbers.out_spec[1] == after.ndim - 1
            return flags == [False, True] and channels_last
        case _:
            return name in _UNCHANGED


def _is_zero(var: object) -> bool:
    return isinstance(var, Literal) and not np.any(var.val)
