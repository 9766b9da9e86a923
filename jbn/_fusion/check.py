"""Runs a call with and without `fuse` on the present device, and compares the results."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jbn._core import checks
from jbn._fusion import comparison
from jbn._fusion.calls import Call, name_of
from jbn._fusion.comparison import CheckReport
from jbn._fusion.graph import is_float
from jbn._fusion.products.channels import PRODUCTS
from jbn._jaxpr import equations, evaluation
from jbn._jaxpr.equations import Flat, type_of
from jbn._kernels import machines


def check(plain: Call, fused: Call) -> CheckReport:
    """Returns the report for two forms of one call, or raises if their results differ."""
    for array in plain.arrays:
        if isinstance(array, Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"`check` runs the function, but was given {checks.describe(array)}: pass real "
                "arrays, outside `jit` and `grad`."
            )
    measures, remark = [_outputs], ""
    try:
        jax.eval_shape(functools.partial(_gradients, plain), *plain.arrays)
    except (NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        remark = f"No gradients were compared, since the plain function has none: {cause}"
    else:
        measures.append(_gradients)

    reference, candidate = _Program(plain, measures), _Program(fused, measures)
    nudged = comparison.nudged(reference.arrays, reference.rounding())
    report = comparison.compare(
        candidate(candidate.arrays), reference(reference.arrays), map(reference, nudged)
    )
    report = dataclasses.replace(report, remark=remark)
    if report.misses:
        raise ValueError(
            f"The fused function is not the plain one. {report}\nCall the function without `fuse`. "
            "If it gives the same results at every call, this is a fault of jbn's to report."
        )
    return report


def _outputs(call: Call, *arrays: Array) -> dict[str, Array]:
    """Returns the numbers that the call gives, by name."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(call.function(*arrays)):
        if isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            found[f"output {name_of(path)}".strip()] = leaf
    return found


def _gradients(call: Call, *arrays: Array) -> dict[str, Array]:
    """Returns the gradient of each array, and the outputs, which take another route under `vjp`."""
    moving = {i: a for i, a in enumerate(arrays) if jnp.issubdtype(a.dtype, jnp.inexact)}

    def floats(moving: dict[int, Array]) -> dict[str, Array]:
        outputs = _outputs(call, *(moving.get(i, array) for i, array in enumerate(arrays)))
        return {name: v for name, v in outputs.items() if jnp.issubdtype(v.dtype, jnp.inexact)}

    outputs, pullback = jax.vjp(floats, moving)
    (gradients,) = pullback(jax.tree.map(_random_like, outputs))
    found = {f"{name}, under grad": output for name, output in outputs.items()}
    for i, gradient in gradients.items():
        found[f"gradient of array {i} {call.names[i]}".strip()] = gradient
    return found


def _random_like(array: Array) -> Array:
    """Returns seeded numbers with the array's type. A norm's gradient for constant ones is 0."""
    numbers = np.random.default_rng(0).uniform(-1, 1, array.shape)
    return jnp.zeros_like(array) + numbers.astype(array.dtype)


class _Program:
    """Computes the measures of a call, from its arguments and from the arrays that it closes over.

    So those can be nudged too. A ref that it closes over is copied, to leave the original as it is.
    """

    def __init__(self, call: Call, measures: Sequence[Callable[..., dict[str, Array]]]) -> None:
        def measured(*arrays: Array) -> dict[str, Array]:
            return {name: v for measure in measures for name, v in measure(call, *arrays).items()}

        traced, shapes = jax.make_jaxpr(measured, return_shape=True)(*call.arrays)
        self._flat, self._tree = Flat(traced), jax.tree.structure(shapes)
        self._refs = {var: v for var, v in self._flat.closed.items() if isinstance(v, jax.Ref)}
        closed = self._flat.closed | {var: ref[...] for var, ref in self._refs.items()}
        self._inputs = [*self._flat.inputs, *closed]
        self.arrays = [*call.arrays, *closed.values()]
        self._compiled = jax.jit(self._run)

    def __call__(self, arrays: list[Any]) -> dict[str, Array]:
        return self._compiled(arrays)

    def _run(self, arrays: list[Any]) -> dict[str, Array]:
        values = dict(zip(self._inputs, arrays, strict=True))
        values |= {var: jax.new_ref(values[var]) for var in self._refs}
        outputs = evaluation.run(self._flat.eqns, values, self._flat.outputs)
        written = {f"ref {id(ref):#x}": values[var][...] for var, ref in self._refs.items()}
        numbers = {k: v for k, v in written.items() if jnp.issubdtype(v.dtype, jnp.number)}
        return self._tree.unflatten(outputs) | numbers

    def rounding(self) -> float:
        """Returns the size of the coarsest rounding that the present device may make in it."""
        eqns = list(equations.walk(self._flat.eqns))
        dtypes = {type_of(var).dtype for eqn in eqns for var in eqn.outvars if is_float(var)}
        if any(eqn.primitive.name in PRODUCTS and not eqn.params["precision"] for eqn in eqns):
            if machines.current().has_tf32:
                dtypes.add(jnp.float16)  # TF32 has as many bits.
            if machines.default_device().platform == "tpu":
                dtypes.add(jnp.bfloat16)
        return max(map(comparison.rounding_of, dtypes), default=0)
