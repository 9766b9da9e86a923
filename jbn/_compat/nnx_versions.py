"""What differs between the NNX of Flax 0.11 and that of 0.12."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from flax import nnx
from flax.nnx.nn import dtypes

_Class = TypeVar("_Class", bound=type)

_HAS_ACCESSORS = hasattr(nnx.Variable, "get_value")  # 0.11 has only `.value`.
_VARIABLE_NAMES = "_pytree__nodes"
NORM_DEFAULTS = {
    k: p.default for k, p in inspect.signature(nnx.BatchNorm.__init__).parameters.items()
}
NORM_CASTS_STATISTICS = "promote_dtype" in NORM_DEFAULTS
"""Since 0.12, the layer promotes its statistics together with its input."""

ModuleList: Callable[[list[Any]], Any] = getattr(nnx, "List", list)
REWRITERS = tuple(getattr(nnx, n) for n in ("WeightNorm", "SpectralNorm") if hasattr(nnx, n))
"""Wrappers that rewrite the `nnx.Param`s of the layer inside them at each call."""


def newer_keywords(**given: object) -> dict[str, Any]:
    """Those of the keywords that 0.12 added to `nnx.BatchNorm` that are in use."""
    return {name: value for name, value in given.items() if value not in ({}, dtypes.promote_dtype)}


def stops_update(norm: nnx.BatchNorm) -> bool:
    """Whether Flax's layer passes no gradient through its new statistics. Before 0.12.1, it did."""
    return NORM_CASTS_STATISTICS or norm.mean.has_ref


def has_custom_promotion(module: nnx.Module) -> bool:
    """Whether the layer was given a `promote_dtype` of its own."""
    return getattr(module, "promote_dtype", dtypes.promote_dtype) is not dtypes.promote_dtype


def read(variable: nnx.Variable | None) -> Any:
    """Returns the variable's value, or `None` for an absent variable."""
    if variable is None:
        return None
    return variable.get_value() if _HAS_ACCESSORS else variable.value


def write(variable: nnx.Variable, value: object) -> None:
    """Replaces the value. `variable[...] = value` would force the old dtype and sharding on it."""
    if _HAS_ACCESSORS:
        variable.set_value(value)
    else:
        variable.value = value


def read_raw(variable: nnx.Variable) -> Any:
    """Returns the variable's value as it is stored: a ref stays a ref, and no hook runs."""
    return variable.get_raw_value() if _HAS_ACCESSORS else variable.raw_value


def write_raw(variable: nnx.Variable, value: object) -> None:
    """Replaces the variable's stored value. It does not write into a ref, and no hook runs."""
    if _HAS_ACCESSORS:
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def with_refs(tree: Any) -> Any:
    """Returns a copy of a tree of variables, in which each holds a ref."""
    api: Any = nnx
    return api.with_vars(tree, ref=True) if hasattr(api, "with_vars") else api.to_refs(tree)


def state_as_seen_by(optimizer: nnx.Optimizer, model: nnx.Pytree, wrt: Any) -> Any:
    """Returns `nnx.state(model, wrt)`, in the optimizer's graph mode if it was given one."""
    mode = getattr(optimizer, "graph", None)
    return nnx.state(model, wrt) if mode is None else nnx.state(model, wrt, graph=mode)


def set_metadata(variable: nnx.Variable, name: str, value: object) -> None:
    """Sets one entry of the variable's metadata, or removes it if `value` is None."""
    if value is None:
        (variable.del_metadata if _HAS_ACCESSORS else variable.__delattr__)(name)
    else:
        (variable.set_metadata if _HAS_ACCESSORS else variable.__setattr__)(name, value)


def read_through(hook: Callable[[Any], Any]) -> Callable[[_Class], _Class]:
    """Decorates a class of variable, so that each read of its value passes through `hook`."""
    base: Any = nnx.Variable

    def decorate(cls: Any) -> Any:
        if _HAS_ACCESSORS:
            cls.get_value = lambda self, **kwargs: hook(base.get_value(self, **kwargs))
        else:
            cls.value = property(lambda self: hook(base.value.__get__(self)), base.value.fset)
        return cls

    return decorate


def ignore_writes(when: Callable[[], bool]) -> Callable[[_Class], _Class]:
    """Decorates a class of variable, so that each way of writing its value may be ignored."""
    names = ["__setattr__", "__setitem__", "update_from_state"] + ["set_value"] * _HAS_ACCESSORS

    def guarded(method: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: None if when() else method(*args, **kwargs)

    def decorate(cls: _Class) -> _Class:
        for name in names:
            setattr(cls, name, guarded(getattr(cls, name)))
        return cls

    return decorate


def delete_variables(module: nnx.Module, *names: str) -> None:
    """Deletes those of these attributes that the module has."""
    for name in vars(module).keys() & names:
        delattr(module, name)
    # 0.11 goes on listing a deleted variable, which an outer scan would notice. It has no public
    # way to take a name off that list.
    if not _HAS_ACCESSORS and _VARIABLE_NAMES in vars(module):
        vars(module)[_VARIABLE_NAMES] -= set(names)
