"""Recognizes a producer that is one plain matrix product over the channels of its input."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jbn._fusion.graph import Graph
from jbn._fusion.norms import Declined
from jbn._fusion.products import channels
from jbn._fusion.products.search import Producer
from jbn._jaxpr.equations import Atom, type_of
from jbn._jaxpr.evaluation import Snippet

NEEDS_ROUNDING = "statistics from a product's input keep their accuracy only in bfloat16 and TF32"


class Pointwise(NamedTuple):
    """Says how to put the channels last before such a product, and back in place after it.

    Attributes:
        order: The axes of its input, with the channels last.
        strides: Along those axes.
        result_order: The axes of its result, with the channels last.
        result: The abstract value of its result.
        rest: From that result to the norm's input, without the bias.
    """

    order: tuple[int, ...]
    strides: tuple[int, ...]
    result_order: tuple[int, ...]
    is_convolution: bool
    result: Any
    rest: Snippet

    def rows(self, x: Array) -> Array:
        """Returns the values that the product reads, with the channels last."""
        x = x.transpose(self.order)
        return lax.slice(x, (0,) * x.ndim, x.shape, self.strides) if max(self.strides) > 1 else x

    def restore(self, y: Array) -> Array:
        """Returns the product's result in the layout that the model has for it."""
        return y.transpose(np.argsort(self.result_order).tolist())


def find(graph: Graph, producer: Producer) -> tuple[Pointwise, Atom]:
    """Returns the layout and the input of a plain product, and declines any other."""
    product = producer.products[0]
    place = graph.place(product.outvars[0])
    before = [eqn for eqn in producer.eqns if graph.place(eqn.outvars[0]) < place]
    after = producer.eqns[len(before) + 1 :]
    is_bare = all(map(_keeps_input_order, before))
    side = int(product.invars[1] is (before[-1].outvars[0] if before else producer.kernel))
    is_convolution = product.primitive.name != "dot_general"
    found = (_of_convolution if is_convolution else _of_dot)(product, side)
    if found is None or not is_bare or not all(map(channels.only_rearranges, after)):
        raise Declined("the product in front is no plain 1x1 convolution or matrix product")
    dtypes = {type_of(atom).dtype.name for atom in (*product.invars, *product.outvars)}
    if dtypes != {"bfloat16"} and (dtypes != {"float32"} or product.params["precision"]):
        # In full float32 the covariance's rounding, which cancellation magnifies, would show in the
        # output. In float16 the small matrices of the backward pass would underflow.
        raise Declined(NEEDS_ROUNDING)
    rest = Snippet(after, product.outvars, [producer.output], producer.skipped)
    layout = Pointwise(*found, is_convolution, type_of(product.outvars[0]), rest)
    return layout, product.invars[1 - side]


def _keeps_input_order(eqn: JaxprEqn) -> bool:
    """Whether a step on the kernel leaves its input channels in their order."""
    shape = type_of(eqn.outvars[0]).shape
    if eqn.primitive.name == "transpose":
        return sum(size != 1 for size in shape) <= 2
    if eqn.primitive.name == "rev":
        return all(shape[axis] == 1 for axis in eqn.params["dimensions"])
    return channels.only_rearranges(eqn)


def _of_convolution(eqn: Any, side: int) -> tuple[Any, Any, Any] | None:
    params, kernel = eqn.params, type_of(eqn.invars[side]).shape
    lhs, rhs, out = params["dimension_numbers"]
    ones = [kernel[axis] for axis in rhs[2:]] + list(params["lhs_dilation"])
    ones += [params["feature_group_count"], params["batch_group_count"]]
    if any(n != 1 for n in ones) or any(n != 0 for pair in params["padding"] for n in pair):
        return None
    strides = (1, *params["window_strides"], 1)
    return (lhs[0], *lhs[2:], lhs[1]), strides, (out[0], *out[2:], out[1])


def _of_dot(eqn: Any, side: int) -> tuple[Any, Any, Any] | None:
    contracted, batched = eqn.params["dimension_numbers"]
    rank = type_of(eqn.invars[1 - side]).ndim
    if batched[0] or len(contracted[0]) != 1 or type_of(eqn.invars[side]).ndim != 2:
        return None
    (axis,) = contracted[1 - side]
    order = (*(a for a in range(rank) if a != axis), axis)
    return order, (1,) * rank, tuple(range(rank)) if side else (*range(1, rank), 0)
