"""Forward mode for rules that are told which of their inputs do not move."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad


def jvp_of_moving(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp`, with the inputs whose tangents are symbolic zeros held constant."""
    leaves, tree = jax.tree.flatten(tuple(primals))
    given = enumerate(tree.flatten_up_to(tuple(tangents)))
    moving = {i: t for i, t in given if not isinstance(t, SymbolicZero | ad.Zero)}

    def call(chosen: dict[int, Any]) -> Any:
        return function(*tree.unflatten(chosen.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(call, ({i: leaves[i] for i in moving},), (moving,))
