"""Holds the one evaluator of equations and the one dead-code pass."""

from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jbn._jaxpr.equations import Atom, Flat, Rule, bind, bodies, type_of, variables

Values: TypeAlias = MutableMapping[Var, Any]


def read(values: Values, atom: Atom) -> Any:
    """The value of a variable or literal."""
    return atom.val if isinstance(atom, Literal) else values[atom]


def run(
    steps: Sequence[JaxprEqn],
    values: Values,
    outputs: Sequence[Atom],
    rule: Rule = bind,
) -> list[Any]:
    """Runs the steps in order from these `values`, each as `rule(step, *operands)`."""
    last_use = {var: step for step in steps for var in variables(step.invars)}
    last_use |= dict.fromkeys(variables(outputs))
    values = dict(values)
    for step in steps:
        results = rule(step, *(read(values, atom) for atom in step.invars))
        values.update(zip(step.outvars, results, strict=True))
        # Outside `jit`, this frees each array when the plain call would.
        for var in variables(step.invars):
            if last_use[var] is step:
                values.pop(var, None)
    return [read(values, atom) for atom in outputs]


def has_effect(step: JaxprEqn) -> bool:
    """Using a named axis counts as an effect to JAX, and is none."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in step.effects)


def needed(steps: Sequence[JaxprEqn], outputs: Iterable[Atom]) -> list[JaxprEqn]:
    """The steps that the outputs depend on, and those with effects."""
    live, kept = set(variables(outputs)), []
    for step in reversed(steps):
        if has_effect(step) or not step.outvars or not live.isdisjoint(step.outvars):
            live.update(variables(step.invars))
            kept.append(step)
    return kept[::-1]


def structure(
    eqns: Iterable[JaxprEqn], inputs: Sequence[Var], outputs: Iterable[Atom]
) -> Hashable | None:
    """A value that is equal only for equal computations. None if they need more than the inputs.

    It leaves out the derivative of a function that has its own.
    """
    numbers = {var: number for number, var in enumerate(inputs)}

    def names(atoms: Iterable[Atom]) -> tuple[Hashable, ...]:
        return tuple(
            (np.asarray(a.val).tobytes(), a.aval) if isinstance(a, Literal) else numbers.get(a)
            for a in atoms
        )

    steps = []
    for eqn in eqns:
        inner = [structure(f.eqns, f.inputs, f.outputs) for f in map(Flat, bodies(eqn))]
        steps.append((*names(eqn.invars), eqn.primitive, *(inner or sorted(eqn.params.items()))))
        numbers |= {var: len(numbers) + i for i, var in enumerate(eqn.outvars)}
    steps.append(names(outputs))
    return None if any(None in step for step in steps) else (*map(type_of, inputs), *steps)


class Snippet:
    """Some equations as a function. Equal computations are equal, so it can be a static argument.

    `aliases` names values that are to be replaced by others.
    """

    def __init__(
        self,
        eqns: Iterable[JaxprEqn],
        inputs: Sequence[Var],
        outputs: Sequence[Atom],
        aliases: Mapping[Var, Atom] | None = None,
    ) -> None:
        def renamed(atoms: Iterable[Atom]) -> list[Atom]:
            return [(aliases or {}).get(a, a) if isinstance(a, Var) else a for a in atoms]

        # Other layers will share its trace, so the equations lose this layer's name.
        unnamed = source_info_util.new_source_info().name_stack
        self._eqns = [
            eqn.replace(
                renamed(eqn.invars), source_info=eqn.source_info.replace(name_stack=unnamed)
            )
            for eqn in eqns
        ]
        self._inputs, self._outputs = inputs, renamed(outputs)
        self._key = structure(self._eqns, inputs, self._outputs) or object()

    def __call__(self, *arguments: object, rule: Rule = bind) -> list[Any]:
        return run(self._eqns, dict(zip(self._inputs, arguments, strict=True)), self._outputs, rule)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snippet) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)
