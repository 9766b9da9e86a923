"""Gives a model rules, by making it a subclass with the name and fields of the original.

The name decides what linen calls a compact child, so the variable tree stays the same. The rules
belong to the class, so they survive `clone`, `bind` and the lifted transforms.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import flax
import flax.linen as nn
from flax.core import FrozenDict, Scope
from flax.traverse_util import flatten_dict

from jbn.linen._scopes import rules as _rules
from jbn.linen._scopes.checks import check_globs, check_owns_fields, check_rules, checking_run
from jbn.linen._scopes.children import note_frozen_child
from jbn.linen._scopes.holding import stop_gradients
from jbn.linen._scopes.intercept import enrol, fields_of, held_modules, intercepting, modules_in
from jbn.linen._scopes.rules import Binding, Carried, Path, Request, Rule, carried, original

Model = TypeVar("Model", bound=nn.Module)

_ENTRY_POINTS = ("__call__", "__getattr__", "__dir__")
_CACHE_SIZE = 4096


def with_request(model: Model, request: Request) -> Model:
    """Returns a copy of `model` that also obeys `request`.

    Equal requests share a rule, so that the models are equal too and `jax.jit` compiles one.
    """
    if not isinstance(model, nn.Module):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"`model` must be an instance of `flax.linen.Module`; got {got}. "
            "For an NNX model, use `jbn.nnx`."
        )
    if isinstance(model.parent, Scope):
        raise ValueError(
            f"`{request.tool}` was given a model that is bound to variables: call it before "
            "`bind`, or on the first result of `model.unbind()`."
        )
    cls = _extend(type(model), request, ())
    rule, _ = carried(cls)[-1]
    if model.scope is None:
        fields = fields_of(model)
        if request.tool in ("convert", "freeze"):
            # Each module in the fields gets its share of the rule, for when it is used by itself.
            fields = _with_rules(fields, lambda rules, at: (*rules, (rule, at)), path=(), done={})
        return cls(**fields, parent=model.parent)
    # A child that its parent has just made keeps its scope, and so its name.
    check_owns_fields(model, rule)
    if request.params:
        note_frozen_child(model)
    return cls(**fields_of(model), parent=model.scope)


def without_freezing(model: Model) -> Model:
    """Returns an unbound model without the rules of `freeze`, in itself and in its fields."""

    def all_but_freeze(rules: Carried, _: Path) -> Carried:
        return tuple((rule, prefix) for rule, prefix in rules if rule.request.tool != "freeze")

    return _with_rules(model, all_but_freeze, path=(), done={})


def _with_rules(
    value: Any,
    change: Callable[[Carried, Path], Carried],
    path: Path,
    done: dict[int, Any],
    key: str = "",
) -> Any:
    """Returns a copy of `value` in which each unbound module, at any depth, has other rules.

    Args:
        value: A module, or a field's value, which may be a container of modules.
        change: Returns a module's new rules, given its present ones and its path.
        path: The path of the module that holds `value`.
        done: The copies made so far, by the original's id, so that a shared module stays shared.
        key: The name that linen would give a module in this place, such as `layers_0`.
    """
    if isinstance(value, nn.Module) and value.scope is None:
        if id(value) not in done:
            if flax.config.flax_preserve_adopted_names and value.name:
                at = (*path, value.name)
            else:
                at = (*path, key)
            rules = change(carried(type(value)), at)
            base = original(type(value))
            # This copy keeps the identity by which linen knows a shared module.
            twin = object.__new__(_subclass(base, rules) if rules else base)
            done[id(value)] = twin
            vars(twin).update(vars(value) | _with_rules(fields_of(value), change, at, done))
        return done[id(value)]
    holds_modules = any(modules_in(value))
    if not holds_modules or isinstance(value, nn.Module):
        return value

    def changed(item: Any, index: object) -> Any:
        """Returns the copy of the container's item at this key or position."""
        item_key = f"{key}_{index}" if key else str(index)
        return _with_rules(item, change, path, done, item_key)

    if isinstance(value, Mapping):
        items = {name: changed(item, name) for name, item in value.items()}
        return FrozenDict(items) if isinstance(value, FrozenDict) else items
    if type(value) in (list, tuple):
        return type(value)(changed(item, index) for index, item in enumerate(value))
    return value


def _extend(cls: type, request: Request, prefix: Path) -> type:
    """Returns the class of model that has the rules of `cls`, and one more for `request`.

    `prefix` is the module's path in the model that the request was made of.
    """
    try:
        rule = _shared_rule(cls, request)
    except TypeError:  # The request cannot be hashed, because of an array or a predicate in it.
        rule = Rule(request)
    return _subclass(original(cls), (*carried(cls), (rule, prefix)))


@functools.lru_cache(_CACHE_SIZE)
def _shared_rule(cls: type, request: Request) -> Rule:
    """Returns the same rule for equal requests of one class, so that `jax.jit` sees one model."""
    return Rule(request)


def _unpickle(cls: type, requests: list[tuple[Request, Path]], fields: dict[str, Any]) -> nn.Module:
    """Rebuilds a frozen or converted model from its original class, its requests and its fields."""
    for request, prefix in requests:
        cls = _extend(cls, request, prefix)
    return cls(**fields, parent=None)


@functools.lru_cache(_CACHE_SIZE)
def _subclass(base: Any, rules: Carried) -> type:
    """Returns a subclass of the linen module `base` that carries `rules`, under the same name.

    An instance puts the rules in force when it gets a scope, and runs its methods under jbn's
    interceptor. Its `init` and `apply` also check that each rule selects something. It pickles as
    `base` and the requests, since the subclass itself cannot be imported.
    """

    def __post_init__(self: nn.Module) -> None:
        # A module that a parent adopts gets here twice, and has a scope only the second time.
        born_bound = not vars(self).get("_jbn_made")
        object.__setattr__(self, "_jbn_made", True)
        with intercepting():
            base.__post_init__(self)
        if self.scope is not None:
            _put_rules_in_force(self, self.scope, born_bound)

    def setup(self: nn.Module) -> None:
        with intercepting():
            base.setup(self)
        _hand_down(self)

    def init_with_output(self: nn.Module, *args: object, **kwargs: object) -> Any:
        with checking_run(self) as recording:
            output, variables = base.init_with_output(self, *args, **kwargs)
        if variables:  # `init` may have been told to leave collections out.
            check_rules(self, variables, recording)
        return output, variables

    def apply(
        self: nn.Module, variables: Mapping[str, Any], *args: object, **kwargs: object
    ) -> Any:
        is_whole = kwargs.get("method") is None
        with checking_run(self, variables, is_whole) as recording:
            result = base.apply(self, variables, *args, **kwargs)
        check_rules(self, variables, recording)
        return result

    def __reduce__(self: nn.Module) -> tuple[Any, ...]:
        added = rules[len(carried(base)) :]  # A user's subclass of a frozen class inherits some.
        requests = [(rule.request, prefix) for rule, prefix in added]
        return _unpickle, (base, requests, fields_of(self))

    overrides = (__post_init__, setup, init_with_output, apply, __reduce__)
    namespace: dict[str, Any] = {name: _intercepted(base, name) for name in _methods(base)}
    namespace |= {function.__name__: nn.nowrap(function) for function in overrides}
    namespace |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    # Keyword-only fields can come in any order; `__init__` is put back below.
    cls: Any = type(base)(base.__name__, (base,), namespace, kw_only=True)
    cls.__init__, cls.__eq__, cls.__hash__ = base.__init__, base.__eq__, base.__hash__
    cls._jbn_original, cls._jbn_rules = base, rules
    return cls


def _methods(cls: type) -> list[str]:
    """Names the methods through which a caller can reach the layers of a class of model.

    They are the methods that the user's class adds to `nn.Module`, and the `_ENTRY_POINTS`.
    """
    fields = {field.name for field in dataclasses.fields(cls)}
    methods = []
    for name in dir(cls):
        value = inspect.getattr_static(cls, name)
        is_users = not name.startswith("__") and not hasattr(nn.Module, name) and name not in fields
        if inspect.isfunction(value) and (is_users or name in _ENTRY_POINTS):
            methods.append(name)
    return methods


def _intercepted(base: type, name: str) -> Callable[..., Any]:
    """Returns a method that calls `base`'s method `name` with jbn's interceptor turned on.

    It looks the method up at each call, since an exporter may replace it for a while. It raises if
    the module's scope has lost its rules, which `nn.share_scope` causes.
    """

    @functools.wraps(getattr(base, name))
    def wrapper(self: nn.Module, /, *args: object, **kwargs: object) -> Any:
        if self.scope is not None and not _rules.bindings(self.scope):
            raise RuntimeError(
                f"This frozen or converted {type(self).__name__} was moved into its parent's scope "
                "by `nn.share_scope`, where its paths mean nothing. Freeze or convert the parent."
            )
        with intercepting():
            return getattr(base, name)(self, *args, **kwargs)

    return nn.nowrap(wrapper)


def _put_rules_in_force(module: nn.Module, scope: Scope, born_bound: bool) -> None:
    """Puts the rules of a module's class in force at the scope that it has just been given.

    It checks the new rules, stops the gradients of frozen parameters, and hands the rules to the
    children. `born_bound` tells that the module got its scope when it was made, not by adoption.
    """
    if flax.config.flax_return_frozendict:
        raise RuntimeError(
            "jbn's linen tools do not work under Flax's legacy flag `flax_return_frozendict`. Turn "
            "it off, and call `flax.core.freeze` on the variables where you need a `FrozenDict`."
        )
    in_force = {binding.rule for binding in _rules.bindings(scope)}
    is_child = isinstance(module.parent, nn.Module)
    # A copy that a model makes of itself or of a child is covered by the model's own paths.
    is_copy = born_bound and is_child
    added: list[Binding] = []
    for rule, prefix in carried(type(module)):
        is_parents_rule = bool(prefix) or is_copy
        if is_parents_rule and rule in in_force:
            continue
        added.append(Binding.of(rule, prefix, at=scope.path, classes={}, known=_each_path(scope)))
    own = [binding.rule for binding in added if not binding.prefix]
    if is_child:
        for rule in own:
            check_owns_fields(module, rule)
    enrol(scope, tuple(added))
    if not module.is_initializing() and any(scope.variables().values()):
        for rule in own:
            if rule not in in_force:
                check_globs(rule, scope.variables())
    if is_child and any(binding.rule.request.params for binding in added):
        note_frozen_child(module)
    _rules.note_class(module)
    stop_gradients(scope)
    _hand_down(module)


def _each_path(scope: Scope) -> Iterator[Path]:
    """Yields each variable's path from the scope down, without the name of its collection."""
    for tree in scope.variables().values():
        yield from flatten_dict(tree)


def _hand_down(module: nn.Module) -> None:
    """Puts a bound module's rules in force in each module that it holds, at any depth.

    Each child also becomes a subclass that carries the rules, since a caller can reach it directly,
    as in `bound.encoder(x)`.
    """
    bindings = _rules.bindings(module.scope)
    for child in held_modules(module):
        scope = child.scope
        assert scope is not None
        inherited = _rules.bindings(scope)
        enrol(scope, bindings)
        share = tuple(
            (binding.rule, binding.locate(scope.path)) for binding in _rules.bindings(scope)
        )
        object.__setattr__(child, "__class__", _subclass(original(type(child)), share))
        if _rules.bindings(scope) != inherited:
            stop_gradients(scope)
        _rules.note_class(child)
        _hand_down(child)
