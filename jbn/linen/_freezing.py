"""Holds what a `TrainState` has frozen, and derives its model and optimizer from that."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import optax
from flax.traverse_util import flatten_dict

from jbn._selection import paths
from jbn._selection.foreign import ADVICE
from jbn._stages.staged import Staged
from jbn.linen._convert import freeze
from jbn.linen._frozen_variables import FrozenVariables
from jbn.linen._optimizer import skipping
from jbn.linen._scopes.checks import check_globs
from jbn.linen._scopes.rules import STATS, Path, carried
from jbn.linen._scopes.subclass import without_freezing

_TAKES_CALL = "`TrainState.create`"


@dataclasses.dataclass(frozen=True)
class _OneOf:
    """Selects exactly the paths in `names`. Unlike a lambda, it compares by value and pickles."""

    names: frozenset[str]

    def __call__(self, path: str) -> bool:
        return path in self.names


@dataclasses.dataclass(frozen=True)
class Freezing:
    """Holds what is frozen, as a static field of a train state. Equal calls give equal values.

    Attributes:
        model: The frozen model.
        params: The paths of its frozen parameters.
        others: The paths of its frozen statistics, in any collection.
        collections: The names of all its collections.
        call: The argument of `TrainState.create`.
        check: Raises if a run has shown more frozen parameters than `params`.
    """

    model: nn.Module
    params: frozenset[Path]
    others: frozenset[Path]
    collections: tuple[str, ...]
    call: Callable[[nn.Module], object] | None = dataclasses.field(compare=False)
    check: Callable[[], None] = dataclasses.field(compare=False, repr=False)

    def __hash__(self) -> int:
        return hash(type(self.model))  # The model's fields need not be hashable.

    @classmethod
    def of(cls, model: nn.Module, variables: Mapping[str, Any], call: Callable | None) -> Self:
        """Returns the record of what is frozen in `model`, which has these variables."""
        frozen = FrozenVariables(model, variables, call, _TAKES_CALL)
        frozen.check_sees_all()
        params, others = frozen.paths()
        return cls(
            model=model,
            params=params,
            others=others,
            collections=tuple(sorted(variables)),
            call=call,
            check=frozen.check_sees_all,
        )

    def with_more(self, variables: Mapping[str, Any], **selection: Any) -> Self:
        """Returns a freezing that also covers `selection`, the arguments of `TrainState.freeze`."""
        params, others = self._select(variables, selection)
        if not (params or others or paths.is_empty(selection["where"])):
            arguments = ", ".join(f"`{name}={value!r}`" for name, value in selection.items())
            raise ValueError(f"`freeze` found nothing to freeze with {arguments}. {ADVICE}")
        return self._with_exactly(variables, self.params | params, self.others | others)

    def with_less(self, variables: Mapping[str, Any], **selection: Any) -> Self:
        """Returns a freezing without `selection`, the arguments of `TrainState.unfreeze`."""
        params, others = self._select(variables, selection)
        new = self._with_exactly(variables, self.params - params, self.others - others)
        stuck = (new.params & params) | (new.others & others)
        if stuck:
            raise ValueError(
                f"`unfreeze` cannot reach {paths.listed(map(paths.join, stuck))}, which the "
                "model's own `setup` or compact method freezes. Name it in `exclude`, or take "
                "that call out of the model and use `state.freeze`."
            )
        return new

    def _select(
        self, variables: Mapping[str, Any], selection: Mapping[str, Any]
    ) -> tuple[frozenset[Path], frozenset[Path]]:
        """Returns the paths of the parameters, and of the other variables, that `selection` covers.

        `selection` has the arguments of `freeze`. They are tried on the unfrozen model, and raise
        if a glob or a type matches nothing.
        """
        marked = freeze(without_freezing(self.model), **selection)
        rule, _ = carried(type(marked))[-1]
        check_globs(rule, variables)
        frozen = FrozenVariables(marked, variables, self.call, _TAKES_CALL)
        found = frozen.paths(rule)
        paths.check_types(frozen.classes(), rule.request.where, "where")
        paths.check_types(frozen.classes(), rule.request.exclude or (), "exclude")
        return found

    def _with_exactly(
        self, variables: Mapping[str, Any], params: frozenset[Path], others: frozenset[Path]
    ) -> Self:
        """Returns a freezing whose model has one rule, for these paths, in place of earlier rules.

        What the model's own `setup` or compact method freezes stays frozen as well.
        """
        if (params, others) == (self.params, self.others):
            return self
        model = without_freezing(self.model)
        # `freeze` refuses a selection that has neither a parameter nor a running statistic.
        has_statistics = not others.isdisjoint(flatten_dict(variables.get(STATS, {})))
        if params or has_statistics:
            where = _OneOf(frozenset(map(paths.join, params | others)))
            model = freeze(model, where, params=bool(params), stats=bool(others))
        return self.of(model, variables, self.call)


@dataclasses.dataclass(frozen=True)
class Apply:
    """Calls the frozen model's `apply`. Unlike that bound method, it compares by value."""

    freezing: Freezing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.freezing.model.apply(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Skipping:
    """Runs the transformation `tx` without the `frozen` parameters. It compares by value."""

    tx: optax.GradientTransformation | Staged
    frozen: frozenset[Path]

    def _masked(self) -> optax.GradientTransformationExtraArgs:
        """Returns an optax transformation that applies `tx` to all but the frozen parameters."""
        return skipping(self.tx, lambda found: [path in self.frozen for path in found])

    def init(self, params: optax.Params) -> optax.OptState:
        """Returns a fresh state, in the layout of `skip_frozen`."""
        return self._masked().init(params)

    def update(self, *args: Any, **kwargs: Any) -> tuple[optax.Updates, optax.OptState]:
        """Returns the updates and the new state, as any optax transformation does."""
        return self._masked().update(*args, **kwargs)
