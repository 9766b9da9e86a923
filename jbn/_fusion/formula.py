"""A model's own equations for a norm, run on statistics in place of the tensor.

Each of its steps on the tensor adds or multiplies a vector, squares, or sums. So each tensor is a
line in the norm's input, or the square of one, and each sum follows from the mean and the variance.
The steps on vectors run as they are.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jbn._core.collectives import pool_peers
from jbn._core.moments import MOMENTS, as_moments
from jbn._core.norm import AffineCoefficients, coefficients_for
from jbn._core.norm_primitive import NORM
from jbn._core.summary import Summary
from jbn._jaxpr.equations import bind, type_of
from jbn._jaxpr.evaluation import Snippet


class _Line(NamedTuple):
    """`(x - centre) * gain + shift`. Until there is a gain, addends go to the centre."""

    centre: Array
    gain: Array | None
    shift: Array
    is_squared: bool = False

    def plus(self, vector: Array) -> "_Line":
        if self.gain is None:
            return self._replace(centre=self.centre - vector)
        return self._replace(shift=self.shift + vector)

    def times(self, vector: Array) -> "_Line":
        if self.gain is None:
            return self._replace(gain=vector * jnp.ones_like(self.shift))
        return self._replace(gain=self.gain * vector, shift=self.shift * vector)

    def about(self, anchor: Array) -> AffineCoefficients:
        gain = jnp.ones_like(self.shift) if self.gain is None else self.gain
        return AffineCoefficients(anchor, gain, (anchor - self.centre) * gain + self.shift)


class Formula(NamedTuple):
    """From the batch's statistics and the model's vectors to the norm's coefficients.

    Attributes:
        steps: From the input and the vectors to the output, and to what else the model reads.
        identity: Tells apart equal steps that may have different derivatives.
        is_foreign: The steps on the tensor are not `moments` and `normalize`.
        explicit_axes: Those of the mesh that the steps were traced on.
    """

    steps: Snippet
    identity: object
    is_foreign: bool
    explicit_axes: tuple[Any, ...]

    def __call__(
        self, batch: Summary | None, operands: Sequence[Any], shape: tuple[int, ...], dtype: Any
    ) -> tuple[AffineCoefficients, list[Array]]:
        """The coefficients, which have this shape, and the model's other values."""

        def run(batch: Summary | None, operands: Sequence[Any]) -> Any:
            zeros = jnp.zeros(shape, dtype)
            rule = functools.partial(_step, batch, zeros)
            line, *others = self.steps(_Line(zeros, None, zeros), *operands, rule=rule)
            anchor = lax.stop_gradient(line.centre) if batch is None else batch.anchor
            return line.about(anchor), others

        # The norm around it runs with these axes made Auto.
        auto = jax.sharding.get_abstract_mesh().auto_axes
        if axes := tuple(axis for axis in self.explicit_axes if axis in auto):
            whole = jax.sharding.PartitionSpec()
            explicit: Any = jax.sharding.explicit_axes(run, axes=axes, in_sharding=whole)
            return explicit(batch, operands)
        return run(batch, operands)


def _step(batch: Summary | None, like: Array, eqn: JaxprEqn, *operands: Any) -> Sequence[Any]:
    lines = [operand for operand in operands if isinstance(operand, _Line)]
    if not lines:
        return bind(eqn, *operands)
    line, name = lines[0], eqn.primitive.name
    if name == "convert_element_type":
        return [line]
    if eqn.primitive is NORM:
        inputs = jax.tree.unflatten(eqn.params["tree"], operands)
        return [_Line(*coefficients_for(eqn.params["plan"], inputs, None, like.shape)[0])]
    if eqn.primitive is MOMENTS:
        assert batch is not None
        result = type_of(eqn.outvars[0])
        whole = as_moments(pool_peers(batch, eqn.params["peers"]), result.shape)
        return [leaf.astype(result.dtype) for leaf in whole]
    if name == "reduce_sum":
        assert batch is not None
        _, gain, shift = line.about(batch.anchor)
        mean = batch.offset * gain + shift
        total = batch.count * (mean**2 + batch.var * gain**2 if line.is_squared else mean)
        result = type_of(eqn.outvars[0])
        return [total.reshape(result.shape).astype(result.dtype)]
    if len(lines) == len(operands):
        return [line._replace(is_squared=True)]
    vector = jnp.asarray(operands[operands[0] is line], like.dtype)
    vector = vector.reshape(like.shape if vector.size > 1 else (1,) * like.ndim)
    if name in ("add", "sub"):
        return [line.plus(vector if name == "add" else -vector)]
    return [line.times(vector if name == "mul" else 1 / vector)]
