"""Finds batch norms by what they compute, and gives each the one equation that jbn's norms have.

    Before:  m = sum(x, 0) / n;  d = x - m;  v = sum(d * d, 0) / n;  y = d * rsqrt(v + e) + b
    After:   y, m, v = norm(x, vectors=[b], formula=<the steps above>)

Every norm multiplies or divides a tensor by a vector that comes from a root. From there, the search
follows the tensor both ways, and the vectors back to any sums over it. `jbn.normalize` is joined
with its `jbn.moments` in the same way. Code that only resembles a norm is left as it is.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jbn._compat.jax_versions import settings_of
from jbn._core import checks, meshes
from jbn._core.moments import MOMENTS
from jbn._core.norm import Inputs, Plan
from jbn._core.norm_primitive import NORM, reason_left
from jbn._core.rules import Affine
from jbn._fusion import norms
from jbn._fusion.formula import Frame, Kind, ModelFormula, Step
from jbn._fusion.graph import Graph, is_float
from jbn._fusion.norms import Declined, Norm
from jbn._fusion.products import channels
from jbn._fusion.report import Row
from jbn._jaxpr import equations, evaluation
from jbn._jaxpr.equations import Atom, Flat, type_of, variables
from jbn._kernels import table

# Their bodies mean what they say. That of a function with its own derivative does not.
_TRANSFORMS = ("jit", "closed_call", "scan", "while", "cond", "shard_map", "xla_pmap")
_LARGEST_STACK = 4  # Statistics may be stacked, to share a collective.
_LINEAR = (Kind.CAST, Kind.SHIFT, Kind.SCALE)
_NOT_PLAIN_SUMS = "its statistics are not plain sums over all axes but one"


def recognize_norms(graph: Graph) -> Graph:
    """Replaces each norm that is not yet one equation, and starts the row of every norm."""
    # A norm of jbn's that a transform has spelled out must not be taken for another library's.
    searches = not any(map(reason_left, graph.eqns))
    for eqn in graph.eqns:
        if eqn not in graph:  # An earlier norm has taken it in.
            continue
        if eqn.primitive is NORM:
            _recognize_own(graph, Norm.of(eqn))
        elif reason_left(eqn):
            graph.rows[eqn] = _row(graph, eqn, [], reasons=(reason_left(eqn),))
        elif searches:
            _recognize_foreign(graph, eqn)
    return graph


def is_root(eqn: JaxprEqn) -> bool:
    """Whether the equation may take the root of an array of variances, as any norm does."""
    return eqn.primitive.name in ("rsqrt", "sqrt", "pow") and type_of(eqn.outvars[0]).ndim > 0


def is_own(eqn: JaxprEqn) -> bool:
    """Whether the equation is a call of one of jbn's norms, or of `moments`."""
    return eqn.primitive in (NORM, MOMENTS) or reason_left(eqn) is not None


def may_hold_norm(eqn: JaxprEqn) -> bool:
    """Whether this pass would have work in one of the equation's bodies, at any depth."""
    inner = list(equations.walk([eqn]))[1:]
    if any(map(is_own, inner)):
        return True
    is_transform = eqn.primitive.name in _TRANSFORMS or "policy" in settings_of(eqn)
    if not is_transform or not any(map(is_root, inner)):
        return False
    graphs = [Graph(Flat(body)) for body in equations.bodies(eqn)]
    return any(_scaled_frame(g, e) or may_hold_norm(e) for g in graphs for e in g.eqns)


def _row(graph: Graph, eqn: JaxprEqn, vectors: Any, **facts: Any) -> Row:
    """Returns a row that is named after the path of the norm's vectors, or else its scope."""
    paths = (graph.name_of(atom).rpartition("/")[0] for atom in jax.tree.leaves(vectors))
    name = next(filter(None, paths), str(eqn.source_info.name_stack))
    return Row(name, type_of(eqn.outvars[0]).shape, **facts)


def _recognize_own(graph: Graph, norm: Norm) -> None:
    plan, x, activation = norm.plan, norm.inputs.x, norm.plan.output.activation
    graph.rows[norm.eqn] = _row(
        graph,
        norm.eqn,
        norm.inputs.vectors.per_channel,
        residual=norm.inputs.residual is not None,
        activation=activation and activation.name,
    )
    if plan.dtype.kind == "c":
        norms.give_reason(graph, norm, "its values are complex")
        return
    if not plan.features or not isinstance(x, Var):
        return
    search = _Search(graph, Frame(type_of(x).shape, plan.features[0]))
    if search.frame.step(norm.eqn) is None:
        return
    history = search.history(jax.tree.leaves(norm.inputs.vectors), back_to=x)
    moments = [eqn for eqn in history if eqn.primitive is MOMENTS and search.reads(eqn, x)]
    if moments:
        try:
            search.join(x, [*moments, norm.eqn])
        except Declined as reason:
            norms.give_reason(graph, norm, f"it is not joined with its `moments`, since {reason}")


def _recognize_foreign(graph: Graph, scaling: JaxprEqn) -> None:
    frame = _scaled_frame(graph, scaling)
    if frame is None:
        return
    search = _Search(graph, frame)
    try:
        found = search.around(scaling)
        if found:
            norm = search.join(*found)
            graph.rows[norm.traced] = _row(graph, norm.eqn, norm.inputs.vectors, foreign=True)
    except Declined as reason:
        graph.rows[scaling] = _row(graph, scaling, [], reasons=(str(reason),), foreign=True)


def _scaled_frame(graph: Graph, eqn: JaxprEqn) -> Frame | None:
    """Returns the frame of a tensor whose channels the equation scales by a root, if it does."""
    if eqn.primitive.name not in ("mul", "div") or not is_float(eqn.outvars[0]):
        return None
    shape = type_of(eqn.outvars[0]).shape
    for vector in eqn.invars:
        long_axes = [axis for axis, size in enumerate(type_of(vector).shape) if size != 1]
        if len(long_axes) != 1 or type_of(vector).shape == shape or 0 in shape:
            continue
        frame = Frame(shape, long_axes[0])
        is_batch_axis = frame.axis == 0
        if is_batch_axis or not isinstance(shape[frame.axis], int) or not frame.step(eqn):
            continue
        if any(map(is_root, _arithmetic_on_vectors(graph, vector, shape[frame.axis]))):
            return frame
    return None


def _arithmetic_on_vectors(graph: Graph, vector: Atom, channels: int) -> list[JaxprEqn]:
    """Returns the equations that lead to the vector, back to any value that is much larger."""

    def is_large(var: Var) -> bool:
        size = getattr(type_of(var), "size", None)
        return not isinstance(size, int) or size > _LARGEST_STACK * channels

    return graph.behind([vector], stop=is_large)


def _without_residual(eqn: JaxprEqn) -> tuple[JaxprEqn, Atom | None]:
    """Splits the residual off a call of `normalize`, since a formula reads only vectors."""
    if eqn.primitive is not NORM:
        return eqn, None
    inputs = Norm.of(eqn).inputs
    atoms, tree = jax.tree.flatten(inputs._replace(residual=None))
    return eqn.replace(atoms, params=eqn.params | {"tree": tree}), inputs.residual


class _Search(NamedTuple):
    """Looks for the equations of one norm, whose tensors have this frame."""

    graph: Graph
    frame: Frame

    def around(self, scaling: JaxprEqn) -> tuple[Var, list[JaxprEqn]] | None:
        """Returns the input of the norm that this equation is a part of, and its steps on tensors.

        Returns None for code that is plainly something else, such as a layer norm.
        """
        y = self._last_of_line(scaling.outvars[0])
        line = self._line(y)
        history = self.history(self._vectors(line), back_to=line[-1])
        paths = [path for path in map(self._summed, history) if set(path) & set(line)]
        if self.frame.shape[0] == 1 and not paths and self._reads_any(history, line):
            return None  # The statistics are those of one example.
        if paths:
            x = next(var for var in line if all(var in path for path in paths))
        else:
            x = self._input_with_fixed_statistics(line, scaling)
        if self._is_kernel(x, y):
            return None
        own, *paths = (path[: path.index(x)] for path in (line, *paths))
        made = set(own).union(*paths)
        if self._reads_any(self.history(self._vectors(made), line[-1], paths), [*line, *made]):
            raise Declined(_NOT_PLAIN_SUMS)
        if paths:
            self._check_is_batch_norm(x, own, paths)
        elif not self._vectors(line, Kind.SHIFT):
            return None  # Nothing stands for a running mean.
        return x, self.graph.in_order(filter(None, map(self.graph.maker, made)))

    def join(self, x: Var, steps: list[JaxprEqn]) -> Norm:
        """Replaces the steps on tensors, and the arithmetic between them, by one norm of `x`."""
        graph, last = self.graph, steps[-1]
        sums = [eqn for eqn in steps if self._step(eqn, Kind.SUM)]
        tensors = {var for eqn in steps if eqn not in sums for var in eqn.outvars}
        arithmetic = self._arithmetic_between(sums, steps, x)
        eqns = graph.in_order([*steps, *arithmetic])
        *inner, y = (var for eqn in eqns for var in eqn.outvars)
        statistics = [var for var in inner if not set(graph.users(var)) <= set(eqns)]
        if self._reads_any(arithmetic, [x, *tensors]):
            raise Declined(_NOT_PLAIN_SUMS)
        if not tensors.isdisjoint(statistics):
            raise Declined("a value in the middle of it has another use")
        if any(evaluation.has_effect(eqn) or is_own(eqn) for eqn in equations.walk(arithmetic)):
            raise Declined("a step in the middle of it has an effect, or is another norm")
        if not graph.can_merge(eqns):
            raise Declined("its statistics are used before it has normalized")

        eqns[-1], residual = _without_residual(last)
        read = variables(atom for eqn in eqns for atom in eqn.invars)
        vectors = [var for var in dict.fromkeys(read) if var not in (x, *inner)]
        if any(any(type_of(var).sharding.spec) for var in {*vectors, *inner} - tensors):
            raise Declined("its channels are split over Explicit mesh axes")
        formula = ModelFormula(
            steps=evaluation.Snippet(eqns, [x, *vectors], [y, *statistics]),
            frame=self.frame,
            identity=object() if any(map(equations.bodies, eqns)) else None,
            explicit_axes=type_of(x).sharding.mesh.explicit_axes,
        )
        plan = self._plan(x, last, formula, fixed=not sums)
        if not all(norms.fits(var, plan.dtype) for var in tensors):
            raise Declined("its sums are taken in a wider dtype than its output")
        atoms, tree = jax.tree.flatten(Inputs(x, vectors, residual=residual))
        allowed = last.params.get("input_statistics", True)
        params = {"plan": plan, "tree": tree, "input_statistics": allowed, "traced": last}
        eqn = last.replace(atoms, [y, *statistics], NORM, params)
        graph.replace(last, eqn)
        return Norm.of(eqn)

    def history(
        self, vectors: Iterable[Atom], back_to: Var, paths: Collection[list[Var]] = ()
    ) -> list[JaxprEqn]:
        """Returns the equations after `back_to` that lead to the vectors, but for these sums."""
        start, sums = self.graph.place(back_to), {path[0] for path in paths}
        return self.graph.behind(vectors, lambda v: v in sums or self.graph.place(v) <= start)

    def reads(self, eqn: JaxprEqn, tensor: Var) -> bool:
        """Whether the equation is a step on this tensor."""
        step = self.frame.step(eqn)
        return step is not None and step.tensor is tensor

    def _reads_any(self, eqns: list[JaxprEqn], tensors: Iterable[Var]) -> bool:
        return not set(tensors).isdisjoint(variables(a for eqn in eqns for a in eqn.invars))

    def _step(self, eqn: JaxprEqn | None, *kinds: Kind) -> Step | None:
        """Returns what the equation does, if that is a step of one of these kinds."""
        step = self.frame.step(eqn) if eqn else None
        return step if step and step.kind in kinds else None

    def _last_of_line(self, var: Var) -> Var:
        """Follows a tensor forwards through its scale and its bias, up to any further norm."""
        user = self.graph.only_user(var)
        while user and self._step(user, Kind.SHIFT, Kind.SCALE) and self.reads(user, var):
            if _scaled_frame(self.graph, user):
                break
            var = user.outvars[0]
            user = self.graph.only_user(var)
        return var

    def _line(self, var: Var) -> list[Var]:
        """Returns `var` and each earlier tensor from which it follows by per-channel arithmetic.

        For `y = (x - mean) * gain`, that is `[y, x - mean, x]`.
        """
        line = [var]
        while step := self._step(self.graph.maker(line[-1]), *_LINEAR):
            line.append(step.tensor)
        return line

    def _vectors(self, tensors: Iterable[Var], *kinds: Kind) -> list[Var]:
        """Returns the vectors of the steps that make these tensors, or of those of these kinds."""
        makers = filter(None, map(self.graph.maker, tensors))
        steps = (eqn for eqn in makers if self._step(eqn, *kinds or _LINEAR))
        return [v for eqn in steps for v in variables(eqn.invars) if not self.frame.tensor(v)]

    def _summed(self, eqn: JaxprEqn) -> list[Var]:
        """Returns the result of a sum over the batch, and the tensors behind it. Otherwise none.

        For `sum((x - mean) ** 2)`, those are `[the sum, (x - mean) ** 2, x - mean, x]`.
        """
        total = self._step(eqn, Kind.SUM)
        if total is None or eqn.primitive is MOMENTS:
            return []
        path = self._line(total.tensor)
        square = self._step(self.graph.maker(path[-1]), Kind.SQUARE)
        if square and all(self._step(self.graph.maker(var), Kind.CAST) for var in path[:-1]):
            path += self._line(square.tensor)
        return [eqn.outvars[0], *path]

    def _input_with_fixed_statistics(self, line: list[Var], scaling: JaxprEqn) -> Var:
        """Returns the tensor before the mean is subtracted, and after such steps as a bias."""
        scaled, *earlier = line[line.index(scaling.outvars[0]) + 1 :]
        maker = self.graph.maker(scaled)
        subtracts_mean = earlier and maker and maker.primitive.name == "sub"
        return earlier[0] if subtracts_mean else scaled

    def _check_is_batch_norm(self, x: Var, line: list[Var], paths: list[list[Var]]) -> None:
        """Declines unless the line subtracts a sum of values, and scales by a sum of squares."""

        def sums_behind(kind: Kind) -> list[list[Var]]:
            vectors = self._vectors(line, kind)
            history = self.history(vectors, x, paths)
            read = {*vectors, *variables(atom for eqn in history for atom in eqn.invars)}
            return [path for path in paths if path[0] in read]

        def is_of_squares(path: list[Var]) -> bool:
            return any(self._step(self.graph.maker(var), Kind.SQUARE) for var in path)

        if all(map(is_of_squares, sums_behind(Kind.SHIFT))):
            raise Declined("it subtracts no mean, so it is no batch norm")
        if not any(map(is_of_squares, sums_behind(Kind.SCALE))):
            raise Declined("it is scaled by no variance, so it is no batch norm")

    def _is_kernel(self, x: Var, y: Var) -> bool:
        """Whether `y` is a standardized kernel, which has the arithmetic of a batch norm."""
        user = self.graph.only_user(y)
        while user and channels.only_rearranges(user):
            y = user.outvars[0]
            user = self.graph.only_user(y)
        source = self.graph.maker(self.graph.before_widening(x))
        is_factor = user and user.primitive.name in channels.PRODUCTS and user.invars[1] is y
        return bool(is_factor) and (source is None or channels.only_rearranges(source))

    def _arithmetic_between(
        self, sums: list[JaxprEqn], steps: list[JaxprEqn], x: Var
    ) -> list[JaxprEqn]:
        """Returns the other equations that lead from one of the sums to one of the steps."""
        found, made = [], {var for eqn in sums for var in eqn.outvars}
        read = (atom for eqn in steps for atom in eqn.invars if not self.frame.tensor(atom))
        for eqn in self.history(read, back_to=x):
            if eqn not in steps and not made.isdisjoint(variables(eqn.invars)):
                found.append(eqn)
                made.update(eqn.outvars)
        return found

    def _plan(self, x: Var, last: JaxprEqn, formula: ModelFormula, fixed: bool) -> Plan:
        if last.primitive is NORM:
            plan = Norm.of(last).plan
            return plan._replace(output=plan.output._replace(fixed=fixed), formula=formula)
        out_dtype = type_of(last.outvars[0]).dtype
        dtype = checks.arithmetic_dtype(out_dtype)
        axes = tuple(axis for axis in range(len(self.frame.shape)) if axis != self.frame.axis)
        output = Affine(
            kernel=table.select(None, dtype),
            layout=meshes.layout_of(type_of(x), axes),
            activation=None,
            dtype=out_dtype,
            fixed=fixed,
        )
        return Plan(output=output, dtype=dtype, features=(self.frame.axis,), formula=formula)
