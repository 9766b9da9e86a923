"""Holds what a model tool asked for, and tells a layer deep inside the model about it.

Compact layers exist only while a model runs, so a tool cannot edit them. It leaves a rule in the
flags of the model's scope instead. Flax hands flags down to children and through its lifted
transforms, and counts them in the cache key of `nn.jit`.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import flax.linen as nn
from flax.core import Scope

from jbn._compat.jax_versions import current_trace
from jbn._layer.options import ADDED_OPTIONS, CONVERT_OPTIONS, needs_count
from jbn._layer.step import Tool
from jbn._selection import paths
from jbn._selection.leaves import is_instance
from jbn._selection.paths import Where

Path: TypeAlias = tuple[str, ...]

STATS = "batch_stats"
_FLAG, _TRACE = "jbn", "_jbn_trace"
# Hashes for what goes into the key of `nn.jit`, which keeps only a hash. An address can recur.
_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds the arguments of one call to a tool, and compares by value."""

    tool: Literal["convert", "freeze", "recalibrate", "diagnose", "skip_frozen"]
    where: Where = "*"
    exclude: Where | None = None
    params: bool | Literal["norms"] = False
    stats: bool = False
    options: tuple[tuple[str, Any], ...] = ()


class Rule:
    """Holds a request made of one class of model. Equal models share it, so it never changes."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.selects = paths.Selection(request.where, request.exclude)
        self.serial = next(_serials)

    def __hash__(self) -> int:
        return self.serial


Carried: TypeAlias = tuple[tuple[Rule, Path], ...]
"""Holds a class's rules, each with the module's path in the model that the tool was given."""

Classes: TypeAlias = dict[Path, set[type]]
"""Holds the classes of a model's layers, by path. `nn.share_scope` puts several at one path."""


@dataclasses.dataclass(frozen=True)
class Binding:
    """Puts a rule in force for one scope and for all the scopes below it.

    Attributes:
        prefix: The path of that scope as the rule's globs spell it. It is empty for the model that
            the tool was given, and longer for one of its children that is used by itself.
        at: The path of that scope in the running model.
        classes: The classes of the layers that have begun to run under the rule. A variable's
            owners are among them.
        selection: The rule's test, for these variables: a glob may be the very name of one.
    """

    rule: Rule
    prefix: Path
    at: Path
    classes: Classes = dataclasses.field(compare=False)
    selection: paths.Selection = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls, rule: Rule, prefix: Path, at: Path, classes: Classes, known: Iterable[Path]
    ) -> "Binding":
        """Returns a binding for a scope whose variables have the `known` paths, from `at` on."""
        names = (paths.join((*prefix, *path)) for path in known)
        selection = paths.Selection(rule.request.where, rule.request.exclude, names)
        return cls(rule=rule, prefix=prefix, at=at, classes=classes, selection=selection)

    def place(self, layer: str) -> Path | None:
        """Returns the running model's path for the layer that the rule calls `layer`.

        It undoes `locate`, and returns None for a layer above the binding's scope.
        """
        parts = tuple(layer.split("/")) if layer else ()
        if len(parts) < len(self.prefix):
            return None
        return self.at + parts[len(self.prefix) :]

    def is_a(self, layer: str, cls: type) -> bool:
        """Tells whether the layer that the rule calls `layer` has shown itself to be a `cls`."""
        path = self.place(layer)
        if path is None:
            return False
        return any(issubclass(found, cls) for found in self.classes.get(path, ()))

    def locate(self, path: Path) -> Path:
        """Returns a scope's path as the rule's globs spell it: with `prefix` in place of `at`."""
        return self.prefix + path[len(self.at) :]

    def selects(self, path: Path, *names: str) -> bool:
        """Tells whether the rule covers any of the named variables of the scope at `path`."""
        layer = self.locate(path)
        return any(self.selection(paths.join((*layer, name)), self.is_a) for name in names)


class NormFacts(NamedTuple):
    """Holds the settings of a norm that cannot be read from its variables."""

    epsilon: float
    frozen: bool
    updates: bool = True
    counts: bool = False


class Recording:
    """Collects a model's layers, norms and rules during a run, when its compact layers exist."""

    def __init__(self) -> None:
        self.classes: Classes = {}
        self.norms: dict[Path, NormFacts] = {}
        self.bindings: dict[Binding, None] = {}
        self._serial = next(_serials)

    def __hash__(self) -> int:
        return self._serial

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Records the layers that run inside the block."""
        token = _recordings.set((*_recordings.get(), self))
        try:
            yield
        finally:
            _recordings.reset(token)


_recordings = contextvars.ContextVar[tuple[Recording, ...]]("jbn_recordings", default=())


class _Flag:
    """Holds the rules in force at one scope, as an entry in the scope's flags.

    It is a plain class because Flax takes tuples and dataclasses apart to hash them.
    """

    def __init__(self, bindings: tuple[Binding, ...], path: Path) -> None:
        # Flax's key has no path, so a frozen block would share its trace with a twin that trains.
        self.bindings, self.path = bindings, path
        # A trace from an earlier run would hide its layers from the recording.
        self.recordings = _recordings.get()

    def __hash__(self) -> int:
        return hash((self.bindings, self.path, self.recordings))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Flag) and vars(self) == vars(other)


def bindings(scope: Scope | None) -> tuple[Binding, ...]:
    """Returns the rules in force at `scope`. A later one overrides an earlier one."""
    flag = None if scope is None else scope.get_flag(_FLAG, None)
    return () if flag is None else flag.bindings


def note_trace(scope: Scope, parent: Scope | None) -> None:
    """Notes on the scope the JAX trace of its variables: its parent's, or else the current one."""
    setattr(scope, _TRACE, getattr(parent, _TRACE, current_trace()))


def is_closed_over(module: nn.Module) -> bool:
    """Tells whether the module runs under a JAX transform that Flax has not lifted it through."""
    return getattr(module.scope, _TRACE, current_trace()) != current_trace()


def add_bindings(scope: Scope, added: Iterable[Binding] = ()) -> None:
    """Puts more rules in force at `scope`, and at the scopes made from it afterwards."""
    unique = {
        (binding.rule, binding.locate(scope.path)): binding
        for binding in (*bindings(scope), *added)
    }
    # Later ones override: an outer model's rules come after a child's, and newer after older.
    ordered = sorted(
        unique.values(), key=lambda binding: (len(binding.locate(scope.path)), binding.rule.serial)
    )
    scope.flags = scope.flags.copy({_FLAG: _Flag(tuple(ordered), scope.path)})


@dataclasses.dataclass
class Orders:
    """Holds what all the rules in force ask of one norm.

    Attributes:
        converted: Whether the norm must run jbn's call, even if it is Flax's layer.
        options: The settings that `convert` gave it.
        frozen_params: Its parameters that `freeze(params="norms")` covers.
        frozen_stats: Whether it uses its running statistics and keeps them.
        observer: The tool that is running the model, if any.
    """

    converted: bool = False
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    frozen_params: set[str] = dataclasses.field(default_factory=set)
    frozen_stats: bool = False
    observer: Tool | None = None


def orders_for(norm: nn.BatchNorm) -> Orders:
    """Sums up the rules in force at a bound norm."""
    orders = Orders()
    params = [name for name in ("scale", "bias") if getattr(norm, f"use_{name}")]
    for binding in bindings(norm.scope):
        request = binding.rule.request
        if request.tool == "freeze":
            if request.params == "norms":
                orders.frozen_params |= {
                    name for name in params if binding.selects(norm.path, name)
                }
            if request.stats and binding.selects(norm.path, "mean", "var"):
                orders.frozen_stats = True
        elif request.tool in ("recalibrate", "diagnose"):
            orders.converted = True
            orders.observer = request.tool
        elif request.tool == "convert" and binding.selects(norm.path, "mean", "var", *params):
            orders.converted = True
            orders.options.update(request.options)
    if orders.frozen_stats or orders.frozen_params:
        orders.converted = True  # Flax's own call cannot freeze anything.
    return orders


def settings_of(norm: nn.BatchNorm, orders: Orders) -> dict[str, Any]:
    """Returns each option of `convert`: from the rules, or else the norm, or else its default."""
    # A subclass of Flax's layer may have an `activation` of its own, which is not ours to apply.
    is_ours = is_instance(norm, "jbn.linen", "BatchNorm")
    names = [name for name in CONVERT_OPTIONS if is_ours or name not in ADDED_OPTIONS]
    own = {name: getattr(norm, name) for name in names}
    return {**ADDED_OPTIONS, **own, **orders.options}


def original(cls: type) -> type:
    """Returns the class that a frozen or converted model had before, or else `cls` itself."""
    return vars(cls).get("_jbn_original", cls)


def carried(cls: type) -> Carried:
    """Returns the rules of a class of model."""
    return getattr(cls, "_jbn_rules", ())


def note_class(module: nn.Module) -> None:
    """Tells the rules in force, and any recording, the class of a bound module."""
    in_force = bindings(module.scope)
    for listener in (*in_force, *_recordings.get()):
        listener.classes.setdefault(module.path, set()).add(original(type(module)))
    for recording in _recordings.get():
        recording.bindings.update(dict.fromkeys(in_force))


def record(norm: nn.BatchNorm, orders: Orders) -> None:
    """Marks a bound layer as having run as a batch norm, and tells any recording its settings."""
    settings = settings_of(norm, orders)
    facts = NormFacts(
        epsilon=settings["epsilon"],
        frozen=orders.frozen_stats,
        updates=settings["update_stats"],
        counts=needs_count(settings),
    )
    object.__setattr__(norm, "_jbn_recorded", True)
    for recording in _recordings.get():
        recording.norms[norm.path] = facts


def was_recorded(norm: nn.BatchNorm) -> bool:
    """Tells whether `record` has seen this instance run as a batch norm."""
    return "_jbn_recorded" in vars(norm)
