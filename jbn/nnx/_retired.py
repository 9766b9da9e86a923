"""What becomes of the variables that `freeze` and `unfreeze` take out of a model.

The model gets new variables. Views, cached steps and earlier splits still hold the old ones, beside
copies of the layers that know nothing of the change. So an old variable shows its successor's
value, and raises when it is written, or read under a transform.
"""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
from flax import nnx
from jax.core import Tracer

from jbn._compat import value_slot
from jbn._compat.nnx_versions import read_through


class _Forward(NamedTuple):
    successor: nnx.Variable


def refuse(*_: object, **__: object) -> NoReturn:
    """Raises the error for any use of a retired variable that could train it."""
    raise RuntimeError(
        "This view, split, tied model or cached step was made before `jbn.nnx.freeze`, `unfreeze` "
        "or `revert`. It has the model's old structure, so it would train the wrong variables. "
        "Make it again from the model. A state from before can still be loaded with `nnx.update`."
    )


_ORIGINAL = "retired_from"


def is_retired(variable: object) -> bool:
    """Whether it is an old variable, or a copy of one. A copy has a value of its own."""
    return hasattr(type(variable), _ORIGINAL)


def latest(variable: nnx.Variable) -> nnx.Variable:
    """The variable that the model has now in the place of this one."""
    value = value_slot.content(variable)
    return latest(value.successor) if isinstance(value, _Forward) else variable


def original_class(variable: nnx.Variable) -> Any:
    """The class that the variable had before it was retired."""
    return getattr(type(variable), _ORIGINAL, type(variable))


def _stored(variable: nnx.Variable) -> Any:
    live = latest(variable)
    value = value_slot.content(live)
    # A compiled step would write to a ref with no Python in between.
    return value[...] if live is not variable and isinstance(value, jax.Ref) else value


def _outside_transforms(value: object) -> object:
    return refuse() if any(isinstance(x, Tracer) for x in jax.tree.leaves(value)) else value


@functools.cache
def _retired(cls: type) -> type:
    namespace = {
        "__slots__": (),
        _ORIGINAL: cls,
        **value_slot.overridden(_stored, refuse),
        "__reduce_ex__": lambda self, _: (cls.from_metadata, (_stored(self), self.get_metadata())),
        **dict.fromkeys(["__setitem__", "set_value", "update_from_state"], refuse),
    }
    return read_through(_outside_transforms)(type(cls)(cls.__name__, (cls,), namespace))


def retire(variable: nnx.Variable, successor: nnx.Variable) -> None:
    """From now on, `variable` shows the value of `successor`, and cannot be trained."""
    object.__setattr__(variable, "__class__", _retired(original_class(variable)))
    value_slot.fill(variable, _Forward(successor))
