"""Running a jaxpr with each norm replaced by its match."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn, Var

from jbn._core import norm_primitive
from jbn._core.moments import MOMENTS, plain_moments
from jbn._core.norm import normalize
from jbn._core.norm_primitive import NORM
from jbn._fusion import convolutions, foreign, report, rewrite
from jbn._fusion import match as matching
from jbn._fusion.graph import Graph
from jbn._fusion.match import Match
from jbn._jaxpr import equations, evaluation
from jbn._jaxpr.evaluation import Values

Step: TypeAlias = JaxprEqn | Match
Listener: TypeAlias = Callable[[report.Row], None]


def holds_norm(eqns: Iterable[JaxprEqn]) -> bool:
    """Whether one of the equations calls one of jbn's norms or `moments`, at any depth."""
    return any(
        eqn.primitive in (NORM, MOMENTS) or norm_primitive.reason_left(eqn) is not None
        for eqn in equations.walk(eqns)
    )


def evaluate(
    graph: Graph,
    arguments: Sequence[Any],
    input_statistics: bool,
    names: Sequence[str] = (),
    tell: Listener | None = None,
) -> list[Any]:
    """The jaxpr's outputs. `tell` gets a row for each norm, named after the inputs' `names`."""
    values: Values = graph.closed | dict(zip(graph.inputs, arguments, strict=True))
    # A body's last inputs are its equation's last operands, whatever comes before them.
    named = dict(zip(graph.inputs[::-1], names[::-1], strict=False))
    rows: dict[JaxprEqn, list[report.Row]] = collections.defaultdict(list)
    for eqn, reason in foreign.recognize(graph).items():
        rows[eqn].append(report.row_left(eqn, reason, foreign=True))
    matches = matching.find_all(graph, input_statistics)

    def rule(step: Step, *operands: Any) -> Sequence[Any]:
        if not isinstance(step, Match):
            listener = tell and rows[step].append
            return _bind(step, list(operands), graph, input_statistics, named, listener)
        if tell:
            rows[step.eqn].append(report.row_for(step, graph, named))
        return _run(step, operands)

    # A report has a row for each norm, even if nothing uses its results.
    wanted = [*graph.outputs, *(match.outvars[0] for match in matches if tell)]
    results = evaluation.run(
        evaluation.needed(_in_order(graph, matches), wanted), values, graph.outputs, rule
    )
    if tell:  # In the order of the calls, although a norm may have waited for its residual.
        for row in (row for eqn in graph.eqns for row in rows[eqn]):
            tell(row)
    return results


def _bind(
    eqn: JaxprEqn,
    operands: list[Any],
    graph: Graph,
    input_statistics: bool,
    named: dict[Var, str],
    tell: Listener | None,
) -> Sequence[Any]:
    if (reason := norm_primitive.reason_left(eqn)) is not None:
        if tell:
            tell(report.row_left(eqn, reason))
        return operands
    if eqn.primitive is MOMENTS:
        with equations.named_as(eqn), eqn.ctx.manager:
            return plain_moments(*operands, **eqn.params)
    if not holds_norm([eqn]) and not foreign.is_inside(eqn):
        return convolutions.present_rule()(eqn, *operands)
    names = [report.origin(graph, named, atom) for atom in eqn.invars] if tell else []

    def inner(body: Any, *arguments: object) -> list[Any]:
        inside = Graph(body, _brings_no_constant)
        inside.takes_constants = False
        return evaluate(inside, arguments, input_statistics, names, tell)

    return equations.bind_with(inner, eqn, *operands)


def _brings_no_constant(eqn: JaxprEqn) -> bool:
    return equations.is_plain_call(eqn) and not eqn.params["jaxpr"].consts


def _run(match: Match, operands: Sequence[Any]) -> list[Any]:
    first, second = jax.tree.structure(match.arguments).unflatten(operands)
    with equations.named_as(match.eqn), match.eqn.ctx.manager:
        if match.recipe is None:
            results = normalize(match.plan, second)
        elif match.constants:
            results = rewrite.folded(match.recipe, *match.constants, first, second)
        else:
            results = rewrite.rewritten(match.recipe, first, second)
    return jax.tree.leaves(results)


def _in_order(graph: Graph, matches: list[Match]) -> list[Step]:
    """The matches among the equations. Those that a match makes redundant are still there."""
    given = {var for match in matches for var in (*match.outvars, *match.eqn.outvars)}
    given |= {var for match in matches for eqn in match.delayed for var in eqn.outvars}
    slots: list[list[Step]] = [[eqn] if given.isdisjoint(eqn.outvars) else [] for eqn in graph.eqns]
    # An earlier norm may be waiting here for this place's own norm, which is its residual.
    for match in reversed(matches):
        slots[match.place] += [match, *match.delayed]
    return [step for slot in slots for step in slot]
