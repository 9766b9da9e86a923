"""The `Frozen` variable type."""

import inspect
from typing import Any, TypeVar

import jax
from flax import nnx

from jbn._compat.nnx_versions import (
    ignore_writes,
    read,
    read_raw,
    read_through,
    set_metadata,
)
from jbn._compat.optimizer_writes import updating_optimizer
from jbn._layer.step import without_gradient
from jbn._selection.nnx_graph import Graph
from jbn.nnx._retired import latest, original_class

A = TypeVar("A")

_ORIGINAL_TYPE = "unfrozen_type"


def _is_called_by_optimizer() -> bool:
    """Whether the present write comes from an optimizer whose `wrt` may match `Frozen`."""
    optimizer = updating_optimizer()
    if optimizer is None:
        return False
    return not isinstance(optimizer.wrt, type) or issubclass(Frozen, optimizer.wrt)


@ignore_writes(_is_called_by_optimizer)
@read_through(without_gradient)
class Frozen(nnx.Variable[A]):
    """A parameter that `jbn.nnx.freeze` has taken out of training.

    It is not an `nnx.Param`, so `nnx.grad` and `nnx.Optimizer(wrt=nnx.Param)` skip it, and so
    does `nnx.state(model, nnx.Param)`. Reading it stops gradients, so `jax.grad` gives it zeros.
    """

    def __getattr__(self, name: str) -> Any:
        # Flax forwards `kernel.T` and `kernel.astype` to the raw array, past `get_value`.
        found = super().__getattr__(name)
        if isinstance(found, jax.Array) or inspect.ismethod(found) or name == "at":
            return found if name in self.get_metadata() else getattr(read(self), name)
        return found

    def update_from_state(self, variable_state: nnx.Variable[A]) -> None:
        # Loading replaces the metadata with the checkpoint's, which may not have been frozen.
        original = self.get_metadata().get(_ORIGINAL_TYPE)
        super().update_from_state(variable_state)
        if original is not None:
            set_metadata(self, _ORIGINAL_TYPE, original)


AnyParam = nnx.Any(nnx.Param, Frozen)
"""A filter for trainable and frozen parameters alike: `nnx.state(model, AnyParam)`."""


def own_behaviour(variable: nnx.Variable) -> list[str]:
    """Names the methods that the variable's class adds to Flax's, which retyping would lose."""
    # These have run already, or were copied to the metadata when the variable was made.
    spent = ("__init__", "__annotate", "create_value", "on_")
    return [
        name
        for cls in original_class(variable).__mro__
        if cls not in Frozen.__mro__
        for name, member in vars(cls).items()
        if (inspect.isroutine(member) or isinstance(member, property))
        and not name.startswith(spent)
    ]


def successor(variable: nnx.Variable, frozen: bool = False) -> nnx.Variable:
    """A new variable with the same value: a `Frozen`, or else of the type it had before that."""
    variable = latest(variable)
    metadata, cls = dict(variable.get_metadata()), original_class(variable)
    cls = metadata.pop(_ORIGINAL_TYPE, nnx.Param) if issubclass(cls, Frozen) else cls
    if frozen:
        metadata |= {} if cls is nnx.Param else {_ORIGINAL_TYPE: cls}
    value = read_raw(variable)
    value = jax.new_ref(value[...]) if isinstance(value, jax.Ref) else value
    return (Frozen if frozen else cls).from_metadata(value, metadata)


def resolved(graph: Graph, where: Any, argument: str) -> Any:
    """`where` without Flax's filters. They see a frozen variable with its former type too."""

    def forms(variable: nnx.Variable) -> list[nnx.Variable]:
        return [variable, *([successor(variable)] if isinstance(variable, Frozen) else [])]

    return graph.without_filters(where, argument, forms)
