"""Finding batch norms that are not jbn's, by what they compute.

Every norm multiplies or divides a tensor by a vector that comes from a root. From there, its other
steps are followed both ways, and its vectors back to any sums over the same tensor. All of that
becomes one equation, like that of jbn's own norms, with a `Formula` for its arithmetic on vectors.
`normalize` is joined with its `moments` in the same way.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jbn._compat.jax_versions import settings_of
from jbn._core import checks, meshes
from jbn._core.moments import MOMENTS
from jbn._core.norm import Inputs, Plan, is_conditional
from jbn._core.norm_primitive import NORM, reason_left
from jbn._core.rules import Affine
from jbn._fusion import channels
from jbn._fusion.formula import Formula
from jbn._fusion.graph import Graph, is_cast, is_float, widens
from jbn._jaxpr import equations, evaluation
from jbn._jaxpr.equations import type_of, variables
from jbn._kernels import table

# Their bodies mean what they say. That of a function with its own derivative does not.
_TRANSFORMS = ("jit", "closed_call", "scan", "while", "cond", "shard_map", "xla_pmap")
_LARGEST_STACK = 4  # Statistics may be stacked, to share a collective.


class _Left(Exception):
    """Says why a norm stays as it is."""


def is_root(eqn: JaxprEqn) -> bool:
    """Whether the equation may take the root of an array of variances, as any norm does."""
    return eqn.primitive.name in ("rsqrt", "sqrt", "pow") and type_of(eqn.outvars[0]).ndim > 0


def is_inside(eqn: JaxprEqn) -> bool:
    """Whether a transform holds such a norm, at any depth."""
    is_transform = eqn.primitive.name in _TRANSFORMS or "policy" in settings_of(eqn)
    if not is_transform or not any(map(is_root, equations.walk([eqn]))):
        return False
    graphs = map(Graph, equations.bodies(eqn))
    return any(any(_axis_of(g, e) or is_inside(e) for e in g.eqns) for g in graphs)


def recognize(graph: Graph) -> dict[JaxprEqn, str]:
    """Replaces each such norm in the graph by one equation. Returns why the others were left."""
    may_hold_one = any(is_root(eqn) or eqn.primitive is MOMENTS for eqn in graph.eqns)
    if not may_hold_one or any(map(reason_left, graph.eqns)):
        return {}
    own = [eqn.outvars[0] for eqn in graph.eqns if eqn.primitive is NORM]
    graph.set_equations(evaluation.needed(graph.eqns, [*graph.outputs, *own]))
    taken: set[JaxprEqn] = set()
    norms, waiting, left = {}, set(), {}
    for eqn in graph.eqns:
        if eqn not in taken and (axis := _axis_of(graph, eqn)):
            search = _Search(graph, type_of(eqn.outvars[0]).shape, axis, taken)
            try:
                found = search.with_moments(eqn) if eqn.primitive is NORM else search.around(eqn)
            except _Left as reason:
                left[eqn] = str(reason)
                continue
            if found:
                taken.update(found.eqns)
                waiting.update(found.followers)
                norms[found.eqns[-1]] = found.norm
    kept = [norms.get(eqn, eqn) for eqn in graph.eqns if eqn in norms or eqn not in taken]
    graph.set_equations(_postponed(kept, waiting))
    return {e: why for e, why in left.items() if e not in taken and e.primitive is not NORM}


def _postponed(eqns: list[JaxprEqn], chosen: set[JaxprEqn]) -> list[JaxprEqn]:
    """Runs the chosen equations as late as possible, since a norm may wait for its residual."""
    order, waiting = [], {}

    def add(eqn: JaxprEqn) -> None:
        for var in variables(eqn.invars):
            if var in waiting:
                add(waiting[var])
        for var in eqn.outvars:
            waiting.pop(var, None)
        order.append(eqn)

    for eqn in eqns:
        if eqn in chosen:
            waiting |= dict.fromkeys(eqn.outvars, eqn)
        else:
            add(eqn)
    return order + list(dict.fromkeys(waiting.values()))


def _axis_of(graph: Graph, eqn: JaxprEqn) -> int | None:
    """The axis of channels, if the equation scales a tensor by a root. Axis 0 is the batch."""
    if eqn.primitive is NORM:
        plan, inputs = eqn.params["plan"], jax.tree.map(type_of, _inputs_of(eqn))
        is_given = plan.output.fixed and plan.through and not is_conditional(plan, inputs)
        is_plain = len(plan.features) == 1 and inputs.mask is None and plan.dtype.kind == "f"
        return plan.features[0] if is_given and is_plain else None
    if eqn.primitive.name not in ("mul", "div") or not is_float(eqn.outvars[0]):
        return None
    shape = type_of(eqn.outvars[0]).shape
    for vector in eqn.invars[eqn.primitive.name == "div" :]:
        long = [(axis, n) for axis, n in enumerate(type_of(vector).shape) if n != 1]
        if len(long) != 1 or type_of(vector).shape == shape or 0 in shape:
            continue
        (axis, size), *_ = long
        if not isinstance(size, int) or _tensor_in(eqn, shape, axis) is None:
            continue
        if any(map(is_root, graph.behind([vector], lambda v, n=size: not _is_small(v, n)))):
            return axis
    return None


def _inputs_of(norm: JaxprEqn) -> Any:
    return jax.tree.unflatten(norm.params["tree"], norm.invars)


def _is_small(var: Var, channels: int) -> bool:
    size = getattr(type_of(var), "size", None)
    return isinstance(size, int) and size <= _LARGEST_STACK * channels


def _tensor_in(eqn: JaxprEqn, shape: tuple[Any, ...], axis: int) -> Var | None:
    """The tensor to which the equation does no more than a norm's step for each channel."""
    name = eqn.primitive.name
    if is_cast(eqn) and widens(eqn) and isinstance(eqn.invars[0], Var):
        return eqn.invars[0]
    if name not in ("add", "sub", "mul", "div") or eqn.params.get("out_dtype") is not None:
        return None
    for tensor, vector in (eqn.invars, eqn.invars[::-1])[: 1 + (name in ("add", "mul"))]:
        is_vector = all(n == 1 for a, n in enumerate(type_of(vector).shape) if a != axis)
        if is_vector and isinstance(tensor, Var) and type_of(tensor).shape == shape:
            return tensor
    return None


def _is_square(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    is_power = name == "integer_pow" and eqn.params["y"] == 2
    return is_power or name == "square" or (name == "mul" and eqn.invars[0] is eqn.invars[1])


class _Found(NamedTuple):
    """The equation that stands for `eqns`. `followers` work on the vectors that it gives."""

    norm: JaxprEqn
    eqns: list[JaxprEqn]
    followers: list[JaxprEqn]


class _Search(NamedTuple):
    """For one norm over a tensor of this shape. Earlier norms have `taken` some equations."""

    graph: Graph
    shape: tuple[Any, ...]
    axis: int
    taken: set[JaxprEqn]

    def around(self, scaling: JaxprEqn) -> _Found | None:
        graph, last = self.graph, scaling
        while (user := graph.only_user(last.outvars[0])) and not is_cast(user):
            if self._tensor(user) is not last.outvars[0] or _axis_of(graph, user):
                break
            last = user
        y = last.outvars[0]
        line = self._back(y)
        start = graph.place(line[-1])
        history = graph.behind(self._vectors(line), lambda var: graph.place(var) <= start)
        sums = [path for eqn in history if (path := self._summed(eqn)) and set(path) & set(line)]
        if sums:
            x = next(var for var in line if all(var in path for path in sums))
        else:  # Take in the centre, and leave what comes before it, such as a product's bias.
            before = line[line.index(scaling.outvars[0]) + 1 :]
            centre = graph.maker(before[0]) if len(before) > 1 else None
            x = before[bool(centre and centre.primitive.name == "sub")]
        if self._is_kernel(x, y):
            return None
        tensors = {var for path in (line, *sums) for var in path[: path.index(x)]}
        return self._joined(x, y, tensors, {path[0] for path in sums}, set(line))

    def with_moments(self, norm: JaxprEqn) -> _Found | None:
        """For a call of `normalize`, which need not have taken its statistics from its input."""
        graph, (x, y) = self.graph, (norm.invars[0], norm.outvars[0])
        history = graph.behind(self._vectors([y]), lambda var: graph.place(var) <= graph.place(x))
        ours = [eqn for eqn in history if eqn.primitive is MOMENTS and eqn.invars[0] is x]
        sums = {v for eqn in ours if eqn.params["features"] == (self.axis,) for v in eqn.outvars}
        return self._joined(x, y, {y, *sums}, sums, {x, y}) if sums and isinstance(x, Var) else None

    def _tensor(self, eqn: JaxprEqn | None) -> Var | None:
        return None if eqn is None or eqn in self.taken else _tensor_in(eqn, self.shape, self.axis)

    def _back(self, var: Var) -> list[Var]:
        """The tensor, and those that it is a line in, the nearest first."""
        path = [var]
        while earlier := self._tensor(self.graph.maker(path[-1])):
            path.append(earlier)
        return path

    def _vectors(self, tensors: Iterable[Var]) -> list[Var]:
        """What the steps that make these tensors read beside a tensor."""
        makers = filter(None, map(self.graph.maker, tensors))
        steps = (eqn for eqn in makers if self._tensor(eqn) or eqn.primitive is NORM)
        return [v for eqn in steps for v in variables(eqn.invars) if type_of(v).shape != self.shape]

    def _summed(self, eqn: JaxprEqn) -> list[Var] | None:
        """For a sum of each channel's values or squares: the result, and the tensors behind it."""
        if eqn.primitive.name != "reduce_sum" or eqn in self.taken:
            return None
        (term,), axes = eqn.invars, eqn.params["axes"]
        if not isinstance(term, Var) or type_of(term).shape != self.shape or self.axis in axes:
            return None
        if any(n != 1 and a not in (*axes, self.axis) for a, n in enumerate(self.shape)):
            return None
        path = self._back(term)
        makers: list[Any] = list(map(self.graph.maker, path))
        if makers[-1] and _is_square(makers[-1]) and all(map(is_cast, makers[:-1])):
            path += self._back(makers[-1].invars[0])
        return [eqn.outvars[0], *path]

    def _is_kernel(self, x: Var, y: Var) -> bool:
        """Standardizing a kernel is the same arithmetic, and no batch norm."""
        while (user := self.graph.only_user(y)) and channels.only_rearranges(user):
            y = user.outvars[0]
        source = self.graph.maker(self.graph.before_widening(x))
        is_factor = user and user.primitive.name in channels.PRODUCTS and user.invars[1] is y
        return bool(is_factor) and (source is None or channels.only_rearranges(source))

    def _joined(self, x: Var, y: Var, tensors: set[Var], sums: set[Var], line: set[Var]) -> _Found:
        graph, start = self.graph, min(map(self.graph.place, line))
        history = graph.behind(
            self._vectors(tensors), lambda v: v in sums or graph.place(v) <= start
        )
        between = tensors - sums
        if not (line | between).isdisjoint(variables(a for eqn in history for a in eqn.invars)):
            raise _Left("its statistics are not plain sums over all axes but one")
        inside = {graph.eqns[graph.place(var)] for var in tensors}
        made = set(tensors)
        for eqn in history:
            if not made.isdisjoint(variables(eqn.invars)):
                inside.add(eqn)
                made.update(eqn.outvars)
        eqns = sorted(inside, key=lambda eqn: graph.place(eqn.outvars[0]))
        given = [var for eqn in eqns for var in eqn.outvars if var is not y]
        given = [var for var in given if not inside.issuperset(self._users(var))]
        if not between.isdisjoint(given) or inside & self.taken:
            raise _Left("a value in the middle of it has another use")
        if any(map(evaluation.has_effect, eqns)):
            raise _Left("a step in the middle of it has an effect")
        last, residual = eqns[-1], None
        if last.primitive is NORM:
            residual = (own := _inputs_of(last)).residual
            atoms, tree = jax.tree.flatten(own._replace(residual=None))
            eqns[-1] = last.replace(atoms, params=last.params | {"tree": tree})
        read = variables(atom for eqn in eqns for atom in eqn.invars)
        operands = [var for var in dict.fromkeys(read) if var not in made and var is not x]
        steps = evaluation.Snippet(eqns, [x, *operands], [y, *given])
        if any(any(type_of(var).sharding.spec) for var in (*operands, *made - between - {y})):
            raise _Left("its channels are split over Explicit mesh axes")
        identity = object() if any(map(equations.bodies, eqns)) else None
        axes = type_of(x).sharding.mesh.explicit_axes
        formula = Formula(steps, identity, last.primitive is not NORM, axes)
        inputs = Inputs._make([x, None, None, None, residual, *[None] * 5, operands])
        norm = self._equation(last, inputs, given, formula, fixed=not sums)
        return _Found(norm, [*eqns[:-1], last], self._followers(given, inside, graph.place(y)))

    def _users(self, var: Var) -> list[Any]:
        """None stands for being an output."""
        eqns = self.graph.eqns
        return [eqns[place] if place < len(eqns) else None for place in self.graph.uses(var)]

    def _followers(self, given: list[Var], inside: set[JaxprEqn], end: int) -> list[JaxprEqn]:
        """What goes on with the statistics, such as the running averages."""
        found, waiting = {}, list(given)
        while waiting:
            for place in self.graph.uses(waiting.pop()):
                if place == len(self.graph.eqns) or (eqn := self.graph.eqns[place]) in inside:
                    continue
                is_small = all(_is_small(var, self.shape[self.axis]) for var in eqn.outvars)
                can_wait = eqn.outvars and is_small and not evaluation.has_effect(eqn)
                is_tensor = any(getattr(type_of(v), "shape", ()) == self.shape for v in eqn.outvars)
                if can_wait and not is_tensor and eqn not in self.taken:
                    waiting += [] if eqn in found else eqn.outvars
                    found[eqn] = None
                elif place < end:
                    raise _Left("its statistics are used before it has normalized")
        return list(found)

    def _equation(
        self, last: JaxprEqn, inputs: Any, given: list[Var], formula: Formula, fixed: bool
    ) -> JaxprEqn:
        out_dtype = type_of(last.outvars[0]).dtype
        dtype = checks.arithmetic_dtype(out_dtype)
        axes = tuple(axis for axis in range(len(self.shape)) if axis != self.axis)
        layout = meshes.layout_of(type_of(inputs.x), axes)
        output = Affine(table.select(None, dtype), layout, None, out_dtype, fixed)
        if last.primitive is NORM:
            own = last.params["plan"]
            dtype, output = own.dtype, own.output._replace(fixed=fixed)
        plan = Plan(output, dtype, (self.axis,), None, None, False, False, formula=formula)
        atoms, tree = jax.tree.flatten(inputs)
        allowed = last.params.get("input_statistics", True)
        params = {"input_statistics": allowed, "plan": plan, "tree": tree}
        return last.replace(atoms, [*last.outvars, *given], NORM, params)
