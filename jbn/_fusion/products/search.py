"""Finds the convolution or matrix product whose kernel can take a norm's factors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jbn._core.placement import ASSERTION
from jbn._fusion.graph import Graph, is_cast, is_float, widens
from jbn._fusion.norms import Declined
from jbn._fusion.products import channels
from jbn._jaxpr.equations import Atom, type_of, variables


class Producer(NamedTuple):
    """Holds the equations from a kernel to a norm's input.

    Scaling the kernel along `axis` scales the input's channels, but for the bias. There may be
    several products, as when a convolution is written as one for each tap.

    Attributes:
        eqns: All of them, in order. Those from the products on serve nothing else.
        bias: An addend with one value for each channel. Here it is replaced by `skipped`.
        skipped: The result of adding the bias, and the other operand of that sum.
    """

    eqns: list[JaxprEqn]
    products: list[JaxprEqn]
    kernel: Var
    axis: int
    output: Var
    bias: Atom | None
    skipped: dict[Var, Atom]

    @property
    def others(self) -> list[Var]:
        """Returns what the equations read beside the kernel, such as the product's input."""
        made = {self.kernel, *self.skipped, *(eqn.outvars[0] for eqn in self.eqns)}
        read = variables(atom for eqn in self.eqns for atom in eqn.invars)
        return [var for var in dict.fromkeys(read) if var not in made]

    @property
    def has_narrow_range(self) -> bool:
        """Whether a value is float16, which a scaled kernel or its product may not fit."""
        values = [self.kernel, *(eqn.outvars[0] for eqn in self.eqns)]
        return any(type_of(var).dtype == jnp.float16 for var in values)


_HALF_BITS = 10  # float16 has as many in its mantissa, and bfloat16 fewer.
_NOT_A_PRODUCT = "its input is not a convolution or matrix product along its feature axis"


def find(graph: Graph, x: Atom, axis: int, *, whole_way: bool = False) -> Producer:
    """Returns the producer of `x`, whose channels are on `axis`. `x` itself may have one use.

    The kernel is followed back as far as that saves a rounding, or with `whole_way`, as far as
    possible.
    """
    if not isinstance(x, Var) or not is_float(x):
        raise Declined(_NOT_A_PRODUCT)
    taken: dict[int, JaxprEqn] = {}
    products, kernels, bias, skipped = [], {}, None, {}
    waiting, is_straight = {x: axis}, True
    while waiting:
        var = max(waiting, key=graph.place)
        axis, eqn = waiting.pop(var), graph.maker(var)
        found = eqn and channels.sources(graph, eqn, axis)
        if eqn and is_straight and bias is None and (split := _split_bias(graph, eqn, axis)):
            rest, bias = split
            skipped[var], found = eqn.invars[rest], {rest: axis}
        elif eqn and found:
            taken[graph.place(var)] = eqn
            is_straight &= channels.only_rearranges(eqn)
        else:
            raise Declined(_NOT_A_PRODUCT)
        inside = {*taken.values(), *map(graph.maker, skipped)}
        # An assertion gets the plain product, which nothing computes unless it has to look at it.
        users = [user for user in graph.users(var) if not user or user.primitive is not ASSERTION]
        allowed_uses = 1 if var is x else 0
        if sum(user not in inside for user in users) > allowed_uses:
            raise Declined("the value in front of it has another use")
        if eqn.primitive.name in channels.PRODUCTS:
            products.append(eqn)
            _add(kernels, eqn, found)
        else:
            _add(waiting, eqn, found)
    kernel, axis = _one_kernel(graph, kernels, taken, whole_way)
    return Producer([taken[p] for p in sorted(taken)], products, kernel, axis, x, bias, skipped)


def _bits(atom: Atom) -> int:
    return jnp.finfo(type_of(atom).dtype).nmant


def check_rounding(graph: Graph, producer: Producer, kernel_dtype: Any) -> None:
    """Refuses a producer that is more exact as it is written than with folded factors."""
    if any(_bits(eqn.outvars[0]) > jnp.finfo(kernel_dtype).nmant for eqn in producer.products):
        raise Declined("the product in front is more exact than a folded kernel would be")
    for total in producer.skipped:
        after = (eqn for eqn in producer.eqns if graph.place(eqn.outvars[0]) > graph.place(total))
        if any(_bits(eqn.outvars[0]) < _bits(total) for eqn in after):
            raise Declined("a bias is added in front of a narrowing cast, and must stay there")


def is_stored_in_half(graph: Graph, producer: Producer) -> bool:
    """Whether the kernel is exact in half precision, so that folding would add a rounding.

    Mixed precision rounds a float32 kernel anyway.
    """
    kernel: Atom = producer.kernel
    while is_float(kernel) and _bits(kernel) > _HALF_BITS:
        maker = graph.maker(kernel)
        if maker is None or not channels.only_rearranges(maker):
            return False
        kernel = maker.invars[0]
    return True


def _add(waiting: dict[Var, int], eqn: JaxprEqn, found: channels.Sources) -> None:
    for position, axis in found.items():
        atom = eqn.invars[position]
        if (
            not isinstance(atom, Var)
            or not is_float(atom)
            or waiting.setdefault(atom, axis) != axis
        ):
            raise Declined(_NOT_A_PRODUCT)


def _one_kernel(
    graph: Graph, waiting: dict[Var, int], taken: dict[int, JaxprEqn], whole_way: bool
) -> tuple[Var, int]:
    """Follows the products' kernels back until they are one, and adds the equations to `taken`."""
    scaled = {eqn.outvars[0] for eqn in taken.values()}
    while True:
        var = max(waiting, key=graph.place)
        eqn = graph.maker(var)
        is_step = eqn is not None and eqn.primitive.name not in channels.PRODUCTS
        found = channels.sources(graph, eqn, waiting[var]) if eqn and is_step else None
        if eqn is None or found is None:
            break
        is_free = channels.only_rearranges(eqn) and not (is_cast(eqn) and widens(eqn))
        if len(waiting) == 1 and not (is_free or whole_way):
            break
        taken[graph.place(var)] = eqn
        scaled.add(var)
        del waiting[var]
        _add(waiting, eqn, found)
    if len(waiting) > 1:
        raise Declined("its input comes from several kernels")
    _check_scaled_once(graph, taken, {var: waiting[var]}, scaled)
    return var, waiting[var]


def _check_scaled_once(
    graph: Graph, taken: dict[int, JaxprEqn], kernel: dict[Var, int], scaled: set[Var]
) -> None:
    """Declines a kernel that is also the other factor, as in `w @ w`: it would be scaled twice."""
    for eqn in taken.values():
        factors = [a for a in eqn.invars if isinstance(a, Var) and (a in scaled or a in kernel)]
        is_divisor = eqn.primitive.name == "div" and eqn.invars[1] in factors
        if is_divisor or (eqn.primitive.name in (*channels.PRODUCTS, "mul") and len(factors) > 1):
            raise Declined("both factors of the product in front come from one array")


def _split_bias(graph: Graph, eqn: JaxprEqn, axis: int) -> tuple[int, Atom] | None:
    """Returns the position of the tensor and the bias, if the equation adds one to the other."""
    if eqn.primitive.name != "add":
        return None
    shape = type_of(eqn.outvars[0]).shape
    for position in (1, 0):
        bias, at = eqn.invars[position], axis
        maker = graph.maker(bias)
        is_spread = maker is not None and maker.primitive.name == "broadcast_in_dim"
        if maker and is_spread and (found := channels.sources(graph, maker, axis)):
            bias, at = maker.invars[0], found[0]
        aval, other = type_of(bias), type_of(eqn.invars[1 - position])
        if aval.ndim and aval.size == aval.shape[at] == shape[axis] and other.shape == shape:
            return 1 - position, bias
    return None
