"""Sums several small arrays in one kernel, and across devices in one all-reduce.

XLA gives each sum a kernel of its own, unless the sums read the same array. A stack of the terms
takes one kernel, but ties them together: dead-code elimination could no longer drop an unused
gradient's term, nor the tensor that it reads. So a primitive keeps the terms apart until the
program is lowered. A `lax.reduce` with several operands would tie them too, and over an axis that
is split between devices XLA turns it into all-gathers.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching, partial_eval

from jbn._jaxpr.equations import stand_in


def sum_each(terms: Sequence[Array], axes: Sequence[int]) -> list[Array]:
    """Sums each of the terms, which have one type, over `axes`, and keeps those with size 1."""
    return _SUM_EACH.bind(*terms, axes=tuple(axes))


def _stacked_sum(*terms: Array, axes: tuple[int, ...]) -> list[Array]:
    if len(terms) == 1:
        return [terms[0].sum(axes, keepdims=True)]
    return list(jnp.stack(terms).sum([axis + 1 for axis in axes], keepdims=True))


def _transposed(cotangents: Sequence[Any], *terms: Any, axes: tuple[int, ...]) -> list[Any]:
    def spread(cotangent: Any, term: Any) -> Array | None:
        if not ad.is_undefined_primal(term):
            return None
        return jnp.broadcast_to(ad.instantiate_zeros(cotangent), term.aval.shape)

    return list(map(spread, cotangents, terms))


def _batched(terms: Sequence[Array], dims: Sequence[int | None], axes: tuple[int, ...]) -> Any:
    # A term that is not mapped has another shape than the others, so it is summed apart.
    mapped = [
        jnp.moveaxis(t, dim, 0) for t, dim in zip(terms, dims, strict=True) if dim is not None
    ]
    sums = iter(sum_each(mapped, [axis + 1 for axis in axes]))
    results = [
        term.sum(axes, keepdims=True) if dim is None else next(sums)
        for term, dim in zip(terms, dims, strict=True)
    ]
    return results, [None if dim is None else 0 for dim in dims]


def _without_unused(*arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    used, eqn = arguments[0], arguments[-1]  # What lies between them depends on JAX's version.
    terms, sums = (list(itertools.compress(atoms, used)) for atoms in (eqn.invars, eqn.outvars))
    return list(used), eqn.replace(terms, sums) if terms else None


_SUM_EACH = stand_in("jbn_sum_each", _stacked_sum)
ad.deflinear2(_SUM_EACH, _transposed)
batching.primitive_batchers[_SUM_EACH] = _batched
partial_eval.dce_rules[_SUM_EACH] = _without_unused
