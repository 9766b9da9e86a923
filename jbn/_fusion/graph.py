"""A jaxpr with the indexes that matching needs."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray, Tracer
from jax.extend.core import JaxprEqn, Literal, Var

from jbn._core.moments import MOMENTS
from jbn._core.norm_primitive import NORM
from jbn._core.placement import ASSERTION
from jbn._jaxpr import equations, evaluation
from jbn._jaxpr.equations import Atom, Flat, type_of, variables


class Graph(Flat):
    """Knows where each value is made and where it is used. Being an output is a use."""

    takes_constants = True
    """Whether a rewrite may add arrays of its own. The body of a transform cannot get any."""

    def __init__(
        self, body: Any, inlines: Callable[[JaxprEqn], bool] = equations.is_plain_call
    ) -> None:
        super().__init__(body, inlines)
        self.set_equations(self.eqns)

    def set_equations(self, eqns: list[JaxprEqn]) -> None:
        """Replaces the equations by others that compute the same outputs."""
        self.eqns = eqns
        self._made_at = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self._used_at: dict[Var, list[int]] = collections.defaultdict(list)
        for place, atoms in enumerate([*(eqn.invars for eqn in self.eqns), self.outputs]):
            for var in variables(atoms):
                self._used_at[var].append(place)
        self.assertions = {i for i, eqn in enumerate(self.eqns) if eqn.primitive is ASSERTION}
        self._known = {var for var, value in self.closed.items() if _is_concrete(value)}
        for eqn in self.eqns:
            is_simple = not (
                eqn.effects or equations.bodies(eqn) or eqn.primitive in (NORM, MOMENTS)
            )
            if is_simple and self.is_known(*eqn.invars) and all(map(_is_plain, eqn.outvars)):
                self._known.update(eqn.outvars)

    def place(self, atom: Atom) -> int:
        """The position of the equation that makes the value, or -1 if none does."""
        return self._made_at.get(atom, -1) if isinstance(atom, Var) else -1

    def maker(self, atom: Atom) -> JaxprEqn | None:
        """The equation that makes the value."""
        return None if (place := self.place(atom)) < 0 else self.eqns[place]

    def uses(self, var: Var) -> list[int]:
        """The position of each use. That of an output is past the last equation."""
        return self._used_at.get(var, [])

    def only_user(self, var: Var) -> JaxprEqn | None:
        """The equation that uses the value, if it has one use and no other."""
        uses = self.uses(var)
        return self.eqns[uses[0]] if len(uses) == 1 and uses[0] < len(self.eqns) else None

    def before_widening(self, atom: Atom) -> Atom:
        """The same numbers before any casts to wider floats."""
        while (eqn := self.maker(atom)) and is_cast(eqn) and widens(eqn):
            atom = eqn.invars[0]
        return atom

    def behind(
        self, atoms: Iterable[Atom], stop: Callable[[Var], bool] = lambda var: False
    ) -> list[JaxprEqn]:
        """The equations that make these values, in order, back to those that `stop` names."""
        places, waiting = set(), variables(atoms)
        while waiting:
            var = waiting.pop()
            if not stop(var) and (place := self.place(var)) >= 0 and place not in places:
                places.add(place)
                waiting += variables(self.eqns[place].invars)
        return [self.eqns[place] for place in sorted(places)]

    def is_known(self, *atoms: Atom) -> bool:
        """Whether the values follow from concrete arrays alone."""
        return self._known.issuperset(variables(atoms))

    def known(self, atoms: list[Atom]) -> list[Any]:
        """Computes such values now, whatever is being traced."""
        with jax.ensure_compile_time_eval():
            return evaluation.run(self.behind(atoms), self.closed, atoms)


def _is_concrete(value: object) -> bool:
    return not isinstance(value, Tracer | jax.Ref)


def _is_plain(var: Var) -> bool:
    aval = type_of(var)
    return isinstance(aval, ShapedArray) and all(isinstance(n, int) for n in aval.shape)


def is_float(atom: Atom) -> bool:
    """Whether the value is real, with 16 bits or more. Anything narrower is quantized."""
    dtype = getattr(type_of(atom), "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def is_cast(eqn: JaxprEqn) -> bool:
    """Whether the equation turns one kind of float into another."""
    is_conversion = eqn.primitive.name == "convert_element_type"
    return is_conversion and is_float(eqn.invars[0]) and is_float(eqn.outvars[0])


def widens(eqn: JaxprEqn) -> bool:
    """Whether the result takes more bytes for each value than the first operand."""
    return type_of(eqn.outvars[0]).dtype.itemsize > type_of(eqn.invars[0]).dtype.itemsize


def is_zero(atom: Atom) -> bool:
    """Whether the value is a literal 0."""
    return isinstance(atom, Literal) and not jax.numpy.ndim(atom.val) and atom.val == 0
