"""Choosing a way to compute by the number of devices, where tracing cannot see them.

A program's mesh may be given by `in_shardings` alone. Its trace then looks like that of a program
for one device of several, and only lowering tells the two apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jbn._core.tangents import jvp_of_moving
from jbn._kernels.layout import Layout

_Result = TypeVar("_Result")
_Compute = Callable[..., list[Array]]


def with_known_devices(function: Callable[..., _Result], layout: Layout, *args: Any) -> _Result:
    """Returns `function(layout, *args)`, with a layout of no shards if the program has one device.

    The function must give the same results for both layouts, up to rounding.
    """
    if not layout.guessed or max(layout.shards) == 1:
        return function(layout, *args)
    whole = layout._replace(shards=(1,) * len(layout.shards))
    arrays, tree = jax.tree.flatten(args)
    traced, shapes = jax.make_jaxpr(functools.partial(function, whole), return_shape=True)(*args)

    def compute(is_alone: bool, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(function(whole if is_alone else layout, *tree.unflatten(arrays)))

    results = _BY_DEVICES.bind(*arrays, compute=compute, types=tuple(traced.out_avals))
    return jax.tree.structure(shapes).unflatten(results)


def _lower(ctx: Any, *operands: Any, compute: _Compute, types: object) -> Any:
    # Under `pmap`, the context has no such number, and each device runs a program of its own.
    is_alone = getattr(ctx.module_context.axis_context, "num_devices", 1) == 1
    return mlir.lower_fun(functools.partial(compute, is_alone))(ctx, *operands)


def _batched(
    arrays: Sequence[Array], dims: Sequence[int | None], compute: _Compute, types: object
) -> Any:
    def mapped(is_alone: bool, *arrays: Array) -> list[Array]:
        return jax.vmap(functools.partial(compute, is_alone), tuple(dims))(*arrays)

    types = tuple(jax.make_jaxpr(functools.partial(mapped, True))(*arrays).out_avals)
    return _BY_DEVICES.bind(*arrays, compute=mapped, types=types), [0] * len(types)


_BY_DEVICES = Primitive("jbn_by_devices")
_BY_DEVICES.multiple_results = True
_BY_DEVICES.def_impl(lambda *arrays, compute, types: compute(True, *arrays))
_BY_DEVICES.def_abstract_eval(lambda *_, compute, types: types)
mlir.register_lowering(_BY_DEVICES, _lower)
ad.primitive_jvps[_BY_DEVICES] = lambda arrays, tangents, compute, types: jvp_of_moving(
    functools.partial(compute, False), arrays, tangents
)
batching.primitive_batchers[_BY_DEVICES] = _batched
