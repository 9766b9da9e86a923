"""Deciding what becomes of each norm in a jaxpr."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jbn._core.norm import Plan, is_conditional
from jbn._core.norm_primitive import NORM
from jbn._fusion import convolutions, costs, epilogues, pointwise, producers, rewrite
from jbn._fusion.epilogues import NotTaken
from jbn._fusion.graph import Graph
from jbn._fusion.producers import NoProducer, Producer
from jbn._fusion.rewrite import Operands, Recipe
from jbn._jaxpr.equations import Atom, type_of, variables
from jbn._jaxpr.evaluation import Snippet
from jbn._kernels import table
from jbn._kernels.machines import Machine


@dataclasses.dataclass
class Match:
    """A norm with all that it takes in. `inputs` and `operands` hold atoms in place of arrays.

    Attributes:
        outvars: The values that it gives: its output, then any statistics.
        place: The position in the jaxpr after which it can run.
        delayed: Equations that must move to after it.
        site: Set if the product in front can be rewritten where that pays.
        recipe: Set if the product is rewritten.
        constants: The kernel and the shift, if they were folded while tracing.
        reasons: Why more was not done.
    """

    eqn: JaxprEqn
    plan: Plan
    inputs: Any
    outvars: list[Var]
    place: int
    delayed: list[JaxprEqn] = dataclasses.field(default_factory=list)
    site: costs.Site | None = None
    recipe: Recipe | None = None
    operands: Any = None
    constants: tuple[Any, Any] | None = None
    reasons: list[str] = dataclasses.field(default_factory=list)

    effects = ()

    @property
    def invars(self) -> list[Atom]:
        """The atoms that it reads."""
        return jax.tree.leaves(self.arguments)

    @property
    def arguments(self) -> Any:
        """The same, as a tree."""
        if self.constants:
            return self.operands.others, self.inputs.residual
        return self.operands, self.inputs


def find_all(graph: Graph, input_statistics: bool) -> list[Match]:
    """A match for each norm, in order."""
    matches, sums = [], set()
    # Of two norms that meet in a sum, the later takes it, since its residual is there already.
    for eqn in reversed([eqn for eqn in graph.eqns if eqn.primitive is NORM]):
        inputs = jax.tree.unflatten(eqn.params["tree"], eqn.invars)
        place = graph.place(eqn.outvars[0])
        match = Match(eqn, eqn.params["plan"], inputs, list(eqn.outvars), place)
        matches.append(match)
        if match.plan.dtype.kind == "c":
            match.reasons.append("its values are complex")
            continue
        allowed = input_statistics and eqn.params["input_statistics"]
        take_producer = functools.partial(_take_producer, input_statistics=allowed)
        for step in (_take_sum, _take_activation, _take_pooling, take_producer):
            try:
                step(graph, match, sums)
            except (NotTaken, NoProducer) as reason:
                match.reasons.append(str(reason))
    return matches[::-1]


def _end_at(match: Match, output: Var, **changes: Any) -> None:
    match.outvars[0] = output
    settings = match.plan.output._replace(dtype=type_of(output).dtype, **changes)
    match.plan = match.plan._replace(output=settings)


def _take_sum(graph: Graph, match: Match, sums: set[Var]) -> None:
    found = epilogues.find_sum(graph, match.eqn, match.plan.dtype, sums)
    if found is None:
        return
    if match.plan.output.activation or match.inputs.residual is not None:
        raise NotTaken("the sum comes after its own residual or activation")
    if match.inputs.mask is not None:
        raise NotTaken("its mask would hide values of the residual that are not finite")
    sums.add(found.output)
    match.inputs = match.inputs._replace(residual=found.residual)
    match.place, match.delayed = max(match.place, graph.place(found.residual)), found.delayed
    _end_at(match, found.output)


def _take_activation(graph: Graph, match: Match, _: object) -> None:
    z, dtype = match.outvars[0], match.plan.dtype
    if match.plan.output.activation:
        return
    activation, output = epilogues.find_activation(graph, z, dtype)
    _end_at(match, output, activation=activation)
    if activation is None and len(graph.uses(output)) > 1:
        raise NotTaken("its output has several uses")
    if activation is None and (user := graph.only_user(output)) and epilogues.scales(user):
        raise NotTaken("it is multiplied by another array, as by drop-path or a learned slope")


def _take_pooling(graph: Graph, match: Match, _: object) -> None:
    if found := epilogues.find_pooling(graph, match.outvars[0]):
        match.outvars[0], match.plan = found[0].outvars[0], match.plan._replace(window=found[1])


def _take_producer(graph: Graph, match: Match, _: object, input_statistics: bool) -> None:
    plan, x = match.plan, match.inputs.x
    match.inputs = match.inputs._replace(x=graph.before_widening(x))
    if not plan.output.fixed and not input_statistics:
        raise NoProducer("`input_statistics` is False")
    if match.inputs.mask is not None or plan.ghost_size or len(plan.features) != 1:
        raise NoProducer("a kernel cannot stand for a mask, ghost batches or several feature axes")
    if is_conditional(plan, jax.tree.map(type_of, match.inputs)):
        raise NoProducer("a kernel cannot stand for a scale or bias that has the rank of the input")
    producer = producers.find(graph, x, plan.features[0])
    if graph.place(match.inputs.x) >= graph.place(producer.products[0].outvars[0]):
        producer = producer._replace(output=match.inputs.x)
    machine = table.machine_for(plan.output.kernel)
    recipe, site = _recipe(graph, match, producer, machine)
    operands = Operands._make([producer.kernel, producer.bias, producer.others])
    producers.check_rounding(graph, producer, recipe.kernel_dtype)
    if site.is_stored_in_half and recipe.rounds:
        raise NoProducer("its kernel is stored in half precision, and folding would round it")
    weights = *operands[:2], match.inputs._replace(x=None, residual=None)
    atoms, tree = jax.tree.flatten(weights)
    # A program with folded constants may be exported, and then run on a card that has TF32.
    is_exact = not (site.is_stored_in_half and site.allows_tf32)
    if plan.output.fixed and graph.takes_constants and is_exact and graph.is_known(*atoms):
        known = jax.tree.unflatten(tree, graph.known(atoms))
        with jax.ensure_compile_time_eval():
            kernel, shift = rewrite.fold(plan, recipe.axis, plan.dtype, *known)
            if producer.has_narrow_range and not fits_float16(kernel, recipe.axis, shift):
                raise NoProducer("the folded kernel would leave the range of float16")
            match.constants = kernel.astype(recipe.kernel_dtype), shift
    elif producer.has_narrow_range:
        raise NoProducer("a folded kernel could leave the range of float16")
    else:
        match.site = site
        if not costs.pays(machine, site):
            return
    match.recipe, match.operands, match.inputs = recipe, operands, match.inputs._replace(x=None)


def fits_float16(kernel: jax.Array, axis: int, shift: jax.Array) -> bool:
    """Whether nothing overflows, and no channel lies so near 0 that it loses precision."""
    info = jnp.finfo(jnp.float16)
    largest = abs(kernel).max([a for a in range(kernel.ndim) if a != axis])
    is_precise = (largest == 0) | (largest >= 16 * float(info.smallest_normal))
    return bool(is_precise.all() & (jnp.maximum(largest, abs(shift)) <= float(info.max)).all())


def _recipe(
    graph: Graph, match: Match, producer: Producer, machine: Machine
) -> tuple[Recipe, costs.Site]:
    """Returns how to rewrite the product on this machine, and the facts that its cost rests on."""
    plan, product = match.plan, producer.products[0]
    others = producer.others
    factor: Atom = next(a for a in variables(product.invars) if a not in others)
    dtype, kernel = type_of(factor).dtype, type_of(producer.kernel)

    layout = example_rows = None
    if not plan.output.fixed:
        layout, x = pointwise.find(graph, producer)
        if not plan.output.kernel.custom_vjp or others != [x]:
            raise NoProducer("statistics from a product's input need jbn's gradient rules")
        if layout.is_convolution:
            example_rows = math.prod(layout.result.shape[a] for a in layout.result_order[1:-1])
    site = costs.Site(
        output=type_of(producer.output),
        kernel=kernel,
        channels=kernel.shape[producer.axis],
        is_dense=product.params.get("feature_group_count", 1) == 1,
        is_narrow=dtype != plan.dtype,
        allows_tf32=dtype == jnp.float32 and product.params["precision"] is None,
        is_stored_in_half=producers.is_stored_in_half(graph, producer),
        fixed=plan.output.fixed,
        activation=plan.output.activation,
        has_residual=match.inputs.residual is not None,
        example_rows=example_rows,
    )
    linear = Snippet(producer.eqns, [producer.kernel, *others], [producer.output], producer.skipped)
    recipe = Recipe(
        plan=plan,
        linear=linear,
        axis=producer.axis,
        kernel_dtype=dtype,
        is_dense=site.is_dense,
        pointwise=layout,
        rounds=site.rounds_on(machine),
        rule=convolutions.present_rule(),
    )
    return recipe, site
