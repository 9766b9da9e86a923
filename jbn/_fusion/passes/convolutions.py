"""Gives a CPU its own form of each convolution at which XLA is slow there.

    Before:  y = conv(x, kernel)        # 1x1
    After:   y = x @ kernel[0, 0]       # if the program is lowered for a CPU

`jbn._kernels.convolutions` has the forms. A program for an accelerator keeps its convolutions,
which remat policies and the like know.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.extend.core import JaxprEqn

from jbn._core import meshes
from jbn._fusion.graph import Graph, calling, is_float
from jbn._jaxpr import equations
from jbn._jaxpr.equations import Rule, type_of
from jbn._kernels import convolutions, machines
from jbn._kernels.convolutions import Form

_MOST_TAPS = 49  # Each is a slice of its own, so more would take long to compile.
_MOST_PIXELS = 4  # An output with no more pixels than this counts as tiny.


def choose_cpu_convolutions(graph: Graph) -> Graph:
    """Rewrites each convolution that has a faster form, if the trace is for a CPU."""
    if machines.current() != machines.CPU:
        return graph
    for eqn in graph.eqns:
        form = _form_for(eqn)
        if form:
            convolve = functools.partial(_convolve, form, eqn)
            graph.replace(eqn, calling(convolve, tuple(eqn.invars), eqn.outvars, like=eqn))
    return graph


def present_rule() -> Rule:
    """Returns a `bind` that makes the same choice, for equations that a norm has taken in."""
    return _bind_for_cpu if machines.current() == machines.CPU else equations.bind


def _bind_for_cpu(eqn: JaxprEqn, *operands: Any) -> Sequence[Any]:
    form = _form_for(eqn)
    if form is None:
        return equations.bind(eqn, *operands)
    with equations.named_as(eqn), eqn.ctx.manager:
        return [_convolve(form, eqn, *operands)]


def _convolve(form: Form, eqn: JaxprEqn, x: Array, kernel: Array) -> Array:
    convolve = functools.partial(convolutions.convolve, form, **eqn.params | {"out_sharding": None})
    sharding = functools.partial(meshes.spread_as_it_is, type_of(eqn.outvars[0]))
    return meshes.compiler_sharded(convolve, sharding, x, kernel)


def _form_for(eqn: JaxprEqn) -> Form | None:
    """Returns the form that is faster than XLA's, if the equation is a convolution that has one."""
    if eqn.primitive is not lax.conv_general_dilated_p:
        return None
    params: Any = eqn.params
    x, kernel, y = (type_of(atom) for atom in (*eqn.invars, *eqn.outvars))
    lhs, rhs, out = params["dimension_numbers"]
    if not all(map(is_float, eqn.invars)) or params["batch_group_count"] > 1 or x.ndim < 3:
        return None
    sizes = [*kernel.shape, *(x.shape[a] for a in lhs[1:])]
    if not all(isinstance(n, int) for n in sizes) or 0 in (*x.shape, *y.shape):
        return None
    taps = math.prod(kernel.shape[a] for a in rhs[2:])
    if (groups := params["feature_group_count"]) > 1:
        return convolutions.as_slices if groups == x.shape[lhs[1]] and taps <= _MOST_TAPS else None
    if taps == 1:
        return convolutions.as_matrix_product
    is_tiny = math.prod(y.shape[a] for a in out[2:]) <= _MOST_PIXELS
    if is_tiny and max(params["lhs_dilation"] + params["rhs_dilation"]) == 1:
        return convolutions.by_pixel
    # Gathering the windows pays while they take at most twice the bytes of the kernel.
    rows = y.size // (channels := y.shape[out[1]])
    is_small = isinstance(rows, int) and rows <= 2 * channels
    return convolutions.as_matrix_product if is_small and taps <= _MOST_TAPS else None
