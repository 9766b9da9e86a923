"""This module works out which variables a linen model freezes, from what the user gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from jbn._selection import paths
from jbn.linen._scopes.children import unseen_frozen_children
from jbn.linen._scopes.inspection import parameters_in_call, set_up_all
from jbn.linen._scopes.rules import STATS, Binding, Path, Recording, Request, Rule
from jbn.linen._scopes.subclass import with_request

CALL = "`call=lambda model: model.init(key, x)`"


class FrozenVariables:
    """This class reads the rules of one model.

    `variables` and `call` are those of `skip_frozen`. `takes_call` names, for errors, the function
    to which the user gives them.
    """

    def __init__(
        self,
        model: nn.Module,
        variables: Mapping[str, Any] | None,
        call: Callable | None,
        takes_call: str,
    ) -> None:
        self._params = None if variables is None else _paths_in(variables, "params")
        self._statistics = None if variables is None else _paths_in(variables, STATS)
        self._others = [
            path
            for name in variables or {}
            for path in _paths_in(variables or {}, name)
            if name != "params"
        ]
        self._optimized = set(self._params or ())
        self._run, self._has_run, self._takes_call = Recording(), call is not None, takes_call
        model = with_request(model, Request("skip_frozen"))
        with self._run.running():
            jax.eval_shape(lambda: self._trace(call, model) if call else set_up_all(model))
        self._bindings = [b for b in self._run.bindings if b.rule.request.tool == "freeze"]

    def _trace(self, call: Callable[[nn.Module], object], model: nn.Module) -> None:
        """Runs the user's call, which shows the model's layers and parameters."""
        found = parameters_in_call(model, call)
        if not found:
            raise ValueError(f"`call` must run the model that it is handed, as in {CALL}.")
        self._params = self._params or found

    @property
    def has_parameters(self) -> bool:
        """Tells whether any rule is meant to freeze parameters."""
        return any(binding.rule.request.params for binding in self._bindings)

    def among(self, found: Sequence[Path]) -> list[bool]:
        """Tells whether each of these paths, which are those of the optimized tree, is frozen."""
        root = self._root(found)
        inner = {path[len(root) :]: path for path in found if path[: len(root)] == root}
        own = [path for path in inner if self._params is None or path in self._params]
        self._optimized.update(own)
        self.check_sees_all()
        frozen = {inner[path] for b in self._bindings for path in self._parameters_of(b, own)}
        return [path in frozen for path in found]

    def paths(self, rule: Rule | None = None) -> tuple[frozenset[Path], frozenset[Path]]:
        """Returns the parameters and the other variables that one rule freezes, or that all do."""
        parameters, others = set(), set()
        for binding in (b for b in self._bindings if rule in (None, b.rule)):
            parameters.update(self._parameters_of(binding, self._params or ()))
            if binding.rule.request.stats:
                others.update(self._selected(binding, self._others))
        # A norm's statistics are frozen together, if its mean or its variance is selected.
        norms = {path[:-1] for path in self._statistics or () if self._has_statistics(path[:-1])}
        chosen = {path[:-1] for path in others if path[-1] in ("mean", "var")} & norms
        others = {path for path in others if path[:-1] not in norms}
        others.update(path for path in self._others if path[:-1] in chosen)
        return frozenset(parameters), frozenset(others)

    def classes(self) -> set[type]:
        """Returns the classes of the layers that are known."""
        found = set().union(*self._run.classes.values())
        return found | {nn.BatchNorm} if self._statistics and not self._has_run else found

    def check_sees_all(self) -> None:
        """Raises if a run of the model has frozen a child that only `call` could have shown."""
        if self._has_run:
            return
        unseen = unseen_frozen_children(self._run.classes, self._optimized)
        if unseen:
            raise ValueError(
                f"A compact method freezes {paths.listed(map(paths.join, unseen))}, which the "
                "optimizer would go on decaying, since a compact layer exists only in a run. Pass "
                f"{CALL} to {self._takes_call}."
            )

    def _root(self, found: Sequence[Path]) -> Path:
        """Returns where the model's `params` are in the tree."""
        if self._params is None:
            return ("params",) if any(path[:1] == ("params",) for path in found) else ()
        if self._params.issuperset(found):
            return ()
        first, every = min(self._params), set(found)
        starts = {path[: -len(first)] for path in found if path[-len(first) :] == first}
        roots = [root for root in starts if every.issuperset(root + p for p in self._params)]
        if not roots:
            raise ValueError(
                "`skip_frozen` cannot find the model's `params` in the optimized tree."
            )
        if len(roots) > 1:
            raise ValueError(
                f"`skip_frozen` cannot tell which of {paths.listed(map(paths.join, roots))} holds "
                "the model's parameters. Give each a transformation of its own with "
                "`optax.partition`."
            )
        return roots[0]

    def _parameters_of(self, binding: Binding, own: Iterable[Path]) -> list[Path]:
        """Returns the parameters among `own` that the binding freezes."""
        which = binding.rule.request.params
        selected = self._selected(binding, own) if which else []
        if which is True:
            return selected
        affine = (path for path in selected if path[-1] in ("scale", "bias"))
        return [path for path in affine if self._is_a(path[:-1], nn.BatchNorm)]

    def _selected(self, given: Binding, found: Iterable[Path]) -> list[Path]:
        """Returns the paths that the binding's `where` covers and its `exclude` does not."""
        depth = len(given.at)
        under = [path for path in found if path[:depth] == given.at]
        known = (path[depth:] for path in under)
        binding = Binding.of(given.rule, given.prefix, given.at, self._run.classes, known)
        names = {path: paths.join(binding.locate(path)) for path in under}
        request, is_unsure = given.rule.request, self._params is None and not given.prefix
        if is_unsure:
            _check_globs(request, list(names.values()), given.at)

        def is_selected(path: Path) -> bool:
            def is_a(layer: str, cls: type) -> bool:
                # A key such as `WeightNorm`'s may have slashes, and names no layer.
                place = binding.place(layer)
                return place is not None and place == path[: len(place)] and self._is_a(place, cls)

            return binding.selection(names[path], is_a)

        selected = list(filter(is_selected, under))
        # A child's rule stays under the child's path, and a norm's parameters are the model's.
        if is_unsure and not given.at and request.params is True:
            _check_reaches_no_further(request, list(names.values()))
        return selected

    def _has_statistics(self, layer: Path) -> bool:
        """Tells whether the layer has a running mean and variance."""
        return {(*layer, "mean"), (*layer, "var")} <= (self._statistics or set())

    def _is_a(self, layer: Path, cls: type) -> bool:
        """Tells whether the layer is of that class, or raises if only a run could tell."""
        if self._has_run or layer in self._run.classes:
            return any(issubclass(found, cls) for found in self._run.classes.get(layer, ()))
        # Running statistics tell a batch norm, unless a rule does away with them.
        options = (option for b in self._run.bindings for option in b.rule.request.options)
        can_tell = cls is nn.BatchNorm and ("track_running_stats", False) not in options
        if can_tell and self._statistics is not None:
            return self._has_statistics(layer)
        remedy = f"`variables=` or {CALL}" if can_tell else CALL
        raise ValueError(
            f"jbn cannot tell whether {paths.join(layer)!r} is a {cls.__name__}, since a compact "
            f"layer exists only in a run. Pass {remedy} to {self._takes_call}."
        )


def _paths_in(variables: Mapping[str, Any], collection: str) -> set[Path]:
    """Returns the paths of the variables in one collection."""
    return set(flatten_dict(variables.get(collection, {})))


def _check_globs(request: Request, names: list[str], at: Path) -> None:
    """Raises if a glob matches nothing, since then the tree may not be the model's own."""

    def refuse(what: str) -> NoReturn:
        raise ValueError(
            f"{what} If the model's parameters lie inside a larger tree, or the glob names only "
            "statistics, pass `variables=` to `skip_frozen`."
        )

    if at and not names:
        refuse(f"The optimized tree has no {paths.join(at)!r}.")
    for argument, part in (("where", request.where), ("exclude", request.exclude or ())):
        for glob in paths.idle_globs(names, part, argument):
            refuse(paths.no_match(names, glob, argument))
        if callable(part) and not paths.items(part) and not any(map(paths.matcher(part), names)):
            refuse(f"`{argument}={part!r}` matches nothing.")


def _check_reaches_no_further(request: Request, names: list[str]) -> None:
    """Raises if the request could select a leaf that the user keeps beside the model's."""
    if request.exclude or paths.is_open_ended(request.where, names):
        raise ValueError(
            "The model was frozen with a wildcard, a predicate or `exclude`, which may also reach "
            "what you keep beside its parameters. Pass `variables=` to `skip_frozen`, with the "
            "model's own variables, to show which leaves are the model's."
        )
