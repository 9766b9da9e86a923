"""Raises if a rule of `convert` or `freeze` would do nothing, as with a misspelled glob.

The tools get a model without its variables, so the checks wait until it runs.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict

from jbn._selection import paths
from jbn.linen._scopes.intercept import fields_of, held_modules, intercepting, modules_in
from jbn.linen._scopes.rules import STATS, Recording, Rule, carried

_CHECKED = "_jbn_checked"


@contextlib.contextmanager
def checking_run(
    module: nn.Module, variables: Mapping[str, Any] | None = None, is_whole: bool = True
) -> Iterator[Recording | None]:
    """Runs the block under jbn's interceptor, and yields a recording of it if one is needed.

    One is needed to check rules that the `variables` alone cannot confirm. That is done once for
    each module object, in a run of the whole model (`is_whole`). Otherwise it yields None.
    """
    is_confirmed = variables is not None and all(
        _plainly_applies(rule, variables) for rule in _own_rules(module)
    )
    needs_recording = is_whole and not is_confirmed and _CHECKED not in vars(module)
    recording = Recording() if needs_recording else None
    recorded = contextlib.nullcontext() if recording is None else recording.running()
    with intercepting(), recorded:
        yield recording


def check_rules(module: nn.Module, variables: Mapping[str, Any], run: Recording | None) -> None:
    """Raises if a glob or a type in the module's rules matches nothing, or a rule has no effect.

    Without the recording of a `run`, only the globs can be checked. With one, the module is marked
    as checked, so that later runs need not be recorded.
    """
    for rule in _own_rules(module):
        check_globs(rule, variables)
        if run is None:
            continue
        if rule.selects.types:
            classes = set().union(*run.classes.values())
            paths.check_types(classes, rule.request.where, "where")
            paths.check_types(classes, rule.request.exclude or (), "exclude")
        elif not _plainly_applies(rule, variables):
            _check_found_norms(rule, run)
    if run is not None:
        vars(module)[_CHECKED] = True


def check_globs(rule: Rule, variables: Mapping[str, Any]) -> None:
    """Raises if one of the rule's globs matches none of the variables, or it selects nothing."""
    where, exclude = rule.request.where, rule.request.exclude
    if rule.selects.types:
        paths.check_globs(_paths(variables), where)
        paths.check_globs(_paths(variables), exclude or (), "exclude")
        return
    selects_all = where == "*" and exclude is None
    if where != () and not selects_all:
        paths.select(_paths(variables), where, exclude)  # It is called for the errors it raises.


def check_owns_fields(module: nn.Module, rule: Rule) -> None:
    """Raises if a rule names a field whose variables linen keeps under another module."""
    owned = {id(child) for child in held_modules(module)}
    for name, value in modules_in(fields_of(module)):
        if value.scope is not None and id(value) not in owned and rule.selects(name):
            raise ValueError(
                f"`{rule.request.tool}` covers the field {name!r} of {type(module).__name__}, but "
                f"its variables belong to an outer module, at {paths.join(value.path)!r}. Use the "
                "tool on the outer module, or narrow `where`."
            )


def _check_found_norms(rule: Rule, run: Recording) -> None:
    """Raises unless the rule selects one of the batch norms that ran in the recording.

    It is the last resort for a rule that selects no stored variable, because only a run can show a
    norm that keeps no statistics.
    """
    request = rule.request
    names = ("scale", "bias", "mean", "var")
    if not any(rule.selects(paths.join((*path, name))) for path in run.norms for name in names):
        wanted = "parameter or batch norm" if request.params is True else "batch norm"
        raise ValueError(
            f"`{request.tool}` has nothing to do: `where={request.where!r}` covers no {wanted}."
        )


def _own_rules(module: nn.Module) -> list[Rule]:
    """Returns the record of each call of `convert` or `freeze` that made this very module.

    Those tools return an instance of a subclass, which carries such rules. A rule with a path
    prefix came from an enclosing module, and is left out.
    """
    return [
        rule
        for rule, prefix in carried(type(module))
        if not prefix and rule.request.tool in ("convert", "freeze")
    ]


def _plainly_applies(rule: Rule, variables: Mapping[str, Any]) -> bool:
    """Tells whether the variables alone show that the rule is in order, so that no run need check.

    They do if it selects one of them, or if its `where` is empty on purpose. They never do for a
    rule with layer types, which only a run shows.
    """
    if rule.selects.types:
        return False
    collections = ("params", STATS) if rule.request.params is True else (STATS,)
    found = _paths(variables, *collections)
    return rule.request.where == () or any(rule.selects(path) for path in found)


def _paths(variables: Mapping[str, Any], *collections: str) -> list[str]:
    """Returns the paths, such as `bn/mean`, of the variables in these collections, or in all."""
    trees = [variables.get(name, {}) for name in collections or variables]
    return [paths.join(path) for tree in trees for path in flatten_dict(tree)]
