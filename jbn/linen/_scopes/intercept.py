"""Turns calls of Flax's BatchNorm into jbn's, inside the models that have rules."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import Scope
from flax.linen.module import InterceptorContext

from jbn._layer.pools import Pool
from jbn._selection import paths
from jbn.linen._layer import forward
from jbn.linen._pooling import without_pools
from jbn.linen._scopes import rules
from jbn.linen._scopes.holding import (
    check_passed_over,
    holding_statistics,
    is_bridge,
    stop_own_gradients,
)
from jbn.linen._scopes.rules import STATS

_WRAPPED_CALL = nn.BatchNorm.__call__
_STOCK_CALL = inspect.unwrap(_WRAPPED_CALL)
_intercepting = contextvars.ContextVar("jbn_intercepting", default=False)


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Makes stock norms obey the rules at their scopes. Other models are not affected."""
    if _intercepting.get():
        yield
        return
    token = _intercepting.set(True)
    try:
        with nn.intercept_methods(_intercept), _bypassing_exporters_patch():
            yield
    finally:
        _intercepting.reset(token)


@contextlib.contextmanager
def _bypassing_exporters_patch() -> Iterator[None]:
    """Makes converted norms bypass an exporter's patch of `nn.BatchNorm.__call__`, in the block.

    No interceptor sees the patched call, so the rules would be skipped. Other norms keep the patch.
    """
    patch = nn.BatchNorm.__call__
    if patch is _WRAPPED_CALL:
        yield
        return

    def call(norm: nn.BatchNorm, *args: Any, **kwargs: Any) -> jax.Array:
        """Sends a converted norm to Flax's own call, and any other to the exporter's."""
        if rules.orders_for(norm).converted:
            return _WRAPPED_CALL(norm, *args, **kwargs)
        return patch(norm, *args, **kwargs)

    layer: Any = nn.BatchNorm
    layer.__call__ = call
    try:
        yield
    finally:
        layer.__call__ = patch


class _RuledScope(Scope):
    """Hands jbn's rules on to the scopes made from it, and raises where a call would skip them."""

    def push(self, *args: Any, **kwargs: Any) -> Scope:
        """Returns a child scope that follows the same rules, with its own path in its flag."""
        self._check_intercepting()
        return enrol(super().push(*args, **kwargs), parent=self)

    def rewound(self, *args: Any, **kwargs: Any) -> Scope:
        """Returns Flax's rewound copy of this scope, which follows the same rules."""
        return enrol(super().rewound(*args, **kwargs), parent=self)

    def variable(self, col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        """Declares a variable as Flax does, and takes a tool's pools out of a nested statistic."""
        if col == STATS:
            self._check_intercepting()
            # No batch norm keeps its statistics in one nested variable.
            if isinstance(self.get_variable(col, name), Mapping) and _is_observed(self):
                self.put_variable(col, name, without_pools(self.get_variable(col, name)))
        return super().variable(col, name, *args, **kwargs)

    def _check_intercepting(self) -> None:
        """Raises if jbn's interceptor is off, since the layers here would ignore their rules."""
        if not _intercepting.get():
            raise RuntimeError(
                f"The layer at {self.path_text!r} belongs to a frozen or converted model, and was "
                "called in a way that would skip jbn. Call methods on the model, as in "
                "`model.encode(x)` rather than `Net.encode(model, x)`, or use "
                "`model.apply(variables, x, method=...)`."
            )


@functools.cache
def _ruled(cls: type[Scope]) -> type[Scope]:
    """Returns the class of scope that adds `_RuledScope`'s methods to those of `cls`."""
    if cls is Scope:
        return _RuledScope
    # Flax tries out `setup` on a subclass of its own, whose methods must stay.
    return type(cls.__name__, (_RuledScope, cls), {})


def enrol(
    scope: Scope, added: tuple[rules.Binding, ...] = (), parent: Scope | None = None
) -> Scope:
    """Turns `scope` into a `_RuledScope` in place, puts the `added` rules in force, and returns it.

    `parent` is the scope that it was made from, if any.
    """
    if not isinstance(scope, _RuledScope):
        scope.__class__ = _ruled(type(scope))
        rules.note_trace(scope, parent)
    rules.add_bindings(scope, added)
    return scope


def fields_of(module: nn.Module) -> dict[str, Any]:
    """Returns the constructor arguments that would rebuild the module, apart from `parent`."""
    fields = dataclasses.fields(module)
    return {f.name: getattr(module, f.name) for f in fields if f.init and f.name != "parent"}


def held_modules(module: nn.Module) -> list[nn.Module]:
    """Returns the bound descendants that `module` holds as attributes, alone or in containers."""
    return [child for _, child in modules_in(vars(module)) if _descends(child, module)]


def modules_in(tree: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules in a container, each with the name that linen would give it.

    For `{"layers": [a, b]}`, it yields `("layers_0", a)` and `("layers_1", b)`.
    """
    if isinstance(tree, nn.Module):
        yield "_".join(keys), tree
    elif isinstance(tree, Mapping):  # JAX would sort the keys, which need not be comparable.
        for key, value in tree.items():
            yield from modules_in(value, (*keys, str(key)))
    else:
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_module_or_mapping):
            if _is_module_or_mapping(leaf):
                inner = (jax.tree_util.keystr((key,), simple=True) for key in path)
                yield from modules_in(leaf, (*keys, *inner))


def _descends(child: nn.Module, module: nn.Module) -> bool:
    """Tells whether `child` is bound below `module`, or shares its scope by `nn.share_scope`."""
    if child.scope is None:
        return False
    ancestor = child.scope.parent
    while ancestor is not None:
        if ancestor == module.scope:
            return True
        ancestor = ancestor.parent
    return child.parent is module and child.scope == module.scope


def _is_module_or_mapping(value: object) -> bool:
    return isinstance(value, nn.Module | Mapping)


def _intercept(
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: InterceptorContext,
) -> Any:
    """Runs one method of a linen module, under the rules that are in force at its scope.

    Flax's `BatchNorm.__call__` is replaced by jbn's if a rule converts, freezes or observes the
    norm. Any other method runs as it is, but may not change frozen statistics.
    """
    module = context.module
    bindings = rules.bindings(module.scope)
    if not bindings:
        return call(*args, **kwargs)
    _enrol_lifted(module)
    rules.note_class(module)
    stop_own_gradients(module)
    observing = _is_observed(module.scope)
    if observing:
        _turn_off_dropout(module)

    method = context.orig_method
    is_norm = isinstance(module, nn.BatchNorm)
    is_stock_call = isinstance(method, functools.partial) and method.func is _STOCK_CALL
    if is_norm and is_stock_call:
        orders = rules.orders_for(module)
        rules.record(module, orders)
        if orders.converted:
            return forward(module, *args, **kwargs)
        return call(*args, **kwargs)
    hiding = _pool_hidden(module) if observing and not is_norm else contextlib.nullcontext()
    with hiding, holding_statistics(module):
        result = call(*args, **kwargs)
    if not is_norm:
        check_passed_over(module)
    if is_norm and context.method_name == "__call__":
        _check_subclass(module)
    return result


def _is_observed(scope: Scope | None, tools: tuple[str, ...] = ("recalibrate", "diagnose")) -> bool:
    """Tells whether one of these tools is running the model that `scope` belongs to."""
    return any(binding.rule.request.tool in tools for binding in rules.bindings(scope))


def _enrol_lifted(module: nn.Module) -> None:
    """Turns the plain scopes of a module, and of those that it holds, back into `_RuledScope`s.

    A lifted transform such as `nn.scan` makes new scopes, which have the flags but not the class.
    """
    if module.scope is not None and not isinstance(module.scope, _RuledScope):
        enrol(module.scope)
        for child in held_modules(module):
            if rules.bindings(child.scope):
                _enrol_lifted(child)


def _turn_off_dropout(module: nn.Module) -> None:
    """Sets the dropout rate of a bound `Dropout` or attention layer to 0, in place."""
    # The user's model is safe, since a bound module is a clone that lives for one `apply`.
    if isinstance(module, nn.Dropout):
        object.__setattr__(module, "rate", 0.0)
    elif isinstance(module, nn.MultiHeadDotProductAttention):
        object.__setattr__(module, "dropout_rate", 0.0)


@contextlib.contextmanager
def _pool_hidden(module: nn.Module) -> Iterator[None]:
    """Gives a layer that is no `BatchNorm` its plain running mean during the block, not a pool.

    The tools put a pool in place of every `mean` that has a `var` beside it, and only jbn's norm
    can read one. Under `diagnose`, the norms inside a bridge to NNX lose their pools for good.
    """
    if is_bridge(module) and _is_observed(module.scope, ("diagnose",)):
        # Flax's NNX layer could not read one either, and `diagnose` must not fail.
        for name, value in without_pools(module.variables.get(STATS, {})).items():
            module.put_variable(STATS, name, value)
    pool = None if is_bridge(module) else module.get_variable(STATS, "mean")
    if not isinstance(pool, Pool):
        yield
        return
    module.put_variable(STATS, "mean", pool.running)
    try:
        yield
    finally:
        module.put_variable(STATS, "mean", pool)


def _check_subclass(norm: nn.BatchNorm) -> None:
    """Raises if a norm that the rules cover has run without reaching Flax's or jbn's call."""
    orders = rules.orders_for(norm)
    if orders.converted and orders.observer != "diagnose" and not rules.was_recorded(norm):
        raise TypeError(
            f"{type(norm).__name__} at {paths.join(norm.path)!r} is a BatchNorm whose `__call__` "
            "never reaches Flax's, so jbn cannot take it over. Leave it out of `where`; or have "
            "it call `super().__call__`, and confirm with `jbn.compare` that the two models agree."
        )
