"""Models that carry rules: subclasses, made on demand, with the name and fields of the original.

The name decides what linen calls a compact child, so the variable tree stays the same. The rules
belong to the class, so they survive `clone`, `bind` and the lifted transforms.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import flax
import flax.linen as nn
from flax.core import FrozenDict, Scope
from flax.traverse_util import flatten_dict

from jbn._selection import paths
from jbn.linen._scopes import rules as _rules
from jbn.linen._scopes.children import note_frozen_child
from jbn.linen._scopes.holding import stop_gradients
from jbn.linen._scopes.intercept import enrol, held_modules, intercepting, modules_in
from jbn.linen._scopes.rules import STATS, Binding, Path, Recording, Request, Rule, original

Model = TypeVar("Model", bound=nn.Module)
Carried: TypeAlias = tuple[tuple[Rule, Path], ...]
"""Rules, each with the path that it gives the module: empty, but for a child of its model."""

_ENTRY_POINTS = ("__call__", "__getattr__", "__dir__")
_CACHE_SIZE = 4096
_CHECKED = "_jbn_checked"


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
    if model.scope is None:
        fields = _fields(model)
        if request.tool in ("convert", "freeze"):
            rule = carried(cls)[-1][0]
            # Each module in the fields gets its share of the rule, for when it is used by itself.
            fields = _with_rules(fields, lambda rules, at: (*rules, (rule, at)), (), {})
        return cls(**fields, parent=model.parent)
    # A child that its parent has just made keeps its scope, and so its name.
    _check_owns_fields(model, carried(cls)[-1][0])
    if request.params:
        note_frozen_child(model)
    return cls(**_fields(model), parent=model.scope)


def without_freezing(model: Model) -> Model:
    """Returns an unbound model without the rules of `freeze`, in itself and in its fields."""

    def others(rules: Carried, _: Path) -> Carried:
        return tuple((rule, prefix) for rule, prefix in rules if rule.request.tool != "freeze")

    return _with_rules(model, others, (), {})


def _with_rules(
    value: Any,
    change: Callable[[Carried, Path], Carried],
    path: Path,
    done: dict[int, Any],
    key: str = "",
) -> Any:
    """Gives each unbound module in `value` the rules that `change` returns for its own and path."""
    if isinstance(value, nn.Module) and value.scope is None:
        if id(value) not in done:
            at = (*path, (flax.config.flax_preserve_adopted_names and value.name) or key)
            rules, base = change(carried(type(value)), at), original(type(value))
            # This copy keeps the identity by which linen knows a shared module.
            twin = done[id(value)] = object.__new__(_subclass(base, rules) if rules else base)
            vars(twin).update(vars(value) | _with_rules(_fields(value), change, at, done))
        return done[id(value)]
    if not any(modules_in(value)) or isinstance(value, nn.Module):
        return value
    names = (lambda k: f"{key}_{k}") if key else str
    if isinstance(value, Mapping):
        items = {k: _with_rules(v, change, path, done, names(k)) for k, v in value.items()}
        return FrozenDict(items) if isinstance(value, FrozenDict) else items
    if type(value) in (list, tuple):
        changed = (_with_rules(v, change, path, done, names(i)) for i, v in enumerate(value))
        return type(value)(changed)
    return value


def carried(cls: type) -> Carried:
    """Returns the rules of a class of model."""
    return getattr(cls, "_jbn_rules", ())


def _fields(module: nn.Module) -> dict[str, Any]:
    fields = dataclasses.fields(module)
    return {f.name: getattr(module, f.name) for f in fields if f.init and f.name != "parent"}


def _extend(cls: type, request: Request, prefix: Path) -> type:
    try:
        rule = _shared_rule(cls, request)
    except TypeError:  # an option is an array, or a predicate cannot be hashed
        rule = Rule(request)
    return _subclass(original(cls), (*carried(cls), (rule, prefix)))


@functools.lru_cache(_CACHE_SIZE)
def _shared_rule(cls: type, request: Request) -> Rule:
    return Rule(request)


def _unpickle(cls: type, requests: list[tuple[Request, Path]], fields: dict[str, Any]) -> nn.Module:
    for request, prefix in requests:
        cls = _extend(cls, request, prefix)
    return cls(**fields, parent=None)


@functools.lru_cache(_CACHE_SIZE)
def _subclass(base: Any, rules: Carried) -> type:
    def __post_init__(self: nn.Module) -> None:
        born_bound = not vars(self).get("_jbn_made")  # an adopted module gets here twice
        object.__setattr__(self, "_jbn_made", True)
        with intercepting():
            base.__post_init__(self)
        if self.scope is not None:
            _start(self, self.scope, born_bound)

    def setup(self: nn.Module) -> None:
        with intercepting():
            base.setup(self)
        _hand_down(self)

    def init_with_output(self: nn.Module, *args: object, **kwargs: object) -> Any:
        with _checking_run(self) as recording:
            output, variables = base.init_with_output(self, *args, **kwargs)
        if variables:  # `init` may have been told to leave collections out.
            _check_rules(self, variables, recording)
        return output, variables

    def apply(
        self: nn.Module, variables: Mapping[str, Any], *args: object, **kwargs: object
    ) -> Any:
        is_whole = kwargs.get("method") is None
        with _checking_run(self, variables, is_whole) as recording:
            result = base.apply(self, variables, *args, **kwargs)
        _check_rules(self, variables, recording)
        return result

    def __reduce__(self: nn.Module) -> tuple[Any, ...]:
        requests = [(rule.request, prefix) for rule, prefix in rules[len(carried(base)) :]]
        return _unpickle, (base, requests, _fields(self))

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
    """Returns the methods through which a caller can reach the layers of a model."""
    fields = {field.name for field in dataclasses.fields(cls)}
    methods = []
    for name in dir(cls):
        value = inspect.getattr_static(cls, name)
        ours = not name.startswith("__") and not hasattr(nn.Module, name) and name not in fields
        if inspect.isfunction(value) and (ours or name in _ENTRY_POINTS):
            methods.append(name)
    return methods


def _intercepted(base: type, name: str) -> Callable[..., Any]:
    """The method is looked up at each call, since an exporter may replace it for a while."""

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


def _own_rules(module: nn.Module) -> list[Rule]:
    found = (rule for rule, prefix in carried(type(module)) if not prefix)
    return [rule for rule in found if rule.request.tool in ("convert", "freeze")]


def _plainly_applies(rule: Rule, variables: Mapping[str, Any]) -> bool:
    """Whether the variables alone show that the rule has something to do."""
    found = _paths(variables, *["params"] * (rule.request.params is True), STATS)
    return not rule.selects.types and (rule.request.where == () or any(map(rule.selects, found)))


@contextlib.contextmanager
def _checking_run(
    module: nn.Module, variables: Mapping[str, Any] | None = None, is_whole: bool = True
) -> Iterator[Recording | None]:
    """Records the first whole run of this object, if only a run can show that its rules apply."""
    is_plain = variables is not None and all(
        _plainly_applies(r, variables) for r in _own_rules(module)
    )
    recording = Recording() if is_whole and not (is_plain or _CHECKED in vars(module)) else None
    with intercepting(), recording.running() if recording else contextlib.nullcontext():
        yield recording


def _check_rules(module: nn.Module, variables: Mapping[str, Any], run: Recording | None) -> None:
    """Raises if a glob or a type matches nothing, or a tool has nothing to do."""
    for rule in _own_rules(module):
        check_globs(rule, variables)
        if run is not None and rule.selects.types:
            classes = set().union(*run.classes.values())
            paths.check_types(classes, rule.request.where, "where")
            paths.check_types(classes, rule.request.exclude or (), "exclude")
        elif run is not None and not _plainly_applies(rule, variables):
            _check_found_norms(rule, run)
    if run is not None:
        vars(module)[_CHECKED] = True


def _start(module: nn.Module, scope: Scope, born_bound: bool) -> None:
    """Puts the rules of a module's class in force at the scope that it has just been given."""
    if flax.config.flax_return_frozendict:
        raise RuntimeError(
            "jbn's linen tools do not work under Flax's legacy flag `flax_return_frozendict`. Turn "
            "it off, and call `flax.core.freeze` on the variables where you need a `FrozenDict`."
        )
    in_force = {binding.rule for binding in _rules.bindings(scope)}
    # A copy that a model makes of itself or of a child is covered by the model's own paths.
    is_copy = born_bound and isinstance(module.parent, nn.Module)
    new = [(r, p) for r, p in carried(type(module)) if not (r in in_force and (p or is_copy))]
    added = tuple(Binding.of(rule, p, scope.path, {}, _each_path(scope)) for rule, p in new)
    own = [binding.rule for binding in added if not binding.prefix]
    for rule in own if isinstance(module.parent, nn.Module) else ():
        _check_owns_fields(module, rule)
    enrol(scope, added)
    if not module.is_initializing() and any(scope.variables().values()):
        for rule in (rule for rule in own if rule not in in_force):
            check_globs(rule, scope.variables())
    if isinstance(module.parent, nn.Module) and any(rule.request.params for rule, _ in new):
        note_frozen_child(module)
    _rules.note_class(module)
    stop_gradients(scope)
    _hand_down(module)


def _each_path(scope: Scope) -> Iterator[Path]:
    for tree in scope.variables().values():
        yield from flatten_dict(tree)


def _hand_down(module: nn.Module) -> None:
    """Gives the children their share of the rules, since a caller can reach them directly."""
    bindings = _rules.bindings(module.scope)
    for child in held_modules(module):
        scope = child.scope
        assert scope is not None
        inherited = _rules.bindings(scope)
        enrol(scope, bindings)
        share = tuple((a.rule, a.locate(scope.path)) for a in _rules.bindings(scope))
        object.__setattr__(child, "__class__", _subclass(original(type(child)), share))
        if _rules.bindings(scope) != inherited:
            stop_gradients(scope)
        _rules.note_class(child)
        _hand_down(child)


def _paths(variables: Mapping[str, Any], *collections: str) -> list[str]:
    trees = [variables.get(name, {}) for name in collections or variables]
    return [paths.join(path) for tree in trees for path in flatten_dict(tree)]


def _check_owns_fields(module: nn.Module, rule: Rule) -> None:
    """Raises if a rule names a field whose variables linen keeps under another module."""
    owned = {id(child) for child in held_modules(module)}
    for name, value in modules_in(_fields(module)):
        if value.scope is not None and id(value) not in owned and rule.selects(name):
            raise ValueError(
                f"`{rule.request.tool}` covers the field {name!r} of {type(module).__name__}, but "
                f"its variables belong to an outer module, at {paths.join(value.path)!r}. Use the "
                "tool on the outer module, or narrow `where`."
            )


def check_globs(rule: Rule, variables: Mapping[str, Any]) -> None:
    """Raises if one of the rule's globs matches none of the variables, or it selects nothing."""
    where, exclude = rule.request.where, rule.request.exclude
    if rule.selects.types:
        paths.check_globs(_paths(variables), where)
        paths.check_globs(_paths(variables), exclude or (), "exclude")
    elif where != () and (where != "*" or exclude is not None):
        paths.select(_paths(variables), where, exclude)


def _check_found_norms(rule: Rule, run: Recording) -> None:
    """Only a run can show a norm that keeps no statistics."""
    request, names = rule.request, ("scale", "bias", "mean", "var")
    if not any(rule.selects(paths.join((*path, name))) for path in run.norms for name in names):
        wanted = "parameter or batch norm" if request.params is True else "batch norm"
        raise ValueError(
            f"`{request.tool}` has nothing to do: `where={request.where!r}` covers no {wanted}."
        )
