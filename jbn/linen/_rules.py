"""What a model tool asked for, and how a layer deep inside the model finds out.

Compact layers exist only while a model runs, so a tool cannot edit them. It leaves a rule in the
flags of the model's scope instead. Flax hands flags down to children and through its lifted
transforms, and counts them in the cache key of `nn.jit`.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import flax.linen as nn
from flax.core import Scope

from jbn._weights import paths
from jbn._weights.paths import Where

Path: TypeAlias = tuple[str, ...]

STATS = "batch_stats"
_FLAG = "jbn"
_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of one call to a tool, as a value."""

    tool: Literal["convert", "freeze", "recalibrate", "diagnose"]
    where: Where = "*"
    exclude: Where | None = None
    params: bool | Literal["norms"] = False
    stats: bool = False
    options: tuple[tuple[str, Any], ...] = ()


class NormFacts(NamedTuple):
    """What the variables of a norm do not tell."""

    epsilon: Any
    frozen: bool


class Rule:
    """A request made of one class of model, and each layer as the last run showed it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.selects = paths.matcher(request.where, request.exclude)
        self.serial = next(_serials)
        self.layers: dict[Path, NormFacts | None] = {}  # None: not a batch norm

    def __hash__(self) -> int:
        # `nn.jit` keeps only the hash of its key, and an address can be used twice.
        return hash(self.serial)


class Anchor(NamedTuple):
    """A rule in force from the scope at `at` down. The rule calls that scope `prefix`."""

    rule: Rule
    prefix: Path
    at: Path

    def locate(self, path: Path) -> Path:
        """Returns a scope's path as the rule's model would write it."""
        return self.prefix + path[len(self.at) :]

    def selects(self, path: Path, *names: str) -> bool:
        """Whether the rule covers any of the named variables of the scope at `path`."""
        return any(self.rule.selects(paths.join((*self.locate(path), name))) for name in names)


class _Flag:
    """Flax takes tuples and dataclasses apart to hash them; this it hashes whole."""

    def __init__(self, anchors: tuple[Anchor, ...], path: Path) -> None:
        # Flax's key has no path, so a frozen block would share its trace with a twin that trains.
        self.anchors, self.path = anchors, path

    def __hash__(self) -> int:
        return hash((self.anchors, self.path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Flag) and vars(self) == vars(other)


def anchors(scope: Scope | None) -> tuple[Anchor, ...]:
    """Returns the rules in force at `scope`. A later one overrides an earlier one."""
    flag = None if scope is None else scope.get_flag(_FLAG, None)
    return () if flag is None else flag.anchors


def add_anchors(scope: Scope, added: Iterable[Anchor] = ()) -> None:
    """Puts more rules in force at `scope`, and at the scopes made from it afterwards."""
    unique = {(a.rule, a.locate(scope.path)): a for a in (*anchors(scope), *added)}
    ordered = sorted(unique.values(), key=lambda a: (len(a.locate(scope.path)), a.rule.serial))
    scope.flags = scope.flags.copy({_FLAG: _Flag(tuple(ordered), scope.path)})


@dataclasses.dataclass
class Orders:
    """What all the rules in force ask of one norm."""

    converted: bool = False
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    frozen_params: set[str] = dataclasses.field(default_factory=set)
    frozen_stats: bool = False
    survey: str | None = None  # "recalibrate" or "diagnose"


def orders_for(norm: nn.BatchNorm) -> Orders:
    """Sums up the rules in force at a bound norm."""
    orders = Orders()
    params = ["scale"] * norm.use_scale + ["bias"] * norm.use_bias
    for anchor in anchors(norm.scope):
        request = anchor.rule.request
        if request.tool == "freeze":
            if request.params == "norms":
                orders.frozen_params |= {name for name in params if anchor.selects(norm.path, name)}
            orders.frozen_stats |= request.stats and anchor.selects(norm.path, "mean", "var")
        elif request.tool != "convert":
            orders.converted, orders.survey = True, request.tool
        elif anchor.selects(norm.path, "mean", "var", *params):
            orders.converted = True
            orders.options.update(request.options)
    orders.converted |= orders.frozen_stats or bool(orders.frozen_params)
    return orders


def record_norm(norm: nn.BatchNorm, orders: Orders) -> None:
    """Tells the rules in force that a norm is running, through Flax's call or jbn's."""
    facts = NormFacts(orders.options.get("epsilon", norm.epsilon), orders.frozen_stats)
    for anchor in anchors(norm.scope):
        anchor.rule.layers[anchor.locate(norm.path)] = facts
    object.__setattr__(norm, "_jbn_recorded", True)


def record_other(module: nn.Module) -> None:
    """Tells the rules in force that a layer that is no batch norm is running."""
    for anchor in anchors(module.scope):
        anchor.rule.layers[anchor.locate(module.path)] = None


def was_recorded(norm: nn.BatchNorm) -> bool:
    """Whether `record_norm` has seen this instance."""
    return "_jbn_recorded" in vars(norm)


def flatten(tree: Mapping[str, Any], prefix: Path = ()) -> dict[Path, Any]:
    """Returns the variables of one collection by path. A box of metadata is one variable."""
    flat = {}
    for name, value in tree.items():
        path = (*prefix, name)
        flat |= flatten(value, path) if isinstance(value, Mapping) else {path: value}
    return flat
