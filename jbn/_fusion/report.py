"""What `fuse` does with each norm, in words."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jbn._core.norm import Inputs
from jbn._fusion import costs, pointwise
from jbn._fusion.graph import Graph
from jbn._fusion.match import Match
from jbn._jaxpr.equations import Atom, type_of, variables
from jbn._kernels import machines, table
from jbn._text import as_columns


@dataclasses.dataclass(frozen=True)
class Row:
    """One call of a norm.

    Attributes:
        name: The path of its variables among the arguments, or else its named scope.
        shape: Of its input.
        residual: Whether it adds a residual.
        activation: The name of the function that it applies, or None.
        product: `"folded"`, `"folded while tracing"`, `"input statistics"`, or None if the
            convolution or matrix product in front stays as it is.
        only_on: `"gpu"` or `"cpu"` if that rewrite pays on one of the two alone.
        pooling: Whether it takes in the max pooling after it.
        reasons: Why more was not fused.
        foreign: The norm is not jbn's. It keeps its own arithmetic, and its faults on bad batches.
    """

    name: str
    shape: tuple[int, ...]
    residual: bool = False
    activation: str | None = None
    product: str | None = None
    only_on: str | None = None
    pooling: bool = False
    reasons: tuple[str, ...] = ()
    foreign: bool = False

    @property
    def fused(self) -> str:
        """All that was fused, in a few words."""
        where = f" (on a {self.only_on.upper()})" if self.only_on else ""
        parts = (
            self.product and self.product + where,
            self.residual and "residual",
            self.activation,
            self.pooling and "max pooling",
        )
        return ", ".join(part for part in parts if part) or "nothing"


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """What `explain` returns: a row for each call of a norm, in order. It prints as a table.

    Each row has a `name`, a `shape`, and these facts: `residual`, `activation`, `product`,
    `only_on` and `pooling` say what was fused, `fused` puts that in words, and `reasons` says why
    no more was. `foreign` marks a norm that is not jbn's, and so has no guard against bad batches.
    """

    rows: tuple[Row, ...]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __repr__(self) -> str:
        cells = [
            [
                (row.name or f"#{i}") + "*" * row.foreign,
                "x".join(map(str, row.shape)),
                row.fused,
                "; ".join(row.reasons),
            ]
            for i, row in enumerate(self.rows)
        ]
        text = as_columns(["norm", "input", "fused", "why not more"], cells, numeric=())
        note = "\n* Not jbn's: it keeps its own arithmetic, and has no guard against bad batches."
        return text + note * any(row.foreign for row in self.rows)


def origin(graph: Graph, names: Mapping[Var, str], atom: Atom | None) -> str:
    """The name of the input that the value is, but for casts and the like."""
    while atom is not None and (eqn := graph.maker(atom)) and len(eqn.invars) == 1:
        atom = eqn.invars[0]
    return names.get(atom, "") if isinstance(atom, Var) else ""


def row_for(match: Match, graph: Graph, names: Mapping[Var, str]) -> Row:
    """The row for a match."""
    inputs, activation = match.inputs, match.plan.output.activation
    paths = (origin(graph, names, atom) for atom in inputs.vectors)
    name = next(filter(None, (path.rpartition("/")[0] for path in paths)), _scope(match.eqn))
    product, only_on, reasons = None, None, list(match.reasons)
    if match.constants:
        product = "folded while tracing"
    elif site := match.site:
        here = table.machine_for(match.plan.output.kernel)
        on_gpu = costs.pays(here if here.is_gpu else machines.SOME_GPU, site)
        on_cpu = costs.pays(machines.CPU, site)
        if on_gpu or on_cpu:
            product = "folded" if site.fixed else "input statistics"
        else:
            reasons.append(_why_it_does_not_pay(site))
        if on_gpu != on_cpu:
            only_on = "gpu" if on_gpu else "cpu"
        if product == "folded" and not site.rounds_on(here) and _may_learn(graph, inputs):
            reasons.append("a gradient that reaches its scale is not folded, in full float32")
    return Row(
        name,
        type_of(match.eqn.outvars[0]).shape,
        inputs.residual is not None,
        activation and activation.name,
        product,
        only_on,
        match.plan.window is not None,
        tuple(reasons),
        bool(match.plan.formula and match.plan.formula.is_foreign),
    )


def _why_it_does_not_pay(site: costs.Site) -> str:
    cards = map(machines.as_configured, machines.CARDS.values())
    names = [card.name.upper() for card in cards if costs.pays(card, site)]
    if names:
        return f"rewriting the product in front pays only on these cards: {', '.join(names)}"
    if not site.fixed and not site.is_narrow:
        return f"{pointwise.NEEDS_ROUNDING}, and in TF32 they would not pay here"
    return "rewriting the product in front would cost more than it saves"


def _may_learn(graph: Graph, inputs: Inputs) -> bool:
    """Whether a gradient could reach the scale from an argument of the function."""
    vectors: list[Any] = [atom for atom in (inputs.scale, *inputs.operands) if atom is not None]

    def is_held(var: Var) -> bool:
        return (eqn := graph.maker(var)) is not None and eqn.primitive.name == "stop_gradient"

    read = [*vectors, *(atom for eqn in graph.behind(vectors, is_held) for atom in eqn.invars)]
    return not set(graph.inputs).isdisjoint(variables(read))


def row_left(eqn: JaxprEqn, reason: str, *, foreign: bool = False) -> Row:
    """The row for a norm that is left as it is, from one of its equations."""
    return Row(_scope(eqn), type_of(eqn.outvars[0]).shape, reasons=(reason,), foreign=foreign)


def _scope(eqn: JaxprEqn) -> str:
    return str(eqn.source_info.name_stack)
