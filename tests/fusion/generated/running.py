"""Builds the function that a `Program` describes, and compares it with its fused form."""

import contextlib
import functools
import itertools
import warnings
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._core.norm_primitive import NORM
from jbn._fusion import comparison, pipeline
from jbn._fusion.foreign.formula import ModelFormula
from jbn._fusion.norms import Norm
from jbn._jaxpr import equations
from jbn._kernels import cpu, machines
from tests.fusion.common import TRANSFORMS
from tests.fusion.forms import any_form
from tests.fusion.generated import layers, norms
from tests.support import UNOPTIMIZED, compiling_for, one_device, precision_for


def _unit(unit, scope, x):
    def used_again(step, value):
        if unit.second_use == step:
            scope.returned.append(jnp.square(value.astype(scope.cast(value, "float32").dtype)))
        return value

    h = layers.PRODUCTS[unit.product](scope, x, unit.outputs) if unit.product else x
    if unit.has_bias:
        bias = scope.weight("product's bias", h.shape[scope.axis]).astype(h.dtype)
        h = h + scope.along_channels(bias, h)
    h = norms.NORMS[unit.norm](scope, used_again("product", h), unit.training)
    h = used_again("norm", h)
    if unit.residual:
        h = used_again("residual", layers.RESIDUALS[unit.residual](scope, x, h))
    if unit.activation:
        h = used_again("activation", layers.ACTIVATIONS[unit.activation](scope, h))
    if unit.pooling:
        h = layers.POOLINGS[unit.pooling](scope, h)
    if unit.ending:
        h = layers.ENDINGS[unit.ending](scope, x, h)
    return h.astype(x.dtype)


def _network(program, constants, cast, axis_name, weights, x):
    """Returns the output, and a list of the statistics and of the values that are used again."""
    returned = []
    for number, unit in enumerate(program.units):
        scope = layers.Scope(
            name=str(number),
            weights=constants if unit.weights == "closed over" else weights,
            holds=lax.stop_gradient if unit.weights == "frozen" else lambda value: value,
            axis=program.axis,
            axis_name=axis_name,
            cast=cast,
            returned=returned,
        )
        x = _unit(unit, scope, x)
    return x, returned


def _rounding_cast(value, dtype):
    return value.astype(dtype)


def _input(program):
    x = np.random.default_rng(0).normal(size=program.shape)
    if program.data == "zeros":
        x = np.maximum(x, 0)
        x[::3] = 0
    elif program.data == "ties":
        x = np.round(x)
    elif program.data == "large mean":
        x += 300 if program.dtype == "float32" else 6
    return x.astype(jnp.dtype(program.dtype))


def _mesh(program):
    kind = AxisType.Explicit if program.sharding == "explicit" else AxisType.Auto
    return jax.make_mesh((2,), ("data",), (kind,))


def _on_each_device(mesh, function):
    def stacked(weights, x):
        return jax.tree.map(lambda value: value[None], function(weights, x))

    return jax.shard_map(stacked, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))


def _called(program, constants, cast, fuse):
    """Returns the network with its transforms, and with `fuse` inside or around them."""
    axis_name = "data" if program.sharding == "shard_map" else None
    function = functools.partial(_network, program, constants, cast, axis_name)
    if not program.fuse_is_outermost:
        function = fuse(function)
    if program.transform:
        function = TRANSFORMS[program.transform](function)
    if axis_name:
        function = _on_each_device(_mesh(program), function)
    return fuse(function) if program.fuse_is_outermost else function


def _uneven(value):
    """Returns fixed numbers of the type of `value`, which every dtype holds exactly."""
    numbers = np.random.default_rng(1).integers(-16, 17, value.shape) / 16
    return jnp.zeros_like(value) + numbers.astype(value.dtype)


def _results(program, function, names, *arrays):
    """Returns the function's outputs and the program's derivative, by name."""
    *values, x = arrays
    weights = dict(zip(names, values, strict=True))
    if program.derivative == "none":
        results = {"output": function(weights, x)}
    elif program.derivative == "forward":
        output, tangent = jax.jvp(function, (weights, x), jax.tree.map(_uneven, (weights, x)))
        results = {"output": output, "tangent": tangent}
    else:
        if program.derivative == "input":
            output, pullback = jax.vjp(functools.partial(function, weights), x)
        else:
            output, pullback = jax.vjp(function, weights, x)
        results = {"output": output, "gradient": pullback(jax.tree.map(_uneven, output))}
    return {jax.tree_util.keystr(path): v for path, v in jax.tree.leaves_with_path(results)}


def _weights(program, x):
    """Returns the weights that the network takes as arguments, and those that it closes over."""
    weights, constants = {}, {}
    network = functools.partial(_network, program, constants, _rounding_cast, None, weights)
    jax.eval_shape(network, x)
    return weights, constants


class _Observer:
    """Adds two passes that change nothing, and that note the rewrites made at each norm."""

    def __init__(self, card):
        self.card, self.recognized, self.reached = card, {}, []

    def watching(self):
        first, *rest = pipeline.PASSES
        passes = first, self.after_recognition, *rest, self.at_the_end
        return mock.patch.object(pipeline, "PASSES", passes)

    def after_recognition(self, graph):
        for norm in (Norm.of(eqn) for eqn in graph.eqns if eqn.primitive is NORM):
            if isinstance(norm.plan.formula, ModelFormula):
                is_foreign = graph.rows[norm.traced].foreign
                self.recognized[norm.traced] = "foreign norm" if is_foreign else "halves joined"
        return graph

    def at_the_end(self, graph):
        for eqn, row in graph.rows.items():
            is_made_here = row.only_on in (None, "gpu" if self.card else "cpu")
            facts = {
                self.recognized.get(eqn): eqn in self.recognized,
                "residual": row.residual,
                "activation": row.activation,
                "pooling": row.pooling,
                row.product: row.product and is_made_here,
            }
            self.reached.append({name for name, holds in facts.items() if holds})
        return graph


class Trial:
    """Runs one program: fused, plain, and plain with every array in float64."""

    def __init__(self, program, optimizes_all):
        self.program, self.optimizes_all = program, optimizes_all
        x = _input(program)
        weights, self.constants = _weights(program, x)
        self.names, self.arrays = list(weights), [*weights.values(), x]

    def placed(self, arrays):
        if not self.program.sharding:
            return arrays
        specs = [P()] * len(self.names) + [P("data")]
        return jax.device_put(arrays, [NamedSharding(_mesh(self.program), s) for s in specs])

    def jitted(self, cast=_rounding_cast, fuse=lambda function: function):
        """Returns the program as a function of the arrays, and then of the constants."""

        def run(arrays, constants):
            function = _called(self.program, self.constants | constants, cast, fuse)
            return _results(self.program, function, self.names, *arrays)

        is_optimized = self.optimizes_all or (self.program.is_optimized and fuse is jbn.fuse)
        return jax.jit(run, compiler_options=None if is_optimized else UNOPTIMIZED)

    def in_float64(self):
        """Yields the results for the program's arrays, and then for nudged ones."""
        function = self.jitted(cast=lambda value, _: value)
        exact = [a.astype(np.float64) for a in (*self.arrays, *self.constants.values())]
        for arrays in itertools.chain([exact], comparison.nudged(exact, self.rounding())):
            with precision_for("float64"):
                results = jax.device_get(function(*self.split(arrays)))
            yield results

    def plain(self):
        """Yields the results in the program's own dtype, and then for nudged arrays."""
        function = self.jitted()
        given = [*self.arrays, *self.constants.values()]
        for arrays in itertools.chain([given], comparison.nudged(given, self.rounding())):
            yield function(*self.split(arrays))

    def split(self, arrays):
        count = len(self.arrays)
        return self.placed(arrays[:count]), dict(zip(self.constants, arrays[count:], strict=True))

    def rounding(self):
        dtypes = [self.program.dtype]
        if any(unit.ending == "cast" for unit in self.program.units):
            dtypes.append("bfloat16")
        if self.program.card and machines.CARDS[self.program.card].has_tf32:
            dtypes.append("float16")  # TF32 has as many bits.
        return max(map(comparison.rounding_of, dtypes))


def run(program):
    """Asserts that `fuse` keeps the program's results. Returns the rewrites at each norm."""
    # JAX cannot take a `pmean` over an axis of `vmap` inside `shard_map`.
    pools_examples = any(u.norm == "one example at a time" and u.training for u in program.units)
    hypothesis.assume(not (pools_examples and program.sharding == "shard_map"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", jbn.DegenerateBatchWarning)
        if any(unit.norm == "sums in float64" for unit in program.units):
            stack.enter_context(precision_for("float64"))
        if program.sees_one_device:
            stack.enter_context(one_device())
        trial = Trial(program, optimizes_all=False)
        if program.sharding:
            stack.enter_context(jax.set_mesh(_mesh(program)))
        stack.enter_context(compiling_for(program.card))
        stack.enter_context(any_form(program.form))
        # A tensor of a few values then takes the sums that a CPU has for large ones.
        stack.enter_context(mock.patch.multiple(cpu, _LARGE=0, _FEWEST_ROWS=2))
        return _compare(trial)


def _compare(trial):
    program, arguments = trial.program, (trial.placed(trial.arrays), {})
    exact = trial.in_float64()
    try:
        reference = next(exact)
    except Exception as error:
        # JAX cannot map a convolution over a batch that an Explicit axis splits.
        hypothesis.assume(type(error).__name__ != "ShardingTypeError")
        # Nor can it differentiate a `pmean` over such a batch under `vmap`.
        hypothesis.assume("does not evenly divide the dimension size 1" not in str(error))
        raise
    observer = _Observer(program.card)
    with observer.watching():
        traced = trial.jitted(fuse=jbn.fuse).trace(*arguments)
    results = traced.lower().compile()(*arguments)
    rounded_runs = itertools.chain(itertools.islice(exact, 2), trial.plain())
    report = comparison.compare(results, reference, rounded_runs)
    if report.misses and not trial.optimizes_all:
        # The gradient of a maximum tests equality, which the quick options break in any program.
        return _compare(Trial(program, optimizes_all=True))
    if report.misses:  # The plain function may overflow too.
        hypothesis.assume(all(jnp.isfinite(v).all() for v in next(trial.plain()).values()))
    assert not report.misses, report

    if all(u.norm in norms.LOOK_ALIKES and not u.product for u in program.units):
        assert not observer.recognized, "Code that only resembles a norm was taken for one."
    anywhere = set()
    if any(eqn.primitive.name == "jbn_convolution" for eqn in equations.walk(traced.jaxpr.eqns)):
        anywhere.add("convolution")
    return [rewrites | anywhere for rewrites in observer.reached]
